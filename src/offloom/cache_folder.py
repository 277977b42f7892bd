"""Where compiled code is kept. Every start passes through here, so it needs neither platformdirs nor pathlib."""

import os
import stat
import time

from offloom import environment, sizes
from offloom.errors import OffloadError

# The folder may hold the user's own files, so all of ours have names that nothing else would.
CODE_SUFFIX = ".offloom"
PARTIAL_SUFFIX = ".offloom-partial"
SHIM_PREFIX = "shim-"
SHIM = "liboffloom.so"
WATCH = "liboffloom-watch.so"

_DEFAULT_LIMIT = 256 << 20
_TOGETHER_S = 0.1  # of the ranks that start at once, few need to write


def path() -> str:
    if chosen := environment.text("OFFLOOM_CACHE_DIR"):
        return os.path.expanduser(chosen)
    return os.path.join(environment.text("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "offloom")


def is_private(status: os.stat_result) -> bool:
    """Entries are code, so what another user can write is not trusted."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def limit() -> int:
    """Return the bytes that the cache may hold."""
    text = environment.text("OFFLOOM_CACHE_SIZE")
    nbytes = sizes.parse(text) if text else _DEFAULT_LIMIT
    if nbytes is None:
        raise OffloadError(
            f"OFFLOOM_CACHE_SIZE={text!r:.80} is not a size. Give one such as 500M or 2G, or 0 to keep no kernels."
        )
    return nbytes


def touch(entry: int | str, status: os.stat_result) -> None:
    """Record a use as the time of modification, since few file systems keep the time of access."""
    if abs(time.time() - status.st_mtime) > _TOGETHER_S:
        try:  # noqa: SIM105  # `contextlib` is slow to import
            os.utime(entry)
        except OSError:  # a read-only cache still serves
            pass
