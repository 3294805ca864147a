"""Divides a LoopNest in two: what its kernel is compiled for, and the arguments that it is launched with."""

from dataclasses import dataclass

from gpukit.ops.contract.frontend.contraction import Contraction, scale_name
from gpukit.ops.contract.frontend.loop_nest import LoopNest
from gpukit.ops.contract.heuristics.config import ContractConfig, promotes
from gpukit.ops.contract.kernels.spec import GatherSpec, NestSpec, OperandSpec, Steps
from gpukit.plan import Argument
from gpukit.sizes import ceil_div, larger, round_up
from gpukit.targets import Target
from gpukit.tiles.indexing import Divisor, index_type

RESULTS = ("y", "indices")
_MOST_GROUP_M = 8  # rows of tiles that run together

Arguments = dict[str, Argument]


@dataclass(frozen=True)
class Lowering:
    contraction: Contraction
    nest: LoopNest
    target: Target
    config: ContractConfig

    def spec(self, widths: Steps, step: int = 0, separate: str = "") -> NestSpec:
        """What the kernel is compiled for.

        `widths` gives the axes along which the kernel takes neighbouring elements together, and how many. Each is the
        fastest of a group that one flat index walks, except for any `separate` one, which has an index to itself. The
        kernel takes `step` terms at a time.
        """
        contraction = self.contraction
        nest = self.nest

        def operand(name: str, along: str | None) -> OperandSpec:
            return self._operand(name, along, widths[along] if along else 1, is_flat=along != separate)

        def source(name: str) -> OperandSpec:
            own = nest.operands[name]
            return operand(name, min(filter(own.uses, widths), key=own.distance, default=None))

        def block_scale(name: str) -> OperandSpec | None:
            return operand(scale_name(name), None) if nest.block_scale(name) else None

        sources = nest.left, nest.right
        scales = [scale_name(name) for name in sources if not nest.block_scale(name)]
        column = next(filter(widths.__contains__, [separate] if separate else nest.columns[-1:]), None)
        return NestSpec(
            contraction.name,
            self.target,
            contraction.semiring,
            contraction.working,
            self.config.index_bits,
            *(nest.batch, nest.rows, nest.columns, nest.depth),
            source(nest.left),
            source(nest.right),
            results=tuple(operand(name, column) for name in RESULTS if name in nest.operands),
            addend=operand("c", column) if "c" in nest.operands else None,
            bias=operand("bias", column) if "bias" in nest.operands else None,
            scales=tuple(operand(name, column) for name in scales if name in nest.operands),
            block_scales=(block_scale(nest.left), block_scale(nest.right)),
            promotes=promotes(nest),
            epilogue=contraction.epilogue,
            split_k=self.config.split_k,
            steps_stay_in_line=step > 0 and len(nest.depth) > 1 and nest.extents[nest.depth[-1]] % step == 0,
        )

    def _operand(self, name: str, along: str | None, most: int, is_flat: bool) -> OperandSpec:
        own = self.nest.operands[name]
        width = self._width(name, along, most, is_flat) if along else 1
        axes = tuple(axis for axis in self.nest.extents if axis in own.strides)
        return OperandSpec(
            name,
            own.dtype,
            axes,
            unit_axes=tuple(axis for axis in axes if own.strides[axis] == 1),
            bounded_by=own.bounded_by,
            has_origin=own.origin is not None,
            gathers=tuple(GatherSpec(gather.index, gather.boundary, gather.is_folded) for gather in own.gathers),
            along=along,
            width=width,
            has_tail=along is not None and self.nest.extents[along] % width != 0,
        )

    def _width(self, name: str, along: str, most: int, is_flat: bool) -> int:
        """A vector may not straddle two lines of a flat group, or two parts of a split result."""
        nest = self.nest
        lengths = []
        if is_flat and any(along in group and len(group) > 1 for group in (nest.rows, nest.columns, nest.depth)):
            lengths.append(nest.extents[along])
        if name in RESULTS and self.config.splits > 1:
            lengths.append(nest.count(nest.outputs))
        width = min(nest.operands[name].widest(along), most)
        while any(length % width for length in lengths):
            width //= 2
        return width

    def arguments(self, spans: Steps | None = None) -> Arguments:
        """The arguments of every variant. `spans` has the axes that are numbered in blocks, and not one by one."""
        nest = self.nest
        spans = spans or {}
        arguments: Arguments = {"alpha": self.contraction.alpha, "beta": self.contraction.beta}
        arguments |= {name: nest.count(getattr(nest, name)) for name in ("rows", "columns", "depth", "outputs")}
        for axis, extent in nest.extents.items():
            count = ceil_div(extent, spans[axis]) if axis in spans else extent
            arguments |= {f"extent_{axis}": extent, **self._divisor(f"axis_{axis}_count", larger(count, 1))}
        for name, operand in nest.operands.items():
            arguments |= {f"{name}_stride_{axis}": stride for axis, stride in operand.strides.items()}
            arguments[f"{name}_origin"] = operand.origin or 0
            for dimension, gather in enumerate(operand.gathers):
                arguments |= {f"{name}_size{dimension}": gather.extent, f"{name}_step{dimension}": gather.stride}
                if (period := gather.period) is not None:
                    arguments |= self._divisor(f"{name}_period{dimension}", period)
        return arguments

    def split_k_arguments(self, tiles: int, step: int) -> Arguments:
        """Each split has `tiles` tiles, and is whole steps long."""
        return {"split_depth": self.split_depth(step), **self._divisor("split_tiles", tiles)}

    def split_depth(self, step: int) -> int:
        return round_up(ceil_div(self.nest.count(self.nest.depth), self.config.splits), step)

    def grouped_order(self) -> tuple[int, Arguments]:
        """How many tiles there are, spare ones included, and the arguments of `ContractionKernel.grouped_tile`."""
        nest = self.nest
        tile = self.config.tile
        down = ceil_div(nest.count(nest.rows), tile.rows * self.config.cluster)
        across = ceil_div(nest.count(nest.columns), tile.columns)
        groups = ceil_div(down, _MOST_GROUP_M)
        group_m = ceil_div(down, groups)
        arguments = self._divisor("band", group_m) | self._divisor("bands", groups)
        arguments |= self._divisor("column_tiles", across)
        return nest.count(nest.batch) * groups * group_m * across, arguments

    def _divisor(self, name: str, value: int) -> Arguments:
        return {**Divisor.arguments(name, value, index_type(self.config.index_bits))}
