"""`omp`: OpenMP's directives as calls, and its routines as attributes."""

import operator
import os
import time
from collections.abc import Callable
from typing import Final, TypeVar

from offloom.api import addresses
from offloom.api.addresses import Address
from offloom.api.standard import Standard
from offloom.directives import openmp
from offloom.directives.model import Construct
from offloom.frontend.markers import QUERIES
from offloom.location import callers_line
from offloom.runtime import devices, memory
from offloom.runtime.settings import settings

F = TypeVar("F", bound=Callable[..., object])


def _in_regions_too(routine: F) -> F:
    QUERIES[routine] = routine.__name__.removeprefix("get_")
    return routine


class OpenMP(Standard):
    initial_device: Final = devices.INITIAL_DEVICE
    invalid_device: Final = devices.INVALID_DEVICE

    def _parse(self, text: str) -> Construct:
        return openmp.parse(text)

    def __repr__(self) -> str:
        return "offloom.omp"

    @staticmethod
    def get_num_devices() -> int:
        """The number of devices, not counting the host."""
        return len(devices.devices())

    @staticmethod
    def get_initial_device() -> int:
        """The host's device number."""
        return devices.host().number

    @staticmethod
    def get_default_device() -> int:
        """The device for this thread's constructs that name none."""
        return devices.default_device()

    @staticmethod
    def set_default_device(device_num: int) -> None:
        devices.set_default_device(operator.index(device_num))

    @staticmethod
    @_in_regions_too
    def get_device_num() -> int:
        """The number of the device that runs the caller."""
        return devices.host().number

    @staticmethod
    @_in_regions_too
    def is_initial_device() -> bool:
        """Whether the caller runs on the host."""
        return True

    @staticmethod
    @_in_regions_too
    def get_num_teams() -> int:
        return 1

    @staticmethod
    @_in_regions_too
    def get_team_num() -> int:
        return 0

    @staticmethod
    @_in_regions_too
    def get_num_threads() -> int:
        """The number of threads in the caller's team."""
        return 1

    @staticmethod
    @_in_regions_too
    def get_thread_num() -> int:
        """The caller's number in its team."""
        return 0

    @staticmethod
    def get_max_threads() -> int:
        """The number of threads of a host `parallel` with no `num_threads`."""
        return settings().host_threads

    @staticmethod
    def get_num_procs() -> int:
        return len(os.sched_getaffinity(0))

    @staticmethod
    def get_wtime() -> float:
        """Seconds since some fixed moment."""
        return time.perf_counter()

    @staticmethod
    def target_is_present(ptr: Address, device_num: int) -> bool:
        """Whether all of an array's elements, or the byte at an address, are mapped on the device."""
        return _device(device_num).table.lookup(addresses.host_view(ptr)) is not None

    @staticmethod
    def get_mapped_ptr(ptr: Address, device_num: int) -> int:
        """The address of the device's copy, or 0 if there is none."""
        return _device(device_num).table.lookup(addresses.host_view(ptr)) or 0

    @staticmethod
    def target_alloc(size: int, device_num: int) -> int:
        """The address of `size` new bytes on the device, or 0 for none."""
        return memory.allocate(_device(device_num), operator.index(size), callers_line())

    @staticmethod
    def target_free(device_ptr: int, device_num: int) -> None:
        """Frees what `target_alloc` gave."""
        memory.free(_device(device_num), operator.index(device_ptr), callers_line())

    @staticmethod
    def target_memcpy(
        dst: Address,
        src: Address,
        length: int,
        dst_offset: int,
        src_offset: int,
        dst_device_num: int,
        src_device_num: int,
    ) -> int:
        """Copies `length` bytes between any two devices, the host included. Gives 0, as a failure raises."""
        target = addresses.place(dst, dst_offset, _device(dst_device_num), written=True)
        source = addresses.place(src, src_offset, _device(src_device_num), written=False)
        memory.copy(target, source, operator.index(length), callers_line())
        return 0


def _device(number: int) -> devices.Device:
    return devices.exactly(operator.index(number))


omp = OpenMP()
