"""The nodes of a kernel.

Control flow has three parts. `If` has no results. `Leave` jumps to the end of an enclosing `Scope`,
and gives the scope's results. `Loop` has one back edge, at the end of its body. Python's `if`,
`break`, `continue` and `return` are all built from these. A value is used only inside the block that
defines it, so it can pass outwards only as a result; that is what lets lanes leave at different times.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from offloom.ir.types import Scalar
from offloom.location import Location

_serials = itertools.count()


def next_serial() -> int:
    return next(_serials)


class Site(NamedTuple):
    """An error that a kernel can raise. `{0}` and `{1}` in the message are filled in when it does."""

    error: type[BaseException]
    message: str
    location: Location


@dataclass(eq=False)
class Value:
    type: Scalar
    serial: int = field(default_factory=next_serial, init=False, repr=False)  # orders values by creation


@dataclass(eq=False)
class Const(Value):
    value: bool | int | float


@dataclass(eq=False)
class Param(Value):
    """A scalar or an array extent that the launch passes."""


@dataclass(eq=False)
class Phi(Value):
    """A value that its scope or loop defines."""


@dataclass(eq=False)
class Array:
    name: str
    element: Scalar
    shape: tuple[Param, ...]
    writeable: bool


# Correctly rounded, so the same on every device.
EXACT_MATH = {"sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma"}
# Named as in C, and taken from the device's math library.
LIBRARY_MATH = {
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf", "erfc"),
    *("exp", "exp2", "expm1", "fmod", "hypot", "lgamma", "log", "log10", "log1p", "log2", "nextafter"),
    *("pow", "remainder", "sin", "sinh", "tan", "tanh", "tgamma"),
}
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
THREAD_QUERIES = {"thread_num", "num_threads", "team_num", "num_teams"}
DEVICE_QUERIES = {"device_num", "is_initial_device"}


@dataclass(eq=False)
class Op(Value):
    """A pure operation that is defined for all operands, so it may be computed ahead of need.

    Besides the sets above:

    - `add sub mul neg abs and or xor not`, wrapping; `div` on floats; `cast`; `select`.
    - `floordiv mod` on integers, flooring; a zero divisor gives an arbitrary value.
    - `shl shr`; a count that is negative or past the width shifts every bit out.
    - `max(a, b)` is `b if b > a else a`, and `min` likewise.
    - `trips(start, stop, step)` is `len(range(start, stop, step))`.
    - `bits` is the same bit pattern in another type of the same size.
    """

    name: str
    args: tuple[Value, ...]


@dataclass(eq=False)
class Index(Value):
    """`raw` as a position in `range(extent)`: wrapped if it is negative, and checked."""

    raw: Value
    extent: Value
    wraps: bool
    site: Site | None  # None: not checked


@dataclass(eq=False)
class Load(Value):
    array: Array
    indices: tuple[Value, ...]
    location: Location


@dataclass(eq=False)
class Store:
    array: Array
    indices: tuple[Value, ...]
    value: Value
    location: Location


@dataclass(eq=False)
class Check:
    holds: Value
    site: Site


@dataclass(eq=False)
class Raise:
    site: Site


@dataclass(eq=False)
class If:
    condition: Value
    then: "Block"
    orelse: "Block"


@dataclass(eq=False)
class Scope:
    """Control never falls off the end of the body."""

    body: "Block" = field(default_factory=list)
    results: list[Phi] = field(default_factory=list)


@dataclass(eq=False)
class Leave:
    scope: Scope
    values: list[Value]


@dataclass(eq=False)
class Range:
    counter: Phi  # from 0 to trips
    index: Phi  # start + counter * step
    start: Value
    stop: Value
    step: Value
    trips: Value


@dataclass(eq=False)
class Carried:
    """A value that passes from one iteration to the next. `result` is what it is when the range ends."""

    phi: Phi
    initial: Value
    next: Value
    result: Phi
    operator: str | None = None  # set if it only accumulates a reduction, which may be reordered


@dataclass(eq=False)
class Loop:
    range: Range | None  # None: until a Leave
    carried: list[Carried]
    body: "Block"


class Reduction(NamedTuple):
    """Carried values that are combined over all threads, to rebind a variable.

    The operator is `add mul min max and or xor all any` on one value, or `latest` on the pair
    (iteration, value), where iteration -1 means that none assigned the variable.
    """

    name: str
    operator: str
    parts: tuple[Carried, ...]


@dataclass(eq=False)
class Parallel:
    """A nest of ranges whose iterations are shared out. With no range, its body runs once."""

    ranges: list[Range]
    reductions: list[Reduction]
    private: list[Carried]  # passed between the iterations of one thread
    body: "Block"

    @property
    def carried(self) -> list[Carried]:
        return [*(part for reduction in self.reductions for part in reduction.parts), *self.private]


Statement: TypeAlias = Op | Index | Load | Store | Check | Raise | If | Scope | Leave | Loop | Parallel
Block: TypeAlias = list[Statement]


@dataclass(eq=False)
class Kernel:
    arrays: list[Array]
    scalars: list[Param]
    prologue: Block  # computes the ranges; every thread runs it
    parallel: Parallel
    reorderable: bool  # whether the ranges of the nest may change places
    fastmath: bool
    boundscheck: bool

    @property
    def body(self) -> Block:
        return [*self.prologue, self.parallel]

    def written_arrays(self) -> set[Array]:
        return {s.array for s in walk(self.body) if isinstance(s, Store)}

    def tells_threads_apart(self) -> bool:
        """Whether it can matter which thread runs an iteration."""
        asks = any(isinstance(s, Op) and s.name in THREAD_QUERIES for s in walk(self.body))
        return asks or bool(self.parallel.private)


def blocks(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, If):
        return statement.then, statement.orelse
    return (statement.body,) if isinstance(statement, Scope | Loop | Parallel) else ()


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    pending = block[::-1]  # nested generators would pass each statement up through every level
    while pending:
        yield (statement := pending.pop())
        for inner in reversed(blocks(statement)):
            pending += reversed(inner)


def ranges(statement: Loop | Parallel) -> list[Range]:
    if isinstance(statement, Parallel):
        return statement.ranges
    return [statement.range] if statement.range else []


def operands(statement: Statement) -> tuple[Value, ...]:
    """The values that a statement uses, apart from those it only hands to a Phi."""
    match statement:
        case Op():
            return statement.args
        case Index():
            return statement.raw, statement.extent
        case Load():
            return statement.indices
        case Store():
            return *statement.indices, statement.value
        case Check():
            return (statement.holds,)
        case If():
            return (statement.condition,)
        case Loop() | Parallel():
            return tuple(v for r in ranges(statement) for v in (r.start, r.stop, r.step, r.trips))
    return ()


def phi_inputs(block: Block) -> dict[Value, list[Value]]:
    """What can flow into each result and carried value."""
    inputs: dict[Value, list[Value]] = {}
    for statement in walk(block):
        if isinstance(statement, Leave):
            for result, value in zip(statement.scope.results, statement.values, strict=True):
                inputs.setdefault(result, []).append(value)
        elif isinstance(statement, Loop | Parallel):
            for carried in statement.carried:
                inputs[carried.phi] = [carried.initial, carried.next]
                inputs[carried.result] = [carried.phi]
    return inputs


def falls_through(block: Block) -> bool:
    """Whether control can reach the end of the block."""
    match block[-1] if block else None:
        case Leave() | Raise() | Loop(range=None):
            return False
        case If() as last:
            return falls_through(last.then) or falls_through(last.orelse)
        case Scope() as last:
            return any(isinstance(s, Leave) and s.scope is last for s in walk(last.body))
    return True


def exits(statement: Statement) -> set[Scope]:
    """The scopes outside the statement that it can leave to."""
    inside = list(walk([statement]))
    return {s.scope for s in inside if isinstance(s, Leave)}.difference(inside)
