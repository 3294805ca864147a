"""The grammar, the round trip through the printer, and what is refused."""

import re
from pathlib import Path

import pytest

from gpukit.errors import InputError
from gpukit.ptx import ir
from gpukit.ptx.parser import MAX_NESTING, MAX_PTX_BYTES, parse_module
from gpukit.ptx.printer import print_module

HEAD = ".version 8.0\n.target sm_80\n.address_size 64\n"
CORPUS = sorted((Path(__file__).parents[1] / "corpus" / "cases").glob("*/kernel.ptx"))


def body_of(text, after=""):
    return parse_module(f"{HEAD}.entry k()\n{{\n{text}\n}}\n{after}").entries["k"].body


@pytest.mark.parametrize("path", CORPUS, ids=lambda path: path.parent.name)
def test_printing_a_compilers_module_and_parsing_it_again_changes_nothing(path):
    module = parse_module(path.read_text())
    assert len(module.entries) == 1
    assert parse_module(print_module(module)[0]) == module


@pytest.mark.parametrize(
    ("text", "operand"),
    [
        ("%tid.x", "%tid.x"),
        ("$L__BB0_1", "$L__BB0_1"),
        ("_", "_"),
        ("-12", -12),
        ("0xFFU", 255),
        ("0x0f000000", 0x0F00_0000),
        ("017", 15),
        ("0b101", 5),
        ("18446744073709551615", 2**64 - 1),
        ("1.5e-3", 0.0015),
        (".25", 0.25),
        ("0f3F800000", ir.FloatBits(0x3F80_0000, 32)),
        ("-0F3f800000", ir.FloatBits(0xBF80_0000, 32)),
        ("0d3FF0000000000000", ir.FloatBits(0x3FF << 52, 64)),
        ("!p", ir.Not("p")),
        ("r|p", ir.Pair("r", "p")),
        ("table+8", ir.Displaced("table", 8)),
        ("table[0]", "table"),
        ("[ %r1 + 0 ]", ir.Address("%r1")),
        ("[%r1+-4]", ir.Address("%r1", -4)),
        ("[name-4]", ir.Address("name", -4)),
        ("[64]", ir.Address(None, 64)),
        ("[map, {x, 1}]", ir.Address("map", 0, (ir.Braces(("x", 1)),))),
        ("{a, _}", ir.Braces(("a", "_"))),
        ("()", ir.Parens(())),
    ],
)
def test_operands(text, operand):
    assert body_of(f"op d, {text};") == (ir.Instruction("op", ("d", operand)),)


def test_statements_need_not_keep_to_lines():
    body = body_of("a: @!p ld.shared::cta.v2.b32\n {x, y}, /* ; } \n */ [z]; { .reg .pred p; b: ret; } // exit;")
    assert body == (
        ir.Label("a"),
        ir.Instruction("ld.shared::cta.v2.b32", (ir.Braces(("x", "y")), ir.Address("z")), ir.Not("p")),
        ir.NestedBlock((ir.Variable("reg", "pred", "p"), ir.Label("b"), ir.Instruction("ret"))),
    )
    assert (body[1].line, body[2].body[2].line) == (6, 8)


@pytest.mark.parametrize(
    ("text", "variable"),
    [
        (".extern .shared .align 16 .b8 v[];", ir.Variable("shared", "b8", "v", None, 16, extern=True)),
        (".visible .global .attribute(.managed) .f32 v[2][3];", ir.Variable("global", "f32", "v", 6)),
        (".const .v4 .u8 v[2];", ir.Variable("const", "u8", "v", 8)),
        (".global .u8 v[][3] = {{1}, {2, 3}};", ir.Variable("global", "u8", "v", None, initial=(1, 0, 0, 2, 3, 0))),
        (".global .u64 v = generic(w)+8;", ir.Variable("global", "u64", "v", initial=(ir.Displaced("w", 8),))),
    ],
)
def test_declarations(text, variable):
    assert parse_module(HEAD + text).variables == (variable,)


def test_functions_and_their_directives():
    module = parse_module(
        """.version 8.7 .target sm_90a, debug .address_size 64
        .extern .func (.param .b32 r) outside(.param .align 8 .b8 s[24]);
        .visible .entry k(.param .u64 .ptr .global .align 16 p) .reqntid 128, 1 .minnctapersm 2
        { .reg .b32 %r<9>, t; }"""
    )
    outside, k = module.functions
    assert (module.version, module.target, list(module.entries)) == ((8, 7), "sm_90a", ["k"])
    assert (outside.body, outside.results[0].name, outside.parameters[0].size) == (None, "r", 24)
    assert k.parameters == (ir.Variable("param", "u64", "p"),)
    assert k.directives == {"reqntid": (128, 1), "minnctapersm": (2,)}
    assert k.body == (ir.Variable("reg", "b32", "%r", numbered=9), ir.Variable("reg", "b32", "t"))


