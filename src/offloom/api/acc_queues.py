"""OpenACC's routines for its queues, and the `_async` forms of its data routines."""

import sys
from typing import Any, Final

from offloom.api import deferral
from offloom.api.data import locate
from offloom.location import Location
from offloom.runtime import acc_devices, ordering, tasks
from offloom.runtime.devices import Device


class QueueRoutines:
    """Queues belong to the current device, and all threads share them."""

    async_noval: Final = ordering.ASYNC_NOVAL
    async_sync: Final = ordering.ASYNC_SYNC
    async_default: Final = ordering.ASYNC_DEFAULT

    @staticmethod
    def wait(wait_arg: int) -> None:
        """Returns when the queue's work has ended, or raises its error."""
        _join([wait_arg], ordering.ASYNC_SYNC)

    @staticmethod
    def wait_all() -> None:
        _join([], ordering.ASYNC_SYNC)

    @staticmethod
    def wait_async(wait_arg: int, async_arg: int) -> None:
        """Makes the second queue's later work follow what is in the first now. Python goes on."""
        _join([wait_arg], async_arg)

    @staticmethod
    def wait_all_async(async_arg: int) -> None:
        _join([], async_arg)

    @staticmethod
    def async_test(wait_arg: int) -> bool:
        """Whether the queue's work has ended. If it ended in an error, this raises that."""
        return _test([wait_arg])

    @staticmethod
    def async_test_all() -> bool:
        return _test([])

    @staticmethod
    def get_default_async() -> int:
        """The queue that this thread's `async` with no argument means."""
        return ordering.default_queue()

    @staticmethod
    def set_default_async(async_arg: int) -> None:
        number = deferral.queue_number(async_arg, _caller())
        ordering.set_default_queue(0 if async_arg == ordering.ASYNC_DEFAULT else number)


def _caller() -> Location:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return locate(frame)


def _device(location: Location) -> Device:
    return acc_devices.current(str(location))


def _join(waits: list[Any], number: Any) -> None:
    location = _caller()
    with deferral.in_queue(_device(location), number, waits, location):
        pass


def _test(numbers: list[Any]) -> bool:
    location = _caller()
    return tasks.poll(deferral.queues(_device(location), numbers, location))
