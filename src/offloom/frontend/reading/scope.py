"""What can be known of a function's names, and so of its directives, before it runs."""

import ast
import builtins
import contextlib
import dataclasses
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from offloom.directives.model import COMPILED, Construct
from offloom.errors import DirectiveError
from offloom.frontend.markers import Directives
from offloom.frontend.reading import liveness
from offloom.frontend.reading.source import Source

_STATIC_NODES = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript),
    *(ast.JoinedStr, ast.FormattedValue, ast.BinOp, ast.UnaryOp),
)


class FunctionScope:
    def __init__(
        self, function: FunctionType, source: Source, nearby: dict[str, object] | None = None
    ) -> None:
        """`nearby` holds variables of the enclosing call, as they were when it defined the function."""
        self.function, self.source, self._nearby = function, source, nearby or {}
        self.cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self.locals = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        self.adopted: list[str] = []
        source.mangle_tree(source.definition)

    def static_value(self, node: ast.expr) -> Any:
        """The value of an expression over literals, globals and closure variables; else None."""
        names = liveness.read([node])
        parts = (part for part in ast.walk(node) if isinstance(part, ast.expr))
        if names & self.locals or not all(isinstance(part, _STATIC_NODES) for part in parts):
            return None
        try:
            closure = {name: self.cells[name].cell_contents for name in names & self.cells.keys()}
            code = compile(ast.Expression(node), self.source.file, "eval")
            return eval(code, self.function.__globals__, closure)
        except (NameError, AttributeError, LookupError, TypeError, ValueError):
            return None

    def standard(self, node: ast.expr) -> Directives | None:
        """The object that makes this expression a directive, if it is one."""
        callee = self._module_member(node.func) if isinstance(node, ast.Call) else None
        return callee if isinstance(callee, Directives) else None

    def _module_member(self, node: ast.expr) -> object:
        """Looks through modules only, so that none of the user's properties runs."""
        if isinstance(node, ast.Attribute):
            module = self._module_member(node.value)
            return getattr(module, node.attr, None) if isinstance(module, ModuleType) else None
        return self.static_value(node) if isinstance(node, ast.Name) else None

    @contextlib.contextmanager
    def located(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        try:
            yield
        except DirectiveError as error:
            raise DirectiveError(self.source.location(node).describe(str(error))) from None

    def construct(self, node: ast.expr) -> Construct | None:
        """A copy of the construct of a directive whose text is known already. Others run as calls."""
        standard = self.standard(node)
        if standard is None or not isinstance(node, ast.Call) or len(node.args) != 1:
            return None
        text = self.static_value(node.args[0])
        if not isinstance(text, str):
            return None
        mangle = self.source.mangle
        with self.located(node):
            construct = standard._parse(text)
            if construct.kind in COMPILED and node.keywords:
                raise DirectiveError("a compute directive takes no keywords: it sees the function's names.")
            names = liveness.read(ast.parse(text) for text in construct.expressions())
            for name in sorted(names.difference(self.locals, self.cells, (k.arg for k in node.keywords))):
                self._adopt(name)
            known = self.locals.union(self.cells, self.function.__globals__, dir(builtins))
            for name in sorted(names | construct.named()) if construct.kind in COMPILED else ():
                if mangle(name) not in known:
                    raise DirectiveError(f"the directive names '{name}', which this function does not have.")
        return dataclasses.replace(
            construct,
            reductions={mangle(name): operator for name, operator in construct.reductions.items()},
            sharing={kind: list(map(mangle, names)) for kind, names in construct.sharing.items()},
            arguments=dict(construct.arguments),
            default_map=dict(construct.default_map),
        )

    def _adopt(self, name: str) -> None:
        """Gives the function a variable of an enclosing one that only its directives name."""
        for outer in self.source.enclosing:
            body = outer.body if isinstance(outer.body, list) else []
            if name in liveness.assigned(body).union(liveness.parameters(outer.args)):
                uses = (n for s in body for n in ast.walk(s) if isinstance(n, ast.Name) and n.id == name)
                start = self.source.definition.lineno
                if name not in self._nearby or any(
                    type(n.ctx) is ast.Store and n.lineno > start for n in uses
                ):
                    fix = f"Use it in the function too, for example in an f-string: {{{name}}}."
                    raise DirectiveError(f"Python does not keep '{name}' for a directive's text alone. {fix}")
                self.cells[name] = CellType(self._nearby[name])
                self.adopted.append(name)
