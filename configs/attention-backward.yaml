op: attention-backward
dtype: bf16
causal: true
cases:
  # 16k tokens of width 2048, as in the FlashAttention papers.
  - {name: dim64-4k, batch: 4, heads: 32, head_dim: 64, seq: 4096, causal: [false, true]}
  - {name: dim64-16k, batch: 1, heads: 32, head_dim: 64, seq: 16384, causal: [false, true]}
  - {name: dim128-1k, batch: 16, heads: 16, head_dim: 128, seq: 1024, causal: [false, true]}
  - {name: dim128-4k, batch: 4, heads: 16, head_dim: 128, seq: 4096, causal: [false, true]}
  - {name: dim128-16k, batch: 1, heads: 16, head_dim: 128, seq: 16384, causal: [false, true]}
  - {name: dim128-16k-deterministic, batch: 1, heads: 16, head_dim: 128, seq: 16384, deterministic: true}
  - {name: dim256-4k, batch: 4, heads: 8, head_dim: 256, seq: 4096, causal: [false, true]}
  # Models. The first has the shape that cuDNN's published rates are for.
  - {name: llama3-70b-16k, batch: 1, heads: 64, kv_heads: 8, seq: 16384, head_dim: 128, causal: [false, true]}
  - {name: llama3-8b, batch: 1, heads: 32, kv_heads: 8, seq: 8192, head_dim: 128}
  - {name: llama3-8b-packed, heads: 32, kv_heads: 8, head_dim: 128,
     cu_seqlens_q: "0,700,3800,4100,8192", cu_seqlens_kv: "0,700,3800,4100,8192"}
  - {name: mistral-7b-window, batch: 1, heads: 32, kv_heads: 8, seq: 16384, head_dim: 128, window: 4096}
  - {name: gemma2-27b, batch: 1, heads: 32, kv_heads: 16, seq: 8192, head_dim: 128, softcap: 50}
  - {name: deepseek-v3, batch: 1, heads: 128, seq: 4096, head_dim: 192, v_head_dim: 128}
  - {name: gpt-oss, batch: 1, heads: 64, kv_heads: 8, seq: 8192, head_dim: 64, sinks: true, return_dsinks: true}
  - {name: t5-large, batch: 32, heads: 16, seq: 512, head_dim: 64, causal: false, bias: true, return_dbias: true}
  - {name: bert-large, batch: 64, heads: 16, seq: 512, head_dim: 64, causal: false, mask: padding, dtype: f16}
