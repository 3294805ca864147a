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
  # Decoding. K and V come to 512 MB in each.
  - {name: llama3-8b-decode, batch: 16, heads: 32, kv_heads: 8, seq: 1, seq_kv: 8192, head_dim: 128}
  - {name: llama3-8b-decode-32k, batch: 4, heads: 32, kv_heads: 8, seq: 1, seq_kv: 32768, head_dim: 128}
  - {name: llama3-8b-decode-128k, batch: 1, heads: 32, kv_heads: 8, seq: 1, seq_kv: 131072, head_dim: 128}
  - {name: paged-decode, batch: 16, heads: 32, kv_heads: 8, seq: 1, seq_kv: 8192, head_dim: 128, page_size: [16, 256]}
  - name: ragged-decode  # one long request among short ones
    batch: 8
    heads: 32
    kv_heads: 8
    seq: 1
    seq_kv: 98304
    head_dim: 128
    page_size: 16
    kv_len: [98304, 512, 2048, 700, 9000, 16384, 130, 4000]
  # A few queries on long keys, as in speculative decoding.
  - {name: few-queries, batch: 4, heads: 32, kv_heads: 8, seq: [17, 64], seq_kv: 32768, head_dim: 128}
  # Models.
  - {name: llama3-8b-prefill, batch: 1, heads: 32, kv_heads: 8, seq: 8192, head_dim: 128}
  - {name: llama3-70b-chunk, batch: 1, heads: 64, kv_heads: 8, seq: 2048, seq_kv: 32768, head_dim: 128}
  - {name: mistral-7b-window, batch: 1, heads: 32, kv_heads: 8, seq: 16384, head_dim: 128, window: 4096}
  - {name: phi3-mini-prefill, batch: 2, heads: 32, seq: 4096, head_dim: 96}
  - {name: bert-large, batch: 64, heads: 16, seq: 512, head_dim: 64, causal: false, mask: padding, dtype: f16}
  - {name: vit-h, batch: 128, heads: 16, seq: 257, head_dim: 80, causal: false, dtype: f16}
  - {name: sd-cross, batch: 16, heads: 8, seq: 4096, seq_kv: 77, head_dim: 40, causal: false, dtype: f16}
  - {name: t5-large, batch: 32, heads: 16, seq: 512, head_dim: 64, causal: false, bias: true}
  - {name: gemma2-9b, batch: 1, heads: 16, kv_heads: 8, seq: 8192, head_dim: 256, window: 4096, softcap: 50}
  - {name: mpt-7b, batch: 4, heads: 32, seq: 2048, head_dim: 128, alibi: true}
  - {name: gpt-oss, batch: 1, heads: 64, kv_heads: 8, seq: 8192, head_dim: 64, sinks: true}
  - {name: modernbert-local, batch: 8, heads: 16, seq: 8192, head_dim: 64, causal: false, window: 65}
  - {name: deepseek-v3-prefill, batch: 1, heads: 32, seq: 8192, head_dim: 192, v_head_dim: 128}
  - {name: paged-chunk, batch: 2, heads: 32, kv_heads: 8, seq: 1024, seq_kv: 16384, head_dim: 128, page_size: 16}
  - name: packed-prefill
    heads: 32
    kv_heads: 8
    head_dim: 128
    cu_seqlens_q: [0, 4096, 4400, 6000, 6050, 12000, 13333, 16384]
    cu_seqlens_kv: [0, 4096, 4400, 6000, 6050, 12000, 13333, 16384]
