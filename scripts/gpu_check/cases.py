"""The problems that the steps run."""

EVERY_SM = range(1000)
SM80_ON = range(80, 1000)
SM89_ON = range(89, 1000)
SM90_ON = range(90, 1000)
SM90_ONLY = range(90, 91)

CORPUS = {"core": SM80_ON, "mma": SM80_ON, "ada": SM89_ON, "cluster": SM90_ONLY, "hopper": SM90_ONLY}

# Every variant and its helper kernels, at sizes that leave partial tiles and make the pipelines wrap round.
PROBLEMS = {
    EVERY_SM: [
        "transpose --variant naive --rows 33 --cols 17",
        "transpose --variant packed --rows 1023 --cols 517 --dtype f16",
        "batched-transpose --variant tiled --rows 200 --cols 72",
        "permute --variant copy",
        "permute --variant packed --shape 3,3,75,69 --axes 0,2,3,1 --dtype u8",  # staged
        "transpose --variant tiled --rows 1023 --cols 517 --dtype u8",  # ragged, as are the next two
        "permute --variant copy --shape 9,7,781 --dtype f16",
        "ger --variant tiled --m 70 --n 517 --dtype f16",
        "ger --variant tiled --m 3001 --n 3",  # as one run, as is the next
        "softmax --variant on-chip --rows 3001 --cols 3",
        "ger --variant naive --m 33 --n 17",
        "ger --variant tiled --m 70 --n 516",
        "softmax --variant on-chip --rows 301 --cols 21 --dtype f16 --mask random",
        "softmax --variant online --rows 9 --cols 4100 --causal --causal-align top-left",
        "softmax --variant on-chip --rows 9 --cols 781 --dtype f16 --set realigned=true",
        "softmax --variant naive --rows 5 --cols 77",
        "softmax --variant on-chip --rows 9 --cols 4100 --causal",
        "softmax --variant online --rows 3 --cols 50257 --mask random",
        "softmax --variant split --rows 2 --cols 50257",
        "attention --variant unfused --dtype f32 --seq 70 --causal --kv-len 50",
        "attention --variant unfused --dtype f64 --seq 33 --softcap 2 --bias --alibi --sinks --window 9",
        "attention --variant simt --dtype f32 --seq 9 --seq-kv 50 --page-size 7 --v-head-dim 40 --causal",
        "attention-backward --variant unfused --dtype f32 --seq 70 --causal --kv-len 50 --bias --return-dbias",
        "attention-backward --variant simt --dtype f32 --cu-seqlens-q 0,5,20 --cu-seqlens-kv 0,9,20",
        "contract --variant naive --sizes i=9,j=7",
        "contract --variant tiled --sizes i=130,j=77,k=99 --semiring min-plus --return-indices",
        "contract --variant tiled --sizes i=130,j=77,k=99 --semiring max-plus --return-indices --set rescan=true",
        "matmul --variant direct --m 5 --n 3 --k 9001",
        "conv2d --variant direct --groups 32 --padding 1",
    ],
    SM80_ON: [
        "attention --variant fused --seq 200 --seq-kv 333 --head-dim 80 --causal --mask random",
        "attention --variant decode --heads 8 --kv-heads 2 --seq 1 --seq-kv 2001",
        "attention --variant fused --seq 130 --head-dim 96 --v-head-dim 64 --softcap 2 --bias --alibi --sinks",
        "attention --variant fused --cu-seqlens-q 0,70,70,201 --cu-seqlens-kv 0,90,95,300 --window 40",
        "attention --variant decode --batch 3 --kv-heads 1 --seq 1 --seq-kv 2001 --kv-len 2001,0,70 --page-size 16",
        "attention-backward --variant fused --kv-heads 1 --seq 200 --head-dim 80 --causal --sinks --return-dsinks",
        "conv2d --variant mma --dtype f16 --padding 1",
        "conv2d --variant mma --dtype f16 --shape 2,19,19,3 --filter 7,7,64 --padding 3 --set repack=true",
        "conv2d --variant halo --dtype f16 --shape 64,40,40,3 --filter 7,7,64 --stride 2 --padding 3",
        "conv2d --variant halo --dtype bf16 --shape 2,19,19,40 --filter 5,5,40 --groups 40 --bias --activation silu",
        "conv2d --variant mma --dtype f16 --shape 3,48,80,3 --filter 16,16,72 --stride 16",  # a patch embedding
        "matmul --variant mma --dtype i8 --m 70 --n 90 --k 200",
        "matmul --variant mma --dtype f16 --m 1100 --n 3600 --k 392 --set splits=3 split_mode=last-wave",
        "matmul --variant mma --dtype f64 --m 70 --n 90 --k 200",
        "matmul --variant mma --dtype bf16 --b-dtype i8 --trans-b --m 70 --n 90 --k 208 --scale-b column",
    ],
    SM89_ON: ["matmul --variant mma --dtype e4m3 --b-dtype e5m2 --trans-b --m 70 --n 90 --k 400 --scale-a 1x128"],
    SM90_ON: [
        "softmax --variant cluster --rows 3 --cols 50257 --mask random",
        "softmax --variant cluster --rows 1 --cols 140001",  # held in shared memory
        "matmul --variant mma --dtype bf16 --m 9 --n 1000 --k 4104 --bias --set splits=4 split_mode=cluster",
    ],
    SM90_ONLY: [
        "attention --variant wgmma --seq 200 --seq-kv 700 --head-dim 128",
        "attention --variant wgmma --heads 140 --seq 70 --causal",  # more tiles than SMs, drawn from a counter
        "attention --variant wgmma --seq 130 --head-dim 192 --v-head-dim 128 --softcap 2 --bias --alibi --sinks",
        "attention --variant wgmma --batch 3 --seq 300 --head-dim 80 --mask padding",
        "attention --variant wgmma --cu-seqlens-q 0,70,70,201 --cu-seqlens-kv 0,90,95,300 --causal",
        "attention --variant wgmma --kv-heads 1 --seq 40 --seq-kv 2001 --mask random --set splits=5",
        "attention --variant wgmma --batch 2 --kv-heads 1 --seq 40 --seq-kv 2001 --kv-len 2001,70 --page-size 7",
        "attention-backward --variant wgmma --heads 1 --seq 300 --head-dim 128",
        "attention-backward --variant wgmma --cu-seqlens-q 0,0,290 --cu-seqlens-kv 0,9,300 --head-dim 40",
        "attention-backward --variant wgmma --heads 1 --seq 150 --softcap 2 --bias --return-dbias",
        "attention-backward --variant wgmma --kv-heads 1 --seq 400 --causal --kv-len 390 --deterministic",
        "matmul --variant wgmma --dtype f16 --m 1000 --n 1016 --k 520",  # in clusters
        "matmul --variant wgmma --dtype bf16 --m 200 --n 201 --k 840 --bias --activation gelu --set splits=3",
        # Over 396 tiles, so that each block's first warpgroup has a second turn.
        "matmul --variant wgmma --dtype f16 --m 2000 --n 4904 --k 328 --bias --activation gelu --set ping_pong=true",
        "matmul --variant wgmma --dtype f32 --precision tf32 --m 136 --n 200 --k 300 --beta 1",
        "matmul --variant wgmma --dtype i8 --trans-b --m 136 --n 200 --k 1200",
        "matmul --variant wgmma --dtype e4m3 --trans-b --m 136 --n 200 --k 1200 --scale-a 1x128 --scale-b 128x128",
        "conv2d --variant wgmma --dtype f16 --shape 2,13,13,255 --filter 3,3,72",  # with a channel of zeros added
        "conv2d --variant wgmma --dtype f16 --shape 4,15,15,64 --filter 3,3,128 --padding 1 --set rows=128 stages=4",
    ],
}

