#!/usr/bin/env python3
"""Looks for shapes on which an op is slow: it estimates cases on the A100 and the H100, and sets each beside its floor.

    python scripts/hunt-cliffs.py sweep.jsonl
    python scripts/hunt-cliffs.py configs.jsonl --configs configs/*.yaml

Without `--configs`, the cases are seeded draws from real models, and from awkward neighbours of them. Each result is a
line of the file, so a sweep that was stopped goes on where it was. After a change, `--again 1.5` estimates anew those
that were above that ratio. The exit status is 1 if any case was refused, or crashed.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpukit.analysis.estimate.hardware import HARDWARE, LAUNCH_US
from gpukit.analysis.estimate.model import estimate_job
from gpukit.bench.configs import read_config
from gpukit.dtypes import FP8S
from gpukit.errors import GpukitError
from gpukit.layouts import Layout
from gpukit.ops import OPS
from gpukit.runtime.jobs import Job
from gpukit.targets import TARGETS, Feature, Target

Options = dict[str, Any]

SWEPT_TARGETS = (TARGETS["sm_80"], TARGETS["sm_90"])

WIDTHS = (768, 1024, 1280, 2048, 3072, 3584, 4096, 5120, 8192, 11008, 14336)
VOCABULARIES = (1000, 21841, 30522, 32000, 50257, 128256, 151936, 256000)
SEQUENCES = (49, 77, 128, 197, 257, 384, 512, 577, 1024, 1500, 2048, 4096)
TOKENS = (1, 4, 16, 64, 256, 1024, 2048, 4096, 8192)
FEW = (2, 3, 4, 5, 8, 10, 16, 21, 32, 64, 80)  # coordinates, classes and experts
# An image's side, and its channels.
IMAGES = ((32, 3), (224, 3), (227, 3), (299, 3), (513, 3), (640, 3), (512, 4))
FEATURE_MAPS = ((112, 32), (56, 64), (35, 288), (28, 128), (17, 768), (14, 256), (13, 255), (7, 512), (64, 320))
MOVED_TYPES = ("u8", "f16", "f16", "f32", "f64")
FLOAT_TYPES = ("f16", "bf16", "bf16", "f32", "f32", "f64")
VIEWS = ("dense",) * 6 + ("gaps", "offset")


def near(rng: Random, extents: Sequence[int]) -> int:
    """One of the extents, or a third of the time a neighbour of it."""
    extent = rng.choice(extents)
    return max(extent + rng.choice((-1, 1, 2, 4, 8)), 1) if rng.random() < 1 / 3 else extent


def batch_for(rng: Random, *extents: int) -> int:
    """How many arrays of these extents make up between 2^18 and 2^28 elements."""
    return max(round(2 ** rng.uniform(18, 28) / math.prod(extents)), 1)


def transpose(rng: Random) -> Options:
    short = near(rng, rng.choice((WIDTHS, VOCABULARIES, SEQUENCES, FEW)))
    long = near(rng, [1 << batch_for(rng, short).bit_length()])
    rows, cols = rng.sample((short, long), 2)
    return {"rows": rows, "cols": cols, "dtype": rng.choice(MOVED_TYPES)}


def batched_transpose(rng: Random) -> Options:
    rows, cols = rng.sample((near(rng, SEQUENCES + FEW), near(rng, (16, 64, 80, 96, 128, 768, 1024))), 2)
    return {"batch": batch_for(rng, rows, cols), "rows": rows, "cols": cols, "dtype": rng.choice(MOVED_TYPES)}


def permute(rng: Random) -> Options:
    side, channels = rng.choice(IMAGES + FEATURE_MAPS)
    side = near(rng, [side])
    heads = near(rng, SEQUENCES), rng.choice((8, 12, 16, 32)), near(rng, (40, 64, 80, 96, 128))
    patch = rng.choice((4, 14, 16))
    factor = rng.choice((2, 3, 4))
    shape, axes = rng.choice(
        [
            *[((channels, side, side), (2, 3, 1)), ((side, side, channels), (3, 1, 2))] * 3,  # to NHWC, and back
            ((side, side, channels), (2, 1, 3)),  # height and width change places
            (heads, (2, 1, 3)),  # heads are split
            (heads, (2, 3, 1)),  # and keys transposed
            ((3, 14, patch, 14, patch), (2, 4, 1, 3, 5)),  # patches
            ((3, factor, factor, side, side), (1, 4, 2, 5, 3)),  # pixel shuffle
            ([near(rng, FEW[:8]) for _ in range(4)], rng.sample(range(1, 5), 4)),  # a tensor network
        ]
    )
    return {"shape": [batch_for(rng, *shape), *shape], "axes": [0, *axes], "dtype": rng.choice(MOVED_TYPES)}


def ger(rng: Random) -> Options:
    matrix = transpose(rng)
    steps = {name: 3 for name in ("incx", "incy") if rng.random() < 0.1}
    return {"m": matrix["rows"], "n": matrix["cols"], **steps, "dtype": rng.choice(FLOAT_TYPES)}


def softmax(rng: Random) -> Options:
    cols = near(rng, rng.choice((VOCABULARIES, SEQUENCES, SEQUENCES, FEW)))
    rows = batch_for(rng, cols)
    squares = {"input_shape": (rows // cols, cols, cols)} if rows > cols else {}
    hiding = rng.choice([{}, {}, {}, {"mask": "padding"}, {"causal": True, **squares}])
    return {"rows": rows, "cols": cols, **hiding, "dtype": rng.choice(FLOAT_TYPES)}


def matmul(rng: Random) -> Options:
    layer = [near(rng, TOKENS), near(rng, WIDTHS + VOCABULARIES[:5] + FEW[-3:]), near(rng, WIDTHS[:7])]
    sequence = near(rng, SEQUENCES[:9])
    sizes = rng.choice(
        [
            *[dict(zip("mnk", layer, strict=True), trans_b=True)] * 3,  # a layer
            dict(zip("mkn", layer, strict=True)),  # the gradient of its input
            dict(zip("kmn", layer, strict=True), trans_a=True),  # and of its weights
            {"batch": 96, "m": sequence, "n": sequence, "k": 64, "trans_b": True},  # scores
        ]
    )
    types = [{"dtype": name} for name in ("bf16", "bf16", "bf16", "f16", "i8", "f32")]
    return sizes | rng.choice([*types, {"dtype": "f32", "precision": "tf32"}])


def conv2d(rng: Random) -> Options:
    side, channels = rng.choice(IMAGES[:4] + FEATURE_MAPS * 2)
    side = near(rng, [side])
    taps = rng.choice((1, 3, 3, 3, 5, 7))
    groups = channels if channels > 4 and taps > 1 and rng.random() < 0.2 else 1
    filters = channels if groups > 1 else near(rng, (32, 64, 128, 256))
    return {
        "shape": [rng.choice((1, 8, 32, 128)), side, side, channels],
        "filter": [taps, taps, filters],
        "stride": [rng.choice((1, 1, 2))],
        "padding": [taps // 2],
        "groups": groups,
        "dtype": rng.choice(("f16", "f16", "f16", "f32")),
    }


def attention(rng: Random) -> Options:
    heads, kv_heads = rng.choice(((12, 12), (16, 16), (14, 2), (32, 8), (64, 8)))
    keys = near(rng, (*SEQUENCES, 8192))
    sizes = rng.choice(
        [
            {"seq": keys, "mask": rng.choice(("none", "padding"))},  # an encoder
            {"seq": keys, "causal": True},  # a prefill
            {"seq": rng.choice((1, 1, 4, 32)), "seq_kv": 4 * keys, "causal": True},  # decoding
        ]
    )
    head_dim = rng.choice((40, 64, 64, 80, 96, 128, 128, 256))
    heads_and_type = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "dtype": rng.choice(("f16", "bf16"))}
    return {"batch": rng.choice((1, 8, 32)), **sizes, **heads_and_type}


# For each op, what draws its options, and its weight. Products take longest to estimate.
DRAWS: dict[str, tuple[Callable[[Random], Options], int]] = {
    "transpose": (transpose, 3),
    "batched-transpose": (batched_transpose, 2),
    "permute": (permute, 4),
    "ger": (ger, 3),
    "softmax": (softmax, 4),
    "matmul": (matmul, 3),
    "conv2d": (conv2d, 1),
    "attention": (attention, 1),
}


@dataclass(frozen=True)
class Case:
    op: str
    label: str
    plan: Callable[[], Job]


def drawn_case(seed: int) -> Case:
    rng = Random(seed)
    (op,) = rng.choices(list(DRAWS), [weight for _, weight in DRAWS.values()])
    draw, _ = DRAWS[op]
    options = draw(rng)
    view = rng.choice(VIEWS)
    target = rng.choice(SWEPT_TARGETS)
    words = " ".join(f"{name}={value}".replace(" ", "") for name, value in options.items())
    return Case(op, f"#{seed} {op} {words} {view} {target.gpu.name}", partial(drawn_job, op, options, view, target))


def drawn_job(op: str, options: Options, view: str, target: Target) -> Job:
    """`view` is of the first input."""
    options = dict(options)
    shape = options.pop("input_shape", None)  # which only an array can give
    problem = OPS[op].create(options, {})
    problem = replace(problem, input_shape=shape) if shape else problem
    layouts = problem.layouts()
    first = problem.inputs[0]
    layouts[first] = viewed(layouts[first], view)
    return Job.of(problem, target, layouts=layouts)


def config_cases(paths: Sequence[Path]) -> Iterator[Case]:
    for path in paths:
        for case, target in itertools.product(read_config(path), SWEPT_TARGETS):
            if case.options.get("dtype") not in FP8S or target.has(Feature.FP8):
                yield Case(case.op.op, f"{case.op.op} {case.label} {target.gpu.name}", partial(case.job, target))


def viewed(dense: Layout, view: str) -> Layout:
    """`gaps` is `x[..., :-1]` of an array that is one wider. `offset` starts an element past a 16-byte boundary."""
    wider = Layout.dense(dense.dtype, (*dense.shape[:-1], dense.shape[-1] + 1))
    changes = {"dense": {}, "gaps": {"strides": wider.strides}, "offset": {"align": dense.dtype.size}}
    return replace(dense, **changes[view])


def sustained_floor_us(job: Job) -> float:
    """The roofline at the rates that the GPU can keep up, and one launch."""
    gpu = job.target.gpu
    hardware = HARDWARE[gpu.name]
    tensor_tflops = hardware.tensor_flops * gpu.sms * hardware.tensor_mhz / 1e6
    sustained = replace(gpu, gb_per_s=gpu.gb_per_s * hardware.dram_share, tensor_tflops=tensor_tflops)
    return job.problem.floor_us(job.layouts, sustained) + LAUNCH_US


@dataclass(frozen=True)
class Result:
    case: str  # its label
    ratio: float = math.inf  # of the estimate to the floor
    us: float = math.inf
    variant: str = ""
    limit: str = ""
    slow_path: str | None = None
    error: str | None = None

    @classmethod
    def of(cls, case: Case) -> "Result":
        try:
            job = case.plan()
            estimate = estimate_job(job)
        except Exception as error:  # a finding, which must not end the sweep
            return cls(case.label, error=repr(error))
        ratio = estimate.us / sustained_floor_us(job)
        return cls(case.label, ratio, estimate.us, job.config.variant, estimate.limit, job.slow_path)

    def __str__(self) -> str:
        found = self.error or f"{self.us:.1f} us, {self.variant}, {self.limit}; {self.slow_path or 'no slow path'}"
        return f"{self.ratio:5.2f}  {self.case}: {found}"


def report(by_op: dict[str, list[Result]], worst: int) -> None:
    print("| op | cases | median | 90th percentile | worst | within 1.25 | above 2 | of those, with no slow path |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for op, results in by_op.items():
        ratios = sorted(result.ratio for result in results)
        figures = [f"{each:.2f}" for each in (statistics.median(ratios), ratios[len(ratios) * 9 // 10], ratios[-1])]
        close = statistics.mean(ratio <= 1.25 for ratio in ratios)
        far = [result for result in results if result.ratio > 2]
        silent = [result for result in far if not result.slow_path]
        cells = op, len(results), *figures, f"{close:.0%}", len(far), len(silent)
        print(f"| {' | '.join(map(str, cells))} |")
    for results in by_op.values():
        print("", *sorted(results, key=lambda result: -result.ratio)[:worst], sep="\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="of results; it is read, and added to")
    parser.add_argument("--cases", type=int, default=2000, help="how many to draw (default: 2000)")
    parser.add_argument("--configs", type=Path, nargs="+", metavar="YAML", help="take their cases, and draw none")
    parser.add_argument("--ops", nargs="+", choices=list(OPS), default=list(OPS), help="leave out the others")
    parser.add_argument("--again", type=float, default=math.inf, metavar="RATIO", help="redo results from this up")
    parser.add_argument("--worst", type=int, default=5, help="cases to list for each op (default: 5)")
    given = parser.parse_args(arguments)

    try:
        cases = list(config_cases(given.configs) if given.configs else map(drawn_case, range(given.cases)))
    except GpukitError as error:
        parser.exit(2, f"{error}\n")
    try:
        given.file.touch()
        lines = given.file.read_text().splitlines()
        results = {fields["case"]: Result(**fields) for fields in map(json.loads, lines)}  # the latest of each
    except (OSError, ValueError, TypeError, KeyError) as error:
        parser.exit(2, f"{given.file} cannot be used as a file of results: {error}\n")

    by_op: dict[str, list[Result]] = {op: [] for op in given.ops}
    with given.file.open("a", buffering=1) as file:
        for case in (case for case in cases if case.op in by_op):
            result = results.get(case.label)
            if result is None or result.ratio >= given.again:
                result = Result.of(case)
                print(json.dumps(asdict(result)), file=file)
            by_op[case.op].append(result)
    report({op: own for op, own in by_op.items() if own}, given.worst)
    return int(any(result.error for own in by_op.values() for result in own))


if __name__ == "__main__":
    sys.exit(main())
