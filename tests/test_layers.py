"""Imports run one way, as docs/architecture.md lays out, and each class has a name of its own."""

import ast
import graphlib
import importlib.util
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "gpukit"
VOCABULARY = {"dtypes", "targets", "layouts", "sizes", "pieces", "plan", "tensor_maps", "findings", "errors"}
LIBRARY = {"library", "api", "kernel", "torch", "transformers", "__init__"}
# Each of these may import those before it, and all the device code.
HOST = ["files", "sim", "backends", "runtime", "verify", "launchfile", "analysis", "sanitize", "bench"]
DEVICE = {"ptx", "tiles", "ops"}
ALLOWED = {
    **{name: set() for name in VOCABULARY},
    **{name: DEVICE | {*HOST[:at]} for at, name in enumerate(HOST)},
    "files": set(),
    "ptx": set(),
    "tiles": {"ptx"},
    "ops": {"ptx", "tiles"},
    "sim": {"ptx.ir", "ptx.parser", "ptx.printer"},
    "backends": {"files", "sim", "ptx.ir", "ptx.parser"},
    **dict.fromkeys(LIBRARY, DEVICE | LIBRARY | {"sim", "backends", "runtime", "analysis"}),
    "cli": DEVICE | {*HOST},
    "__main__": {"cli"},
}
# `gpukit.kernel` gives users smaller, stable faces of the internal classes of these names.
PUBLIC_FACES = {"Kernel", "Finding", "Estimate"}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


TREES = {module_name(path): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


def imported_names(module, tree):
    """Wherever they stand: in a function, under TYPE_CHECKING, relative, or as a string for `import_module`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{source}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            first = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
            if isinstance(first, ast.Constant):
                yield first.value.rstrip(".")


def imported_modules(module, tree):
    """Of gpukit's own."""
    for name in imported_names(module, tree):
        parent = name.rpartition(".")[0]
        candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
        if (found := next(filter(TREES.__contains__, candidates), None)) not in (None, module):
            yield found


def forbidden(module, tree):
    layer = module.split(".")[1]
    allowed = tuple(f"gpukit.{name}." for name in {layer, *VOCABULARY, *ALLOWED[layer]})
    return {name for name in imported_modules(module, tree) if not f"{name}.".startswith(allowed)}


def test_each_layer_imports_only_those_below_it():
    assert {module: wrong for module, tree in TREES.items() if (wrong := forbidden(module, tree))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import gpukit.cli.main",
        "from gpukit import cli",
        "from ..cli.main import main",
        "def late():\n    from gpukit.cli import main",
        "importlib.import_module('gpukit.cli.main')",
        "import_module(f'gpukit.cli.{name}')",
    ],
)
def test_every_way_to_import_is_seen(line):
    assert forbidden("gpukit.ops.planted", ast.parse(line))


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imported_modules(module, tree)) for module, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef) and not (
                module.startswith("gpukit.kernel.") and node.name in PUBLIC_FACES
            ):
                homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
