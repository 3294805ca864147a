"""System calls

These stand for a `call` to `vprintf`, which is `printf`, and to `__assertfail`, which is a failed `assert`. The
threads of one `printf` print in their order in the grid.
"""

from functools import partial

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.decode import Decoder, form
from gpukit.sim.units.printf import Conversion, parse_format
from gpukit.sizes import round_up


def _read_string(batch: Batch, thread: Array, address: int, limit: int | None = None) -> bytes:
    """The bytes up to a zero, or up to the limit. A string that leaves its buffer is a fault."""
    start = np.array([address], np.uint64).view(np.int64)
    [access] = batch.memory.locate(batch.pc, "generic", start, 1, thread, "read")
    rest = access.region.data[access.offsets[0] :][: access.region.size - access.low][:limit]
    text, zero, _ = rest.tobytes().partition(b"\0")
    if not zero and len(text) != limit:
        batch.memory.locate(batch.pc, "generic", start + len(text), 1, thread, "read")
    return text


def _read_arguments(batch: Batch, threads: Threads, addresses: Array, sizes: list[int]) -> list[list[int]]:
    """The bits of each thread's arguments. Each lies at the next multiple of its size."""
    values = np.empty((threads.count, len(sizes)), np.uint64)
    offset = 0
    for column, size in enumerate(sizes):
        offset = round_up(offset, size)
        values[:, column] = batch.memory.load(batch.pc, "generic", addresses + offset, size, threads.index)
        offset += size
    rows: list[list[int]] = values.tolist()
    return rows


@form("call.vprintf")
def print_formatted(ins: Decoder) -> Step:
    """The result is the number of arguments, or -1 for a null format."""
    result, format_address, arguments_address = ins.operands(3)
    read_format = ins.source(format_address, "u64")
    read_arguments = ins.source(arguments_address, "s64")
    write = ins.dest(result, "s32")

    def step(batch: Batch, threads: Threads) -> None:
        texts = {}
        counts = np.full(batch.size, -1, np.int32)
        formats = read_format(batch.registers)
        for address, users in threads.group_by(formats):
            if not address:
                continue
            pieces = parse_format(_read_string(batch, users.index[:1], address))
            sizes = [size for piece in pieces if isinstance(piece, Conversion) for size in piece.argument_sizes]
            counts[users.index] = len(sizes)
            rows = _read_arguments(batch, users, users.pick(read_arguments(batch.registers)), sizes)
            for thread, row in zip(users.index.tolist(), rows, strict=True):
                arguments = iter(row)
                read_string = partial(_read_string, batch, np.array([thread]))
                parts = (each if isinstance(each, bytes) else each.format(arguments, read_string) for each in pieces)
                texts[thread] = b"".join(parts)
        batch.launch.printed.extend(texts[thread] for thread in sorted(texts))
        write(batch.registers, counts, threads)

    return step


@form("call.__assertfail")
def fail_assertion(ins: Decoder) -> Step:
    [message] = ins.operands(1)
    read_message = ins.source(message, "u64")

    def step(batch: Batch, threads: Threads) -> None:
        address, users = next(threads.group_by(read_message(batch.registers)))
        condition = _read_string(batch, users.index[:1], address).decode(errors="replace")
        batch.fault("trap", f"the kernel failed an assertion: {condition}", "trap", users.index)

    return step
