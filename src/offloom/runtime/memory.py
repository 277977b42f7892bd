"""Device memory by address: what the standards' memory routines do."""

import ctypes
from time import perf_counter
from typing import NamedTuple

from offloom.errors import MappingError
from offloom.runtime import tasks
from offloom.runtime.devices import Device
from offloom.runtime.events import Event, EventKind, emit, recordings

_STAGING_NBYTES = 16 << 20


class Place(NamedTuple):
    """One end of a copy."""

    device: Device
    base: int
    offset: int = 0
    nbytes: int | None = None  # from `base` on, if the caller knows


def allocate(device: Device, nbytes: int, location: str) -> int:
    """Return a new block, or 0 if it would be empty."""
    if not nbytes:
        return 0
    began = perf_counter()
    address = device.allocate(nbytes)
    _emit("alloc", device, nbytes, address, location, began)
    return address


def free(device: Device, address: int, location: str) -> None:
    if address:
        tasks.await_device(device.backend)  # nothing says which kernels know the address
        began, nbytes = perf_counter(), device.blocks.get(address, 0)
        device.free(address)
        _emit("free", device, nbytes, address, location, began)


def copy(target: Place, source: Place, nbytes: int, location: str) -> None:
    """Copy between any two devices, after the work that either has been given."""
    if nbytes < 0:
        raise ValueError(f"Cannot copy {nbytes} bytes: a length cannot be negative.")
    if not nbytes:
        return
    into, out_of = _checked(target, nbytes, "to", location), _checked(source, nbytes, "from", location)
    receiver, sender = _owner(target.device, into), _owner(source.device, out_of)
    if receiver and sender:
        staging = ctypes.create_string_buffer(min(nbytes, _STAGING_NBYTES))
        starts = range(0, nbytes, len(staging))
        for start in reversed(starts) if into > out_of else starts:  # the two may overlap
            step = min(len(staging), nbytes - start)
            _from_device(sender, ctypes.addressof(staging), out_of + start, step, location)
            _to_device(receiver, into + start, ctypes.addressof(staging), step, location)
    elif receiver:
        _to_device(receiver, into, out_of, nbytes, location)
    elif sender:
        _from_device(sender, into, out_of, nbytes, location)
    else:
        ctypes.memmove(into, out_of, nbytes)


def _checked(place: Place, nbytes: int, side: str, location: str) -> int:
    """Return the address, having checked it as far as the size of its block is known."""
    device, base, offset, room = place
    room = device.blocks.get(base) if room is None else room
    if base <= 0 or offset < 0 or base + offset + nbytes > 2**64:
        problem = "that is not an address" if base else "that is the null address"
    elif room is not None and offset + nbytes > room:
        problem = f"there are only {room} bytes at {base:#x}"
    else:
        return base + offset
    raise MappingError(
        f"{location}: cannot copy {nbytes} bytes {side} {base:#x} + {offset} on device {device.number}: {problem}."
    )


def _owner(device: Device, address: int) -> Device | None:
    """Return the device if the address is in its own memory, or None once it is safe to use as the host's."""
    if not device.shares_memory:
        return device
    if not device.is_host and any(
        0 <= address - start < size for start, size in device.blocks.copy().items()
    ):
        return device
    device.backend.wait()
    return None


def _to_device(device: Device, target: int, source: int, nbytes: int, location: str) -> None:
    began = perf_counter()
    device.backend.copy_to_device(target, source, nbytes)
    _emit("to_device", device, nbytes, target, location, began)


def _from_device(device: Device, target: int, source: int, nbytes: int, location: str) -> None:
    began = perf_counter()
    device.backend.copy_to_host(target, source, nbytes)
    _emit("from_device", device, nbytes, source, location, began)


def _emit(kind: EventKind, device: Device, nbytes: int, address: int, location: str, began: float) -> None:
    if recordings:
        emit(Event(kind, device.number, nbytes, f"{address:#x}", location, perf_counter() - began))
