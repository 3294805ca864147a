"""Control flow, calls and module variables, and what linking and launching refuse."""

import re

import numpy as np
import pytest

from gpukit.backends.simulator import Simulator
from gpukit.errors import InputError, UnsupportedError
from gpukit.plan import Entry, Launch, Plan
from gpukit.sim.launch import Options
from gpukit.sim.linker.calls import MAX_INLINED_NESTING
from gpukit.sim.linker.linking import MAX_STATEMENTS, link
from tests.sim.kit import HEAD, ORDERS, kernel, line_of, per_thread, run


@pytest.mark.parametrize("order", ORDERS)
def test_nested_divergent_loops(order):
    body = """mov.u32 r0, 0; add.u32 r1, gid, 1;
        outer: setp.eq.u32 p0, r1, 1; @p0 bra done; and.b32 r2, r1, 1; setp.eq.u32 p1, r2, 0; @p1 bra halve;
        mad.lo.u32 r1, r1, 3, 1; add.u32 r0, r0, 1;
        halve: shr.u32 r1, r1, 1; add.u32 r0, r0, 1; and.b32 r3, r1, 1; setp.eq.u32 p2, r3, 0; @p2 bra halve;
        bra outer; done:"""

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    assert per_thread(body, grid=3, block=40, order=order, batch_threads=128) == list(map(collatz, range(1, 121)))


def test_a_branch_table():
    body = """rem.u32 r1, tid, {}; table: .branchtargets zero, one, zero; brx.idx r1, table;
        zero: mov.u32 r0, 10; bra done; one: mov.u32 r0, 20; done:"""
    assert per_thread(body.format(3), block=6) == [10, 20, 10] * 2
    assert run(body.format(4)).finding.sites[0].thread == (3, 0, 0)


def function(name, body):
    return f""".func (.param .b32 result) {name}(.param .b32 given)
        {{ .reg .b32 v; .reg .pred p; ld.param.b32 v, [given]; {body} st.param.b32 [result], v; ret; }}\n"""


def call(target, register="r0", guard="", prototype=False):
    declared = "shape: .callprototype (.param .b32 _) _ (.param .b32 _);" * prototype
    return f"""{{ .param .b32 a; .param .b32 b; st.param.b32 [a], {register}; st.param.b32 [b], 99; {declared}
        {guard} call (b), {target}, (a){", shape" * prototype}; ld.param.b32 {register}, [b]; }}"""


TWICE, NEXT = function("twice", "add.u32 v, v, v;"), function("next", "add.u32 v, v, 1;")


def test_calls_nest_return_early_and_obey_their_guard():
    outer = function("outer", "st.param.b32 [result], 7; setp.eq.u32 p, v, 1; @p ret;" + 2 * call("twice", "v"))
    body = "mov.u32 r0, tid; setp.eq.u32 p0, tid, 3;" + call("outer", guard="@!p0")
    assert per_thread(body, block=5, before=TWICE + outer) == [0, 7, 8, 99, 16]


def test_exit_in_a_function_ends_the_thread():
    body = "mov.u32 r0, tid;" + call("stop") + "st.global.u32 [own_x], 1;"
    stop = function("stop", "setp.eq.u32 p, v, 1; @p exit;")
    assert run(body, {"x": np.zeros(3, "u4")}, block=3, before=stop)["x"].tolist() == [1, 0, 1]


def test_a_call_through_a_pointer():
    before = f"{TWICE}{NEXT}.global .u64 table[3] = {{twice, next, 0}};"
    body = (
        "rem.u32 r1, tid, {}; mov.u64 d0, table; mad.wide.u32 d0, r1, 8, d0; ld.global.u64 d1, [d0]; mov.u32 r0, tid;"
    )
    indirect = call("d1", prototype=True)
    assert per_thread(body.format(2) + indirect, block=6, before=before) == [0, 2, 4, 4, 8, 6]
    finding = run(body.format(3) + indirect, before=before).finding
    assert (finding.kind, finding.sites[0].thread) == ("trap", (2, 0, 0))


@pytest.mark.parametrize(("file", "source"), [(1, "mine.cu:3"), (2, "mine.cu:20")])
def test_a_function_from_another_file_is_put_down_to_its_caller(file, source):
    before = '.file 1 "mine.cu"\n.file 2 "library.h"\n' + function("fails", f"\n.loc {file} 3 0\n trap;")
    assert run(".loc 1 20 0\n" + call("fails"), before=before).finding.sites[0].source == source


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        (".global .u32 v[4];", [0, 0, 0, 0]),
        (".global .s32 v[4] = {1, -2};", [1, 2**32 - 2, 0, 0]),
        (".const .u32 v[2][2] = {{1}, {3, 4}};", [1, 0, 3, 4]),
        (".const .align 4 .b8 v[] = {1, 2, 0, 0, 255, 0, 0, 0};", [513, 255]),
        (".global .f32 v[2] = {0.5, 0fBF800000};", [0x3F00_0000, 0xBF80_0000]),
    ],
)
def test_initial_values(declaration, words):
    body = f"cvta{declaration.split()[0]}.u64 d0, v; mad.wide.u32 d0, tid, 4, d0; ld.u32 r0, [d0];"
    assert per_thread(body, block=len(words), before=declaration) == words


def test_a_variable_may_start_as_the_address_of_another():
    before = ".const .u32 v[2] = {5, 6}; .global .u64 pointer = generic(v)+4;"
    assert per_thread("ld.global.u64 d0, [pointer]; ld.u32 r0, [d0];", block=1, before=before) == [6]


