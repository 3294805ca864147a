op: matmul
dtype: bf16
cases:
  - {name: square-2k, m: 2048, n: 2048, k: 2048}
  - {name: square-4k, m: 4096, n: 4096, k: 4096, trans_b: [false, true]}
  - {name: square-4k-mma, m: 4096, n: 4096, k: 4096, variant: mma}
  - {name: square-8k, m: 8192, n: 8192, k: 8192}
  - {name: llama3-8b-qkv, m: 8192, n: 6144, k: 4096, trans_b: true}
  - {name: llama3-8b-gate-up, m: 8192, n: 28672, k: 4096, trans_b: true}
  - {name: llama3-8b-down, m: 8192, n: 4096, k: 14336, trans_b: true}
  - {name: llama3-8b-weight-gradient, m: 4096, n: 4096, k: 8192, trans_a: true}
  - {name: llama3-8b-decode, m: 16, n: 28672, k: 4096, trans_b: true}
  - {name: llama3-70b-key-decode, m: 16, n: 1024, k: 8192, trans_b: true}
  - {name: gpt2-logits, m: 8192, n: 50257, k: 768, trans_b: true, dtype: f16}
  - {name: gpt2-mlp-up, m: 8192, n: 3072, k: 768, trans_b: true, bias: true, activation: gelu-tanh}
  - {name: bert-large-mlp-up, m: 8192, n: 4096, k: 1024, trans_b: true, bias: true, activation: gelu, dtype: [f16, f32]}
  - {name: llama3-8b-gate, m: 8192, n: 14336, k: 4096, trans_b: true, activation: silu}
  - {name: qwen2-7b-qkv, m: 8192, n: 4608, k: 3584, trans_b: true, bias: true}
  - {name: f32-result, m: 4096, n: 4096, k: 4096, out_dtype: f32}
  - {name: odd, m: 4095, n: 4097, k: 4099}
  - {name: ragged-wave, m: 1100, n: 4096, k: 14336, trans_b: true}
  - {name: long-sum, m: 768, n: 768, k: 65536, trans_b: true}
  - {name: int8, m: 8192, n: 8192, k: 4096, trans_b: true, dtype: i8}
  - {name: int8-weights-decode, m: 16, n: 28672, k: 4096, trans_b: true, b_dtype: i8, scale_b: column}
  - {name: fp8-rows, m: 8192, n: 8192, k: 4096, trans_b: true, dtype: e4m3, scale_a: row, scale_b: column}
  - {name: deepseek-v3-fp8, m: 4096, n: 7168, k: 2048, trans_b: true, dtype: e4m3, scale_a: 1x128, scale_b: 128x128}
  - {name: dgemm, m: 4096, n: 4096, k: 4096, dtype: f64}
  - {name: sgemm, m: 4096, n: 4096, k: 4096, dtype: f32, precision: [full, tf32]}
  - {name: matrix-vector, m: 16384, n: 1, k: 16384, trans_a: [false, true], dtype: [bf16, f32]}
