"""Finds the pairs of accesses that a launch cannot prove to stay apart."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from offloom import ir
from offloom.codegen.conflicts import updates
from offloom.codegen.conflicts.affine import Affine, Bounds, Indices, Variable
from offloom.codegen.conflicts.contexts import Concurrency, Context, Level
from offloom.codegen.loops.numbering import Numbering
from offloom.ir.divergence import Divergence

_MOST_ACCESSES = 40  # to one array. Past this, its updates are all suspects, and no race on it is sought
_LONGEST = 1 << 62  # an axis


class Suspect(NamedTuple):
    store: ir.Store
    other: ir.Access
    where: Concurrency
    accumulates: bool  # both are updates, which only need to be atomic. Otherwise they would be a race


class Suspects:
    """Those of a kernel whose written arrays are apart from the others, or else of one whose arrays may overlap."""

    def __init__(self, kernel: ir.Kernel, contexts: Mapping[ir.Access, Context], are_disjoint: bool) -> None:
        self._kernel, self._contexts = kernel, contexts
        self._steady = set(kernel.arrays) - kernel.written_arrays() if are_disjoint else set()
        self._number = Numbering(kernel.body, steady=self._steady)
        self._ranges: dict[ir.Value, ir.Range] = {r.index: r for r in ir.all_ranges(kernel.body)}
        self.updates = updates.find(kernel, contexts, self._number, are_disjoint)
        self._extents: dict[ir.Value | str, Bounds] = {
            n: (0, _LONGEST) for a in kernel.arrays for n in a.shape if isinstance(n, ir.Param)
        }
        self._seeks_races = not _orders_itself(kernel)
        self._from_data = Divergence(kernel.body, _data(kernel)).varying
        self._varying: dict[Concurrency, set[ir.Value]] = {}
        self.accesses = self._distinct()
        self._groups = [group for group in self.accesses.values() if any(map(ir.writes, group))]
        # What holds for any launch is proven once.
        indices = self._indices({})
        self._open = [found for group in self._groups if (found := self._unproven(indices, group))]
        self.has_open = bool(self._open)

    def _distinct(self) -> dict[ir.Array, list[ir.Access]]:
        """Each array's accesses. An update stands for its own loads, and one load for all that are like it."""
        own = {load for update in self.updates.values() if update.accumulates for load in update.loads}
        found: dict[ir.Array, dict[object, ir.Access]] = {}
        for access, context in self._contexts.items():
            key = (context, *map(self._number, access.indices)) if isinstance(access, ir.Load) else access
            if access not in own:
                found.setdefault(access.array, {}).setdefault(key, access)
        return {array: list(accesses.values()) for array, accesses in found.items()}

    def scalars(self) -> set[ir.Value]:
        """The values that can decide what `at` gives, among others."""
        accesses = {access for group in self._open for suspect in group for access in suspect[:2]}
        pending = [value for access in accesses for value in access.indices]
        for context in map(self._contexts.__getitem__, accesses):
            pending += [value for r in context.ranges for value in (r.start, r.stop, r.step)]
        found: set[ir.Value] = set()
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += ir.operands(value) if isinstance(value, ir.Op | ir.Index) else ()
        return found

    def at(
        self, known: Mapping[ir.Value | str, Bounds], overlaps: Sequence[tuple[ir.Array, ir.Array, bool]]
    ) -> list[Suspect]:
        """Each of `overlaps` has two arrays that share memory, and says whether their indices mean the same."""
        indices = self._indices(known)
        found = [s for group in self._open for s in self._unproven(indices, _accesses_of(group), group)]
        for first, second, are_alike in overlaps:
            group = [
                *self.accesses.get(first, ()),
                *(self.accesses.get(second, ()) if second is not first else ()),
            ]
            pairs = [s for s in self._pairs(group) if (s.store.array is not s.other.array) or first is second]
            found += self._unproven(indices, group, pairs) if are_alike else pairs
        return found

    def _indices(self, known: Mapping[ir.Value | str, Bounds]) -> Indices:
        return Indices(self._number, self._ranges, self._steady, {**self._extents, **known})

    # Which pairs matter

    def _pairs(self, group: Sequence[ir.Access]) -> Iterator[Suspect]:
        is_large = len(group) > _MOST_ACCESSES
        for k, store in enumerate(group):
            for j, other in [(k, store)] if is_large else enumerate(group):
                is_seen = isinstance(other, ir.Store) and j < k
                if isinstance(store, ir.Store) and not is_seen:
                    yield from self._ways(store, other)

    def _ways(self, store: ir.Store, other: ir.Access) -> Iterator[Suspect]:
        mine, theirs = self._contexts[store], self._contexts[other]
        if mine.locks & theirs.locks:
            return
        first, second = (self.updates.get(s) if isinstance(s, ir.Store) else None for s in (store, other))
        both_accumulate = (
            first and first.accumulates and (isinstance(other, ir.Atomic) or (second and second.accumulates))
        )
        for where in dict.fromkeys((*mine.concurrency, *theirs.concurrency)):
            is_common = where in mine.concurrency and where in theirs.concurrency
            is_repeated = where.loop is None and where.level is not Level.LANES
            if (both_accumulate and (is_common or is_repeated)) or (first and other is store and is_repeated):
                yield Suspect(store, other, where, True)
            commute = both_accumulate and (not second or (first and first.family == second.family))
            if is_common and where.loop and not commute and self._can_be_certain(store, other, where):
                yield Suspect(store, other, where, False)

    def _can_be_certain(self, store: ir.Store, other: ir.Access, where: Concurrency) -> bool:
        is_updated = any(
            self.updates[s].family != updates.PICK
            for s in (store, other)
            if s in self.updates and isinstance(s, ir.Store)
        )
        for access in store, other:
            context = self._contexts[access]
            bounds = (value for range_ in context.ranges for value in (range_.start, range_.trips))
            deciding = (*access.indices, *bounds, *(condition for condition, _ in context.conditions))
            if not context.is_certain or context.locks or not self._from_data.isdisjoint(deciding):
                return False
            if isinstance(access, ir.Store) and self._may_change_nothing(access, where, is_updated):
                return False
        return self._seeks_races and not isinstance(other, ir.Atomic)

    def _may_change_nothing(self, store: ir.Store, where: Concurrency, is_updated: bool) -> bool:
        """As when Floyd and Warshall's algorithm rewrites the row that all read, or all iterations store the same."""
        if update := self.updates.get(store):
            return update.family == updates.PICK
        if where not in self._varying:
            seeds = (value for range_ in where.ranges for value in (range_.counter, range_.index))
            self._varying[where] = Divergence(self._kernel.parallel.body, seeds).varying
        return not is_updated and self._varying[where].isdisjoint(ir.operands(store))

    # Proofs

    def _unproven(
        self, indices: Indices, group: Sequence[ir.Access], pairs: Sequence[Suspect] | None = None
    ) -> list[Suspect]:
        """It first tries the whole group as one access, which settles most with one proof."""
        pairs = list(self._pairs(group)) if pairs is None else pairs
        forms = {access: [indices.of(index) for index in access.indices] for access in group} if pairs else {}
        hull = [(form, form) for axis in zip(*forms.values(), strict=True) if (form := indices.hull(axis))]
        some = {suspect.where: suspect.store for suspect in pairs}
        settled = {where for where, store in some.items() if self._are_apart(indices, hull, where, store)}
        return [
            suspect
            for suspect in pairs
            if suspect.where not in settled
            and (
                len(group) > _MOST_ACCESSES
                or not self._are_apart(
                    indices, self._equations(indices, suspect, forms), suspect.where, suspect.store
                )
            )
        ]

    def _equations(
        self, indices: Indices, suspect: Suspect, forms: Mapping[ir.Access, list[Affine]]
    ) -> list[tuple[Affine, Affine]]:
        """The indices are equal. And in both threads, so are the operands of a test like `i == j` around both."""
        equations = list(zip(forms[suspect.store], forms[suspect.other], strict=True))
        for test, truth in self._contexts[suspect.store].conditions:
            is_common = (test, truth) in self._contexts[suspect.other].conditions
            if is_common and isinstance(test, ir.Op) and test.name == ("eq" if truth else "ne"):
                left, right = map(indices.of, test.args)
                equations.append((left.plus(right, -1),) * 2)
        return equations

    def _are_apart(
        self, indices: Indices, equations: list[tuple[Affine, Affine]], where: Concurrency, store: ir.Store
    ) -> bool:
        """Whether one element can only be reached from one iteration, or from one team or thread."""
        team, thread = indices.member("team_num", "num_teams"), indices.member("thread_num", "num_threads")
        equal: list[Variable] = {Level.TEAMS: [], Level.THREADS: [team], Level.LANES: [team, thread]}[
            where.level
        ]
        if where.level is not Level.TEAMS:  # teams never wait for each other, so they can be at any iteration
            context = self._contexts[store]
            around = context.ranges_around(where.loop) if where.loop in context.loops else []
            equal += map(indices.counter, around)
        counters = [indices.counter(range_) for range_ in where.ranges]
        if (found := indices.forced_equal(equations, equal)) is None:
            return True
        member = {Level.TEAMS: team, Level.THREADS: thread}.get(where.level)
        return member in found or (bool(counters) and found.issuperset(counters))


def _accesses_of(suspects: Sequence[Suspect]) -> list[ir.Access]:
    return list(dict.fromkeys(itertools.chain.from_iterable(suspect[:2] for suspect in suspects)))


def _data(kernel: ir.Kernel) -> Iterator[ir.Value]:
    """The values that the host cannot work out from a launch's integers."""
    yield from (scalar for scalar in kernel.scalars if scalar.type.is_float)
    yield from ir.phi_inputs(kernel.body)
    for statement in ir.walk(kernel.body):
        if isinstance(statement, ir.Load | ir.Atomic) or (
            isinstance(statement, ir.Op) and not statement.args
        ):
            yield statement


def _orders_itself(kernel: ir.Kernel) -> bool:
    """Whether threads may wait for each other through flags or locks."""
    for statement in ir.walk(kernel.body):
        if isinstance(statement, ir.Loop) and not statement.range:
            for inner in ir.walk(statement.body):
                if isinstance(inner, ir.Guarded) or (
                    isinstance(inner, ir.Atomic) and inner.operator != "cas"
                ):
                    return True
    return False
