"""The bug-* cases, each with one fault for the sanitizer to find."""

from recipes.buffers import Buffer, normal
from recipes.compilers import nvcc
from recipes.registry import case


@case("bug-missing-barrier", "missing_barrier", "race", 128, 128, 128)
@case("bug-shared-overrun", "shared_overrun", "out-of-bounds", 128, 128, 128, needs=(r"shifted\[512\]",))
@case("bug-misaligned-float4", "misaligned_float4", "misaligned", 64, 260, 256, 1, needs=(r"ld\.global\.v4",))
@case(
    "bug-cp-async-early-read",
    "cp_async_early_read",
    "race",
    64,
    256,
    64,
    needs=(r"cp\.async\.cg.*ld\.shared.*cp\.async\.wait_group",),
)
@case("bug-uninitialized-shared", "uninitialized_shared", "uninitialized", 128, 100, 128, 100)
@case("bug-mbarrier-count", "mbarrier_count", "deadlock", 64, 64, 64, arch="sm_90")
def bug(rng, stem, finding, threads, n_in, n_out, *numbers, **more):
    args = [Buffer("src", "f32", normal(rng, n_in, "f32")), Buffer("out", "f32", shape=(n_out,)), *numbers]
    return nvcc(f"bug_{stem}.cu", [1], [threads], args, finding=finding, **more)


@case("bug-store-off-by-one")
def store_off_by_one(rng, n=100):
    return nvcc("bug_store_off_by_one.cu", [2], [64], [Buffer("out", "f32", shape=(n,)), n], finding="out-of-bounds")
