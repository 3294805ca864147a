"""Builds libcuda and libcudart against a toolkit's public headers, with a stub for every call that they declare.

A program does not even load if one of its imports is absent, so the calls that the driver lacks get stubs too.
"""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpukit.backends.cache import cache_dir
from gpukit.errors import MissingError
from gpukit.launchfile.nvcc import find_nvcc

HERE = Path(__file__).parent
LIBCUDA = "libcuda.so.1"
LIBPYTHON = Path(sysconfig.get_config_var("LIBDIR") or "", sysconfig.get_config_var("INSTSONAME") or "")

_WHEEL_HEADERS = ("nvidia/cu13/include", "nvidia/cuda_runtime/include", "triton/backends/nvidia/include")
_DECLARATION = re.compile(r"([\w *]+?) ?\b((?:__)?cu(?:da)?[A-Z]\w+) ?\(([^()]*)\) ?;")
_BODIES = {"CUresult": "return {call};", "cudaError_t": "return {call};", "void": "{call};"}  # by a stub's result
_DRIVER_HEADERS = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>\n"
# pycuda imports these. Their header is in a package of its own, which many toolkits lack.
_PROFILER_CALLS = "".join(f"CUresult cuProfiler{call}(void);" for call in ("Initialize", "Start", "Stop"))
_RUNTIME_HEADERS = '#include "launch_hooks.h"\ncudaError_t cudaProfilerStart(void); cudaError_t cudaProfilerStop(void);'


class _Declaration(NamedTuple):
    result: str
    parameters: str


def toolkit_headers(nvcc: Path | str) -> Path:
    """Asks nvcc: the one on PATH may be a wrapper script, far from its toolkit."""
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
    found = re.search(r'INCLUDES="-I([^"]+)"', plan.stderr)
    return Path(found[1] if found else "/usr/include").resolve()


def find_headers() -> Path:
    """Those of nvcc, or else those of a wheel."""
    folders = [toolkit_headers(nvcc)] if (nvcc := find_nvcc()) else []
    folders += [Path(root, folder) for root in sys.path for folder in _WHEEL_HEADERS]
    for folder in folders:
        if (folder / "cuda.h").exists():
            return folder
    raise MissingError("cuda.h was not found; put nvcc on PATH, set CUDA_HOME, or pip install nvidia-cuda-runtime")


def cached_libraries(module: str) -> Path:
    """The folder of both libraries. `module.attach` connects them to their driver."""
    headers = find_headers()
    sources = [*sorted(HERE.glob("*.[ch]")), Path(__file__), headers / "cuda.h"]
    key = hashlib.sha256(_python_macros(module).encode() + b"".join(map(Path.read_bytes, sources)))
    has_runtime = (headers / "cuda_runtime_api.h").exists() and (headers / "crt").exists()
    folder = cache_dir().absolute() / "libraries" / f"{key.hexdigest()[:16]}{'' if has_runtime else '-driver'}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            build_libcuda(draft, headers, module)
            if has_runtime:
                _build_libcudart(draft, headers)
            with contextlib.suppress(OSError):  # another process was first
                draft.rename(folder)
    return folder


def build_libcuda(folder: Path, headers: Path, module: str, more_sources: Sequence[Path] = ()) -> None:
    declared = _declarations(_DRIVER_HEADERS + _PROFILER_CALLS, headers)
    (folder / "python.inc").write_text(_python_macros(module), encoding="utf-8")
    (folder / "libcuda.inc").write_text("".join(_stubs(declared, "libcuda.c")))
    (folder / "versions.inc").write_text("".join(_versions(declared, headers)))
    _link(folder, headers, LIBCUDA, [HERE / "libcuda.c", *more_sources, "-pthread", "-ldl", "-lm"])


def _build_libcudart(folder: Path, headers: Path) -> None:
    declared = _declarations(_RUNTIME_HEADERS, headers)
    # `--default-stream per-thread` renames many calls.
    declared |= _declarations(f"#define CUDA_API_PER_THREAD_DEFAULT_STREAM\n{_RUNTIME_HEADERS}", headers)
    (folder / "libcudart.inc").write_text("".join(_stubs(declared, "libcudart.c")))
    release = int(_preprocess("#include <cuda_runtime_api.h>\nCUDART_VERSION", headers).split()[-1])
    name = f"libcudart.so.{release // 1000}"
    _link(folder, headers, name, [HERE / "libcudart.c", folder / LIBCUDA, "-Wl,--default-symver,-rpath,$ORIGIN"])


