"""Translates a region, for the types of one launch, into a kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from offloom.directives.model import Level, Sharing
from offloom.errors import CompileError
from offloom.frontend import reductions
from offloom.frontend.builder import Unreachable, const
from offloom.frontend.calls import Translator
from offloom.frontend.captures import Fetch
from offloom.frontend.expressions import Frame
from offloom.frontend.liveness import Liveness, assigned
from offloom.frontend.region import Region
from offloom.frontend.values import Bound, Environment, Maybe, View, describe
from offloom.ir import nodes as ir
from offloom.ir.prune import prune
from offloom.ir.types import PY_BOOL, PY_INT


class Options(NamedTuple):
    fastmath: bool
    boundscheck: bool


def translate(region: Region, inputs: Sequence[object], options: Options) -> tuple[ir.Kernel, Fetch]:
    try:
        return _Region(region, options).translate(inputs)
    except RecursionError:
        raise CompileError(
            region.location.describe("the region is nested too deeply. Simplify it.")
        ) from None


def _check_ranges(kernel: ir.Kernel) -> None:
    """Every thread computes the ranges for itself, so nothing may change them meanwhile."""
    written = kernel.written_arrays()
    for access in ir.walk(kernel.prologue):
        if isinstance(access, ir.Load | ir.Store) and access.array in written:
            message = (
                f"the range of the parallel loop uses '{access.array.name}', which the region writes to."
            )
            raise CompileError(access.location.describe(f"{message} Put the bound in a variable first."))


class _Region:
    def __init__(self, region: Region, options: Options) -> None:
        self.region, self.options = region, options
        at_end = frozenset([*region.carried, *region.assigned_outputs])
        self.frame = Frame(region.source, None, region.written, Liveness(region.body, at_end), {})
        self.b = Translator(region, self.frame, options.boundscheck)
        self.ranges: list[ir.Range] = []
        self.latest: list[ir.Reduction] = []

    def translate(self, inputs: Sequence[object]) -> tuple[ir.Kernel, Fetch]:
        b, region, captures = self.b, self.region, self.b.captures
        for name, value, argument in zip(region.inputs, inputs, captures.arguments, strict=True):
            self.frame.variables[name] = bound = captures.capture(value, name, argument)
            for kind in Sharing.FIRSTPRIVATE, Sharing.LASTPRIVATE:
                if isinstance(bound, View) and name in region.construct.sharing[kind]:
                    b.refuse(f"'{name}' is an array, and '{kind.value}' takes numbers. Use 'map' for it.")
        try:
            self.ranges = [b.loop_range(loop) for loop in region.loops]
            parallel = self._parallel()
        except Unreachable:  # a range always raises
            parallel = ir.Parallel([], [], [], [])
        kernel = ir.Kernel(
            arrays=list(captures.arrays),
            scalars=list(captures.scalars),
            prologue=b.block,
            parallel=parallel,
            reorderable=bool(region.construct.levels & (Level.TEAM | Level.THREAD)),
            fastmath=self.options.fastmath,
            boundscheck=self.options.boundscheck,
        )
        prune(kernel)
        _check_ranges(kernel)
        for reduction in parallel.reductions:
            if declared := region.construct.reductions.get(reduction.name):
                reductions.verify(parallel, reduction, declared, region.location)
        return kernel, captures.fetch(kernel.arrays)

    def _number(self, name: str, value: Bound) -> ir.Value:
        if not isinstance(value, ir.Value):
            self.b.location = self.region.location
            self.b.refuse(
                f"'{name}' passes between iterations or out of the region, so it must be a number. "
                f"It is {describe(value)}."
            )
        return value

    def _parallel(self) -> ir.Parallel:
        b, region = self.b, self.region
        outer = self.frame.variables
        names = sorted(region.carried)

        def iteration(top: Environment) -> Environment:
            self.frame.variables = {name: outer[name] for name in outer.keys() - self._fresh()} | top
            for loop, range_ in zip(region.loops, self.ranges, strict=True):
                self.frame.variables |= dict.fromkeys(assigned([loop.target]), range_.index)
            self.latest = []
            end = b.iteration(None, None, region.body)
            self.latest = [self._latest(name, end[name]) for name in region.assigned_outputs if name in end]
            return {name: self._number(name, end[name]) for name in names}

        entry: Environment = {name: self._number(name, outer[name]) for name in names}
        b.location = region.location
        carried, body, _ = b.iterate(region.location, outer, entry, iteration)
        parallel = ir.Parallel(self.ranges, self.latest, [], body)
        for name, part in zip(names, carried, strict=True):
            if declared := region.construct.reductions.get(name):
                part.operator = reductions.operator_for(declared, part.phi.type)
                parallel.reductions.append(ir.Reduction(name, part.operator, (part,)))
            else:
                parallel.private.append(part)
        return parallel

    def _fresh(self) -> frozenset[str]:
        """Variables that have no value when an iteration starts, even if a range reads the name."""
        return self.region.written if self.region.loops else frozenset()

    def _latest(self, name: str, value: Bound) -> ir.Reduction:
        """Keeps the value from the last iteration, in Python's order, that assigned the variable."""
        b = self.b
        value, assigned_now = (
            (value.value, value.defined) if isinstance(value, Maybe) else (value, const(1, PY_BOOL))
        )
        number = self._number(name, value)
        now: ir.Value = const(0)
        for range_ in self.ranges:
            now = b.op("add", PY_INT, b.op("mul", PY_INT, now, range_.trips), range_.counter)
        when, kept = ir.Phi(PY_INT), ir.Phi(number.type)
        replaces = b.op("and", PY_BOOL, assigned_now, b.test("gt", now, when))
        parts = (
            ir.Carried(phi, const(initial, phi.type), b.select(replaces, new, phi), ir.Phi(phi.type))
            for phi, initial, new in ((when, -1, now), (kept, 0, number))
        )
        return ir.Reduction(name, "latest", tuple(parts))
