"""The tables behind the tests that every op shares. A new op needs a line in each; a new variant, one in KERNELS."""

from dataclasses import dataclass, field, replace

from gpukit.ops import OPS
from gpukit.ops.attention.kernels.spec import Tiles
from gpukit.ops.contract.kernels.spec import Tile
from gpukit.ops.softmax.row import Share
from tests.ops.running import as_if_large, configured, job_for

ONLY_TARGET = {"wgmma": "sm_90", "cluster": "sm_90"}  # by variant
# These ops give a small problem smaller tiles. A case gets a large problem's, unless it is noted as `small`.
SIZED_TO_FILL = ("transpose", "batched-transpose", "permute", "ger", "softmax")


@dataclass(frozen=True)
class Case:
    op: str
    options: dict
    notes: dict = field(default_factory=dict)  # what a table says of this case alone

    def job(self, **changes):
        options = self.options | changes
        job = job_for(self.op, **{"arch": ONLY_TARGET.get(options.get("variant"))} | options)
        if self.op in SIZED_TO_FILL and not self.notes.get("small"):
            job = as_if_large(job, options.get("variant"))
        return configured(job, **self.notes["config"]) if "config" in self.notes else job

    @property
    def dtypes(self):
        return self.notes.get("dtypes") or [dtype.name for dtype in OPS[self.op].dtypes]

    @property
    def variants(self):
        return self.notes.get("variants") or OPS[self.op].variants

    def noting(self, **notes):
        return replace(self, notes=notes)

    def __str__(self):
        return "-".join([self.op, *(f"{name}={value}".replace(" ", "") for name, value in self.options.items())])


def family(op):
    """The same for ops that share their kernels. conv2d has the other contractions' variants, and one more."""
    return OPS["contract" if op == "conv2d" else op].variants


def case(op, **options):
    """`variant` and `arch` are options too."""
    return Case(op, options)


SIZES = ("u8", "f16", "f32", "f64")
FLOATS = ("f16", "f32", "f64")
LIMITS = {"causal": True, "window": 70, "kv_len": (150,), "return_lse": True}
RANK_8 = (5, 6, 7, 3, 5, 4, 3)
FUSED = {"bias": True, "activation": "gelu"}
DEPTHWISE = {"filter": (3, 3, 64), "groups": 64, "padding": (1,)}

# One for each op, which every variant can do. It is run in every dtype and assembled for every target.
# `dtypes` and `variants` narrow that, where kernels are slow to build and have tests of their own.
SMALL = [
    case("transpose", rows=48, cols=80),
    case("batched-transpose", batch=3, rows=33, cols=17),
    case("permute", shape=(5, 16, 32), axes=(2, 0, 1)),
    case("ger", m=37, n=72, alpha=-0.3),
    case("softmax", rows=9, cols=200, scale=0.7),
    case("attention", heads=2, kv_heads=1, seq=20, seq_kv=24, head_dim=64).noting(
        variants=["unfused", "fused", "decode", "wgmma"]
    ),
    case("attention-backward", heads=2, kv_heads=1, seq=20, seq_kv=24, head_dim=16).noting(
        dtypes=["f16"], variants=["fused"]
    ),
    case("matmul", dtype="f16", m=16, n=24, k=16, beta=2.0).noting(dtypes=["bf16"]),
    case("contract", spec="ik,k", semiring="max-min", return_indices=True).noting(
        dtypes=["i8", "f64"], variants=["direct"]
    ),
    case("conv2d", dtype="f16", shape=(2, 5, 5, 8), filter=(3, 3, 8)).noting(dtypes=["f16"], variants=["mma", "halo"]),
]

# The only refusals that a dtype or a target may meet there.
LACKS = r"(bf16 arithmetic|a bf16 result) needs sm_80|the \w+ variant needs (f16 or bf16|sm_\d+)"

