op: batched-transpose
cases:
  - {name: llama3-8b-keys, batch: 256, rows: 8192, cols: 128, dtype: bf16}
  - {name: vit-b-tokens, batch: 2048, rows: 197, cols: 768, dtype: f16}
  - {name: whisper-mel, batch: 512, rows: 128, cols: 3000, dtype: f32}
  - {name: mixtral-experts, batch: 8, rows: 14336, cols: 4096, dtype: bf16}
  - {name: small-blocks, batch: 524288, rows: 16, cols: 16, dtype: f32}
