"""What every op provides. The rest of gpukit knows ops only through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Generic, Literal, Self, TypeAlias, TypeVar

import numpy as np

from gpukit.dtypes import DTYPES, I32, Array, DType, dtype_of
from gpukit.errors import InputError, UnsupportedError, unknown
from gpukit.layouts import MAX_AXES, Layout, Layouts
from gpukit.ops.knobs import Knobs
from gpukit.ops.options import SIZE, SIZES, Option, as_text
from gpukit.ops.reference import Checksums, FreeAxis, Reference, ReferenceSpace
from gpukit.pieces import Box
from gpukit.plan import Plan
from gpukit.targets import Gpu, Target

Arrays = Mapping[str, Array]
Shapes = Mapping[str, tuple[int, ...]]
# Makes up all of an operand's contents.
Maker: TypeAlias = "Callable[[np.random.Generator], Array]"
# Draws the given number of elements, or returns None to ask for the default distribution.
Distribution: TypeAlias = "Callable[[np.random.Generator, int], Array | None]"
# A slow path that several ops have.
SINGLE_ELEMENTS = "it moves one small element at a time, since its rows are too short or irregular for vectors"


@dataclass(frozen=True)
class Config:
    """Every choice that depends on the sizes. With it fixed, a new size needs no new PTX."""

    variant: str


@dataclass(frozen=True)
class Operand:
    """An array that an op reads or writes."""

    layout: Layout  # used when gpukit allocates the array
    role: Literal["input", "output", "in-place"] = "input"
    draw: "Distribution | None" = None  # for made-up elements that should not be standard normal
    make: "Maker | None" = None  # for made-up contents that have a structure, such as a mask's
    factors: Callable[[], Array] | None = None  # that broadcast to made-up elements, and multiply them


class OperandError(InputError):
    """An array does not fit its operand. The name is kept apart, since a caller may know the array by another."""

    def __init__(self, operand: str, complaint: str) -> None:
        super().__init__(operand, complaint)
        self.operand = operand
        self.complaint = complaint

    def __str__(self) -> str:
        return f"{self.operand} {self.complaint}"


ConfigT = TypeVar("ConfigT", bound=Config)


@dataclass(frozen=True)
class Problem(ABC, Generic[ConfigT]):
    """One op with all of its sizes and options. The fields made by `option` are its flags and YAML keys."""

    op: ClassVar[str]
    variants: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[DType, ...]] = DTYPES
    inputs: ClassVar[tuple[str, ...]]  # the main inputs, which have the problem's dtype
    side_inputs: ClassVar[tuple[str, ...]] = ()  # optional inputs, with types of their own
    overwritable_inputs: ClassVar[tuple[str, ...]] = ()  # an output may be the very same array as one of these
    # A side input of 32-bit counts that may stay on the host when a library call's other arrays are on a GPU.
    host_counts: ClassVar[str | None] = None
    # Options that a library call must not leave as None, since their defaults are for the command line.
    required_options: ClassVar[tuple[str, ...]] = ()
    derived_inputs: ClassVar[tuple[str, ...]] = ()  # where none is given, `derive` makes these from the others

    dtype: DType

    def __post_init__(self) -> None:
        self._check_dtype(self.dtype)

    def _check_dtype(self, dtype: DType) -> None:
        if dtype not in self.dtypes:
            # NumPy's integers are i64 by default, so this is a common mistake, and the message gives the cure.
            nearest = "int32 or float64" if I32 in self.dtypes else "float32"
            hint = f"; convert the array to {nearest} first" if dtype.is_integer else ""
            raise UnsupportedError(f"{self.op} takes {', '.join(map(str, self.dtypes))}, not {dtype}{hint}")

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {field.name: field.metadata["option"] for field in fields(cls) if field.metadata}

    @classmethod
    def check_input(cls, name: str) -> None:
        names = cls.inputs + cls.side_inputs
        if name not in names:
            raise unknown(f"{cls.op} input", name, names)

    @classmethod
    def _checked_option(cls, name: str, value: object) -> Any:
        options = cls.options()
        if name not in options:
            raise unknown(f"{cls.op} option", name, options)
        return options[name].check(name, value)

    @classmethod
    def create(cls, given: Mapping[str, Any], arrays: Arrays) -> Self:
        """The problem for these options and input arrays. The arrays fix the sizes and the dtype."""
        for name in arrays:
            cls.check_input(name)
        given = {name: cls._checked_option(name, value) for name, value in given.items() if value is not None}
        settled = cls.settled_types(arrays, given)
        settled |= cls.settled_by({name: array.shape for name, array in arrays.items()}, given)
        for name, value in settled.items():
            if given.get(name, value) != value:
                raise InputError(f"{name} is given as {as_text(given[name])}, but the input has {as_text(value)}")
        return cls(**{**given, **settled})

    @classmethod
    def input_dtype(cls, name: str, given: Mapping[str, Any]) -> DType | None:
        """The type that the options ask of an input, to which its file is converted."""
        return given.get("dtype") if name in cls.inputs else None

    @classmethod
    def flag_advice(cls, given: Mapping[str, Any], inputs: Collection[str]) -> list[str]:
        """Notices for the command line, where these flags and input files are valid but probably not what was meant."""
        return []

    @classmethod
    def settled_types(cls, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, Any]:
        """The dtype fields that follow from these inputs."""
        typed = [arrays[name] for name in cls.inputs if name in arrays]
        return {"dtype": dtype_of(typed[0])} if typed else {}

    @classmethod
    @abstractmethod
    def settled_by(cls, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that follow from these inputs' shapes."""

    def view(self, name: str, array: Array) -> Array:
        """The part of a user's array that is this operand. Refuses one that does not fit."""
        operand = self.operands()[name]
        layout = operand.layout
        if dtype_of(array) is not layout.dtype:
            is_chosen = operand.role == "output" and "out_dtype" in self.options()
            hint = "; out_dtype chooses the result's type" if is_chosen else ""
            raise OperandError(name, f"is {dtype_of(array)}, and {self.op} needs {layout.dtype} here{hint}")
        if array.shape != layout.shape:
            raise OperandError(name, f"has shape {list(array.shape)}, and {self.op} needs {list(layout.shape)} here")
        return array

    @abstractmethod
    def operands(self) -> dict[str, Operand]:
        """The operands by name, inputs first. The first output is the main one."""

    def layouts(self) -> dict[str, Layout]:
        return {name: operand.layout for name, operand in self.operands().items()}

    @abstractmethod
    def configure(self, layouts: Layouts, target: Target, variant: str | None) -> ConfigT:
        """The default Config, of `variant` or else of the one expected to be fastest on these operands."""

    def candidates(self, layouts: Layouts, target: Target) -> Iterable[ConfigT]:
        """What tuning tries besides the default. `plan` refuses any that the operands or the target rule out."""
        return ()

    def knobs(self, layouts: Layouts, target: Target, config: ConfigT) -> Knobs:
        """What a user may set in this Config. They must reach every candidate."""
        return Knobs()

    @abstractmethod
    def plan(self, layouts: Layouts, target: Target, config: ConfigT) -> Plan:
        """Sizes may be traced here: see `gpukit.sizes`."""

    @abstractmethod
    def reference_space(self) -> ReferenceSpace:
        """The index space that `reference` takes boxes of, and the cost of each position in it."""

    @abstractmethod
    def reference(self, inputs: Arrays, box: Box) -> dict[str, Reference]:
        """Each output's part of the box, in plain NumPy that shares nothing with the kernels."""

    def output_box(self, name: str, box: Box) -> Box:
        """The part of an output that goes with a box of the reference space, where the outputs differ in shape."""
        return box

    def derive(self, inputs: Arrays, is_random: bool) -> Arrays:
        """Values for `derived_inputs` that suit the other inputs. If those are all made up, estimates will do."""
        return {}

    def checksums(self, inputs: Arrays, rng: "np.random.Generator") -> Checksums | None:
        """A cheap check of the whole result, where the op has one."""
        return None

    def probe_offsets(self) -> dict[str, float]:
        """Numbers to add to made-up inputs for a second run, where some faults would not show without them."""
        return {}

    def free_axes(self) -> list[FreeAxis]:
        """Axes along which slices of the result are independent.

        If the inputs repeat along them, the reference of a few slices gives the whole result.
        """
        return []

    def sparse_axis(self) -> FreeAxis:
        """An axis of some inputs, along which a slice of zeros costs the reference nothing. Empty if there is none."""
        return {}

    @abstractmethod
    def smaller(self) -> Iterator[Self]:
        """Copies of the problem, each with one extent about halved, best choice first."""

    def slow_path(self, layouts: Layouts, target: Target, config: ConfigT) -> str | None:
        """Why this runs well below its floor, in one line, where that is known."""
        return None

    def uses_tensor_cores(self, config: ConfigT) -> bool:
        return False

    def flops(self) -> int:
        """The number of floating-point operations, or 0 for an op whose speed is measured in bytes."""
        return 0

    def moved_bytes(self, layouts: Layouts) -> int:
        """The fewest bytes that must cross the memory bus. An in-place operand crosses it twice."""
        in_place = [name for name, operand in self.operands().items() if operand.role == "in-place"]
        shares = self.read_shares()
        return sum(round(layouts[name].stored_bytes * shares.get(name, 1)) for name in (*layouts, *in_place))

    def read_shares(self) -> dict[str, float]:
        """For each input of which the options hide a part, the share that must be read."""
        return {}

    def floor_us(self, layouts: Layouts, gpu: Gpu) -> float:
        """The least time by the roofline model, from the GPU's data sheet."""
        return gpu.floor_us(self.moved_bytes(layouts), self.flops(), self.dtype)

    def settings(self) -> dict[str, Any]:
        """The options that are set, as JSON values."""
        settings = {}
        for name in self.options():
            value = getattr(self, name)
            if value is not None:
                settings[name] = value.name if isinstance(value, DType) else value
        return settings

    def traced_sizes(self, trace: Callable[[str, int], int]) -> dict[str, Any]:
        """The fields that hold sizes, with each size replaced by `trace(name, size)`. Exports use those names."""
        traced: dict[str, Any] = {}
        for name, option in self.options().items():
            value = getattr(self, name)
            if value is None:
                continue
            if option.kind is SIZE:
                traced[name] = trace(name, value)
            elif option.kind is SIZES:
                traced[name] = tuple(trace(f"{name}{axis}", size) for axis, size in enumerate(value))
        return traced

    def _with_each_halved(self, *names: str) -> Iterator[Self]:
        """A copy for each of these sizes that can be halved, the largest first."""
        for name in sorted(names, key=lambda name: -getattr(self, name)):
            extent = getattr(self, name)
            if halved(extent) < extent:
                changes: dict[str, Any] = {name: halved(extent)}
                yield replace(self, **changes)


