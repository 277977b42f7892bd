"""A compute region before types are known: its loops, and what becomes of each variable."""

import ast
from dataclasses import dataclass, field

from offloom.directives.model import Construct, Sharing
from offloom.errors import CompileError, DirectiveError
from offloom.frontend import liveness
from offloom.frontend.liveness import Liveness, Names
from offloom.frontend.source import Source
from offloom.location import Location

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "+",
    ast.Mult: "*",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.And: "and",
    ast.Or: "or",
}


@dataclass
class Region:
    construct: Construct
    source: Source
    location: Location
    function_name: str
    loops: list[ast.For]  # the ones whose iterations are shared out
    body: list[ast.stmt]  # of the innermost of those
    bound_before: Names = frozenset()  # may have a value where the region starts
    inputs: list[str] = field(default_factory=list)  # read from outside
    carried: list[str] = field(default_factory=list)  # pass between iterations, reductions included
    assigned_outputs: list[str] = field(default_factory=list)  # rebound to the last value assigned
    hidden_writes: Names = frozenset()  # assigned here, though other functions can name them

    @property
    def outputs(self) -> list[str]:
        return [*self.construct.reductions, *self.assigned_outputs]

    @property
    def loop_variables(self) -> Names:
        return liveness.assigned(loop.target for loop in self.loops)

    @property
    def written(self) -> Names:
        return liveness.assigned(self.body) | self.loop_variables

    def read_before_assigned(self) -> Names:
        """What the body takes from outside. Other early reads are checked when they happen."""
        certain = Liveness(self.body, loops_run=True).on_entry
        outside = Liveness(self.body).on_entry - self.written | certain & self.bound_before
        return (
            outside if self.loops else outside | Liveness(self.body).on_entry & self.bound_before
        ) - self.loop_variables

    def bounds_read(self) -> Names:
        return liveness.read(loop.iter for loop in self.loops)


def shape(construct: Construct, source: Source, node: ast.With, collapse: int) -> Region:
    """Separates the loops that the directive applies to from their body."""
    location = source.location(node)
    loops: list[ast.For] = []
    body = node.body
    for depth in range(collapse if construct.is_loop else 0):
        code = [statement for statement in body if not _is_inert(statement)]
        loop = code[0] if len(code) == 1 else None
        if not isinstance(loop, ast.For) or loop.orelse or not isinstance(loop.target, ast.Name):
            needs = f"collapse({collapse}) needs {collapse} nested loops" if depth else "it needs one loop"
            message = f"{needs} like 'for i in range(n):', with no other statement beside."
            raise DirectiveError(location.describe(f"cannot apply '{construct.name}': {message}"))
        _refuse_jumps(source, loop.body, ast.Break, "'break' cannot leave a parallel loop")
        # A range that depends on an outer index runs in order, inside the iterations that are shared out.
        if len(loops) == depth and not liveness.read([loop.iter]) & liveness.assigned(
            o.target for o in loops
        ):
            loops.append(loop)
        body = loop.body
    body = loops[-1].body if loops else node.body
    if not loops:
        _refuse_jumps(source, body, (ast.Break, ast.Continue), "control cannot jump out of a region")
    for inner in ast.walk(node):
        if isinstance(inner, ast.Return | ast.Yield | ast.YieldFrom | ast.Await):
            raise CompileError(source.location(inner).describe("control cannot jump out of a region."))
    return Region(construct, source, location, getattr(source.definition, "name", ""), loops, body)


def _is_inert(statement: ast.stmt) -> bool:
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or isinstance(statement, ast.Pass)


def _refuse_jumps(source: Source, body: list[ast.stmt], kinds: type | tuple[type, ...], message: str) -> None:
    for statement in body:
        if isinstance(statement, kinds):
            hint = "Set a flag with a reduction, and test it afterwards."
            raise DirectiveError(source.location(statement).describe(f"{message}. {hint}"))
        if isinstance(statement, ast.If):
            _refuse_jumps(source, statement.body, kinds, message)
        if isinstance(statement, ast.If | ast.For | ast.While):
            _refuse_jumps(source, statement.orelse, kinds, message)


def live_before(region: Region, live: Names) -> Names:
    """What is live before the region, given what is live after it."""
    construct = region.construct
    sharing = construct.sharing
    reads = region.read_before_assigned().difference(sharing[Sharing.PRIVATE]) | region.bounds_read()
    # A loop may be empty, and a private variable comes back as it was.
    killed = frozenset() if region.loops else _always_assigned(region)
    killed = killed.difference(sharing[Sharing.PRIVATE], sharing[Sharing.FIRSTPRIVATE])
    return live - killed | reads | clause_reads(construct).union(construct.reductions)


def clause_reads(construct: Construct) -> Names:
    """The variables whose values a directive's text uses. To map a scalar is not to read it."""
    sections = (item.text for item in construct.data if item.section is not None)
    return liveness.read(ast.parse(text) for text in (*construct.arguments.values(), *sections))


def _always_assigned(region: Region) -> Names:
    return region.written - (
        Liveness(region.body, region.written, loops_run=True).on_entry - region.loop_variables
    )


