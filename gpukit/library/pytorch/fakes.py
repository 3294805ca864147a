"""Each op's results as empty tensors, which is all that a compiler needs of them.

Sizes may be symbols here. They are only passed on, since to compare one would fix it in the compiled graph. So an
op's own checks wait until it runs. Each function takes the op's tensors and options by name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from gpukit.dtypes import DType
from gpukit.errors import InputError
from gpukit.library.einsum import EINSUM, OPERAND_NAMES
from gpukit.ops.contract.frontend.contraction import bind
from gpukit.ops.contract.frontend.parser import Spec, parse_einsum, parse_spec
from gpukit.ops.contract.frontend.semirings import SEMIRINGS, SUM_PROD
from gpukit.ops.contract.problems.common import result_type
from gpukit.ops.contract.problems.matmul import Matmul
from gpukit.ops.contract.problems.padding import padding_sides
from gpukit.ops.options import DTYPE
from gpukit.ops.permute.problem import Permute
from gpukit.ops.problem import check_rank


def _own_type(tensor: Tensor) -> DType:
    dtype: DType = DTYPE.check(tensor.dtype)
    return dtype


def _empty(like: Tensor, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
    return like.new_empty(shape, dtype=getattr(torch, (dtype or _own_type(like)).numpy_name))


def _transpose(x: Tensor, **_: Any) -> list[Tensor]:
    check_rank("x", x.shape, 2)
    return [_empty(x, x.mT.shape)]


def _permute(x: Tensor, axes: tuple[int, ...], **_: Any) -> list[Tensor]:
    Permute(shape=(1,) * x.ndim, axes=axes)  # checks the axes
    return [_empty(x, [x.shape[axis] for axis in axes])]


def _ger(**_: Any) -> None:
    """It works in place."""


def _softmax(x: Tensor, out_dtype: DType | None = None, **_: Any) -> list[Tensor]:
    return [_empty(x, x.shape, out_dtype)]


def _attention(q: Tensor, v: Tensor, return_lse: bool = False, **_: Any) -> list[Tensor]:
    o = _empty(q, (*q.shape[:-1], *v.shape[-1:]))
    return [o, _empty(q, q.shape[:-1], _own_type(q).accumulator)] if return_lse else [o]


def _attention_backward(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> list[Tensor]:
    gradients = [_empty(each, each.shape) for each in (q, k, v)]
    for name in ("bias", "sinks"):
        if not given.get(f"return_d{name}"):
            continue
        if name not in given:
            raise InputError(f"return_d{name} needs {name}")
        gradients.append(_empty(given[name], given[name].shape if name == "bias" else q.shape[1:2]))
    return gradients


def _matmul(a: Tensor, b: Tensor, trans_a: bool = False, trans_b: bool = False, **given: Any) -> list[Tensor]:
    rows = [a.shape[-1 if trans_a else -2]] if a.ndim > 1 else []
    columns = [b.shape[-2 if trans_b else -1]] if b.ndim > 1 else []
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *columns)
    scale = "tensor" if "scale_a" in given or "scale_b" in given else None
    same_types = Matmul(dtype=_own_type(a), b_dtype=_own_type(b), out_dtype=given.get("out_dtype"), scale_a=scale)
    return [_empty(a, shape, same_types.layouts()["y"].dtype)]


def _result_type(operands: Sequence[Tensor], options: Mapping[str, Any]) -> DType:
    semiring = SEMIRINGS[options.get("semiring", SUM_PROD.name)]
    return options.get("out_dtype") or result_type(semiring, *map(_own_type, operands))


def _contracted_shape(spec: Spec, operands: Mapping[str, Tensor], sizes: Mapping[str, int]) -> list[int]:
    """The spec is bound to sizes of only 1 and 2, which is enough to show the axes that broadcast."""

    def plain(size: int) -> int:
        return 1 if guard_or_false(size == 1) else 2

    shapes = {name: tuple(map(plain, operand.shape)) for name, operand in operands.items()}
    loops = bind(spec, shapes, {axis: plain(size) for axis, size in sizes.items()})
    extents: dict[str | None, int] = {}
    for name, indices in loops.indices.items():
        extents |= {index.alone: size for index, size in zip(indices, operands[name].shape, strict=True)}
    return [sizes[axis] if axis in sizes else extents[axis] for axis in loops.output]


def _contract(a: Tensor, b: Tensor, spec: str, return_indices: bool = False, **given: Any) -> list[Tensor]:
    shape = _contracted_shape(parse_spec(spec), {"a": a, "b": b}, given.get("sizes", {}))
    y = _empty(a, shape, _result_type([a, b], given))
    return [y, torch.empty_like(y, dtype=torch.int32)] if return_indices else [y]


def _einsum(spec: str, operands: int, **given: Any) -> list[Tensor]:
    tensors = {name: given[name] for name in OPERAND_NAMES[:operands]}
    shape = _contracted_shape(parse_einsum(spec), tensors, {})
    return [_empty(given[OPERAND_NAMES[0]], shape, _result_type([*tensors.values()], given))]


def _conv2d(x: Tensor, w: Tensor, **given: Any) -> list[Tensor]:
    check_rank("x (N, H, W, C)", x.shape, 4, 4)
    check_rank("w (R, S, C / groups, K)", w.shape, 4, 4)
    strides, dilations = (given.get(name, (1,)) for name in ("stride", "dilation"))
    extents = []
    for dimension in (0, 1):
        reach = dilations[dimension % len(dilations)] * (w.shape[dimension] - 1) + 1
        padded = x.shape[1 + dimension] + sum(padding_sides(given.get("padding", (0,)), dimension, reach))
        extents.append((padded - reach) // strides[dimension % len(strides)] + 1)
    return [_empty(x, (x.shape[0], *extents, w.shape[3]), _result_type([x, w], given))]


FAKES: dict[str, Callable[..., list[Tensor] | None]] = {
    "transpose": _transpose,
    "batched-transpose": _transpose,
    "permute": _permute,
    "ger": _ger,
    "softmax": _softmax,
    "attention": _attention,
    "attention-backward": _attention_backward,
    "matmul": _matmul,
    "contract": _contract,
    EINSUM: _einsum,
    "conv2d": _conv2d,
}