AnyProblem = Problem[Any]


def halved(extent: int) -> int:
    """About half of the extent, chosen so that the kernel is likely to stay the same."""
    if extent >= 32:
        return extent // 32 * 16 + extent % 16  # the same remainder by 16 keeps every alignment
    return min(extent, max(extent // 2, 2))  # planners drop an axis of 1, so 2 stays 2


def require(condition: bool, need: str) -> None:
    """Refuses a Config whose precondition does not hold."""
    if not condition:
        raise UnsupportedError(f"this configuration needs {need}")


def check_rank(name: str, shape: Sequence[int], lowest: int, highest: int = MAX_AXES) -> None:
    if len(shape) > MAX_AXES:
        raise InputError(f"{name} has {len(shape)} axes, and an array has at most {MAX_AXES}")
    if not lowest <= len(shape) <= highest:
        wanted = str(lowest) if lowest == highest else f"{lowest} to {highest}"
        raise InputError(f"{name} has shape {list(shape)}, and must have {wanted} {'axis' if highest == 1 else 'axes'}")


def check_broadcasts(name: str, shape: Sequence[int], to: Sequence[int]) -> None:
    from_the_last_axis = zip(reversed(shape), reversed(to), strict=False)
    if len(shape) > len(to) or any(extent not in (1, wanted) for extent, wanted in from_the_last_axis):
        raise InputError(f"{name} has shape {list(shape)}, which does not broadcast to {list(to)}")


def check_scalar(name: str, value: float, dtype: DType) -> None:
    """Refuses a scalar that does not fit `dtype`'s accumulator type, in which the kernel receives it."""
    limits = np.finfo(dtype.accumulator.numpy)
    if value and not float(limits.smallest_normal) <= abs(value) <= float(limits.max) / 2:
        raise InputError(f"{name} is {value:g}, which is outside the range of {dtype.accumulator}")