# One for each kernel and each path through it, with several blocks, every loop and ring wrapped, and a tail.
# They are run with the warps in every order, with every tuning candidate, and with each barrier and wait deleted.
# `spare` lists the deletions that change nothing, by opcode and the function that emits it, with the reason.
# A number goes before the reason if there are several such lines.
# `tuned=False` skips the candidates, where another case has the same ones.
# `borrowed=True` skips the deletions, where the barriers are those of other cases' kernels.
# `config` changes the default's, to reach with a small problem what only a large one would get.
Q_IS_HELD = {
    ("bar.sync", "_mainloop > _consumer_wait"): "the last one: Q is in registers, so only a warp's own rows are reused"
}


def setup_fence(kernel):
    reason = "it orders the barriers' setup for the copy engine, which is not modelled"
    return {("fence.mbarrier_init.release.cluster", f"{kernel} > __init__"): reason}


FENCES = setup_fence("attention_sm90") | {
    ("wgmma.fence.sync.aligned", "_mainloop > _warpgroup_product"): "a step's first fence covers both its products",
    ("mbarrier.arrive.shared::cta.b64", "_keep_exponentials_before_wait > consumer_release"): "see its docstring",
    ("bar.sync", "attention_sm90 > _barrier"): "it only keeps the block from ending with a barrier half full",
}


def last_copies(producer):
    reason = "the simulator has ended the copies at their mbarrier"
    return {(f"cp.async.{step}_group", producer): reason for step in ("commit", "wait")}


