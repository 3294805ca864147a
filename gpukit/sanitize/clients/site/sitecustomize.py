"""Waits for the program to import a package that needs adapting. Until then it imports nothing of gpukit's."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_ROOT = os.path.normpath(os.path.join(_FOLDER, "../../../.."))
_ADAPTERS = {
    "torch": "pytorch",
    "triton": "triton",
    "cuda.core": "cuda_core",
    "numba.cuda.dispatcher": "numba",
}


class _AdaptingFinder:
    def find_spec(self, name: str, *where: object) -> "importlib.machinery.ModuleSpec | None":
        if name not in _ADAPTERS:
            return None
        others = (finder.find_spec(name, *where) for finder in sys.meta_path if finder is not self)  # type: ignore[arg-type]
        spec = next(filter(None, others), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_adapt(module: types.ModuleType) -> None:
            execute(module)
            if _ROOT not in sys.path:
                sys.path.append(_ROOT)
            importlib.import_module(f"gpukit.sanitize.clients.{_ADAPTERS[name]}").adapt(module)

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def _run_the_hidden_sitecustomize() -> None:
    path = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AdaptingFinder())
    _run_the_hidden_sitecustomize()
