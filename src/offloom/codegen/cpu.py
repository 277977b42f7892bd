"""A kernel for the CPU: a task that runs one chunk of the iterations, and an entry that runs them all."""

import contextlib
from collections.abc import Iterator, Sequence

from offloom.codegen import abi, operations, threads
from offloom.codegen.abi import Facts, Header, Report
from offloom.codegen.emitter import parameter_types
from offloom.codegen.lanes import LanesEmitter
from offloom.codegen.llvm import I1, I64, PTR, Function, Module, Reg, Slot, constant, i64, register_type
from offloom.codegen.plan import Plan, choose
from offloom.codegen.processor import Processor
from offloom.codegen.threads import Job
from offloom.ir import nodes as ir

ENTRY = "offloom_entry"
_PURE = "memory(none) willreturn"

# A thread looks for Ctrl-C, or another thread's error, after about this many iterations of inner loops.
_BUDGET = 1 << 18
_STRIP = 1 << 14
_SHORT_LOOP = 256  # one of at most this many iterations is charged to the loop around it


def lower(kernel: ir.Kernel, facts: Facts, processor: Processor) -> tuple[Module, list[ir.Site], Plan]:
    module, plan = Module(), choose(kernel, facts, processor)
    types = parameter_types(kernel, facts, PTR)
    # Without this, LLVM splits the vectors of AVX-512, and passes them to libmvec in halves.
    width = (
        f'"min-legal-vector-width"="{processor.vector_bits}" "prefer-vector-width"="{processor.vector_bits}"'
    )
    body = Function(
        module, "chunk", [*types, PTR, I64], prefix="internal void", suffix=f"noinline noredzone {width}"
    )
    emitter = _ChunkEmitter(body, kernel, facts, processor, plan)
    emitter.chunk()

    task = Function(module, "task", [PTR, I64], prefix="internal void")
    arguments = task.load(PTR, task.offset(task.parameters[0], Job.ARGUMENTS, I64))
    words = [task.load(p.element, task.offset(arguments, k, I64)) for k, p in enumerate(body.parameters[:-2])]
    task.call("chunk", "void", *words, *task.parameters)
    task.end("ret void")

    _entry(Function(module, ENTRY, [PTR, I64, I64]), kernel)
    return module, list(emitter.sites), plan


def _entry(f: Function, kernel: ir.Kernel) -> None:
    """Combines the chunks' results in a fixed order, so it does not matter which thread ran which."""
    arguments, teams, team_size = f.parameters
    report = f.load(PTR, f.offset(arguments, Header.REPORT, I64))
    workers, chunks = (
        f.load(I64, f.offset(arguments, field, I64)) for field in (Header.WORKERS, Header.CHUNKS)
    )
    reductions, count = kernel.parallel.reductions, abi.result_words(kernel)
    partials = f.value(PTR, f"alloca i64, {f.binary('mul', chunks, count)}")
    finished = f.call(
        threads.RUN, I1, Reg(PTR, "@task"), arguments, workers, chunks, teams, team_size, partials
    )

    def partial(chunk: Reg) -> list[Reg]:
        row = f.offset(partials, f.binary("mul", chunk, count), I64)
        elements = [register_type(c.phi.type) for c in kernel.parallel.carried[:count]]
        return [
            operations.from_word(f, f.load(I64, f.offset(row, k, I64)), e) for k, e in enumerate(elements)
        ]

    with f.when(finished):
        totals = [f.variable(value) for value in partial(i64(0))]
        with f.count(i64(1), chunks) as chunk:
            combined = operations.combine(f, reductions, [f.get(slot) for slot in totals], partial(chunk))
            for slot, value in zip(totals, combined, strict=True):
                f.set(slot, value)
        for k, slot in enumerate(totals):
            f.store(operations.to_word(f, f.get(slot)), f.offset(report, Report.RESULTS + k, I64))
    f.end("ret void")


