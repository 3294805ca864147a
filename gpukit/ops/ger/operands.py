"""What is fixed in a GER kernel's PTX, and its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpukit.dtypes import I64, DType
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Value, fma
from gpukit.ptx.vectors import Vector
from gpukit.targets import Target
from gpukit.tiles.indexing import clamp_to_tile, scaled

THREADS = 256


@dataclass(frozen=True)
class GerTile:
    width: int  # elements per access
    lanes: int  # threads along a row
    across: int  # accesses by a thread in each row
    down: int  # rows per thread
    flat: bool = False  # whether A is taken as one run. A thread then makes `down` accesses along it

    @property
    def rows(self) -> int:
        return THREADS // self.lanes * self.down

    @property
    def columns(self) -> int:
        return self.lanes * self.across * self.width

    def flat_rows(self, length: int) -> int:
        """How many rows of this length a block takes. They are whole vectors together."""
        return THREADS * self.down // length * self.width


@dataclass(frozen=True)
class GerSpec:
    target: Target
    dtype: DType
    column_major: bool
    contiguous_rows: bool
    ragged: bool  # whether rows, or a flat tile's run, may start between vectors
    aligned_factors: bool  # whether the vector that runs along the rows can be read as A is
    tile: GerTile
    cache_hint: str

    @property
    def extent_names(self) -> tuple[str, str]:
        """The parameters for the number of rows, and for their length."""
        return ("n", "m") if self.column_major else ("m", "n")


@dataclass(frozen=True)
class Factors:
    """x or y, from some position on."""

    k: Kernel
    start: Pointer
    step: Value | int
    room: Value  # positions from here to the end, or at least to the end of a tile
    alpha: Value | None  # goes with x, so that both orders round alike

    def in_tile(self, first: Value, size: int) -> "Factors":
        """From the start of a tile, with a 32-bit `room`."""
        rest = self.skip(first)
        return replace(rest, room=clamp_to_tile(rest.room, size))

    def skip(self, count: Value) -> "Factors":
        return replace(self, start=self.start + scaled(count, self.step), room=self.room - count)

    def values(self, vector: Vector) -> list[Value]:
        values = vector.to(vector.dtype.accumulator)
        return values if self.alpha is None else [value * self.alpha for value in values]

    def _load(self, at: int, width: int) -> Vector:
        return (self.start + scaled(at, self.step)).load_vector(width, self.room > at)

    def load(self, at: int, width: int = 1) -> list[Value]:
        return self.values(self._load(at, width))

    def staged(self, name: str, count: int) -> Pointer:
        """The block copies this many into shared memory. A barrier must follow."""
        k = self.k
        shared = k.shared(name, self.start.dtype, count)
        own = self.skip(k.thread)
        loaded = {at: own._load(at, 1) for at in range(0, count, THREADS)}
        for at, element in loaded.items():
            (shared + k.thread + at).store(element, k.thread < count - at if at + THREADS > count else None)
        return shared


class GerKernel:
    """A builder, `k`, with the parameters in BLAS's order. `lefts` go with the rows, and `rights` with the columns."""

    def __init__(self, spec: GerSpec, grid: str) -> None:
        self.spec = spec
        slow, fast = "yx" if spec.column_major else "xy"
        doc = f"A += alpha * x * y^T, where A is m x n and {'column' if spec.column_major else 'row'}-major."
        self.k = k = Kernel("ger", spec.target, THREADS, doc, grid)
        extents = {"x": k.parameter("m", I64, "rows of A"), "y": k.parameter("n", I64, "columns of A")}
        alpha = k.parameter("alpha", spec.dtype.accumulator)
        factors = {}
        for name in "xy":
            width = spec.tile.width if name == fast and spec.aligned_factors else 1
            start = k.input(name, spec.dtype, vector=width)
            step = 1 if width > 1 else k.parameter(f"inc{name}", I64, f"step through {name}")
            factors[name] = Factors(k, start, step, extents[name], alpha if name == "x" else None)
        self.lefts = factors[slow]
        self.rights = factors[fast]
        a = k.output("a", spec.dtype, "updated in place", 1 if spec.ragged else spec.tile.width)
        self.a = a.hinted(spec.cache_hint)
        self.lda = k.parameter("lda", I64, "leading dimension")
        self.inca = 1 if spec.contiguous_rows else k.parameter("inca", I64, "step along A's other axis")
        k.exit(alpha == 0)


def updated(old: Vector, lefts: Sequence[Value], rights: Sequence[Value]) -> Vector:
    """Each element plus the product of its two factors."""
    terms = zip(lefts, rights, old.to(old.dtype.accumulator), strict=True)
    return Vector.pack([fma(left, right, element) for left, right, element in terms], old.dtype)
