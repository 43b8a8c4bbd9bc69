"""Imports go one way, with no circle, and private torch APIs stay in one file."""

import ast
import graphlib
import re

import pytest

from tests.support.doc_samples import ROOT

# From the bottom up. A module belongs to the longest of these that its name begins with.
LAYERS = [
    "torch_library_defs.core",
    "torch_library_defs",
    "liger_ops.devices",
    "liger_ops.backend",
    "liger_ops.kernels.runtime",
    "liger_ops.kernels",
    "liger_ops.distributed",
    "liger_ops.functional",
    "liger_ops.nn",
    "liger_ops.hf.report",
    "liger_ops.hf.migrations",
    "liger_ops.hf.engine",
    "liger_ops.hf.rules",
    "liger_ops.hf.patching",
    "liger_ops.hf.verification",
    "liger_ops.hf.trainers",
    "liger_ops.hf",
    "liger_ops.compat",
    "liger_ops",
    "liger_ops._cli",
    "liger_ops.demo",
    "liger_ops.bench",
    "liger_ops.__main__",
]
INTERNALS = "torch_library_defs.core.torch_internals"


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {
    module_name(file): file
    for package in ("liger_ops", "torch_library_defs")
    for file in (ROOT / package).rglob("*.py")
}
TREES = {name: ast.parse(file.read_text(encoding="utf-8")) for name, file in FILES.items()}


def layer(name):
    return LAYERS.index(max((top for top in LAYERS if f"{name}.".startswith(f"{top}.")), key=len))


def imported_names(module):
    """The dotted path of everything that a module imports, in functions too, by its local name."""
    package = FILES[module].parent.relative_to(ROOT).parts
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else ()
            for alias in node.names:
                path = ".".join((*above, *filter(None, (node.module, alias.name))))
                yield alias.asname or alias.name, path


def own_imports(module):
    paths = (path for _, path in imported_names(module))
    homes = (path if path in FILES else path.rpartition(".")[0] for path in paths)
    return {home for home in homes if home in FILES}


def test_there_is_no_import_circle():
    graph = {module: own_imports(module) for module in FILES}
    assert "liger_ops.functional" in graph["liger_ops"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_module_imports_a_layer_above_it():
    edges = [(module, used) for module in FILES for used in own_imports(module)]
    assert len(edges) > len(FILES)
    assert [(module, used) for module, used in edges if layer(used) > layer(module)] == []


def test_no_module_tests_for_a_layer_above_it():
    """It would do so by a module's name in a string, as a key of `sys.modules` or a prefix."""
    named = [
        (module, node.value.rstrip("."))
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and re.fullmatch(r"liger_ops(\.\w+)+\.?", node.value)
        and node.value.rstrip(".") in FILES
    ]
    assert [(module, used) for module, used in named if layer(used) > layer(module)] == []


def test_the_definitions_import_no_triton():
    definitions = [module for module in FILES if module.startswith("torch_library_defs")]
    packages = {path.split(".")[0] for name in definitions for _, path in imported_names(name)}
    assert "torch" in packages and "triton" not in packages


def private_torch_names(module):
    imports = dict(imported_names(module))
    used = list(imports.values())
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            used.append(f"{imports.get(first)}.{rest}")
    return [path for path in used if re.match(r"torch(\.\w+)*\._(?!_)", path)]


@pytest.mark.parametrize("package", ["liger_ops", "torch_library_defs"])
def test_private_torch_apis_are_used_in_one_file(package):
    assert "torch._C.parse_schema" in private_torch_names(INTERNALS)
    modules = [module for module in FILES if module.startswith(package) and module != INTERNALS]
    assert {module: found for module in modules if (found := private_torch_names(module))} == {}
