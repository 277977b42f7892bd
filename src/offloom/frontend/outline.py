"""Rewrites a function so that its compute regions become calls, or so that its directives vanish."""

import __future__

import ast
import builtins
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from offloom.directives.model import Construct, Kind, Sharing
from offloom.errors import DirectiveError
from offloom.frontend import liveness, region
from offloom.frontend.liveness import Liveness, Names
from offloom.frontend.markers import Directives
from offloom.frontend.region import Region
from offloom.frontend.source import Source

UNASSIGNED = object()  # the value of an output that no iteration assigned
_RESULT = "__offloom_result__"
_UNASSIGNED = "__offloom_unassigned__"
_STATIC_NODES = (ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.JoinedStr, ast.FormattedValue)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: FunctionType, source: Source) -> None:
        if isinstance(source.definition, ast.Lambda):
            raise TypeError("@jit needs a function written with 'def'.")
        self.function, self.source, self.definition = function, source, source.definition
        self.cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self.locals = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        source.mangle_tree(self.definition)

    def static_value(self, node: ast.expr) -> Any:
        """The value of an expression over literals, globals and closure variables; else None."""
        parts = [part for part in ast.walk(node) if isinstance(part, ast.expr)]
        if not all(isinstance(part, (*_STATIC_NODES, ast.BinOp, ast.UnaryOp)) for part in parts):
            return None
        names = liveness.read([node])
        if names & self.locals:
            return None
        try:
            closure = {name: self.cells[name].cell_contents for name in names & self.cells.keys()}
            code = compile(ast.Expression(node), self.source.file, "eval")
            return eval(code, self.function.__globals__, closure)
        except (NameError, AttributeError, LookupError, TypeError, ValueError):
            return None

    def standard(self, node: ast.expr) -> Directives | None:
        """The object that makes this expression a directive, if it is one."""
        callee = self.module_member(node.func) if isinstance(node, ast.Call) else None
        return callee if isinstance(callee, Directives) else None

    def module_member(self, node: ast.expr) -> object:
        """Looks through modules only, so that none of the user's properties runs."""
        if isinstance(node, ast.Attribute):
            module = self.module_member(node.value)
            return getattr(module, node.attr, None) if isinstance(module, ModuleType) else None
        return self.static_value(node) if isinstance(node, ast.Name) else None

    def split(self, node: ast.With) -> None:
        """Turns `with a, b:` into one `with` inside another."""
        if len(node.items) > 1:
            inner = ast.copy_location(ast.With(node.items[1:], node.body), node)
            node.items, node.body = node.items[:1], [inner]

    def build(self, extra: dict[str, object]) -> FunctionType:
        """Compiles the definition, on the original's globals and closure cells, and on `extra`."""
        original, definition = self.function, self.definition
        definition.body = [s for statement in definition.body for s in _as_list(self.visit(statement))]
        cells = self.cells | {name: CellType(value) for name, value in extra.items()}
        definition.decorator_list = []
        definition.args.defaults = []
        definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
        definition.name = "__offloom_function__"  # its own name must still mean what it meant
        module = ast.parse(f"def enclosing({', '.join(cells)}): pass")
        assert isinstance(module.body[0], ast.FunctionDef)
        module.body[0].body = [definition]
        flags = original.__code__.co_flags & __future__.annotations.compiler_flag
        code = compile(ast.fix_missing_locations(module), self.source.file, "exec", flags, dont_inherit=True)
        for name in ("enclosing", definition.name):
            code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
        code = code.replace(co_name=original.__code__.co_name, co_qualname=original.__code__.co_qualname)
        code = _requalified(code, original.__code__.co_qualname)
        closure = tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
        function.__kwdefaults__, function.__doc__ = original.__kwdefaults__, original.__doc__
        function.__qualname__, function.__module__ = original.__qualname__, original.__module__
        return function


def _requalified(code: CodeType, name: str) -> CodeType:
    """Gives the functions and classes inside the code their proper qualified names."""

    def fixed(value: object) -> object:
        if isinstance(value, CodeType):
            return _requalified(value, name).replace(co_qualname=fixed(value.co_qualname))  # type: ignore[arg-type]
        return (
            value.replace("enclosing.<locals>.__offloom_function__", name)
            if isinstance(value, str)
            else value
        )

    return code.replace(co_consts=tuple(map(fixed, code.co_consts)))


def _as_list(result: ast.stmt | list[ast.stmt]) -> list[ast.stmt]:
    return result if isinstance(result, list) else [result]


