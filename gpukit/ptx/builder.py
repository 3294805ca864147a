"""A kernel under construction: its parameters, shared memory and control flow.

    k = Kernel("scale", target, threads=256, doc="y = 2 x")
    x, y, n = k.input("x", F32), k.output("y", F32), k.parameter("n", I32)
    i = k.block * k.threads + k.thread
    with k.when(i < n):
        y[i] = x[i] * 2
    launch = k.finish().launch(ceil_div(1000, 256), {"n": 1000})

Python runs at build time, so its loops unroll and its branches choose what is emitted. `when` and
`loop` are the ones that the GPU runs.
"""

import itertools
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from gpukit.dtypes import BOOL, I32, I64, U8, U64, DType
from gpukit.errors import BuildError, UnsupportedError
from gpukit.plan import AddressOf, Argument, Dim3, Entry, Launch, Parameter
from gpukit.ptx import ir
from gpukit.ptx.code import Code, Scope
from gpukit.ptx.pointers import Pointer
from gpukit.ptx.printer import print_module
from gpukit.ptx.values import Condition, Value, Var, constant, guard, operand, ptx_type
from gpukit.ptx.warp import ALL_LANES
from gpukit.sizes import round_up
from gpukit.targets import MAX_BLOCK_THREADS, SM_REGISTERS, STATIC_SHARED_BYTES, WARP, Feature, Target
from gpukit.tensor_maps import MAP_ALIGN, MAP_BYTES

_SHARED_ALIGN = 128  # one row of banks, which swizzles assume
_DYNAMIC_SHARED = "shared_memory"


@dataclass(frozen=True)
class Built:
    """A finished kernel, to be launched at any size."""

    entry: Entry
    threads: int
    shared_bytes: int  # dynamic

    def launch(self, blocks: int | Dim3, arguments: Mapping[str, Argument]) -> Launch:
        """Arguments go by name. A pointer that is not given takes the buffer of its own name."""
        pointers = {parameter.name: AddressOf(parameter.name) for parameter in self.entry.parameters if parameter.align}
        given = {**pointers, **arguments}
        if missing := [parameter.name for parameter in self.entry.parameters if parameter.name not in given]:
            raise BuildError(f"kernel {self.entry.name} has no argument for {', '.join(missing)}")
        values = tuple(given[parameter.name] for parameter in self.entry.parameters)
        grid = blocks if isinstance(blocks, tuple) else (blocks, 1, 1)
        return Launch(self.entry, grid, (self.threads, 1, 1), values, self.shared_bytes)


@dataclass(frozen=True)
class _SharedArray:
    name: str
    size: int  # bytes
    align: int
    register: str  # that holds its address


def _declaration(parameter: Parameter) -> ir.Variable:
    if parameter.count == MAP_BYTES:
        return ir.Variable("param", "b8", parameter.name, MAP_BYTES, MAP_ALIGN, comment=parameter.doc)
    return ir.Variable("param", ptx_type(parameter.dtype), parameter.name, comment=parameter.doc)


