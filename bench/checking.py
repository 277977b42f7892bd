"""What `offloom check` costs a Python program, in time and memory: `python -m bench.checking`."""

import argparse
import functools
import json
import math
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from bench import catalog, machine, peers
from offloom import jit, omp

MOST_SLOWDOWN, MOST_MEMORY, MOST_GROWTH_NBYTES = 10, 4, 1 << 20
ROOT = Path(__file__).parents[1]
UNPROVEN = ["scatter", "tiled_matmul"]
KERNELS = [*catalog.KERNELS, *UNPROVEN]


def resident_nbytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


@jit
def scatter(k, x, y):
    with omp("target teams distribute parallel for"):
        for i in range(len(k)):
            y[k[i]] = x[i]


def unproven(name: str, scale: float) -> tuple[peers.Call, list[np.ndarray]]:
    """A kernel whose every store must be stamped, as no proof rules out a race."""
    random = np.random.default_rng(0)
    if name == "scatter":
        n = int(8_000_000 * scale)
        function, arrays = scatter, [random.permutation(n), random.random(n), np.zeros(n)]
    else:
        n = int(512 * scale ** (1 / 3))
        function = runpy.run_path(str(ROOT / "examples/tiled_matmul.py"))["matmul"]
        arrays = [random.random((n, n), "f4") for _ in range(3)]
    return functools.partial(function, *arrays), arrays


def kernel(name: str, scale: float) -> dict[str, float]:
    """The best time of a launch on present data, and the peak of resident memory."""
    if name in UNPROVEN:
        call, arrays = unproven(name, scale)
    else:
        arrays, reference = catalog.problem(name, scale)
        call = peers.checked("offloom", name, arrays, reference)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak that making the problem had
    best = math.inf
    with omp("target data map(tofrom: arrays)"):
        for _ in range(5):
            began = time.perf_counter()
            call()
            best = min(best, time.perf_counter() - began)
    return {"seconds": best, "peak": resident_nbytes("VmHWM"), "mapped": sum(a.nbytes for a in arrays)}


@jit
def step(a):
    with omp("target teams distribute parallel for"):
        for i in range(len(a)):
            a[i] += 1


def launches(count: int) -> dict[str, float]:
    a = np.zeros(16)
    with omp("target data map(tofrom: a)"):
        for _ in range(1000):
            step(a)
        before, began = resident_nbytes("VmRSS"), time.perf_counter()
        for _ in range(count):
            step(a)
        return {"seconds": (time.perf_counter() - began) / count, "growth": resident_nbytes("VmRSS") - before}


def both(*arguments: object) -> list[dict[str, float]]:
    """The figures of a worker on a virtual device, without and with `check`."""
    figures = []
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    for command in ("run", "--virtual=1"), ("check",):
        words = [sys.executable, "-m", "offloom", *command, __file__, "--worker", json.dumps(arguments)]
        done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths})
        if done.returncode:
            raise SystemExit(f"offloom {command[0]} failed on {arguments[0]}:\n{done.stderr}")
        figures.append(json.loads(done.stdout))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.checking", description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="default: all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the elements of every problem")
    parser.add_argument("--launches", type=int, default=1_000_000, help="of a small region; 0 leaves it out")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if job := options.worker:
        print(json.dumps(launches(job[1]) if job[0] == "launches" else kernel(*job)))
        return
    if unknown := set(options.kernels) - set(KERNELS):
        parser.error(f"no such kernel: {', '.join(sorted(unknown))}")

    host = machine.describe()
    print(
        f"{host['cpu']}, {host['cores']} cores. Targets: {MOST_SLOWDOWN}x the time, {MOST_MEMORY}x the mapped data"
    )
    print(f"{'kernel':16}{'plain ms':>10}{'check ms':>10}{'time':>8}{'mapped MB':>11}{'added':>8}")
    ratios = []
    for name in options.kernels or KERNELS:
        plain, checked = both(name, options.scale)
        ratios.append(checked["seconds"] / plain["seconds"])
        added = (checked["peak"] - plain["peak"]) / plain["mapped"]
        memory = (
            f"{added:7.1f}x" if plain["mapped"] > 8 << 20 else f"{'':8}"
        )  # or the compiler's would swamp it
        is_missed = ratios[-1] > MOST_SLOWDOWN or (memory.strip() and added > MOST_MEMORY)
        times = f"{1e3 * plain['seconds']:10.2f}{1e3 * checked['seconds']:10.2f}{ratios[-1]:7.1f}x"
        print(
            f"{name:16}{times}{plain['mapped'] / 1e6:11.1f}{memory}{'  missed' * bool(is_missed)}", flush=True
        )
    print(f"geometric mean {math.exp(np.log(ratios).mean()):.1f}x")
    if options.launches:
        plain, checked = both("launches", options.launches)
        verdict = "  missed" * (checked["growth"] > MOST_GROWTH_NBYTES)
        print(
            f"{options.launches} launches on 16 elements: {1e6 * plain['seconds']:.1f} µs each, and with check "
            f"{1e6 * checked['seconds']:.1f} µs. Memory grew by {checked['growth'] / 1024:.0f} KiB{verdict}"
        )


if __name__ == "__main__":
    main()
