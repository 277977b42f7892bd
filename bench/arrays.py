"""The cost of a call with other libraries' arrays: `python -m bench.arrays`."""

import array
import importlib.util
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.kernels import triad
from offloom import jit

CALLS, ROUNDS = 2000, 100


def makers() -> dict[str, Callable[[], Any]]:
    found: dict[str, Callable[[], Any]] = {
        "ndarray": lambda: np.ones(16),
        "array.array": lambda: array.array("d", [1] * 16),
    }
    if importlib.util.find_spec("torch"):
        import torch

        found["torch.Tensor"] = lambda: torch.ones(16, dtype=torch.float64)
    return found


def main() -> None:
    expected = np.ones(16)
    triad.py_func(np.ones(16), np.ones(16), expected)
    # Each kind has a function of its own, or it would pay for trying those before it.
    entrants = {
        name: {"triad": jit(triad.__wrapped__), "a": make(), "b": make(), "c": make()}
        for name, make in makers().items()
    }
    timers = [timeit.Timer("triad(b, c, a)", globals=names) for names in entrants.values()]
    rounds = [[timer.timeit(CALLS) / CALLS for timer in timers] for _ in range(ROUNDS)]
    for (name, names), seconds in zip(entrants.items(), zip(*rounds, strict=True), strict=True):
        if names["a"].tolist() != expected.tolist():
            raise SystemExit(f"The result for {name} is wrong.")
        print(f"{name:14}{min(seconds) * 1e6:6.2f} µs")


if __name__ == "__main__":
    main()
