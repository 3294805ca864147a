"""cuTensorMapEncodeTiled, held to the limits that the driver's manual gives, and not to gpukit's own copy of them."""

import ctypes
from ctypes import c_uint

from gpukit.dtypes import dtype_named
from gpukit.errors import UnsupportedError
from gpukit.sanitize.driver.pointers import read_list
from gpukit.sanitize.driver.state import DriverState
from gpukit.sanitize.driver.status import CudaStatus, demand
from gpukit.sim.units.tensor_map_encoding import encode
from gpukit.tensor_maps import TensorMap

_TFLOAT32 = 11
# The rest flush or pack.
_TYPES = dict(enumerate(("u8", "u16", "u32", "i32", "u64", "i64", "f16", "f32", "f64", "bf16"))) | {_TFLOAT32: "f32"}
_SWIZZLE_BYTES = (0, 32, 64, 128)


class TensorMapCalls(DriverState):
    def cuTensorMapEncodeTiled(
        self,
        out: int,
        kind: int,
        rank: int,
        address: int,
        shape_at: int,
        strides_at: int,
        box_at: int,
        steps_at: int,
        interleave: int,
        swizzle: int,
        promotion: int,
        fill: int,
    ) -> None:
        demand(self.device.sm >= 90, CudaStatus.NOT_SUPPORTED)
        demand(out and out % 64 == 0 and address and address % 16 == 0 and 1 <= rank <= 5 and promotion <= 3)
        shape = read_list(shape_at, rank)
        strides = read_list(strides_at, rank - 1)
        box = read_list(box_at, rank, c_uint)
        steps = read_list(steps_at, rank, c_uint)
        demand(strides_at and all(1 <= extent <= 2**32 for extent in shape))
        demand(all(stride % 16 == 0 and stride < 2**40 for stride in strides))
        demand(all(1 <= side <= 256 for side in box) and all(1 <= step <= 8 for step in steps))
        lacking = {
            f"data type {kind}": kind not in _TYPES,
            f"swizzle {swizzle}": swizzle >= len(_SWIZZLE_BYTES),
            "interleaving": interleave,
            "filling with NaN": fill,
            "element strides": set(steps) != {1},
        }
        for feature, is_asked_for in lacking.items():
            if is_asked_for:
                raise UnsupportedError(f"the simulator does not support a tensor map with {feature}")
        dtype = dtype_named(_TYPES[kind])
        size = dtype.size
        width = _SWIZZLE_BYTES[swizzle]
        demand(box[0] * size % 16 == 0 and (not width or box[0] * size <= width))
        in_elements = (*(stride // size for stride in strides[::-1]), 1)
        tensor_map = TensorMap("", dtype, tuple(shape[::-1]), in_elements, tuple(box[::-1]), width, kind == _TFLOAT32)
        ctypes.memmove(out, encode(tensor_map, address), 128)
