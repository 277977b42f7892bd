"""Compiled code on disk. Any trouble with the cache only costs a compilation."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_NBYTES = 32


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def folder() -> Path:
    if chosen := os.environ.get("OFFLOOM_CACHE_DIR"):
        return Path(chosen).expanduser()
    # Without platformdirs, whose import would add a tenth to the start of every program.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "offloom")


def is_private(status: os.stat_result) -> bool:
    """Entries are code, so what another user can write is not trusted."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def fetch(key: str, build: Callable[[], bytes]) -> tuple[bytes, bool]:
    """The code for the key, and whether it had to be built."""
    path = folder() / key
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if is_private(os.fstat(file.fileno())):
            checksum, code = file.read(_CHECKSUM_NBYTES), file.read()
            if checksum == _checksum(key, code):
                return code, False
    code = build()
    temporary = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as output:
            output.write(_checksum(key, code) + code)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
    return code, True