GATHER_FENCE = {("fence.proxy.async.shared::cta", "consumer_wait"): "the sanitizer lets cp.async go without"}
ALL_GATHERED = {
    **setup_fence("attention_sm90"),
    **last_copies("producer"),
    **{key: (5, reason) for key, reason in GATHER_FENCE.items()},
    ("wgmma.fence.sync.aligned", "_mainloop > _warpgroup_product"): "a step's first fence covers both its products",
    ("mbarrier.arrive.shared::cta.b64", "consumer_release > consumer_release"): (
        2,
        "Q's after a lone step, and a dummy",
    ),
    ("bar.warp.sync", "store > staged"): "the bias's barriers lie between one tile's stores and the next's",
    ("cp.async.bulk.wait_group.read", "attention_sm90 > consumer"): "no TMA stores",
}
RAGGED = {"heads": 1, "cu_seqlens_q": (0, 70, 70, 79), "cu_seqlens_kv": (0, 80, 85, 190), "head_dim": 16}
FIRST_VECTOR = {("bar.sync", "_load_elements"): "x is aligned here, so its first vector is mended with the same values"}
FEW_SCORES = {"kv_heads": 1, "seq": 9, "seq_kv": 14, "head_dim": 20}
FEW_PACKED = {"kv_heads": 1, "cu_seqlens_q": (0, 2, 2, 9), "cu_seqlens_kv": (0, 5, 6, 20), "head_dim": 20}
CAPPED = {"softcap": 2.0, "window": 5, "kv_len": (12,)}
BACKWARD_FENCES = setup_fence("backward_sm90") | {
    ("wgmma.fence.sync.aligned", "start_dp > _warpgroup_product"): "S's fence covers dP",
    ("wgmma.fence.sync.aligned", "_mainloop > _warpgroup_product"): "dV's fence covers dK",
    ("wgmma.fence.sync.aligned", "start > _warpgroup_product"): "and dQ too",
    ("wgmma.commit_group.sync.aligned", "_mainloop > _warpgroup_product"): "one wait covers dV and dK",
    ("fence.proxy.async.shared::cta", "_publish"): "the first one: nothing uses the product of those zeros",
    ("bar.warp.sync", "_publish"): "likewise",
}
IN_TWO_PARTS = {"tile": Tile(16, 32, 32, 2, 16, 16), "splits": 2}
NOT_STAGED = {("bar.sync", "gemm_sm80 > _consumer_wait"): "the last one: the parts have shared memory of their own"}
KERNELS = [
    case("transpose", rows=67, cols=45, variant="naive"),
    case("transpose", rows=136, cols=200),
    case("transpose", dtype="u8", rows=144, cols=272),
    case("transpose", dtype="u8", rows=144, cols=272).noting(small=True, tuned=False),
    case("transpose", dtype="f16", rows=197, cols=233).noting(spare=FIRST_VECTOR),
    case("transpose", dtype="f16", rows=61, cols=197),
    case("permute", dtype="u8", shape=(131, 67, 3)).noting(tuned=False),
    case("batched-transpose", batch=5, rows=75, cols=69, variant="tiled").noting(spare=FIRST_VECTOR),
    case("permute", dtype="u8", shape=(3, 5, 781)),
    case("permute", dtype="f16", shape=(3, 2, 2, 7, 72), axes=(0, 3, 1, 4, 2)).noting(tuned=False),
    case("transpose", dtype="f16", rows=2056, cols=3),
    case("transpose", rows=5, cols=1028),
    case("batched-transpose", dtype="u8", batch=19, rows=32, cols=32),
    case("permute", dtype="f16", shape=(13, 11, 136)),
    case("permute", dtype="f64", shape=(7, 9, 6, 11), axes=(2, 0, 3, 1)),
    case("ger", m=21, n=45, variant="naive"),
    case("ger", m=70, n=264, alpha=2.5),
    case("ger", dtype="bf16", m=261, n=35, order="col", lda=263, incx=2, incy=3),
    case("ger", dtype="f16", m=37, n=531, incy=2),
    case("ger", dtype="f16", m=3001, n=3),
    case("softmax", dtype="f16", rows=301, cols=21, causal=True, out_dtype="f32"),
    case("softmax", dtype="f16", rows=301, cols=21, mask="random").noting(tuned=False),
    case("softmax", dtype="bf16", rows=2, cols=20_003, mask="random", causal=True, variant="split").noting(small=True),
    case("softmax", dtype="f64", rows=1, cols=3001, variant="cluster").noting(
        config={"share": Share(width=2, ragged=True, team=256, vectors=2, blocks=4, stashed=3)}
    ),
    case("softmax", rows=130, cols=19, variant="naive", causal=True, mask="random"),
    case("softmax", dtype="f16", rows=150, cols=24, mask="padding"),
    case("softmax", rows=5, cols=2501, causal=True),
    case("softmax", dtype="bf16", rows=2, cols=100_003, mask="random"),
    case("softmax", rows=2, cols=9001, causal=True, variant="cluster"),
    case("attention", heads=1, seq=130, seq_kv=200, head_dim=32).noting(spare=Q_IS_HELD),
    case("attention", dtype="bf16", heads=1, seq=140, seq_kv=170, head_dim=136, **LIMITS).noting(tuned=False),
    case("attention", heads=1, seq=40, seq_kv=200, head_dim=24, mask="random").noting(spare=Q_IS_HELD),
    case("attention", heads=1, seq=70, seq_kv=200, head_dim=32, arch="sm_75").noting(tuned=False, spare=Q_IS_HELD),
    case("attention", kv_heads=1, seq=3, seq_kv=600, head_dim=32, causal=True).noting(tuned=False, spare=Q_IS_HELD),
    case("attention", dtype="f32", heads=1, seq=70, seq_kv=170, head_dim=20, variant="unfused", **LIMITS).noting(
        borrowed=True
    ),
    case("attention", seq=200, seq_kv=100, causal=True, scale=2.0, variant="wgmma").noting(
        spare=FENCES, config={"tiles": Tiles(8, 16, 32), "balanced": True}
    ),
    case("attention", kv_heads=1, seq=36, seq_kv=70, head_dim=16, bias=True, page_size=7, variant="wgmma").noting(
        tuned=False, spare=ALL_GATHERED, config={"tiles": Tiles(4, 16, 32), "packs_heads": True, "balanced": False}
    ),
    case("attention", heads=6, seq=20, head_dim=16, mask="padding", variant="wgmma").noting(
        tuned=False, borrowed=True, config={"balanced": True}
    ),
    case("attention", **RAGGED, window=40, variant="wgmma").noting(
        tuned=False, borrowed=True, config={"tiles": Tiles(8, 16, 32), "stream_k": True, "balanced": False}
    ),
    case("attention", heads=5, seq=20, seq_kv=40, head_dim=16, bias=True, page_size=7, variant="fused").noting(
        tuned=False,
        spare={("bar.warp.sync", "_store_output"): "the last one: a lane fills the vectors of Q that it has just read"},
        config={"tiles": Tiles(2, 16, 16), "stream_k": True},
    ),
    case("attention", dtype="f32", seq=5, seq_kv=9, head_dim=40, page_size=4, sinks=True, variant="simt"),
    case("attention-backward", dtype="f32", **FEW_SCORES, **CAPPED, variant="unfused").noting(borrowed=True),
    case("attention-backward", dtype="f32", **FEW_PACKED, **CAPPED, variant="simt"),
    case("attention-backward", kv_heads=1, seq=40, seq_kv=70, head_dim=16, causal=True),
    case("attention-backward", heads=1, seq=130, seq_kv=70, head_dim=8, kv_len=(68,), variant="wgmma").noting(
        spare=BACKWARD_FENCES, config={"query_step": 64, "stages": 2, "half_steps": False}
    ),
    case("matmul", m=13, n=11, k=5, variant="naive"),
    case("matmul", dtype="f16", m=37, n=1, k=1064, beta=1.0),
    case("matmul", m=40, n=36, k=100, trans_b=True).noting(tuned=False),
    case("matmul", dtype="f16", m=40, n=40, k=328, trans_b=True),
    case("matmul", dtype="f16", m=72, n=72, k=584, variant="wgmma").noting(spare=setup_fence("gemm_sm90")),
    case("matmul", dtype="f16", m=40, n=40, k=328, trans_b=True, alpha=0.5, **FUSED).noting(
        tuned=False, config={"splits": 2}
    ),
    case("matmul", dtype="f16", m=9, n=72, k=200, variant="mma", arch="sm_80").noting(
        tuned=False, config={**IN_TWO_PARTS, "split_mode": "last-wave"}
    ),
    case("matmul", dtype="f16", m=9, n=40, k=200, variant="mma", arch="sm_90").noting(
        tuned=False, spare=NOT_STAGED, config={**IN_TWO_PARTS, "split_mode": "cluster"}
    ),
    case("matmul", dtype="i8", m=40, n=40, k=400, variant="mma"),
    case("matmul", dtype="f64", m=40, n=40, k=100, trans_b=True, variant="mma"),
    case("matmul", dtype="e4m3", m=40, n=40, k=400, trans_b=True, scale_a="1x128", variant="mma", arch="sm_89"),
    case("matmul", dtype="e4m3", m=72, n=72, k=1168, trans_b=True, scale_b="128x128", variant="wgmma").noting(
        spare=setup_fence("gemm_sm90")
    ),
    case("matmul", dtype="f16", m=72, n=135, k=136, trans_b=True, variant="wgmma").noting(
        spare=setup_fence("gemm_sm90") | {("cp.async.bulk.wait_group.read", "gemm_sm90 > consumer"): "no TMA stores"}
    ),
    case("matmul", dtype="f16", m=136, n=40, k=200, variant="wgmma").noting(
        spare=setup_fence("gemm_sm90"), config={"ping_pong": True, "tile": Tile(64, 64, 64, 3, 64, 64)}
    ),
    case("matmul", dtype="f16", m=72, n=72, k=264, variant="wgmma").noting(
        spare=setup_fence("gemm_sm90"), config={"splits": 2, "tile": Tile(64, 64, 64, 3, 64, 64)}
    ),
    case("contract", sizes="i=33,j=20,k=52", semiring="max-plus", return_indices=True, variant="tiled").noting(
        borrowed=True, config={"rescan": True}
    ),
    case("conv2d", dtype="f16", shape=(2, 24, 32, 3), filter=(8, 8, 64), stride=(8,)).noting(tuned=False),
    case("conv2d", dtype="f16", shape=(1, 9, 9, 64), filter=(3, 3, 64), padding=(1,), variant="wgmma").noting(
        spare=setup_fence("gemm_sm90") | last_copies("_gathering_producer") | GATHER_FENCE
    ),
    case("conv2d", dtype="f16", shape=(2, 9, 24, 3), filter=(3, 3, 24), stride=(2,), padding=(1,), variant="halo"),
    case("conv2d", shape=(1, 9, 11, 64), **DEPTHWISE),
    case("conv2d", dtype="f16", shape=(1, 7, 7, 24), filter=(3, 3, 16), arch="sm_75").noting(tuned=False),
]

