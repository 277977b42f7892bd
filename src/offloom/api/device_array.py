"""Arrays in a device's memory: raw memory with a type, and what `use_device_ptr` and its like give."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from offloom.api import checking
from offloom.api.arrays import adopted, named_arrays, view_of
from offloom.directives.model import DataItem
from offloom.errors import MappingError
from offloom.frontend.inputs import dlpack
from offloom.frontend.inputs.captures import AnyArray
from offloom.frontend.inputs.foreign import Alias, GpuArray, alias_of, way_to_host
from offloom.frontend.markers import DeviceMemory
from offloom.location import Location, callers_line
from offloom.runtime import devices, memory, ordering, tasks
from offloom.runtime.devices import Device
from offloom.runtime.present import Item
from offloom.runtime.views import View
from offloom.tracebacks import entry

_DEVICE_TYPES = {"nvidia": dlpack.DeviceType.CUDA, "amd": dlpack.DeviceType.ROCM}


# The copies on GPUs that other libraries have taken, until the constructs that named them end.
lent: "set[_Copy]" = set()


class DeviceArray(DeviceMemory):
    """Device memory as a typed array, which a region uses in place. `int()` gives the address of element 0.

    It does not own the memory. `strides` are in bytes, and default to C order. `device` is an OpenMP
    device number, and is needed only for memory that another library allocated.
    """

    @entry
    def __init__(
        self,
        address: SupportsIndex,
        shape: int | Sequence[int],
        dtype: DTypeLike,
        *,
        strides: Sequence[int] | None = None,
        device: int | None = None,
    ) -> None:
        start, where = operator.index(address), callers_line()
        like = np.broadcast_to(np.empty((), dtype), shape)  # NumPy checks both
        if strides is None:
            strides = dlpack.c_strides(like.shape, like.itemsize)
        if like.dtype.hasobject or len(strides) != like.ndim:
            raise ValueError(
                "A DeviceArray needs a dtype without Python objects, and one stride for each axis."
            )
        view = View(start, like.shape, tuple(map(operator.index, strides)), like.itemsize)
        owner = memory.device_of(start, None if device is None else operator.index(device), where)
        self._describe(view, like.dtype, owner, where)
        self._block = memory.checked_block(owner, view, where)

    def _describe(self, view: View, dtype: np.dtype[Any], device: Device, where: str) -> None:
        self.shape, self.strides, self.itemsize = view.shape, view.strides, view.itemsize
        self.dtype, self.device_num = dtype, device.number
        self._view, self._device, self._where = view, device, where
        self._writeable = True
        self._is_lent = False  # to a library whose work on it may still be under way

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @entry
    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    @entry
    def __index__(self) -> int:
        if self._block and self._device.blocks.get(self._block[0]) != self._block[1]:
            raise MappingError(
                f"{callers_line()}: the memory of {self!r}, made at {self._where}, has been freed."
            )
        return self._view.address

    @entry
    def __getitem__(self, key: object) -> NoReturn:
        self._refuse()

    @entry
    def __setitem__(self, key: object, value: object) -> NoReturn:
        self._refuse()

    @entry
    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise TypeError(
            f"Python cannot reach the elements of {self!r}. Use it in a region, "
            "or copy it with omp.target_memcpy or acc.memcpy_from_device."
        )

    def __repr__(self) -> str:
        return f"<{self._view.address:#x} on device {self.device_num}: shape {self.shape}, {self.dtype}>"

    @entry
    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._device
        if device.info.code == "native":
            return int(dlpack.DeviceType.CPU), 0
        if device.kind == "plugin":
            raise BufferError(
                f"DLPack has no name for {device.name}, a plugin's GPU. Pass int() of {self!r}."
            )
        number = device.backend.number_for_others()
        if number is None:
            raise BufferError(
                f"Other libraries cannot see the device of {self!r}. Unset HIP_VISIBLE_DEVICES, or pass int() of it."
            )
        return int(_DEVICE_TYPES[device.kind]), number

    @entry
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule of the device's memory. Work that is not deferred has ended, so any stream may use it."""
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(
                f"{self!r} is only lent in place. Copy it with 'target update' or target_memcpy."
            )
        address = self._lend(is_awaited=stream != dlpack.NO_STREAM)
        return dlpack.capsule_of(self._alias(address), device, max_version)

    @property
    @entry
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._device.kind != "nvidia":
            raise AttributeError(f"{self!r} is not on an NVIDIA GPU. Use DLPack for it.")
        address, is_plain = (
            self._lend(is_awaited=True),
            self.strides == dlpack.c_strides(self.shape, self.itemsize),
        )
        return {
            "version": 3,
            "data": (address if self.size else 0, not self._writeable),
            "shape": self.shape,
            "strides": None if is_plain else self.strides,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "stream": None,
        }

    def _lend(self, *, is_awaited: bool) -> int:
        """The address, once the copy that fills the memory has been made."""
        address = int(self)
        if not (self._device.shares_memory or ordering.is_quiet()):
            tasks.wait(ordering.uses(filter(None, [self._device.table.mapping_at(address)])))
        self._is_lent |= is_awaited
        checking.given_out(address)
        return address

    def _await_others(self) -> None:
        """Returns when what other libraries were doing to the memory is done."""
        if self._is_lent:
            self._device.backend.wait_for_others()

    def _alias(self, address: int | None = None) -> Alias:
        view = self._view if address is None else self._view._replace(address=address)
        return alias_of(self, view, self.dtype, self._writeable)

    def _item(self, view: View) -> Item | None:
        """What a region that uses it must hold in the present table."""
        return None

    def _fix(self, name: str, openacc: bool) -> str:
        """For a construct on another device."""
        return f"Run it on device {self.device_num}, or copy the data."


