"""One region for one set of types: plans its launches, compiles what they need, and runs them."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from offloom.api.arrays import Sections, extent
from offloom.codegen import abi, proofs
from offloom.codegen.abi import Facts, Layout, Report
from offloom.codegen.image import Image
from offloom.codegen.workers import MAX_WORKERS, pool
from offloom.errors import CompileError, LaunchError
from offloom.frontend.captures import Fetch, numpy_type
from offloom.frontend.outline import UNASSIGNED
from offloom.frontend.region import Region
from offloom.ir import nodes as ir
from offloom.ir.types import Scalar
from offloom.plugins.base import Backend, Function
from offloom.runtime import devices, geometry, mailbox
from offloom.runtime.devices import Device
from offloom.runtime.events import Event, emit, recordings
from offloom.runtime.geometry import Request
from offloom.runtime.views import View

_REMEMBERED_PLANS = 128
_MAX_VARIANTS = 16  # past this, new launches get fully checked code and not a variant of their own
_RESULTS = int(Report.RESULTS)


class Launch(NamedTuple):
    """All that decides how a kernel is launched, apart from its scalars."""

    backend: Backend
    device: Device | None  # None for a host construct, which must not start a driver
    views: tuple[View, ...]  # at the device's addresses
    sections: tuple[Sections, ...] | None
    request: Request
    max_lanes: int


class _Plan(NamedTuple):
    function: Function
    sites: list[ir.Site]
    pack: Callable[..., bytes]  # the mailbox's address, `fixed`, and the scalars
    fixed: bytes
    teams: int
    threads: int
    workers: int
    shelf: mailbox.Shelf
    words_to_read: int
    is_empty: bool


class Program:
    def __init__(self, region: Region, kernel: ir.Kernel, fetch: Fetch) -> None:
        self.region, self.kernel, self.fetch = region, kernel, fetch
        self._prove, deciding = proofs.prover(kernel)
        self._deciding = operator.itemgetter(*deciding) if deciding else len
        self._variants: dict[tuple[Backend, Facts], tuple[Function, list[ir.Site]]] = {}
        self._plans: dict[tuple[Launch, object], _Plan] = {}
        statements = list(ir.walk(kernel.body))
        accessed = {s.array for s in statements if isinstance(s, ir.Load | ir.Store)}
        self.accessed = [k for k, array in enumerate(kernel.arrays) if array in accessed]
        self.written = [k for k, array in enumerate(kernel.arrays) if array in kernel.written_arrays()]
        self._asks_device = any(isinstance(s, ir.Op) and s.name == "device_num" for s in statements)
        self._cost = _cost(kernel.parallel.body)
        self._outputs = _output_readers(region, kernel)

    def run(self, launch: Launch, scalars: tuple[Any, ...]) -> Sequence[object]:
        """Gives the values of the region's outputs."""
        key = launch, self._deciding(scalars)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _REMEMBERED_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(launch, scalars)
        function, sites, pack, fixed, teams, threads, workers, shelf, words_to_read, is_empty = plan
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
            self._emit("launch", launch, began, teams=teams, threads=threads)
        if error:
            raise error
        return outputs

    def _emit(self, kind: Any, launch: Launch, began: float, **more: int) -> None:
        seconds, number = perf_counter() - began, (launch.device or devices.host()).number
        emit(
            Event(
                kind,
                number,
                name=self.region.function_name,
                location=str(self.region.location),
                seconds=seconds,
                **more,
            )
        )

    def _error(self, sites: list[ir.Site], words: Sequence[int]) -> BaseException:
        site = sites[words[Report.SITE] - 1]
        details = struct.unpack("3q", struct.pack("3Q", *words[Report.DETAILS : Report.TICKET]))
        message = site.location.describe(site.message.format(*details))
        try:
            return site.error(message)
        except TypeError:  # a class of the user's, whose constructor takes no message
            return site.error.__new__(site.error, message)

    def _plan(self, launch: Launch, scalars: tuple[Any, ...]) -> _Plan:
        kernel, backend, device = self.kernel, launch.backend, launch.device
        sections = launch.sections or ((),) * len(launch.views)
        proven, trips = self._prove([view.shape for view in launch.views], scalars)
        if trips is not None and trips >= 1 << 63:
            raise LaunchError(
                self.region.location.describe(f"the loop has {trips} iterations, and the limit is 2**63 - 1.")
            )
        on_gpu = device if device and device.kind not in ("host", "virtual") else None
        layouts = tuple(map(_layout, launch.views, sections))
        facts = Facts(
            layouts,
            self._is_disjoint(launch.views) and all(len(s) < 2 for s in sections),
            proven,
            launch.max_lanes,
        )
        if (backend, facts) not in self._variants and len(self._variants) >= _MAX_VARIANTS:
            facts = facts._replace(proven=(False,) * len(proven))
        function, sites = self._variants.get((backend, facts)) or self._compile(launch, facts, on_gpu)

        results = abi.result_words(kernel)
        shape = geometry.decide(backend, function, launch.request, trips, reduces=results > 0)
        workers, chunks = (1, 1) if on_gpu else geometry.share(backend, shape, trips, self._cost, MAX_WORKERS)
        number = (device or devices.host()).number if self._asks_device else 0
        words = [number, backend.info.kind == "host", workers, chunks]
        for view, section in zip(launch.views, sections, strict=True):
            words += [view.address, *view.shape, *view.strides]
            for displacement, box in section:
                words += [displacement, *(n for bounds in box for n in bounds)]
        letters = abi.argument_format(kernel, facts)
        fixed = struct.pack(f"={len(words)}Q", *(word % (1 << 64) for word in words))
        pack = struct.Struct(f"=Q{len(fixed)}s{letters[1 + len(words) :]}").pack
        shelf = mailbox.shelf(_RESULTS + results, results * shape.teams if on_gpu else 0, on_gpu)
        to_read = _RESULTS + results if sites or results else 0
        return _Plan(function, sites, pack, fixed, *shape, workers, shelf, to_read, trips == 0)

    def _is_disjoint(self, views: Sequence[View]) -> bool:
        return not any(
            extent(*views[k][1:]).repeats or any(views[k].overlaps(views[j]) for j in self.accessed if j != k)
            for k in self.written
        )

    def _compile(self, launch: Launch, facts: Facts, gpu: Device | None) -> tuple[Function, list[ir.Site]]:
        began = perf_counter()
        try:
            image = _generate(self.kernel, facts, gpu)
        except CompileError as error:
            raise CompileError(self.region.location.describe(str(error))) from None
        variant = self._variants[launch.backend, facts] = (
            launch.backend.load(image.code, image.entry),
            image.sites,
        )
        if image.built and recordings:
            self._emit("compile", launch, began)
        return variant


