"""The Python package is in layers, and each imports only those below it."""

import ast
import graphlib
from collections.abc import Iterator
from pathlib import Path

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
