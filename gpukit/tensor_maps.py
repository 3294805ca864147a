"""A tensor map tells the tensor memory accelerator (TMA) how to copy one box of a strided tensor at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpukit.dtypes import BF16, F16, F32, F64, I32, I64, U8, U16, U32, U64, UNSIGNED, DType
from gpukit.targets import VECTOR_BYTES

MAP_BYTES = 128
MAP_ALIGN = 64
MAX_RANK = 5
MAX_BOX = 256
SWIZZLES = (0, 32, 64, 128)  # in the order of the driver's enumeration
MAP_TYPES = (U8, U16, U32, I32, U64, I64, F16, F32, F64, BF16)  # likewise


@dataclass(frozen=True)
class TensorMap:
    """The argument for a by-value CUtensorMap in tiled mode. Elements outside `shape` load as zero.
    They are not stored either, except that a row is always written up to a multiple of 16 bytes.

    Axes are outermost first, the reverse of a PTX instruction's coordinates. The origin is the buffer's element 0.
    """

    buffer: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    box: tuple[int, ...]
    swizzle: int = 0  # bytes
    tf32: bool = False  # whether loads round f32 to the nearest tf32, as CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 does

    @property
    def type_name(self) -> str:
        return "tf32" if self.tf32 else self.dtype.name

    @property
    def type_number(self) -> int:
        """Its place in `MAP_TYPES`. A type that the driver lacks is moved as plain bits."""
        return MAP_TYPES.index(self.dtype if self.dtype in MAP_TYPES else UNSIGNED[self.dtype.size])


def refusal(tensor_map: TensorMap) -> str | None:
    """Why cuTensorMapEncodeTiled would refuse the map, or None. A launch checks that its address is aligned."""
    return next(_refusals(tensor_map), None)


def _refusals(tensor_map: TensorMap) -> Iterator[str]:
    """Only the first is meaningful: each later check assumes that those before it passed."""
    shape = tensor_map.shape
    strides = tensor_map.strides
    box = tensor_map.box
    swizzle = tensor_map.swizzle
    size = tensor_map.dtype.size
    if not 1 <= len(shape) <= MAX_RANK:
        yield f"it takes 1 to {MAX_RANK} axes, not {len(shape)}"
    if not len(shape) == len(strides) == len(box):
        yield f"its shape, strides and box have {len(shape)}, {len(strides)} and {len(box)} axes"
    if swizzle not in SWIZZLES:
        yield f"its swizzle is 0, 32, 64 or 128 bytes, not {swizzle}"
    if not all(1 <= extent <= 2**32 for extent in shape):
        yield f"its extents run from 1 to 2^32, and the shape is {list(shape)}"
    if strides[-1] != 1:
        yield f"its last axis must have stride 1, not {strides[-1]}"
    for stride in strides[:-1]:
        if stride * size % VECTOR_BYTES or not 0 <= stride * size < 2**40:
            yield f"its outer strides are multiples of {VECTOR_BYTES} bytes from 0 to under 2^40, not {stride * size}"
    if not all(1 <= side <= MAX_BOX for side in box):
        yield f"the sides of its box run from 1 to {MAX_BOX}, and the box is {list(box)}"
    row_bytes = box[-1] * size
    if row_bytes % VECTOR_BYTES:
        yield f"a row of its box must be a multiple of {VECTOR_BYTES} bytes, not {row_bytes}"
    if row_bytes > swizzle > 0:
        yield f"a row of its box has {row_bytes} bytes, more than its swizzle of {swizzle}"
