"""A kernel for a GPU, where each iteration has a hardware thread."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from offloom.codegen import operations
from offloom.codegen.abi import Facts, Report
from offloom.codegen.emitter import Emitter, parameter_types
from offloom.codegen.llvm import I1, I32, I64, Function, Module, Reg, Slot, i64
from offloom.codegen.plan import fastest_last
from offloom.ir import nodes as ir

ENTRY = "offloom_kernel"
_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_MAX_WARPS = 32


class Vendor(ABC):
    """What a GPU family spells in its own way."""

    convention: str
    warp_size: int
    stack_space = 0
    attributes = ""  # of the kernel's function

    @abstractmethod
    def query(self, f: Function, name: str) -> Reg:
        """One of `ir.THREAD_QUERIES`, in 32 bits."""

    @abstractmethod
    def barrier(self, f: Function) -> None:
        """Waits for the team, and orders its memory accesses."""

    @abstractmethod
    def fence(self, f: Function) -> None:
        """Orders this thread's memory accesses for the whole device."""

    @abstractmethod
    def shuffle_down(self, f: Function, word: Reg, distance: int, lanes: Reg) -> Reg:
        """32 bits from the thread that is `distance` further on, in a warp of `lanes` threads."""

    @abstractmethod
    def math_symbol(self, name: str, bits: int) -> str: ...


def lower(kernel: ir.Kernel, facts: Facts, vendor: Vendor) -> tuple[Module, list[ir.Site]]:
    module = Module(vendor.stack_space)
    types = parameter_types(kernel, facts, _GLOBAL)
    prefix, suffix = f"{vendor.convention} void", f"convergent {vendor.attributes}"
    f = Function(module, ENTRY, types, prefix=prefix, suffix=suffix)
    emitter = _ThreadEmitter(f, kernel, facts, vendor)
    emitter.thread(fastest_last(kernel, facts))
    return module, list(emitter.sites)


