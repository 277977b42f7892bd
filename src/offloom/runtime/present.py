"""The present table: which host data has a copy on a device, and for how long."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import NamedTuple

from offloom.errors import MappingError
from offloom.plugins.base import Backend, OutOfMemoryError
from offloom.plugins.locks import fork_safe_lock
from offloom.runtime import ordering
from offloom.runtime.events import Event, EventKind, emit, recordings
from offloom.runtime.index import FootprintIndex
from offloom.runtime.pool import Pool, format_nbytes
from offloom.runtime.views import Box, Footprint, View, box_of, covers

_ALIGNMENT = 16  # a copy keeps its host address modulo this, so what is aligned there is aligned here
_REMEMBERED_VIEWS = 256  # for each mapping


class Item(NamedTuple):
    """One array in a construct's clauses. `owner` is whatever keeps its memory valid."""

    view: View
    name: str
    to_device: bool
    from_device: bool
    owner: object
    readonly: bool = False
    implicit: bool = False
    always: bool = False
    present: bool = False
    delete: bool = False


class _Mapping:
    """One block of device memory, mirroring the views that one construct found absent and overlapping."""

    __slots__ = (
        "block",
        "count",
        "filled",
        "location",
        "name",
        "nbytes",
        "offset",
        "owners",
        "pieces",
        "start",
        "views",
    )

    def __init__(self, members: Sequence[tuple[Item, Footprint]], location: str) -> None:
        self.pieces = list(dict.fromkeys(footprint for _, footprint in members))
        self.start = min(piece.start for piece in self.pieces)
        self.nbytes = max(piece.stop for piece in self.pieces) - self.start
        self.name = ", ".join(dict.fromkeys(item.name for item, _ in members))
        self.location = location
        self.owners = [item.owner for item, _ in members]
        self.views: deque[View] = deque()  # its keys in the table's memo, oldest first
        self.block = 0
        self.filled = False  # whether a copy or a kernel has written to it
        self.offset = 0  # device address minus host address
        self.count = 0  # OpenMP's reference count; 0 before it is in the table, and after


class _Place(NamedTuple):
    """Where an item's elements are: all of them, or those of `box`."""

    mapping: _Mapping
    footprint: Footprint
    box: Box | None = None


class Held:
    """What a structured construct has mapped.

    `addresses[k]` is the device address of element 0 of item k. `boxes[k]` is None, unless the item is
    implicit and only that section of it is on the device.
    """

    __slots__ = ("_items", "_mappings", "_places", "addresses", "boxes")

    def __init__(
        self,
        addresses: list[int],
        boxes: list[Box | None],
        items: Sequence[Item] = (),
        places: Sequence[_Place | None] = (),
        mappings: Collection[_Mapping] = (),
    ) -> None:
        self.addresses = addresses
        self.boxes = boxes
        self._items = items
        self._places = places
        self._mappings = mappings

    @property
    def mappings(self) -> Collection[object]:
        return self._mappings

    def note_written(self, k: int) -> None:
        """Record that a kernel which stores to item k has finished."""
        if self._places and (place := self._places[k]):
            place.mapping.filled = True


