"""The simulator's own encoding of a tensor map, and where the chunks of a box lie in global and in shared memory."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpukit.dtypes import BF16, F16, F32, F64, I32, I64, U8, U16, U32, U64, Array, DType
from gpukit.errors import UnsupportedError
from gpukit.targets import VECTOR_BYTES
from gpukit.tensor_maps import MAP_BYTES, MAP_TYPES, MAX_RANK, SWIZZLES, TensorMap, refusal

# A map is 16 words. Its fields have the names and the values that tensormap.replace gives them, so the innermost axis
# comes first, and strides are in bytes.
WORD_BYTES = 8
HEADER_FIELDS = {"swizzle_mode": 0, "elemtype": 4, "rank": 8}  # the first of each one's four bits
WORDS: dict[str, Sequence[int]] = {
    "global_address": [0],
    **{field: [1] for field in HEADER_FIELDS},
    "global_dim": range(2, 7),
    "box_dim": range(7, 12),
    "global_stride": range(12, 16),
}
_TF32 = 11
ELEMENT_TYPES = dict(enumerate((U8, U16, U32, I32, U64, I64, F16, F32))) | {9: F64, 10: BF16, _TF32: F32}
_MAGIC = 0x7E50 << 16  # in the header, tells a tensor map from other bytes


def swizzled(addresses: Array, width: int, base_offset: int = 0) -> Array:
    """Shared addresses after a swizzle of `width` bytes, or none for 0.

    A chunk's place in its row is XORed with the low bits of the number of its 128-byte line.
    """
    if not width:
        return addresses
    lines = (addresses >> 7) - base_offset
    moved: Array = addresses ^ lines * VECTOR_BYTES % width
    return moved


def with_field(headers: Array, field: str, values: Array) -> Array:
    """Header words with one field replaced. A kernel may build a map from zeros, so this marks them as headers too."""
    shift = HEADER_FIELDS[field]
    replaced: Array = headers & ~np.uint64(15 << shift) | np.minimum(values, 15) << shift | _MAGIC
    return replaced


def _check_rows(tensor_map: TensorMap) -> None:
    swizzle = tensor_map.swizzle
    row = int(tensor_map.box[-1]) * tensor_map.dtype.size
    if row < swizzle:
        raise UnsupportedError(
            f"the simulator does not support a box whose rows ({row} bytes) are narrower than its swizzle ({swizzle})"
        )


def encode(tensor_map: TensorMap, address: int) -> bytes:
    """A GPU's encoding is opaque, so any will do. In this one only the first word looks like an address."""
    _check_rows(tensor_map)
    dtype = MAP_TYPES[tensor_map.type_number]
    modes = {
        "swizzle_mode": SWIZZLES.index(tensor_map.swizzle),
        "elemtype": _TF32 if tensor_map.tf32 else next(key for key, each in ELEMENT_TYPES.items() if each == dtype),
        "rank": len(tensor_map.shape) - 1,
    }
    fields: dict[str, Sequence[int]] = {
        "global_address": [address],
        "rank": [sum(modes[field] << shift for field, shift in HEADER_FIELDS.items()) | _MAGIC],
        "global_dim": tensor_map.shape,
        "box_dim": tensor_map.box,
        "global_stride": [stride * dtype.size for stride in tensor_map.strides[:-1]],
    }
    words = np.zeros(MAP_BYTES // WORD_BYTES, np.uint64)
    for field, values in fields.items():
        words[list(WORDS[field][: len(values)])] = list(map(int, reversed(values)))
    return words.tobytes()


@dataclass(frozen=True)
class DecodedTensorMap:
    """Axes are outermost first, and sizes and strides are in elements."""

    address: int
    dtype: DType
    swizzle: int
    tf32: bool
    shape: list[int]
    box: list[int]
    strides: list[int]  # of all but the last axis
    fault: str | None  # why the driver would not have made it

    @property
    def element_bytes(self) -> int:
        return self.dtype.size

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.element_bytes

    def chunks(self, corners: Array) -> tuple[Array, Array]:
        """For the box at each corner, the address of each 16-byte chunk, and its bytes that lie inside the tensor."""
        size = self.element_bytes
        columns = corners[:, -1:] * size + np.arange(0, self.box[-1] * size, VECTOR_BYTES)
        addresses = self.address + columns
        inside = ((self.shape[-1] * size - columns).clip(0, VECTOR_BYTES) * (columns >= 0)).astype(np.uint8)
        for axis in reversed(range(len(self.strides))):
            at = (corners[:, axis, None] + np.arange(self.box[axis]))[:, :, None]
            addresses = (at * (self.strides[axis] * size) + addresses[:, None]).reshape(len(at), -1)
            inside = (((at >= 0) & (at < self.shape[axis])) * inside[:, None]).reshape(len(at), -1)
        return addresses, inside


@functools.lru_cache(maxsize=64)
def decode(encoded: bytes) -> DecodedTensorMap | None:
    """The inverse of `encode`, or None if the bytes are no tensor map."""
    words = np.frombuffer(encoded, np.int64).tolist()
    address, header = words[:2]
    swizzle_mode, elemtype, last_axis = (header >> shift & 15 for shift in HEADER_FIELDS.values())
    if header & ~0xFFF != _MAGIC or swizzle_mode >= len(SWIZZLES) or elemtype not in ELEMENT_TYPES:
        return None

    def outermost_first(field: str, count: int) -> list[int]:
        return [words[at] for at in reversed(WORDS[field][:count])]

    dtype = ELEMENT_TYPES[elemtype]
    swizzle = SWIZZLES[swizzle_mode]
    shape = outermost_first("global_dim", last_axis + 1)
    box = outermost_first("box_dim", last_axis + 1)
    pitches = outermost_first("global_stride", last_axis)
    strides = [pitch // dtype.size for pitch in pitches]
    tensor_map = TensorMap("", dtype, tuple(shape), (*strides, 1), tuple(box), swizzle)
    fault = refusal(tensor_map)
    if last_axis >= MAX_RANK:
        fault = f"it takes 1 to {MAX_RANK} axes"
    elif any(each % VECTOR_BYTES for each in (address, *pitches)):
        fault = f"its address and its strides are multiples of {VECTOR_BYTES} bytes"
    if not fault:
        _check_rows(tensor_map)
    return DecodedTensorMap(address, dtype, swizzle, elemtype == _TF32, shape, box, strides, fault)
