"""NVIDIA GPUs, through the driver API."""

import ctypes
import os
from ctypes import c_int, c_size_t, c_void_p
from typing import Any, NoReturn

from offloom.errors import DeviceError, ImageError, LaunchError
from offloom.plugins import cuda_driver as cu
from offloom.plugins import cuda_staging
from offloom.plugins.base import Backend, Calls, Cause, DeviceInfo, Function, OutOfMemoryError, Verdict
from offloom.plugins.cuda_driver import Attribute, Driver, DriverError, Status
from offloom.plugins.locks import fork_safe_lock
from offloom.plugins.streams import current

_OLDEST_CAPABILITY = (5, 0)
_JIT_LOG_NBYTES = 8192
_JIT_LOG_LINES = 8

_AFTER_FORK = "CUDA does not survive fork. Use the 'spawn' start method, or fork before first using a device."

_CONTROL_FILE = "/dev/nvidiactl"
_DRIVER = "NVIDIA driver"
_NO_DEVICE = Verdict("absent", "nvidia", _DRIVER, "no-device", "it lists no GPU.")

# What a failure of cuInit means: (cause, fix, command).
_START_FAILURES: dict[int, tuple[Cause, str, str]] = {
    Status.NOT_INITIALIZED: ("forked", _AFTER_FORK, ""),
    Status.STUB_LIBRARY: (
        "stub-library",
        "Remove the toolkit's 'stubs' folder from LD_LIBRARY_PATH.",
        """export LD_LIBRARY_PATH=$(echo "$LD_LIBRARY_PATH" | tr : '\\n' | grep -v /stubs | paste -sd:)""",
    ),
    Status.SYSTEM_NOT_READY: (
        "not-ready",
        "Check that the driver's daemons, such as nvidia-fabricmanager, are running.",
        "systemctl status nvidia-fabricmanager",
    ),
    Status.SYSTEM_DRIVER_MISMATCH: (
        "driver-mismatch",
        "The library and the kernel module differ: reboot after a driver update, or compare their versions.",
        "cat /proc/driver/nvidia/version; ls -l $(ldconfig -p | grep -o '/.*libcuda.so.1')",
    ),
    Status.COMPAT_NOT_SUPPORTED_ON_DEVICE: (
        "driver-mismatch",
        "Remove the 'compat' libcuda from the library path.",
        "",
    ),
}

_IMAGE_ADVICE: dict[int, str] = {
    Status.INVALID_IMAGE: "",
    Status.INVALID_PTX: "",
    Status.NOT_FOUND: "",
    Status.NO_BINARY_FOR_GPU: "Rebuild it for this GPU.",
    Status.JIT_COMPILER_NOT_FOUND: "Install the driver's libnvidia-ptxjitcompiler.",
    Status.UNSUPPORTED_PTX_VERSION: "Update the driver, or rebuild for an older PTX version.",
    Status.JIT_COMPILATION_DISABLED: "Unset CUDA_DISABLE_PTX_JIT.",
}

