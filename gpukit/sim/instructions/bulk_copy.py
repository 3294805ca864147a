"""Bulk and tensor copies, and reductions

A copy to shared memory completes only when nothing else can run and a thread waits on its mbarrier. A copy
to global memory reads its source at the wait that covers its group. Tensor maps are in tiled mode.
Reductions go only to global memory. One of f32 flushes subnormals.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpukit.dtypes import Array
from gpukit.ptx import ir
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.program import MemoryWrite
from gpukit.sim.engine.records import GlobalChunks, SharedChunks
from gpukit.sim.engine.regions import Access
from gpukit.sim.engine.registers import NUMPY, Reader
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.atomics import OPERATIONS, apply_in_turn, flushing_add
from gpukit.sim.instructions.conversion import to_tf32
from gpukit.sim.instructions.decode import Decoder, form
from gpukit.sim.instructions.floating import min_or_max
from gpukit.sim.units import tma
from gpukit.sim.units.mbarrier import MbarrierObject, Mbarriers
from gpukit.sim.units.tensor_map_encoding import DecodedTensorMap, decode, swizzled
from gpukit.targets import VECTOR_BYTES
from gpukit.tensor_maps import MAP_ALIGN, MAP_BYTES

_SPACES = ("global", "shared::cta", "shared::cluster")
_RANKS = ("1d", "2d", "3d", "4d", "5d")
_COMPLETE_TX = "mbarrier::complete_tx::bytes"
_COMMON = f"{' '.join(_SPACES)} {_COMPLETE_TX} bulk_group multicast::cluster L2::cache_hint"
_BOX_ALIGN = 128  # in shared memory
# The state spaces of an opcode, without `::cta`. The destination comes first.
_STORE = ("global", "shared")
_LOAD = ("shared", "global")
_CLUSTER_LOAD = ("shared::cluster", "global")
_BETWEEN_BLOCKS = ("shared::cluster", "shared")
# The types that each reduction takes. A tensor's may not be f64.
_REDUCED_TYPES = {
    "add": "u32 s32 u64 f16 bf16 f32 f64",
    **dict.fromkeys(("min", "max"), "u32 s32 u64 s64 f16 bf16"),
    **dict.fromkeys(("inc", "dec"), "u32"),
    **dict.fromkeys(("and", "or", "xor"), "b32 b64 u32 s32 u64 s64"),
}
_REDUCING = f"global shared::cta bulk_group {' '.join(_REDUCED_TYPES)} L2::cache_hint"


@dataclass(frozen=True)
class _CopyShape:
    """How much a copy moves, and how that lies in shared memory."""

    size: int  # bytes
    align: int = VECTOR_BYTES
    tensor_map: DecodedTensorMap | None = None


@dataclass(frozen=True)
class _RangeOperand:
    """The address and the size of a cp.async.bulk: a plain range of bytes."""

    address: Reader
    size: Reader

    def shapes(self, batch: Batch, threads: Threads) -> Iterator[tuple[_CopyShape, Threads]]:
        """Yields each shape of copy that these threads ask for, and the threads that ask for it."""
        for size, users in threads.group_by(self.size(batch.registers)):
            if size % VECTOR_BYTES:
                message = f"bulk copy of {size} bytes, which is no multiple of {VECTOR_BYTES}"
                batch.fault("misaligned", message, "copy", users.index)
            if size:
                yield _CopyShape(size), users

    def chunks(self, batch: Batch, shape: _CopyShape, threads: Threads, stores: bool) -> GlobalChunks:
        """The global memory that these threads copy."""
        addresses = threads.pick(self.address(batch.registers))[:, None] + np.arange(0, shape.size, VECTOR_BYTES)
        return GlobalChunks(addresses, np.full(addresses.shape, VECTOR_BYTES, np.uint8), VECTOR_BYTES)


@dataclass(frozen=True)
class _TensorOperand:
    """The `[tensorMap, {coordinates}]` of a cp.async.bulk.tensor: one box. It has the methods of `_RangeOperand`."""

    space: str  # of the map
    address: Reader  # of the map
    corner: list[Reader]  # outermost first

    def shapes(self, batch: Batch, threads: Threads) -> Iterator[tuple[_CopyShape, Threads]]:
        for address, users in threads.group_by(self.address(batch.registers)):
            # The map is checked as two reads by the first thread, since it is twice as long as its alignment.
            halves = address + np.arange(0, MAP_BYTES, MAP_ALIGN)
            access = batch.memory.locate(batch.pc, self.space, halves, MAP_ALIGN, users.index[[0, 0]], "read")[0]
            vectors = access.low + np.arange(0, MAP_BYTES, VECTOR_BYTES)
            whole_map = replace(
                access, size=VECTOR_BYTES, threads=users.index[:1].repeat(len(vectors)), offsets=vectors
            )
            batch.observer.on_tensor_map_read(whole_map, users)
            tensor_map = decode(access.region.data[access.low :][:MAP_BYTES].tobytes())
            if tensor_map is None or len(tensor_map.shape) != len(self.corner):
                what = "is no tensor map" if tensor_map is None else f"has {len(tensor_map.shape)} axes"
                message = f"a {len(self.corner)}d copy through {access.region.name}, which {what}"
                batch.fault("trap", message, "copy", users.index)
            if tensor_map.fault:
                message = f"a copy through {access.region.name}, which is no valid tensor map: {tensor_map.fault}"
                batch.fault("trap", message, "copy", users.index)
            yield _CopyShape(tensor_map.box_bytes, _BOX_ALIGN, tensor_map), users

    def chunks(self, batch: Batch, shape: _CopyShape, threads: Threads, stores: bool) -> GlobalChunks:
        tensor_map = shape.tensor_map
        assert tensor_map
        corners = np.array([threads.pick(read(batch.registers)) for read in self.corner], np.int64).T
        misaligned = threads.index[corners[:, -1] * tensor_map.element_bytes % VECTOR_BYTES != 0]
        if len(misaligned):
            message = f"a box must start at a multiple of {VECTOR_BYTES} bytes along the tensor's last axis"
            batch.fault("misaligned", message, "copy", misaligned)
        addresses, inside = tensor_map.chunks(corners)
        if stores:
            negative = threads.index[(corners < 0).any(axis=1)]
            if len(negative):
                batch.fault("out-of-bounds", "a tensor store cannot start at a negative coordinate", "write", negative)
            inside = (inside > 0) * np.uint8(VECTOR_BYTES)  # the hardware writes a row's last chunk whole
        return GlobalChunks(addresses, inside, tensor_map.element_bytes)


def _shared_chunks(
    batch: Batch, threads: Threads, space: str, addresses: Array, shape: _CopyShape, action: str
) -> Iterator[tuple[SharedChunks, Threads]]:
    """Yields the shared memory at each address that these threads give, and the threads that give it."""
    for address, users in threads.group_by(addresses):
        region, start, blocks = batch.memory.locate_shared(
            batch.pc, space, address, shape.size, shape.align, users.index, action
        )
        dense = region.base + np.arange(start, start + shape.size, VECTOR_BYTES)
        placed = swizzled(dense, shape.tensor_map.swizzle if shape.tensor_map else 0)
        yield SharedChunks(region, (placed - region.base) // VECTOR_BYTES, blocks), users


@dataclass(frozen=True)
class _SharedDestination:
    """The address that a copy to shared memory writes, and the mbarrier that it completes on."""

    space: str
    address: Reader
    mbarrier: Reader

    def locate(
        self, batch: Batch, threads: Threads, shape: _CopyShape
    ) -> Iterator[tuple[SharedChunks, MbarrierObject, Threads]]:
        """Yields each destination and mbarrier that these threads give, and the threads that give them."""
        addresses = self.address(batch.registers)
        for mbarrier_address, alike in threads.group_by(self.mbarrier(batch.registers)):
            for target, users in _shared_chunks(batch, alike, self.space, addresses, shape, "write"):
                mbarrier, blocks = batch.state(Mbarriers).find(self.space, mbarrier_address, users.index)
                apart = users.index[blocks != target.blocks]
                if len(apart):
                    batch.fault("trap", "the target of a copy and its mbarrier must be in one block", "write", apart)
                yield target, mbarrier, users


def _multicast(batch: Batch, target: SharedChunks, threads: Array, masks: Array) -> tuple[SharedChunks, Array]:
    """The target in every block that a ctaMask names, and for each the position of the thread that sends it."""
    size = batch.geometry.cluster_blocks
    wrong = threads[(masks == 0) | (masks >> size != 0)]
    if len(wrong):
        message = f"a multicast mask must name blocks of its cluster, which has {size}"
        batch.fault("out-of-bounds", message, "write", wrong)
    senders, ranks = np.nonzero(masks[:, None] >> np.arange(size) & 1)
    blocks = target.blocks[senders] // size * size + ranks
    return SharedChunks(target.region, target.chunks, blocks), senders


def _global_to_shared(
    source: _RangeOperand | _TensorOperand, destination: _SharedDestination, read_mask: Reader | None
) -> Step:
    def step(batch: Batch, threads: Threads) -> None:
        for shape, alike in source.shapes(batch, threads):
            for target, mbarrier, users in destination.locate(batch, alike, shape):
                data = tma.read_global(batch, source.chunks(batch, shape, users, stores=False), users.index)
                if shape.tensor_map and shape.tensor_map.tf32:
                    data = to_tf32(data.view(np.float32), "rn").view(data.dtype)
                senders = np.arange(users.count)
                if read_mask:
                    target, senders = _multicast(batch, target, users.index, users.pick(read_mask(batch.registers)))
                tma.start_shared_write(batch, target, mbarrier, users.index[senders], data[senders].__getitem__)

    return step


def _shared_to_global(
    read_source: Reader,
    destination: _RangeOperand | _TensorOperand,
    reduction_of: Callable[[Batch, _CopyShape, Threads], tma.Reduction] | None = None,
) -> Step:
    def step(batch: Batch, threads: Threads) -> None:
        for shape, alike in destination.shapes(batch, threads):
            reduction = reduction_of(batch, shape, alike) if reduction_of else None
            for source, users in _shared_chunks(batch, alike, "shared", read_source(batch.registers), shape, "read"):
                target = destination.chunks(batch, shape, users, stores=True)
                batch.state(tma.BulkStores).start(source, target, users.index, reduction)

    return step


def _shared_to_shared(origin: _RangeOperand, destination: _SharedDestination) -> Step:
    def start(
        batch: Batch, source: SharedChunks, target: SharedChunks, mbarrier: MbarrierObject, threads: Array
    ) -> None:
        local = threads[source.blocks == target.blocks]
        if len(local):
            batch.fault("trap", "a bulk copy from shared memory must go to another block", "write", local)
        items = source.region.items(VECTOR_BYTES)
        reads = tma.start_shared_read(batch, source, threads)
        tma.start_shared_write(batch, target, mbarrier, threads, lambda rows: items[source.index[rows]], reads)

    def step(batch: Batch, threads: Threads) -> None:
        addresses = origin.address(batch.registers)
        for shape, alike in origin.shapes(batch, threads):
            for source, readers in _shared_chunks(batch, alike, "shared", addresses, shape, "read"):
                for target, mbarrier, users in destination.locate(batch, readers, shape):
                    own_blocks = users.index // batch.geometry.padded_threads
                    start(batch, replace(source, blocks=own_blocks), target, mbarrier, users.index)

    return step


def _tensor_operand(ins: Decoder, operand: ir.Operand) -> _TensorOperand:
    if not isinstance(operand, ir.Address) or len(operand.coordinates) != 1:
        ins.fail("expected [map, {coordinates}]")
    rank = int(ins.choice(_RANKS).removesuffix("d"))
    corner = [ins.source(item, "s32") for item in reversed(ins.items(operand.coordinates[0], rank))]
    space, read_address = ins.address(replace(operand, coordinates=()), "generic")
    return _TensorOperand(space, read_address, corner)


def _range_or_tensor(
    ins: Decoder, operand: ir.Operand, space: str, size: ir.Operand | None
) -> _RangeOperand | _TensorOperand:
    """A tensor copy has no `size` operand."""
    if size is None:
        return _tensor_operand(ins, operand)
    _, read_address = ins.address(operand, space)
    return _RangeOperand(read_address, ins.source(size, "u32"))


@form("cp.async.bulk.tensor", "", f"{' '.join(_RANKS)} tile {_COMMON}")
@form("cp.async.bulk", "", _COMMON)
def copy_bulk(ins: Decoder) -> Step:
    spaces = tuple(word.removesuffix("::cta") for word in ins.modifiers if word in _SPACES)
    is_tensor = ins.name.endswith("tensor")
    multicasts = ins.has("multicast::cluster")
    stores = spaces == _STORE
    if (
        spaces not in (_STORE, _LOAD, _CLUSTER_LOAD, _BETWEEN_BLOCKS)
        or (is_tensor and spaces == _BETWEEN_BLOCKS)
        or (multicasts and spaces != _CLUSTER_LOAD)
        or ins.has("bulk_group") != stores
        or ins.has(_COMPLETE_TX) == stores
    ):
        ins.refuse()

    # The operands in their order, and whether this form has each.
    has_operand = {
        "target": True,
        "source": True,
        "size": not is_tensor,
        "mbar": not stores,
        "mask": multicasts,
        "cache policy": ins.has("L2::cache_hint"),
    }
    names = [name for name, present in has_operand.items() if present]
    operands = dict(zip(names, ins.operands(len(names)), strict=True))
    target_space, source_space = spaces
    ins.op.uses_async_proxy = True

    if stores:
        _, read_source = ins.address(operands["source"], "shared")
        target = _range_or_tensor(ins, operands["target"], "global", operands.get("size"))
        ins.op.stores = MemoryWrite("global", 1 if is_tensor else VECTOR_BYTES)  # the tensor's edge may cut a chunk
        return _shared_to_global(read_source, target)

    _, read_target = ins.address(operands["target"], "shared")
    _, read_mbar = ins.address(operands["mbar"], "shared")
    destination = _SharedDestination(target_space, read_target, read_mbar)
    source = _range_or_tensor(ins, operands["source"], source_space, operands.get("size"))
    ins.op.syncs_part_of_block = True
    if spaces == _BETWEEN_BLOCKS:
        assert isinstance(source, _RangeOperand)
        return _shared_to_shared(source, destination)
    read_mask = ins.source(operands["mask"], "u16") if multicasts else None
    return _global_to_shared(source, destination, read_mask)


def _reduce(name: str, type_name: str, target: Access, chunks: Array) -> None:
    dtype = NUMPY[type_name]
    operation: Callable[..., Any] = OPERATIONS[name]
    if type_name == "f32":
        operation = flushing_add
    elif type_name in ("f16", "bf16") and name != "add":
        operation = partial(min_or_max, largest=name == "max")
    per_chunk = VECTOR_BYTES // dtype.itemsize
    index = (target.index[:, None] * per_chunk + np.arange(per_chunk)).ravel()
    apply_in_turn(operation, target.region.items(VECTOR_BYTES).view(dtype), index, [chunks.view(dtype)])


@form("cp.reduce.async.bulk.tensor", "", f"{' '.join(_RANKS)} tile {_REDUCING}")
@form("cp.reduce.async.bulk", "b32 b64 u32 u64 s32 s64 f16 bf16 f32 f64", f"{_REDUCING} noftz")
def reduce_bulk(ins: Decoder) -> Step:
    name = ins.choice(_REDUCED_TYPES)
    types = _REDUCED_TYPES[name].split()
    is_tensor = ins.name.endswith("tensor")
    if not all(map(ins.has, ("global", "shared::cta", "bulk_group"))):
        ins.refuse()
    if not is_tensor and ins.type not in types:
        ins.fail(f"there is no .{name} of .{ins.type}")
    target, source, *rest = ins.operands((2 if is_tensor else 3) + ins.has("L2::cache_hint"))
    _, read_source = ins.address(source, "shared")
    destination = _range_or_tensor(ins, target, "global", None if is_tensor else rest[0])
    ins.op.uses_async_proxy = True
    ins.op.stores = MemoryWrite("global", VECTOR_BYTES)

    def reduction_of(batch: Batch, shape: _CopyShape, threads: Threads) -> tma.Reduction:
        if shape.tensor_map is None:
            return partial(_reduce, name, ins.type)
        type_name = "tf32" if shape.tensor_map.tf32 else shape.tensor_map.dtype.name.replace("i", "s")
        if type_name not in types or type_name == "f64":
            batch.fault("trap", f"there is no .{name} of a tensor of {type_name}", "atomic", threads.index)
        return partial(_reduce, name, type_name)

    return _shared_to_global(read_source, destination, reduction_of)


@form("cp.async.bulk.commit_group")
def commit(ins: Decoder) -> Step:
    ins.operands(0)
    return lambda batch, threads: batch.state(tma.BulkStores).commit(threads)


@form("cp.async.bulk.wait_group", "", "read")
def wait(ins: Decoder) -> Step:
    pending_groups = ins.pending_groups()
    return lambda batch, threads: batch.state(tma.BulkStores).wait(threads, pending_groups, ins.has("read"))


@form("fence.proxy.async", "", "global shared::cta shared::cluster")
def fence_proxy(ins: Decoder) -> Step:
    ins.operands(0)
    space = ins.space()
    return lambda batch, threads: batch.observer.on_proxy_fence(threads, space)


@form("cp.async.bulk.prefetch.tensor", "", f"{' '.join(_RANKS)} L2 global tile L2::cache_hint")
@form("cp.async.bulk.prefetch", "", "L2 global L2::cache_hint")
def prefetch(ins: Decoder) -> Step:
    """It does nothing, but its operand must be well formed."""
    source = ins.operands(1, 3)[0]
    if ins.name.endswith("tensor"):
        _tensor_operand(ins, source)
    else:
        ins.address(source, "global")
    return lambda batch, threads: None