class Kernel:
    """Builds one kernel. Blocks are one-dimensional. So are gpukit's own grids: x alone reaches 2^31 - 1 blocks."""

    def __init__(
        self,
        name: str,
        target: Target,
        threads: int,
        doc: str = "",
        grid: str = "",
        registers: int = 0,
        cluster: int = 1,
    ) -> None:
        """`doc` and `grid` go in the PTX header. `registers` is about how many a thread may use: left to
        itself, ptxas often saves them by delaying loads, which leaves too few in flight."""
        if not 1 <= threads <= MAX_BLOCK_THREADS:
            raise BuildError(f"a block has 1 to {MAX_BLOCK_THREADS} threads, not {threads}")
        self.name = name
        self.target = target
        self.threads = threads
        self.code = Code(target)
        self.cluster = cluster
        if cluster > 1:
            target.require(Feature.CLUSTER)
        self._doc = doc
        self._grid = f"({grid or 'blocks'}, 1, 1)"
        most_blocks = min(target.sm_blocks, target.sm_threads // round_up(threads, WARP))
        self._blocks_per_sm = max(1, min(SM_REGISTERS // registers // threads, most_blocks)) if registers else 0
        self._names = {_DYNAMIC_SHARED}
        self._claim(name)
        self._parameters: list[Parameter] = []
        self._declared: dict[Parameter, Value] = {}
        self._global_addresses: dict[str, Value] = {}
        self._shared: list[_SharedArray] = []
        self._last_when: ir.Label | None = None
        self.thread = self._at_entry("mov.u32", I32, "%tid.x")
        self.block = self._at_entry("mov.u32", I32, "%ctaid.x")

    @property
    def lane(self) -> Value:
        return self.thread % WARP

    @property
    def warp(self) -> Value:
        return self.thread // WARP

    @cached_property
    def blocks(self) -> Value:
        return self._at_entry("mov.u32", I32, "%nctaid.x")

    @cached_property
    def block_idx(self) -> tuple[Value, ...]:
        self._grid = "(x, y, z)"
        return self.block, *(self._at_entry("mov.u32", I32, f"%ctaid.{axis}") for axis in "yz")

    @cached_property
    def grid_dim(self) -> tuple[Value, ...]:
        return self.blocks, *(self._at_entry("mov.u32", I32, f"%nctaid.{axis}") for axis in "yz")

    @property
    def cluster_rank(self) -> Value:
        """This block's number in its cluster, which is a power of two of neighbouring blocks."""
        return self.block % self.cluster

    def check_free(self, name: str) -> None:
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in self._names:
            raise BuildError(f"'{name}' is taken already, or is no PTX name")

    def _claim(self, name: str) -> None:
        self.check_free(name)
        self._names.add(name)

    def _at_entry(self, opcode: str | None, dtype: DType, *sources: ir.Operand) -> Value:
        """A value that is computed first of all, and so is in scope everywhere."""
        value = Value(self.code, self.code.register(dtype), dtype, self.code.scopes[0])
        if opcode:
            self.code.prologue.append(ir.Instruction(opcode, (value.register, *sources)))
        return value

    def _declare(self, parameter: Parameter) -> Value:
        """Declaring the same parameter again gives the same value, so a piece can ask for one where it needs it."""
        if parameter not in self._declared:
            self._claim(parameter.name)
            self._parameters.append(parameter)
            load = f"ld.param.{ptx_type(parameter.dtype)}"
            self._declared[parameter] = self._at_entry(load, parameter.dtype, ir.Address(parameter.name))
        return self._declared[parameter]

    def parameter(self, name: str, dtype: DType, doc: str = "") -> Value:
        if dtype.size not in (4, 8) or not (dtype.is_float or dtype.is_integer):
            raise BuildError(f"a parameter is a number of 32 or 64 bits, not {dtype}")
        return self._declare(Parameter(name, dtype, doc))

    def input(self, name: str, dtype: DType, doc: str = "", vector: int = 1) -> Pointer:
        """Global memory that nothing writes during the launch, aligned for `vector` elements."""
        return self._pointer(name, dtype, doc, vector, writable=False)

    def output(self, name: str, dtype: DType, doc: str = "", vector: int = 1) -> Pointer:
        return self._pointer(name, dtype, doc, vector, writable=True)

    def _pointer(self, name: str, dtype: DType, doc: str, vector: int, writable: bool) -> Pointer:
        c_type = f"{dtype} *" if writable else f"{dtype} const *"
        generic = self._declare(Parameter(name, U64, f"{c_type}: {doc}" if doc else c_type, align=vector * dtype.size))
        if name not in self._global_addresses:
            self._global_addresses[name] = self._at_entry("cvta.to.global.u64", I64, generic.register)
        return Pointer("global", dtype, self._global_addresses[name], 0, writable)

    def tensor_map(self, name: str, doc: str = "") -> Value:
        """The address of a CUtensorMap that is passed by value."""
        self._claim(name)
        self._parameters.append(Parameter(name, U8, f"CUtensorMap: {doc}" if doc else "CUtensorMap", MAP_BYTES))
        return self._at_entry("cvta.param.u64", I64, self._at_entry("mov.b64", I64, name).register)

    def shared(self, name: str, dtype: DType, count: int, align: int = _SHARED_ALIGN) -> Pointer:
        self._claim(name)
        base = self._at_entry(None, I32)  # `finish` knows whether it is static or dynamic
        self._shared.append(_SharedArray(name, round_up(count * dtype.size, _SHARED_ALIGN), align, base.register))
        return Pointer("shared", dtype, base)

    def scratch(self, stem: str, dtype: DType, count: int) -> Pointer:
        """Shared memory for a helper that may be called many times. Each call gets its own."""
        names = (f"{stem}_{number}" for number in itertools.count())
        return self.shared(next(name for name in names if name not in self._names), dtype, count)

    def constant(self, number: float, dtype: DType) -> Value:
        return constant(self.code, number, dtype)

    def var(self, initial: Value | float | None, dtype: DType | None = None) -> Var:
        """A register that can be assigned again. With None it starts undefined, for code that will overwrite it."""
        if (dtype := dtype or getattr(initial, "dtype", None)) is None:
            raise BuildError(f"k.var({initial!r}) needs a type: k.var({initial!r}, F32)")
        variable = Var(self.code, self.code.register(dtype), dtype)
        if initial is not None:
            variable.set(initial)
        return variable

    def phase(self, title: str) -> None:
        """Start a part of the algorithm, under a comment in the PTX."""
        self.code.body.append(ir.Comment(title))

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self.code.scopes.append(Scope())
        yield
        self.code.scopes.pop().is_open = False

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        end = ir.Label(self.code.label("endif"))
        if (register := guard(condition)) is None:
            yield
            self._last_when = None  # or an `otherwise` would join a `when` inside this one
            return
        self.code.emit("bra", end.name, guard=ir.Not(register))
        with self._scope():
            yield
        self.code.body.append(end)
        self._last_when = end

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        if not self.code.body or self.code.body[-1] is not self._last_when:
            raise BuildError("k.otherwise must come straight after a k.when")
        start = self.code.body.pop()
        end = ir.Label(self.code.label("endif"))
        self.code.emit("bra", end.name)
        self.code.body.append(start)
        with self._scope():
            yield
        self.code.body.append(end)

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, at_least_once: bool = False
    ) -> Iterator[Value]:
        """Like `range` with a positive step. The counter has the bounds' type."""
        if isinstance(step, int) and step < 1:
            raise BuildError(f"a loop counts up, so its step cannot be {step}")
        dtype = next((bound.dtype for bound in (start, stop, step) if isinstance(bound, Value)), I32)
        stop, step = (bound.snapshot() if isinstance(bound, Value) else bound for bound in (stop, step))
        counter = self.var(start, dtype)
        top = self.code.label("loop")
        with self._scope() if at_least_once else self.when(counter < stop):
            self.code.body.append(ir.Label(top))
            yield counter.snapshot()
            counter += step
            self.code.emit("bra", top, guard=guard(counter < stop))
        self._last_when = None

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Like `while`. The condition is worked out before each round."""
        top = self.code.label("loop")
        with self.when(condition()):
            self.code.body.append(ir.Label(top))
            yield
            self.code.emit("bra", top, guard=guard(condition()))
        self._last_when = None

    def exit(self, where: Condition = None) -> None:
        self.code.emit("ret", guard=guard(where))

    def barrier(self) -> None:
        """Wait for the whole block, and see its writes."""
        self.code.emit("bar.sync", 0)

    def all_threads(self, condition: Value) -> Value:
        """Whether the condition holds in every thread of the block. This is a barrier too."""
        return Value(self.code, self.code.compute("bar.red.and.pred", BOOL, (0, operand(condition, BOOL)), False), BOOL)

    def warp_barrier(self) -> None:
        self.code.emit("bar.warp.sync", ALL_LANES)

    def cp_async_commit(self) -> None:
        """Close this thread's group of asynchronous copies."""
        self.code.emit("cp.async.commit_group")

    def cp_async_wait(self, pending: int = 0) -> None:
        """Wait until at most `pending` of this thread's groups are in flight."""
        self.code.emit("cp.async.wait_group", pending)

    def finish(self) -> Built:
        total = sum(array.size for array in self._shared)
        if total > (limit := self.target.block_shared_bytes):
            raise UnsupportedError(f"{self.name} needs {total} bytes of shared memory; {self.target.name} has {limit}")
        dynamic = total if total > STATIC_SHARED_BYTES else 0
        declarations = self.code.declarations()
        widest = max((array.align for array in self._shared), default=_SHARED_ALIGN)
        addresses = []
        offset = 0
        for array in sorted(self._shared, key=lambda array: -array.align):
            if not dynamic:
                declarations.append(ir.Variable("shared", "b8", array.name, array.size, array.align))
            address = ir.Displaced(_DYNAMIC_SHARED, offset) if dynamic else array.name
            addresses.append(ir.Instruction("mov.u32", (array.register, address)))
            offset += array.size
        parameters = tuple(map(_declaration, self._parameters))
        prologue = (ir.Comment("Parameters"), *self.code.prologue, *addresses)
        body = (*declarations, *prologue, *self.code.body, ir.Instruction("ret"))
        # Told the exact size, ptxas drops the shuffle that marks a warp's number as uniform, and then spills.
        block_size = "maxntid" if self.code.suffix else "reqntid"
        directives: dict[str, tuple[int, ...]] = {block_size: (self.threads,)}
        if self._blocks_per_sm:
            directives["minnctapersm"] = (self._blocks_per_sm,)
        if self.cluster > 1:
            # Without .explicitcluster, each cluster barrier first tests whether the launch has clusters at all.
            directives["explicitcluster"] = ()
            directives["reqnctapercluster"] = (self.cluster,)
        function = ir.Function(self.name, True, parameters, body, (), directives)
        variables = (ir.Variable("shared", "b8", _DYNAMIC_SHARED, None, widest, extern=True),) if dynamic else ()
        arch = self.target.name + self.code.suffix
        module = ir.Module(self.code.version, arch, variables, (function,), self._header(dynamic))
        ptx, origins = print_module(module)
        return Built(Entry(self.name, ptx, tuple(self._parameters), origins=origins), self.threads, dynamic)

    def _header(self, dynamic_bytes: int) -> tuple[str, ...]:
        aligned = ", ".join(f"{p.name} to {p.align}" for p in self._parameters if p.align)
        facts = {
            "Grid": self._grid,
            "Block": f"({self.threads}, 1, 1)",
            **({"Cluster": f"({self.cluster}, 1, 1), which the kernel itself declares"} if self.cluster > 1 else {}),
            "Shared": f"{dynamic_bytes} dynamic bytes",
            "Aligned": f"{aligned} bytes" if aligned else "no pointers",
        }
        lines = [*textwrap.wrap(f"{self.name}, generated by gpukit. {self._doc}", 100), ""]
        return (*lines, *(f"{title + ':':<9}{text}" for title, text in facts.items()))
