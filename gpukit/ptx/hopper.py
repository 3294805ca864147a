"""Instructions from sm_90 on: mbarriers, the tensor memory accelerator (TMA), clusters and wgmma."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpukit.dtypes import BF16, BOOL, F16, F32, I32, I64, U32, DType
from gpukit.errors import BuildError
from gpukit.ptx import ir
from gpukit.ptx.builder import Kernel
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.values import Condition, Value, Var, guard, instruction, operand, ptx_type
from gpukit.ptx.vectors import Vector
from gpukit.ptx.warp import ALL_LANES

WARPGROUP = 128


def elect(k: Kernel) -> Value:
    """True in one lane of the warp, and always the same one."""
    chosen = Value(k.code, k.code.register(BOOL), BOOL)
    k.code.emit("elect.sync", ir.Pair("_", chosen.register), ALL_LANES)
    return chosen


def keep_registers(k: Kernel, count: int, more: bool) -> None:
    """A warpgroup gives registers back, or waits to take more."""
    k.code.emit(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32", count)


def named_barrier(k: Kernel, name: Value | int, threads: int, wait: bool = True) -> None:
    k.code.emit("bar.sync" if wait else "bar.arrive", operand(name, I32), threads)


def cluster_arrive(k: Kernel, releases: bool = True) -> None:
    k.code.emit(f"barrier.cluster.arrive.{'release' if releases else 'relaxed'}")


def cluster_wait(k: Kernel) -> None:
    k.code.emit("barrier.cluster.wait.acquire")


def in_block(pointer: Pointer, rank: Value) -> Pointer:
    """The same place in the shared memory of another block of the cluster."""
    base = instruction("mapa.shared::cluster.u32", I32, pointer.base, rank)
    return Pointer("shared::cluster", pointer.dtype, base, pointer.offset)


@dataclass(frozen=True)
class MBarrier:
    """A phase ends when all its arrivals, and all the bytes that they announced, have come."""

    at: Pointer

    def initialise(self, arrivals: int) -> None:
        self.at.base.code.emit("mbarrier.init.shared::cta.b64", self.at.address, arrivals)

    def arrive(self, where: Condition = None) -> None:
        space = "shared::cta" if self.at.space == "shared" else self.at.space
        self.at.base.code.emit(f"mbarrier.arrive.{space}.b64", "_", self.at.address, guard=guard(where))

    def arrive_expecting(self, size: int) -> None:
        self.at.base.code.emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", self.at.address, size)

    def wait(self, parity: Value) -> None:
        """Until the phase of this parity has ended."""
        code = self.at.base.code
        again, done = code.label("wait"), code.register(BOOL)
        code.body.append(ir.Label(again))
        code.emit("mbarrier.try_wait.parity.shared::cta.b64", done, self.at.address, operand(parity, I32))
        code.emit("bra", again, guard=ir.Not(done))


def publish_mbarriers(k: Kernel) -> None:
    """After `initialise` and before a barrier, so that the TMA and other blocks see them."""
    k.code.emit("fence.mbarrier_init.release.cluster")


def fence_for_tma(k: Kernel) -> None:
    """Makes this thread's writes to shared memory visible to the TMA and to wgmma."""
    k.code.emit("fence.proxy.async.shared::cta")


class Tensor:
    """A tensor map parameter. Coordinates are those of a box's first element, outermost first."""

    def __init__(self, k: Kernel, name: str, doc: str = "") -> None:
        self.code, self.map = k.code, k.tensor_map(name, doc)

    def _box(self, coordinates: Sequence[Value]) -> ir.Address:
        innermost_first = ir.Braces(tuple(operand(value, I32) for value in reversed(coordinates)))
        return ir.Address(self.map.register, 0, (innermost_first,))

    def prefetch_map(self) -> None:
        self.code.emit("prefetch.tensormap", ir.Address(self.map.register))

    def load(self, target: Pointer, coordinates: Sequence[Value], landed: MBarrier, blocks: int = 1) -> None:
        """With several `blocks`, each gets the box at the same place, and hears of it on its own barrier."""
        opcode = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = target.address, self._box(coordinates), landed.at.address
        if blocks == 1:
            self.code.emit(opcode, *operands)
        else:
            self.code.emit(f"{opcode}.multicast::cluster", *operands, 2**blocks - 1)

    def store(self, source: Pointer, coordinates: Sequence[Value]) -> None:
        """As a group of its own: see `wait_for_stores`."""
        opcode = f"cp.async.bulk.tensor.{len(coordinates)}d.global.shared::cta.bulk_group"
        self.code.emit(opcode, self._box(coordinates), source.address)
        self.code.emit("cp.async.bulk.commit_group")


def wait_for_stores(k: Kernel, pending: int) -> None:
    """Until all but the last `pending` of this thread's TMA stores have read their shared memory."""
    k.code.emit("cp.async.bulk.wait_group.read", pending)


def store_matrices(row: Pointer, tiles: Vector) -> None:
    """The reverse of `load_matrices`."""
    is_16_bit = tiles.dtype is row.dtype and row.dtype.size == 2
    if row.space != "shared" or not is_16_bit or len(tiles.words) not in (1, 2, 4):
        raise BuildError("stmatrix writes 1, 2 or 4 tiles of 16-bit elements to shared memory")
    words = ir.Braces(tuple(word.register for word in tiles.words))
    row.base.code.emit(f"stmatrix.sync.aligned.m8n8.x{len(tiles.words)}.shared.b16", row.address, words)


@dataclass(frozen=True)
class Described:
    """A wgmma operand in shared memory."""

    descriptor: Value
    dtype: DType
    is_k_major: bool


def wgmma(a: Described | Vector, b: Described, total: Sequence[Var], keep: Value | bool) -> None:
    """A warpgroup starts adding a (64 x 16) times b (16 x n) to `total`, or without `keep` overwriting it."""
    if a.dtype not in (F16, BF16) or b.dtype is not a.dtype:
        raise BuildError(f"wgmma multiplies f16 by f16 or bf16 by bf16, not {a.dtype} by {b.dtype}")
    if len(total) % 4 or not 4 <= len(total) <= 128 or not all(isinstance(c, Var) and c.dtype is F32 for c in total):
        raise BuildError("wgmma accumulates in place, into 4 to 128 k.var of f32")
    shared = [each for each in (a, b) if isinstance(each, Described)]
    sources = [operand(each.descriptor, I64) for each in shared]
    if isinstance(a, Vector):
        sources.insert(0, ir.Braces(tuple(operand(word, U32) for word in a.words)))
    name, cells = ptx_type(a.dtype), ir.Braces(tuple(cell.register for cell in total))
    flags = operand(keep, BOOL), 1, 1, *(int(not each.is_k_major) for each in shared)
    opcode = f"wgmma.mma_async.sync.aligned.m64n{2 * len(total)}k16.f32.{name}.{name}"
    total[0].code.emit(opcode, cells, *sources, *flags)


def begin_products(k: Kernel) -> None:
    """Orders earlier use of registers before the wgmmas that follow."""
    k.code.emit("wgmma.fence.sync.aligned")


def commit_products(k: Kernel) -> None:
    k.code.emit("wgmma.commit_group.sync.aligned")


def wait_for_products(k: Kernel, pending: int) -> None:
    k.code.emit("wgmma.wait_group.sync.aligned", pending)
