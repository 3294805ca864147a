#!/usr/bin/env python3
"""Looks for shapes on which an op is slow: it estimates seeded cases, and sets each beside its floor.

    python scripts/hunt-cliffs.py sweep.jsonl --cases 2000

The cases come from real models, and from awkward neighbours of them. Each result is a line of the file, so a sweep
that was stopped goes on where it was. After a change, `--again 1.5` estimates anew those that were above that ratio.
The exit status is 1 if any case was refused, or crashed.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpukit.analysis.estimate.hardware import HARDWARE, LAUNCH_US
from gpukit.analysis.estimate.model import estimate_job
from gpukit.layouts import Layout
from gpukit.ops import OPS
from gpukit.runtime.jobs import Job
from gpukit.targets import TARGETS

Options = dict[str, Any]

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


# For each op, what draws its options, and its weight. Products take longest to estimate.
DRAWS: dict[str, tuple[Callable[[Random], Options], int]] = {
    "transpose": (transpose, 3),
    "batched-transpose": (batched_transpose, 2),
    "permute": (permute, 4),
    "ger": (ger, 3),
    "softmax": (softmax, 4),
    "matmul": (matmul, 3),
    "conv2d": (conv2d, 1),
}


@dataclass(frozen=True)
class Case:
    op: str
    options: Options
    view: str  # of the first input
    target: str

    @classmethod
    def numbered(cls, number: int) -> "Case":
        rng = Random(number)
        (op,) = rng.choices(list(DRAWS), [weight for _, weight in DRAWS.values()])
        draw, _ = DRAWS[op]
        return cls(op, draw(rng), rng.choice(VIEWS), rng.choice(("sm_80", "sm_90")))

    def job(self) -> Job:
        options = dict(self.options)
        shape = options.pop("input_shape", None)  # which only an array can give
        problem = OPS[self.op].create(options, {})
        problem = replace(problem, input_shape=shape) if shape else problem
        layouts = problem.layouts()
        first = problem.inputs[0]
        layouts[first] = viewed(layouts[first], self.view)
        return Job.of(problem, TARGETS[self.target], layouts=layouts)

    def __str__(self) -> str:
        options = " ".join(f"{name}={value}".replace(" ", "") for name, value in self.options.items())
        return f"{self.op} {options} {self.view} {TARGETS[self.target].gpu.name}"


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
    number: int
    ratio: float = math.inf  # of the estimate to the floor
    us: float = math.inf
    variant: str = ""
    limit: str = ""
    slow_path: str | None = None
    error: str | None = None

    @classmethod
    def of(cls, number: int) -> "Result":
        try:
            job = Case.numbered(number).job()
            estimate = estimate_job(job)
        except Exception as error:  # every case is valid, so this is a finding too
            return cls(number, error=repr(error))
        ratio = estimate.us / sustained_floor_us(job)
        return cls(number, ratio, estimate.us, job.config.variant, estimate.limit, job.slow_path)

    def __str__(self) -> str:
        found = self.error or f"{self.us:.1f} us, {self.variant}, {self.limit}; {self.slow_path or 'no slow path'}"
        return f"{self.ratio:5.2f}  #{self.number} {Case.numbered(self.number)}: {found}"


def report(results: Collection[Result], ops: Sequence[str], worst: int) -> None:
    by_op = {op: [result for result in results if Case.numbered(result.number).op == op] for op in ops}
    print("| op | cases | median | 90th percentile | worst | within 1.25 | above 2, with no slow path |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for op, own in by_op.items():
        if ratios := sorted(result.ratio for result in own):
            figures = statistics.median(ratios), ratios[len(ratios) * 9 // 10], ratios[-1]
            close = statistics.mean(ratio <= 1.25 for ratio in ratios)
            silent = sum(result.ratio > 2 and not result.slow_path for result in own)
            print(f"| {op} | {len(own)} | {' | '.join(f'{each:.2f}' for each in figures)} | {close:.0%} | {silent} |")
    for own in by_op.values():
        print("", *sorted(own, key=lambda result: -result.ratio)[:worst], sep="\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="of results; it is read, and added to")
    parser.add_argument("--cases", type=int, default=0, help="how many to draw; with none, it only reports")
    parser.add_argument("--ops", nargs="+", choices=list(DRAWS), default=list(DRAWS), help="leave out the others")
    parser.add_argument("--again", type=float, default=math.inf, metavar="RATIO")
    parser.add_argument("--worst", type=int, default=5, help="cases to list for each op")
    given = parser.parse_args(arguments)

    try:
        given.file.touch()
        lines = given.file.read_text().splitlines()
        results = {fields["number"]: Result(**fields) for fields in map(json.loads, lines)}  # the latest of each
    except (OSError, ValueError, TypeError, KeyError) as error:
        parser.exit(2, f"{given.file} cannot be used as a file of results: {error}\n")
    with given.file.open("a", buffering=1) as file:
        for number in range(given.cases):
            is_due = number not in results or results[number].ratio >= given.again
            if is_due and Case.numbered(number).op in given.ops:
                results[number] = Result.of(number)
                print(json.dumps(asdict(results[number])), file=file)
    report(results.values(), given.ops, given.worst)
    return int(any(result.error for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
