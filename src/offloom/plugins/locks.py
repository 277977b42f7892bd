"""Locks that `fork` waits for, so that a child never inherits half a change."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable

_locks: list[weakref.ref[threading.RLock]] = []
_forking = threading.local()

# Called before any lock is taken, so they can wait for threads that need the locks.
before_fork: list[Callable[[], None]] = []


def fork_safe_lock() -> threading.RLock:
    """Return a new lock. `fork` takes the newest first, so code that nests two must do the same."""
    lock = threading.RLock()
    _locks.append(weakref.ref(lock, _locks.remove))
    return lock


def _take_all() -> None:
    _forking.held = []
    for prepare in before_fork:
        prepare()
    for reference in _locks[::-1]:
        if lock := reference():
            lock.acquire()
            _forking.held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