# For Nsight Compute: the first problem of each op and variant, and two cases of the corpus, which have bank conflicts.
# No wgmma kernel is among them, since the metrics that are compared leave out the traffic of bulk copies.
COUNTED = (
    "transpose-naive",
    "transpose-packed",
    "batched-transpose-tiled",
    "ger-tiled",
    "softmax-online",
    "contract-tiled",
    "matmul-direct",
    "attention-fused",
    "attention-decode",
    "conv2d-mma",
    "core-histogram",
    "mma-f64-row-row",
)

# By the name of its saved results: a config, the families of peers, and the cases. There is a case for every variant
# that is the default for some case in configs/. Those that matter most come first, in case time runs out.
# torch.compile takes seconds for each case, so it runs only where eager PyTorch is no match for it.
BENCHMARKS = {
    "attention": ("attention", "torch", ["llama3-8b-prefill", "llama3-8b-decode", "phi3-mini-prefill"]),
    "attention-layouts": ("attention", "torch", ["paged-decode page_size=16", "packed-prefill"]),
    "matmul": ("matmul", "torch", ["llama3-8b-qkv", "square-4k-mma", "matrix-vector bf16", "sgemm precision=full"]),
    "matmul-8-bit": ("matmul", "torch", ["int8", "fp8-rows"]),
    "attention-backward": ("attention-backward", "torch", ["llama3-70b-16k causal", "dim128-16k causal"]),
    "transpose": ("transpose", "torch,compile", ["square f16", "odd f16"]),
    "softmax": ("softmax", "torch,compile", ["wide f16", "llama2-vocabulary bf16", "few-wide-rows", "causal-scores"]),
    "ger": ("ger", "torch", ["square f16"]),
    "contract": ("contract", "triton", ["tropical semiring=min-plus"]),
    "attention-window": ("attention", "compile", ["mistral-7b-window", "gemma2-9b"]),  # FlexAttention
    "conv2d": ("conv2d", "torch", ["resnet50-3x3 f16", "resnet50-stem"]),
    "permute": ("permute", "torch", ["seq-heads-swap bf16", "pixel-shuffle", "inception-to-nhwc u8"]),
    "matmul-schedules": ("matmul", "torch", ["gpt2-mlp-up", "ragged-wave", "llama3-70b-key-decode"]),
    "conv2d-shapes": ("conv2d", "torch", ["vit-b-patches", "mobilenet-depthwise f16"]),
    "contract-indices": ("contract", "compile", ["viterbi-step"]),
}