class _ThreadEmitter(Emitter):
    def __init__(self, f: Function, kernel: ir.Kernel, facts: Facts, vendor: Vendor) -> None:
        super().__init__(f, kernel, facts)
        self.vendor = vendor
        self.place = {
            name: f.convert("zext", vendor.query(f, name), I64) for name in sorted(ir.THREAD_QUERIES)
        }

    def thread_query(self, name: str) -> Reg:
        return self.place[name]

    def library_call(self, name: str, args: list[Reg]) -> Reg:
        element = args[0].element
        return self.f.call(self.vendor.math_symbol(name, 32 if element == "float" else 64), element, *args)

    def thread(self, nest: list[ir.Range]) -> None:
        f, finished = self.f, self.f.label()
        results = [f.variable(value) for value in self.identities()]
        self.block(self.kernel.prologue)
        if f.is_open:
            self._grid_stride(nest, results)
        f.jump(finished)
        self.begin_failure()
        f.start(finished)  # a thread that failed still meets its team at the barriers
        if results:
            self._reduce([f.get(slot) for slot in results])
        f.end("ret void")

    def _grid_stride(self, nest: list[ir.Range], results: list[Slot]) -> None:
        """Neighbouring threads take neighbouring iterations, so that their accesses coalesce."""
        f, parallel, place = self.f, self.kernel.parallel, self.place
        first = f.binary("add", f.binary("mul", place["team_num"], place["num_threads"]), place["thread_num"])
        stride, total = f.binary("mul", place["num_teams"], place["num_threads"]), self.total_trips()
        for slot, value in zip(results, self.partial_results(f.compare("eq", first, 0)), strict=True):
            f.set(slot, value)
        slots = results + self.begin_carrying(parallel.private)
        with f.when(f.compare("ult", first, total)):
            counters = [f.variable(counter) for counter in self.counters_at(first, nest)]
            steps = self.counters_at(stride, nest)
            f.start(top := f.label())
            for range_, counter in zip(nest, counters, strict=True):
                self.enter_iteration(range_, f.get(counter))
            self.iteration(parallel.body, parallel.carried, slots)
            if nest and f.is_open:
                self.advance(counters, steps, nest)
                with f.when(f.compare("ult", f.get(counters[0]), self[nest[0].trips])):
                    f.jump(top)

    def _reduce(self, values: list[Reg]) -> None:
        """Each team stores its total. The last to finish combines them, in an order that never changes."""
        f, place, count = self.f, self.place, len(values)
        size = _MAX_WARPS * count + 1
        f.module.declarations["shared"] = (
            f"@shared = internal addrspace(3) global [{size} x i64] undef, align 8"
        )
        is_leader, is_last = f.compare("eq", place["thread_num"], 0), self._shared(i64(size - 1))

        def row(team: Reg) -> Reg:
            return self.report_word(f.binary("add", f.binary("mul", team, count), Report.RESULTS + count))

        values = self._across_team(values)
        with f.when(is_leader):
            self._write(values, row(place["team_num"]))
            self.vendor.fence(f)
            ticket = f.value(I64, f"atomicrmw add {self.report_word(Report.TICKET)}, i64 1 monotonic")
            f.store(
                f.convert("zext", f.compare("eq", f.binary("add", ticket, 1), place["num_teams"]), I64),
                is_last,
            )
        self.vendor.barrier(f)
        with f.when(f.convert("trunc", f.load(I64, is_last), I1)):
            self.vendor.fence(f)
            totals = [f.variable(value) for value in self.identities()]
            with f.count(place["thread_num"], place["num_teams"], place["num_threads"]) as team:
                combined = self._combine(
                    [f.get(slot) for slot in totals], self._read(values, row(team), "volatile")
                )
                for slot, value in zip(totals, combined, strict=True):
                    f.set(slot, value)
            values = self._across_team([f.get(slot) for slot in totals])
            with f.when(is_leader):
                self._write(values, self.report_word(Report.RESULTS))
                f.store(i64(0), self.report_word(Report.TICKET))

    def _combine(self, first: Sequence[Reg], second: Sequence[Reg]) -> list[Reg]:
        return operations.combine(self.f, self.kernel.parallel.reductions, first, second)

    def _shared(self, word: Reg) -> Reg:
        return self.f.offset(Reg(_SHARED, "@shared"), word, I64)

    def _write(self, values: Sequence[Reg], row: Reg) -> None:
        for k, value in enumerate(values):
            self.f.store(operations.to_word(self.f, value), self.f.offset(row, k, I64))

    def _read(self, like: Sequence[Reg], row: Reg, how: str = "") -> list[Reg]:
        f = self.f
        return [
            operations.from_word(f, f.load(I64, f.offset(row, k, I64), how=how), v.element)
            for k, v in enumerate(like)
        ]

    def _across_team(self, values: list[Reg]) -> list[Reg]:
        """The team's total, in its thread 0. A team need not be a whole number of warps."""
        f, warp_size, size = self.f, self.vendor.warp_size, self.place["num_threads"]
        warp, lane = (f.binary(opcode, self.place["thread_num"], warp_size) for opcode in ("udiv", "urem"))
        lanes = f.least(f.binary("sub", size, f.binary("mul", warp, warp_size)), warp_size)
        values = self._across_warp(values, lane, lanes, lanes)
        with f.when(f.compare("eq", lane, 0)):
            self._write(values, self._shared(f.binary("mul", warp, len(values))))
        self.vendor.barrier(f)
        warps = f.binary("udiv", f.binary("add", size, warp_size - 1), warp_size)
        own_row = f.binary("mul", f.least(lane, f.binary("sub", warps, 1)), len(values))
        return self._across_warp(self._read(values, self._shared(own_row)), lane, lanes, warps)

    def _across_warp(self, values: list[Reg], lane: Reg, lanes: Reg, holders: Reg) -> list[Reg]:
        f, distance = self.f, self.vendor.warp_size // 2
        while distance:
            combined = self._combine(values, [self._shuffle(value, distance, lanes) for value in values])
            has_partner = f.compare("ult", f.binary("add", lane, distance), holders)
            values = [f.select(has_partner, new, old) for new, old in zip(combined, values, strict=True)]
            distance //= 2
        return values

    def _shuffle(self, value: Reg, distance: int, lanes: Reg) -> Reg:
        f, word, result = self.f, operations.to_word(self.f, value), i64(0)
        for shift in (0, 32) if value.element in (I64, "double") else (0,):
            half = self.vendor.shuffle_down(
                f, f.convert("trunc", f.binary("lshr", word, shift), I32), distance, lanes
            )
            result = f.binary("or", result, f.binary("shl", f.convert("zext", half, I64), shift))
        return operations.from_word(f, result, value.element)
