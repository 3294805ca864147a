"""What is public is supported for good. A change that breaks this file's list breaks users."""

import dataclasses
import inspect
import os
import subprocess
import sys

import pytest

import gpukit
import gpukit.kernel
from gpukit.kernel.tiles import Accumulator, SharedTile
from gpukit.ops import OPS

SHARED = "backend='auto', variant=None, arch=None)"
MASKED = "mask=None, causal=False, causal_align='bottom-right'"
SCALES = "scale_a=None, scale_b=None"
FUSED = "bias=None, activation=None"
TYPED = f"out_dtype=None, precision='full', out=None, {SHARED}"
FUNCTIONS = {
    "transpose": f"(x, *, out=None, {SHARED}",
    "permute": f"(x, axes, *, out=None, {SHARED}",
    "ger": f"(alpha, x, y, a, *, m=None, n=None, incx=1, incy=1, lda=None, order='row', {SHARED}",
    "softmax": f"(x, *, scale=1.0, {MASKED}, out_dtype=None, out=None, {SHARED}",
    "attention": f"(q, k, v, *, scale=None, softcap=None, bias=None, alibi=None, sinks=None, {MASKED}, window=None, "
    f"kv_len=None, cu_seqlens_q=None, cu_seqlens_kv=None, page_table=None, return_lse=False, out=None, {SHARED}",
    "attention_backward": "(do, q, k, v, o, lse, *, scale=None, softcap=None, bias=None, alibi=None, sinks=None, "
    f"{MASKED}, window=None, kv_len=None, cu_seqlens_q=None, cu_seqlens_kv=None, dlse=None, deterministic=False, "
    f"return_dbias=False, return_dsinks=False, {SHARED}",
    "matmul": f"(a, b, *, c=None, alpha=1.0, beta=0.0, trans_a=False, trans_b=False, {SCALES}, {FUSED}, {TYPED}",
    "contract": "(spec, a, b, *, c=None, sizes=None, semiring='sum-prod', boundary='skip', accumulate=False, "
    f"return_indices=False, {TYPED}",
    "einsum": f"(spec, *operands, semiring='sum-prod', {TYPED}",
    "conv2d": f"(x, w, *, stride=1, padding=0, dilation=1, groups=1, semiring='sum-prod', {FUSED}, {TYPED}",
}
ERRORS = ["BuildError", "DeviceError", "GpukitError", "InputError", "MissingError", "TooLargeError", "UnsupportedError"]
KERNEL = {
    **dict.fromkeys(["BF16", "E4M3", "E5M2", "F16", "F32", "F64", "I8", "I32", "I64", "U8", "U32"]),
    "Counts": "(global_efficiency, bank_conflicts, warp_instructions, registers, spill_bytes, hotspots)",
    "Estimate": "(gpu, us, limit, hotspots)",
    "Finding": "(kind, message, lines, severity='error')",
    "Kernel": "(name, threads, *, arch=None)",
    **dict.fromkeys(["exp2", "sqrt", "rsqrt", "exp", "log", "tanh"], "(value)"),
    **{"fma": "(a, b, c)", "maximum": "(a, b)", "minimum": "(a, b)", "mma": "(acc, a, b)"},
    **{"select": "(condition, if_true, if_false)", "shuffle": "(value, mode, lanes)"},
    **{"load_vector": "(pointer, count, *, where=None)", "store_vector": "(pointer, values, *, where=None)"},
    **{"atomic": "(pointer, operation, value)", "atomic_cas": "(pointer, expected, value)"},
}
METHODS = {
    **dict.fromkeys(["thread", "block", "blocks", "block_idx", "grid_dim", "ptx"]),
    **dict.fromkeys(["input", "output", "parameter"], "(self, name, dtype)"),
    **dict.fromkeys(["otherwise", "barrier"], "(self)"),
    **dict.fromkeys(["warp_reduce", "block_reduce"], "(self, value, operation)"),
    **dict.fromkeys(["sanitize", "inspect", "estimate"], "(self, blocks, /, **arguments)"),
    "run": "(self, blocks, /, *, backend='auto', **arguments)",
    "shared": "(self, name, dtype, count)",
    "shared_tile": "(self, name, dtype, shape, *, stages=1)",
    "accumulator": "(self, dtype, shape)",
    "var": "(self, initial, dtype=None)",
    "when": "(self, condition)",
    "loop": "(self, start, stop, step=1)",
}
COPY = "(self, pointer, shape, corner, *, stride=None)"
SHARED_TILE = {"T": None, "load": COPY, "stage": "(self, index)", "subtile": "(self, shape, index)"}
ACCUMULATOR = {"elements": "(self)", "store": COPY}
SETTLED = {"dtype", "b_dtype", "rows", "cols", "shape", "filter"}
SETTLED |= {"batch", "heads", "kv_heads", "seq", "seq_kv", "head_dim", "v_head_dim", "pages", "page_size"}


def signatures(owner, names):
    def plain(thing):
        parameters = inspect.signature(thing).parameters.values()
        return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))

    things = {name: getattr(owner, name) for name in names}
    return {name: plain(thing) if callable(thing) else None for name, thing in things.items()}


def test_the_public_names_and_signatures():
    assert dir(gpukit) == sorted([*FUNCTIONS, *ERRORS, "SimulatorWarning"])
    assert all(issubclass(getattr(gpukit, name), gpukit.GpukitError) for name in ERRORS)
    assert signatures(gpukit, FUNCTIONS) == FUNCTIONS
    assert signatures(gpukit.kernel, gpukit.kernel.__all__) == KERNEL
    for kind, methods in {gpukit.kernel.Kernel: METHODS, SharedTile: SHARED_TILE, Accumulator: ACCUMULATOR}.items():
        assert signatures(kind, [name for name in dir(kind) if name[0] != "_"]) == methods


@pytest.mark.parametrize("name", [name for name in OPS if name.replace("-", "_") in FUNCTIONS])
def test_a_function_has_each_option_that_its_arrays_do_not_settle(name):
    options = OPS[name].options().keys() - SETTLED - (set("mnk") if name == "matmul" else set())
    parameters = inspect.signature(getattr(gpukit, name.replace("-", "_"))).parameters
    assert options <= parameters.keys()
    for field in dataclasses.fields(OPS[name]):
        if (
            field.name in options - {"m", "n", *OPS[name].side_inputs}
            and parameters[field.name].kind is inspect.Parameter.KEYWORD_ONLY
        ):
            assert field.default in (default := parameters[field.name].default, (default,))


def test_importing_loads_nothing_heavy():
    code = "import sys, gpukit; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {name for name in loaded if name.startswith("gpukit.")} == {"gpukit.errors"}
    assert not loaded & {"numpy", "ctypes", "click"}


@pytest.mark.parametrize(
    ("typed", "offered"), [("ins", "inspect"), ("run soft", "softmax"), ("run attention --win", "--window")]
)
def test_shell_completion(typed, offered):
    asking = {"_GPUKIT_COMPLETE": "bash_complete", "COMP_WORDS": f"gpukit {typed}", "COMP_CWORD": typed.count(" ") + 1}
    environment = {**os.environ, **{name: str(value) for name, value in asking.items()}}
    assert subprocess.check_output([sys.executable, "-m", "gpukit"], env=environment, text=True) == f"plain,{offered}\n"
