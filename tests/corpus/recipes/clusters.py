"""The cluster-* cases."""

import numpy as np

from recipes.buffers import Buffer, normal
from recipes.compilers import cdiv, nvcc
from recipes.references import product, row_softmax
from recipes.registry import case


@case("cluster-softmax")
def cluster_softmax(rng, rows=3, cols=421):
    x = normal(rng, (rows, cols), "f32", 2)
    out = Buffer("out", "f32", None, row_softmax(x), (2e-5, 1e-10), row_softmax(x.astype(np.float32)))
    args = [Buffer("src", "f32", x), out, Buffer("positive", "i32", expect=(x > 0).sum(1)), cols]
    return nvcc("cluster_softmax.cu", [8, rows], [64], args, arch="sm_90", needs=("mapa", "barrier.cluster.wait"))


@case("cluster-relay")
def cluster_relay(rng, rounds=5):
    x = values = rng.integers(-1000, 1000, (4, 4, 64))
    for _ in range(rounds):
        by_rank = values.reshape(2, 2, 2, 2, 64).swapaxes(1, 2).reshape(4, 4, 64)
        moved = np.roll(by_rank, 1, axis=1).reshape(2, 2, 2, 2, 64).swapaxes(1, 2).reshape(4, 4, 64)
        values = moved[..., ::-1] + np.arange(16).reshape(4, 4, 1)
    args = [Buffer("src", "i32", x), Buffer("out", "i32", expect=values), rounds]
    needs = (r"st\.async", r"cp\.async\.bulk\.shared::cluster\.shared::cta", r"mbarrier\.arrive\S*shared::cluster")
    return nvcc("cluster_relay.cu", [4, 4], [64], args, arch="sm_90", needs=needs)


@case("cluster-matmul")
def cluster_matmul(rng, size=(200, 136, 200)):
    a, b, c = product(rng, size, "f16", "f16", b_t=True)
    maps = [{"tensor_map": x, "box": [rows, 64], "swizzle": 128} for x, rows in ((a, 128), (b, 32), (c, 64))]
    args = [*maps, cdiv(size[0], 128), cdiv(size[1], 64), cdiv(size[2], 64)]
    return nvcc("cluster_matmul.cu", [4], [384], args, 88 * 1024 + 48, "sm_90a", needs=("multicast::cluster",))