class _Copy(DeviceArray):
    """A mapped array's copy. Its view is the host's, and its address lasts as long as the mapping."""

    @entry
    def __init__(self, view: View, dtype: np.dtype[Any], device: Device, mapped: Item, where: str) -> None:
        self._describe(view, dtype, device, where)
        self._mapped, self._writeable = mapped, not mapped.readonly
        self._is_named = True  # by a construct that has not ended

    @entry
    def __index__(self) -> int:
        # Looked up each time, so that an address cannot outlive its mapping unnoticed.
        address = self._device.table.translate(self._mapped, self._where)
        if address is None:
            name = self._mapped.name
            clause = f"copyin({name})" if self._mapped.openacc else f"map(to: {name})"
            raise MappingError(
                f"{self._where}: '{name}' has no address on device {self.device_num}, as it is not mapped there.\n"
                f"Add {clause} or another map of it, and use the address while that lasts."
            )
        return address + self._view.address - self._mapped.view.address

    def _lend(self, *, is_awaited: bool) -> int:
        address = super()._lend(is_awaited=is_awaited)
        if self._is_lent and self._is_named and self._device.kind in _DEVICE_TYPES:
            lent.add(self)
        return address

    def _item(self, view: View) -> Item | None:
        return self._mapped._replace(view=view, present=True)

    def _refuse(self) -> NoReturn:
        standard = "acc" if self._mapped.openacc else "omp"
        raise TypeError(
            f"'{self._mapped.name}' stands for its copy on device {self.device_num} (since {self._where}), whose "
            f"elements Python cannot reach. To keep the host's array as well, write: with {standard}(...) as on_device:"
        )

    def __repr__(self) -> str:
        return f"<'{self._mapped.name}' on device {self.device_num}: shape {self.shape}, {self.dtype}>"


def await_borrowers(items: Sequence[Item]) -> None:
    """Waits for other libraries' work on the copies of these host arrays."""
    for copy in list(lent):
        if any(item.view.overlaps(copy._view) for item in items):
            copy._await_others()


def take_back(copies: Sequence[object]) -> None:
    """Ends what `on_device` began, once other libraries' work on its results has ended."""
    own = [copy for copy in copies if isinstance(copy, _Copy)]
    lent.difference_update(own)
    for copy in own:
        copy._is_named = False
    for copy in own:
        copy._await_others()


class Borrowed(DeviceArray):
    """Another library's array on a GPU, for one construct or routine. `name` is for messages."""

    def __init__(self, array: GpuArray, name: str, where: str, wanted: Device | None = None) -> None:
        is_empty = 0 in array.view.shape  # it has no memory, so any device will do
        device = (wanted or devices.select(None, where)) if is_empty else _holder(array, name, where)
        self._describe(array.view, array.dtype, device, where)
        self._array, self._writeable, self._block = array, array.writeable, None

    def _await_others(self) -> None:
        for stream in self._array.streams if self.size else ():
            self._device.backend.wait_for_others(stream)

    def _fix(self, name: str, openacc: bool) -> str:
        alike = [device for device in devices.devices() if device.kind == self._device.kind]
        type_ = "radeon" if self._device.kind == "amd" else self._device.kind
        choice = (
            f"acc.set_device_num({alike.index(self._device)}, acc.device_{type_})"
            if openacc
            else f"'target device({self.device_num})'"
        )
        return f"Run it there with {choice}, or pass {way_to_host(self._array.source, name)}."


