"""The interface between the runtime and a plugin."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from offloom.errors import DeviceError, MappingError

Kind = Literal["nvidia", "amd", "virtual", "host"]


class OutOfMemoryError(MappingError, DeviceError, MemoryError):
    """An allocation does not fit. Whichever base a user thinks of catching is right."""


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """What can be known of a device without opening it."""

    kind: Kind
    name: str
    isa: str
    ordinal: int  # in the driver's numbering
    compute_units: int
    warp_size: int
    max_threads: int  # per team
    memory_nbytes: int
    driver_version: int = 0
    integrated: bool = False


@dataclass(frozen=True, slots=True)
class Function:
    """A loaded kernel. Only the backend that made the handle can read it."""

    handle: Any
    max_threads: int


class Backend(ABC):
    """One device. Making a backend opens nothing; its first use does.

    Every method is thread-safe, and work takes effect in the order of the calls, across
    threads too. A copy is complete when it returns. Sizes are never zero.
    """

    info: DeviceInfo
    shares_memory: bool = False

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Return the address of a block aligned to at least 64, or raise OutOfMemoryError."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Give a block back, once the work that may use it has ended."""

    def recycle(self, address: int, nbytes: int) -> None:  # noqa: B027
        """Make a block that the runtime is about to use again look newly allocated."""

    @abstractmethod
    def available_nbytes(self) -> int:
        """Return how much memory could still be allocated."""

    @abstractmethod
    def copy_to_device(self, target: int, source: int, nbytes: int, rows: int = 1, pitch: int = 0) -> None:
        """Copy `rows` runs of `nbytes` from the host, `pitch` bytes apart on both sides."""

    @abstractmethod
    def copy_to_host(self, target: int, source: int, nbytes: int, rows: int = 1, pitch: int = 0) -> None:
        """Copy `rows` runs of `nbytes` to the host, `pitch` bytes apart on both sides."""

    @abstractmethod
    def load(self, image: bytes | int, name: str) -> Function:
        """Load a kernel from a GPU's image, or on the CPU from the address of native code."""

    @abstractmethod
    def resident_teams(self, function: Function, threads: int) -> int:
        """Return how many teams of this size the device runs at once."""

    @abstractmethod
    def launch(self, function: Function, arguments: bytes, teams: int, threads: int) -> None:
        """Start a kernel on its packed arguments. It may still be running on return."""

    def wait(self) -> None:  # noqa: B027
        """Return when every kernel launched so far has ended."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """What discovery made of one device, or of a driver that listed none."""

    status: Literal["usable", "passed over", "failed"]
    subject: str
    reason: str = ""
    backend: Backend | None = None  # if usable

    @classmethod
    def usable(cls, backend: Backend) -> "Verdict":
        return cls("usable", backend.info.name, backend=backend)