class PresentTable:
    """The mappings of one device. No byte belongs to two of them.

    The lock is held through a construct's copies, so no thread finds data present before it has arrived.
    A deferred copy is only put in order under the lock, and whoever uses the data then follows it.
    """

    def __init__(self, number: int, backend: Backend, pool: Pool) -> None:
        self._number = number
        self._backend = backend
        self._pool = pool
        self._lock = fork_safe_lock()
        self._mappings: set[_Mapping] = set()
        self._index: FootprintIndex[_Mapping] = FootprintIndex()
        self._memo: dict[View, _Place] = {}  # views lately found to be wholly present

    def __len__(self) -> int:
        return len(self._mappings)

    def enter(self, items: Sequence[Item], location: str) -> Held:
        """Begin a structured construct. If this fails, the table is as it was."""
        with self._lock:
            # The hot path: views seen before, and nothing to copy.
            memo = self._memo
            addresses = []
            places = []
            counts = {}
            for item in items:
                view = item.view
                place = memo.get(view)
                if place is None or item.always:
                    return self._enter_slowly(items, location)
                mapping = place.mapping
                addresses.append(view.address + mapping.offset)
                places.append(place)
                counts[mapping] = mapping.count
            held = Held(addresses, [None] * len(addresses), items, places, counts)
            try:
                for mapping in counts:
                    mapping.count += 1
            except BaseException:
                self._set_counts(counts, location)
                raise
            return held

    def exit(self, held: Held, location: str, *, copy_back: bool = True, interrupted: bool = False) -> None:
        """End a structured construct. Its references are dropped even if a copy fails, and only once.

        If an exception `interrupted` its body, work that finished comes back, but unfilled memory does not.
        """
        with self._lock:
            items, places, mappings = held._items, held._places, held._mappings
            held._items = held._places = held._mappings = ()
            # The hot path: nothing to copy and nothing to unmap.
            for mapping in mappings:
                if mapping.count < 2:
                    break
            else:
                for item in items:
                    if item.always or item.delete:
                        break
                else:
                    for mapping in mappings:
                        mapping.count -= 1
                    return

            places = [self._follow(place) for place in places]
            counts = _counts_after_exit(items, places)
            if interrupted:
                places = [place if place and place.mapping.filled else None for place in places]
            try:
                if copy_back:
                    self._copy_out(items, places, counts, location)
            finally:
                self._set_counts(counts, location)

    def enter_data(self, items: Sequence[Item], location: str) -> None:
        """Do `target enter data`. If this fails, the table is as it was."""
        self.enter(items, location)

    def exit_data(self, items: Sequence[Item], location: str) -> None:
        """Do `target exit data`. If a copy fails the data stays mapped, so that nothing is lost."""
        with self._lock:
            places = [self._resolve(item, "unmap", location) for item in items]
            counts = _counts_after_exit(items, places)
            self._copy_out(items, places, counts, location)
            self._set_counts(counts, location)

    def update(self, items: Sequence[Item], location: str) -> None:
        """Do `target update`."""
        with self._lock:
            places = [self._resolve(item, "update", location) for item in items]
            for item, place in zip(items, places, strict=True):
                if place and item.to_device:
                    self._copy("to_device", item, place, location)
                if place and item.from_device and not item.readonly:
                    self._copy("from_device", item, place, location)

    def lookup(self, view: View) -> int | None:
        """Return the device address of a view that is wholly present. An empty one keeps its own."""
        with self._lock:
            place = self._memo.get(view)
            if place is None:
                footprint = view.footprint()
                if footprint is None:
                    return view.address
                place = self._covering(footprint)
            return view.address + place.mapping.offset if place else None

    def translate(self, item: Item, location: str) -> int | None:
        """Return the device address of element 0, as a construct would find it, or None if it is absent."""
        with self._lock:
            if place := self._resolve(item, "use", location):
                return item.view.address + place.mapping.offset
            return None if item.view.footprint() else item.view.address

    def is_present(self, address: int) -> bool:
        """Tell whether the byte at a host address is mapped."""
        return self.lookup(View(address, (), (), 1)) is not None

    # The lock is held in all that follows.

    def _enter_slowly(self, items: Sequence[Item], location: str) -> Held:
        places = [self._resolve(item, "map", location) for item in items]
        fresh = _plan_absent(items, places, location)
        before = {place.mapping: place.mapping.count for place in places if place}
        try:
            for mapping in fresh:
                self._allocate(mapping, location)
            for item, place in zip(items, places, strict=True):
                if place and item.to_device and (item.always or not place.mapping.count):
                    self._copy("to_device", item, place, location)
            for mapping in fresh:
                self._mappings.add(mapping)
                for piece in mapping.pieces:
                    self._index.add(piece, mapping)
            addresses = []
            for item, place in zip(items, places, strict=True):
                addresses.append(item.view.address + (place.mapping.offset if place else 0))
                if place and place.box is None:
                    self._remember(item.view, place)
            for mapping in before:
                mapping.count += 1
            return Held(addresses, [place.box if place else None for place in places], items, places, before)
        except BaseException:
            self._set_counts(before, location)
            raise

    def _resolve(self, item: Item, verb: str, location: str) -> _Place | None:
        """Find an item, or return None if it is empty or absent. Raise if it is neither in nor out."""
        if place := self._memo.get(item.view):
            return place
        footprint = item.view.footprint()
        if footprint is None:
            return None
        touched = self._index.overlapping(footprint)
        if not touched:
            if item.present:
                raise MappingError(
                    f"{location}: '{item.name}' must be present on device {self._number}, but is not.\n"
                    f"Map it first, with 'target data map(to: {item.name})' or 'target enter data'."
                )
            return None
        if len(touched) == 1 and covers(touched[0].pieces, footprint):
            return _Place(touched[0], footprint)
        if item.implicit:
            boxes = [(mapping, box) for mapping in touched if (box := box_of(item.view, mapping.pieces))]
            if len(boxes) == 1:
                [(mapping, box)] = boxes
                return _Place(mapping, item.view.section(box).footprint() or footprint, box)
        raise self._overlap_error(item, touched, verb, location)

    def _covering(self, footprint: Footprint) -> _Place | None:
        touched = self._index.overlapping(footprint)
        if len(touched) == 1 and covers(touched[0].pieces, footprint):
            return _Place(touched[0], footprint)
        return None

    def _follow(self, place: _Place | None) -> _Place | None:
        """Find held elements again: since the entry, they may have been unmapped and even mapped anew."""
        return self._covering(place.footprint) if place and not place.mapping.count else place

    def _remember(self, view: View, place: _Place) -> None:
        if view not in self._memo:
            views = place.mapping.views
            views.append(view)
            self._memo[view] = place
            if len(views) > _REMEMBERED_VIEWS:
                del self._memo[views[0]]
                views.popleft()

    def _allocate(self, mapping: _Mapping, location: str) -> None:
        began = perf_counter() if recordings else 0.0
        padding = mapping.start % _ALIGNMENT
        try:
            mapping.block = ordering.allocate(self._pool, self._backend, padding + mapping.nbytes)
        except OutOfMemoryError:
            raise self._memory_error(mapping, location) from None
        mapping.offset = mapping.block + padding - mapping.start
        if began:
            self._emit("alloc", mapping.nbytes, mapping.name, location, began)

    def _set_counts(self, counts: dict[_Mapping, int], location: str) -> None:
        """Store the counts, and unmap whatever has none left."""
        with ExitStack() as unmapping:  # one failure does not stop the rest
            for mapping, count in reversed(counts.items()):
                mapping.count = count
                if not count:
                    unmapping.callback(self._unmap, mapping, location)

    def _unmap(self, mapping: _Mapping, location: str) -> None:
        """Undo as much of a mapping as was made."""
        for view in mapping.views:
            self._memo.pop(view, None)
        for piece in mapping.pieces:
            self._index.discard(piece)
        self._mappings.discard(mapping)
        try:
            if mapping.block:
                free = partial(self._free, mapping, location)
                ordering.release(free, mapping, self._backend, mapping.nbytes, location)
        finally:
            mapping.owners.clear()

    def _copy_out(
        self,
        items: Sequence[Item],
        places: Sequence[_Place | None],
        counts: dict[_Mapping, int],
        location: str,
    ) -> None:
        for item, place in zip(items, places, strict=True):
            if (
                place
                and item.from_device
                and not item.readonly
                and (item.always or not counts[place.mapping])
            ):
                self._copy("from_device", item, place, location, is_last=not counts[place.mapping])

    def _copy(
        self, direction: EventKind, item: Item, place: _Place, location: str, is_last: bool = False
    ) -> None:
        mapping, to_device = place.mapping, direction == "to_device"
        mapping.filled |= to_device
        move = partial(self._move, direction, item, place, location)
        ordering.copy(
            move, mapping, place.footprint, to_device=to_device, is_final=is_last or not mapping.count
        )

    # These two may run later, on a worker and without the lock.

    def _free(self, mapping: _Mapping, location: str) -> None:
        began = perf_counter() if recordings else 0.0
        self._pool.free(mapping.block)
        if began:
            self._emit("free", mapping.nbytes, mapping.name, location, began)

    def _move(self, direction: EventKind, item: Item, place: _Place, location: str) -> None:
        began = perf_counter() if recordings else 0.0
        offset = place.mapping.offset
        for address, width, rows, pitch in place.footprint.rows():
            if direction == "to_device":
                self._backend.copy_to_device(address + offset, address, width, rows, pitch)
            else:
                self._backend.copy_to_host(address, address + offset, width, rows, pitch)
        if began:
            self._emit(direction, place.footprint.nbytes, item.name, location, began)

    def _emit(self, kind: EventKind, nbytes: int, name: str, location: str, began: float) -> None:
        emit(Event(kind, self._number, nbytes, name, location, perf_counter() - began))

    def _overlap_error(
        self, item: Item, touched: Sequence[_Mapping], verb: str, location: str
    ) -> MappingError:
        named = [f"'{mapping.name}' (mapped at {mapping.location})" for mapping in touched[:3]]
        others = " and ".join(named) + (f" and {len(touched) - 3} more" if len(touched) > 3 else "")
        if len(touched) == 1:
            problem = f"it partly overlaps {others}, and a mapping cannot grow"
        else:
            problem = f"it overlaps separate mappings, {others}, which cannot be joined"
        return MappingError(
            f"{location}: cannot {verb} '{item.name}' on device {self._number}: {problem}.\n"
            f"Map all of '{item.name}' at {touched[0].location}, or name only elements that are mapped there"
            + (", or unmap those first." if verb == "map" else ".")
        )

    def _memory_error(self, mapping: _Mapping, location: str) -> OutOfMemoryError:
        info = self._backend.info
        advice = "Map a section at a time, or unmap what is no longer needed."
        if 2 * sum(piece.nbytes for piece in mapping.pieces) <= mapping.nbytes:
            advice = "A strided view takes as much room as it spans: map a contiguous copy of it instead."
        return OutOfMemoryError(
            f"{location}: cannot map '{mapping.name}' on device {self._number} ({info.name}): it needs "
            f"{format_nbytes(mapping.nbytes)}, and {format_nbytes(self._backend.available_nbytes())} "
            f"are free.\n{advice}"
        )


