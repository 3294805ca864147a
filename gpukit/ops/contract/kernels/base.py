"""What every contraction kernel starts from: its parameters, and coordinates from flat indices."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpukit.dtypes import I32, I64, U32, DType
from gpukit.ops.contract.frontend.loop_nest import Group
from gpukit.ops.contract.kernels.accumulation import accumulation
from gpukit.ops.contract.kernels.spec import ALL_TILES, IN_CLUSTER, NestSpec, OperandSpec, Steps
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, Var, minimum, select
from gpukit.tiles.indexing import Divisor, index_type


@dataclass(frozen=True, eq=False)
class Position:
    """A run-time position in a group of axes."""

    coordinates: dict[str, Value]
    room: Value | None = None  # steps along its fastest axis to the end of the group; None if that cannot be passed
    is_depth: bool = False

    @property
    def fastest(self) -> str:
        return next(reversed(self.coordinates), "")


@dataclass(frozen=True)
class SplitK:
    """The range of the depth that is summed here. With split-K, other blocks sum the other ranges."""

    index: Value | None  # of the copy of the output that takes these sums, if each part has one
    start: Value
    stop: Value
    part: Value | None = None  # where only the last wave is split: a number among its parts, or negative before it

    def unguarded_end(self, step: int, inside: Condition) -> Value:
        """Steps that start below this need no guard. There are none unless the tile's reads are `inside`."""
        end = self.stop - (step - 1)
        return end if inside is None else select(inside, end, self.start)


