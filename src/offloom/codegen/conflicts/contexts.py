"""Where each access to shared memory stands: in which loops, under which conditions, and who runs it."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from offloom import ir

AnyLoop: TypeAlias = ir.Loop | ir.Parallel
_SHARED = ir.Space.ARGUMENT, ir.Space.TEAM, ir.Space.TEAM_COPIES


class Level(Enum):
    TEAMS = auto()
    THREADS = auto()
    LANES = auto()


class Concurrency(NamedTuple):
    """One way in which an access can run beside another."""

    level: Level
    loop: (
        AnyLoop | None
    )  # whose iterations the level shares out. None: each team or thread repeats the access

    @property
    def ranges(self) -> list[ir.Range]:
        return ir.ranges(self.loop) if self.loop else []


class Context(NamedTuple):
    loops: tuple[AnyLoop, ...] = ()  # from the outermost
    conditions: tuple[tuple[ir.Value, bool], ...] = ()  # each with the truth that it has here
    is_certain: bool = True  # those conditions, and the loops' ranges, decide whether control gets here
    locks: frozenset[ir.Array] = frozenset()
    concurrency: tuple[Concurrency, ...] = ()

    @property
    def ranges(self) -> list[ir.Range]:
        return [range_ for loop in self.loops for range_ in ir.ranges(loop)]

    def ranges_around(self, loop: AnyLoop | None) -> list[ir.Range]:
        """Those outside one of its loops."""
        return Context(self.loops[: self.loops.index(loop)]).ranges if loop else []


def contexts(kernel: ir.Kernel) -> dict[ir.Access, Context]:
    """Of the user's accesses to arrays that threads can share, in order."""
    top = kernel.parallel
    levels = list(Level) if top.ranges else [Level.TEAMS]
    concurrency = tuple(Concurrency(level, top if top.ranges else None) for level in levels)
    found = _in_block(top.body, Context((top,), concurrency=concurrency))
    return {
        access: context if access.array.space is ir.Space.ARGUMENT else _within_team(context)
        for access, context in found
        if access.array.space in _SHARED and access not in kernel.generated
    }


def _within_team(context: Context) -> Context:
    return context._replace(concurrency=tuple(c for c in context.concurrency if c.level is not Level.TEAMS))


def _in_block(block: ir.Block, context: Context) -> Iterator[tuple[ir.Access, Context]]:
    for statement in block:
        match statement:
            case ir.Load() | ir.Store() | ir.Atomic():
                yield statement, context
            case ir.If():
                for side, truth in (statement.then, True), (statement.orelse, False):
                    yield from _in_block(side, _under(context, statement.condition, truth))
            case ir.Loop() | ir.Parallel():
                yield from _in_block(statement.body, _in_loop(context, statement))
            case ir.Guarded(lock=ir.Array() as lock):
                yield from _in_block(statement.body, context._replace(locks=context.locks | {lock}))
            case ir.Scope() | ir.Guarded():
                yield from _in_block(statement.body, context)
        if ir.blocks(statement) and ir.exits(statement):
            context = _after_exit(context, statement)


def _under(context: Context, condition: ir.Value, truth: bool) -> Context:
    return context._replace(conditions=(*context.conditions, (condition, truth)))


def _after_exit(context: Context, statement: ir.Statement) -> Context:
    if isinstance(statement, ir.If):
        for leaves, stays, truth in (
            (statement.then, statement.orelse, False),
            (statement.orelse, statement.then, True),
        ):
            if not ir.falls_through(leaves) and not any(map(ir.exits, stays)):
                return _under(context, statement.condition, truth)
    return context._replace(is_certain=False)


def _in_loop(context: Context, loop: AnyLoop) -> Context:
    levels = [Level.LANES] if loop.max_lanes > 1 and ir.ranges(loop) else []
    if isinstance(loop, ir.Parallel):
        levels += [
            level for level, shares in ((Level.TEAMS, loop.teams), (Level.THREADS, loop.threads)) if shares
        ]
    kept = (each for each in context.concurrency if each.level is Level.LANES or each.level not in levels)
    own = (Concurrency(level, loop if ir.ranges(loop) else None) for level in levels)
    return context._replace(loops=(*context.loops, loop), concurrency=(*kept, *own))