def test_debug_data_gives_origins_and_is_otherwise_skipped():
    code = """a;
        .loc 1 10 4
        b;
        .loc 1 0 4
        c;
        .loc 2 99 1, function_name $L__info_string0, inlined_at 1 10 4
        d;
        .loc 3 55 1, function_name $L__info_string1+4, inlined_at 2 99 1
        e;
        .loc 1 3 1, function_name $L__info_string2, inlined_at 1 10 4
        .pragma "nounroll";
        f;"""
    after = """.file 1 "my//kernels.cu", 1700000000, 812
        .file 2 "outer.h"
        .file 3 "inner.h"
        .section .debug_info { .b32 .debug_abbrev
        $L__info_string0: .b8 95,90,0 // a name
        .b64 $L__func_end0-$L__func_begin0 }
        .section .debug_macinfo { }"""
    origins = [instruction.origin for instruction in body_of(code, after)]
    assert origins == [None, *["my//kernels.cu:10"] * 4, "my//kernels.cu:3"]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "expected '.version', found the end of the file"),
        ("\n__global__ void k() {}", 2, "expected '.version', found '__global__'"),
        (".version eight", 1, "expected a version"),
        (".version 8.0\n.target gfx90a", 2, "expected a target"),
        (".version 8.0\n.target sm_80\n.address_size 32", 3, "expected '64'"),
        (HEAD + "add.u32 a, b, c;", 4, "expected a kernel, function or variable"),
        (HEAD + ".global x;", 4, "expected a type"),
        (HEAD + ".global .u8 x[-1];", 4, "expected a count"),
        (HEAD + ".global .u8 x[1.5];", 4, "expected an integer"),
        (HEAD + ".entry k(int n) {}", 4, "expected '.param'"),
        (HEAD + ".entry k() {\n mov.u32 a, b\n ret; }", 6, "expected ',' or ';', found 'ret'"),
        (HEAD + ".entry k() {\n mov.u32 a, ; }", 5, "expected an operand, found ';'"),
        (HEAD + ".entry k() {\n ld.u32 a, [b; }", 5, "expected ']'"),
        (HEAD + ".entry k() {\n mov.u32 a, 09; }", 5, "expected a number"),
        (HEAD + ".entry k() {\n mov.f32 a, 0f3F80; }", 5, "expected a number"),
        (HEAD + ".entry k() {\n mov.u64 a, 0x10000000000000000; }", 5, "at most 64 bits"),
        (HEAD + ".entry k() {\n ret;", 5, "found the end of the file"),
        (HEAD + ".entry k() {\n ret; /* }", 5, "found the end of the file"),
        (HEAD + ".section .debug_info {\n .b8 1", 5, "found the end of the file"),
    ],
)
def test_an_error_gives_its_file_line_and_cause(text, line, cause):
    with pytest.raises(InputError, match=f"^k.ptx:{line}: .*{re.escape(cause)}"):
        parse_module(text, "k.ptx")


def test_a_module_cut_off_anywhere_is_an_error_and_never_a_crash():
    text = HEAD + ".entry k(.param .u32 n) .maxntid 1 { .reg .b8 r<2>;\n.loc 1 2 3\nl: @!p a.b {c}, [d+4], -1, e|f; }"
    for end in range(len(HEAD) + 1, len(text)):
        with pytest.raises(InputError, match=r"^PTX:\d+: expected"):
            parse_module(text[:end])


def test_nesting_up_to_the_limit_is_accepted():
    assert len(body_of("{" * (MAX_NESTING - 1) + "}" * (MAX_NESTING - 1))) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (".entry k() " + "{" * (MAX_NESTING + 1), f"deeper than the limit of {MAX_NESTING}"),
        (".entry k() { op " + "(" * 50_000, "deeper than the limit"),
        (".entry k() { op " + "[a, " * 50_000, "deeper than the limit"),
        (".global .u8 x[1] = " + "{" * 50_000, "deeper than the limit"),
        (".global .u8 x" + "[65536]" * 5, "more elements than there are addresses"),
        (".global .u8 x" + "[1]" * 50_000, f"more than {MAX_NESTING} dimensions"),
        (".global .u8 x[2][4000000000] = {{1}, {2}};", "values to fill"),
        (".global .u8 x = " + "9" * 50_000, "expected a number"),
        ("?" * MAX_PTX_BYTES, "larger than the limit of 16 MB"),
    ],
    ids=["scopes", "lists", "addresses", "initializer", "elements", "dimensions", "padding", "digits", "size"],
)
def test_input_past_a_limit_is_refused_in_one_short_line(text, cause):
    with pytest.raises(InputError, match=cause) as caught:
        parse_module(HEAD + text)
    assert len(str(caught.value)) < 120
