"""Chooses which loops run in vector lanes, and how wide."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from offloom.codegen import abi
from offloom.codegen.abi import Facts
from offloom.codegen.dependence import Dependence
from offloom.codegen.processor import Processor
from offloom.codegen.strides import Access, Strides
from offloom.ir import nodes as ir

# Rough costs, in simple instructions.
_ASSUMED_TRIPS = 32
_SLOW = {"div": 4, "sqrt": 4, "floordiv": 6, "mod": 6, **dict.fromkeys(ir.LIBRARY_MATH, 20)}
_BRANCH = 3
_UNEVEN_LANES = 1.5  # lanes idle while the longest iteration finishes
_PER_LANE = {Access.STRIDED: 1.5, Access.SCATTERED: 2.5}


class Lanes(NamedTuple):
    strides: Strides
    native: int  # lanes in one register
    width: int  # lanes in flight


@dataclass
class Plan:
    nest: list[ir.Range]  # the parallel ranges, with the one that changes fastest last
    lanes: Lanes | None = None  # across that last range
    inner: dict[ir.Loop | ir.Parallel, Lanes] = field(default_factory=dict)  # or else across these loops


def fastest_last(kernel: ir.Kernel, facts: Facts) -> list[ir.Range]:
    """The parallel ranges, ordered so that neighbouring iterations touch neighbouring memory."""
    nest = kernel.parallel.ranges
    if len(nest) < 2 or not kernel.reorderable or facts.max_lanes == 1 or kernel.tells_threads_apart():
        return nest
    layouts = abi.layouts(kernel, facts)
    accesses = [s for s in ir.walk(kernel.parallel.body) if isinstance(s, ir.Load | ir.Store)]

    def scatter(range_: ir.Range) -> int:
        strides = Strides(range_, kernel.parallel.body, [], abi.proven(kernel, facts))
        return sum(
            1 + isinstance(a, ir.Store) for a in accesses if strides.access(a, layouts[a.array]) in _PER_LANE
        )

    best = min(reversed(nest), key=scatter)
    return [*(range_ for range_ in nest if range_ is not best), best]


def choose(kernel: ir.Kernel, facts: Facts, processor: Processor) -> Plan:
    return _Planner(kernel, facts, processor).plan()


def _is_one(value: ir.Value) -> bool:
    return isinstance(value, ir.Const) and value.value == 1


def _trips(range_: ir.Range | None) -> float:
    return range_.trips.value if range_ and isinstance(range_.trips, ir.Const) else _ASSUMED_TRIPS


def _is_plain(body: ir.Block) -> bool:
    """Whether it has nothing that involves other threads, which no lane could do."""
    return not any(isinstance(s, ir.Atomic | ir.Guarded | ir.Barrier | ir.Parallel) for s in ir.walk(body))


def _suits_lanes(loop: ir.Loop | ir.Parallel) -> bool:
    """Whether the lanes could share all that their thread has, given that the iterations are independent."""
    has_threads = isinstance(loop, ir.Loop) or loop.threads
    shared = (ir.Space.ARGUMENT, ir.Space.TEAM, ir.Space.TEAM_COPIES) if has_threads else (ir.Space.ARGUMENT,)
    stores = (s for s in ir.walk(loop.body) if isinstance(s, ir.Store))
    return _is_plain(loop.body) and all(store.array.space in shared for store in stores)


class _Planner:
    def __init__(self, kernel: ir.Kernel, facts: Facts, processor: Processor) -> None:
        self.kernel, self.facts, self.processor = kernel, facts, processor
        self.layouts = abi.layouts(kernel, facts)
        self.proven = abi.proven(kernel, facts)
        self.dependence = Dependence(kernel, facts)

    def plan(self) -> Plan:
        parallel = self.kernel.parallel
        best = Plan(fastest_last(self.kernel, self.facts))
        if any(layout.sections > 1 for layout in self.facts.layouts):
            return best  # neighbouring elements need not be neighbours on the device
        least = self.scalar_cost(parallel.body, best.inner)
        if self.facts.max_lanes == 1 or self.kernel.tells_threads_apart() or not _suits_lanes(parallel):
            return best
        for range_ in best.nest[::-1][: None if self.kernel.reorderable else 1]:
            strides = Strides(range_, parallel.body, parallel.carried, self.proven)
            lanes = self.lanes(strides, parallel.body, parallel.carried, self.facts.max_lanes)
            if (cost := self.cost_per_iteration(parallel.body, lanes)) < least:
                least, best = cost, Plan([*(r for r in best.nest if r is not range_), range_], lanes)
        return best

    def lanes(self, strides: Strides, body: ir.Block, carried: list[ir.Carried], limit: int = 64) -> Lanes:
        statements = list(ir.walk(body))
        data = [
            s.value if isinstance(s, ir.Store) else s
            for s in statements
            if isinstance(s, ir.Store | ir.Value)
        ]
        sizes = [
            v.type.bits for v in data if v in strides.varying and (v.type.is_float or isinstance(v, ir.Load))
        ]
        native = self.processor.vector_bits // max(32, *sizes or [64])
        # Several vectors in flight hide the latency of values that loops carry, while registers last.
        loops = [s for s in statements if isinstance(s, ir.Loop)]
        chains = [
            sum(c.phi in strides.varying for c in each) for each in (carried, *(s.carried for s in loops))
        ]
        vectors = 1
        has_gather = any(
            strides.access(s, self.layouts[s.array]) in _PER_LANE
            for s in statements
            if isinstance(s, ir.Load)
        )
        while (
            vectors < 4
            and 0 < 4 * vectors * max(chains) <= self.processor.registers
            and not (has_gather and vectors * native >= 8)
        ):
            vectors *= 2
        limit = 1 << limit.bit_length() - 1
        return Lanes(strides, min(native, limit), min(native * vectors, limit))

    def scalar_cost(self, block: ir.Block, chosen: dict[ir.Loop | ir.Parallel, Lanes]) -> float:
        """The cost of running the block for one iteration, with lanes on those inner loops that gain."""
        total = 0.0
        for statement in block:
            if isinstance(statement, ir.Loop | ir.Parallel):
                deeper: dict[ir.Loop | ir.Parallel, Lanes] = {}
                cost = 1 + self.scalar_cost(statement.body, deeper)
                lanes = self.independent(statement)
                if lanes and (in_lanes := self.cost_per_iteration(statement.body, lanes)) < cost:
                    cost, deeper = in_lanes, {statement: lanes}
                chosen |= deeper
                total += cost * math.prod([_trips(r) for r in ir.ranges(statement)] or [_ASSUMED_TRIPS])
            elif isinstance(statement, ir.If):
                total += _BRANCH + sum(self.scalar_cost(side, chosen) for side in ir.blocks(statement)) / 2
            elif isinstance(statement, ir.Scope | ir.Guarded):
                total += self.scalar_cost(statement.body, chosen)
            else:
                total += self.unit_cost(statement)
        return total

    def unit_cost(self, statement: ir.Statement) -> float:
        if isinstance(statement, ir.Op):
            return _SLOW.get(statement.name, 1)
        return 0 if statement in self.proven or isinstance(statement, ir.Leave | ir.Raise) else 1

    def cost_per_iteration(self, body: ir.Block, lanes: Lanes) -> float:
        trips = max(1, _trips(lanes.strides.range))
        idle = (trips + -trips % lanes.native) / trips
        return idle * (1 + self.vector_cost(body, lanes)) / lanes.native

    def vector_cost(self, block: ir.Block, lanes: Lanes) -> float:
        strides, total = lanes.strides, 0.0
        for statement in block:
            inside = sum(self.vector_cost(inner, lanes) for inner in ir.blocks(statement))
            if isinstance(statement, ir.Loop):
                uneven = statement in strides.divergent or not strides.divergent.isdisjoint(
                    ir.exits(statement)
                )
                total += _trips(statement.range) * (
                    _UNEVEN_LANES * (inside + _BRANCH) if uneven else inside + 1
                )
            elif isinstance(statement, ir.If):
                total += _BRANCH + inside / (1 if statement in strides.divergent else 2)
            elif isinstance(statement, ir.Scope):
                total += inside
            elif isinstance(statement, ir.Load | ir.Store):
                access = strides.access(statement, self.layouts[statement.array])
                cost = _PER_LANE[access] * lanes.native if access in _PER_LANE else 1
                total += cost * (1.5 if statement in strides.masked else 1)
            elif isinstance(statement, ir.Op) and statement in strides.varying and self.is_serial(statement):
                total += (1 + self.unit_cost(statement)) * lanes.native
            else:
                total += self.unit_cost(statement)
        return total

    def is_serial(self, op: ir.Op) -> bool:
        """Whether the operation is done lane by lane."""
        if op.name in ir.LIBRARY_MATH:
            return op.name not in self.processor.vector_math
        return op.name in ("floordiv", "mod") and not isinstance(op.args[1], ir.Const)

    def independent(self, loop: ir.Loop | ir.Parallel) -> Lanes | None:
        """Lanes for an inner loop, if a directive allows them or no iteration can depend on another."""
        own = loop.carried if isinstance(loop, ir.Loop) else loop.private
        if not ir.ranges(loop) or ir.exits(loop) or not all(carried.operator for carried in own):
            return None
        range_, limit = ir.ranges(loop)[-1], loop.max_lanes
        if isinstance(loop, ir.Parallel):
            in_turn = loop.thread_chunk and not self.facts.lone_threads and _is_one(loop.thread_chunk)
            limit = 1 if in_turn or ir.asks_identity(loop.body) else min(limit, self.facts.max_lanes)
        if limit < 2 or not _suits_lanes(loop):
            if not (_is_plain(loop.body) and self.dependence.is_free(range_, loop.body, loop.carried)):
                return None
            limit = 64
        return self.lanes(
            Strides(range_, loop.body, loop.carried, self.proven), loop.body, loop.carried, limit
        )