def test_dynamic_shared_arrays_are_one_memory_aligned_for_swizzles():
    before = ".extern .shared .align 4 .b8 first[]; .extern .shared .align 16 .b8 second[];"
    body = "mov.u32 r1, second; and.b32 r1, r1, 1023; add.u32 r1, r1, 5; st.shared.u32 [first], r1;"
    assert per_thread(body + "ld.shared.u32 r0, [second];", block=1, shared=4, before=before) == [5]


def assert_refused(error, statement, cause, before=""):
    ptx = kernel(f"{statement} // here", {}, before).ptx
    with pytest.raises(error, match=f"^k.ptx:{line_of(ptx, 'here')}: .*{re.escape(cause)}"):
        link(ptx, "probe", "k.ptx")


@pytest.mark.parametrize(
    "opcode",
    [
        "frobnicate.u32",
        "add.u8",
        "add.quickly.u32",
        "add",
        "vabsdiff4.u32.u32.u32",
        "wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16",
        "cp.reduce.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes.add.u32",
        "cvt.rn.satfinite.e2m1x2.f32",
        "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32",
        "tcgen05.fence::after_thread_sync",
    ],
)
def test_an_unknown_instruction_is_refused_by_name_and_line_even_if_it_never_runs(opcode):
    assert_refused(UnsupportedError, f"ret; {opcode} r0, r1, r2;", f"instruction '{opcode}'")


def test_another_entry_may_hold_what_the_simulator_lacks():
    assert per_thread("mov.u32 r0, 4;", block=1, before=".entry other() { frobnicate; }") == [4]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("mov.u32 r0, %smid;", "the special register %smid"),
        (".reg .v4 .f32 quad;", "vector and 128-bit registers"),
        ("ld.global.v4.f64 {d0, d1, d2, d3}, [d4];", "wider than 16 bytes"),
        ("call malloc;", "calls to 'malloc'"),
    ],
)
def test_other_things_that_the_simulator_lacks(statement, cause):
    assert_refused(UnsupportedError, statement, cause)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("add.u32 r0, r1;", "takes 3 operands, not 2"),
        ("add.u32 r0, r1, r32;", "'r32' is not declared"),
        ("add.u64 r0, d0, d1;", "register r0 cannot hold a .u64"),
        ("@r0 ret;", "register r0 cannot hold a .pred"),
        ("add.u32 1, r0, r1;", "expected a register as the destination"),
        ("mov.u32 %tid.x, 1;", "expected a register as the destination"),
        ("mul.u32 r0, r1, r2;", "needs one of .lo .hi .wide"),
        ("bra nowhere;", "'nowhere' is not declared"),
        ("{ inside: } bra inside;", "'inside' is not declared"),
        ("bra r0;", "expected a label"),
        ("ld.global.u32 r0, d0;", "expected an address in brackets"),
        ("ld.global.v4.u32 {r0, r1}, [d0];", "expected a vector of 4, not 2"),
        ("bar.sync 16;", "barriers 0 to 15"),
        ("bar.sync 1, 48;", "a positive multiple of 32"),
        ("cp.async.cg.shared.global [r0], [d0], 8;", "cannot copy 8 bytes"),
        (".local .b8 huge[1000000];", "over the limit"),
        (".global .u32 v[1] = {1, 2};", "more initial values than elements"),
        ("call twice;", "takes 2 arguments and results"),
    ],
)
def test_a_malformed_statement_is_refused_with_its_line_and_cause(statement, cause):
    assert_refused(InputError, statement, cause, TWICE)


def chain(length, calls_each):
    links = (f".func f{n}() {{ {f'call f{n - 1};' * calls_each} }}" for n in range(1, length + 1))
    return ".func f0() { ret; }" + "\n".join(links)


@pytest.mark.parametrize(
    ("before", "top", "cause"),
    [
        (".func f1() { call f2; } .func f2() { call f1; }", "f1", "recursion, here of 'f1'"),
        (chain(60, 2), "f60", f"over the limit of {MAX_STATEMENTS} statements"),
        (chain(2000, 1), "f2000", f"nested over {MAX_INLINED_NESTING} deep"),
    ],
    ids=["recursive", "doubling", "deep"],
)
def test_calls_that_cannot_be_inlined_are_refused_before_they_are_tried(before, top, cause):
    with pytest.raises(UnsupportedError, match=cause):
        run(f"call {top};", before=before)


@pytest.mark.parametrize(
    ("declaration", "name", "shared", "cause"),
    [
        ("k()", "j", 0, "unknown kernel 'j'"),
        ("k(.param .u32 n)", "k", 0, "arguments do not match"),
        ("k() .reqntid 32, 2", "k", 0, r"needs block \[32, 2, 1\]"),
        ("k() .maxntid 32", "k", 0, "at most 32 threads"),
        ("k()", "k", 2**18, "more than any GPU gives"),
    ],
)
def test_a_launch_that_the_driver_would_refuse(declaration, name, shared, cause):
    launch = Launch(Entry(name, f"{HEAD}.entry {declaration} {{ ret; }}", ()), (1, 1, 1), (64, 1, 1), (), shared)
    with pytest.raises(InputError, match=cause):
        Simulator().run(Plan((launch,)), {})


def test_progress_is_told_after_each_batch():
    launch, shares = Launch(kernel("", {}), (4, 1, 1), (32, 1, 1), ()), []
    Simulator(Options(batch_threads=96)).run(Plan((launch, launch)), {}, shares.append)
    assert shares == [3 / 8, 4 / 8, 7 / 8, 1]
