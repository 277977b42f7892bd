"""An NVIDIA GPU's context and streams, and what a failed call does to them."""

import contextlib
import ctypes
import os
from ctypes import c_int
from typing import Any, NoReturn

from offloom.errors import DeviceError
from offloom.plugins import cuda_driver as cu
from offloom.plugins.base import Calls, DeviceInfo, DriverError, OutOfMemoryError
from offloom.plugins.cuda_driver import AFTER_FORK, Driver, Status
from offloom.plugins.locks import fork_safe_lock
from offloom.plugins.streams import current

# After one of these the context is beyond repair.
_STICKY = frozenset(
    {
        Status.ECC_UNCORRECTABLE,
        Status.CONTAINED,
        Status.ILLEGAL_ADDRESS,
        Status.LAUNCH_TIMEOUT,
        Status.CONTEXT_IS_DESTROYED,
        Status.ASSERT,
        Status.HARDWARE_STACK_ERROR,
        Status.ILLEGAL_INSTRUCTION,
        Status.MISALIGNED_ADDRESS,
        Status.INVALID_ADDRESS_SPACE,
        Status.INVALID_PC,
        Status.LAUNCH_FAILED,
        Status.TENSOR_MEMORY_LEAK,
        Status.MPS_CLIENT_TERMINATED,
        Status.EXTERNAL_DEVICE,
    }
)

_FAULTED = "The GPU faulted, most likely in an earlier kernel"

_ADVICE: dict[int, str] = {
    Status.OUT_OF_MEMORY: "The driver needs memory of its own. Free some, or see in nvidia-smi who else has it.",
    Status.DEVICE_UNAVAILABLE: "Another process may have the GPU in exclusive mode: see nvidia-smi.",
}


class Context:
    """A device's primary context, current for this thread inside `with`, and the streams that order its work.

    It is pushed and popped every time: PyTorch and CuPy take their device from whatever is current.
    It is never released, as that at exit would race with the driver's own shutdown.
    """

    def __init__(self, driver: Driver, device: int, info: DeviceInfo) -> None:
        self.label = f"{info.name} (CUDA device {info.ordinal}, {info.isa})"
        self._streams: dict[int, int] = {}
        self._driver = driver
        self._device = device
        self._handle = 0
        self._lock = fork_safe_lock()
        self._pid = os.getpid()
        self._fault = ""

    @property
    def lost(self) -> bool:
        return bool(self._fault) or os.getpid() != self._pid

    @property
    def stream(self) -> int:
        return self._streams[current.number]

    def __enter__(self) -> Driver:
        self.check()
        try:
            if current.number not in self._streams:
                self._open()
            self._driver.call("cuCtxPushCurrent_v2", self._handle)
        except DriverError as error:
            self._raise(error)
        return self._driver

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._pop()
        except DriverError as later:
            error = error or later
        if isinstance(error, DriverError):
            self._raise(error)

    def check(self) -> None:
        if self.lost:
            reason = self._fault or f"this process was forked after its parent opened the GPU.\n{AFTER_FORK}"
            raise DeviceError(f"{self.label} cannot be used: {reason}")

    def around(self, calls: list[tuple[Any, ...]], buffer: int, alive: object) -> Calls:
        """Put calls inside the context. Each is a function's name and its arguments."""
        driver, popped = self._driver, cu.Handle()
        calls = [
            ("cuCtxPushCurrent_v2", self._handle),
            *calls,
            ("cuCtxPopCurrent_v2", ctypes.addressof(popped)),
        ]

        def fail(step: int, status: int) -> NoReturn:
            error = driver.error(calls[step][0], status)
            if step == len(calls) - 1:
                self._pop_again(error)
            self._raise(error)

        return Calls(
            [(driver.address(name), *words) for name, *words in calls], buffer, fail, (alive, popped)
        )

    def ordinal_at(self, address: int) -> int | None:
        """Return the GPU that holds an address. This needs no context, so it opens none."""
        ordinal, which = c_int(), cu.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            self._driver.call("cuPointerGetAttribute", ctypes.byref(ordinal), which, address)
        except DriverError as error:
            if error.status != Status.INVALID_VALUE:
                self._raise(error)
            return None
        return ordinal.value

    def _open(self) -> None:
        with self._lock:
            self._handle = self._handle or self._driver.get("cuDevicePrimaryCtxRetain", self._device)
            self._driver.call("cuCtxPushCurrent_v2", self._handle)
            try:
                if current.number not in self._streams:
                    stream = self._driver.get("cuStreamCreate", cu.CU_STREAM_NON_BLOCKING)
                    self._streams[current.number] = stream
            finally:
                self._pop()

    def _pop(self) -> None:
        try:
            self._driver.call("cuCtxPopCurrent_v2", cu.Handle())
        except DriverError as error:
            self._pop_again(error)
            raise

    def _pop_again(self, error: DriverError) -> None:
        """A kernel's fault may be reported by a call that has worked. Any other leaves our context current."""
        if error.status not in _STICKY:
            with contextlib.suppress(DriverError):
                self._driver.call("cuCtxPopCurrent_v2", cu.Handle())

    def _raise(self, error: DriverError) -> NoReturn:
        if error.status not in _STICKY:
            try:
                self._drain()
            except DriverError as later:
                self._lose(f"{error}, and then {later}", later.status)
            kind = OutOfMemoryError if error.status == Status.OUT_OF_MEMORY else DeviceError
            raise kind(f"{self.label}: {error}.\n{_ADVICE.get(error.status, '')}".rstrip()) from None
        self._lose(str(error), error.status)

    def _drain(self) -> None:
        """Leave nothing running after a failure, as the caller goes on to free the memory that it uses."""
        if current.number in self._streams:
            self._driver.call("cuCtxPushCurrent_v2", self._handle)
            try:
                self._driver.call("cuStreamSynchronize", self.stream)
            finally:
                self._pop()

    def _lose(self, what: str, status: int) -> NoReturn:
        if status == Status.CONTEXT_IS_DESTROYED:
            cause = "The GPU has been reset by another library"
        else:
            cause = _FAULTED if status in _STICKY else "The GPU cannot be waited for"
        self._fault = f"{what}.\n{cause}, and is lost until the process restarts."
        raise DeviceError(f"{self.label}: {self._fault}") from None
