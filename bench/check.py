"""Compares a kernel's output with its reference."""

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

# Integers decided by a floating-point comparison, which a fused multiply-add moves for a few elements.
BORDERLINE = {"mandelbrot", "nearest_centroid"}


class WrongResult(Exception):
    pass


def check(who: str, name: str, result: np.ndarray, reference: np.ndarray, *, fused: bool = False) -> None:
    """Raises if `result` is wrong. `fused` says that `who` may fuse or reorder arithmetic."""
    if result.dtype.names:
        result, reference = structured_to_unstructured(result), structured_to_unstructured(reference)
    error = result - reference
    np.abs(error, out=error)
    if result.dtype.kind == "f":
        largest = max(reference.max(), -reference.min())
        right = error.max() <= (1e-4 if result.dtype == np.float32 else 1e-11) * largest
    else:
        right = np.count_nonzero(error) <= (0.001 * error.size if fused and name in BORDERLINE else 0)
    if not right:
        raise WrongResult(f"{who} got {name} wrong: the largest error is {error.max()}")
