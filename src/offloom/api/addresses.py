"""The addresses that routines take: integers, or arrays that stand for them."""

import operator
from typing import SupportsIndex, TypeAlias

import numpy as np

from offloom.api.arrays import view_of
from offloom.api.device_array import DeviceArray
from offloom.errors import MappingError
from offloom.frontend.captures import AnyArray
from offloom.location import callers_line
from offloom.runtime.devices import Device
from offloom.runtime.memory import Place
from offloom.runtime.views import View

Address: TypeAlias = AnyArray | SupportsIndex


def host_view(address: Address) -> View:
    """The elements of an array, or the byte at an address. A device's copy names the array that it copies."""
    if isinstance(address, np.ndarray):
        return view_of(address)
    return (
        address._host_view if isinstance(address, DeviceArray) else View(operator.index(address), (), (), 1)
    )


def place(address: Address, offset: int, device: Device, *, written: bool) -> Place:
    """One end of a copy. An array must be where the caller says that it is, and be one run of bytes."""

    def refuse(problem: str) -> MappingError:
        side = "destination" if written else "source"
        return MappingError(f"{callers_line()}: cannot copy: the {side} {problem}.")

    offset = operator.index(offset)
    if isinstance(address, np.ndarray):
        if not device.shares_memory:
            raise refuse(
                f"is an array on the host, but its device is given as {device.number}. "
                f"Give omp.get_initial_device(), or pass omp.get_mapped_ptr(array, {device.number})"
            )
        if address.dtype.hasobject or (written and not address.flags.writeable):
            raise refuse("holds Python objects" if address.dtype.hasobject else "is read-only")
        base = view_of(address).address
    elif isinstance(address, DeviceArray):
        if address._device is not device:
            raise refuse(f"is on device {address.device_num}, but its device is given as {device.number}")
        base = int(address)
    else:
        return Place(device, operator.index(address), offset)
    view = host_view(address)
    footprint = view.footprint()
    if footprint and (len(footprint.axes) > 1 or footprint.start != view.address):
        raise refuse(f"is not contiguous: it has shape {view.shape} and strides {view.strides}")
    return Place(device, base, offset, footprint.nbytes if footprint else 0)