class SharedTable(PresentTable):
    """The table of a device that works on host memory: everything is present, at its own address."""

    def enter(self, items: Sequence[Item], location: str) -> Held:
        return Held([item.view.address for item in items], [None] * len(items), items)

    def exit(self, held: Held, location: str, *, copy_back: bool = True, interrupted: bool = False) -> None:
        held._items = ()

    def exit_data(self, items: Sequence[Item], location: str) -> None:
        pass

    def update(self, items: Sequence[Item], location: str) -> None:
        pass

    def lookup(self, view: View) -> int | None:
        return view.address

    def translate(self, item: Item, location: str) -> int | None:
        return item.view.address


def _plan_absent(items: Sequence[Item], places: list[_Place | None], location: str) -> list[_Mapping]:
    """Make a mapping for each set of absent items that overlaps link together, and fill in their places."""
    absent = {k: fp for k, item in enumerate(items) if not places[k] and (fp := item.view.footprint())}
    mappings = []
    while absent:
        first = next(iter(absent))
        group = [(first, absent.pop(first))]
        for _, footprint in group:  # which grows
            group += [(k, absent.pop(k)) for k in list(absent) if absent[k].overlaps(footprint)]
        mapping = _Mapping([(items[k], footprint) for k, footprint in sorted(group)], location)
        for k, footprint in group:
            places[k] = _Place(mapping, footprint)
        mappings.append(mapping)
    return mappings


def _counts_after_exit(items: Iterable[Item], places: Iterable[_Place | None]) -> dict[_Mapping, int]:
    """Lower each mapping's count once, however many of the items lie in it."""
    counts: dict[_Mapping, int] = {}
    for item, place in zip(items, places, strict=True):
        if place:
            mapping = place.mapping
            counts[mapping] = 0 if item.delete else counts.get(mapping, mapping.count - 1)
    return counts
