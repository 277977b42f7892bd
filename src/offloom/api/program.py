"""One region for one set of types: runs its launches, and reads their results and errors."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from offloom.api.fields import mapped
from offloom.api.planner import Launch, Plan, Planner, record
from offloom.api.transcript import Failure, Transcript, error_at
from offloom.codegen.abi import Report
from offloom.codegen.workers import pool
from offloom.frontend.captures import AnyArray, numpy_type
from offloom.frontend.kernel import Translation
from offloom.frontend.outline import UNASSIGNED
from offloom.frontend.region import Region
from offloom.ir import nodes as ir
from offloom.ir.types import Scalar
from offloom.runtime.events import recordings

_REMEMBERED_PLANS = 128
_RESULTS = int(Report.RESULTS)


class Program:
    def __init__(self, region: Region, translation: Translation) -> None:
        self.region, self.kernel, self.fetch = region, translation.kernel, translation.fetch
        self._planner = planner = Planner(region, translation)
        self.accessed, self.written = (
            mapped(translation, used) for used in (planner.accessed, planner.written)
        )
        self._transcript = (
            Transcript(translation.wording, region.location) if translation.wording.buffers else None
        )
        self.hidden = {k for k, array in enumerate(self.kernel.arrays) if array in translation.hidden}
        self.in_place: list[int] = []  # the arrays that are on a device already
        self._deciding = operator.itemgetter(*planner.deciding) if planner.deciding else len
        self._plans: dict[tuple[Launch, object], Plan] = {}
        self._outputs = _output_readers(region, self.kernel)
        outputs = ((k, translation.cells.get(name)) for k, name in enumerate(region.outputs))
        self.cells = [(k, self.kernel.arrays.index(cell)) for k, cell in outputs if cell]
        reduced = {reduction.name for reduction in self.kernel.parallel.reductions}
        self.rebinds = bool(
            self.cells or reduced.intersection(region.outputs)
        )  # an array's reduction does not

    def run(self, launch: Launch, scalars: tuple[Any, ...], is_transcribed: bool = False) -> Sequence[object]:
        """Gives the values of the region's outputs, but for those that `with_cells` adds."""
        if self._transcript and not is_transcribed:
            return self._transcript.around(launch, lambda given: self.run(given, scalars, True))
        key = launch, self._deciding(scalars)
        plan = self._plans.get(key) or self._plan(key, scalars)
        return (
            self._with_copies(launch, plan, scalars) if plan.copies else self._launch(launch, plan, scalars)
        )

    def prepare(self, launch: Launch, scalars: tuple[Any, ...]) -> Callable[[], object]:
        """Compiles and plans now, and gives the `run` to be called later."""
        key = self._transcript.rehearsal(launch) if self._transcript else launch, self._deciding(scalars)
        if key not in self._plans:
            self._plan(key, scalars)
        return functools.partial(self.run, launch, scalars)

    def _plan(self, key: tuple[Launch, object], scalars: tuple[Any, ...]) -> Plan:
        if len(self._plans) >= _REMEMBERED_PLANS:
            self._plans.clear()
        plan = self._plans[key] = self._planner.plan(key[0], scalars)
        return plan

    def with_cells(self, outputs: Sequence[object], arrays: Sequence[AnyArray]) -> Sequence[object]:
        """Adds the shared scalars, once their arrays are back on the host."""
        outputs = list(outputs)
        for k, position in self.cells:
            is_weak = self.kernel.arrays[position].element.weak
            outputs[k] = arrays[position].item() if is_weak else arrays[position][()]
        return outputs

    def _with_copies(self, launch: Launch, plan: Plan, scalars: tuple[Any, ...]) -> Sequence[object]:
        memory, addresses = launch.device or launch.backend, []
        try:
            for nbytes in plan.copies:
                addresses.append(memory.allocate(nbytes))
            return self._launch(launch, plan, (*scalars, *addresses))
        finally:
            for address in addresses:
                memory.free(address)

    def _launch(self, launch: Launch, plan: Plan, scalars: tuple[Any, ...]) -> Sequence[object]:
        function, sites, pack, fixed, teams, threads, workers, shelf, words_to_read, is_empty, _ = plan
        if workers > pool.size:
            pool.grow(workers)
        box = shelf.take()
        began = perf_counter() if recordings else 0.0
        try:
            launch[0].launch(function, pack(box.address, fixed, *scalars), teams, threads)
            box.collect(words_to_read)
        except BaseException:
            box.close()
            raise
        words = box.words
        error = self._error(sites, words) if words[0] else None
        outputs = [UNASSIGNED if is_empty else read(words) for read in self._outputs] if self._outputs else ()
        if error:
            box.clear()
        shelf.idle.append(box)
        if began:
            record("launch", self.region, launch, began, teams=teams, threads=threads)
        if error:
            raise error
        return outputs

    def _error(self, sites: list[ir.Site], words: Sequence[int]) -> BaseException:
        site = sites[words[Report.SITE] - 1]
        details = struct.unpack("3q", struct.pack("3Q", *words[Report.DETAILS : Report.TICKET]))
        message = site.message.format(*details)
        return Failure(site, message) if self._transcript else error_at(site, message)


def _output_readers(region: Region, kernel: ir.Kernel) -> list[Callable[[Sequence[int]], object]]:
    places: dict[str, list[tuple[Scalar, int, int | None]]] = {}
    position = _RESULTS
    for name, operator_, parts in kernel.parallel.reductions:
        when = position if operator_ == "latest" else None
        found = ((part.phi.type, k, when) for k, part in enumerate(parts, position) if k != when)
        places.setdefault(name, []).extend(found)
        position += len(parts)
    readers = {name: _reader(*own[0], is_complex=len(own) == 2) for name, own in places.items()}
    return [readers.get(name, lambda _: UNASSIGNED) for name in region.outputs]


def _reader(type_: Scalar, position: int, when: int | None, is_complex: bool) -> Callable[[Any], object]:
    dtype = numpy_type(type_)
    unpack = struct.Struct(dtype.char).unpack_from
    kind = np.dtype(dtype.char.upper()) if is_complex else dtype
    convert: Callable[[Any], object] = (lambda value: value) if type_.weak else kind.type

    def read(words: Any) -> object:
        if when and words[when] >> 63:
            return UNASSIGNED
        value = unpack(words, 8 * position)[0]
        return convert(complex(value, unpack(words, 8 * position + 8)[0]) if is_complex else value)

    return read
