"""cuTensorMapEncodeTiled, held to the limits that the driver's manual gives, and not to gpukit's own copy of them."""

import ctypes
from ctypes import c_uint, c_uint64

from gpukit.dtypes import dtype_named
from gpukit.sim.units.tensor_map_encoding import encode
from gpukit.tensor_maps import TensorMap
from tests.standin.pointers import host_array
from tests.standin.status import Status, demand

_TFLOAT32 = 11
# The rest flush or pack.
_TYPES = dict(enumerate(("u8", "u16", "u32", "i32", "u64", "i64", "f16", "f32", "f64", "bf16"))) | {_TFLOAT32: "f32"}
_SWIZZLE_BYTES = (0, 32, 64, 128)


class TensorMapCalls:
    def cuTensorMapEncodeTiled(
        self, out, kind, rank, address, shape, strides, box, steps, interleave, swizzle, promotion, fill
    ):
        demand(self.sm >= 90, Status.NOT_SUPPORTED)
        demand(out and out % 64 == 0 and address and address % 16 == 0 and 1 <= rank <= 5, Status.INVALID_VALUE)
        demand(shape and strides and box and steps and promotion <= 3, Status.INVALID_VALUE)
        shape = host_array(shape, rank, c_uint64).tolist()
        strides = host_array(strides, rank - 1, c_uint64).tolist()
        box, steps = (host_array(pointer, rank, c_uint).tolist() for pointer in (box, steps))
        demand(all(1 <= extent <= 2**32 for extent in shape), Status.INVALID_VALUE)
        demand(all(stride % 16 == 0 and stride < 2**40 for stride in strides), Status.INVALID_VALUE)
        demand(all(1 <= side <= 256 for side in box) and all(1 <= step <= 8 for step in steps), Status.INVALID_VALUE)
        demand(kind in _TYPES and swizzle < len(_SWIZZLE_BYTES), Status.NOT_SUPPORTED)
        demand(not interleave and not fill and set(steps) == {1}, Status.NOT_SUPPORTED)
        dtype = dtype_named(_TYPES[kind])
        size = dtype.size
        width = _SWIZZLE_BYTES[swizzle]
        demand(box[0] * size % 16 == 0 and (not width or box[0] * size <= width), Status.INVALID_VALUE)
        in_elements = (*(stride // size for stride in strides[::-1]), 1)
        tensor_map = TensorMap("", dtype, tuple(shape[::-1]), in_elements, tuple(box[::-1]), width, kind == _TFLOAT32)
        ctypes.memmove(out, encode(tensor_map, address), 128)
