op: attention
dtype: bf16
causal: true
cases:
  - {name: dim64, batch: 2, heads: 32, head_dim: 64, seq: [2048, 16384], causal: [false, true], dtype: f16}
  - {name: dim128, batch: 2, heads: 16, head_dim: 128, seq: [2048, 16384], causal: [false, true], dtype: f16}
  - {name: llama3-8b-prefill, batch: 1, heads: 32, kv_heads: 8, seq: 8192, head_dim: 128}
  - {name: llama3-70b-chunk, batch: 1, heads: 64, kv_heads: 8, seq: 2048, seq_kv: 32768, head_dim: 128}
  - {name: llama3-8b-decode, batch: 16, heads: 32, kv_heads: 8, seq: 1, seq_kv: 8192, head_dim: 128}
  - {name: mistral-7b-window, batch: 1, heads: 32, kv_heads: 8, seq: 16384, head_dim: 128, window: 4096}
  - {name: gemma-7b-prefill, batch: 2, heads: 16, seq: 8192, head_dim: 256}
  - {name: phi3-mini-prefill, batch: 2, heads: 32, seq: 4096, head_dim: 96}
  - {name: bert-large, batch: 64, heads: 16, seq: 512, head_dim: 64, causal: false, mask: padding, dtype: f16}
  - {name: vit-h, batch: 128, heads: 16, seq: 257, head_dim: 80, causal: false, dtype: f16}
  - {name: sd-cross, batch: 16, heads: 8, seq: 4096, seq_kv: 77, head_dim: 40, causal: false, dtype: f16}