# Sizes of several tiles. `reread` operands are read more than once, and `narrow` ones in less than 16 bytes.
ALIGNED = [
    *(case("transpose", dtype=d, rows=r, cols=c) for d in SIZES for r, c in ((512, 256), (16384, 3), (3, 16384))),
    *(case("batched-transpose", dtype=d, batch=64, rows=32, cols=32) for d in SIZES),
    *(case("permute", dtype=d, shape=(64, 16, 128)) for d in SIZES),
    *(case("ger", dtype=d, m=512, n=512, order=order) for d in FLOATS for order in ("row", "col")),
    *(case("softmax", dtype=d, rows=2**16 // c, cols=c) for d in FLOATS for c in (8, 64, 512, 16384)),
    case("softmax", dtype="f16", rows=2, cols=65536),
    case("softmax", dtype="f16", rows=256, cols=512, mask="random"),
    case("softmax", dtype="f16", out_dtype="f32").noting(narrow=["x"]),
    case("softmax", rows=2, cols=65536).noting(reread=["x"]),
    *(case("attention", heads=1, head_dim=dim).noting(reread=["k", "v"]) for dim in (64, 80, 128)),
    case("attention", heads=1, head_dim=256).noting(reread=["k", "v"], config={"splits": 1}),  # as with more heads
    case("attention-backward", heads=1, head_dim=128).noting(reread=["q", "do"]),
    case("matmul", dtype="f16", m=1024, n=1, k=1024),
    case("contract", sizes="i=64,j=64,k=128", semiring="min-plus").noting(reread=["a", "b"]),
    case("conv2d", dtype="f16", shape=(2, 16, 16, 64), **DEPTHWISE).noting(reread=["x"]),
]
ODD = [
    *(
        case("transpose", dtype=d, rows=r, cols=c)
        for d in SIZES
        for r, c in ((1023, 517), (16383, 3), (3, 16383), (255, 781))
    ),
    *(case("batched-transpose", dtype=d, batch=3, rows=127, cols=781) for d in SIZES),
    *(case("permute", dtype=d, shape=shape) for d in SIZES for shape in ((33, 17, 781), (255, 255, 3))),
    *(case("permute", dtype=d, shape=(2, 3, 149, 149), axes=(0, 2, 3, 1)) for d in SIZES),
    *(case("permute", dtype=d, shape=(2, 149, 149, 3), axes=(0, 3, 1, 2)) for d in SIZES),
    *(case("ger", dtype=d, m=m, n=n) for d in FLOATS for m, n in ((1023, 517), (16383, 3), (255, 781))),
    *(case("softmax", dtype=d, rows=r, cols=c) for d in FLOATS for r, c in ((1023, 517), (16383, 3), (255, 781))),
    case("attention", heads=1, seq=131, seq_kv=781).noting(reread=["k", "v"]),
    case("attention", heads=1, head_dim=72).noting(reread=["k", "v"]),
    case("attention-backward", heads=1, seq=131, seq_kv=141, head_dim=96).noting(reread=["q", "do"]),
    case("matmul", m=1023, n=1, k=517),
    case("contract", sizes="i=63,j=255,k=253", dtype="f16").noting(reread=["a", "b"]),
    case("conv2d", shape=(2, 15, 15, 63), filter=(3, 3, 63), groups=63).noting(reread=["x"]),
]

# Where a count falls short of the standard, what it reaches.
MISSES = {
    # A box of bytes that fits shared memory has runs of only 192 bytes, whose ends lie inside sectors.
    "permute-dtype=u8-shape=(255,255,3)": {"efficiency": 0.77},
    # Contractions do not realign.
    "matmul-m=1023-n=1-k=517": {"efficiency": 0.81},
    "contract-sizes=i=63,j=255,k=253-dtype=f16": {"efficiency": 0.68},
    "conv2d-shape=(2,15,15,63)-filter=(3,3,63)-groups=63": {"efficiency": 0.75},
    # A row of 144 bytes starts and ends inside sectors.
    "attention-heads=1-head_dim=72": {"efficiency": 0.81},
    # y's rows of 127 elements cannot be padded in its stage, and lie in nearly the same banks.
    "batched-transpose-dtype=u8-batch=3-rows=127-cols=781": {"conflicts": 0.32},
    "batched-transpose-dtype=f16-batch=3-rows=127-cols=781": {"conflicts": 0.32},
    # A warp's elements of rows of three lie in more than 32 words of shared memory.
    "ger-dtype=f16-m=16383-n=3": {"conflicts": 0.3},
    "ger-dtype=f32-m=16383-n=3": {"conflicts": 0.3},
    "softmax-dtype=f16-rows=16383-cols=3": {"conflicts": 0.4},
}

# Defaults that come nearest to running out of registers. They are only assembled.
CROWDED = [
    case("transpose", dtype="u8", rows=33, cols=4099),
    case("permute", dtype="u8", shape=(65, 33, 3)),
    case("permute", dtype="u8", shape=(33, 17, 67)),
    case("permute", dtype="u8", shape=(9, 11, 13, 15), axes=(3, 2, 1, 0)),
    case("permute", dtype="u8", shape=(*RANK_8, 7), axes=(7, 2, 5, 0, 3, 6, 1, 4)),
    case("permute", dtype="f16", shape=(*RANK_8, 67), axes=(6, 2, 5, 0, 3, 1, 4, 7)),
    case("softmax", dtype="f64", cols=8),
    case("softmax", dtype="f64", cols=8, causal=True, mask="random"),
    case("softmax", dtype="f16", cols=127, causal=True, mask="random"),
    case("softmax", out_dtype="f16", cols=8, causal=True, mask="random"),
    *(case("softmax", cols=cols, causal=True, mask="random") for cols in (16383, 32768, 200_001)),
    case("softmax", dtype="bf16", cols=262_144),
    case("softmax", dtype="f16", cols=131_071, causal=True),
    case("attention", seq=1, seq_kv=999, head_dim=256, mask="random", **LIMITS),
    case("attention", head_dim=8, causal=True),
    *(case("attention", head_dim=dim, causal=True) for dim in (96, 128)),
    *(case("attention", head_dim=dim) for dim in (40, 112)),
    case("attention", head_dim=120, **LIMITS),
    case("attention", head_dim=48, seq_kv=255, mask="random", scale=-1.0, **LIMITS),
    case("attention", head_dim=248, seq=16, seq_kv=255, mask="random", **LIMITS),
    case("attention-backward", head_dim=128, heads=1),
    case("attention-backward", head_dim=128, heads=1, cu_seqlens_q=(0, 256), cu_seqlens_kv=(0, 256), causal=True),
    case("matmul", dtype="f64", m=3, n=4095, k=1001),
    case("matmul", dtype="f16", m=8192, n=50257, k=768, trans_b=True),
    case("matmul", dtype="f64", m=4096, n=4096, k=4096, bias=True, activation="gelu-tanh"),
    case("conv2d", dtype="f16", shape=(32, 56, 56, 96), filter=(7, 7, 96), groups=96, padding=(3,), **FUSED),
    case("matmul", dtype="f64", m=4096, n=4096, k=4096),
    case("softmax", cols=10),
    case("matmul", dtype="bf16", b_dtype="i8", m=513, n=1279, k=8193, trans_b=True),
    case("matmul", dtype="i8", m=4096, n=4096, k=4096, scale_a="1x128", scale_b="128x128"),
    case("matmul", dtype="bf16", b_dtype="i8", m=4096, n=4096, k=4096, scale_b="column"),
    case("conv2d", dtype="f16", shape=(256, 224, 224, 3), filter=(7, 7, 64), stride=(2,), padding=(3,), bias=True),
    case("conv2d", dtype="f16", shape=(256, 28, 28, 128), filter=(3, 3, 128), padding=(1,)),
    case("conv2d", dtype="f16", shape=(16, 64, 64, 200), filter=(3, 3, 320), padding=(1,), **FUSED),
    case("conv2d", dtype="f16", shape=(32, 56, 56, 96), filter=(7, 7, 96), groups=96, padding=(3,)),
    case("conv2d", dtype="f16", filter=(3, 3, 128), groups=32, padding=(1,), dilation=(2,), semiring="min-plus"),
]

EDGES = (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 255, 256, 257)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _copy(rng):
    return {"dtype": pick(rng, *SIZES), "rows": pick(rng, *EDGES), "cols": pick(rng, *EDGES)}


def _permute(rng):
    rank = int(rng.integers(1, 9))
    shape = tuple(pick(rng, *(e for e in EDGES if e**rank <= 2**16)) for _ in range(rank))
    return {"dtype": pick(rng, *SIZES), "shape": shape, "axes": tuple(rng.permutation(rank).tolist())}


def _ger(rng):
    sizes = {"m": pick(rng, *EDGES), "n": pick(rng, *EDGES, 513), "order": pick(rng, "row", "col")}
    return {"dtype": pick(rng, *FLOATS, "bf16"), "alpha": pick(rng, 1.0, -0.37), **sizes}


def _visibility(rng):
    causal = pick(rng, {}, {"causal": True}, {"causal": True, "causal_align": "top-left"})
    return {"mask": pick(rng, "none", "none", "random", "padding"), **causal}


def _softmax(rng):
    types = {"dtype": pick(rng, *FLOATS, "bf16"), **pick(rng, {}, {}, {"out_dtype": pick(rng, *FLOATS, "bf16")})}
    cols = pick(rng, *EDGES, 511, 1023, 1024, 1025, 2049, 4100)
    rows = pick(rng, *(rows for rows in EDGES if rows * cols < 2**15))
    return {"rows": rows, "cols": cols, "scale": pick(rng, 1.0, 5.3, -0.5), **types, **_visibility(rng)}


def _attention(rng):
    batch, kv_heads, seq_kv = pick(rng, 1, 2), pick(rng, 1, 2), pick(rng, *EDGES[:-3], 193)
    options = _visibility(rng) | pick(rng, {}, {"kv_len": tuple(rng.integers(0, seq_kv + 1, batch).tolist())})
    options |= pick(rng, {}, {"window": pick(rng, *EDGES)})
    options |= pick(rng, {}, {}, {"softcap": 3.0}, {"bias": True}, {"alibi": True}, {"sinks": True}, {"v_head_dim": 32})
    options |= pick(rng, {}, {}, {}, {"page_size": pick(rng, 1, 5, 16)})
    return options | {
        "dtype": pick(rng, "f16", "bf16"),
        "batch": batch,
        "heads": kv_heads * pick(rng, 1, 3),
        "kv_heads": kv_heads,
        "seq": pick(rng, *EDGES[:-3]),
        "seq_kv": seq_kv,
        "head_dim": pick(rng, 8, 16, 24, 40, 64),
        **pick(rng, {}, {}, {"scale": pick(rng, 1.5, -0.4, 0.0)}),
        "return_lse": pick(rng, False, True),
    }


def _attention_backward(rng):
    """Each option is rare, so that most draws are quick."""
    sizes = {"seq": pick(rng, *EDGES[:-6]), "seq_kv": pick(rng, *EDGES[:-6]), "head_dim": pick(rng, 8, 24, 40)}
    options = {"dtype": pick(rng, "f16", "bf16"), "batch": pick(rng, 1, 2), "kv_heads": pick(rng, 1, 2), **sizes}
    rare = [
        {"window": pick(rng, *EDGES)},
        {"kv_len": (int(rng.integers(sizes["seq_kv"] + 1)),)},
        {"scale": pick(rng, 0.7, -0.4, 0.0)},
        {"softcap": 1.5},
        {"bias": True, "return_dbias": pick(rng, False, True)},
        {"alibi": True},
        {"sinks": True, "return_dsinks": True},
        {"dlse": True},
        {"deterministic": True},
        {"v_head_dim": 16},
    ]
    if rng.random() < 0.2:
        ends = {"cu_seqlens_q": options.pop("seq"), "cu_seqlens_kv": options.pop("seq_kv")}
        return options | {name: (0, end // 3, end) for name, end in ends.items()} | {"batch": 2} | pick(rng, *rare[5:])
    for option in rare:
        options |= pick(rng, option, {}, {}, {})
    return options | _visibility(rng)


def _epilogue(rng):
    return {"bias": pick(rng, False, True), "activation": pick(rng, None, "relu")}


def _matmul(rng):
    options = {name: pick(rng, *EDGES[:-6]) for name in "mnk"} | {f"trans_{x}": pick(rng, False, True) for x in "ab"}
    options |= _epilogue(rng)
    return {"dtype": pick(rng, *FLOATS, "bf16", "i8"), "batch": pick(rng, None, 3), "beta": pick(rng, 0, 2), **options}


def _contract(rng):
    spec = pick(rng, "abk,kcb->acb", "akc,ckb->ba", "ck,abk->abc", "y[a,b,c] = a[a,b-k] * b[k,c]")
    sizes = ",".join(f"{axis}={pick(rng, *EDGES[:10])}" for axis in "abck")
    semiring = pick(rng, "sum-prod", "min-plus", "or-and")
    options = {"dtype": pick(rng, "f16", "f32", "i32", "u8"), "boundary": pick(rng, "skip", "reflect", "wrap")}
    return {"spec": spec, "sizes": sizes, "semiring": semiring, **options}


def _conv2d(rng):
    groups = pick(rng, 1, 2, 8)
    c, k = (groups * pick(rng, 1, 3, 16 // groups) for _ in range(2))
    options = {name: (pick(rng, 1, 2), pick(rng, 1, 2)) for name in ("stride", "padding", "dilation")}
    options |= _epilogue(rng)
    return {"dtype": pick(rng, "f16", "f32"), "shape": (2, 6, 7, c), "filter": (3, 2, k), "groups": groups, **options}


# Options at random, with sizes round the edges of vectors, warps and tiles; and how many times to draw them.
RANDOM = {
    "transpose": (_copy, 40),
    "batched-transpose": (lambda rng: {"batch": pick(rng, 1, 2, 5), **_copy(rng)}, 20),
    "permute": (_permute, 80),
    "ger": (_ger, 60),
    "softmax": (_softmax, 72),
    "matmul": (_matmul, 12),
    "contract": (_contract, 6),
    "conv2d": (_conv2d, 6),
    "attention-backward": (_attention_backward, 6),
    "attention": (_attention, 30),
}
