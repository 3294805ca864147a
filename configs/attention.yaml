op: attention
dtype: bf16
causal: true
cases:
  # 16k tokens of width 2048, as in the FlashAttention papers.
  - {name: dim64-1k, batch: 16, heads: 32, head_dim: 64, seq: 1024, causal: [false, true]}
  - {name: dim64-4k, batch: 4, heads: 32, head_dim: 64, seq: 4096, causal: [false, true]}
  - {name: dim64-16k, batch: 1, heads: 32, head_dim: 64, seq: 16384, causal: [false, true]}
  - {name: dim128-1k, batch: 16, heads: 16, head_dim: 128, seq: 1024, causal: [false, true]}
  - {name: dim128-4k, batch: 4, heads: 16, head_dim: 128, seq: 4096, causal: [false, true]}
  - {name: dim128-16k, batch: 1, heads: 16, head_dim: 128, seq: 16384, causal: [false, true]}
  - {name: dim256-1k, batch: 16, heads: 8, head_dim: 256, seq: 1024, causal: [false, true]}
  - {name: dim256-4k, batch: 4, heads: 8, head_dim: 256, seq: 4096, causal: [false, true]}
  - {name: dim256-16k, batch: 1, heads: 8, head_dim: 256, seq: 16384, causal: [false, true]}
  # K and V come to 512 MB in all three.
  - {name: llama3-8b-decode, batch: 16, heads: 32, kv_heads: 8, seq: 1, seq_kv: 8192, head_dim: 128}
  - {name: llama3-8b-decode-32k, batch: 4, heads: 32, kv_heads: 8, seq: 1, seq_kv: 32768, head_dim: 128}
  - {name: llama3-8b-decode-128k, batch: 1, heads: 32, kv_heads: 8, seq: 1, seq_kv: 131072, head_dim: 128}
  # Models.
  - {name: llama3-8b-prefill, batch: 1, heads: 32, kv_heads: 8, seq: 8192, head_dim: 128}
  - {name: llama3-70b-chunk, batch: 1, heads: 64, kv_heads: 8, seq: 2048, seq_kv: 32768, head_dim: 128}
  - {name: mistral-7b-window, batch: 1, heads: 32, kv_heads: 8, seq: 16384, head_dim: 128, window: 4096}
  - {name: phi3-mini-prefill, batch: 2, heads: 32, seq: 4096, head_dim: 96}
  - {name: bert-large, batch: 64, heads: 16, seq: 512, head_dim: 64, causal: false, mask: padding, dtype: f16}
  - {name: vit-h, batch: 128, heads: 16, seq: 257, head_dim: 80, causal: false, dtype: f16}
  - {name: sd-cross, batch: 16, heads: 8, seq: 4096, seq_kv: 77, head_dim: 40, causal: false, dtype: f16}