# After one of these the context is beyond repair.
_STICKY = frozenset(
    {
        Status.ECC_UNCORRECTABLE,
        Status.CONTAINED,
        Status.ILLEGAL_ADDRESS,
        Status.LAUNCH_TIMEOUT,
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


def discover() -> list[Verdict]:
    """Judge each GPU. A driver that starts and then fails is a DeviceError, never an empty list."""
    try:
        driver = Driver()
        driver.call("cuInit", 0)
    except OSError as error:
        if str(error).startswith(f"{cu.LIBRARY}: cannot open shared object file: No such file"):
            return [Verdict("absent", "nvidia", _DRIVER, "no-library", f"{cu.LIBRARY} is not installed.")]
        return [_failed(str(error), "broken-library", "Reinstall the driver.")]
    except AttributeError as error:
        return [_failed(str(error), "old-library", "Update the driver.")]
    except DriverError as error:
        return [_explain_start(error)]
    try:
        version = driver.get("cuDriverGetVersion")
        count = driver.get("cuDeviceGetCount")
        return [_judge(driver, ordinal, version) for ordinal in range(count)] or [_NO_DEVICE]
    except DriverError as error:
        raise DeviceError(
            f"Cannot list the NVIDIA GPUs: the driver started, but {error}.\n"
            "Check nvidia-smi, or set OMP_TARGET_OFFLOAD=disabled to run on the host."
        ) from None


def _failed(what: str, cause: Cause, fix: str, command: str = "") -> Verdict:
    return Verdict("failed", "nvidia", _DRIVER, cause, f"{what}.", fix, command)


def _explain_start(error: DriverError) -> Verdict:
    if error.status in _START_FAILURES:
        return _failed(str(error), *_START_FAILURES[error.status])
    # The driver has no status for this, and may even say that there is no device.
    if os.path.exists(_CONTROL_FILE) and not os.access(_CONTROL_FILE, os.R_OK | os.W_OK):
        return _failed(
            f"{error}, and this user may not open {_CONTROL_FILE}",
            "no-permission",
            "Join the group that owns it, and log in again.",
            f"sudo usermod -aG $(stat -c %G {_CONTROL_FILE}) $USER",
        )
    if error.status == Status.NO_DEVICE:
        return _NO_DEVICE
    return _failed(str(error), "start-failed", "See what nvidia-smi says.", "nvidia-smi")


def _judge(driver: Driver, ordinal: int, version: int) -> Verdict:
    device = driver.get("cuDeviceGet", ordinal)
    buffer = ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", buffer, len(buffer), device)
    name = buffer.value.decode(errors="replace")

    def attribute(which: Attribute) -> int:
        return driver.get("cuDeviceGetAttribute", which, device)

    def passed_over(cause: Cause, reason: str, fix: str = "", command: str = "", isa: str = "") -> Verdict:
        return Verdict("passed over", "nvidia", name, cause, reason, fix, command, ordinal, isa)

    try:
        capability = (
            attribute(Attribute.COMPUTE_CAPABILITY_MAJOR),
            attribute(Attribute.COMPUTE_CAPABILITY_MINOR),
        )
    except DriverError as error:
        reason = f"its ISA cannot be read: {error}."
        return passed_over("unreadable-isa", reason, "See what nvidia-smi says.", "nvidia-smi")
    isa = _isa(capability)
    if capability < _OLDEST_CAPABILITY:
        reason = f"it is {isa}, and {_isa(_OLDEST_CAPABILITY)} is the oldest supported."
        return passed_over("unsupported-isa", reason, isa=isa)
    if attribute(Attribute.COMPUTE_MODE) == cu.CU_COMPUTEMODE_PROHIBITED:
        reason, fix = "its compute mode is 'prohibited'.", "Have the mode set to 'default'."
        return passed_over("prohibited", reason, fix, "sudo nvidia-smi -c DEFAULT", isa)
    info = DeviceInfo(
        kind="nvidia",
        name=name,
        isa=isa,
        ordinal=ordinal,
        compute_units=attribute(Attribute.MULTIPROCESSOR_COUNT),
        warp_size=attribute(Attribute.WARP_SIZE),
        max_threads=attribute(Attribute.MAX_THREADS_PER_BLOCK),
        memory_nbytes=driver.get("cuDeviceTotalMem_v2", device),
        driver_version=version,
        integrated=bool(attribute(Attribute.INTEGRATED)),
        uuid=_uuid(driver, device),
        unified_address=bool(attribute(Attribute.UNIFIED_ADDRESSING)),
        unified_shared_memory=bool(attribute(Attribute.PAGEABLE_MEMORY_ACCESS)),
    )
    return Verdict.usable(CudaBackend(info, _Context(driver, device, info), attribute(Attribute.MAX_PITCH)))


def _uuid(driver: Driver, device: int) -> str:
    if not driver.has("cuDeviceGetUuid_v2"):
        return ""
    raw = ctypes.create_string_buffer(cu.UUID_NBYTES)
    driver.call("cuDeviceGetUuid_v2", raw, device)
    digits = raw.raw.hex()
    return "-".join(["GPU", digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]])


def _isa(capability: tuple[int, int]) -> str:
    return f"sm_{capability[0]}{capability[1]}"


def _launch_extra(arguments: bytes | ctypes.c_char_p, nbytes: int) -> cu.LaunchExtra:
    size = ctypes.pointer(c_size_t(nbytes))
    return cu.LaunchExtra(cu.CU_LAUNCH_PARAM_BUFFER_POINTER, arguments, cu.CU_LAUNCH_PARAM_BUFFER_SIZE, size)


class _Context:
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
        if self.lost:
            reason = self._fault or f"this process was forked after its parent opened the GPU.\n{_AFTER_FORK}"
            raise DeviceError(f"{self.label} cannot be used: {reason}")
        try:
            if current.number not in self._streams:
                self._open()
            self._driver.call("cuCtxPushCurrent_v2", self._handle)
        except DriverError as error:
            self._raise(error)
        return self._driver

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._driver.call("cuCtxPopCurrent_v2", cu.Handle())
        except DriverError as later:
            error = error or later
        if isinstance(error, DriverError):
            self._raise(error)

    def around(self, calls: list[tuple[Any, ...]], buffer: int, alive: object) -> Calls:
        """Put calls inside the context. Each is a function's name and its arguments."""
        driver, popped = self._driver, cu.Handle()
        calls = [
            ("cuCtxPushCurrent_v2", self._handle),
            *calls,
            ("cuCtxPopCurrent_v2", ctypes.addressof(popped)),
        ]

        def fail(step: int, status: int) -> NoReturn:
            self._raise(driver.error(calls[step][0], status))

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
                self._driver.call("cuCtxPopCurrent_v2", cu.Handle())

    def _raise(self, error: DriverError) -> NoReturn:
        if error.status in _STICKY:
            advice = (
                "The GPU faulted, most likely in an earlier kernel, and is lost until the process restarts."
            )
            self._fault = f"{error}.\n{advice}"
            raise DeviceError(f"{self.label}: {self._fault}") from None
        raise DeviceError(f"{self.label}: {error}.") from None


class CudaBackend(Backend):
    def __init__(self, info: DeviceInfo, context: _Context, max_pitch: int) -> None:
        self.info = info
        self._context = context
        self._max_pitch = max_pitch
        self._staging = cuda_staging.Staging(context)
        self._modules: dict[bytes, int] = {}
        self._idle_events: list[tuple[int, int]] = []

    def allocate(self, nbytes: int) -> int:
        if nbytes <= self.info.memory_nbytes:  # which also keeps it within a size_t
            with self._context as driver:
                try:
                    return driver.get("cuMemAlloc_v2", nbytes)
                except DriverError as error:
                    if error.status != Status.OUT_OF_MEMORY:
                        raise
        raise OutOfMemoryError(f"{self._context.label}: cuMemAlloc_v2 has no room for {nbytes} bytes.")

    def free(self, address: int) -> None:
        # Memory goes with its context, and the loss of that has been reported or is not this process's.
        if not self._context.lost:
            with self._context as driver:
                driver.call("cuStreamSynchronize", self._context.stream)
                driver.call("cuMemFree_v2", address)

    def recycle(self, address: int, nbytes: int) -> None:
        if self._context.lost:
            self.wait()  # raises, as a new allocation would

    def available_nbytes(self) -> int:
        with self._context as driver:
            return driver.get("cuMemGetInfo_v2", c_size_t())

    def copy_to_device(self, target: int, source: int, nbytes: int, rows: int = 1, pitch: int = 0) -> None:
        self._copy(target, source, nbytes, rows, pitch, to_device=True)

    def copy_to_host(self, target: int, source: int, nbytes: int, rows: int = 1, pitch: int = 0) -> None:
        self._copy(target, source, nbytes, rows, pitch, to_device=False)

    def load(self, image: bytes | int, name: str) -> Function:
        if not isinstance(image, bytes):
            raise ImageError(f"Cannot load '{name}' on {self._context.label}: it is code for the CPU.")
        log = ctypes.create_string_buffer(_JIT_LOG_NBYTES)
        with self._context as driver:
            try:
                if image not in self._modules:
                    options = (c_int * 2)(cu.CU_JIT_ERROR_LOG_BUFFER, cu.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
                    values = (c_void_p * 2)(ctypes.addressof(log), len(log))
                    # PTX must end in a NUL, which CPython keeps after the contents of every bytes object.
                    self._modules[image] = driver.get("cuModuleLoadDataEx", image, 2, options, values)
                handle = driver.get("cuModuleGetFunction", self._modules[image], name.encode())
            except DriverError as error:
                if error.status not in _IMAGE_ADVICE:
                    raise
                lines = [
                    f"Cannot load '{name}' on {self._context.label}: {error}.",
                    *log.value.decode(errors="replace").splitlines()[:_JIT_LOG_LINES],
                    _IMAGE_ADVICE[error.status],
                ]
                raise ImageError("\n".join(filter(None, lines))) from None
            limit = driver.get("cuFuncGetAttribute", cu.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle)
        return Function(handle, limit)

    def resident_teams(self, function: Function, threads: int) -> int:
        with self._context as driver:
            each = driver.get("cuOccupancyMaxActiveBlocksPerMultiprocessor", function.handle, threads, 0)
        return each * self.info.compute_units

    def launch(self, function: Function, arguments: bytes, teams: int, threads: int) -> None:
        *parameters, extra = self._parameters(function, arguments, teams, threads)
        with self._context as driver:
            driver.call("cuLaunchKernel", *parameters, self._context.stream, None, extra)

    def launch_timed(self, function: Function, arguments: bytes, teams: int, threads: int) -> float:
        *parameters, extra = self._parameters(function, arguments, teams, threads)
        milliseconds = ctypes.c_float()
        with self._context as driver:
            try:
                start, end = self._idle_events.pop()
            except IndexError:
                start, end = driver.get("cuEventCreate", 0), driver.get("cuEventCreate", 0)
            try:
                stream = self._context.stream
                driver.call("cuEventRecord", start, stream)
                driver.call("cuLaunchKernel", *parameters, stream, None, extra)
                driver.call("cuEventRecord", end, stream)
                driver.call("cuEventSynchronize", end)
                driver.call("cuEventElapsedTime", milliseconds, start, end)
            finally:
                self._idle_events.append((start, end))
        return milliseconds.value / 1000

    def _parameters(self, function: Function, arguments: bytes, teams: int, threads: int) -> tuple[Any, ...]:
        """Return those of cuLaunchKernel that precede the stream, and its last."""
        if not (0 < teams < 2**31 and 0 < threads <= function.max_threads):
            raise LaunchError(
                f"Cannot launch {teams} teams of {threads} threads on {self._context.label}: "
                f"this kernel can have 1 to {2**31 - 1} teams of 1 to {function.max_threads}."
            )
        extra = ctypes.byref(_launch_extra(arguments, len(arguments))) if arguments else None
        return function.handle, teams, 1, 1, threads, 1, 1, 0, extra

    def calls(
        self, function: Function, size: int, teams: int, threads: int, target: int, source: int, nbytes: int
    ) -> Calls:
        buffer = ctypes.create_string_buffer(size)
        extra = _launch_extra(ctypes.cast(buffer, ctypes.c_char_p), size)
        with self._context:
            stream = self._context.stream
        calls = [
            (
                "cuLaunchKernel",
                function.handle,
                teams,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                0,
                ctypes.addressof(extra),
            ),
            *([("cuMemcpyDtoHAsync_v2", target, source, nbytes, stream)] if nbytes else []),
            ("cuStreamSynchronize", stream),
        ]
        return self._context.around(calls, ctypes.addressof(buffer), (buffer, extra))

    def wait(self) -> None:
        with self._context as driver:
            driver.call("cuStreamSynchronize", self._context.stream)

    def wait_for_others(self, stream: int | None = None) -> None:
        with self._context as driver:
            if stream is None:
                driver.call("cuCtxSynchronize")
            else:
                driver.call("cuStreamSynchronize", stream)

    def owns(self, address: int) -> bool:
        return self._context.ordinal_at(address) == self.info.ordinal

    def _copy(self, target: int, source: int, nbytes: int, rows: int, pitch: int, *, to_device: bool) -> None:
        if rows == 1 and nbytes >= cuda_staging.LEAST_NBYTES:
            self.wait()
            if self._staging.copy(target, source, nbytes, to_device):
                return
        with self._context as driver:
            stream = self._context.stream
            try:
                if rows > 1 and pitch <= self._max_pitch:
                    shape = cu.Memcpy2D(srcPitch=pitch, dstPitch=pitch, WidthInBytes=nbytes, Height=rows)
                    if to_device:
                        shape.srcMemoryType, shape.srcHost = cu.CU_MEMORYTYPE_HOST, source
                        shape.dstMemoryType, shape.dstDevice = cu.CU_MEMORYTYPE_DEVICE, target
                    else:
                        shape.srcMemoryType, shape.srcDevice = cu.CU_MEMORYTYPE_DEVICE, source
                        shape.dstMemoryType, shape.dstHost = cu.CU_MEMORYTYPE_HOST, target
                    driver.call("cuMemcpy2DAsync_v2", shape, stream)
                else:
                    linear = "cuMemcpyHtoDAsync_v2" if to_device else "cuMemcpyDtoHAsync_v2"
                    for row in range(rows):
                        driver.call(linear, target + row * pitch, source + row * pitch, nbytes, stream)
            finally:
                # If the host's side is pinned, the driver goes on using it after the call.
                driver.call("cuStreamSynchronize", stream)
