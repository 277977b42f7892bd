"""Derives a peer's version of a kernel from the text of offloom's, so that all run the same loop."""

import ast
import re
from pathlib import Path

SOURCES = [Path(__file__).parent / "kernels.py", Path(__file__).parent / "applied" / "kernels.py"]


def definition(name: str) -> ast.FunctionDef:
    nodes = (node for path in SOURCES for node in ast.parse(path.read_text()).body)
    return next(node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name)


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class Translation(ast.NodeTransformer):
    imports = ""

    def __init__(self, decorator: str, *, float32: bool) -> None:
        self.decorator = decorator
        self.float32 = float32

    def source(self, name: str) -> str:
        """The text of a module that defines the kernel."""
        function = self.visit(definition(name))
        function.decorator_list = [expression(self.decorator)]
        text = ast.unparse(ast.fix_missing_locations(function))
        return f"import math\nimport numpy as np\n{self.imports}\n{text}\n"

    def visit_With(self, node: ast.With) -> ast.AST | list[ast.stmt]:
        directive = node.items[0].context_expr.args[0].value
        self.generic_visit(node)
        reduction = re.search(r"reduction\(\+: (\w+)\)", directive)
        return self.region(node.body[0], reduction and reduction[1])

    def region(self, loop: ast.For, reduced: str | None) -> list[ast.stmt]:
        raise NotImplementedError


class Numba(Translation):
    """The outer loop becomes a `prange`."""

    imports = "from numba import get_num_threads, njit, prange"

    def narrow(self, node: ast.expr) -> ast.expr:
        """Numba would widen float32 arithmetic to the float64 of a bare constant."""
        return ast.Call(expression("np.float32"), [node], []) if self.float32 else node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return self.narrow(node) if isinstance(node.value, float) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self.narrow(node) if ast.unparse(node) in ("math.inf", "math.pi") else self.generic_visit(node)

    def region(self, loop: ast.For, reduced: str | None) -> list[ast.stmt]:
        if reduced and f"{reduced}[" in ast.unparse(loop):
            return per_thread(loop, reduced, "get_num_threads()", self)
        loop.iter.func = expression("prange")
        return [loop]


def per_thread(loop: ast.For, array: str, threads: str, translation: Translation) -> list[ast.stmt]:
    """An array reduction by hand: each thread sums its share of `range(n)` into a padded row of its own."""
    [n] = map(ast.unparse, loop.iter.args)
    *before, outer, after = ast.parse(
        f"threads = {threads}\n"
        f"rows = np.zeros((threads, len({array}) + 16), {array}.dtype)\n"
        f"for thread in range(threads): row = rows[thread]\n"
        f"for t in range(threads):\n for k in range(len({array})): {array}[k] += rows[t, k]"
    ).body
    loop.iter = expression(f"range(thread * {n} // threads, (thread + 1) * {n} // threads)")
    for node in ast.walk(loop):
        if isinstance(node, ast.Name) and node.id == array:
            node.id = "row"
    outer.body.append(loop)
    return [*before, *translation.region(outer, None), after]
