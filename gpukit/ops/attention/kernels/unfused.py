"""The kernels that unfused attention has of its own. Those that follow them need not know the limits or the options."""

import math
from functools import cache

from gpukit.dtypes import I32, I64, DType
from gpukit.ops.attention.kernels.parameters import size
from gpukit.ops.attention.kernels.score_mod import sink_of
from gpukit.ops.attention.kernels.sequences import Band, SequenceInfo
from gpukit.ops.attention.kernels.single_scores import SingleScores
from gpukit.ops.attention.kernels.spec import AttentionSpec, Limits, SequenceSpec
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, minimum
from gpukit.targets import Target
from gpukit.tiles.indexing import Divisor

THREADS = 128


class BlockRow:
    """A block takes one row of `x`: one query's scores, or one head's V."""

    def __init__(self, k: Kernel, dtype: DType, limits: Limits, sequences: SequenceSpec) -> None:
        self.k = k
        batch, self._within = Divisor(k, "rows_per_batch", "over all heads").divide(k.block)
        self.sequence = SequenceInfo.of(k, sequences, batch + size(k, "first_batch"))
        self.band = Band.of(k, limits, self.sequence)
        self.start: Pointer = k.output("x", dtype) + k.block.to(I64) * k.parameter("x_row_stride", I64)

    def head_and_position(self) -> tuple[Value, Value]:
        head, position = Divisor(self.k, "queries", "in this chunk").divide(self._within)
        return head + size(self.k, "first_head"), position + size(self.k, "first_query")

    def fill_outside(self, start: Value, stop: Value, filler: float, width: Value) -> None:
        """Overwrites the keys outside a range. Each has `width` elements."""
        k = self.k
        hidden = [(stop, size(k, "seq_kv"))]
        if self.band.behind is not None:
            hidden.append((k.constant(0, I32), minimum(start, stop)))
        for first, end in hidden:
            with k.loop(first.to(I64) * width + k.thread.to(I64), end.to(I64) * width, THREADS) as at:
                self.start[at] = filler


@cache
def blank_values(target: Target, dtype: DType, limits: Limits, sequences: SequenceSpec) -> Built:
    k = Kernel("blank_v_kept", target, THREADS, "Zeroes the keys that no query sees.", "the heads")
    row = BlockRow(k, dtype, limits, sequences)
    row.fill_outside(*row.band.keys_of(k.constant(0, I32), size(k, "seq") - 1), 0, k.parameter("width", I64))
    return k.finish()


@cache
def finish_scores(spec: AttentionSpec, modifies: bool) -> Built:
    """Sets the scores outside the band to -inf. If it `modifies`, it turns the products inside it into scores too.

    A sink then becomes one more score, after the last key's.
    """
    name = "modify_scores" if modifies else "blank_scores"
    k = Kernel(name, spec.target, THREADS, "Sets what is hidden to -inf.", "the queries")
    working = spec.dtype.accumulator
    row = BlockRow(k, working, spec.limits, spec.sequences)
    head, position = row.head_and_position()
    start, stop = row.band.keys_of(position, position)
    row.fill_outside(start, stop, -math.inf, k.constant(1, I64))
    if modifies:
        scores = SingleScores(k, spec, row.sequence, head, position)
        with k.loop(start + k.thread, stop, THREADS) as key:
            row.start[key] = scores.of(row.start[key], key)
    if spec.scores.sinks:
        (row.start + size(k, "seq_kv")).store(sink_of(k, spec.scores.sinks, head, working), where=k.thread == 0)
    return k.finish()
