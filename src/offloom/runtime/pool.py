"""Device memory, kept for reuse: a GPU's driver is slow to allocate, and waits for the device to free."""

from offloom.errors import MappingError
from offloom.plugins.base import Backend, OutOfMemoryError
from offloom.plugins.locks import fork_safe_lock

_FINEST_STEP_NBYTES = 256
_COARSEST_STEP_NBYTES = 2 << 20  # a GPU's page, to which its driver rounds anyway
_IDLE_SHARE = 4  # other libraries use the device too, so at most a quarter of it lies idle here
_IDLE_CPU_NBYTES = 128 << 20  # the CPU's memory is the program's own, and cheap to get again


class Pool:
    """Blocks of one device, by size class.

    A block comes back once the work that uses it has ended, and so can go to any stream next. The exception
    is a kernel that Ctrl-C left running, for which see `tasks.unsettled`.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = fork_safe_lock()
        self._sizes: dict[int, int] = {}  # of the blocks in use
        self._idle: dict[int, list[int]] = {}
        self._idle_nbytes = 0
        self._idle_limit = backend.info.memory_nbytes // _IDLE_SHARE
        if backend.info.code == "native":
            self._idle_limit = min(self._idle_limit, _IDLE_CPU_NBYTES)

    def __len__(self) -> int:
        """Return the number of blocks in use."""
        return len(self._sizes)

    def allocate(self, nbytes: int) -> int:
        """Return a block of at least `nbytes`, or raise OutOfMemoryError."""
        size = _size_class(nbytes)
        with self._lock:
            if idle := self._idle.get(size):
                self._backend.recycle(idle[-1], size)
                address = idle.pop()
                self._idle_nbytes -= size
            else:
                try:
                    address = self._backend.allocate(size)
                except OutOfMemoryError:
                    self.trim()
                    size = max(nbytes, 1)
                    address = self._backend.allocate(size)
            self._sizes[address] = size
            return address

    def free(self, address: int) -> None:
        with self._lock:
            size = self._sizes.pop(address, None)
            if size is None:
                raise MappingError(f"Cannot free {address:#x}: it is not an allocation of this device.")
            if size > self._idle_limit or size != _size_class(size):
                self._backend.free(address)
                return
            try:
                if self._idle_nbytes + size > self._idle_limit:
                    self.trim()
            finally:
                self._idle.setdefault(size, []).append(address)
                self._idle_nbytes += size

    def trim(self) -> None:
        """Give every idle block back to the device."""
        with self._lock:
            for size, idle in list(self._idle.items()):
                while idle:
                    self._idle_nbytes -= size
                    self._backend.free(idle.pop())


def _size_class(nbytes: int) -> int:
    """Round up by about an eighth at most, so that arrays of nearly one size can share blocks."""
    step = min(max(_FINEST_STEP_NBYTES, 1 << nbytes.bit_length() >> 4), _COARSEST_STEP_NBYTES)
    return max(step, nbytes + -nbytes % step)