class _Stripper(_Rewriter):
    def visit_With(self, node: ast.With) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        node.body[:0] = [given for item in node.items if (given := self.host_arrays(item))]
        node.items = [item for item in node.items if not self.standard(item.context_expr)]
        return node if node.items else node.body

    def host_arrays(self, item: ast.withitem) -> ast.stmt | None:
        """What `use_device_ptr(a)` gives to `as` where there is no device: `a` itself."""
        call, standard = item.context_expr, self.standard(item.context_expr)
        if not (standard and item.optional_vars and isinstance(call, ast.Call) and call.args):
            return None
        text = self.static_value(call.args[0])
        uses = standard._parse(text).device_uses if isinstance(text, str) else []
        value = ast.parse(", ".join(use.text for use in uses) or "None", mode="eval").body
        self.source.mangle_tree(value)
        return ast.copy_location(ast.Assign([item.optional_vars], value), call)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node) if self.standard(node.value) else node


def without_directives(function: FunctionType, source: Source) -> FunctionType:
    return _Stripper(function, source).build({})


class _Outliner(_Rewriter):
    def __init__(self, function: FunctionType, source: Source, nearby: dict[str, object]) -> None:
        super().__init__(function, source)
        self.nearby = nearby
        self.adopted: list[str] = []
        self.reads: dict[ast.stmt, Names] = {}  # of data directives
        self.regions: dict[ast.stmt, Region] = {}
        self.copied_back: dict[ast.stmt, Names] = {}
        self.search(self.definition.body, frozenset())

    def construct(self, node: ast.expr) -> Construct | None:
        """The construct of a directive whose text is known already. Others are left to run as calls."""
        standard = self.standard(node)
        if standard is None or not isinstance(node, ast.Call) or len(node.args) != 1:
            return None
        text = self.static_value(node.args[0])
        if not isinstance(text, str):
            return None
        with self.located(node):
            construct = standard._parse(text)
            if construct.kind is Kind.COMPUTE and node.keywords:
                raise DirectiveError("a compute directive takes no keywords: it sees the function's names.")
            names = liveness.read(ast.parse(text) for text in construct.expressions())
            for name in sorted(names.difference(self.locals, self.cells, (k.arg for k in node.keywords))):
                self.adopt(name)
        mangle = self.source.mangle
        reductions = {mangle(name): operator for name, operator in construct.reductions.items()}
        sharing = {kind: list(map(mangle, names)) for kind, names in construct.sharing.items()}
        return dataclasses.replace(construct, reductions=reductions, sharing=sharing)

    def adopt(self, name: str) -> None:
        """Gives the function a variable of an enclosing one that only its directives name."""
        for outer in self.source.enclosing:
            body = outer.body if isinstance(outer.body, list) else []
            if name in liveness.assigned(body).union(liveness.parameters(outer.args)):
                stores = (n for s in body for n in ast.walk(s) if isinstance(n, ast.Name) and n.id == name)
                later = any(
                    isinstance(n.ctx, ast.Store) and n.lineno > self.definition.lineno for n in stores
                )
                if later or name not in self.nearby:
                    fix = f"Use it in the function too, for example in an f-string: {{{name}}}."
                    raise DirectiveError(f"Python does not keep '{name}' for a directive's text alone. {fix}")
                self.cells[name] = CellType(self.nearby[name])
                self.adopted.append(name)

    @contextlib.contextmanager
    def located(self, node: ast.expr) -> Iterator[None]:
        try:
            yield
        except DirectiveError as error:
            raise DirectiveError(self.source.location(node).describe(str(error))) from None

    def search(self, nodes: list[Any], copied_back: Names) -> None:
        for node in nodes:
            inner = copied_back
            if isinstance(node, ast.Expr):
                if construct := self.construct(node.value):
                    self.reads[node] = region.clause_reads(construct)
            elif isinstance(node, ast.With):
                self.split(node)
                construct = self.construct(node.items[0].context_expr)
                if construct and construct.kind is Kind.COMPUTE:
                    self.add_region(node, construct)
                    self.copied_back[node] = copied_back
                    continue
                if construct:
                    self.reads[node] = region.clause_reads(construct)
                if construct and construct.kind is Kind.DATA:
                    inner = inner.union(item.text for item in construct.data if item.from_device)
            if not isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self.search(list(ast.iter_child_nodes(node)), inner)

    def add_region(self, node: ast.With, construct: Construct) -> None:
        with self.located(node.items[0].context_expr):
            if node.items[0].optional_vars:
                raise DirectiveError("a directive gives no value. Remove 'as'.")
            collapse = self.static_value(
                ast.parse(construct.arguments.get("collapse", "1"), mode="eval").body
            )
            if not isinstance(collapse, int) or collapse < 1:
                raise DirectiveError("'collapse' needs a positive integer that is known by the first call.")
            named = [*construct.reductions, *(n for names in construct.sharing.values() for n in names)]
            known = self.locals.union(self.cells, self.function.__globals__, dir(builtins))
            for name in liveness.read(ast.parse(text) for text in construct.expressions()).union(named):
                if self.source.mangle(name) not in known:
                    raise DirectiveError(f"the directive names '{name}', which this function does not have.")
        self.regions[node] = region.shape(construct, self.source, node, collapse)

    def classify(self) -> None:
        def summarize(node: ast.stmt, live: Names) -> Names | None:
            return region.live_before(self.regions[node], live) if node in self.regions else None

        body = self.definition.body
        escaping = liveness.escaping(body)
        for node, found in self.regions.items():
            found.bound_before = self.bound_before(node) | escaping
        live = Liveness(body, summarize=summarize, also_reads=self.reads)
        for node, found in self.regions.items():
            region.classify(found, live.after[node], escaping, self.copied_back[node])
        # A data directive finds these among the function's variables.
        for name in self.adopted:
            body.append(
                ast.copy_location(
                    ast.If(ast.Constant(False), [ast.Expr(ast.Name(name, ast.Load()))], []), body[-1]
                )
            )

    def bound_before(self, start: ast.stmt) -> Names:
        """What can have been assigned by then: higher up, or anywhere in a loop around it."""
        nodes = list(ast.walk(self.definition))
        loops = [n for n in nodes if isinstance(n, ast.For | ast.While) and start in ast.walk(n)]
        limit = max([start.lineno, *(loop.end_lineno or 0 for loop in loops)])
        inside = {inner for node in self.regions for inner in ast.walk(node)}
        names = set(liveness.parameters(self.definition.args))
        for node in nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in inside:
                names |= {node.id} if node.lineno <= limit else set()
        for node, found in self.regions.items():
            if node is not start and node.lineno <= limit:
                construct = found.construct
                names.update(self.copied_back[node], construct.sharing[Sharing.LASTPRIVATE])
                names.update(item.text for item in construct.data if item.from_device)
        return frozenset(names)

    def visit_With(self, node: ast.With) -> ast.AST | list[ast.stmt]:
        if node not in self.regions:
            return self.generic_visit(node)
        found = self.regions[node]
        construct = found.construct
        arguments = [f"({', '.join(found.inputs)}{',' if found.inputs else ''})"]
        if construct.data or construct.arguments.keys() - {"collapse"}:
            arguments.append(f"({''.join(_data_argument(found, k) for k in range(len(construct.data)))})")
            arguments += [f"{key}=({text})" for key, text in construct.arguments.items() if key != "collapse"]
        lines = [f"{_RESULT} = {self.runner_name(node)}({', '.join(arguments)})"]
        for k, name in enumerate(found.outputs):
            lines.append(f"if {_RESULT}[{k}] is not {_UNASSIGNED}: {name} = {_RESULT}[{k}]")
        # The region's own variables stay local to the function.
        lines += [f"if False: {name} = None" for name in sorted(found.written)]
        module = ast.parse("\n".join(lines))
        self.source.mangle_tree(module)
        for inner in ast.walk(module):
            ast.copy_location(inner, node.items[0].context_expr)
        return module.body

    def runner_name(self, node: ast.stmt) -> str:
        return f"__offloom_region_{list(self.regions).index(node)}__"


def _data_argument(found: Region, k: int) -> str:
    item = found.construct.data[k]
    if item.text in found.written and item.text not in found.inputs:
        return "(0, None),"  # a scalar that need not have a value yet
    key = "None" if item.section is None else f"__offloom_key__[{item.section}]"
    return f"({item.variable}, {key}),"


class _Key:
    """`key[a:b, c]` is the subscript itself."""

    def __getitem__(self, key: object) -> tuple[object]:
        return (key,)


KEY = _Key()


def outline(
    function: FunctionType, source: Source, nearby: dict[str, object], make_runner: Callable[[Region], object]
) -> FunctionType:
    """The function, with `runner(inputs, data, **clauses)` called in place of each compute region.

    `data` holds `(variable, key)` for each item of the region's data clauses; the key is None, or a
    1-tuple of the subscript. The runner returns the values of the region's outputs.
    """
    outliner = _Outliner(function, source, nearby)
    outliner.classify()
    runners = {outliner.runner_name(node): make_runner(found) for node, found in outliner.regions.items()}
    return outliner.build({_UNASSIGNED: UNASSIGNED, "__offloom_key__": KEY, **runners})
