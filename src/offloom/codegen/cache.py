"""Compiled code on disk. Any trouble with the cache only costs a compilation."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from offloom import cache_folder

_CHECKSUM_NBYTES = 32


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def fetch(key: str, build: Callable[[], bytes]) -> tuple[bytes, bool]:
    """The code for the key, and whether it had to be built."""
    path = Path(cache_folder.path(), key)
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if cache_folder.is_private(os.fstat(file.fileno())):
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
