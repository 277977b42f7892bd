"""Finds the stores that accumulate into their own element, as `a[e] += x` and `if x > a[e]: a[e] = x` do."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeGuard

from offloom import ir
from offloom.codegen.conflicts.contexts import Context
from offloom.codegen.loops.numbering import Numbering

PICK = "pick"  # a minimum, a maximum, `and` or `or`, which may well leave the element as it is
_FAMILIES = {
    **dict.fromkeys(("add", "sub"), "add"),
    **dict.fromkeys(("mul", "div"), "mul"),
    "xor": "xor",
    # These may also wrap one of the above, as in `min(a[e] + 1, 255)`.
    **dict.fromkeys(("min", "max", "minimum", "maximum", "fmin", "fmax", "and", "or", "select"), PICK),
    **dict.fromkeys(("cast", "mod", "not", "provable", *ir.COMPARISONS), ""),
}
_ORDERS = "lt", "le", "gt", "ge"
_DEEPEST = 32  # operations between the load and the store


class Update(NamedTuple):
    loads: list[ir.Load]  # of the old value
    store: ir.Store
    steps: ir.Block  # the operations and checks before the store that depend on the old value
    guard: ir.Op | None  # a comparison of the old value with the new, without which there is no store
    family: str  # updates of one family commute. Empty: it has none, as `a[e] = a[e] / 2 + x`
    obstacle: str  # why it cannot be made atomic, if so

    @property
    def accumulates(self) -> bool:
        return bool(self.family)


def find(
    kernel: ir.Kernel, contexts: Mapping[ir.Access, Context], number: Numbering, are_disjoint: bool
) -> dict[ir.Store, Update]:
    loaded = {access.array for access in contexts if isinstance(access, ir.Load)}
    if not (stores := [s for s in contexts if isinstance(s, ir.Store) and s.array in loaded]):
        return {}
    finder = _Finder(kernel, contexts, number, are_disjoint)
    return {store: update for store in stores if (update := finder.update(store))}


class _Finder:
    def __init__(
        self, kernel: ir.Kernel, contexts: Mapping[ir.Access, Context], number: Numbering, are_disjoint: bool
    ) -> None:
        self._contexts, self._number, self._are_disjoint = contexts, number, are_disjoint
        self._statements = list(ir.walk(kernel.body))
        results: set[ir.Value] = {
            result for s in self._statements if isinstance(s, ir.Scope) for result in s.results
        }
        self._inputs = {phi: inputs for phi, inputs in ir.phi_inputs(kernel.body).items() if phi in results}
        self._position = {statement: k for k, statement in enumerate(self._statements)}
        self._writes = [
            k for k, s in enumerate(self._statements) if isinstance(s, ir.Access) and ir.writes(s)
        ]
        blocks = (block for s in self._statements for block in ir.blocks(s))
        self._block = {statement: block for block in blocks for statement in block}

    def update(self, store: ir.Store) -> Update | None:
        sources = self._sources(store.value)
        loads = [x for operands in sources.values() for x in operands if self._is_same_index(x, store)]
        own = sorted({load for load in loads if load.array is store.array}, key=self._position.__getitem__)
        if not own or self._contexts.get(own[0], Context()).loops != self._contexts[store].loops:
            return self._guarded(store)
        chain = set[ir.Value](own)
        for value in sorted(sources, key=lambda value: value.serial):
            chain.update([] if chain.isdisjoint(sources[value]) else [value])
        families = {_FAMILIES.get(op.name, op.name) for op in chain if isinstance(op, ir.Op)} - {""}
        families = families - {PICK} or {PICK}
        if families == {"add", "mul"} and _is_complex_product(store, loads):
            return Update(own, store, [], None, "mul", "a complex product cannot be atomic")
        family = families.pop() if len(families) == 1 and families <= {*_FAMILIES.values()} else ""
        if any(isinstance(value, ir.Phi) for value in chain):
            # Most such picks only filter the element's own value, as in `a[e] = a[e] if test else 0`.
            why = "an update with a branch in it cannot be atomic"
            return None if family == PICK else Update(own, store, [], None, family, why)
        return Update(own, store, self._steps(own, store, chain), None, family, self._obstacle(own[0], store))

    def _sources(self, value: ir.Value) -> dict[ir.Value, Sequence[ir.Value]]:
        """The operations and the results of branches that lead to a value, each with what it is made from."""
        found: dict[ir.Value, Sequence[ir.Value]] = {}
        level = [value]
        for _ in range(_DEEPEST):
            new = {
                v: v.args if isinstance(v, ir.Op) else self._inputs.get(v, ())
                for v in level
                if v not in found
            }
            found |= new
            level = [source for sources in new.values() for source in sources]
        return found

    def _guarded(self, store: ir.Store) -> Update | None:
        """A store that is made only if its value is greater than the element's, or less."""
        stored, context = self._number(uncast(store.value)), self._contexts[store]
        for test in (
            test for condition, truth in context.conditions if truth for test in self._conjuncts(condition)
        ):
            for old, new in itertools.permutations(map(uncast, test.args)) if test.name in _ORDERS else ():
                if (
                    self._is_same_index(old, store)
                    and old.array is store.array
                    and self._number(new) == stored
                ):
                    is_beside = self._contexts.get(old, Context()).loops == context.loops
                    return (
                        Update([old], store, [], test, PICK, self._obstacle(old, store))
                        if is_beside
                        else None
                    )
        return None

    def _conjuncts(self, condition: ir.Value) -> Iterator[ir.Op]:
        """Operations that are true if it is."""
        pending = [condition]
        for value in itertools.islice(pending, _DEEPEST):
            if isinstance(value, ir.Op):
                pending += value.args if value.name in ("and", "cast") and value.type.is_bool else ()
                yield value
            elif len(open_ := [v for v in self._inputs.get(value, ()) if getattr(v, "value", True)]) == 1:
                pending += open_

    def _is_same_index(self, load: ir.Value, store: ir.Store) -> TypeGuard[ir.Load]:
        return isinstance(load, ir.Load) and list(map(self._number, load.indices)) == list(
            map(self._number, store.indices)
        )

    def _steps(self, loads: list[ir.Load], store: ir.Store, needed: set[ir.Value]) -> ir.Block:
        dependent, steps = set[ir.Value](loads), ir.Block()
        for s in self._statements[self._position[loads[0]] : self._position[store]]:
            is_on_the_way = s in needed or self._block[s] is self._block[store]
            if isinstance(s, ir.Op | ir.Check) and is_on_the_way and not dependent.isdisjoint(ir.operands(s)):
                steps.append(s)
                dependent.update(ir.defined(s))
        return steps

    def _obstacle(self, old: ir.Load, store: ir.Store) -> str:
        """An atomic update reads the element again, so the thread itself must not have changed it meanwhile."""
        first, last = (bisect.bisect_left(self._writes, self._position[s]) for s in (old, store))
        for position in self._writes[first:last]:
            other = self._statements[position]
            assert isinstance(other, ir.Access)
            if self._may_be_same(other, store):
                return f"line {other.location.line} may store to the element between its load and its store"
        return ""

    def _may_be_same(self, x: ir.Access, y: ir.Access) -> bool:
        if x.array is not y.array:
            is_shared = x.array.space is y.array.space is ir.Space.ARGUMENT
            return is_shared and not self._are_disjoint and x.array.whole is not y.array.whole
        gaps = (
            self._number.linear(p).plus(self._number.linear(q), -1)
            for p, q in zip(x.indices, y.indices, strict=True)
        )
        return not any(gap.constant and not gap.terms for gap in gaps)


def uncast(value: ir.Value) -> ir.Value:
    return uncast(value.args[0]) if isinstance(value, ir.Op) and value.name == "cast" else value


def _is_complex_product(store: ir.Store, loads: list[ir.Load]) -> bool:
    """Whether one part of an element is computed from both."""
    return (
        len({load.array for load in loads if load.array.within and load.array.whole is store.array.whole})
        == 2
    )
