"""What the figures were measured on."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path


def cache_nbytes() -> int:
    """The size of the first CPU's largest cache, or 0 if the system does not say."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((1024 * int(size.read_text().strip("K\n")) for size in sizes), default=0)


def describe() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    return {
        "cpu": model[1] if model else platform.machine(),
        "vectors": next((isa for isa in ("avx512f", "avx2", "sve", "asimd") if isa in cpuinfo.split()), None),
        "cores": len(os.sched_getaffinity(0)),
        "cache_nbytes": cache_nbytes(),
        "system": platform.platform(),
        "python": platform.python_version(),
        **{package: importlib.metadata.version(package) for package in ("offloom", "numpy", "llvmlite")},
    }
