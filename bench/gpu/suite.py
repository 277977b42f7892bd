"""What the GPU benchmark adds to each kernel: a size that fills a GPU, and how its peers are launched."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bench import catalog
from bench import kernels as baseline_kernels
from bench.applied import kernels as applied_kernels
from bench.applied.problems import Problem
from offloom import jit

Numbers = Callable[..., Sequence[int]]


class Entry(NamedTuple):
    scale: float  # of the CPU's problem
    threads: Numbers = lambda *arrays: arrays[0].shape[:1]  # at least, along each loop of the nest
    integers: Numbers = lambda *arrays: arrays[0].shape[:1]  # that follow the arrays in kernels.cu
    reduces: bool = False  # to one number, which the host must have at the end


def _output(*arrays: np.ndarray) -> Sequence[int]:
    return arrays[-1].shape


def _input(*arrays: np.ndarray) -> Sequence[int]:
    return arrays[0].shape


def _interior(halo: int) -> Numbers:
    return lambda *arrays: [extent - 2 * halo for extent in arrays[-1].shape]


KERNELS = {
    "triad": Entry(8),
    "dot": Entry(8, lambda b, c, out: [min(len(b), 1 << 18)], reduces=True),
    "jacobi": Entry(16, _interior(1)),
    "matmul": Entry(16, _output),
    "nbody": Entry(2),
    "blackscholes": Entry(8),
    "mandelbrot": Entry(4, _output),
    "spmv": Entry(4, _output, _output),
    "heat3d": Entry(8, _interior(1), _output),
    "wave3d": Entry(8, _interior(4), _output),
    "convolve2d": Entry(32, _output, lambda image, weights, out: out.shape + weights.shape),
    "fir": Entry(32, integers=lambda x, taps, y: x.shape + taps.shape),
    "lennard_jones": Entry(4),
    "kepler": Entry(32),
    "collatz": Entry(16),
    "softmax": Entry(32, integers=_input),
    "row_variance": Entry(16, integers=_input),
    "nearest_centroid": Entry(32, integers=lambda points, centroids, label: [*points.shape, len(centroids)]),
    "interpolate": Entry(16, integers=lambda x, table, y: x.shape + table.shape),
    "push": Entry(8),
    "histogram": Entry(8, integers=lambda x, counts: x.shape + counts.shape),
    "transpose": Entry(16, _input, _input),
    "luminance": Entry(
        8, _output, lambda red, *rest: [*red.shape, *(n // red.itemsize for n in red.strides)]
    ),
    "matmul3x3": Entry(8),
}


def problem(name: str, scale: float) -> Problem:
    return catalog.problem(name, scale * KERNELS[name].scale)


def kernel(name: str, fastmath: bool) -> Callable[..., object]:
    function = getattr(baseline_kernels if name in catalog.BASELINE else applied_kernels, name)
    return jit(function.__wrapped__, fastmath=fastmath)
