"""The simulator's own encoding of a tensor map, and where the chunks of a box lie in global and in shared memory."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from gpukit.dtypes import Array, DType
from gpukit.errors import UnsupportedError
from gpukit.targets import VECTOR_BYTES
from gpukit.tensor_maps import MAP_BYTES, MAP_TYPES, SWIZZLES, TensorMap

_MAGIC = 0x7E50  # tells a tensor map from other bytes


def swizzled(addresses: Array, width: int, base_offset: int = 0) -> Array:
    """Shared addresses after a swizzle of `width` bytes, or none for 0.

    A chunk's place in its row is XORed with the low bits of the number of its 128-byte line.
    """
    if not width:
        return addresses
    lines = (addresses >> 7) - base_offset
    moved: Array = addresses ^ lines * VECTOR_BYTES % width
    return moved


def encode(tensor_map: TensorMap, address: int) -> bytes:
    """A GPU's encoding is opaque, so any will do. In this one only the first word looks like an address."""
    element_bytes = tensor_map.dtype.size
    swizzle = tensor_map.swizzle
    row = int(tensor_map.box[-1]) * element_bytes
    if row < swizzle:
        raise UnsupportedError(
            f"the simulator does not support a box whose rows ({row} bytes) are narrower than its swizzle ({swizzle})"
        )
    modes = tensor_map.type_number << 4 | tensor_map.tf32 << 2 | SWIZZLES.index(swizzle)
    header = _MAGIC << 16 | len(tensor_map.shape) << 12 | modes
    words = address, header, *tensor_map.shape, *tensor_map.box, *tensor_map.strides[:-1]
    return np.array(list(map(int, words)), np.uint64).tobytes().ljust(MAP_BYTES, b"\0")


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
    address, header, *words = np.frombuffer(encoded, np.int64).tolist()
    if header >> 16 != _MAGIC:
        return None
    rank = header >> 12 & 15
    return DecodedTensorMap(
        address,
        dtype=MAP_TYPES[header >> 4 & 255],
        swizzle=SWIZZLES[header & 3],
        tf32=bool(header & 4),
        shape=words[:rank],
        box=words[rank : 2 * rank],
        strides=words[2 * rank : 3 * rank - 1],
    )
