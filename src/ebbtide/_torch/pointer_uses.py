"""What a Triton kernel does with each of its pointers, as far as its source shows."""

import ast
import enum
import functools
import textwrap
from collections import defaultdict
from collections.abc import Mapping


class Use(enum.Flag):
    NONE = 0
    LOAD = enum.auto()
    STORE = enum.auto()
    # Anything else, such as an atomic update or a call of another function.
    UNKNOWN = enum.auto()


# These give another pointer to the same tensor, if they are given one.
_DERIVING = {
    *("advance", "broadcast_to", "cast", "make_block_ptr", "max_contiguous", "multiple_of"),
    *("reshape", "to", "where"),
}
_NO_POINTERS = {"dtype", "shape", "type"}


@functools.cache
def pointer_uses(source: str) -> Mapping[str, Use]:
    """By the name of each parameter. A variable stands for all that it is ever assigned."""
    function = ast.parse(textwrap.dedent(source)).body[0]
    assert isinstance(function, ast.FunctionDef)
    parameters = [each.arg for each in function.args.args]
    flow = _Flow(parameters)
    size = None
    while size != (size := sum(map(len, flow.origins.values()))):
        for statement in function.body:
            flow.visit(statement)
    return {name: flow.uses[name] for name in parameters}


class _Flow(ast.NodeVisitor):
    """Visiting an expression returns the parameters that it may point into."""

    def __init__(self, parameters: list[str]) -> None:
        self.origins: dict[str, set[str]] = defaultdict(set, {each: {each} for each in parameters})
        self.uses: dict[str, Use] = defaultdict(lambda: Use.NONE)

    def generic_visit(self, node: ast.AST) -> set[str]:
        """An assignment of any form gives each of its targets all that occurs in it."""
        found: set[str] = set().union(*map(self.visit, ast.iter_child_nodes(node)))
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        for target in filter(None, targets):
            for name in ast.walk(target):
                if isinstance(name, ast.Name):
                    self.origins[name.id] |= found
        return set() if isinstance(node, ast.stmt | ast.Compare) else found

    def visit_Name(self, node: ast.Name) -> set[str]:
        return set(self.origins[node.id])

    def visit_Constant(self, node: ast.Constant) -> set[str]:
        return set()

    def visit_Attribute(self, node: ast.Attribute) -> set[str]:
        found: set[str] = self.visit(node.value)
        return set() if node.attr in _NO_POINTERS else found

    def visit_Call(self, node: ast.Call) -> set[str]:
        found = self.generic_visit(node)
        match node.func:
            case ast.Attribute(attr=name) if name in _DERIVING:
                return found
            case ast.Attribute(attr="load", value=ast.Name(id="tl")):
                use = Use.LOAD
            case ast.Attribute(attr="store", value=ast.Name(id="tl")):
                use = Use.STORE
            case _:
                use = Use.UNKNOWN
        for name in found:
            self.uses[name] |= use
        return set()
