"""Sends a call to `device` or to `host`, by where its first array is."""

from typing import Any

from gpukit.library import device, host
from gpukit.library.adapters import adapter_for
from gpukit.library.einsum import EINSUM, EinsumRequest
from gpukit.library.work import CallRequest, OpRequest, frozen


def call(request: CallRequest, given: dict[str, Any], backend: str) -> list[Any]:
    """Runs the request on these arrays, and returns its results."""
    first = next(iter(given.values()), None)
    adapter = adapter_for(first)
    if adapter.is_on_device(first):
        return device.call(request, given, backend, first, adapter)
    return host.call(request, given, backend)


def op_request(op: str, options: dict[str, Any], variant: str | None, arch: str | None) -> OpRequest:
    """The request for an op with these options. It can be hashed, even if an option is a list or an array."""
    kind = EinsumRequest if op == EINSUM else OpRequest
    fields = (op, tuple(options), tuple(options.values()), variant, arch)
    request = tuple.__new__(kind, fields)  # twice as quick as kind(*fields)
    try:
        hash(request)
    except TypeError:
        values = [value if value.__hash__ else frozen(value) for value in request.values]
        return kind(op, request.names, tuple(values), variant and str(variant), arch and str(arch))
    return request
