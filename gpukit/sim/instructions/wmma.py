"""Warp-level matrix operations

The ISA does not say which lane holds which element of a `wmma` fragment. Here they lie as in `mma`, and a fragment
with more registers than it needs repeats them. A load or a store orders its warp's earlier accesses before its own.
"""

import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpukit.dtypes import Array
from gpukit.ptx import ir
from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.program import MemoryWrite
from gpukit.sim.engine.regions import ITEMS
from gpukit.sim.engine.registers import NUMPY, RAW
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.decode import Decoder, form
from gpukit.sim.instructions.matrix import add_product, check_whole_warps, operand_slots, sync_whole_warps
from gpukit.sim.units.mma import OperandCache
from gpukit.targets import VECTOR_BYTES, WARP

_K16 = "m16n16k16 m8n32k16 m32n8k16"
# By operand type: the shapes, and the accumulator types.
_PRODUCTS = {
    "f16": (_K16, "f16 f32"),
    "bf16": (_K16, "f32"),
    "tf32": ("m16n16k8", "f32"),
    "f64": ("m8n8k4", "f64"),
    "s8": (_K16, "s32"),
    "u8": (_K16, "s32"),
}
_SHAPES = f"{_K16} m16n16k8 m8n8k4"
_COMMON = f"sync aligned row col {_SHAPES}"
_ACCESS = f"{_COMMON} global shared shared::cta"
_F16_OPERAND_REGISTERS = 8  # in every shape
_TILE_ROWS = 8


