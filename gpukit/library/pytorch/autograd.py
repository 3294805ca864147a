"""Gives the formulas to autograd: for the custom ops, and for a plain call, which goes round the dispatcher."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpukit.errors import InputError
from gpukit.library.pytorch.custom_ops import CUSTOM_OPS, CustomOp
from gpukit.library.pytorch.gradients import FORMULAS, Arguments, lacking_gradient


def refusal(name: str, lacking: str) -> InputError:
    return InputError(f"{name} needs a gradient, and {lacking} has none; detach it or use no_grad()")


def call_with_gradients(op: CustomOp, arguments: Arguments, needed: Sequence[str]) -> list[Tensor]:
    """As `op(arguments)`, where no tracer follows. PyTorch's wrapper for custom ops takes ten times as long."""
    return list(GpukitFunction.apply(op, arguments, needed, *[arguments[name] for name in needed]))


class GpukitFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, op: CustomOp, arguments: Arguments, needed: Sequence[str], *_: Tensor) -> tuple[Tensor, ...]:
        results = op(arguments)
        _save(ctx, op, {name: value for name, value in arguments.items() if value is not None}, needed, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *result_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *map(_gradients(ctx, result_gradients).get, ctx.needed)


def _save(ctx: Any, op: CustomOp, arguments: Arguments, needed: Sequence[str], results: Sequence[Tensor]) -> None:
    ctx.formula = FORMULAS[op.op]
    ctx.needed = needed
    saved = {name: value for name, value in arguments.items() if name not in op.inputs}
    saved |= ctx.formula.saved(arguments, *results)
    tensors = {name: value for name, value in saved.items() if isinstance(value, Tensor)}
    ctx.save_for_backward(*tensors.values())
    ctx.tensor_names = tuple(tensors)
    ctx.others = {name: value for name, value in saved.items() if name not in tensors}
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, result_gradients: Sequence[Tensor | None]) -> Mapping[str, Tensor]:
    if all(gradient is None for gradient in result_gradients):
        return {}
    saved = ctx.others | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
    gradients: Mapping[str, Tensor] = ctx.formula.gradients(saved, ctx.needed, *result_gradients)
    return gradients


def _set_up(op: CustomOp, ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Arguments, output: Any) -> None:
    """A call that has no gradient is refused only once one is asked for, as PyTorch's own ops are.

    The functions refuse sooner. But a traced graph calls the op itself, and so does a gradient's own formula.
    """
    given, options = op.unpack(inputs, keyword_only_inputs)
    needed = [name for name, tensor in given.items() if getattr(tensor, "requires_grad", False)]
    ctx.lacking = [(name, what) for name in needed if (what := lacking_gradient(op.op, name, given))]
    if not ctx.lacking:
        _save(ctx, op, given | op.parsed(options), needed, output)


def _backward(op: CustomOp, ctx: Any, result_gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    if ctx.lacking:
        raise refusal(*ctx.lacking[0])
    gradients = _gradients(ctx, result_gradients)
    return tuple(gradients.get(name) if name in ctx.needed else None for name in op.inputs)


for _op in CUSTOM_OPS.values():
    if not _op.written:  # PyTorch takes no formula for an op that works in place
        torch.library.register_autograd(
            _op.qualified_name, partial(_backward, _op), setup_context=partial(_set_up, _op)
        )
