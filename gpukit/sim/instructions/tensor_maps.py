"""Changes to tensor maps

A map is checked when a copy uses it. Its elements are one apart, with no interleave, and those outside it are zero:
other settings are refused.
"""

import numpy as np

from gpukit.dtypes import Array
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.program import MemoryWrite
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.decode import Decoder, form
from gpukit.sim.instructions.load_store import SCOPES
from gpukit.sim.instructions.matrix import sync_whole_warps
from gpukit.sim.units.tensor_map_encoding import ELEMENT_TYPES, HEADER_FIELDS, WORD_BYTES, WORDS, with_field
from gpukit.targets import WARP
from gpukit.tensor_maps import MAP_ALIGN, MAP_BYTES, MAX_RANK, SWIZZLES

_WIDE_FIELDS = ("global_address", "global_stride")
_FIELDS_BY_AXIS = ("box_dim", "global_dim", "global_stride", "element_stride")
# The values that the simulator has, of each field that takes a constant.
_CONSTANTS = {
    "elemtype": tuple(ELEMENT_TYPES),
    "swizzle_mode": range(len(SWIZZLES)),
    **dict.fromkeys(("interleave_layout", "swizzle_atomicity", "fill_mode"), (0,)),
}
_FIELDS = ("global_address", "rank", *_FIELDS_BY_AXIS, *_CONSTANTS)


def _check_aligned(batch: Batch, threads: Threads, addresses: Array) -> None:
    misaligned = threads.index[addresses % MAP_ALIGN != 0]
    if len(misaligned):
        batch.fault("misaligned", f"a tensor map must be at a multiple of {MAP_ALIGN} bytes", "write", misaligned)


@form("tensormap.replace", "b32 b64", f"tile {' '.join(_FIELDS)} global shared shared::cta b1024")
def replace_field(ins: Decoder) -> Step:
    field = ins.choice(_FIELDS)
    address, *ordinal, value = ins.operands(3 if field in _FIELDS_BY_AXIS else 2)
    axis = ins.constant(ordinal[0]) if ordinal else 0
    if (ins.bits == 64) != (field in _WIDE_FIELDS):
        ins.fail(f".{field} is no .{ins.type}")
    if not 0 <= axis < MAX_RANK:
        ins.fail(f"the ordinal runs from 0 to {MAX_RANK - 1}")
    if field in _CONSTANTS and ins.constant(value) not in _CONSTANTS[field]:
        ins.refuse(f"a tensor map whose .{field} is {value}")
    space, read_address = ins.address(address, ins.space())
    read_value = ins.source(value, ins.type)
    words = WORDS.get(field, ())[axis:]  # none for a field that is not kept
    ins.op.stores = MemoryWrite(space, WORD_BYTES)

    def step(batch: Batch, threads: Threads) -> None:
        addresses = threads.pick(read_address(batch.registers))
        values = threads.pick(read_value(batch.registers)).astype(np.uint64)
        _check_aligned(batch, threads, addresses)
        if field == "element_stride" and (values != 1).any():
            ins.refuse("a tensor map whose .element_stride is not 1")
        if words:
            addresses = addresses + words[0] * WORD_BYTES
            if field in HEADER_FIELDS:
                headers = batch.memory.load(batch.pc, space, addresses, WORD_BYTES, threads.index)
                values = with_field(headers, field, values)
            batch.memory.store(batch.pc, space, addresses, values, threads.index)

    return step


@form("tensormap.cp_fenceproxy", "", f"global shared::cta tensormap::generic release {SCOPES} sync aligned")
def copy_and_fence(ins: Decoder) -> Step:
    """Each lane copies one word."""
    target, source, size = ins.operands(3)
    if ins.constant(size) != MAP_BYTES:
        ins.fail(f"the size is {MAP_BYTES}")
    _, read_target = ins.address(target, "global")
    _, read_source = ins.address(source, "shared")
    word_bytes = MAP_BYTES // WARP
    ins.op.stores = MemoryWrite("global", word_bytes)
    ins.gather_warp()

    def step(batch: Batch, threads: Threads) -> None:
        sync_whole_warps(batch, threads)
        sources = threads.pick(read_source(batch.registers))
        targets = threads.pick(read_target(batch.registers))
        _check_aligned(batch, threads, sources | targets)
        offsets = threads.index % WARP * word_bytes
        words = batch.memory.load(batch.pc, "shared", sources + offsets, word_bytes, threads.index)
        batch.memory.store(batch.pc, "global", targets + offsets, words, threads.index)
        sync_whole_warps(batch, threads)

    return step


@form("fence.proxy.tensormap::generic", "", f"acquire release {SCOPES}")
def fence_proxy(ins: Decoder) -> Step:
    if ins.choice(("acquire", "release")) == "release":
        ins.operands(0)
        return lambda batch, threads: None
    _, read_map = ins.address(ins.operands(2)[0], "generic")
    return lambda batch, threads: batch.observer.on_tensor_map_fence(threads, threads.pick(read_map(batch.registers)))
