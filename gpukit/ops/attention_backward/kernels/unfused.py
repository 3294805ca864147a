"""The step of the unfused backward pass that lies between its products."""

from functools import cache

from gpukit.dtypes import I64
from gpukit.ops.attention.kernels.parameters import size
from gpukit.ops.attention.kernels.unfused import THREADS, BlockRow
from gpukit.ops.attention_backward.kernels.single_gradients import SingleGradients
from gpukit.ops.attention_backward.kernels.spec import BackwardSpec
from gpukit.ptx.builder import Built, Kernel


@cache
def score_gradients(spec: BackwardSpec) -> Built:
    """A block takes a query. `x` has its products Q K^T, and is left with the bias's gradient if that is wanted."""
    k = Kernel("score_gradients", spec.target, THREADS, "P = exp(S - lse), and dS = P * (dP - D).", "the queries")
    working = spec.dtype.accumulator
    row = BlockRow(k, working, spec.limits, spec.sequences)
    head, position = row.head_and_position()
    start, stop = row.band.keys_of(position, position)
    gradients = SingleGradients(k, spec, row.sequence, head, position)
    offset = k.block.to(I64) * k.parameter("x_row_stride", I64)
    dp = k.input("dp", working) + offset
    results = {name: k.output(name, spec.dtype) + offset for name in ("p", "ds")}
    if "dbias" in spec.gradients:
        results["dbias"] = row.start

    with k.loop(k.thread, size(k, "seq_kv"), THREADS) as key:
        with k.when((key >= start) & (key < stop)):
            gradient = gradients.of(row.start[key], dp[key], key)
            for name, result in results.items():
                result[key] = getattr(gradient, name).to(result.dtype)
        with k.otherwise():
            for result in results.values():
                result[key] = 0
    return k.finish()
