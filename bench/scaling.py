"""Time and memory at two sizes, both past the cache, of which one has ten times the elements."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench import catalog, machine, peers, race

SCALING = ["triad", "dot", "heat3d", "histogram"]  # a map, a reduction, a collapsed nest, an array reduction


def nbytes(arrays: list[np.ndarray]) -> int:
    return sum(array.nbytes for array in arrays)


def overhead_nbytes(name: str, arrays: list[np.ndarray]) -> int:
    """The peak memory of a fresh process that compiles and runs the kernel on arrays like these, less the arrays."""
    layouts = json.dumps([(array.shape, array.dtype.str) for array in arrays])
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "OFFLOOM_CACHE_DIR": folder}
        command = [sys.executable, "-m", __name__, name, layouts]
        return int(subprocess.check_output(command, env=environment, cwd=peers.HERE.parent)) - nbytes(arrays)


def measure(names: list[str], rounds: int, scale: float) -> Iterator[tuple[str, dict[str, dict[str, float]]]]:
    for name in names:
        small = scale * max(96e6, 3 * machine.cache_nbytes()) / (100 * nbytes(catalog.problem(name, 0.01)[0]))
        sizes, turns = {}, {}
        for size, factor in ("small", small), ("large", 10 * small):
            arrays, reference = catalog.problem(name, factor)
            turns[size] = functools.partial(race.turn, peers.checked("offloom", name, arrays, reference))
            sizes[size] = {"nbytes": nbytes(arrays), "overhead_nbytes": overhead_nbytes(name, arrays)}
        best = race.race(turns, rounds)
        yield name, {size: {**figures, "seconds": best[size]} for size, figures in sizes.items()}


if __name__ == "__main__":
    ones = [np.ones(shape, dtype) for shape, dtype in json.loads(sys.argv[2])]
    peers.load("offloom").bind(sys.argv[1], ones)()
    print(1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]))
