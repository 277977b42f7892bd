"""What becomes of each scalar that a construct assigns, and which writes would be lost or raced over."""

import ast

from offloom.directives.model import Level, Sharing
from offloom.errors import CompileError, DirectiveError
from offloom.frontend import liveness
from offloom.frontend.liveness import Names
from offloom.frontend.region import Region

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


def classify(region: Region, live_after: Names, is_outermost: bool, copied_back: Names = frozenset()) -> None:
    """Also classifies the constructs inside it. `copied_back` names what data clauses bring back."""
    region.live_after = at_end = live_after
    if not region.is_synchronising:
        _check_names(region)
        _Classifier(region, is_outermost, copied_back).run()
        at_end = frozenset([*region.carried, *region.outputs])
    live = region.liveness(region.body, at_end)
    for node, child in region.nested.items():
        classify(child, live.after[node], is_outermost=False)


def _check_names(region: Region) -> None:
    for name in sorted(region.written & region.header_reads - region.loop_variables - region.privatised):
        if name in region.exposed | region.live_after:
            raise _error(region, name, "is assigned in the loop whose range it sets. Use another name.")
    for name in sorted(
        liveness.assigned(o.target for o in region.loops[:-1]) & liveness.assigned(region.body)
    ):
        raise _error(
            region, name, "is the index of a collapsed loop, and cannot be assigned. Use another name."
        )
    for name in sorted(region.loop_variables.intersection(region.construct.reductions)):
        raise DirectiveError(region.location.describe(f"the loop variable '{name}' cannot be a reduction."))


def enclosing(region: Region) -> Region | None:
    return next((outer for outer in region.ancestors() if not outer.is_synchronising), None)


def continues_its_threads(region: Region) -> bool:
    """Whether it only gives out iterations to teams or threads that already have variables of their own."""
    construct, outer = region.construct, enclosing(region)
    if construct.opens or construct.offloaded or construct.is_openacc:
        return False
    if construct.automatic:
        return outer is not None and outer.is_bare_fork
    return bool(construct.shares & (Level.TEAM | Level.THREAD))


def runs_in_order(region: Region) -> bool:
    construct = region.construct
    return construct.is_loop and (construct.form == "seq" or construct.unproven)