def _python_macros(module: str) -> str:
    """They tell libcuda how to start Python, and how to import its driver. The host's own packages come first."""
    roots = [str(HERE.parents[2]), sysconfig.get_path("purelib")]
    bootstrap = f"__import__('sys').path.extend({roots!r}); __import__('importlib').import_module({module!r}).attach()"
    strings = {"LIBPYTHON": str(LIBPYTHON), "EXECUTABLE": sys.executable, "BOOTSTRAP": bootstrap}
    return "".join(f"#define {name} {json.dumps(value, ensure_ascii=False)}\n" for name, value in strings.items())


def _declarations(source: str, headers: Path) -> dict[str, _Declaration]:
    text = " ".join(_preprocess(source, headers).replace("__attribute__((deprecated))", "").split())
    found = (_DECLARATION.fullmatch(f"{statement.strip()};") for statement in re.split("[;}]", text))
    return {each[2]: _Declaration(each[1].removeprefix("extern "), each[3].strip()) for each in found if each}


def _stubs(declared: dict[str, _Declaration], source: str) -> Iterator[str]:
    """C for each call that `source` does not define. A result that is no status comes back through a pointer."""
    by_hand = re.findall(r"^\w[\w ]* (\w+)\(", (HERE / source).read_text(), re.MULTILINE)
    for name, (result, parameters) in declared.items():
        if name.removesuffix("_v2") in by_hand:
            continue
        words = [f"WORD({argument})" for argument in _arguments(parameters)]
        if result not in _BODIES:
            words.append("(uint64_t)&result")
        call = f'gpukit_forward("{name}", {len(words)}, (uint64_t[]){{{", ".join([*words, "0"])}}})'
        body = _BODIES.get(result, "{result} result = {{0}}; {call}; return result;").format(result=result, call=call)
        yield f"#undef {name}\n{result} {name}({parameters}) {{ {body} }}\n"


def _arguments(parameters: str) -> Iterator[str]:
    for kind, name in re.findall(r"([^,]+?)\b(\w+) ?(?:,|$)", parameters):
        yield from (f"{name}.{axis}" for axis in "xyz") if kind.strip() == "dim3" else [name]


def _versions(declared: Collection[str], headers: Path) -> Iterator[str]:
    """The table of cuGetProcAddress. The nth release to give a call a new type gave it the suffix `_vn`."""
    releases = defaultdict(set)
    for name, release in re.findall(r"\*PFN_(\w+)_v(\d+)\)", (headers / "cudaTypedefs.h").read_text()):
        releases[name].add(int(release))
    for name, numbers in releases.items():
        for version, release in enumerate(sorted(numbers), 1):
            if (symbol := name if version == 1 else f"{name}_v{version}") in declared:
                yield f'{{"{name}", {release}, {symbol}}},\n'


def _preprocess(source: str, headers: Path) -> str:
    return _cc(["-E", "-P", f"-I{headers}", "-x", "c", "-"], source)


def _link(folder: Path, headers: Path, name: str, inputs: Sequence[Path | str]) -> None:
    flags = ["-shared", "-fPIC", "-w", f"-I{headers}", f"-I{folder}", f"-Wl,-Bsymbolic-functions,-soname,{name}"]
    _cc([*flags, *inputs, "-o", folder / name])
    (folder / name.rpartition(".")[0]).symlink_to(name)


def _cc(arguments: Sequence[Path | str], source: str = "") -> str:
    try:
        process = subprocess.run(["cc", f"-I{HERE}", *arguments], input=source, capture_output=True, errors="replace")
    except FileNotFoundError:
        raise MissingError("the simulated GPU's libraries need a C compiler, and cc is not on PATH") from None
    if process.returncode:
        cause = next((line for line in process.stderr.splitlines() if "error" in line), process.stderr)
        raise MissingError(f"cc cannot build the simulated GPU's libraries, which need CUDA 12 or later: {cause}")
    return process.stdout
