"""What softmax and attention share on the host: mask options and their checks."""

from collections.abc import Sequence

import numpy as np

from gpukit.dtypes import BOOL, Array, dtype_of
from gpukit.errors import InputError
from gpukit.layouts import Layout, Placeholder
from gpukit.ops.options import choice
from gpukit.ops.problem import Operand, check_broadcasts

ALIGNMENT = choice("causal alignment", "bottom-right", "top-left")
MASK = choice("mask", "none", "random", "padding")
# An additive mask hides a score with -inf, the lowest float, -1e9 or -10000. bf16 rounds the last up to -9984.
_HIDING = -9000


def check_mask(mask: Array, shape: Sequence[int], takes_bias: bool = False) -> Array:
    """Returns the mask, if it has a mask's type and broadcasts to the scores' `shape`."""
    dtype = dtype_of(mask)
    if not (dtype is BOOL or dtype.is_integer):
        rule = f"the mask is {dtype}, and must be bool or integer, true where a score takes part"
        raise InputError(f"{rule}; {_float_mask_advice(mask, takes_bias)}" if dtype.is_float else rule)
    check_broadcasts("the mask", mask.shape, shape)
    return mask


def _float_mask_advice(mask: Array, takes_bias: bool) -> str:
    """How to convert a float mask. It depends on the values, since no comparison turns a bias into a mask."""
    remedy = "pass that as bias" if takes_bias else "add that to x first"
    if isinstance(mask, Placeholder):  # on a GPU, where they are not read
        return f"convert it only if it holds nothing but 0 and -inf, since a bias is no mask: {remedy}"
    with np.errstate(invalid="ignore"):  # bf16 warns of a NaN
        is_additive = np.all((mask == 0) | (mask <= _HIDING))
    if is_additive:
        return "for this additive mask, pass mask == 0"
    if np.all((mask == 0) | (mask == 1)):
        return "if its ones take part, pass mask == 1"
    return f"its values are those of a bias, and a bias is no mask: {remedy}"


def made_up_mask(kind: str, random_shape: Sequence[int], padding_shape: Sequence[int]) -> dict[str, Operand]:
    """The operand for a made-up mask, by name. Empty for the kind `none`.

    `random` hides a quarter of the scores, and `padding` up to half of each row, at its end.
    """

    def scattered(rng: "np.random.Generator") -> Array:
        return np.asarray(rng.integers(0, 4, random_shape, np.uint8), bool)

    def padded(rng: "np.random.Generator") -> Array:
        *rows, width = padding_shape
        lengths = rng.integers((width + 1) // 2, width + 1, (*rows, 1))
        return np.arange(width) < lengths

    if kind == "random":
        return {"mask": Operand(Layout.dense(BOOL, random_shape), make=scattered)}
    if kind == "padding":
        return {"mask": Operand(Layout.dense(BOOL, padding_shape), make=padded)}
    return {}
