"""Registers each op as `torch.ops.gpukit.NAME`. Its schema comes from its Problem, so a new option needs nothing here.

The inputs are positional, and the options are keywords. An option that is no number or flag is text, as its flag is.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpukit.library.adapters import TorchAdapter
from gpukit.library.calls import call, op_request
from gpukit.library.einsum import EINSUM, OPERAND_NAMES
from gpukit.library.pytorch.fakes import FAKES
from gpukit.library.work import FrozenMapping
from gpukit.ops import OPS
from gpukit.ops.options import DTYPE, FLAG, REAL, SIZE, as_text

SETTINGS = ("backend", "variant", "arch")  # which every op has beside its options
_TEXT = "str"
_SCHEMA_TYPES = {REAL: "float", FLAG: "bool", SIZE: "SymInt"}
_HOST_COUNTS = "host_counts"
_IN_PLACE = {"ger": "a"}
_ADAPTER = TorchAdapter()


class CustomOp:
    """An op as PyTorch knows it. Here its arguments are one dict, of its tensors, options and settings by name."""

    def __init__(self, op: str) -> None:
        problem = OPS["contract" if op == EINSUM else op]
        self.op = op
        self.written = _IN_PLACE.get(op)
        self.required = () if op == EINSUM else problem.inputs
        self.inputs = OPERAND_NAMES if op == EINSUM else problem.inputs + problem.side_inputs
        self.counts_name = problem.host_counts
        self.options = {
            name: option for name, option in problem.options().items() if name not in (*self.inputs, "dtype")
        }
        self._types = {name: _SCHEMA_TYPES.get(option.kind, _TEXT) for name, option in self.options.items()}
        self._types |= dict.fromkeys(SETTINGS, _TEXT)

        name = op.replace("-", "_")
        self.qualified_name = f"gpukit::{name}"
        torch.library.define(self.qualified_name, self._schema(), tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(self.qualified_name, "default", self._run)
        torch.library.register_fake(self.qualified_name, self._fake)
        self.overload = getattr(torch.ops.gpukit, name).default

    def _schema(self) -> str:
        kinds = dict.fromkeys(self.required, "Tensor") | ({self.written: "Tensor(a!)"} if self.written else {})
        tensors = [f"{kinds.get(name, 'Tensor?')} {name}" for name in self.inputs]
        keywords = [f"{kind}? {name}=None" for name, kind in self._types.items()]
        if self.counts_name:  # not a tensor on the CPU, which would keep the op out of Inductor's CUDA graphs
            keywords.append(f"SymInt[]? {_HOST_COUNTS}=None")
        parameters = ", ".join([*(["Tensor[] operands"] if self.op == EINSUM else tensors), "*", *keywords])
        return f"({parameters}) -> {'()' if self.written else 'Tensor[]'}"

    def __call__(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        """Calls the op, through PyTorch's dispatcher if anything records it. An argument that is None is left out."""
        if not torch.compiler.is_dynamo_compiling():
            inputs = {name: given for name in self.inputs if (given := arguments.get(name)) is not None}
            if self.required and not _ADAPTER.is_recorded(inputs[self.required[0]], inputs):
                return self._run_unpacked(inputs, {name: arguments[name] for name in self._types if name in arguments})
        tensors = {name: arguments.get(name) for name in self.inputs}
        keywords = {}
        for name, kind in self._types.items():
            if (value := arguments.get(name)) is not None:
                keywords[name] = _option_text(value) if kind == _TEXT else value
        if self.counts_name and isinstance(tensors[self.counts_name], list):
            keywords[_HOST_COUNTS] = tensors[self.counts_name]
            tensors[self.counts_name] = None
        positional = [*tensors.values()]
        if self.op == EINSUM:
            positional = [[tensor for tensor in positional if tensor is not None]]
        results: list[Tensor] = self.overload(*positional, **keywords)
        return [tensors[self.written]] if self.written else results

    def unpack(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs, and the options with the settings, from the arguments that the dispatcher passes."""
        options = {name: value for name, value in keywords.items() if value is not None}
        if self.op == EINSUM:
            (positional,) = positional
            options["operands"] = len(positional)
        inputs = {name: tensor for name, tensor in zip(self.inputs, positional, strict=False) if tensor is not None}
        if self.counts_name and _HOST_COUNTS in options:
            inputs[self.counts_name] = options.pop(_HOST_COUNTS)
        return inputs, options

    def parsed(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The same options, with those that travel as text as the op's Problem holds them."""
        texts = {name: value for name, value in options.items() if name in self.options and isinstance(value, str)}
        return {**options, **{name: self.options[name].parse(name, text) for name, text in texts.items()}}

    def _run(self, *positional: Any, **keywords: Any) -> list[Tensor] | None:
        results = self._run_unpacked(*self.unpack(positional, keywords))
        return None if self.written else results

    def _run_unpacked(self, inputs: dict[str, Any], options: dict[str, Any]) -> list[Tensor]:
        backend = options.pop("backend", None) or "auto"
        variant = options.pop("variant", None)
        arch = options.pop("arch", None)
        return call(op_request(self.op, options, variant, arch), inputs, backend)

    def _fake(self, *positional: Any, **keywords: Any) -> list[Tensor] | None:
        inputs, options = self.unpack(positional, keywords)
        return FAKES[self.op](**inputs, **self.parsed(options))


def is_traced(first: Any) -> bool:
    """Whether something other than autograd follows a call that has this first input."""
    return bool(torch.compiler.is_dynamo_compiling() or _ADAPTER.is_recorded(first, {}))


@torch.compiler.assume_constant_result
def _dtype_name(dtype: Any) -> str:
    return str(DTYPE.check(dtype))


def _option_text(value: Any) -> str:
    """As `as_text`, for the values that only Python can give too."""
    if isinstance(value, (type, torch.dtype)):
        name: str = _dtype_name(value)
        return name
    if isinstance(value, FrozenMapping):
        return ",".join([f"{axis}={size}" for axis, size in value])
    return as_text(tuple(value) if isinstance(value, (list, range)) else value)


CUSTOM_OPS = {op: CustomOp(op) for op in (*OPS, EINSUM) if op in FAKES}
