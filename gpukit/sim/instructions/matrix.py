"""Tensor cores

Across a warp, one register is a tile of 8 rows: lane 4g + t holds the t-th quarter of row g. A
fragment is a grid of such tiles, and products are summed in f32 (f64 for f64, exactly for integers).
With `--bit-exact` they are rounded as the target's tensor cores round them. On sm_89, sums of e4m3
and e5m2 [always are](simulator.md#fp8).
"""

import re

import numpy as np

from gpukit.dtypes import Array
from gpukit.ptx import ir
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.program import MemoryWrite
from gpukit.sim.engine.regions import ITEMS
from gpukit.sim.engine.registers import NUMPY
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.decode import Decoder, form
from gpukit.sim.instructions.packed import join_halves, split_halves
from gpukit.sim.units.mma import OperandCache, accumulator_elements, accumulator_matrix, can_multiply
from gpukit.sim.units.tensor_core_rounding import rounded_product
from gpukit.targets import WARP

# By operand type: the shapes, and the accumulator types.
_PRODUCTS = {
    "f16": ("m16n8k8 m16n8k16", "f16 f32"),
    "bf16": ("m16n8k8 m16n8k16", "f32"),
    "tf32": ("m16n8k4 m16n8k8", "f32"),
    "f64": ("m8n8k4 m16n8k4 m16n8k8 m16n8k16", "f64"),
    "s8": ("m8n8k16 m16n8k16 m16n8k32", "s32"),
    "u8": ("m8n8k16 m16n8k16 m16n8k32", "s32"),
    "e4m3": ("m16n8k16 m16n8k32", "f16 f32"),
    "e5m2": ("m16n8k16 m16n8k32", "f16 f32"),
}
_SHAPES = " ".join(sorted({shape for shapes, _ in _PRODUCTS.values() for shape in shapes.split()}))
_ALL_LANES = np.array([0xFFFF_FFFF], np.uint32)
_ROW_BYTES = 16  # of an 8 x 8 matrix of 16-bit elements


def check_whole_warps(batch: Batch, threads: Threads) -> None:
    if threads.count != WARP * np.count_nonzero(threads.bits):
        partial = threads.mask & (threads.bits != 0xFFFF_FFFF).repeat(WARP)
        message = "a matrix instruction needs all 32 lanes, and some have exited or do not exist"
        batch.fault("deadlock", message, "wait", np.flatnonzero(partial))


def sync_whole_warps(batch: Batch, threads: Threads) -> None:
    """For an instruction that waits for its warp, and then shares out the accesses among the lanes as it likes."""
    check_whole_warps(batch, threads)
    batch.observer.on_warp_barrier(threads, _ALL_LANES)


def _shape(ins: Decoder) -> tuple[int, int, int]:
    """The M, N and K of an mma. It is refused unless the simulator has that shape for its types and layouts."""
    d_type, a_type, b_type, c_type = ins.types
    shapes, d_types = _PRODUCTS.get(a_type, ("", ""))
    shape = ins.choice(_SHAPES.split())
    layouts = [word for word in ins.modifiers if word in ("row", "col")]
    if (
        shape not in shapes.split()
        or c_type != d_type
        or d_type not in d_types.split()
        or layouts != ["row", "col"]
        or not can_multiply(a_type, b_type)
    ):
        ins.refuse()
    m, n, k = map(int, re.findall(r"\d+", shape))
    return m, n, k


def operand_slots(ins: Decoder, operand: ir.Operand, count: int, bits: int) -> tuple[int, ...]:
    """The registers of A or B. The step takes them as they are stored, since the cache goes by their identity."""
    slots = ins.source_slots(ins.items(operand, count), bits)
    return ins.fail(f"A and B must be {bits}-bit registers") if slots is None else slots


def add_product(
    batch: Batch, a: Array, b: Array, c: list[Array], types: tuple[str, str], saturates: bool
) -> list[Array]:
    """The elements of A B + C, for 8 columns. `a` and `b` are [warp, row or column, k], of these PTX `types`."""

    def add(product: Array, old: Array) -> Array:
        if old.dtype != np.int32:
            return (product + old).astype(old.dtype, copy=False)
        total = product.astype(np.int64) + old
        return (total.clip(-(2**31), 2**31 - 1) if saturates else total).astype(np.int32)

    if product := rounded_product("mma", *types, batch.program.module.sm, batch.launch.bit_exact):
        total = product(a, b, accumulator_matrix([batch.full(value) for value in c]))
        return [np.ascontiguousarray(value) for value in accumulator_elements(total)]
    return list(map(add, accumulator_elements(a @ b.transpose(0, 2, 1)), c))


