"""An export, read as a caller in another language would read it, and run at other sizes."""

import json
import random
from dataclasses import replace

import pytest

from gpukit.backends.simulator import OWN_KERNELS, Simulator
from gpukit.dtypes import U8, U64, dtype_named
from gpukit.errors import GpukitError
from gpukit.launchfile.export import describe
from gpukit.ops import OPS
from gpukit.ops.options import Extents
from gpukit.plan import AddressOf, Entry, Launch, Parameter, Plan
from gpukit.runtime.jobs import Job
from gpukit.targets import DEFAULT_TARGET, target_named
from gpukit.tensor_maps import TensorMap
from gpukit.verify.running import run_job

# From the words of the export's `functions`, and not from gpukit's own.
FUNCTIONS = {
    "ceil_div": lambda a, b: (a + b - 1) // b,
    "smaller": min,
    "larger": max,
    "ceil_log2": (ceil_log2 := lambda a: next(s for s in range(99) if 2**s >= a)),
    "multiplier": lambda a, bits: 2**bits * (2 ** ceil_log2(a) - a) // a + 1,
}
CASES = [
    *((name, None, {}) for name in OPS),
    *((name, "naive", {}) for name, op in OPS.items() if "naive" in op.variants),
    ("transpose", "copy", {}),
    ("transpose", "packed", {}),
    ("softmax", "online", {}),
    ("transpose", None, {"rows": "1023", "cols": "517", "dtype": "u8"}),
    ("transpose", None, {"rows": "4096", "cols": "3"}),
    ("batched-transpose", None, {"batch": "64", "rows": "16", "cols": "16"}),
    ("permute", None, {"shape": "2,3,16,32", "axes": "0,2,3,1", "dtype": "f16"}),
    ("permute", None, {"shape": "5,7,3,6", "axes": "3,1,0,2"}),
    ("ger", None, {"m": "33", "n": "20", "lda": "41", "order": "col", "incx": "2", "incy": "3"}),
    ("softmax", None, {"rows": "20", "cols": "197", "causal": "true", "mask": "random", "dtype": "f16"}),
    ("softmax", None, {"rows": "2", "cols": "50257"}),
    ("softmax", None, {"rows": "200", "cols": "21", "mask": "random", "dtype": "f16"}),
    ("permute", None, {"shape": "2,3,149,149", "axes": "0,2,3,1", "dtype": "u8"}),
    ("attention", None, {"batch": "2", "heads": "4", "kv_heads": "2", "seq": "20", "seq_kv": "48", "mask": "random"}),
    ("attention", None, {"batch": "2", "seq": "70", "head_dim": "16", "causal": "true", "window": "9", "kv_len": "1"}),
    ("attention", "decode", {"seq": "2", "seq_kv": "600", "head_dim": "16"}),
    ("attention", "wgmma", {"seq": "70", "causal": "true"}),
    ("softmax", "cluster", {"rows": "2", "cols": "32000"}),
    ("matmul", "wgmma", {"dtype": "f16", "m": "72", "n": "40", "k": "24"}),
    ("matmul", None, {"m": "4", "n": "4", "k": "4096"}),
    ("conv2d", None, {"shape": "1,5,6,4", "filter": "2,3,4", "padding": "same", "bias": "true"}),
    ("conv2d", "halo", {"dtype": "f16", "shape": "1,6,8,3", "filter": "2,3,8", "padding": "1"}),
    ("contract", None, {"spec": "y[int,if] = a[2*int+in-1] * b[in,if]", "sizes": "int=9,in=3,if=8"}),
    ("contract", None, {"spec": "y[i] = a[i+r-2] * b[r]", "sizes": "i=9,r=3", "boundary": "reflect"}),
]


def evaluate(formula, sizes):
    return eval(formula.replace("/", "//"), {**FUNCTIONS, **sizes})


