"""Gives a variable one type, and one IR value, where paths of control meet."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeAlias, cast

from offloom import ir
from offloom.frontend.building.builder import Builder, Unreachable, const
from offloom.frontend.building.values import (
    Bound,
    Complex,
    Elements,
    Environment,
    Host,
    Maybe,
    Method,
    Number,
    Span,
    Vector,
    View,
    complex_part,
    describe,
    parts,
)
from offloom.frontend.limits import MAX_NESTING
from offloom.ir.types import PY_BOOL, PY_INT, Scalar, join
from offloom.location import Location

_STEPS_OF_BLOCK = 8
RESULT = "the result"  # the key of an expression's or a call's value in an environment


@dataclass(frozen=True)
class _Tuple:
    items: tuple["Form", ...]


@dataclass(frozen=True)
class _View:
    array: ir.Array
    fixed: tuple[int, ...]
    spans: tuple[tuple[int, bool], ...]  # (axis, whether it is sliced)


@dataclass(frozen=True)
class _Complex:
    part: Scalar


@dataclass(frozen=True)
class _Vector:
    shape: tuple[int, ...]
    item: "Form"
    origins: frozenset[Location]


@dataclass(frozen=True)
class _Maybe:
    form: "Form"


# A value without its IR values. None: the variable has no value.
Form: TypeAlias = Scalar | _Complex | _Tuple | _View | _Vector | Elements | _Maybe | Host | Method | None


class _Mismatch(Exception):
    pass


def _form(value: Bound | None) -> Form:
    match value:
        case ir.Value():
            return value.type
        case Complex():
            return _Complex(value.real.type)
        case Vector():
            return _Vector(value.shape, _form(value.items[0]), value.origins)
        case tuple():
            return _Tuple(tuple(map(_form, value)))
        case View():
            spans = tuple((span.axis, span.start is not None) for span in value.spans)
            return _View(value.array, tuple(axis for axis, _ in value.fixed), spans)
        case Maybe():
            return _Maybe(_form(value.value))
    return value


def _unify(a: Form, b: Form) -> Form:
    if a == b:
        return a
    if a is None or b is None or isinstance(a, _Maybe) or isinstance(b, _Maybe):
        known = [f.form if isinstance(f, _Maybe) else f for f in (a, b) if f is not None]
        return _Maybe(functools.reduce(_unify, known))
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return join(a, b)
    if isinstance(a, _Complex) and isinstance(b, Scalar | _Complex):
        return _Complex(complex_part(a.part, b.part if isinstance(b, _Complex) else b))
    if isinstance(a, Scalar) and isinstance(b, _Complex):
        return _unify(b, a)
    if isinstance(a, _Vector) and isinstance(b, _Vector) and a.shape == b.shape:
        return _Vector(a.shape, _unify(a.item, b.item), a.origins | b.origins)
    if isinstance(a, _Tuple) and isinstance(b, _Tuple) and len(a.items) == len(b.items):
        return _Tuple(tuple(map(_unify, a.items, b.items)))
    if isinstance(a, Host) and isinstance(b, Host) and a.path == b.path and a.value is b.value:
        return a
    raise _Mismatch


def leaves(value: Bound) -> Iterator[ir.Value]:
    match value:
        case ir.Value():
            yield value
        case Complex():
            yield from parts(value)
        case Vector():
            yield from leaves(value.items)
        case tuple():
            for item in value:
                yield from leaves(item)
        case View():
            yield from (index for _, index in value.fixed)
            for span in value.spans:
                if span.start and span.step:
                    yield from (span.length, span.start, span.step)
        case Maybe():
            yield from (*leaves(value.value), value.defined)


def _widened(value: Bound, form: Form) -> Bound:
    """With an imaginary part wherever the form has one."""
    match value, form:
        case ir.Value() as real, _Complex():
            return Complex(real, const(0))
        case Maybe(inner, defined), _Maybe(inner_form):
            return Maybe(_widened(inner, inner_form), defined)
        case Vector(items=numbers), _Vector(item=item):
            return tuple(_widened(number, item) for number in numbers)
        case tuple() as items, _Tuple(forms):
            return tuple(map(_widened, items, forms))
    return value


def _constants(value: Bound) -> Iterator[str | None]:
    return (repr(leaf.value) if isinstance(leaf, ir.Const) else None for leaf in leaves(value))


def _build(form: Form, leaf: Callable[[Scalar], ir.Value]) -> Bound:
    """A value of the form, whose IR values come from `leaf` in the order of `leaves`."""
    assert form is not None
    match form:
        case Scalar():
            return leaf(form)
        case _Complex():
            return Complex(leaf(form.part), leaf(form.part))
        case _Vector():
            items = (cast(Number, _build(form.item, leaf)) for _ in range(math.prod(form.shape)))
            return Vector(form.shape, tuple(items), form.origins)
        case _Tuple():
            return tuple(_build(item, leaf) for item in form.items)
        case _View():
            fixed = tuple((axis, leaf(PY_INT)) for axis in form.fixed)
            spans = (
                Span(axis, leaf(PY_INT), leaf(PY_INT), leaf(PY_INT))
                if cut
                else Span(axis, form.array.shape[axis])
                for axis, cut in form.spans
            )
            return View(form.array, fixed, tuple(spans))
        case _Maybe():
            return Maybe(_build(form.form, leaf), leaf(PY_BOOL))
    return form


def _rebuild(forms: dict[str, Form], values: list[ir.Value]) -> Environment:
    stream = iter(values)
    return {name: _build(form, lambda _: next(stream)) for name, form in forms.items()}


class _Arrival(NamedTuple):
    scope: ir.Scope
    block: ir.Block
    values: Environment


class Flow(Builder):
    """Builds branches, scopes and loops over environments."""

    def __init__(self, location: Location, boundscheck: bool) -> None:
        super().__init__(location, boundscheck)
        self._arrivals: list[_Arrival] = []
        self._loop_forms: dict[Hashable, dict[str, Form]] = {}
        self._depth = 0

    @contextlib.contextmanager
    def _nested(self, block: ir.Block) -> Iterator[None]:
        """As `into`, for a side of a branch or the body of a loop."""
        if self._depth >= MAX_NESTING:
            self.refuse(
                f"branches and loops are nested over {MAX_NESTING} deep, counting those in callers, "
                "and each 'elif', 'and' and 'or'. Use a table or a loop."
            )
        self.spend(_STEPS_OF_BLOCK)
        self._depth += 1
        try:
            with self.into(block):
                yield
        finally:
            self._depth -= 1

    def _forms(self, environments: list[Environment]) -> dict[str, Form]:
        forms = {}
        for name in sorted({name for environment in environments for name in environment}):
            values = [environment.get(name) for environment in environments]
            try:
                forms[name] = functools.reduce(_unify, map(_form, values))
            except _Mismatch:
                kinds = list(dict.fromkeys(describe(value) for value in values if value is not None))
                what = name if name == RESULT else f"'{name}'"
                self.refuse(
                    f"{what} is {kinds[0]} on one path and {kinds[-1]} on another. Only numbers, "
                    "tuples of one length, like views of one array, and small new arrays of one shape (such as "
                    "a row's .copy()) can differ from path to path."
                )
        return forms

    def _compared(self, environments: list[Environment], serial: int) -> tuple[Environment, dict[str, Form]]:
        """The numbers that pass all paths untouched, which in a long kernel is most, and the forms of the rest."""
        same: Environment = {
            name: value
            for name, value in environments[0].items()
            if isinstance(value, ir.Value) and value.serial < serial and value.type.kind != "b"
        }
        for other in environments[1:]:
            same = {name: value for name, value in same.items() if other.get(name) is value}
        return same, self._forms([{name: each[name] for name in each.keys() - same} for each in environments])

    def _conform(self, forms: dict[str, Form], environment: Environment) -> list[ir.Value]:
        """The environment's IR values, converted to the forms."""
        flat: list[ir.Value] = []
        for name, form in forms.items():
            blank = list(leaves(_build(form, lambda type_: const(0, type_))))
            value = environment.get(name)
            if value is not None and isinstance(form, _Maybe) and not isinstance(value, Maybe):
                value = Maybe(value, const(True, PY_BOOL))
            found = blank if value is None else leaves(_widened(value, form))
            flat += [self.cast(leaf, model.type) for leaf, model in zip(found, blank, strict=True)]
        return flat

    def leave(self, scope: ir.Scope, values: Environment) -> NoReturn:
        self._arrivals.append(_Arrival(scope, self.block, values))
        raise Unreachable

    def scope(self, body: Callable[[ir.Scope], Environment]) -> Environment:
        """Runs `body`, and joins what it returns with what each `leave` of its scope gave."""
        scope, serial, location = ir.Scope(), ir.next_serial(), self.location
        with self.into(scope.body):
            self.leave(scope, body(scope))
        arrivals = [arrival for arrival in self._arrivals if arrival.scope is scope]
        self._arrivals[:] = [arrival for arrival in self._arrivals if arrival.scope is not scope]
        if len(arrivals) == 1 and arrivals[0].block is scope.body:
            self.block += scope.body
            return arrivals[0].values
        self.add(scope)
        if not arrivals:
            raise Unreachable
        self.location = location
        same, forms = self._compared([arrival.values for arrival in arrivals], serial)
        rows, jumps = [], []
        for arrival in arrivals:
            with self.into(arrival.block):
                rows.append(self._conform(forms, arrival.values))
                jumps.append(self.add(ir.Leave(scope, [])))
        joined = []
        for column in zip(*rows, strict=True):
            if all(_same(value, column[0], serial) for value in column):
                joined.append(column[0])
                continue
            scope.results.append(ir.Phi(column[0].type))
            joined.append(scope.results[-1])
            for leave, value in zip(jumps, column, strict=True):
                leave.values.append(value)
        return same | _rebuild(forms, joined)

    def branch(
        self, condition: ir.Value, then: Callable[[], Environment], orelse: Callable[[], Environment]
    ) -> Environment:
        if isinstance(condition, ir.Const):
            return then() if condition.value else orelse()
        node, location = ir.If(condition, [], []), self.location
        ends: list[tuple[ir.Block, Environment]] = []

        def body(scope: ir.Scope) -> Environment:
            for block, build in (node.then, then), (node.orelse, orelse):
                with self._nested(block):
                    ends.append((block, build()))
            self.location = location
            if len(ends) == 2 and all(map(ir.is_cheap, (node.then, node.orelse))):
                self.block += node.then + node.orelse
                same, forms = self._compared([values for _, values in ends], ir.next_serial())
                first, second = (self._conform(forms, values) for _, values in ends)
                return same | _rebuild(
                    forms, [self.select(condition, *pair) for pair in zip(first, second, strict=True)]
                )
            self.add(node)
            if len(ends) == 1:  # the other side left, so this one simply follows the If
                self.block += ends[0][0]
                ends[0][0].clear()
                return ends[0][1]
            self._arrivals += [_Arrival(scope, block, values) for block, values in ends]
            raise Unreachable

        return self.scope(body)

    def iterate(
        self,
        key: Hashable,
        outer: Environment,
        entry: Environment,
        body: Callable[[Environment], Environment],
    ) -> tuple[list[ir.Carried], ir.Block, Environment]:
        """Translates a loop's body until the types of the variables that it carries are settled.

        `key` and `outer`, the variables that the body may use, must hold all that decides those types.
        Gives the carried values, the body, and those variables after the last iteration.
        """
        # Without the memo, each level of a nest would multiply the passes over the levels inside it.
        # Constants are in its key because they can decide branches, and so types.
        key = (key, *((name, _form(value), *_constants(value)) for name, value in outer.items()))
        forms = self._loop_forms.get(key) or self._forms([entry])
        location, pending, size = self.location, len(self._arrivals), (self.operations, self.calls)
        while True:
            initial = self._conform(forms, entry)
            phis = [ir.Phi(value.type) for value in initial]
            top = end = _rebuild(forms, list(phis))
            block: ir.Block = []
            with self._nested(block):
                end = body(top)
            self.location = location
            settled = self._forms([top, end])
            if settled == forms:
                break
            forms = settled
            del self._arrivals[pending:]
            self.operations, self.calls = size
        self._loop_forms[key] = forms
        with self.into(block):
            following = self._conform(forms, end)
        carried = [
            ir.Carried(p, i, n, ir.Phi(p.type)) for p, i, n in zip(phis, initial, following, strict=True)
        ]
        return carried, block, _rebuild(forms, [c.result for c in carried])


def _same(a: ir.Value, b: ir.Value, scope_serial: int) -> bool:
    if isinstance(a, ir.Const) and isinstance(b, ir.Const):
        return repr(a.value) == repr(b.value)
    return a is b and (a.serial < scope_serial or isinstance(a, ir.Param))
