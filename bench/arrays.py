"""The cost of a call with other libraries' arrays: `python -m bench.arrays`."""

import array
import importlib.util
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.kernels import triad
from offloom import jit

CALLS = 5000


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
    for name, make in makers().items():
        fresh = jit(triad.__wrapped__)  # or each kind would pay for trying those before it
        names = {"triad": fresh, "a": make(), "b": make(), "c": make()}
        seconds = min(timeit.repeat("triad(b, c, a)", globals=names, number=CALLS, repeat=9)) / CALLS
        if names["a"].tolist() != expected.tolist():
            raise SystemExit(f"The result for {name} is wrong.")
        print(f"{name:14}{seconds * 1e6:6.2f} µs")


if __name__ == "__main__":
    main()
