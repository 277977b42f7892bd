"""Peak memory of a fresh process that compiles and runs one kernel, less the kernel's arrays."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def overhead_nbytes(name: str, arrays: list[np.ndarray]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{k}.npy") for k in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            np.save(path, array)
        environment = {**os.environ, "OFFLOOM_CACHE_DIR": folder}
        command = [sys.executable, "-m", __name__, name, *paths]
        peak = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return int(peak) - sum(array.nbytes for array in arrays)


if __name__ == "__main__":
    from bench import kernels

    getattr(kernels, sys.argv[1])(*map(np.load, sys.argv[2:]))
    print(1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]))