def plan_from(exported, sizes):
    def argument(parameter):
        if parameter["type"] == "tensor_map":
            shape, strides = (tuple(evaluate(each, sizes) for each in parameter[key]) for key in ("shape", "strides"))
            dtype, box = dtype_named(parameter["dtype"]), tuple(parameter["box"])
            return TensorMap(parameter["buffer"], dtype, shape, strides, box, parameter["swizzle"])
        if parameter["type"] == "pointer":
            return AddressOf(parameter["buffer"], parameter["offset"])
        return evaluate(parameter["formula"], sizes) if "formula" in parameter else parameter["value"]

    def declared(name, kind):
        if kind == "tensor_map":
            return Parameter(name, U8, count=128)
        return Parameter(name, U64 if kind == "pointer" else dtype_named(kind))

    def launch(fields):
        parameters = tuple(declared(each["name"], each["type"]) for each in fields["parameters"])
        grid = tuple(evaluate(formula, sizes) for formula in fields["grid_formula"])
        entry, arguments = (
            Entry(fields["kernel"], fields["ptx"], parameters),
            tuple(map(argument, fields["parameters"])),
        )
        return Launch(entry, grid, tuple(fields["block"]), arguments, fields["shared_bytes"])

    scratch = {name: evaluate(fields["formula"], sizes) for name, fields in exported["scratch"].items()}
    return Plan(tuple(map(launch, exported["launches"])), scratch)


def outline(plan):
    """The header is left out, since an export's names the sizes that it was made for."""
    launches = [
        (each.entry.ptx.partition(".version")[2], each.grid, each.block, each.shared_bytes, each.arguments)
        for each in plan.launches
    ]
    return launches, dict(plan.scratch)


def resized(problem, sizes):
    lists = {name: value for name, value in problem.settings().items() if f"{name}0" in sizes}
    changes = {name: tuple(sizes[f"{name}{at}"] for at in range(len(value))) for name, value in lists.items()}
    if axes := {name.removeprefix("size_"): size for name, size in sizes.items() if name.startswith("size_")}:
        changes["sizes"] = Extents(axes)
    return replace(problem, **changes, **{name: size for name, size in sizes.items() if name in problem.options()})


def other_sizes(own):
    """Each size changed alone, and then several at once."""
    choices = {
        name: sorted({1, 2, 3, 4, 8, 24, max(size // 2, 1), size + 1, size + 2, size + 16, 3 * size, 2**33 * size})
        for name, size in own.items()
    }
    yield from ({**own, name: size} for name in own for size in choices[name])
    generator = random.Random(0)
    for _ in range(60):
        yield {name: generator.choice([*choices[name][:-1], *[own[name]] * 6]) for name in own}


def fits_a_launch(exported, sizes):
    """The limits that every caller has, and that are therefore not among the preconditions."""
    try:
        plan = plan_from(exported, sizes)
        addresses = dict.fromkeys([*exported["buffers"], *plan.scratch], 0)
        return all(launch.packed_arguments(addresses, lambda *_: bytes(128)) for launch in plan.launches)
    except GpukitError:
        return False


@pytest.mark.parametrize(("name", "variant", "options"), CASES, ids=str)
def test_the_preconditions_allow_just_sizes_at_which_the_export_is_right(name, variant, options):
    op = OPS[name]
    problem = op.create({key: op.options()[key].parse(key, text) for key, text in options.items()}, {})
    job = Job.of(problem, target_named("sm_90") if variant in ("wgmma", "cluster") else DEFAULT_TARGET, variant)
    exported = json.loads(json.dumps(describe(job)))
    own = exported["sizes"]
    assert all(evaluate(condition, own) for condition in exported["preconditions"])
    assert outline(plan_from(exported, own)) == outline(job.plan)
    assert {signature.partition("(")[0] for signature in exported["functions"]} == FUNCTIONS.keys()

    allowed = []
    for sizes in other_sizes(own):
        if all(evaluate(condition, sizes) for condition in exported["preconditions"]) and fits_a_launch(
            exported, sizes
        ):
            # A refusal or another kernel here is a choice that the planner made without leaving a trace.
            other = Job.of(resized(problem, sizes), job.target, job.config)
            assert outline(plan_from(exported, sizes)) == outline(other.plan), sizes
            for buffer, layout in other.layouts.items():
                for key in ("shape", "strides"):
                    assert tuple(evaluate(each, sizes) for each in exported["buffers"][buffer][key]) == getattr(
                        layout, key
                    )
            allowed.append((sum(sizes[size] != own[size] for size in own), other.moved_bytes, sizes, other))

    changed, _, sizes, other = max((each for each in allowed if each[1] < 2**20), key=lambda each: each[:2])
    verdict = run_job(replace(other, plan=plan_from(exported, sizes)), Simulator(OWN_KERNELS)).verdict
    assert changed and (verdict.verified, verdict.coverage) == (True, "full")
