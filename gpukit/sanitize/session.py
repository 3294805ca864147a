"""Builds and runs a program in an environment where the simulator is its GPU."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpukit.errors import InputError, MissingError, UnsupportedError
from gpukit.launchfile.nvcc import find_nvcc
from gpukit.launchfile.suppressions import Policy
from gpukit.sanitize.journal import Journal, SessionSettings
from gpukit.sanitize.native.build import cached_libraries
from gpukit.sanitize.report import ProgramReport, read_report
from gpukit.sim.launch import Options
from gpukit.targets import TARGETS, Feature, Target, target_for_device

DEFAULT_GPU = TARGETS["sm_90"]  # it runs the PTX of every earlier one
KILLED = 128  # plus the signal's number is the exit status, as a shell gives it
_SITE = Path(__file__).parent / "clients" / "site"
_ARCH_FLAG = re.compile(r"(?:^| )(?:-arch|--gpu-architecture|-gencode|--generate-code)\b")


@dataclass(frozen=True)
class Session:
    target: Target
    folder: Path
    journal: Journal
    environment: dict[str, str]

    def build(self, nvcc_arguments: Sequence[str], name: str) -> Path:
        """Returns the program. What nvcc prints goes to stderr."""
        if (nvcc := find_nvcc()) is None:
            raise MissingError(f"{name} needs nvcc, which was not found; put it on PATH, or set CUDA_HOME")
        program = self.folder / "bin" / Path(name).stem
        program.parent.mkdir()
        virtual = f"compute_{self.target.sm}{'a' * self.target.has(Feature.WGMMA)}"
        arch = [] if _ARCH_FLAG.search(" ".join(nvcc_arguments)) else [f"-gencode=arch={virtual},code={virtual}"]
        command = [str(nvcc), *arch, *nvcc_arguments, "-lcuda", "-o", str(program)]
        process = subprocess.run(command, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        sys.stderr.write(process.stdout.decode(errors="replace"))
        if process.returncode or not os.access(program, os.X_OK):
            raise InputError(f"nvcc could not build a program from {name}")
        return program

    def run(self, command: Sequence[str], policy: Policy) -> ProgramReport:
        try:
            process = subprocess.Popen(command, env=self.environment)
        except OSError as error:
            hint = f"; try -- python {command[0]}" if command[0].endswith(".py") else ""
            raise InputError(f"cannot run {command[0]}: {error.strerror}{hint}") from None
        with _passing_signals_to(process):
            status = process.wait()
        return read_report(self.journal, KILLED - status if status < 0 else status, policy)


def target_of(nvcc_arguments: Sequence[str]) -> Target:
    """The newest GPU that the flags name."""
    flags = " ".join(nvcc_arguments)
    numbers = re.findall(r"(?:arch|architecture)[= ](?:sm|compute)_(\d+)", flags)
    return target_for_device(max(map(int, numbers))) if numbers else DEFAULT_GPU


@contextlib.contextmanager
def open_session(target: Target, options: Options) -> Iterator[Session]:
    if sys.platform != "linux":
        raise UnsupportedError("gpukit sanitize needs Linux")
    libraries = cached_libraries("gpukit.sanitize.process")
    with tempfile.TemporaryDirectory(prefix="gpukit-", ignore_cleanup_errors=True) as folder:
        journal = Path(folder, "journal").absolute()
        journal.touch()
        settings = SessionSettings(str(journal), target.sm, options)
        yield Session(target, journal.parent, Journal(str(journal)), _environment(libraries, settings))


def _environment(libraries: Path, settings: SessionSettings) -> dict[str, str]:
    first = {"LD_LIBRARY_PATH": libraries, "LIBRARY_PATH": libraries, "PYTHONPATH": _SITE}
    return {
        **os.environ,
        **{name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in first.items()},
        **settings.to_environment(),
        "NVCC_APPEND_FLAGS": f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -cudart shared -lineinfo".lstrip(),
        # Its cache is keyed by these, and so gives back no cubin that was built without them.
        "PYCUDA_DEFAULT_NVCC_FLAGS": f"{os.environ.get('PYCUDA_DEFAULT_NVCC_FLAGS', '')} -lineinfo".lstrip(),
        "TRITON_LIBCUDA_PATH": str(libraries),
        "TORCHDYNAMO_DISABLE": "1",  # torch.compile needs a CUDA build of PyTorch, so its functions run eagerly
    }


@contextlib.contextmanager
def _passing_signals_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """So that a run which is cut short still gets its report. The terminal sends Ctrl-C to the program itself."""
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
