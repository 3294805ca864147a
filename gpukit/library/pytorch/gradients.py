"""The gradients of the ops that have them.

Each formula takes what its call saved and the gradients of the call's results, which are None where they are unused.
It returns the inputs' by name.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpukit.library.pytorch.custom_ops import CUSTOM_OPS
from gpukit.ops.contract.frontend.contraction import ADDENDS

Arguments = Mapping[str, Any]  # a call's tensors, options and settings, by name
Gradients = dict[str, Tensor]

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Each takes the gradient of the activation's result, and its argument.
_ACTIVATION_GRADIENTS = {
    "gelu": torch.ops.aten.gelu_backward,
    "gelu-tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
}


class Formula(NamedTuple):
    """How to differentiate an op."""

    gradients: Callable[..., Gradients]  # of the saved arguments, the inputs that need one, and the results' gradients
    saved: Callable[..., dict[str, Any]]  # of the arguments and the results: the tensors to keep until then


def _nothing_saved(arguments: Arguments, y: Tensor) -> dict[str, Any]:
    return {}


def _transpose(saved: Arguments, needed: Collection[str], dy: Tensor) -> Gradients:
    return {"x": dy.mT}


def _permute(saved: Arguments, needed: Collection[str], dy: Tensor) -> Gradients:
    return {"x": dy.movedim(tuple(range(dy.ndim)), saved["axes"])}


def _softmax_saved(arguments: Arguments, y: Tensor) -> dict[str, Any]:
    return {"y": y}


def _softmax(saved: Arguments, needed: Collection[str], dy: Tensor) -> Gradients:
    """A hidden score has a weight of 0, and so gets a gradient of 0."""
    dx = torch.ops.aten._softmax_backward_data(dy, saved["y"], -1, dy.dtype)
    return {"x": _scaled(dx, saved.get("scale", 1))}


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _attention_saved(arguments: Arguments, o: Tensor, lse: Tensor | None = None) -> dict[str, Any]:
    inputs = {name: arguments[name] for name in CUSTOM_OPS["attention"].inputs if name in arguments}
    return inputs | {"o": o, "lse": lse}


def _attention(saved: Arguments, needed: Collection[str], do: Tensor | None, dlse: Tensor | None = None) -> Gradients:
    lse = saved["lse"]
    if lse is None:  # the call came from a graph that was traced while nothing needed a gradient
        _, lse = CUSTOM_OPS["attention"]({**saved, "return_lse": True})
    extras = [name for name in ("bias", "sinks") if name in needed]
    arguments = {
        **saved,
        **{f"return_d{name}": True for name in extras},
        "do": torch.zeros_like(saved["o"]) if do is None else do,
        "lse": lse,
        "dlse": dlse,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "variant": None,  # the forward pass's is not one of the backward's
    }
    return dict(zip(("q", "k", "v", *extras), CUSTOM_OPS["attention-backward"](arguments), strict=True))


def _matmul_saved(arguments: Arguments, y: Tensor) -> dict[str, Any]:
    """c is kept only where its values are needed, since the caller may go on to change it."""
    saved = {"a": arguments["a"], "b": arguments["b"]}
    saved["addend_types"] = {name: arguments[name].dtype for name in ADDENDS if name in arguments}
    if arguments.get("activation") == "relu":
        saved["y"] = y
    elif arguments.get("activation") in _ACTIVATION_GRADIENTS:
        saved |= {name: arguments.get(name) for name in ADDENDS}
    return saved


def _matmul(saved: Arguments, needed: Collection[str], dy: Tensor) -> Gradients:
    """Autograd itself sums the gradients of c and the bias over the axes that they lack."""
    activation = saved.get("activation")
    if activation == "relu":
        dy = torch.ops.aten.threshold_backward(dy, saved["y"], 0)
    elif activation in _ACTIVATION_GRADIENTS:
        (before,) = CUSTOM_OPS["matmul"]({**saved, "activation": None})  # the forward kernel never stored it
        dy = _ACTIVATION_GRADIENTS[activation](dy, before)
    gradients = {}
    for name, factor in (("c", saved.get("beta", 0)), ("bias", 1)):
        if name in needed:
            gradients[name] = _scaled(dy.to(torch.promote_types(dy.dtype, saved["addend_types"][name])), factor)
    if "a" in needed or "b" in needed:
        gradients |= _operand_gradients(saved, needed, dy)
    return gradients


def _operand_gradients(saved: Arguments, needed: Collection[str], dy: Tensor) -> Gradients:
    """da = alpha dy b^T and db = alpha a^T dy, with a vector taken as a row of a or a column of b."""
    a, b = saved["a"], saved["b"]
    is_a_vector = a.ndim == 1
    is_b_vector = b.ndim == 1
    left = a[None] if is_a_vector else a.mT if saved.get("trans_a") else a
    right = b[:, None] if is_b_vector else b.mT if saved.get("trans_b") else b
    dy = dy.unsqueeze(-1) if is_b_vector else dy
    dy = dy.unsqueeze(-2) if is_a_vector else dy
    dy = dy.to(torch.promote_types(a.dtype, b.dtype))  # an f32 result's would keep 16-bit operands off the tensor cores

    options = {name: saved.get(name) for name in ("alpha", "precision", "backend", "arch")}
    gradients = {}
    if "a" in needed:
        da = _product_like(left, dy, right.mT, options)
        gradients["a"] = da[0] if is_a_vector else da.mT if saved.get("trans_a") else da
    if "b" in needed:
        db = _product_like(right, left.mT, dy, options)
        gradients["b"] = db[:, 0] if is_b_vector else db.mT if saved.get("trans_b") else db
    return gradients


def _product_like(operand: Tensor, left: Tensor, right: Tensor, options: Arguments) -> Tensor:
    """`left @ right`, with the operand's shape, type and order in memory, so that autograd need not copy it.

    Batch axes along which the operand is broadcast join the contracted axis. So a weight's gradient is one product.
    """
    if operand.stride(-1) != 1 and operand.stride(-2) == 1:
        return _product_like(operand.mT, right.mT, left.mT, options).mT
    rank = max(left.ndim, right.ndim)
    summed = [axis for axis in range(-rank, -2) if axis < -operand.ndim or operand.shape[axis] == 1]
    if summed:
        left, right = (_with_rows_from(each[(None,) * (rank - each.ndim)], summed) for each in (left.mT, right))
        left = left.mT
    (product,) = CUSTOM_OPS["matmul"]({**options, "a": left, "b": right, "out_dtype": operand.dtype})
    return product.reshape(operand.shape)


def _with_rows_from(matrices: Tensor, axes: Sequence[int]) -> Tensor:
    """Stacks the matrices along these batch axes into taller ones."""
    first = -2 - len(axes)
    return matrices.movedim(tuple(axes), tuple(range(first, -2))).flatten(first, -2)


FORMULAS = {
    "transpose": Formula(_transpose, _nothing_saved),
    "batched-transpose": Formula(_transpose, _nothing_saved),
    "permute": Formula(_permute, _nothing_saved),
    "softmax": Formula(_softmax, _softmax_saved),
    "attention": Formula(_attention, _attention_saved),
    "matmul": Formula(_matmul, _matmul_saved),
}


def lacking_gradient(op: str, name: str, inputs: Mapping[str, Any]) -> str | None:
    """What has no gradient for this input of this call, as words for a message. None if it gets one."""
    if op not in FORMULAS:
        return op.replace("-", "_")
    if op == "matmul" and ("scale_a" in inputs or "scale_b" in inputs or inputs["a"].dtype in _FP8):
        return "matmul with fp8 or scales"
    if "page_table" in inputs:
        return "attention with a page_table"
    return "an ALiBi slope" if name == "alibi" else None
