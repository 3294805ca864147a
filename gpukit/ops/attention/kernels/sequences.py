"""Where one sequence's queries and keys lie, and which keys each query may see.

Lengths and offsets come from the user's arrays, which the host may not have read. So they are clamped to the operands.
"""

from dataclasses import dataclass

from gpukit.dtypes import I32, I64, U32, DType
from gpukit.ops.attention.kernels.parameters import head_rows, size, stride
from gpukit.ops.attention.kernels.spec import Limits, SequenceSpec
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, maximum, minimum, select
from gpukit.ptx.warp import shuffle
from gpukit.tiles.cp_async import GmemRows

WORD = 32  # keys, with a bit for each


def _count(k: Kernel, name: str, dtype: DType, entry: Value, most: Value, uniform: bool = False) -> Value:
    given = k.input(name, dtype)[entry.to(I64) * stride(k, name, "batch")]
    wide = I32 if dtype is I32 else I64
    count = minimum(maximum(given.to(wide), 0), most.to(wide)).to(I32)
    return shuffle(count, "idx", 0) if uniform else count


@dataclass(frozen=True)
class RowRange:
    """A sequence's rows of Q, or of K and V. A packed operand is one entry of a batch, with all the rows."""

    entry: Value
    first: Value | int
    count: Value

    @classmethod
    def of(cls, k: Kernel, offsets: str, dtype: DType | None, total: Value, batch: Value, uniform: bool) -> "RowRange":
        if dtype is None:
            return cls(batch, 0, total)
        first, end = (_count(k, offsets, dtype, entry, total, uniform) for entry in (batch, batch + 1))
        return cls(k.constant(0, I32), first, maximum(end - first, 0))

    def of_head(self, k: Kernel, operand: str, pointer: Pointer, head: Value, columns: int = 1) -> GmemRows:
        rows = head_rows(k, operand, pointer, self.entry, head, columns)
        return rows if isinstance(self.first, int) else rows.from_row(self.first)


@dataclass(frozen=True)
class SequenceInfo:
    batch: Value
    queries: RowRange
    keys: RowRange  # those in use

    @classmethod
    def of(cls, k: Kernel, spec: SequenceSpec, batch: Value, uniform: bool = False) -> "SequenceInfo":
        """A whole warp can ask for it to be `uniform`. ptxas then keeps what follows from it in uniform registers."""
        queries = RowRange.of(k, "cu_seqlens_q", spec.cu_seqlens_q, size(k, "seq"), batch, uniform)
        keys = RowRange.of(k, "cu_seqlens_kv", spec.cu_seqlens_kv, size(k, "seq_kv"), batch, uniform)
        if spec.kv_len:
            keys = RowRange(keys.entry, keys.first, _count(k, "kv_len", spec.kv_len, batch, keys.count, uniform))
        return cls(batch, queries, keys)

    @property
    def diagonal(self) -> Value:
        """Query i stands at key i + diagonal, so that the last query stands at the last key."""
        return self.keys.count - self.queries.count


def first_packed_tile(batch: Value, first_row: Value | int, tile_rows: int) -> Value:
    """The number of a packed sequence's first tile: see `find_packed_tile`."""
    assert isinstance(first_row, Value)
    return batch + (first_row.to(U32) // tile_rows).to(I32)


def find_packed_tile(
    k: Kernel, offsets: str, dtype: DType, total: Value, number: Value, tile_rows: int, rows_each: Value | int = 1
) -> tuple[Value, Value]:
    """The sequence that has this tile of a packed operand, and the tile's number within it. A position has `rows_each`.

    Sequence b's tiles are numbered from b + its first row // tile_rows. That needs no running sum of tiles, and leaves
    at most one number to spare in each sequence. So there are batch + all the rows // tile_rows numbers.
    """

    def first_tile(batch: Value) -> Value:
        return first_packed_tile(batch, _count(k, offsets, dtype, batch, total) * rows_each, tile_rows)

    low = k.var(0, I32)
    high = k.var(size(k, "batch"))
    with k.repeat(lambda: high - low > 1):
        middle = (low + high) // 2
        is_reached = first_tile(middle) <= number
        low.set(select(is_reached, middle, low))
        high.set(select(is_reached, high, middle))
    batch = low.snapshot()
    return batch, maximum(number - first_tile(batch), 0)


@dataclass(frozen=True)
class Band:
    """The run of keys that the length, the causal mask and the window leave to each query of one sequence."""

    length: Value  # keys in use
    behind: Value | None  # query i sees the keys from i + behind
    ahead: Value | None  # and below i + ahead
    has_negative_keys: bool = False  # whether a step may start below key 0, so that those must be hidden too

    @classmethod
    def of(cls, k: Kernel, limits: Limits, sequence: SequenceInfo, has_negative_keys: bool = False) -> "Band":
        diagonal = k.constant(0, I32) if limits.top_left else sequence.diagonal
        behind = ahead = None
        if limits.window:
            behind = diagonal + 1 - size(k, "window")
            ahead = diagonal + size(k, "window")
        if limits.causal:
            ahead = diagonal + 1
        return cls(sequence.keys.count, behind, ahead, has_negative_keys)

    def transposed(self, queries: Value) -> "Band":
        """The run of queries that see each key. So the other methods take keys for queries, and queries for keys."""
        behind = None if self.ahead is None else 1 - self.ahead
        ahead = None if self.behind is None else 1 - self.behind
        return Band(queries, behind, ahead)

    def start(self, query: Value) -> Value | None:
        """The query's first key. None if no key that a step can reach lies before it."""
        if self.behind is None:
            return query * 0 if self.has_negative_keys else None
        return maximum(query + self.behind, 0) if self.has_negative_keys else query + self.behind

    def end(self, query: Value) -> Value:
        """The key after the query's last."""
        return self.length if self.ahead is None else minimum(query + self.ahead, self.length)

    def keys_of(self, first_query: Value, last_query: Value) -> tuple[Value, Value]:
        """The first key that any of these queries sees, and the one after the last. Neither is negative."""
        start = first_query * 0 if self.behind is None else maximum(first_query + self.behind, 0)
        return start, maximum(self.end(last_query), 0)

    def shows_any(self, first_query: Value, last_query: Value, first_key: Value, keys: int) -> Value:
        """Whether any of these queries can see any of these keys."""
        before_end = first_key < self.end(last_query)
        start = self.start(first_query)
        return before_end if start is None else before_end & (first_key + keys > start)

    def hides_any(self, first_query: Value, last_query: Value, first_key: Value, keys: int) -> Value:
        """Whether any of these queries misses any of these keys."""
        past_end = first_key + keys > self.end(first_query)
        start = self.start(last_query)
        return past_end if start is None else past_end | (first_key < start)

    def words(self, k: Kernel, query: Value, first_key: Value, keys: int) -> list[Value]:
        """A bit for each of these keys, set where the query sees it."""

        def bits_from(key: Value, word: int) -> Value:
            return k.constant(2**WORD - 1, U32) << maximum(key - first_key - word, 0)  # a long shift leaves zero

        start = self.start(query)
        words = range(0, keys, WORD)
        before_end = [~bits_from(self.end(query), word) for word in words]
        if start is None:
            return before_end
        return [bits & bits_from(start, word) for bits, word in zip(before_end, words, strict=True)]
