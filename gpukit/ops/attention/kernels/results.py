"""What a fused kernel does with a finished piece of work: it stores the output, or else a part for `combine.py`."""

from collections.abc import Callable, Sequence

from gpukit.dtypes import F32, I64
from gpukit.ops.attention.kernels.parameters import size
from gpukit.ops.attention.kernels.query_tile import QueryTile
from gpukit.ops.attention.kernels.score_mod import sink_of
from gpukit.ops.attention.kernels.work import WorkTile
from gpukit.ptx.builder import Kernel
from gpukit.ptx.values import Condition, Value, all_of
from gpukit.ptx.vectors import Vector
from gpukit.tiles.online_softmax import RowSum
from gpukit.tiles.reg import MMA_N, QUAD, RegTile, accumulator_first_column
from gpukit.tiles.softmax import write_scaled

PARTS_DOC = "[slot, row, dim]"
PART_SUMS_DOC = "[slot, row, 2]: the maximum, and the sum of exponentials against it"


def store_work(work: WorkTile, out: RegTile, sums: Sequence[RowSum], store_output: Callable[[RegTile], None]) -> None:
    """`out` is not yet normalised. `store_output` is the kernel's own way to store the warp's rows of O."""
    tile = work.tile
    k = tile.k

    def store_whole() -> None:
        rows = zip(tile.thread_rows, sums, strict=True)
        finished = [finish_row(tile, row, total, k.lane % QUAD == 0) for row, total in rows]
        store_output(out * [total.normaliser for total in finished])

    if work.slot is None:
        store_whole()
    elif work.is_whole is None:
        _store_part(tile, out, sums, work.slot)
    else:
        with k.when(work.is_whole):
            store_whole()
        with k.otherwise():
            _store_part(tile, out, sums, work.slot)


def finish_row(tile: QueryTile, row: Value, total: RowSum, stores: Condition) -> RowSum:
    """Adds any sink to a row that has seen all its keys. A thread that `stores` also stores its log-sum-exp."""
    k = tile.k
    spec = tile.spec
    working = spec.dtype.accumulator
    if spec.scores.sinks:
        head, _ = tile.head_and_position(row)
        total = total.with_sink(sink_of(k, spec.scores.sinks, head, working))
    if spec.lse:
        lse = tile.row_of("lse", k.output("lse", working, "[batch, head, row]"), row)
        lse.store(total.log_sum_exp, all_of(row < tile.rows, stores))
    return total


def part_row(k: Kernel, slot: Value, row_in_tile: Value) -> Value:
    """A row's place in the parts. A slot has room only for the rows that a tile can have."""
    return slot.to(I64) * size(k, "slot_rows").to(I64) + row_in_tile.to(I64)


def _store_part(tile: QueryTile, out: RegTile, sums: Sequence[RowSum], slot: Value) -> None:
    """The parts stay in f32 until they are combined."""
    k = tile.k
    dim = tile.spec.v_dim
    for row, values, total in zip(tile.thread_rows, out.rows, sums, strict=True):
        place = part_row(k, slot, row - tile.first_row)
        first = k.output("parts", F32, PARTS_DOC, 2) + place * dim + accumulator_first_column(k)
        for group in range(dim // MMA_N):
            write_scaled(first + group * MMA_N, values[2 * group : 2 * group + 2], total.normaliser, row < tile.rows)
        pair = k.output("part_sums", F32, PART_SUMS_DOC, 2) + place * 2
        pair.store(Vector.pack([total.max, total.sum], F32), (row < tile.rows) & (k.lane % QUAD == 0))
