"""Which keys or queries a block owns, from its number, and which rows of the other side it steps through."""

from dataclasses import replace
from typing import NamedTuple

from gpukit.dtypes import I32, U32, UNSIGNED
from gpukit.ops.attention.kernels.parameters import size, stride
from gpukit.ops.attention.kernels.sequences import Band, RowRange, SequenceInfo, find_packed_tile
from gpukit.ops.attention_backward.kernels.spec import BackwardSpec
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, maximum, minimum, select
from gpukit.ptx.warp import shuffle
from gpukit.tiles.cp_async import GmemRows
from gpukit.tiles.indexing import Divisor, scaled

_BY_KEY = ("k", "v", "dk", "dv")


class OwnedTile:
    """A block's rows of one head of one sequence. A block that has none exits.

    Where a group is split, a key head counts once for each of its splits.
    """

    def __init__(self, k: Kernel, spec: BackwardSpec, owns_keys: bool, rows: int) -> None:
        self.k = k
        self.spec = spec
        self.owns_keys = owns_keys
        batch, self.head, number = self._locate(rows)
        self.sequence = SequenceInfo.of(k, spec.sequences, batch, uniform=True)
        self._room = SequenceInfo.of(k, replace(spec.sequences, kv_len=None), batch, uniform=True)
        self.first_row = number * rows
        # Keys past kv_len are stored too, since their gradients are zeros.
        self.stored = (self._room.keys if owns_keys else self._room.queries).count
        self.in_use = (self.sequence.keys if owns_keys else self.sequence.queries).count
        k.exit(self.first_row >= self.stored)
        self.key_band = Band.of(k, spec.limits, self.sequence)
        self.band = self.key_band.transposed(self.sequence.queries.count) if owns_keys else self.key_band

    def _locate(self, rows: int) -> tuple[Value, Value, Value]:
        """The tile's sequence, head and number within those.

        Under a causal limit the first keys and the last queries have most work, so they go first. Heads go in sections.
        """
        k = self.k
        section = Divisor(k, "section", "heads that run together: any number from 1")
        tiles = Divisor(k, "tiles", f"of {rows} rows, for each head")
        rest, in_section = section.divide(k.block)
        section_number, number = tiles.divide(rest)
        head = section_number * section.value.to(I32) + in_section
        k.exit(head >= size(k, "all_heads"))
        if not self.owns_keys:
            number = tiles.value.to(I32) - 1 - number
        offsets, total = ("cu_seqlens_kv", "seq_kv") if self.owns_keys else ("cu_seqlens_q", "seq")
        if dtype := getattr(self.spec.sequences, offsets):
            batch, number = find_packed_tile(k, offsets, dtype, size(k, total), number, rows)
            return shuffle(batch, "idx", 0), head, shuffle(number, "idx", 0)
        batch, head = Divisor(k, "heads", "that have tiles, in one sequence").divide(head)
        return batch, head, number

    @property
    def query_heads(self) -> Value | int:
        """How many the block serves."""
        return size(self.k, "heads_per_block") if self.owns_keys else 1

    @property
    def first_query_head(self) -> Value:
        return self.head * self.query_heads

    @property
    def kv_head(self) -> Value:
        return Divisor(self.k, "group", "query heads per key head").divide(self.first_query_head)[0]

    @property
    def own_head(self) -> Value:
        """Of the inputs that the block owns."""
        return self.kv_head if self.owns_keys else self.head

    def range_of(self, operand: str) -> RowRange:
        return self.sequence.keys if operand in _BY_KEY else self.sequence.queries

    def rows_of(self, operand: str, pointer: Pointer, head: Value, first_row: Value) -> GmemRows:
        """An operand's rows in this sequence, from `first_row` on."""
        matrix = self.range_of(operand).of_head(self.k, operand, pointer, head, self.spec.dim_of(operand))
        return matrix.from_row(first_row)

    def last_row(self, first_row: Value, count: int) -> Value:
        return minimum(first_row + count, self.in_use) - 1

    @property
    def keys_in_use(self) -> tuple[Value, Value]:
        """The first key that any query of the sequence sees, and the one after the last."""
        return self.key_band.keys_of(self.k.constant(0, I32), self.sequence.queries.count - 1)

    def passes_padding_mask(self, key: Value) -> Value:
        k = self.k
        assert self.spec.mask
        mask = k.input("mask", UNSIGNED[self.spec.mask.dtype.size], "nonzero takes part")
        row = self.sequence.queries.of_head(k, "mask", mask, self.first_query_head).start
        return (
            (row + scaled(key, stride(k, "mask", "column"))).load_vector(1, key < self.sequence.keys.count).nonzero()[0]
        )


class StreamStep(NamedTuple):
    head: Value  # of the queries
    first_row: Value  # of the other side


class StreamWalk:
    """The steps of a block: for each of its query heads, the rows of the other side that any of its own rows meet."""

    def __init__(self, tile: OwnedTile) -> None:
        """The whole block must make it, since it may have a barrier."""
        k = tile.k
        spec = tile.spec
        self._tile = tile
        start, self.stop = tile.band.keys_of(tile.first_row, tile.last_row(tile.first_row, spec.rows))
        has_steps = (tile.first_row < tile.in_use) & (start < self.stop)
        if spec.has_padding_mask and spec.owns_keys:
            has_steps &= ~k.all_threads(~tile.passes_padding_mask(tile.first_row + k.thread % spec.rows))
        # Steps of queries start on whole tiles, as their row terms and the sums of dq do.
        self._start = (start.to(U32) // spec.step * spec.step).to(I32) if spec.owns_keys else start
        each_head = (maximum(self.stop - self._start, 0) + (spec.step - 1)).to(U32) // spec.step
        self.count = select(has_steps, each_head.to(I32), 0) * tile.query_heads

    def cursor(self) -> "StreamCursor":
        return StreamCursor(self._tile, self._start, self.stop)


class StreamCursor:
    """A place in a walk. Each call of `next` gives a step, and moves on."""

    def __init__(self, tile: OwnedTile, start: Value, stop: Value) -> None:
        self._tile = tile
        self._start = start
        self._stop = stop
        self._row = tile.k.var(start)
        self._head = tile.k.var(tile.first_query_head)

    def next(self) -> StreamStep:
        step = StreamStep(self._head.snapshot(), self._row.snapshot())
        self._row += self._tile.spec.step
        if self._tile.owns_keys:
            wraps = self._row >= self._stop
            self._row.set(self._start, where=wraps)
            self._head += wraps.to(I32)
        return step
