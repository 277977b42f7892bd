"""Which devices there are, and which of them a construct runs on."""

import threading
import warnings

from offloom.errors import DeviceError, FallbackWarning
from offloom.plugins import cuda, virtual
from offloom.plugins.base import Backend, OutOfMemoryError, Verdict
from offloom.plugins.host import HostBackend
from offloom.plugins.locks import fork_safe_lock
from offloom.runtime.pool import Pool, format_nbytes
from offloom.runtime.present import PresentTable, SharedTable
from offloom.runtime.settings import settings

# omp_initial_device and omp_invalid_device, with GCC's values.
INITIAL_DEVICE = -1
INVALID_DEVICE = -4


class Device:
    """A numbered device, or the host."""

    def __init__(self, number: int, backend: Backend) -> None:
        self.number = number
        self.backend = backend
        self.info = backend.info
        self.kind = backend.info.kind
        self.name = backend.info.name
        self.isa = backend.info.isa
        self.is_host = self.kind == "host"
        self.pool = Pool(backend)
        self.table = (SharedTable if backend.shares_memory else PresentTable)(number, backend, self.pool)

    def __repr__(self) -> str:
        return f"Device(number={self.number}, kind={self.kind!r}, name={self.name!r}, isa={self.isa!r})"

    def allocate(self, nbytes: int) -> int:
        """Return the address of a block of device memory that no host array corresponds to."""
        if nbytes < 0:
            raise ValueError(f"Cannot allocate {nbytes} bytes: a size cannot be negative.")
        try:
            return self.pool.allocate(nbytes)
        except OutOfMemoryError:
            raise OutOfMemoryError(
                f"Cannot allocate {format_nbytes(nbytes)} on device {self.number} ({self.name}): "
                f"{format_nbytes(self.backend.available_nbytes())} are free.\n"
                "Unmap or free what is no longer needed, or ask for less."
            ) from None

    def free(self, address: int) -> None:
        """Give back a block from `allocate`."""
        self.pool.free(address)


class _Choice(threading.local):
    """The default-device-var of one thread."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Node:
    """The outcome of discovery."""

    def __init__(self) -> None:
        self.verdicts = tuple(_discover())
        backends = [verdict.backend for verdict in self.verdicts if verdict.backend]
        backends.sort(key=lambda backend: (backend.info.kind != "nvidia", backend.info.integrated))
        self.devices = tuple(Device(number, backend) for number, backend in enumerate(backends))
        self.host = Device(len(backends), host_backend())
        self.troubles = [f"{v.subject} ({v.status}): {v.reason}" for v in self.verdicts if not v.backend]
        self.default = _Choice(_initial_default(len(backends)))
        self.warned = False

        # The numbers that need no further thought. When every GPU is out of action, 0 is the host's
        # number, but whoever asks for it most likely meant the first GPU.
        self.by_number = {INITIAL_DEVICE: self.host, **dict(enumerate(self.devices))}
        if self.devices or not self.troubles:
            self.by_number[self.host.number] = self.host


_lock = fork_safe_lock()
_node: _Node | None = None
_host_backend: Backend | None = None


def devices() -> tuple[Device, ...]:
    """Return the numbered devices, without the host."""
    return _discovered().devices


def verdicts() -> tuple[Verdict, ...]:
    """Return what discovery made of every device and driver, usable or not."""
    return _discovered().verdicts


def host() -> Device:
    """Return the host, whose number is the count of the other devices."""
    return _discovered().host


def host_backend() -> Backend:
    """Return the host's backend, without touching any driver."""
    return _host_backend or _make_host_backend()


def default_device() -> int:
    """Return the number of this thread's default device."""
    return _discovered().default.number


def set_default_device(number: int) -> None:
    """Set this thread's default device. As in OpenMP, the number is judged only when it is used."""
    _discovered().default.number = number


def select(number: int | None, location: str) -> Device:
    """Return the device for the construct at `location`. None asks for the default."""
    node = _node or _discovered()
    if number is None:
        number = node.default.number
    return node.by_number.get(number) or _select_missing(node, number, location)


def fall_back(reason: str, location: str) -> Device:
    """Return the host for work that was meant for a device, warning or raising as the user would want."""
    node = _discovered()
    if settings().target_offload == "mandatory":
        raise DeviceError(
            f"{location}: OMP_TARGET_OFFLOAD is mandatory, but this would run on the host: {reason}\n"
            "Unset OMP_TARGET_OFFLOAD to allow that."
        )
    if node.verdicts and not node.warned:
        node.warned = True
        try:
            _warn_at(location, f"Running on the host: {reason}")
        except FallbackWarning:  # whoever made the warning an error wants it every time
            node.warned = False
            raise
    return node.host


def reset() -> None:
    """Forget the devices and the settings, so that a test can change the environment."""
    global _node, _host_backend
    node, _node, _host_backend = _node, None, None
    settings.cache_clear()
    if node:
        for device in (*node.devices, node.host):
            device.pool.trim()


def _discovered() -> _Node:
    global _node
    if _node is None:
        with _lock:
            # A failure is not kept, so it is raised afresh each time that somebody asks.
            _node = _node or _Node()
    return _node


def _make_host_backend() -> Backend:
    global _host_backend
    with _lock:
        _host_backend = _host_backend or HostBackend(settings().host_threads)
        return _host_backend


def _discover() -> list[Verdict]:
    chosen = settings()
    if chosen.target_offload == "disabled":
        return []
    if chosen.virtual_devices:
        return virtual.discover(chosen.virtual_devices, chosen.host_threads, chosen.virtual_memory_nbytes)
    return cuda.discover()


def _initial_default(count: int) -> int:
    chosen = settings()
    if chosen.default_device is not None:
        return chosen.default_device
    if count:
        return chosen.local_rank % count
    return INVALID_DEVICE if chosen.target_offload == "mandatory" else 0


def _select_missing(node: _Node, number: int, location: str) -> Device:
    count = len(node.devices)
    if number == INVALID_DEVICE and (count or settings().target_offload != "mandatory"):
        raise DeviceError(f"{location}: the device number is omp_invalid_device ({INVALID_DEVICE}).")
    if count:
        numbers = "the only device is 0" if count == 1 else f"the devices are 0 to {count - 1}"
        reason = f"there is no device {number}; {numbers}, and the host is {count}."
    elif node.troubles:
        reason = "no GPU is usable."
    else:
        reason = "no GPU was found. OFFLOOM_VIRTUAL_DEVICES=1 gives a virtual one."
    return fall_back("\n".join([reason, *node.troubles]), location)


def _warn_at(location: str, message: str) -> None:
    file, _, line = location.rpartition(":")
    if not line.isdecimal():
        file, line = location, "0"
    warnings.warn_explicit(message, FallbackWarning, file, int(line))
