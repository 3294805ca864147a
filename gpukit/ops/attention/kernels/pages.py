"""K and V in a pool of pages, as in PagedAttention (Kwon et al., 2023). A page may have any number of keys."""

from dataclasses import dataclass

from gpukit.dtypes import I32, I64, U32, U64, DType
from gpukit.ops.attention.kernels.parameters import head_rows, size, stride
from gpukit.ops.attention.kernels.query_tile import QueryTile
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, assign, minimum
from gpukit.targets import WARP
from gpukit.tiles.cp_async import DeferredStore, GatheredRows, load_warp_tile, rows_between
from gpukit.tiles.indexing import Divisor
from gpukit.tiles.smem import SmemTile


class PageTable:
    """One sequence's row of the page table."""

    def __init__(self, tile: QueryTile, dtype: DType) -> None:
        self.k = k = tile.k
        self._tile = tile
        self._page_size = Divisor(k, "page_size", "in keys")
        table = k.input("page_table", dtype, "[batch, page]")
        self._row = table + tile.sequence.batch.to(I64) * stride(k, "page_table", "batch")

    def page_of(self, key: Value) -> Value:
        """The table's entry. It is read only for a key in use, since the others may have none."""
        column, _ = self._page_size.divide(key)
        in_use = key.to(U32) < self._tile.sequence.keys.count.to(U32)
        return (self._row + column.to(I64) * stride(self.k, "page_table", "column")).load(in_use)

    def row_of(self, operand: str, pool: Pointer, key: Value, page: Value) -> Pointer:
        """A page number outside the pool stands for the last page."""
        k = self.k
        _, slot = self._page_size.divide(key)
        unsigned = U64 if page.dtype.size == 8 else U32
        inside = minimum(page.to(unsigned), (size(k, "pages") - 1).to(unsigned)).to(I32)
        return head_rows(k, operand, pool, inside, self._tile.kv_head).from_row(slot).start


@dataclass(frozen=True)
class PagedStep:
    """A warp's share of one step's keys, with the page of each."""

    table: PageTable
    first_row: Value  # in the step
    rows: int
    first_key: Value
    pages: list[Value]  # of this lane's keys

    def load(
        self, operand: str, pool: Pointer, columns: int, target: SmemTile, start: Value | None, stop: Value
    ) -> DeferredStore:
        """Only the keys from `start` up to `stop` are read, so the slots that are not in use may hold anything."""
        own_keys = (self.first_key + self.table.k.lane + down for down in range(0, self.rows, WARP))
        starts = [self.table.row_of(operand, pool, *own) for own in zip(own_keys, self.pages, strict=True)]
        exists = rows_between(None if start is None else start - self.first_key, stop - self.first_key)
        return load_warp_tile(target.slice_rows(self.first_row, self.rows), GatheredRows(starts, columns), exists)


class PageWalk:
    """Hands out the steps in turn. Each step's pages are looked up a step early, so that no copy waits for them."""

    def __init__(self, tile: QueryTile, dtype: DType, first_key: Value, warp: Value, warps: int) -> None:
        """`warps` share the copies."""
        k = tile.k
        spec = tile.spec
        self._table = PageTable(tile, dtype)
        self._step = -spec.tiles.keys if spec.on_wgmma else spec.tiles.keys
        self._rows = spec.tiles.keys // warps
        self._first_row = warp * self._rows
        self._key = k.var(first_key + self._first_row)
        self._pages = [k.var(page) for page in self._look_up()]

    def _look_up(self) -> list[Value]:
        return [self._table.page_of(self._key + self._table.k.lane + down) for down in range(0, self._rows, WARP)]

    def next(self) -> PagedStep:
        pages = [page.snapshot() for page in self._pages]
        step = PagedStep(self._table, self._first_row, self._rows, self._key.snapshot(), pages)
        self._key += self._step
        assign(self._pages, self._look_up())
        return step
