"""Element types, for arrays and for the builder's registers."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gpukit.errors import InputError, unknown

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Literal["float", "signed", "unsigned", "bool", "complex"]
    numpy: np.dtype[Any]
    aliases: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to nearest."""
        return float(ml_dtypes.finfo(self.numpy).eps) / 2

    @property
    def smallest_normal(self) -> float:
        return float(ml_dtypes.finfo(self.numpy).smallest_normal)

    @property
    def accumulator(self) -> "DType":
        """The float type in which arithmetic on this one is done."""
        return F64 if self is F64 else F32


F16 = DType("f16", "float", np.dtype(np.float16), ("fp16", "half"))
BF16 = DType("bf16", "float", np.dtype(ml_dtypes.bfloat16))
F32 = DType("f32", "float", np.dtype(np.float32), ("fp32", "float"))
F64 = DType("f64", "float", np.dtype(np.float64), ("fp64", "double"))
I8 = DType("i8", "signed", np.dtype(np.int8))
I16 = DType("i16", "signed", np.dtype(np.int16))
I32 = DType("i32", "signed", np.dtype(np.int32))
I64 = DType("i64", "signed", np.dtype(np.int64))
U8 = DType("u8", "unsigned", np.dtype(np.uint8))
U16 = DType("u16", "unsigned", np.dtype(np.uint16))
U32 = DType("u32", "unsigned", np.dtype(np.uint32))
U64 = DType("u64", "unsigned", np.dtype(np.uint64))
BOOL = DType("bool", "bool", np.dtype(np.bool_))
C64 = DType("c64", "complex", np.dtype(np.complex64))

FLOATS = (F16, BF16, F32, F64)
DTYPES = (*FLOATS, I8, I16, I32, I64, U8, U16, U32, U64, BOOL, C64)
UNSIGNED = {dtype.size: dtype for dtype in (U8, U16, U32, U64)}

_BY_NAME = {name: dtype for dtype in DTYPES for name in (dtype.name, dtype.numpy.name, *dtype.aliases)}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}


def dtype_named(name: str) -> DType:
    """The type called `f16`, `float16`, `fp16` or `F16`."""
    if (dtype := _BY_NAME.get(name.strip().lower())) is None:
        raise unknown("dtype", name, (dtype.name for dtype in DTYPES))
    return dtype


def dtype_of(array: Array) -> DType:
    if (dtype := _BY_NUMPY.get(array.dtype)) is None:
        raise InputError(f"arrays of {array.dtype} are not supported; use {', '.join(map(str, DTYPES))}")
    return dtype
