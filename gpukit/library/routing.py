"""Runs a function's call at once, or as a custom op where PyTorch has to see it.

PyTorch's dispatcher costs as much as all the rest of a warm call, so a call that nothing records goes round it.
`torch.compile` traces `call_op`, which therefore asks whether it is being traced before it uses any cache.
"""

import sys
from typing import Any

from gpukit.library import device, host
from gpukit.library.adapters import adapter_for
from gpukit.library.calls import op_request


def call_op(
    op: str, arrays: dict[str, Any], options: dict[str, Any], backend: str, variant: str | None, arch: str | None
) -> list[Any]:
    """Runs the op on those of the arrays that are not None, and returns its results."""
    given = {}
    first = None
    for name, array in arrays.items():
        if array is not None:
            given[name] = array
            if first is None:
                first = array
    compiler = sys.modules.get("torch.compiler")
    if (compiler and compiler.is_dynamo_compiling()) or (adapter := adapter_for(first)).is_recorded(first, given):
        from gpukit.library.pytorch.dispatch import dispatch  # it imports PyTorch

        return dispatch(op, given, {**options, "backend": backend, "variant": variant, "arch": arch})
    request = op_request(op, options, variant, arch)
    if adapter.is_on_device(first):  # as in `calls.call`, which would look up the adapter again
        return device.call(request, given, backend, first, adapter)
    return host.call(request, given, backend)
