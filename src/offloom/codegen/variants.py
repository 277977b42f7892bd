"""Rewrites a kernel for what a launch has established: proven checks go, and updates become atomic.

Every index and range stays, in order, so the launch's other facts hold for the new kernel too.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from offloom import ir
from offloom.codegen.abi import Facts
from offloom.codegen.conflicts.updates import Update, uncast
from offloom.ir.atomics import as_instruction
from offloom.ir.divergence import Divergence
from offloom.ir.prune import prune
from offloom.ir.rewrite import Rewriter, V
from offloom.ir.types import PY_BOOL, Scalar


def variant(kernel: ir.Kernel, facts: Facts, updates: Mapping[ir.Store, Update]) -> ir.Kernel:
    remedies = facts.remedies
    if not (facts.conditions or any(remedies) or _integer_totals(kernel)):
        return kernel
    copy = _Variant(kernel, facts, updates).kernel(kernel)
    copy.is_ordered = bool(remedies.in_order) or kernel.parallel in remedies.without_lanes
    prune(copy)
    _check_totals(copy)
    return copy


def provable_conditions(kernel: ir.Kernel) -> list[ir.Op]:
    return [s for s in ir.walk(kernel.body) if isinstance(s, ir.Op) and s.name == "provable"]


class _Variant(Rewriter):
    def __init__(self, kernel: ir.Kernel, facts: Facts, updates: Mapping[ir.Store, Update]) -> None:
        super().__init__(set())
        pairs = zip(provable_conditions(kernel), facts.conditions, strict=True)
        self._proven = {condition for condition, holds in pairs if holds}
        self._remedies, self._updates = facts.remedies, updates

    def _shared(self, key: Hashable, value: V) -> ir.Value:
        self.out.append(value)
        return value

    def op(self, name: str, like: ir.Value, *args: ir.Value) -> ir.Value:
        if name == "select" and isinstance(args[0], ir.Const):
            return args[1 if args[0].value else 2]
        return self._shared(None, ir.Op(like.type, name, args))

    def statement(self, s: ir.Statement) -> None:
        if s in self._proven and isinstance(s, ir.Op):
            self.values[s] = ir.Const(PY_BOOL, True)
        elif s in self._remedies.atomic and isinstance(s, ir.Store):
            self._atomic(self._updates[s])
        else:
            super().statement(s)
        has_no_promise = s in self._remedies.without_lanes or self._remedies.in_order
        if isinstance(s, ir.Loop | ir.Parallel) and has_no_promise:
            copy = self.out[-1]
            assert isinstance(copy, ir.Loop | ir.Parallel)
            copy.max_lanes = min(1, copy.max_lanes)

    def _atomic(self, update: Update) -> None:
        store, old = update.store, update.loads[0]
        first = ir.Atomic(old.type, store.array, self.each(store.indices), store.location)
        dependent = {*update.loads, *(step for step in update.steps if isinstance(step, ir.Op))}
        operator, operand = as_instruction(store.value, old, dependent)
        if (
            update.guard
            or not operand
            or operator == "xchg"
            or any(isinstance(s, ir.Check) for s in update.steps)
        ):
            return self._retry(update, first)
        amount = self.op("neg", operand, self[operand]) if operator == "sub" else self[operand]
        self.out.append(replace(first, operator="add" if operator == "sub" else operator, args=(amount,)))

    def _retry(self, update: Update, first: ir.Atomic) -> None:
        """Computes the new value from the old, and stores it if the old is still there."""
        scope, seen, outer = ir.Scope(), ir.Phi(first.type), self.values
        self.values = outer | dict.fromkeys(update.loads, seen)

        def leave_if_seen(value: ir.Value) -> None:
            word = ir.Const(Scalar("u", seen.type.bits), 0)
            sides = [self.op("bits", word, side) if seen.type.is_float else side for side in (value, seen)]
            self.out.append(ir.If(self.op("eq", ir.Const(PY_BOOL, 0), *sides), [ir.Leave(scope, [])], []))

        with self.nested() as body:
            self.extend(update.steps)
            new = self[update.store.value]
            if guard := update.guard:  # its own operands may be out of reach
                offered = self[uncast(update.store.value)]
                sides = (
                    self.op("cast", x, seen if uncast(x) in update.loads else offered) for x in guard.args
                )
                new = self.op("select", new, self.op(guard.name, guard, *sides), new, seen)
            leave_if_seen(new)
            self.out.append(found := replace(first, operator="cas", args=(seen, new)))
            leave_if_seen(found)
        self.values = outer
        scope.body = [first, ir.Loop(None, [ir.Carried(seen, first, found, ir.Phi(seen.type))], body)]
        self.out.append(scope)


def _integer_totals(kernel: ir.Kernel) -> list[tuple[ir.Loop | ir.Parallel, ir.Carried]]:
    """The sums and products of Python's integers that are computed in parts."""
    return [
        (loop, part)
        for loop in ir.walk(kernel.body)
        if isinstance(loop, ir.Loop | ir.Parallel)
        for part in loop.carried
        if part.operator in ("add", "mul")
        and part.phi.type.weak
        and part.phi.type.is_integer
        and not ir.exits(loop)
    ]


def _check_totals(kernel: ir.Kernel) -> None:
    """Where a part can overflow, so can the whole as the parts are combined."""
    for loop, part in _integer_totals(kernel):
        chain = Divergence(loop.body, [part.phi]).varying
        checks = (s for s in ir.walk(loop.body) if isinstance(s, ir.Check) and s.holds in chain)
        if check := next(checks, None):
            part.overflow = check.site
