"""Instructions from sm_90 on: mbarriers, the tensor memory accelerator (TMA) and clusters."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpukit.dtypes import BOOL, I32
from gpukit.errors import BuildError
from gpukit.ptx import ir
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, guard, instruction, operand, ptx_type
from gpukit.ptx.vectors import Vector
from gpukit.ptx.warp import ALL_LANES


def elect(k: Kernel) -> Value:
    """True in one lane of the warp, and always the same one."""
    chosen = Value(k.code, k.code.register(BOOL), BOOL)
    k.code.emit("elect.sync", ir.Pair("_", chosen.register), ALL_LANES)
    return chosen


def setmaxnreg(k: Kernel, count: int, increase: bool) -> None:
    """Sets the registers of each thread of a warpgroup. An increase waits until another has given enough back."""
    k.code.emit(f"setmaxnreg.{'inc' if increase else 'dec'}.sync.aligned.u32", count)


def named_barrier(k: Kernel, name: Value | int, threads: int, wait: bool = True) -> None:
    """A barrier for `threads` threads of the block. Without `wait`, this one arrives and goes on."""
    k.code.emit("bar.sync" if wait else "bar.arrive", operand(name, I32), threads)


def cluster_arrive(k: Kernel, releases: bool = True) -> None:
    k.code.emit(f"barrier.cluster.arrive.{'release' if releases else 'relaxed'}")


def cluster_wait(k: Kernel) -> None:
    k.code.emit("barrier.cluster.wait.acquire")


def mapa(pointer: Pointer, rank: Value) -> Pointer:
    """The same place in the shared memory of another block of the cluster."""
    base = instruction("mapa.shared::cluster.u32", I32, pointer.base, rank)
    return Pointer("shared::cluster", pointer.dtype, base, pointer.offset)


@dataclass(frozen=True)
class MBarrier:
    """An mbarrier. A phase ends when all its arrivals, and all the bytes that they announced, have come."""

    at: Pointer

    def initialise(self, arrivals: int) -> None:
        self.at.base.code.emit("mbarrier.init.shared::cta.b64", self.at.address, arrivals)

    def arrive(self, where: Condition = None) -> None:
        space = "shared::cta" if self.at.space == "shared" else self.at.space
        self.at.base.code.emit(f"mbarrier.arrive.{space}.b64", "_", self.at.address, guard=guard(where))

    def arrive_expect_tx(self, size: int) -> None:
        """Arrives, and announces that asynchronous copies or stores will bring `size` bytes."""
        self.at.base.code.emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", self.at.address, size)

    def arrive_after_copies(self) -> None:
        """Arrives once all of this thread's cp.async so far have landed. The thread itself goes on."""
        self.at.base.code.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64", self.at.address)

    def wait(self, parity: Value, sees_cluster: bool = False) -> None:
        """Waits until the phase of this parity has ended. To read what other blocks stored, set `sees_cluster`."""
        code = self.at.base.code
        again = code.label("wait")
        done = code.register(BOOL)
        code.body.append(ir.Label(again))
        scope = ".acquire.cluster" if sees_cluster else ""
        code.emit(f"mbarrier.try_wait.parity{scope}.shared::cta.b64", done, self.at.address, operand(parity, I32))
        code.emit("bra", again, guard=ir.Not(done))


def st_async(target: Pointer, vector: Vector, landed: MBarrier) -> None:
    """Stores in another block's shared memory, and counts the bytes on that block's mbarrier. It needs no fence."""
    code = target.base.code
    code.needs_version((8, 1))
    opcode = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{len(vector.words)}.b32"
    code.emit(opcode, target.address, ir.Braces(tuple(word.register for word in vector.words)), landed.at.address)


def fence_mbarrier_init(k: Kernel) -> None:
    """Lets the TMA and other blocks see new mbarriers. It goes after `initialise`, and before a barrier."""
    k.code.emit("fence.mbarrier_init.release.cluster")


def fence_proxy_async(k: Kernel) -> None:
    """Makes this thread's writes to shared memory visible to the TMA and to wgmma."""
    k.code.emit("fence.proxy.async.shared::cta")


class TmaDescriptor:
    """A tensor map parameter. Coordinates are those of a box's first element, outermost first."""

    def __init__(self, k: Kernel, name: str, doc: str = "") -> None:
        self.code = k.code
        self.map = k.tensor_map(name, doc)

    def _box(self, coordinates: Sequence[Value]) -> ir.Address:
        innermost_first = ir.Braces(tuple(operand(value, I32) for value in reversed(coordinates)))
        return ir.Address(self.map.register, 0, (innermost_first,))

    def prefetch(self) -> None:
        self.code.emit("prefetch.tensormap", ir.Address(self.map.register))

    def load(self, target: Pointer, coordinates: Sequence[Value], landed: MBarrier, blocks: int = 1) -> None:
        """Starts copying a box to shared memory. With several `blocks` it is multicast to the same place in each."""
        opcode = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = target.address, self._box(coordinates), landed.at.address
        if blocks == 1:
            self.code.emit(opcode, *operands)
        else:
            self.code.emit(f"{opcode}.multicast::cluster", *operands, 2**blocks - 1)

    def store(self, source: Pointer, coordinates: Sequence[Value]) -> None:
        """Starts copying a box to global memory, as a bulk group of its own: see `bulk_wait_read`."""
        opcode = f"cp.async.bulk.tensor.{len(coordinates)}d.global.shared::cta.bulk_group"
        self.code.emit(opcode, self._box(coordinates), source.address)
        self.code.emit("cp.async.bulk.commit_group")


def bulk_load(target: Pointer, source: Pointer, count: int, landed: MBarrier) -> None:
    """Starts copying a run of elements to shared memory. Both addresses and its size are multiples of 16 bytes."""
    opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    target.base.code.emit(opcode, target.address, source.address, count * target.dtype.size, landed.at.address)


def bulk_add(target: Pointer, source: Pointer, count: int) -> None:
    """Starts adding such a run to global memory, each element atomically, as a bulk group of its own."""
    opcode = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.add.{ptx_type(target.dtype)}"
    target.base.code.emit(opcode, target.address, source.address, count * target.dtype.size)
    target.base.code.emit("cp.async.bulk.commit_group")


def bulk_wait_read(k: Kernel, pending: int) -> None:
    """Waits until all but the last `pending` of this thread's bulk groups have read their shared memory."""
    k.code.emit("cp.async.bulk.wait_group.read", pending)


def stmatrix(row: Pointer, tiles: Vector) -> None:
    """The reverse of `ldmatrix`."""
    is_16_bit = tiles.dtype is row.dtype and row.dtype.size == 2
    if row.space != "shared" or not is_16_bit or len(tiles.words) not in (1, 2, 4):
        raise BuildError("stmatrix writes 1, 2 or 4 tiles of 16-bit elements to shared memory")
    words = ir.Braces(tuple(word.register for word in tiles.words))
    row.base.code.emit(f"stmatrix.sync.aligned.m8n8.x{len(tiles.words)}.shared.b16", row.address, words)
