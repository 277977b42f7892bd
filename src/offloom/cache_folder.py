"""Where compiled code is kept. Every start passes through here, so it needs neither platformdirs nor pathlib."""

import os
import stat


def path() -> str:
    if chosen := os.environ.get("OFFLOOM_CACHE_DIR"):
        return os.path.expanduser(chosen)
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "offloom")


def is_private(status: os.stat_result) -> bool:
    """Entries are code, so what another user can write is not trusted."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