def _holder(array: GpuArray, name: str, where: str) -> Device:
    """The library's number for a GPU is not ours: we leave some out, and count two vendors' together."""
    alike = [device for device in devices.devices() if device.kind == array.kind]
    for device in alike:
        backend = device.backend
        if (
            backend.owns(array.view.address)
            if array.number is None
            else backend.number_for_others() == array.number
        ):
            return device
    interface = "CUDA" if array.kind == "nvidia" else "HIP"
    place = f"a {interface} device" if array.number is None else f"{interface} device {array.number}"
    problem = f"is on {place}, which is not one of offloom's devices"
    if alike and array.number is None:
        problem = f"is at {array.view.address:#x}, which is not memory of any of offloom's devices"
    raise MappingError(
        f"{where}: '{name}' {problem}. Run `offloom doctor` to see why, or pass {way_to_host(array.source, name)}."
    )


def usable(memory: DeviceMemory, name: str, device: Device, location: Location, openacc: bool) -> DeviceArray:
    """The array, once it is known to be on the device, and other libraries' work on it has ended."""
    array = Borrowed(memory, name, str(location), device) if isinstance(memory, GpuArray) else memory
    assert isinstance(array, DeviceArray)
    if device is not array._device:
        here = "the host" if device.is_host else f"device {device.number}"
        message = f"'{name}' is on device {array.device_num}, but this construct runs on {here}."
        raise MappingError(location.describe(f"{message} {array._fix(name, openacc)}"))
    int(array)
    array._await_others()
    return array


def check_pointer(
    clause: DataItem, value: Any, key: tuple[Any] | None, device: Device, location: Location
) -> None:
    """Checks an item of `deviceptr`, `is_device_ptr` or `has_device_addr`."""
    if key is not None and isinstance(value, list | tuple | dict):
        value = value[key[0]]
    array = adopted(value, f"the array '{clause.variable}'", location)
    if isinstance(array, DeviceMemory):
        usable(array, clause.variable, device, location, clause.openacc)
    elif not (
        isinstance(value, int | np.integer) or (isinstance(array, np.ndarray) and device.shares_memory)
    ):
        fix = "'host_data use_device'" if clause.openacc else "'target data use_device_addr'"
        message = (
            f"'{clause.variable}' is a {type(value).__name__} on the host, and not memory of device {device.number}. "
            f"Map it instead, or give an offloom.DeviceArray, as {fix} does."
        )
        raise MappingError(location.describe(message))


def on_device(
    clause: DataItem,
    value: Any,
    key: tuple[Any] | None,
    device: Device,
    location: Location,
    whole: bool,
    if_present: bool,
) -> object:
    """The device's side of one item of the clause. With `whole`, of the array that the item is a section of."""
    if key is not None and isinstance(value, list | tuple | dict) and not whole:
        value, key = value[key[0]], None
    given, value = value, adopted(value, f"the array '{clause.variable}'", location, lasting=True)
    if isinstance(value, GpuArray):
        usable(value, clause.variable, device, location, clause.openacc)
        return given if whole or key is None else given[key[0]]
    if isinstance(value, np.ndarray):
        [named] = named_arrays(clause, value, key, location)
        mapped = named.item._replace(implicit=True)  # one section of it will do, as for a region
        array: AnyArray = value if whole or key is None else value[_keeping_a_view(key[0])]
        if if_present and device.table.translate(mapped, str(location)) is None:
            return given if array is value else array
        copy = _Copy(view_of(array), array.dtype, device, mapped, str(location))
        checking.given_out(int(copy))  # raises if it is absent
        return copy
    if key is None and isinstance(value, DeviceArray) and value._device is device:
        return value
    if key is None and isinstance(value, int | np.integer):
        address = device.table.lookup(View(int(value), (), (), 1))
        # OpenMP takes an address that is not mapped to be the device's already.
        if address is not None or if_present or not clause.openacc:
            return address or value
    what = repr(value) if isinstance(value, DeviceArray) else f"a {type(value).__name__}"
    message = f"'{clause.variable}' is {what}, and has no address on device {device.number}."
    raise MappingError(location.describe(f"{message} Name an array, or an integer that is a mapped address."))


def _keeping_a_view(key: Any) -> tuple[Any, ...]:
    """The same subscript, but for one element it gives an array of no dimensions and not a scalar."""
    keys = key if isinstance(key, tuple) else (key,)
    return keys if any(part is Ellipsis for part in keys) else (*keys, ...)