class _ChunkEmitter(LanesEmitter):
    def __init__(
        self, f: Function, kernel: ir.Kernel, facts: Facts, processor: Processor, plan: Plan
    ) -> None:
        super().__init__(f, kernel, facts)
        self.processor, self.plan = processor, plan
        self.job, self.chunk_number = f.parameters[-2:]
        self.teams, self.team_size = self.job_word(Job.TEAMS), self.job_word(Job.THREADS)
        self.thread = i64(0)  # counted across all teams
        self.budget, self.stopped = f.variable(i64(_BUDGET)), f.label()

    def job_word(self, field: Job, element: str = I64) -> Reg:
        return self.f.load(element, self.f.offset(self.job, field, I64))

    def chunk(self) -> None:
        f = self.f
        self.block(self.kernel.prologue)
        if f.is_open:
            self._share()
        f.start(self.stopped)
        f.end("ret void")
        self.begin_failure()
        f.statement(f"store atomic i64 1, {f.offset(self.job, Job.STOP, I64)} monotonic, align 8")
        f.end("ret void")

    def _share(self) -> None:
        f, parallel, chunks = self.f, self.kernel.parallel, self.header[Header.CHUNKS]
        total = self.total_trips()
        results = [f.variable(value) for value in self.partial_results(f.compare("eq", self.chunk_number, 0))]
        if self.kernel.tells_threads_apart():
            count = f.binary("mul", self.teams, self.team_size)
            with self.repeat(
                self.kernel.body, *self._block_of(count, chunks, self.chunk_number)
            ) as self.thread:
                self._iterations(
                    *self._block_of(total, count, self.thread),
                    results + self.begin_carrying(parallel.private),
                )
        else:
            self._iterations(*self._whole_vectors(total, chunks), results)
        row = f.offset(
            self.job_word(Job.PARTIALS, PTR), f.binary("mul", self.chunk_number, len(results)), I64
        )
        for k, slot in enumerate(results):
            f.store(operations.to_word(f, f.get(slot)), f.offset(row, k, I64))

    def _block_of(self, total: Reg, count: Reg, k: Reg) -> tuple[Reg, Reg]:
        """The k-th of `count` nearly equal blocks."""
        f = self.f
        size, extra = f.binary("udiv", total, count), f.binary("urem", total, count)
        start, stop = (
            f.binary("add", f.binary("mul", n, size), f.least(n, extra)) for n in (k, f.binary("add", k, 1))
        )
        return start, stop

    def _whole_vectors(self, total: Reg, chunks: Reg) -> tuple[Reg, Reg]:
        """This chunk's iterations, cut where no vector is split."""
        f, lanes = self.f, self.plan.lanes
        grain = i64(1)
        if lanes:
            plenty = f.compare("uge", total, f.binary("mul", self.header[Header.WORKERS], lanes.width))
            grain = f.select(plenty, i64(lanes.width), lanes.native)
        grains = f.binary("udiv", f.binary("add", total, f.binary("sub", grain, 1)), grain)
        # Spread evenly, so that each worker starts with its share even if many chunks are empty.
        size, extra = f.binary("udiv", grains, chunks), f.binary("urem", grains, chunks)
        ends = (self.chunk_number, f.binary("add", self.chunk_number, 1))
        cuts = (
            f.binary("add", f.binary("mul", k, size), f.binary("udiv", f.binary("mul", k, extra), chunks))
            for k in ends
        )
        start, stop = (f.least(f.binary("mul", cut, grain), total) for cut in cuts)
        return start, stop

    def _iterations(self, start: Reg, stop: Reg, slots: list[Slot]) -> None:
        f, parallel, nest = self.f, self.kernel.parallel, self.plan.nest
        with f.when(f.compare("ult", start, stop)):
            if not nest:
                return self.iteration(parallel.body, parallel.carried, slots)
            counters = [f.variable(counter) for counter in self.counters_at(start, nest)]
            left, top, done = f.variable(f.binary("sub", stop, start)), f.label(), f.label()
            f.start(top)
            for range_, counter in zip(nest[:-1], counters, strict=False):
                self.enter_iteration(range_, f.get(counter))
            first = f.get(counters[-1])
            length = f.least(f.binary("sub", self[nest[-1].trips], first), f.get(left))
            self._row(first, f.binary("add", first, length), slots)
            if len(nest) > 1:
                f.set(left, f.binary("sub", f.get(left), length))
                f.jump_unless(f.compare("ne", f.get(left), 0), done)
                f.set(counters[-1], i64(0))
                self.advance(counters[:-1], [*[i64(0)] * (len(nest) - 2), i64(1)], nest[:-1])
                f.jump(top)
            f.start(done)

    def _row(self, first: Reg, stop: Reg, slots: list[Slot]) -> None:
        f, parallel = self.f, self.kernel.parallel
        if self.plan.lanes:
            before = [f.get(slot) for slot in slots]
            after = self.in_lanes(self.plan.lanes, parallel.body, parallel.reductions, before, first, stop)
            for slot, value in zip(slots, after, strict=True):
                f.set(slot, value)
            return
        with self.repeat(parallel.body, first, stop) as counter:
            self.enter_iteration(self.plan.nest[-1], counter)
            self.iteration(parallel.body, parallel.carried, slots)

    def loop(self, loop: ir.Loop) -> None:
        if loop.range is None or loop not in self.plan.inner:
            return super().loop(loop)
        reductions = [ir.Reduction("", c.operator, (c,)) for c in loop.carried if c.operator]
        initial = [self[c.initial] for c in loop.carried]
        after = self.in_lanes(
            self.plan.inner[loop], loop.body, reductions, initial, i64(0), self[loop.range.trips]
        )
        self.values.update(zip((c.result for c in loop.carried), after, strict=True))

    # Stopping

    def _charge(self, amount: Reg | int) -> None:
        f = self.f
        f.set(self.budget, f.binary("sub", f.get(self.budget), amount))
        with f.when(f.compare("slt", f.get(self.budget), 0), likely=False):
            threads.poll(f, self.processor, self.job)
            stop = f.value(I64, f"load atomic i64, {f.offset(self.job, Job.STOP, I64)} monotonic, align 8")
            f.jump_unless(f.compare("eq", stop, 0), self.stopped)
            f.set(self.budget, i64(_BUDGET))

    def back_edge(self) -> None:
        if self.f.is_open:
            self._charge(1)

    @contextlib.contextmanager
    def repeat(self, body: ir.Block, start: Reg, stop: Reg, step: int = 1) -> Iterator[Reg]:
        f = self.f
        if any(isinstance(statement, ir.Loop | ir.Parallel) for statement in ir.walk(body)):
            with f.count(start, stop, step) as counter:
                self._charge(_SHORT_LOOP)
                yield counter
        elif stop.text.isdecimal() and int(stop.text) <= _SHORT_LOOP:
            with f.count(start, stop, step) as counter:
                yield counter
        else:  # in strips, which keeps the charge out of the innermost loop
            with f.count(start, stop, _STRIP) as strip:
                length = f.least(f.binary("sub", stop, strip), _STRIP)
                self._charge(length)
                with f.count(strip, f.binary("add nuw", strip, length), step) as counter:
                    yield counter

    # What the CPU does in its own way

    def thread_query(self, name: str) -> Reg:
        if name in ("num_teams", "num_threads"):
            return self.teams if name == "num_teams" else self.team_size
        return self.f.binary("udiv" if name == "team_num" else "urem", self.thread, self.team_size)

    def library_call(self, name: str, args: list[Reg]) -> Reg:
        f, element, width = self.f, args[0].element, max(arg.width for arg in args)
        bits = 32 if element == "float" else 64

        def scalar(scalars: Sequence[Reg]) -> Reg:
            return f.call(name + ("f" if bits == 32 else ""), element, *scalars, traits=_PURE)

        if not width:
            return scalar(args)
        # Idle lanes get a value that every function handles on its quick path.
        args = [f.select(self.active(), arg, constant(element, 0.5)) for arg in args]
        if name not in self.processor.vector_math:
            return f.gather_lanes([scalar([f.extract(arg, lane) for arg in args]) for lane in range(width)])
        native, symbol = self.processor.vector_bits // bits, self.processor.vector_symbol(name, bits)
        pieces = []
        for start in range(0, width, native):
            piece = [f.shuffle(arg, [(start + k) % width for k in range(native)]) for arg in args]
            pieces.append(f.call(symbol, element, *piece, width=native, traits=_PURE))
        return f.shuffle(f.gather_lanes(pieces), range(width))
