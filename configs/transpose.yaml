# Weight and activation matrices. A case moves twice its size: once in, once out.
op: transpose
cases:
  - {name: square, rows: 16384, cols: 16384, dtype: [f16, f32, f64]}
  - {name: int8-square, rows: 32768, cols: 32768, dtype: i8}
  - {name: llama3-70b-mlp-weight, rows: 28672, cols: 8192, dtype: bf16}
  - {name: llama3-8b-embedding, rows: 128256, cols: 4096, dtype: bf16}
  - {name: gpt2-logits, rows: 8192, cols: 50257, dtype: [f16, f32]}
  - {name: odd, rows: 16383, cols: 16385, dtype: [u8, f16, f32]}
  - {name: point-cloud, rows: [50000000, 50000001], cols: 3, dtype: f32}
