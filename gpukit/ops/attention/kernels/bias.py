"""The bias on its way to the scores. Each warp copies its own rows to shared memory, and reads them from there.

Read straight from global memory in an accumulator's layout, every load would touch eight cache lines.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from gpukit.dtypes import F32, I32, I64, U32, DType
from gpukit.ops.attention.kernels.parameters import head_rows, size, stride
from gpukit.ops.attention.kernels.query_tile import QueryTile
from gpukit.ops.attention.kernels.spec import AttentionSpec
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.values import Value
from gpukit.targets import VECTOR_BYTES, Target
from gpukit.tiles.cp_async import DeferredStore, load_warp_tile
from gpukit.tiles.indexing import Divisor
from gpukit.tiles.reg import MMA_N, QUAD, accumulator_first_column
from gpukit.tiles.smem import SmemTile, Swizzle

_COPY_THREADS = 256


class BiasTiles:
    def __init__(self, k: Kernel, spec: AttentionSpec, dtype: DType) -> None:
        self.k = k
        self._tiles = spec.tiles
        self._pointer = k.input("bias", dtype, "[batch, head, row, key]", VECTOR_BYTES // dtype.size)
        shape = spec.tiles.queries, spec.tiles.keys
        stages = SmemTile.allocate(k, "bias_tiles", dtype, shape, Swizzle.ROWS, spec.bias_stages)
        self._stages = replace(stages, columns_together=dtype.size // 2)  # a row's 8 elements are read together

    @classmethod
    def of(cls, k: Kernel, spec: AttentionSpec) -> "BiasTiles | None":
        return cls(k, spec, spec.scores.bias) if spec.scores.bias else None

    def load(self, tile: QueryTile, key: Value, stop: Value, stage: Value | int = 0) -> DeferredStore:
        """Starts copying the warp's rows of the step at `key`. What lies outside 0 to `stop` is not read."""
        rows = self._tiles.warp_rows
        matrix = tile.warp_rows_of("bias", self._pointer, self._tiles.keys).from_column(key, self._tiles.keys)

        def exists(row: Value, column: Value) -> Value:
            return (row < tile.rows - tile.warp_row) & ((key + column).to(U32) < stop.to(U32))

        return load_warp_tile(self._stages.stage(stage).slice_rows(tile.warp * rows, rows), matrix, exists)

    def read(self, tile: QueryTile, index: int, stage: Value | int = 0) -> Iterator[Value]:
        """This thread's elements of its row number `index`, in an accumulator's order."""
        vectors = self._stages.stage(stage).vectors
        row = tile.warp * self._tiles.warp_rows + self.k.lane // QUAD
        for across in range(0, self._tiles.keys, MMA_N):
            yield from vectors.element(row, accumulator_first_column(self.k), 8 * index, across).load_vector(2).to(F32)


@cache
def align_bias(target: Target, given: DType, staged: DType) -> Built:
    """For a bias that cannot be read in vectors. A block copies one row, and pads it with zeros to `padded_keys`."""
    k = Kernel("align_bias", target, _COPY_THREADS, "Copies the bias into rows of whole vectors.", "the rows")
    flat_head, position = Divisor(k, "bias_rows", "of a head").divide(k.block)
    batch, head = Divisor(k, "bias_heads", "of a sequence").divide(flat_head)
    source = head_rows(k, "bias", k.input("bias", given), batch, head).from_row(position).start
    keys = k.parameter("padded_keys", I32)
    target_row = k.output("bias_staged", staged) + k.block.to(I64) * keys.to(I64)
    with k.loop(k.thread, keys, _COPY_THREADS) as key:
        element = (source + key.to(I64) * stride(k, "bias", "column")).load(key < size(k, "seq_kv"))
        target_row[key] = element.to(staged)
    return k.finish()