@form("mma", "f16 bf16 tf32 f32 f64 e4m3 e5m2 s8 u8 s32", f"sync aligned row col rn satfinite {_SHAPES}", type_count=4)
def multiply_accumulate(ins: Decoder) -> Step:
    d_type, a_type, b_type, _ = ins.types
    m, n, k = _shape(ins)
    d_operand, a_operand, b_operand, c_operand = ins.operands(4)
    register_bits = max(ir.TYPE_BITS[a_type], 32)
    per_register = WARP * register_bits // ir.TYPE_BITS[a_type]  # elements, across the warp
    a_slots = operand_slots(ins, a_operand, m * k // per_register, register_bits)
    b_slots = operand_slots(ins, b_operand, n * k // per_register, register_bits)
    saturates = ins.has("satfinite")
    is_packed = d_type == "f16"
    register_type = "f16x2" if is_packed else d_type
    register_count = m // 8 if is_packed else m // 4
    c_readers = [ins.source(item, register_type) for item in ins.items(c_operand, register_count)]
    d_writers = [ins.dest(item, register_type) for item in ins.items(d_operand, register_count)]
    ins.gather_warp()

    def step(batch: Batch, threads: Threads) -> None:
        check_whole_warps(batch, threads)
        registers = batch.registers
        cache = batch.state(OperandCache)
        a = cache.matrix([registers[slot] for slot in a_slots], a_type, m)
        b = cache.matrix([registers[slot] for slot in b_slots], b_type, n)
        c = [read(registers) for read in c_readers]
        if is_packed:
            c = [half for word in c for half in split_halves(word, NUMPY["f16"])]
        d = add_product(batch, a, b, c, (a_type, b_type), saturates)
        if is_packed:
            d = list(map(join_halves, d[::2], d[1::2]))
        for write, value in zip(d_writers, d, strict=True):
            write(registers, value, threads)

    return step


def _transpose_matrices(words: Array) -> Array:
    """Each run of 32 words is an 8 x 8 matrix of 16-bit elements."""
    halves = np.ascontiguousarray(words).view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(halves.transpose(0, 2, 1)).view(np.uint32).reshape(words.shape)


def _of_addressing_lanes(values: Array, matrices: int) -> Array:
    """The entries of the lanes that give an address: lane 8j + i gives that of row i of matrix j."""
    return values.reshape(-1, WARP)[:, : 8 * matrices].ravel()


@form("ldmatrix stmatrix", "b16", "sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
def load_or_store_matrices(ins: Decoder) -> Step:
    matrices = int(ins.choice(("x1", "x2", "x4")).removeprefix("x"))
    ins.gather_warp()
    return _load_matrices(ins, matrices) if ins.name == "ldmatrix" else _store_matrices(ins, matrices)


def _load_matrices(ins: Decoder, matrices: int) -> Step:
    target, address = ins.operands(2)
    space, read_address = ins.address(address, ins.space())
    writers = [ins.dest(item, "b32") for item in ins.items(target, matrices)]
    transposes = ins.has("trans")

    def step(batch: Batch, threads: Threads) -> None:
        check_whole_warps(batch, threads)
        addresses = _of_addressing_lanes(threads.pick(read_address(batch.registers)), matrices)
        lanes = _of_addressing_lanes(threads.index, matrices)
        rows = batch.memory.load(batch.pc, space, addresses, _ROW_BYTES, lanes)
        words = rows.view(np.uint32).reshape(-1, matrices, WARP)
        if transposes:
            words = _transpose_matrices(words)
        for matrix, write in enumerate(writers):
            write(batch.registers, threads.spread(words[:, matrix].ravel()), threads)

    return step


def _store_matrices(ins: Decoder, matrices: int) -> Step:
    address, source = ins.operands(2)
    space, read_address = ins.address(address, ins.space())
    readers = [ins.source(item, "b32") for item in ins.items(source, matrices)]
    transposes = ins.has("trans")
    ins.op.stores = MemoryWrite(space, _ROW_BYTES)

    def step(batch: Batch, threads: Threads) -> None:
        check_whole_warps(batch, threads)
        addresses = _of_addressing_lanes(threads.pick(read_address(batch.registers)), matrices)
        lanes = _of_addressing_lanes(threads.index, matrices)
        words = np.stack([threads.pick(read(batch.registers)).reshape(-1, WARP) for read in readers], axis=1)
        if transposes:
            words = _transpose_matrices(words)
        batch.memory.store(batch.pc, space, addresses, words.ravel().view(ITEMS[_ROW_BYTES]), lanes)

    return step


@form("movmatrix", "b16", "sync aligned m8n8 trans")
def transpose_matrix(ins: Decoder) -> Step:
    target, source = ins.operands(2)
    read = ins.source(source, "b32")
    write = ins.dest(target, "b32")
    ins.gather_warp()

    def step(batch: Batch, threads: Threads) -> None:
        check_whole_warps(batch, threads)
        write(batch.registers, _transpose_matrices(batch.full(read(batch.registers))), threads)

    return step