class _Classifier:
    def __init__(self, region: Region, is_outermost: bool, copied_back: Names) -> None:
        self.region, self.construct, self.is_outermost = region, region.construct, is_outermost
        self.sharing = region.construct.sharing
        self.copied_back = copied_back.union(item.text for item in self.construct.data if item.from_device)
        if self.construct.default_map.get("scalar") in ("from", "tofrom"):
            self.copied_back |= region.live_after
        self.inputs = set(region.exposed - region.written | region.header_reads).union(
            self.construct.reductions
        )

    def run(self) -> None:
        region, skipped = self.region, {*self.construct.reductions, *self.sharing[Sharing.PRIVATE]}
        for name in sorted(region.written - skipped):
            if name in region.privatised or not self.is_outer_cell(name):
                self.variable(name)
        region.inputs = sorted(self.inputs)

    def is_outer_cell(self, name: str) -> bool:
        for outer in self.region.ancestors():
            if name in outer.cells or name in outer.privatised or name in outer.construct.reductions:
                return name in outer.cells
        return False

    def variable(self, name: str) -> None:
        region, construct = self.region, self.construct
        is_exposed, is_live = name in region.exposed, name in region.live_after
        if is_exposed:
            self.inputs.add(name)
        if self.is_own(name) or (runs_in_order(region) and not self.is_outermost):
            region.carried += [name] if is_exposed or is_live else []
            return
        if self.is_cell(name):
            region.cells.append(name)
        elif is_exposed and construct.is_loop:
            if name not in self.sharing[Sharing.FIRSTPRIVATE] and not runs_in_order(region):
                raise self.race(name, "passes from one iteration to the next")
            region.carried.append(name)
        elif is_exposed and region.is_bare_fork and name not in region.privatised:
            if name in region.direct:
                raise self.race(name, "is read by threads while others assign it")
            region.carried.append(name)  # only the loops inside set it, to one value for all threads
        elif (
            name
            not in liveness.assigned(_plain_assignments(region)) | region.bound_before | region.loop_variables
        ):
            raise _error(region, name, "is updated before it has a value. Assign it before the region.")
        self.output(name)

    def is_own(self, name: str) -> bool:
        """Whether each team or thread that enters the loop has a variable of this name already."""
        region, outer = self.region, enclosing(self.region)
        if (
            not continues_its_threads(region)
            or name in region.loop_variables
            or name in self.construct.named()
        ):
            return False
        if outer is None:
            return name in region.bound_before
        is_own = name in outer.privatised or name in outer.construct.reductions
        if not is_own and name in outer.direct and name in outer.assigned_outputs and name in region.exposed:
            raise self.race(name, "passes from one iteration to the next")
        return is_own or (name in outer.direct and name not in outer.assigned_outputs)

    def is_cell(self, name: str) -> bool:
        region, construct = self.region, self.construct
        if name in region.privatised or name in self.sharing[Sharing.LASTPRIVATE]:
            return False
        # Which write under a lock comes last is a matter of time, and not of the order of iterations.
        is_kept = name in region.live_after | self.copied_back and name in region.synchronised
        if name not in region.read_first and not (is_kept and name not in _read_unguarded(region)):
            return False
        if region.is_bare_fork:
            is_meant = name in self.sharing[Sharing.SHARED] or (
                name in region.exposed and _one_writer(region, name)
            )
            return name in region.synchronised or (is_meant and name in region.direct)
        has_many = construct.is_loop or Level.TEAM in construct.opens
        return has_many and name in region.synchronised and name in region.bound_before

    def output(self, name: str) -> None:
        region, construct = self.region, self.construct
        if name in self.sharing[Sharing.LASTPRIVATE] or name in self.copied_back:
            region.assigned_outputs.append(name)
        if name in region.assigned_outputs or name in region.privatised or name not in region.live_after:
            return
        # What each iteration or thread assigns for its own use is private. Other writes are to the shared name.
        is_private = name in region.always_assigned and name not in region.cells
        if not construct.is_loop:
            is_private = (
                region.is_bare_fork and name in liveness.read(region.body) and name not in region.read_first
            )
        is_private = is_private and name not in self.sharing[Sharing.SHARED] and not runs_in_order(region)
        if not is_private and not construct.offloaded:
            region.assigned_outputs.append(name)
            return
        keep = f"map(tofrom: {name})" if construct.offloaded else f"shared({name})"
        if construct.is_openacc:
            keep = f"copy({name})" if construct.offloaded else f"a reduction of {name}"
        elif construct.is_loop and is_private:
            keep = f"lastprivate({name})"
        hint = f"Add {keep} to keep the value, or private({name}) to discard it."
        raise _error(region, name, f"is assigned here and read after the region, where that is lost. {hint}")

    def race(self, name: str, problem: str) -> CompileError:
        return _error(self.region, name, f"{problem}. {_race_hint(self.region, name)}")


def _read_unguarded(region: Region) -> Names:
    guarded = {
        node for inner in region.descendants() if inner.is_synchronising for node in ast.walk(inner.node)
    }
    nodes = (node for statement in region.body for node in ast.walk(statement) if node not in guarded)
    return frozenset(
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    )


def _one_writer(region: Region, name: str) -> bool:
    """Whether it is assigned as in `if thread == 0: name = ...`."""
    branches = (node for statement in region.body for node in ast.walk(statement) if isinstance(node, ast.If))
    return any(
        name in liveness.assigned(branch.body)
        and any(isinstance(node, ast.Eq) for node in ast.walk(branch.test))
        for branch in branches
    )


def _plain_assignments(region: Region) -> list[ast.AST]:
    nodes = [node for statement in region.body for node in ast.walk(statement)]
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    return [node for node in nodes if isinstance(node, ast.Name) and node not in updated]


def _race_hint(region: Region, name: str) -> str:
    if operator := _likely_operator(region, name):
        return f"Add reduction({operator}: {name})."
    return f"Use a reduction or 'atomic' for it, or private({name}) if each thread sets it first."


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
