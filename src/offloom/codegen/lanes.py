"""Runs neighbouring iterations of a loop in vector lanes: the loop itself, and its memory accesses."""

from abc import ABC
from collections.abc import Callable, Sequence

from offloom.codegen import operations
from offloom.codegen.llvm import I1, Reg, constant, i32, i64, memory_type
from offloom.codegen.masks import MaskedEmitter
from offloom.codegen.plan import Lanes
from offloom.codegen.strides import Access
from offloom.ir import nodes as ir


class LanesEmitter(MaskedEmitter, ABC):
    def in_lanes(
        self,
        lanes: Lanes,
        body: ir.Block,
        reductions: Sequence[ir.Reduction],
        initial: Sequence[Reg],
        first: Reg,
        stop: Reg,
    ) -> list[Reg]:
        """Runs the iterations from `first` to `stop`, and gives the reductions' values after them."""
        f = self.f
        identities = [value for reduction in reductions for value in operations.identity(reduction)]
        partial = [
            f.insert(f.spread(i, lanes.width), value, 0) for i, value in zip(identities, initial, strict=True)
        ]
        whole = f.binary("sub", stop, f.binary("and", f.binary("sub", stop, first), lanes.width - 1))
        parts = [part for reduction in reductions for part in reduction.parts]
        for start, end, width in (first, whole, lanes.width), (whole, stop, lanes.native):
            slots = [f.variable(value) for value in self._fold(reductions, partial, width)]
            self.width = width
            with self.repeat(body, start, end, width) as counter:
                mask = (
                    None
                    if end is whole
                    else f.compare("slt", self.lane_numbers(), f.binary("sub", stop, counter))
                )
                self.begin_lanes(lanes.strides, width, mask)
                self._runs: dict[ir.Value, tuple[Reg, Reg]] = {}
                self.enter_iteration(lanes.strides.range, counter)
                self.iteration(body, parts, slots)
                if mask and f.is_open:
                    for part, slot in zip(parts, slots, strict=True):
                        f.set(slot, f.select(mask, f.get(slot), self[part.phi]))
                self.end_lanes()
            partial = [f.get(slot) for slot in slots]
        return [f.extract(value, 0) for value in self._fold(reductions, partial, 1)]

    def _fold(self, reductions: Sequence[ir.Reduction], values: list[Reg], width: int) -> list[Reg]:
        while values and (half := values[0].width // 2) >= width:
            low, high = ([self.f.shuffle(value, range(k, k + half)) for value in values] for k in (0, half))
            values = operations.combine(self.f, reductions, low, high)
        return values

    def index(self, index: ir.Index) -> Reg:
        f, strides = self.f, self.strides
        if strides and index in strides.affine:
            self.lines[index] = self.lines[index.raw]
        if (
            not strides
            or index in self.proven
            or strides.stride(index.raw) != 1
            or index.extent in strides.varying
        ):
            return super().index(index)
        # If the first and last lanes are in range, so are those between.
        first, extent = self.lines[index.raw][0], self[index.extent]
        last = f.binary("add", first, self.width - 1)
        inside = f.binary("and", f.compare("ult", first, extent), f.compare("ult", last, extent))
        self._runs[index] = inside, first
        slot = f.variable(self[index.raw])
        with f.when(f.invert(inside), likely=False):
            f.set(slot, super().index(index))
        return f.get(slot)

    def _access(
        self,
        access: ir.Load | ir.Store,
        contiguous: Callable[[Reg], None],
        by_lane: Callable[[Sequence[Reg]], None],
        scattered: Callable[[Reg], None],
    ) -> None:
        """Calls the cheapest of three ways that suits the addresses."""
        assert self.strides
        f, array, indices = self.f, access.array, access.indices
        layout = self.arrays[array].layout
        kind = self.strides.access(access, layout)
        if kind in (Access.CONTIGUOUS, Access.STRIDED):
            bases, steps = zip(*map(self.line, indices), strict=True)
            address = self.address(array, bases)
            if kind is Access.CONTIGUOUS:
                return contiguous(address)
            if self.mask is None:
                pitch = i64(0)
                for step, stride in zip(steps, self.arrays[array].strides, strict=True):
                    pitch = f.binary("add", pitch, f.binary("mul", step, stride))
                return by_lane(
                    [f.offset(address, f.binary("mul", pitch, lane)) for lane in range(self.width)]
                )
        done = f.label()
        if kind is Access.MOSTLY_CONTIGUOUS and layout.unit_axis is not None:
            consecutive, first = self._run(indices[layout.unit_axis])
            with f.when(consecutive, likely=True):
                contiguous(self.address(array, [first if self[i].width else self[i] for i in indices]))
                f.jump(done)
        scattered(f.spread(self.address(array, [self[index] for index in indices]), self.width))
        f.start(done)

    def _run(self, index: ir.Value) -> tuple[Reg, Reg]:
        """Whether the active lanes hold consecutive values, and the value in lane 0."""
        if index in self._runs:
            return self._runs[index]
        f, first = self.f, self.f.extract(self[index], 0)
        differs = f.compare("ne", self[index], f.binary("add", first, self.lane_numbers()))
        return f.invert(self.active_anywhere(differs)), first

    def load(self, load: ir.Load) -> Reg:
        if not self.strides or load not in self.strides.varying:
            return super().load(load)
        f, width, element = self.f, self.width, memory_type(load.type)
        align, result = self.arrays[load.array].align, f.slot(element, width)
        zero = Reg(element, "zeroinitializer", width)

        def masked(kind: str, address: Reg, mask: Reg) -> None:
            name = f"llvm.masked.{kind}.{zero.suffix}.{address.suffix}"
            f.set(result, f.call(name, element, address, i32(align), mask, zero, width=width))

        def contiguous(address: Reg) -> None:
            masked("load", address, self.active())

        def by_lane(addresses: Sequence[Reg]) -> None:
            f.set(result, f.gather_lanes([f.load(element, address, align) for address in addresses]))

        def scattered(addresses: Reg) -> None:
            # Idle lanes read a harmless word, which is quicker than a branch for each lane.
            harmless = self.report_word(0)
            addresses = f.select(self.mask, addresses, harmless) if self.mask else addresses
            masked("gather", addresses, f.spread(constant(I1, 1), width))

        self._access(load, contiguous, by_lane, scattered)
        return f.get(result)

    def store(self, store: ir.Store, value: Reg) -> None:
        if not self.strides or self.strides.varying.isdisjoint(ir.operands(store)):
            return super().store(store, value)
        f, align = self.f, self.arrays[store.array].align
        value = f.spread(value, self.width)

        def masked(kind: str, address: Reg) -> None:
            name = f"llvm.masked.{kind}.{value.suffix}.{address.suffix}"
            f.call(name, "void", value, address, i32(align), self.active())

        def contiguous(address: Reg) -> None:
            done = f.label()
            with f.when(self.all(self.active())):  # masked stores are slow on many processors
                f.store(value, address, align)
                f.jump(done)
            masked("store", address)
            f.start(done)

        def by_lane(addresses: Sequence[Reg]) -> None:
            for lane, address in enumerate(addresses):
                f.store(f.extract(value, lane), address, align)

        self._access(store, contiguous, by_lane, lambda addresses: masked("scatter", addresses))
