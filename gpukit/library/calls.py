"""Sends a call to the side that its first array is on."""

from typing import Any

from gpukit.library import device, host
from gpukit.library.kinds import kind_of
from gpukit.library.work import OpWork, Work, as_option


def call(work: Work, arrays: dict[str, Any], backend: str) -> list[Any]:
    given = {name: array for name, array in arrays.items() if array is not None}
    first = next(iter(given.values()), None)
    kind = kind_of(first)
    if kind.is_on_device(first):
        return device.call(work, given, backend, first, kind)
    return host.call(work, given, backend)


def op_work(op: str, variant: str | None, arch: str | None, /, **options: Any) -> OpWork:
    work = OpWork(op, tuple(options.items()), variant, arch)
    try:
        hash(work)
    except TypeError:
        frozen = [(name, value if value.__hash__ else as_option(value)) for name, value in work.options]
        return OpWork(op, tuple(frozen), variant and str(variant), arch and str(arch))
    return work
