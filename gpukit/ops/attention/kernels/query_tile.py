"""Which queries a tile has, from its number."""

from collections.abc import Sequence

from gpukit.dtypes import I32
from gpukit.ops.attention.kernels.parameters import size
from gpukit.ops.attention.kernels.sequences import Band, SequenceInfo, find_packed_tile
from gpukit.ops.attention.kernels.spec import AttentionSpec
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, all_of, maximum, minimum
from gpukit.ptx.warp import shuffle
from gpukit.targets import WARP
from gpukit.tiles.cp_async import GatheredRows, Rows
from gpukit.tiles.indexing import Divisor
from gpukit.tiles.reg import accumulator_row


class QueryTile:
    """A block's rows of Q, as one of its warps sees them.

    A row is a query of one head. Where heads are packed, each position has a row for every head of the group.
    """

    def __init__(self, k: Kernel, spec: AttentionSpec, number: Value, warp: Value, uniform: bool = False) -> None:
        """`uniform` is for a whole warp that has one number. See `SequenceInfo.of`."""
        self.k = k
        self.spec = spec
        self.warp = warp
        self._rows_each = self._group.value.to(I32) if spec.packs_heads else 1
        batch, self.head, tile, in_section = self._locate(number, uniform)
        self.sequence = SequenceInfo.of(k, spec.sequences, batch, uniform)
        self.band = Band.of(k, spec.limits, self.sequence, has_negative_keys=spec.on_wgmma)
        self.rows = self.sequence.queries.count * self._rows_each  # of the whole head
        self.first_row = tile * spec.tiles.queries
        self.warp_row = self.first_row + warp * spec.tiles.warp_rows
        self.exists = all_of(in_section, self.first_row < self.rows if spec.sequences.cu_seqlens_q else None)

    def _locate(self, number: Value, uniform: bool) -> tuple[Value, Value, Value, Condition]:
        """The tile's sequence, head and number within those, and whether there is such a head."""
        k = self.k
        spec = self.spec
        tiles = Divisor(k, "tiles", f"of {spec.tiles.queries} rows, for each head")
        in_section = None
        if spec.longest_first:
            head, tile = _longest_first(k, number, tiles)
            # The last section may have fewer heads than the others, and so some numbers to spare.
            in_section = head < size(k, "all_heads")
            head = minimum(head, size(k, "all_heads") - 1)
        else:
            head, tile = tiles.divide(number)
        if offsets := spec.sequences.cu_seqlens_q:
            found = find_packed_tile(
                k, "cu_seqlens_q", offsets, size(k, "seq"), tile, spec.tiles.queries, self._rows_each
            )
            batch, tile = (shuffle(each, "idx", 0) if uniform else each for each in found)
        elif spec.numbers_by_head:
            batch, tile = Divisor(k, "sequence_tiles", "of each head").divide(tile)
        else:
            batch, head = Divisor(k, "heads", "of k if heads are packed, and else of q").divide(head)
        return batch, head, tile, in_section

    @property
    def _group(self) -> Divisor:
        return Divisor(self.k, "group", "query heads per key head")

    @property
    def kv_head(self) -> Value:
        if self.spec.packs_heads:
            return self.head
        kv_head, _ = self._group.divide(self.head)
        return kv_head

    @property
    def thread_rows(self) -> Sequence[Value]:
        """This thread's rows of an accumulator."""
        return [self.warp_row + accumulator_row(self.k, index) for index in range(self.spec.tiles.warp_rows // 8)]

    def head_and_position(self, row: Value) -> tuple[Value, Value]:
        """A row's query head, and its position in the sequence."""
        if not self.spec.packs_heads:
            return self.head, row
        position, within_group = self._group.divide(row)
        return self.head * self._rows_each + within_group, position

    def positions(self, first_row: Value, count: int) -> tuple[Value, Value]:
        """The first and the last position in the sequence, among `count` rows."""
        last_row = minimum(first_row + count, self.rows) - 1
        if not self.spec.packs_heads:
            return first_row, last_row
        return self._group.divide(first_row)[0], self._group.divide(maximum(last_row, 0))[0]

    @property
    def keys(self) -> tuple[Value, Value]:
        """The first key that any of the tile's queries sees, and the one after the last."""
        return self.band.keys_of(*self.positions(self.first_row, self.spec.tiles.queries))

    def row_of(self, operand: str, pointer: Pointer, row: Value) -> Pointer:
        """Where a row starts, in an operand that is [batch, head, row, ...] as q is."""
        head, position = self.head_and_position(row)
        return self.sequence.queries.of_head(self.k, operand, pointer, head).from_row(position).start

    def rows_of(self, operand: str, pointer: Pointer, columns: int, first_row: Value, count: int) -> Rows:
        """Rows of such an operand, for one warp to copy."""
        if not self.spec.packs_heads:
            return self.sequence.queries.of_head(self.k, operand, pointer, self.head, columns).from_row(first_row)
        own_rows = [first_row + self.k.lane + down for down in range(0, count, WARP)]
        return GatheredRows([self.row_of(operand, pointer, row) for row in own_rows], columns)

    def warp_rows_of(self, operand: str, pointer: Pointer, columns: int) -> Rows:
        return self.rows_of(operand, pointer, columns, self.warp_row, self.spec.tiles.warp_rows)


def _longest_first(k: Kernel, number: Value, tiles: Divisor) -> tuple[Value, Value]:
    """A tile's head, counted over the whole batch, and its number within that head.

    Under a causal mask later queries have more keys, so they go first. Heads go in sections whose K and V stay in L2.
    """
    section = Divisor(k, "section", "heads that run together: any number from 1")
    rest, head_in_section = section.divide(number)
    section_number, from_the_end = tiles.divide(rest)
    flat_head = section_number * section.value.to(I32) + head_in_section
    return flat_head, tiles.value.to(I32) - 1 - from_the_end
