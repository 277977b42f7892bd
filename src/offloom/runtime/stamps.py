"""Stand-ins for the settings that steer a launch, which generated code can compare with earlier ones."""

import ctypes
import itertools
import os
import threading
from typing import Literal, get_args

Choice = Literal["num_threads", "default_device", "acc_device"]


class _OfThread(threading.local):
    stamp: tuple[int | None, ...] | None = None  # the count of resets, and each choice made since


thread = _OfThread()
epoch = ctypes.c_uint64()  # never has the same value again, once a setting of the whole process has changed
_epochs = itertools.count(1)
_resets = 0


def note(choice: Choice, value: int) -> None:
    """Record what this thread has chosen."""
    names, old = get_args(Choice), thread.stamp
    new = list(old) if old and old[0] == _resets else [_resets, *(None for _ in names)]
    new[1 + names.index(choice)] = value
    thread.stamp = tuple(new)


def advance() -> None:
    """Call this after a setting of the whole process has changed."""
    epoch.value = next(_epochs)


def reset() -> None:
    """Call this after every thread's choices have been forgotten."""
    global _resets
    _resets += 1
    advance()


os.register_at_fork(after_in_child=advance)  # the child has neither the pool's threads nor the GPUs