def _generate(kernel: ir.Kernel, facts: Facts, gpu: Device | None) -> Image:
    # LLVM is loaded only when the first region runs.
    if gpu and gpu.kind == "amd":
        from offloom.codegen import amdgpu

        return amdgpu.compile_kernel(kernel, facts, gpu.info)
    if gpu:
        from offloom.codegen import nvptx

        return nvptx.compile_kernel(kernel, facts, gpu.info)
    from offloom.codegen import native

    return native.compile_kernel(kernel, facts)


def _layout(view: View, sections: Sections) -> Layout:
    unit_axis, strides_aligned, _ = extent(*view[1:])
    aligned = strides_aligned and view.address % view.itemsize == 0
    return Layout(unit_axis, aligned, len(sections), any(step != 1 for _, s in sections for _, _, step in s))


def _cost(block: ir.Block) -> float:
    """Roughly how many simple instructions one iteration takes, at most."""
    total = 1.0
    for statement in block:
        inside = sum(map(_cost, ir.blocks(statement)))
        if isinstance(statement, ir.Loop):
            trips = statement.range and statement.range.trips
            inside *= max(1, trips.value) if isinstance(trips, ir.Const) else math.inf
        total += inside + (20 if isinstance(statement, ir.Op) and statement.name in ir.LIBRARY_MATH else 1)
    return total


def _output_readers(region: Region, kernel: ir.Kernel) -> list[Callable[[Sequence[int]], object]]:
    readers: dict[str, Callable[[Sequence[int]], object]] = {}
    position = _RESULTS
    for reduction in kernel.parallel.reductions:
        position += len(reduction.parts)
        readers[reduction.name] = _reader(
            reduction.parts[-1].phi.type, position - 1, reduction.operator == "latest"
        )
    return [readers.get(name, lambda _: UNASSIGNED) for name in region.outputs]


def _reader(type_: Scalar, position: int, is_latest: bool) -> Callable[[Any], object]:
    dtype = numpy_type(type_)
    unpack = struct.Struct(dtype.char).unpack_from
    convert: Callable[[Any], object] = (lambda value: value) if type_.weak else dtype.type

    def read(words: Any) -> object:
        if is_latest and words[position - 1] >> 63:
            return UNASSIGNED
        return convert(unpack(words, 8 * position)[0])

    return read