class ContractionKernel:
    """A builder, `k`, with the nest's parameters. Each is declared where the kernel first asks for it."""

    def __init__(self, spec: NestSpec, threads: int, how: str, grid: str, registers: int = 0, cluster: int = 1) -> None:
        operands = f"{spec.left.name} and {spec.right.name}"
        doc = f"The {spec.semiring.name} contraction of {operands} in {spec.working}, {how}."
        self.spec = spec
        self.k = Kernel(spec.name, spec.target, threads, doc, grid, registers, cluster)
        self.index = I32 if spec.index_bits == 32 else I64
        self.sums = accumulation(spec.semiring, spec.working, len(spec.results) == 2, spec.pads_beside_infinity)

    def parameter(self, name: str, doc: str = "", dtype: DType | None = None) -> Value:
        return self.k.parameter(name, dtype or self.index, doc)

    def divisor(self, name: str, doc: str) -> Divisor:
        return Divisor(self.k, name, doc, index_type(self.spec.index_bits))

    def pointer(self, operand: OperandSpec) -> Pointer:
        """c is not declared read-only, since it may be y."""
        declare = self.k.output if operand in (*self.spec.results, self.spec.addend) else self.k.input
        return declare(operand.name, operand.dtype, "", operand.width)

    def stride(self, operand: OperandSpec, axis: str) -> Value | int:
        return 1 if axis in operand.unit_axes else self.parameter(f"{operand.name}_stride_{axis}", "in elements", I64)

    def extent(self, axis: str) -> Value:
        return self.parameter(f"extent_{axis}")

    def total(self, group: str) -> Value:
        """The number of positions in "rows", "columns", "depth" or "outputs"."""
        return self.parameter(group, "the product of those axes' extents")

    def locate(self, group: Group, flat: Value, tiles: Steps | None = None) -> dict[str, Value]:
        """The coordinates of a flat index, or of the first corner of the tile with that number."""
        tiles = tiles or {}
        coordinates = {}
        for axis in reversed(group):
            if axis == group[0]:
                own = flat
            else:
                # The axis's name is enclosed, so that no other axis's can spell this divisor's shift or multiplier.
                count = self.divisor(f"axis_{axis}_count", f"ceil(extent_{axis} / {tiles.get(axis, 1)})")
                flat, own = count.divide(flat)
            coordinates[axis] = own * tiles.get(axis, 1)
        return dict(reversed(coordinates.items()))

    def along(
        self, group: str, first: Value, own: Value, distances: Sequence[int], stop: Value | None = None
    ) -> list[tuple[Position, Steps]]:
        """The places at constant distances from `first + own`, where only `own` differs between threads.

        If they cannot leave the group's fastest axis, they share one Position, and differ only in constant steps.
        """
        axes: Group = getattr(self.spec, group)
        is_depth = group == "depth"
        own = own.to(self.index)
        room = (self.total(group) if stop is None else stop) - first - own
        if len(axes) == 1 or (is_depth and self.spec.steps_stay_in_line):
            coordinates = self.locate(axes, first)
            coordinates[axes[-1]] += own
            shared = Position(coordinates, room, is_depth)
            return [(shared, {axes[-1]: distance}) for distance in distances]
        return [(Position(self.locate(axes, first + own + far), room - far, is_depth), {}) for far in distances]

    def split_k(self, number: Value) -> tuple[Value, SplitK]:
        """From a block's or a team's number: that of its tile, and its range of the depth."""
        k = self.k
        if not self.spec.split_k:
            return number, SplitK(None, k.constant(0, self.index), self.total("depth"))
        if self.spec.split_k == IN_CLUSTER:
            return number // k.cluster, SplitK(None, *self._part_of_depth(k.cluster_rank))
        if self.spec.split_k == ALL_TILES:
            split, tile = self._split_and_tile(number)
            return tile, SplitK(split, *self._part_of_depth(split))

        whole_tiles = self.parameter("whole_tiles", "that come before the split ones")
        part = number - whole_tiles
        split, tile = self._split_and_tile(part)
        start, stop = self._part_of_depth(split)
        is_whole = part < 0
        depth = SplitK(None, select(is_whole, 0, start), select(is_whole, self.total("depth"), stop), part)
        return select(is_whole, number, whole_tiles + tile), depth

    def _split_and_tile(self, number: Value) -> tuple[Value, Value]:
        return self.divisor("split_tiles", "tiles to each part of the depth").divide(number)

    def _part_of_depth(self, split: Value) -> tuple[Value, Value]:
        length = self.parameter("split_depth")
        start = split * length
        return start, minimum(start + length, self.total("depth"))

    def grouped_tile(
        self, number: Value, rows: int, columns: int, spares_last: bool = False
    ) -> tuple[Position, Value, Value]:
        """A tile's batch, first row and first column, in Triton's grouped order (CUTLASS's rasterisation).

        Tiles go down `group_m` rows of tiles before they go across, so those that run together share their operands
        in L2. The last group may have some that lie past the end. With `spares_last`, those follow all the others.
        """
        # Exported kernels know these parameters as "band" and "bands", so the names stay.
        group_m = self.divisor("band", "row tiles that run together: any number from 1")
        number, row_in_group = group_m.divide(number)
        number, column = self.divisor("column_tiles", f"ceil(columns / {columns})").divide(number)
        batch, group = self.divisor("bands", "ceil(row tiles / band)").divide(number)
        height = group_m.value.to(self.index)
        first = group * height
        if spares_last:
            row_in_group, column = self._in_short_group(first, height, row_in_group, column, rows, columns)
        row = first + row_in_group
        return Position(self.locate(self.spec.batch, batch)), row * rows, column * columns

    def _in_short_group(
        self, first: Value, height: Value, row: Value, column: Value, rows: int, columns: int
    ) -> tuple[Value, Value]:
        """Deals a group's tiles out again, if fewer than `height` rows of tiles are left from the `first`."""
        k = self.k
        rows_left = (self.total("rows") + (rows - 1)).to(U32) // rows - first.to(U32)
        row, column = k.var(row), k.var(column)
        with k.when(rows_left < height.to(U32)):
            place = (column * height + row).to(U32)
            column.set((place // rows_left).to(I32))
            is_spare = column >= ((self.total("columns") + (columns - 1)).to(U32) // columns).to(I32)
            row.set(select(is_spare, rows_left, place % rows_left).to(I32))
        return row, column

    def accumulator(self) -> tuple[Var, ...]:
        """The registers of one result, holding an empty sum."""
        return tuple(self.k.var(value, dtype) for value, dtype in self.sums.seeds)
