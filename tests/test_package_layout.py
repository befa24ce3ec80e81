"""The Python package is in layers, and each imports only those below it."""

import ast
import graphlib
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

import ebbtide

PACKAGE = Path(ebbtide.__file__).parent
# Lowest first. The package's own __init__ imports nothing until a name is asked for.
LAYERS = [
    "_base",
    "_system",
    "_adapter",
    "_torch",
    "_trace",
    "planning",
    "_session",
    "_manual",
    "_report",
    "_launch",
    "_verify",
    "integrations",
    "cli",
    "__main__",
]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imports_of(module: str) -> Iterator[str]:
    """Those inside functions, and those for type checking alone, count too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                name = f"{prefix}{alias.name}".removeprefix("ebbtide.")
                name = name if name in MODULES else name.rpartition(".")[0]
                if name in MODULES:
                    yield name


def layer_of(module: str) -> int:
    return LAYERS.index(module.partition(".")[0])


def test_no_module_imports_a_higher_layer():
    upward = [
        (module, imported)
        for module in MODULES
        for imported in imports_of(module)
        if layer_of(imported) > layer_of(module)
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imports_of(module)) for module in MODULES}
    assert "_trace.schema" in graph["planning"]
    graphlib.TopologicalSorter(graph).prepare()


def test_type_checkers_see_the_public_names_where_they_are_loaded_from():
    declared = {
        alias.name: node.module.removeprefix("ebbtide.")
        for node in ast.walk(ast.parse((PACKAGE / "__init__.py").read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ebbtide.")
        for alias in node.names
    }
    assert declared == ebbtide._HOMES
    assert sorted(declared) == ebbtide.__all__


def private_names_defined() -> set[str]:
    names = set()
    for path in MODULES.values():
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                    names.add(name)
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    names.add(name)
    return names


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "_torch"])
def test_only_one_folder_patches_torch_or_uses_its_private_names(layer):
    of_python = {"_asdict", "_exit", "_fields", "_getframe", "_replace", "_run_module_as_main"}
    allowed, found = private_names_defined() | of_python, []
    for module in (module for module in MODULES if module.partition(".")[0] == layer):
        for node in ast.walk(ast.parse(MODULES[module].read_text())):
            if isinstance(node, ast.Attribute):
                is_private = re.match("_[^_]", node.attr) and node.attr not in allowed
                is_set = isinstance(node.ctx, ast.Store) and ast.unparse(node).startswith("torch.")
                found += [(module, ast.unparse(node))] if is_private or is_set else []
            elif isinstance(node, ast.Import | ast.ImportFrom):
                text = ast.unparse(node)
                found += [(module, text)] if re.match(r"\w+ torch\b.*\b_", text) else []
        found += [(module, name) for name in imports_of(module) if name == "_torch.patch"]
    assert found == []
