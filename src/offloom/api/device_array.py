"""What a variable stands for under `use_device_ptr` and `use_device_addr`."""

from typing import Any, NoReturn

import numpy as np

from offloom.api.arrays import named_arrays, view_of
from offloom.directives.model import DataItem
from offloom.errors import MappingError
from offloom.frontend.captures import AnyArray
from offloom.location import Location
from offloom.runtime.devices import Device
from offloom.runtime.present import Item
from offloom.runtime.views import View


class DeviceArray:
    """An array's copy on a device. `int()` gives the address of element 0, for as long as it is mapped."""

    def __init__(
        self, host_view: View, dtype: np.dtype[Any], device: Device, mapped: Item, where: str
    ) -> None:
        self.shape, self.strides, self.itemsize = host_view.shape, host_view.strides, host_view.itemsize
        self.dtype = dtype
        self.device_num = device.number
        self._host_view, self._device, self._mapped, self._where = host_view, device, mapped, where

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __index__(self) -> int:
        # Looked up each time, so that an address cannot outlive its mapping unnoticed.
        address = self._device.table.translate(self._mapped, self._where)
        if address is None:
            name = self._mapped.name
            raise MappingError(
                f"{self._where}: '{name}' has no address on device {self.device_num}, as it is not mapped there.\n"
                f"Add map(to: {name}) or another map of it, and use the address while that lasts."
            )
        return address + self._host_view.address - self._mapped.view.address

    def __getitem__(self, key: object) -> NoReturn:
        self._refuse()

    def __setitem__(self, key: object, value: object) -> NoReturn:
        self._refuse()

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise TypeError(
            f"'{self._mapped.name}' stands for its copy on device {self.device_num} (since {self._where}), whose "
            "elements Python cannot reach. To keep the host's array as well, write: with omp(...) as on_device:"
        )

    def __repr__(self) -> str:
        return f"<'{self._mapped.name}' on device {self.device_num}: shape {self.shape}, {self.dtype}>"


def on_device(
    clause: DataItem, value: Any, key: tuple[Any] | None, device: Device, location: Location, whole: bool
) -> object:
    """The device's side of one item of the clause. With `whole`, of the array that the item is a section of."""
    if key is not None and isinstance(value, list | tuple | dict) and not whole:
        value, key = value[key[0]], None
    if isinstance(value, np.ndarray):
        return _array_on_device(clause, value, key, device, location, whole)
    if key is None and isinstance(value, DeviceArray) and value._device is device:
        return value
    if key is None and isinstance(value, int | np.integer):
        # As in C, an address that is not mapped is taken to be the device's already.
        return device.table.lookup(View(int(value), (), (), 1)) or value
    what = repr(value) if isinstance(value, DeviceArray) else f"a {type(value).__name__}"
    message = f"'{clause.variable}' is {what}, and has no address on device {device.number}."
    raise MappingError(location.describe(f"{message} Name an array, or an integer that is an address."))


def _array_on_device(
    clause: DataItem, array: AnyArray, key: tuple[Any] | None, device: Device, location: Location, whole: bool
) -> DeviceArray:
    [named] = named_arrays(clause, array, key, location)
    mapped = named.item._replace(implicit=True)  # one section of it will do, as for a region
    view = view_of(array if whole or key is None else array[_keeping_a_view(key[0])])
    copy = DeviceArray(view, array.dtype, device, mapped, str(location))
    int(copy)  # raises if it is absent
    return copy


def _keeping_a_view(key: Any) -> tuple[Any, ...]:
    """The same subscript, but for one element it gives an array of no dimensions and not a scalar."""
    keys = key if isinstance(key, tuple) else (key,)
    return keys if any(part is Ellipsis for part in keys) else (*keys, ...)
