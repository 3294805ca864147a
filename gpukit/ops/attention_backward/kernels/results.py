"""How a fused kernel's gradients reach global memory.

dq's sums are f32, and lie in the order in which warps hold them, so that adding to them takes whole cache lines.
Each 16 queries have a run of their own. In it, each 8 columns have 128 numbers: a fragment of four for each lane.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from gpukit.dtypes import F32
from gpukit.ops.attention_backward.kernels.owned_tile import OwnedTile, StreamStep
from gpukit.ops.attention_backward.kernels.row_terms import padded_row
from gpukit.ops.attention_backward.kernels.spec import BackwardSpec
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.hopper import stmatrix
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.tensor_cores import mma_k
from gpukit.ptx.values import Value, Var, assign
from gpukit.ptx.vectors import Vector
from gpukit.targets import WARP, Feature
from gpukit.tiles.cp_async import store_warp_tile
from gpukit.tiles.reg import MMA_M, MMA_N, QUAD, RegTile, accumulator_first_column, accumulator_row
from gpukit.tiles.smem import SmemTile, Swizzle

FRAGMENT = 4


def write_rows(target: SmemTile, first_row: Value, tile: RegTile, first_column: int = 0) -> None:
    """A warp writes its 16 rows, of 16-bit elements, to shared memory."""
    k = target.k
    vectors = target.vectors
    for step in range(tile.shape[1] // mma_k(tile.dtype)):
        fragment = tile.fragment(0, step)
        first = first_column // vectors.width + 2 * step
        if k.target.has(Feature.TMA):
            stmatrix(vectors.at(first_row + k.lane % 16, k.lane // 16, across=first), fragment)
            continue
        for word, (across, down) in zip(fragment.words, itertools.product((0, 1), (0, 8)), strict=True):
            vector = vectors.at(first_row + k.lane // QUAD, 0, down, first + across)
            (vector + accumulator_first_column(k)).store(Vector(tile.dtype, 2, (word,)))


def store_gradients(tile: OwnedTile, warp: Value, sums: Mapping[str, RegTile], owned: Mapping[str, SmemTile]) -> None:
    """Each passes through the warp's own rows of its operand's tile, so that global memory gets whole vectors."""
    k = tile.k
    spec = tile.spec
    k.phase("Scale, round and store")
    first_row = tile.first_row + warp * MMA_M
    for name, total in sums.items():
        if spec.splits_group and spec.owns_keys:
            _store_part(tile, name, first_row, total)
        else:
            _store_rows(tile, name, first_row, total, owned[name[1:]].slice_rows(warp * MMA_M, MMA_M))


def _store_rows(tile: OwnedTile, name: str, first_row: Value, total: RegTile, staging: SmemTile) -> None:
    k = tile.k
    spec = tile.spec
    staging_row = staging.origin[0]
    assert isinstance(staging_row, Value)
    scaled = total if name == "dv" else total * k.parameter("dq_dk_scale", F32)
    write_rows(staging, staging_row, scaled.to(spec.dtype))
    k.warp_barrier()
    result = k.output(name, spec.dtype, "[batch, head, row, dim]", spec.width)
    store_warp_tile(staging, tile.rows_of(name, result, tile.head, first_row), tile.stored - first_row)


def _store_part(tile: OwnedTile, name: str, first_row: Value, total: RegTile) -> None:
    """The parts stay in f32, and unscaled, until they are summed."""
    k = tile.k
    parts = k.output(name, F32, "[batch, head and split, row, dim]", 2)
    for index, values in enumerate(total.rows):
        row = first_row + accumulator_row(k, index)
        first = tile.rows_of(name, parts, tile.head, row).start + accumulator_first_column(k)
        for group in range(tile.spec.dim_of(name) // MMA_N):
            (first + group * MMA_N).store(Vector.pack(values[2 * group : 2 * group + 2], F32), row < tile.stored)


def fragments(tile: RegTile) -> Iterator[Sequence[Var]]:
    upper, lower = tile.variables
    return ([*upper[at : at + 2], *lower[at : at + 2]] for at in range(0, len(upper), 2))


class DqSlice:
    """A warp's share of a step's dq: 16 of its queries, by a slice of the head dim."""

    def __init__(self, tile: OwnedTile, warp: Value) -> None:
        spec = tile.spec
        self._tile = tile
        self.shape = MMA_M, spec.dq_slice_columns
        row_groups = spec.step // MMA_M
        self.first_row = warp % row_groups * MMA_M
        self.first_column = warp // row_groups * spec.dq_slice_columns

    def sums(self, step: StreamStep) -> Pointer:
        """Where its run of dq's sums starts."""
        tile = self._tile
        row = padded_row(tile.k, tile.spec, tile.sequence, step.head, step.first_row + self.first_row)
        sums = tile.k.output("dq_sums", F32, "in the order of fragments", FRAGMENT)
        return sums + row * tile.spec.columns("k") + self.first_column * MMA_M


@cache
def round_dq(spec: BackwardSpec) -> Built:
    """A block takes a tile of queries, and each warp 16 of them."""
    k = Kernel("attention_round_dq", spec.target, spec.step // MMA_M * WARP, "Scales and rounds dq's sums.")
    tile = OwnedTile(k, spec, owns_keys=False, rows=spec.step)
    first_row = tile.first_row + k.warp * MMA_M
    row = padded_row(k, spec, tile.sequence, tile.head, first_row)
    run = k.input("dq_sums", F32, "in the order of fragments", FRAGMENT) + row * spec.columns("k")
    dq = RegTile.undefined(k, (MMA_M, spec.depth("q")))
    for number, fragment in enumerate(fragments(dq)):
        start = run + number * FRAGMENT * WARP
        if spec.on_wgmma:
            assign(fragment, (start + k.lane * FRAGMENT).load_vector(FRAGMENT).to(F32))
        else:
            assign(fragment, [(start + at * WARP)[k.lane] for at in range(FRAGMENT)])
    staging = SmemTile.allocate(k, "dq_tile", spec.dtype, (spec.step, dq.shape[1]), Swizzle.ROWS)
    _store_rows(tile, "dq", first_row, dq, staging.slice_rows(k.warp * MMA_M, MMA_M))
    return k.finish()
