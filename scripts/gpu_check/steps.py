"""The steps of the check, in the order of their value, as the commands to run on one machine."""

import shlex
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from . import cases, journals, nvidia_tools, timings
from .model import Arguments, Command, Step

ROOT = Path(__file__).resolve().parents[2]
GPUKIT = (sys.executable, "-m", "gpukit")
CHECK = (*GPUKIT, "check", "--backend", "cuda")
_WITHOUT_ESTIMATES = ("env", "GPUKIT_NO_ESTIMATE=1", *GPUKIT)  # where waiting for one would only cost time
PYTEST = (
    *(sys.executable, "-m", "pytest", "--verbose", "--tb=short"),
    # Only the thread method can end a test that hangs in the driver. It ends the worker too, and xdist starts another.
    *("--timeout=40", "--timeout-method=thread", "--override-ini=faulthandler_timeout=35"),
    # A worker is replaced after each fault. It holds few tests, since those wait for as long as it hangs.
    *("--max-worker-restart=10000", "--maxschedchunk=4"),
)
NO_GPU = ("test_assembly.py", "test_counts.py", "test_mutations.py", "test_sass.py", "contract/test_speed.py")
_PROFILERS = 4  # at a time; they start side by side, and take turns on the GPU


@dataclass(frozen=True)
class Machine:
    sm: int
    cores: int
    processes: int  # that may use the GPU at once


def steps(machine: Machine, folder: Path) -> list[Step]:
    """Every step for this machine. The commands run in the checkout, and write to `folder`."""
    together = machine.processes
    problems = _problems(machine.sm)
    corpus = _corpus(machine.sm)
    bundles = {name: folder / "bundles" / name for name in problems}
    launch = {name: Command((*GPUKIT, "run", *problem, "--backend", "cuda")) for name, problem in problems.items()}
    check = {name: Command((*CHECK, case)) for name, case in corpus.items()}
    export = {name: Command((*GPUKIT, "emit-ptx", *problems[name], "--bundle", bundles[name])) for name in problems}
    bench = {name: _bench(*benchmark, folder / f"{name}.json") for name, benchmark in cases.BENCHMARKS.items()}
    profiled = bundles | corpus
    firsts = (next((name for name in profiled if name.endswith(kind)), None) for kind in cases.COUNTED)
    counters = {name: _counters(name, profiled[name], folder) for name in filter(None, firsts)}

    def sanitized(tool: str, seconds: float) -> Step:
        sanitizer = nvidia_tools.sanitizer(tool, together)
        commands = {
            name: Command((*sanitizer, *CHECK, bundle), nvidia_tools.judge_sanitizer)
            for name, bundle in bundles.items()
        }
        return Step(tool, seconds, commands, each=seconds, together=together, needs="bundles")

    return [
        Step("launch", 20, launch, each=20, together=together),
        Step("bench", 310, bench, each=100, threads=machine.cores, caption=timings.CAPTION, headers=timings.HEADERS),
        Step("ops", 80, {"tests": _op_tests(folder, together)}),
        Step("library", 25, _library(folder), each=40, together=together),
        Step("corpus", 10, check, together=together),
        Step("bundles", 10, export, together=machine.cores),
        Step(
            "counters",
            30,
            counters,
            each=30,
            together=min(together, _PROFILERS),
            needs="bundles",
            optional=True,
            caption=nvidia_tools.CAPTION,
            headers=nvidia_tools.HEADERS,
        ),
        sanitized("memcheck", 20),
        sanitized("synccheck", 15),
        sanitized("racecheck", 20),
        Step("tune", 20, {"matmul": _tune(folder)}, threads=machine.cores),  # last, so that bench times the defaults
    ]


def _problems(sm: int) -> dict[str, list[str]]:
    """The arguments of each problem that this GPU can run, by a name made of its number, op and variant."""
    problems = [problem.split() for sms, own in cases.PROBLEMS.items() if sm in sms for problem in own]
    named = {}
    for number, words in enumerate(problems, 1):
        op, _flag, variant, *_ = words
        named[f"{number:02}-{op}-{variant}"] = words
    return named


def _corpus(sm: int) -> dict[str, Path]:
    families = [family for family, sms in cases.CORPUS.items() if sm in sms]
    return {case.name: case for family in families for case in sorted(ROOT.glob(f"tests/corpus/cases/{family}-*"))}


def _bench(config: str, peers: str, names: list[str], saved: Path) -> Command:
    timeout = "30" if peers == "torch" else "80"  # for each kernel or peer; the others compile first
    options = "--backend", "cuda", "--timeout", timeout, "--peers", peers, "--save", str(saved)
    arguments = (*GPUKIT, "bench", f"configs/{config}.yaml", *(f"--case={name}" for name in names), *options)
    return Command(arguments, partial(timings.judge_bench, saved), [saved])


def _tune(folder: Path) -> Command:
    saved = folder / "tune.json"
    options = "--case", "square-2k", "--backend", "cuda", "--timeout", "15", "--json"
    line = _redirected((*_WITHOUT_ESTIMATES, "tune", "configs/matmul.yaml", *options), saved)
    return Command(("sh", "-c", f"exec {line}"), partial(timings.judge_tune, saved), [saved])


def pytest_command(arguments: Arguments, journal: Path, processes: int, counts_cases: bool = False) -> Command:
    arguments = (*PYTEST, f"--numprocesses={processes}", f"--journal={journal}", *arguments)
    return Command(arguments, partial(journals.judge_tests, journal, counts_cases=counts_cases), [journal])


def _op_tests(folder: Path, processes: int) -> Command:
    ignored = [f"--ignore=tests/ops/{name}" for name in NO_GPU]
    return pytest_command(("tests/ops", *ignored), folder / "ops-tests.jsonl", processes, counts_cases=True)


def _library(folder: Path) -> dict[str, Command]:
    """A command for each array library, so that they start side by side and one cannot break another."""

    def tests_of(package: str, optional: bool) -> Command:
        command = pytest_command(("tests/library/test_on_gpu.py", "-k", package), folder / f"{package}.jsonl", 1)
        return replace(command, package=package, optional=optional)

    return {
        "llama": Command((sys.executable, "examples/llama_attention.py", "--device", "cuda"), package="torch"),
        "tests": tests_of("torch", optional=False),
        "transformers": tests_of("transformers", optional=True),
        "cupy": tests_of("cupy", optional=True),
        "jax": tests_of("jax", optional=True),
    }


def _counters(name: str, case: Path, folder: Path) -> Command:
    """Runs one launch file on the simulator and under ncu, so that both have the same PTX, sizes and data."""
    inspection = folder / f"counters-{name}.json"
    profile = folder / f"counters-{name}.csv"
    simulate = _redirected((*_WITHOUT_ESTIMATES, "inspect", case, "--json"), inspection)
    measure = shlex.join(map(str, (*nvidia_tools.profiler(profile), *CHECK, case)))
    judge = partial(nvidia_tools.judge_counters, name, inspection, profile)
    arguments = "sh", "-c", f"{simulate} && exec env LC_ALL=C {measure}"  # ncu writes numbers as the locale does
    return Command(arguments, judge, [inspection, profile], tool="ncu")


def _redirected(arguments: Arguments, path: Path) -> str:
    return f"{shlex.join(map(str, arguments))} > {shlex.quote(str(path))}"
