"""The types in the functions' signatures."""

from typing import Literal, TypeVar

ArrayT = TypeVar("ArrayT")
Backend = Literal["auto", "cuda", "sim"]
Alignment = Literal["bottom-right", "top-left"]
Precision = Literal["full", "tf32"]
Boundary = Literal["skip", "clamp", "reflect", "wrap"]
Activation = Literal["relu", "gelu", "gelu-tanh", "silu"]
