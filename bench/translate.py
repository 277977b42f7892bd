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
    """Writes one kernel as a module. `options` are the decorator's, and `float32` is the kernel's precision."""

    imports: str
    decorator: str

    def __init__(self, options: str = "", *, float32: bool = False) -> None:
        self.options = options
        self.float32 = float32

    def source(self, name: str) -> str:
        function = self.visit(definition(name))
        function.decorator_list = [expression(self.decorator.format(self.options))]
        text = ast.unparse(ast.fix_missing_locations(function))
        return f"import math\nimport numpy as np\n{self.imports}\n{text}\n"


class Offloom(Translation):
    imports = "from offloom import jit, omp"
    decorator = "jit({})"


class Numba(Translation):
    """The outer loop becomes a `prange`."""

    imports = "from numba import get_num_threads, njit, prange"
    decorator = "njit(parallel=True, {})"

    def narrow(self, node: ast.expr) -> ast.expr:
        """Numba would widen float32 arithmetic to the float64 of a bare constant."""
        return ast.Call(expression("np.float32"), [node], []) if self.float32 else node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return self.narrow(node) if isinstance(node.value, float) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self.narrow(node) if ast.unparse(node) in ("math.inf", "math.pi") else self.generic_visit(node)

    def visit_With(self, node: ast.With) -> list[ast.stmt]:
        reduction = re.search(r"reduction\(\+: (\w+)\)", ast.unparse(node.items[0]))
        loop = self.visit(node.body[0])
        if reduction and f"{reduction[1]}[" in ast.unparse(loop):
            return self.per_thread(loop, reduction[1])
        return [self.parallel(loop, reduction[0] if reduction else "")]

    def parallel(self, loop: ast.For, clause: str) -> ast.stmt:
        loop.iter.func = expression("prange")
        return loop

    def per_thread(self, loop: ast.For, array: str) -> list[ast.stmt]:
        """An array reduction by hand: each thread sums its share of `range(n)` into a padded row of its own."""
        [n] = map(ast.unparse, loop.iter.args)
        *before, outer, after = ast.parse(
            "threads = get_num_threads()\n"
            f"rows = np.zeros((threads, len({array}) + 16), {array}.dtype)\n"
            "for thread in range(threads): row = rows[thread]\n"
            f"for t in range(threads):\n for k in range(len({array})): {array}[k] += rows[t, k]"
        ).body
        loop.iter = expression(f"range(thread * {n} // threads, (thread + 1) * {n} // threads)")
        for node in ast.walk(loop):
            if isinstance(node, ast.Name) and node.id == array:
                node.id = "row"
        outer.body.append(loop)
        return [*before, self.parallel(outer, ""), after]


class PyOMP(Numba):
    """The outer loop becomes a host `parallel for`, which is quicker there than a `target` on the CPU."""

    imports = "from numba.openmp import njit, openmp_context, omp_get_max_threads as get_num_threads"
    decorator = "njit({})"

    def parallel(self, loop: ast.For, clause: str) -> ast.stmt:
        return ast.With([ast.withitem(expression(f"openmp_context('parallel for {clause}')"))], [loop])


class Taichi(Translation):
    """The function becomes a kernel, whose outermost loops Taichi runs in parallel, with atomic `+=`."""

    decorator = "ti.kernel"

    @property
    def imports(self) -> str:
        precision = "ti.f32" if self.float32 else "ti.f64"
        return f"import taichi as ti\nti.init(ti.cpu, default_fp={precision}, offline_cache=False, {self.options})"

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg, expression("ti.types.ndarray()"))

    def visit_With(self, node: ast.With) -> ast.stmt:
        return self.visit(node.body[0])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        function = ast.unparse(node.func)
        if function == "len":
            return expression(f"{ast.unparse(node.args[0])}.shape[0]")
        node.func = expression(re.sub(r"^(math|np)\.", "ti.", function.replace("np.rint", "np.round")))
        return node
