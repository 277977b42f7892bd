"""The present table: which host data has a copy on a device, and for how long."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from time import perf_counter

from offloom.errors import MappingError
from offloom.plugins.base import Backend, OutOfMemoryError
from offloom.plugins.locks import fork_safe_lock
from offloom.runtime import complaints, ordering
from offloom.runtime.events import recordings
from offloom.runtime.index import FootprintIndex
from offloom.runtime.mappings import (
    ALIGNMENT,
    ASSOCIATED,
    DYNAMIC,
    FIELD,
    STRUCTURED,
    Held,
    Item,
    Mapping,
    Place,
    counts_after_exit,
    plan_absent,
)
from offloom.runtime.pointers import POINTER_NBYTES, Attachment, run_of, section
from offloom.runtime.pool import Pool
from offloom.runtime.transfers import Transfers
from offloom.runtime.views import Box, Footprint, View, box_of, covers
from offloom.runtime.watching import screened, skip_watchers, watchers

__all__ = ["Held", "Item", "PresentTable"]

_REMEMBERED_VIEWS = 256  # for each mapping


class PresentTable:
    """The mappings of one device. No byte belongs to two of them.

    The lock is held through a construct's copies, so no thread finds data present before it has arrived.
    A deferred copy is only put in order under the lock, and whoever uses the data then follows it.
    """

    def __init__(self, number: int, backend: Backend, pool: Pool) -> None:
        self._number = number
        self._backend = backend
        self._pool = pool
        self._transfers = Transfers(number, backend, pool)
        self._lock = fork_safe_lock()
        self._mappings: set[Mapping] = set()
        self._associations: dict[int, Mapping] = {}  # by host address
        self._links: dict[Footprint, int] = {}  # the offsets of variables whose device memory is set aside
        self.changes = 0  # goes up with each new mapping, update and change of an attached pointer
        self._index: FootprintIndex[Mapping] = FootprintIndex()
        self._memo: dict[View, Place] = {}  # views lately found to be wholly present

    def __len__(self) -> int:
        return len(self._mappings)

    @property
    def lock(self) -> AbstractContextManager[object]:
        """Hold this to make several calls one step, such as mapping a struct and attaching its pointers."""
        return self._lock

    def enter(self, items: Sequence[Item], location: str) -> Held:
        """Begin a structured construct. If this fails, the table is as it was."""
        unit = STRUCTURED if items and items[0].openacc else DYNAMIC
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
                    return self._enter_slowly(items, location, unit)
                mapping = place.mapping
                addresses.append(view.address + mapping.offset)
                places.append(place)
                counts[mapping] = mapping.count
            held = Held(addresses, [None] * len(addresses), items, places, counts, unit)
            try:
                for mapping in counts:
                    mapping.count += unit
                if skip_watchers:
                    self._transfers.tell_skipped(held.members(), location, to_device=True)
            except BaseException:
                self._set_counts(counts, location)
                raise
            return held

    def exit(self, held: Held, location: str, *, copy_back: bool = True, interrupted: bool = False) -> None:
        """End a structured construct. Its references are dropped even if a copy fails, and only once.

        If an exception `interrupted` its body, work that finished comes back, but unfilled memory does not.
        """
        with self._lock:
            items, places, mappings, unit = held._items, held._places, held._mappings, held._unit
            held._items = held._places = held._mappings = ()
            # The hot path: nothing to copy and nothing to unmap.
            for mapping in mappings:
                if mapping.count == unit or not mapping.count & FIELD * unit:
                    break
            else:
                for item in items:
                    if item.always or item.delete:
                        break
                else:
                    for mapping in mappings:
                        mapping.count -= unit
                    if skip_watchers and copy_back:
                        self._transfers.tell_skipped(
                            zip(items, places, strict=True), location, to_device=False
                        )
                    return

            places = [self._follow(place) for place in places]
            counts = counts_after_exit(items, places, unit)
            if interrupted:
                places = [place if place and place.mapping.filled else None for place in places]
            try:
                if copy_back:
                    self._copy_out(items, places, counts, location)
            finally:
                self._set_counts(counts, location)

    def repeater(
        self, held: Held, location: str, body: Callable[[bytes], object]
    ) -> Callable[[bytes, object], object]:
        """Return a function that does `body` inside a construct that `outlasts`, and keeps no array alive.

        Once one of the mappings has ended, it does nothing, and returns NotImplemented.
        """
        items, places = [item._replace(owner=None) for item in held._items], held._places
        lock, mappings, unit, field = self._lock, tuple(held._mappings), held._unit, FIELD * held._unit

        # A watcher that neither records nor allows replays only samples them.
        tells = any(each.allows_replays for each in skip_watchers)

        def repeat(argument: bytes, _: object) -> object:
            with lock:
                for mapping in mappings:
                    if not mapping.count:
                        return NotImplemented
                for mapping in mappings:
                    mapping.count += unit
            succeeded = False
            try:
                if skip_watchers and (tells or recordings):
                    self._transfers.tell_skipped(zip(items, places, strict=True), location, to_device=True)
                result = body(argument)
                succeeded = True
                return result
            finally:
                with lock:
                    for mapping in mappings:
                        if mapping.count == unit or not mapping.count & field:  # the others have let go
                            self.exit(
                                Held([], [], items, places, mappings, unit), location, copy_back=succeeded
                            )
                            break
                    else:
                        for mapping in mappings:
                            mapping.count -= unit
                        if skip_watchers and succeeded and (tells or recordings):
                            self._transfers.tell_skipped(
                                zip(items, places, strict=True), location, to_device=False
                            )

        return repeat

    def enter_data(self, items: Sequence[Item], location: str) -> Held:
        """Do `enter data`. If this fails, the table is as it was. The result is not for `exit`."""
        with self._lock:
            return self._enter_slowly(items, location, DYNAMIC)

    def exit_data(self, items: Sequence[Item], location: str) -> None:
        """Do `exit data`. If a copy fails the data stays mapped, so that nothing is lost."""
        with self._lock:
            items = screened(items, location) if watchers else items
            places = [self._resolve(item, "unmap", location) for item in items]
            counts = counts_after_exit(items, places, DYNAMIC)
            self._copy_out(items, places, counts, location)
            self._set_counts(counts, location)

    def update(self, items: Sequence[Item], location: str) -> None:
        """Do `update`."""
        with self._lock:
            self.changes += 1
            items = screened(items, location) if watchers else items
            places = [self._resolve(item, "update", location) for item in items]
            for item, place in zip(items, places, strict=True):
                if place and item.to_device:
                    self._transfers.copy("to_device", "update", item, place, location)
                if place and item.from_device and not item.readonly:
                    self._transfers.copy("from_device", "update", item, place, location)

    def lookup(self, view: View) -> int | None:
        """Return the device address of a view that is wholly present. An empty one keeps its own."""
        with self._lock:
            place = self._memo.get(view)
            if place is None:
                footprint = view.footprint()
                if footprint is None:
                    return view.address
                place = self._covering(footprint)
            return self._expose(view.address, place) if place else None

    def translate(self, item: Item, location: str) -> int | None:
        """Return the device address of element 0, as a construct would find it, or None if it is absent."""
        with self._lock:
            if place := self._resolve(item, "use", location):
                return self._expose(item.view.address, place)
            return None if item.view.footprint() else item.view.address

    def pointee(self, address: int, *, to_attach: bool = False) -> int | None:
        """Translate a pointer into a mapping, or just past the end of one. Watchers hear of `attach` itself."""
        with self._lock:
            place = self._memo.get(section(address, 0)) or self._pointed_into(address)
            if place and to_attach:
                return address + place.mapping.offset
            return self._expose(address, place) if place else None

    def attach(self, slot: int, value: int, location: str, *, counted: bool = True) -> bool:
        """Make the device's copy of the pointer at `slot` hold `value`. Tell whether it has such a copy.

        Copies in both directions then leave the pointer alone, until as many calls of `detach` as were
        `counted`, or else until its mapping ends.
        """
        with self._lock:
            if not (mapping := self._holder(slot)):
                return False
            old = mapping.attached.get(slot)
            if old is None or old.value != value:
                self.changes += 1
                for watcher in watchers:
                    watcher.attached(self._number, mapping, slot, value)
                self._transfers.set_pointer(mapping, slot, value, location)
            mapping.attached[slot] = Attachment(value, (old.references if old else 0) + counted)
            return True

    def members(self, view: View) -> list[Footprint]:
        """Return the parts of a run of bytes, in order, if it consists of members that share a block."""
        with self._lock:
            if view in self._memo or not (footprint := view.footprint()):
                return []
            touched = self._index.overlapping(footprint)
            if len(touched) < 2 or any(
                not each.whole or each.whole is not touched[0].whole for each in touched
            ):
                return []
            starts = sorted(max(each.start, footprint.start) for each in touched)
            is_whole = covers([piece for each in touched for piece in each.pieces], footprint)
            return list(map(run_of, starts, [*starts[1:], footprint.stop])) if is_whole else []

    def attachment(self, slot: int) -> int | None:
        """Return what the pointer at `slot` is attached to, if it is."""
        with self._lock:
            mapping = self._holder(slot)
            return mapping.attached[slot].value if mapping and slot in mapping.attached else None

    def detach(self, slot: int, value: int, location: str, *, finalize: bool = False) -> None:
        """Undo one `attach`, or all of them. The last gives the device's pointer the host's `value`."""
        with self._lock:
            mapping = self._holder(slot)
            if not mapping or not (old := mapping.attached.get(slot)):
                return
            if old.references > 1 and not finalize:
                mapping.attached[slot] = Attachment(old.value, old.references - 1)
            else:
                self._transfers.set_pointer(mapping, slot, value, location)
                del mapping.attached[slot]
                self.changes += 1

    def declare(self, item: Item, address: int, location: str, *, link: bool = False) -> None:
        """Make an image's variable at `address` the copy of a `declare target` item, until `undeclare`.

        With `link` it is absent until it is mapped, and then gets that memory.
        """
        footprint = item.view.footprint()
        assert footprint
        with self._lock:
            if touched := self._index.overlapping(footprint):
                raise complaints.overlap(item, touched, "declare", self._number, location)
            if link:
                self._links[footprint] = address - footprint.start
                return
            mapping = Mapping([(item, footprint)], location)
            mapping.offset, mapping.count, mapping.filled = address - mapping.start, ASSOCIATED, True
            self._insert(mapping)
            self._transfers.tell_mapped(mapping, [(item, Place(mapping, footprint))], location)

    def undeclare(self, view: View, location: str) -> None:
        """Forget a variable whose image is being unloaded."""
        footprint = view.footprint()
        assert footprint
        with self._lock:
            self._links.pop(footprint, None)
            self._set_counts(dict.fromkeys(self._index.overlapping(footprint), 0), location)

    def is_present(self, address: int) -> bool:
        """Tell whether the byte at a host address is mapped."""
        return self.lookup(View(address, (), (), 1)) is not None

    def host_address(self, address: int) -> int | None:
        """Return the host address whose copy is at a device address, if there is one."""
        mapping = self.mapping_at(address)
        return address - mapping.offset if mapping else None

    def mapping_at(self, address: int) -> Mapping | None:
        """Return the mapping that has an element at a device address."""
        with self._lock:
            for mapping in self._mappings:
                byte = View(address - mapping.offset, (), (), 1)
                if 0 <= byte.address - mapping.start < mapping.nbytes and self.lookup(byte) == address:
                    return mapping
            return None

    def associate(self, item: Item, address: int, location: str) -> None:
        """Make the user's device memory the copy of a contiguous item. Nothing is copied."""
        footprint = item.view.footprint()
        assert footprint
        with self._lock:
            mapping = Mapping([(item, footprint)], location)
            mapping.offset, mapping.count, mapping.filled = address - mapping.start, ASSOCIATED, True
            same = self._associations.get(mapping.start)
            if same and not item.openacc and (same.offset, same.nbytes) == (mapping.offset, mapping.nbytes):
                return
            taken = self.associated_within(address, mapping.nbytes) if item.openacc else None
            if other := next(iter(self._index.overlapping(footprint)), taken):
                raise MappingError(
                    f"{location}: cannot give '{item.name}' the memory at {address:#x} on device {self._number}: "
                    f"one of them belongs to '{other.name}', mapped at {other.location}. Unmap that first."
                )
            self._associations[mapping.start] = mapping
            self._insert(mapping)
            self._transfers.tell_mapped(mapping, [(item, Place(mapping, footprint))], location)

    def disassociate(self, address: int, location: str) -> None:
        """End the association that starts at a host address. Nothing is copied or freed."""
        with self._lock:
            if address not in self._associations:
                raise MappingError(
                    f"{location}: no device memory was associated with {address:#x} on device {self._number}. "
                    "Give the array or address that began the association."
                )
            self._end([self._associations[address]], location)

    def associated_within(self, address: int, nbytes: int) -> Mapping | None:
        """Return an association that uses some of these bytes of the device."""
        with self._lock:
            found = self._associations.values()
            return next((m for m in found if -m.nbytes < m.start + m.offset - address < nbytes), None)

    def end_openacc(self, location: str) -> None:
        """Unmap what OpenACC has mapped, with no copies."""
        with self._lock:
            self._end([mapping for mapping in self._mappings if mapping.openacc], location)

    # The lock is held in all that follows.

    def _end(self, mappings: Sequence[Mapping], location: str) -> None:
        for mapping in mappings:
            if mapping.count & FIELD * STRUCTURED:
                raise MappingError(
                    f"{location}: cannot unmap '{mapping.name}' on device {self._number}: an OpenACC construct "
                    "still holds it. Move this call after the end of the construct."
                )
        self._set_counts(dict.fromkeys(mappings, 0), location)

    def _expose(self, address: int, place: Place) -> int:
        for watcher in watchers:
            watcher.exposed(self._number, place.mapping)
        return address + place.mapping.offset

    def _insert(self, mapping: Mapping) -> None:
        self.changes += 1
        self._mappings.add(mapping)
        for piece in mapping.pieces:
            self._index.add(piece, mapping)

    def _enter_slowly(self, items: Sequence[Item], location: str, unit: int) -> Held:
        items = screened(items, location) if watchers else items
        places = [self._resolve(item, "map", location) for item in items]
        fresh = plan_absent(items, places, location)
        self._check_structs(items, places, fresh, location)
        before = {place.mapping: place.mapping.count for place in places if place}
        try:
            for mapping in fresh:
                self._allocate(mapping, location)
                if watchers:
                    self._transfers.tell_mapped(mapping, zip(items, places, strict=True), location)
            for item, place in zip(items, places, strict=True):
                if place and item.to_device and (item.always or not place.mapping.count):
                    self._transfers.copy("to_device", "enter", item, place, location)
                elif skip_watchers:
                    self._transfers.tell_skipped([(item, place)], location, to_device=True)
            for mapping in fresh:
                self._insert(mapping)
            addresses = []
            for k, item in enumerate(items):
                if fresh and not item.view.itemsize:  # it may point into what has just been mapped
                    places[k] = self._resolve(item._replace(present=False), "map", location)
                place = places[k]
                if place:
                    before.setdefault(place.mapping, place.mapping.count)
                addresses.append(item.view.address + (place.mapping.offset if place else 0))
                if place and place.box is None:
                    self._remember(item.view, place)
            for mapping in before:
                mapping.count += unit
            return Held(addresses, list(map(_box, items, places)), items, places, before, unit)
        except BaseException:
            self._set_counts(before, location)
            raise

    def _check_structs(
        self, items: Sequence[Item], places: Sequence[Place | None], fresh: Sequence[Mapping], location: str
    ) -> None:
        homes: dict[int, tuple[Item, Mapping]] = {}
        for item, place in zip(items, places, strict=True):
            if item.struct and place and item.view.itemsize:
                first, home = homes.setdefault(item.struct, (item, place.mapping))
                if (home.whole or home) is not (place.mapping.whole or place.mapping):
                    late, sibling = (first, place.mapping) if home in fresh else (item, home)
                    raise complaints.late_member(late, sibling, self._number, location)

    def _resolve(self, item: Item, verb: str, location: str) -> Place | None:
        """Find an item, or return None if it is empty or absent. Raise if it is neither in nor out."""
        if place := self._memo.get(item.view):
            return place
        footprint = item.view.footprint()
        if footprint is None:
            return None if item.view.shape else self._pointed_into(item.view.address)
        touched = self._index.overlapping(footprint)
        if not touched:
            if item.present:
                raise complaints.absent(item, verb, self._number, location)
            return None
        if len(touched) == 1 and covers(touched[0].pieces, footprint):
            return Place(touched[0], footprint)
        if item.implicit:
            boxes = [(mapping, box) for mapping in touched if (box := box_of(item.view, mapping.pieces))]
            if len(boxes) == 1:
                [(mapping, box)] = boxes
                return Place(mapping, item.view.section(box).footprint() or footprint, box)
        if item.partial and len(touched) == 1:
            piece = next(piece for piece in touched[0].pieces if piece.overlaps(footprint))
            start, stop = max(piece.start, footprint.start), min(piece.stop, footprint.stop)
            box = ((start - footprint.start, stop - footprint.start),)
            return Place(touched[0], run_of(start, stop), box)
        raise complaints.overlap(item, touched, verb, self._number, location)

    def _pointed_into(self, address: int) -> Place | None:
        """A pointer past the end has an empty box, so it is not remembered: a mapping may yet begin there."""
        if place := self._covering(run_of(address, address + 1)):
            return place
        place = self._covering(run_of(address - 1, address)) if address else None
        return place and place._replace(box=())

    def _holder(self, slot: int) -> Mapping | None:
        view = section(slot, POINTER_NBYTES)
        place = self._memo.get(view) or self._covering(run_of(slot, slot + POINTER_NBYTES))
        if place:
            self._remember(view, place)
        return place.mapping if place else None

    def _covering(self, footprint: Footprint) -> Place | None:
        touched = self._index.overlapping(footprint)
        if len(touched) == 1 and covers(touched[0].pieces, footprint):
            return Place(touched[0], footprint)
        return None

    def _follow(self, place: Place | None) -> Place | None:
        """Find held elements again: since the entry, they may have been unmapped and even mapped anew."""
        return self._covering(place.footprint) if place and not place.mapping.count else place

    def _remember(self, view: View, place: Place) -> None:
        if view not in self._memo:
            views = place.mapping.views
            views.append(view)
            self._memo[view] = place
            if len(views) > _REMEMBERED_VIEWS:
                del self._memo[views[0]]
                views.popleft()

    def _allocate(self, mapping: Mapping, location: str) -> None:
        began = perf_counter() if recordings else 0.0
        if whole := mapping.whole:
            if not whole.block:
                self._allocate(whole, location)
            mapping.offset = whole.offset
            return
        for variable, offset in self._links.items():
            if variable.start <= mapping.start <= variable.stop - mapping.nbytes:
                mapping.offset = offset
                return
        for watcher in () if mapping.count else watchers:  # a block that members share has a count already
            if address := watcher.placed(self._number, mapping, location):
                mapping.offset = address - mapping.start
                return
        alignment = max(mapping.alignment, ALIGNMENT)
        padding = mapping.start % ALIGNMENT + alignment - ALIGNMENT  # at most
        try:
            mapping.block = ordering.allocate(self._pool, self._backend, padding + mapping.nbytes)
        except OutOfMemoryError:
            raise complaints.no_memory(mapping, self._backend, self._number, location) from None
        mapping.offset = mapping.block + (mapping.start - mapping.block) % alignment - mapping.start
        if began:
            self._transfers.emit("alloc", mapping.nbytes, mapping.name, location, began)

    def _set_counts(self, counts: dict[Mapping, int], location: str) -> None:
        """Store the counts, and unmap whatever has none left."""
        with ExitStack() as unmapping:  # one failure does not stop the rest
            for mapping, count in reversed(counts.items()):
                mapping.count = count
                if not count:
                    unmapping.callback(self._unmap, mapping, location)

    def _unmap(self, mapping: Mapping, location: str) -> None:
        """Undo as much of a mapping as was made."""
        for view in mapping.views:
            self._memo.pop(view, None)
        for piece in mapping.pieces:
            self._index.discard(piece)
        self._mappings.discard(mapping)
        if self._associations.get(mapping.start) is mapping:
            del self._associations[mapping.start]
        try:
            if watchers and mapping.offset:
                self._transfers.tell_unmapping(mapping, location)
            if mapping.block:
                self._transfers.free(mapping, location)
            elif whole := mapping.whole:
                mapping.whole, whole.count = None, whole.count - 1
                if whole.block and not whole.count:
                    self._transfers.free(whole, location)
        finally:
            mapping.owners.clear()

    def _copy_out(
        self,
        items: Sequence[Item],
        places: Sequence[Place | None],
        counts: dict[Mapping, int],
        location: str,
    ) -> None:
        for item, place in zip(items, places, strict=True):
            if (
                place
                and item.from_device
                and not item.readonly
                and (item.always or not counts[place.mapping])
            ):
                self._transfers.copy("from_device", "exit", item, place, location, not counts[place.mapping])
            elif skip_watchers:
                self._transfers.tell_skipped([(item, place)], location, to_device=False)


def _box(item: Item, place: Place | None) -> Box | None:
    if place:
        return place.box
    return ((0, 0),) * len(item.view.shape) if item.no_create else None