class _Fragment(NamedTuple):
    """A matrix in a warp's registers, as a grid of tiles of 8 rows. B is held transposed, as N x K."""

    rows: int
    columns: int
    type: str
    is_accumulator: bool

    @property
    def element_bytes(self) -> int:
        return ir.TYPE_BITS[self.type] // 8

    @property
    def register_bits(self) -> int:
        return max(ir.TYPE_BITS[self.type], 32)

    @property
    def distinct_registers(self) -> int:
        return self.rows * self.columns * ir.TYPE_BITS[self.type] // self.register_bits // WARP

    @property
    def registers(self) -> int:
        return _F16_OPERAND_REGISTERS if self.type == "f16" and not self.is_accumulator else self.distinct_registers

    @property
    def run(self) -> int:
        """The elements that a lane holds of one tile. They are neighbours in a row."""
        return 2 if self.is_accumulator else self.register_bits // ir.TYPE_BITS[self.type]

    def coordinates(self) -> tuple[Array, Array]:
        """The row and the column of each [element, lane]. Tiles go down the rows first."""
        tile, place = np.divmod(np.arange(self.rows * self.columns // WARP)[:, None], self.run)
        across, down = np.divmod(tile, self.rows // _TILE_ROWS)
        row, quarter = np.divmod(np.arange(WARP), 4)
        return down * _TILE_ROWS + row, (4 * across + quarter) * self.run + place


def _fragment(ins: Decoder, matrix: str, type_name: str) -> _Fragment:
    """Of the matrix a, b, c or d. It is refused unless some product of this shape takes that type there."""
    shape = ins.choice(_SHAPES.split())
    is_accumulator = matrix in "cd"
    products = ((operand, sums) for operand, (shapes, sums) in _PRODUCTS.items() if shape in shapes.split())
    if not any(type_name in (sums.split() if is_accumulator else [operand]) for operand, sums in products):
        ins.refuse()
    m, n, k = map(int, re.findall(r"\d+", shape))
    rows, columns = {"a": (m, k), "b": (n, k)}.get(matrix, (m, n))
    return _Fragment(rows, columns, type_name, is_accumulator)


class _StoredMatrix:
    """The `[p], stride` of a load or a store. Each lane moves its elements in accesses of `size` bytes."""

    def __init__(self, ins: Decoder, fragment: _Fragment, address: ir.Operand, stride: list[ir.Operand]) -> None:
        rows, columns = fragment.coordinates()
        rows_are_contiguous = (ins.choice(("row", "col")) == "row") != ins.name.endswith(".b")
        together = fragment.run if rows_are_contiguous else 1
        lines, places = (rows, columns) if rows_are_contiguous else (columns, rows)
        self.lines = lines[::together]
        self.offsets = places[::together] * fragment.element_bytes
        self.size = together * fragment.element_bytes
        self.element_bytes = fragment.element_bytes
        # The ISA asks for the fragment's size, but CUDA promises that 16 bytes are enough for a stride.
        self.align = min(fragment.registers * fragment.register_bits // 8, VECTOR_BYTES)
        self.space, self.read_address = ins.address(address, ins.space())
        dense = fragment.columns if rows_are_contiguous else fragment.rows
        self.read_stride = ins.source(stride[0] if stride else dense, "s32")

    def addresses(self, batch: Batch, threads: Threads) -> Array:
        """As [access, thread]."""
        starts = threads.pick(self.read_address(batch.registers)).reshape(-1, WARP)
        strides = threads.pick(self.read_stride(batch.registers)).astype(np.int64).reshape(-1, WARP)
        differs = (starts != starts[:, :1]) | (strides != strides[:, :1])
        if differs.any():
            message = "the lanes of a wmma give different addresses or strides"
            batch.fault("trap", message, "wmma", threads.index[differs.ravel()])
        pitches = strides * self.element_bytes
        misaligned = (starts | pitches) % self.align != 0
        if misaligned.any():
            message = f"a wmma's address and stride must be multiples of {self.align} bytes"
            batch.fault("misaligned", message, "wmma", threads.index[misaligned.ravel()])
        addresses: Array = starts + self.lines[:, None] * pitches + self.offsets[:, None]
        return addresses.reshape(len(addresses), -1)


def _regrouped(columns: list[Array], dtype: np.dtype[Any]) -> list[Array]:
    """Each thread's bytes, which `columns` give in order, cut into items of another type."""
    return list(np.ascontiguousarray(np.stack(columns, axis=1).view(dtype).T))


@form("wmma.load.a wmma.load.b wmma.load.c", "f16 bf16 tf32 f32 f64 s8 u8 s32", _ACCESS)
def load(ins: Decoder) -> Step:
    fragment = _fragment(ins, ins.name[-1], ins.type)
    target, address, *stride = ins.operands(2, 3)
    matrix = _StoredMatrix(ins, fragment, address, stride)
    writers = [ins.dest(item, f"b{fragment.register_bits}") for item in ins.items(target, fragment.registers)]
    ins.gather_warp()

    def step(batch: Batch, threads: Threads) -> None:
        sync_whole_warps(batch, threads)
        accesses = matrix.addresses(batch, threads)
        items = [batch.memory.load(batch.pc, matrix.space, each, matrix.size, threads.index) for each in accesses]
        words = [threads.spread(word) for word in _regrouped(items, RAW[fragment.register_bits])]
        for at, write in enumerate(writers):
            write(batch.registers, words[at % len(words)], threads)

    return step


@form("wmma.store.d", "f16 f32 f64 s32", _ACCESS)
def store(ins: Decoder) -> Step:
    fragment = _fragment(ins, "d", ins.type)
    address, source, *stride = ins.operands(2, 3)
    matrix = _StoredMatrix(ins, fragment, address, stride)
    readers = [ins.source(item, f"b{fragment.register_bits}") for item in ins.items(source, fragment.registers)]
    ins.op.stores = MemoryWrite(matrix.space, matrix.size)
    ins.gather_warp()

    def step(batch: Batch, threads: Threads) -> None:
        sync_whole_warps(batch, threads)
        items = _regrouped([threads.pick(read(batch.registers)) for read in readers], ITEMS[matrix.size])
        for addresses, values in zip(matrix.addresses(batch, threads), items, strict=True):
            batch.memory.store(batch.pc, matrix.space, addresses, values, threads.index)

    return step


@form("wmma.mma", "bf16 tf32 f32 f64 s8 u8 s32", f"{_COMMON} rn satfinite", type_count=4)
@form("wmma.mma", "f16 f32", _COMMON, type_count=2)
def multiply_accumulate(ins: Decoder) -> Step:
    """With two types, which are D's and C's, the operands are f16."""
    d_type, *operand_types, c_type = ins.types
    a_type, b_type = operand_types or ("f16", "f16")
    d, a, b, c = map(partial(_fragment, ins), "dabc", (d_type, a_type, b_type, c_type))
    if a_type != b_type or not {c_type, d_type} <= set(_PRODUCTS[a_type][1].split()):
        ins.refuse()
    d_operand, a_operand, b_operand, c_operand = ins.operands(4)
    a_slots = operand_slots(ins, a_operand, a.registers, a.register_bits)[: a.distinct_registers]
    b_slots = operand_slots(ins, b_operand, b.registers, b.register_bits)[: b.distinct_registers]
    readers = [ins.source(item, f"b{c.register_bits}") for item in ins.items(c_operand, c.registers)]
    writers = [ins.dest(item, f"b{d.register_bits}") for item in ins.items(d_operand, d.registers)]
    sum_type = c_type if c_type == d_type else "f32"
    per_strip = c.rows // 4  # elements of a lane, in 8 columns
    ins.gather_warp()

    def step(batch: Batch, threads: Threads) -> None:
        check_whole_warps(batch, threads)
        registers = batch.registers
        cache = batch.state(OperandCache)
        left = cache.matrix([registers[slot] for slot in a_slots], a_type, a.rows)
        right = cache.matrix([registers[slot] for slot in b_slots], b_type, b.rows)
        old = _regrouped([batch.full(read(registers)) for read in readers], NUMPY[c_type])
        old = [element.astype(NUMPY[sum_type], copy=False) for element in old]
        new = []
        for strip, columns in enumerate(np.split(right, c.columns // 8, axis=1)):  # each is one mma
            addends = old[strip * per_strip :][:per_strip]
            new += add_product(batch, left, columns, addends, (a_type, b_type), ins.has("satfinite"))
        words = _regrouped([element.astype(NUMPY[d_type], copy=False) for element in new], RAW[d.register_bits])
        for write, word in zip(writers, words, strict=True):
            write(registers, word, threads)

    return step