def classify(region: Region, live_after: Names, escaping: Names, copied_back: Names) -> None:
    """Decides which variables go in, which come out, and which would silently lose a write.

    `copied_back` holds the names that enclosing data constructs map `from` the device.
    """
    construct, sharing = region.construct, region.construct.sharing
    private, firstprivate = sharing[Sharing.PRIVATE], sharing[Sharing.FIRSTPRIVATE]
    written, exposed, always = region.written, region.read_before_assigned(), _always_assigned(region)
    copied_back = copied_back.union(item.text for item in construct.data if item.from_device)
    inputs = set(exposed - written | region.bounds_read()).union(construct.reductions)

    for name in sorted(exposed.intersection(private) - written):
        hint = f"For a number, use firstprivate({name}); private arrays are not supported."
        message = f"'{name}' is private, so it has no value here. {hint}"
        raise CompileError(region.location.describe(message))
    for name in sorted(written & region.bounds_read() - region.loop_variables):
        if name not in firstprivate and name not in private and name in exposed | live_after:
            raise _error(region, name, "is assigned in the loop whose range it sets. Use another name.")
    for name in sorted(
        liveness.assigned(o.target for o in region.loops[:-1]) & liveness.assigned(region.body)
    ):
        raise _error(
            region, name, "is the index of a collapsed loop, and cannot be assigned. Use another name."
        )
    for name in sorted(region.loop_variables.intersection(construct.reductions)):
        raise DirectiveError(region.location.describe(f"the loop variable '{name}' cannot be a reduction."))

    for name in sorted(written.difference(construct.reductions, private)):
        if name in exposed:
            if construct.is_loop and name not in firstprivate:
                raise _error(
                    region, name, f"passes from one iteration to the next. {_race_hint(region, name)}"
                )
            inputs.add(name)
            region.carried += [name] if construct.is_loop else []
        elif name not in liveness.assigned(_plain_assignments(region)) | region.loop_variables:
            raise _error(region, name, "is updated before it has a value. Assign it before the region.")
        is_shared = not construct.offloaded and name not in always and name not in firstprivate
        if name in sharing[Sharing.LASTPRIVATE] or name in copied_back:
            region.assigned_outputs.append(name)
        elif is_shared or (name in sharing[Sharing.SHARED] and not construct.offloaded):
            region.assigned_outputs += [name] if name in live_after | escaping else []
        elif name in live_after | escaping and name not in firstprivate:
            keep = f"lastprivate({name})" if construct.is_loop and name in always else f"map(tofrom: {name})"
            hint = f"Add {keep} to keep the value, or private({name}) to discard it."
            raise _error(
                region, name, f"is assigned here and read after the region, where that is lost. {hint}"
            )

    region.inputs = sorted(inputs)
    region.carried += construct.reductions
    region.hidden_writes = written & escaping


def _plain_assignments(region: Region) -> list[ast.AST]:
    nodes = [node for statement in region.body for node in ast.walk(statement)]
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    return [node for node in nodes if isinstance(node, ast.Name) and node not in updated]


def _race_hint(region: Region, name: str) -> str:
    if operator := _likely_operator(region, name):
        return f"Add reduction({operator}: {name})."
    return f"Add a reduction clause for it, or private({name}) if each iteration sets it first."


def _likely_operator(region: Region, name: str) -> str | None:
    for node in (node for statement in region.body for node in ast.walk(statement)):
        operator = None
        if isinstance(node, ast.AugAssign) and name in liveness.assigned([node.target]):
            operator = _OPERATORS.get(type(node.op))
        elif isinstance(node, ast.Assign) and name in liveness.assigned([node]) & liveness.read([node]):
            if isinstance(node.value, ast.BinOp | ast.BoolOp):
                operator = _OPERATORS.get(type(node.value.op))
            elif isinstance(node.value, ast.Call):
                operator = next((o for o in ("max", "min") if o in ast.unparse(node.value.func)), None)
        if operator:
            return operator
    return _compared_extremum(region, name)


def _compared_extremum(region: Region, name: str) -> str | None:
    """Which of max and min the body spells out as `if x > name: name = x`, if either."""
    for node in (node for statement in region.body for node in ast.walk(statement)):
        match node:
            case ast.If(test=ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as op], [right])):
                smaller, larger = (left, right) if isinstance(op, ast.Lt | ast.LtE) else (right, left)
                assignments = {ast.unparse(statement) for statement in node.body}
                for old, new, operator in (smaller, larger, "max"), (larger, smaller, "min"):
                    if ast.unparse(old) == name and f"{name} = {ast.unparse(new)}" in assignments:
                        return operator
    return None


def _error(region: Region, name: str, message: str) -> CompileError:
    nodes = (node for root in [*region.loops, *region.body] for node in ast.walk(root))
    write = next(n for n in nodes if isinstance(n, ast.Name) and n.id == name and type(n.ctx) is ast.Store)
    return CompileError(region.source.location(write).describe(f"'{name}' {message}"))
