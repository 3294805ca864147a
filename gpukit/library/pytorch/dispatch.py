"""Turns a function's call into one of its custom op. `torch.compile` traces this module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpukit.errors import InputError
from gpukit.library.adapters import GENERIC, TorchAdapter
from gpukit.library.pytorch.autograd import call_with_gradients, refusal
from gpukit.library.pytorch.custom_ops import CUSTOM_OPS, CustomOp, is_traced
from gpukit.library.pytorch.gradients import lacking_gradient
from gpukit.library.work import OUT, frozen, thawed
from gpukit.ops.options import DTYPE


def dispatch(op: str, given: dict[str, Any], options: dict[str, Any]) -> list[Tensor]:
    """`given` holds the call's arrays, and `options` its options and settings."""
    custom_op = CUSTOM_OPS[op]
    for name in custom_op.required:
        if name not in given:
            raise InputError(f"{name} must be an array, not None")
    inputs = {name: _as_input(custom_op, name, array) for name, array in given.items() if name != OUT}
    needing = [name for name, array in given.items() if isinstance(array, Tensor) and array.requires_grad]
    needing = needing if torch.is_grad_enabled() else []
    for name in needing:
        _check_gradient(op, name, given)
    if not torch.compiler.is_dynamo_compiling():  # there an option may be a symbol, and is checked when the op runs
        options = {name: _checked(custom_op, name, value) for name, value in options.items()}
    arguments = options | inputs
    hides_lse = bool(needing) and op == "attention" and not options["return_lse"]
    if hides_lse:  # the gradients need it, and autograd can keep only what a call returns
        arguments["return_lse"] = True
    if needing and not is_traced(inputs[custom_op.required[0]]):
        results = call_with_gradients(custom_op, arguments, needing)
    else:
        results = custom_op(arguments)
    if OUT in given:
        return [_copied_to(given[OUT], results[0]), *results[1:]]
    return results[:1] if hides_lse else results


def _as_input(op: CustomOp, name: str, array: Any) -> Any:
    """A tensor, or a list of counts."""
    if isinstance(array, Tensor):
        return array
    if name == op.counts_name:
        counts = [*array] if isinstance(array, list) else [array]  # the caller may change theirs before the gradients
        if all(type(count) in (int, torch.SymInt) for count in counts):
            return counts
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(np.asarray(array))
    return TorchAdapter().from_host(GENERIC.on_host(name, array).copy())


def _check_gradient(op: str, name: str, given: dict[str, Any]) -> None:
    """Refuses the call if this tensor would not get the gradient that it needs."""
    lacking = "a call with out" if OUT in given else lacking_gradient(op, name, given)
    if torch._C._are_functorch_transforms_active():
        lacking = "a call under torch.func"
    if lacking:
        raise refusal(name, lacking)


def _checked(op: CustomOp, name: str, value: Any) -> Any:
    """The value as the op's Problem would hold it. PyTorch's own refusal of a wrong type takes many lines."""
    if value is None or name not in op.options or isinstance(value, torch.SymInt | torch.SymFloat):
        return value
    return op.options[name].check(name, thawed(value if value.__hash__ else frozen(value)))


def _copied_to(out: Any, result: Tensor) -> Tensor:
    """A custom op's results are new tensors."""
    if not isinstance(out, Tensor):
        raise InputError(f"out must be a tensor here, not {type(out).__name__}")
    if out.dtype != result.dtype:
        raise InputError(f"out is {DTYPE.check(out.dtype)}, and the result is {DTYPE.check(result.dtype)}")
    if out.shape != result.shape:
        raise InputError(f"out has shape {list(out.shape)}, and the result has {list(result.shape)}")
    return out.copy_(result)
