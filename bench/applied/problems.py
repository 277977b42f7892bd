"""Inputs and NumPy references of the kernels in kernels.py."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

Problem = tuple[list[np.ndarray], np.ndarray]
BUILDERS: dict[str, Callable[[Generator, float], Problem]] = {}


def problem(name: str, scale: float = 1) -> Problem:
    """(arguments, reference). The last argument is the output, all zeros. `scale` multiplies the elements."""
    inputs, reference = BUILDERS[name](np.random.default_rng(0), scale)
    return [*inputs, np.zeros(reference.shape, reference.dtype)], reference


def builder(function: Callable[[Generator, float], Problem]) -> None:
    BUILDERS[function.__name__] = function


def odd(scale: float, *extents: int) -> tuple[int, ...]:
    """A shape of odd extents with about `scale` times the elements of `extents`."""
    return tuple(int(extent * scale ** (1 / len(extents))) | 1 for extent in extents)


def inner(u: np.ndarray, halo: int, axis: int = 0, shift: int = 0) -> np.ndarray:
    shifts = [shift * (a == axis) for a in range(u.ndim)]
    return u[tuple(slice(halo + s, n - halo + s) for n, s in zip(u.shape, shifts, strict=True))]


def neighbours(u: np.ndarray, halo: int, distance: int) -> np.ndarray:
    return sum(inner(u, halo, axis, shift) for axis in range(u.ndim) for shift in (-distance, distance))


@builder
def heat3d(r: Generator, scale: float) -> Problem:
    u = r.random(odd(scale, 203, 211, 197))
    return [u], np.pad(inner(u, 1) + 0.1 * (neighbours(u, 1, 1) - 6.0 * inner(u, 1)), 1)


@builder
def wave3d(r: Generator, scale: float) -> Problem:
    before, u, courant2 = (r.random(odd(scale, 163, 171, 181), "f4") for _ in range(3))
    courant2 *= 0.2
    c = np.array([-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560], "f4")
    laplacian = 3.0 * c[0] * inner(u, 4) + sum(c[k] * neighbours(u, 4, k) for k in range(1, 5))
    after = 2.0 * inner(u, 4) - inner(before, 4) + inner(courant2, 4) * laplacian
    return [before, u, courant2, c], np.pad(after, 4)


@builder
def convolve2d(r: Generator, scale: float) -> Problem:
    height, width = odd(scale, 1201, 1603)
    image, weights = r.random((height + 4, width + 4), "f4"), r.random((5, 5), "f4")
    terms = (w * image[a : a + height, b : b + width] for (a, b), w in np.ndenumerate(weights))
    return [image, weights], sum(terms)


@builder
def fir(r: Generator, scale: float) -> Problem:
    x, taps = r.standard_normal(odd(scale, 1_000_003)), r.random(47)
    return [x, taps], np.pad(np.convolve(x, taps, "valid"), (len(taps) - 1, 0))


@builder
def lennard_jones(r: Generator, scale: float) -> Problem:
    """A liquid: a shaken lattice with a density of 0.75, in no particular order."""
    cells = np.maximum(odd(scale, 15, 15, 13), 5)  # the box must span two cut-offs
    lattice = r.permutation(np.indices(cells).reshape(3, -1).T)
    position = np.ascontiguousarray(1.1 * (lattice + r.uniform(0.4, 0.6, lattice.shape)))
    box = 1.1 * cells
    force = np.empty_like(position)
    for i, p in enumerate(position):
        d = p - position
        d -= box * np.rint(d / box)
        r2 = np.einsum("jk,jk->j", d, d)
        near = (r2 > 0) & (r2 < 2.5**2)
        force[i] = 24.0 * (2.0 * r2[near] ** -7 - r2[near] ** -4) @ d[near]
    return [position, box], force


@builder
def kepler(r: Generator, scale: float) -> Problem:
    shape = odd(scale, 300_007)
    anomaly, eccentricity = r.uniform(0, 2 * np.pi, shape), r.uniform(0, 0.95, shape)
    return [anomaly - eccentricity * np.sin(anomaly), eccentricity], anomaly


@builder
def collatz(r: Generator, scale: float) -> Problem:
    start = r.integers(1, 10**6, odd(scale, 150_001))
    steps = np.zeros(len(start), "i4")
    index, x = np.arange(len(start)), start
    while len(x):
        index, x = index[x != 1], x[x != 1]
        x = np.where(x & 1, 3 * x + 1, x >> 1)
        steps[index] += 1
    return [start], steps


@builder
def softmax(r: Generator, scale: float) -> Problem:
    x = r.standard_normal(odd(scale, 4001, 1003), "f4")
    powers = np.exp(x - x.max(1, keepdims=True))
    return [x], powers / powers.sum(1, keepdims=True)


@builder
def row_variance(r: Generator, scale: float) -> Problem:
    x = r.random(odd(scale, 20_011, 501))
    return [x], x.var(1, ddof=1)


@builder
def nearest_centroid(r: Generator, scale: float) -> Problem:
    points, centroids = r.random((*odd(scale, 250_007), 5), "f4"), r.random((23, 5), "f4")
    distances = [sum((points - centroid).T ** 2) for centroid in centroids]
    return [points, centroids], np.argmin(distances, 0).astype("i4")


@builder
def interpolate(r: Generator, scale: float) -> Problem:
    x, table = r.uniform(-4, 4, odd(scale, 6_000_011)), np.tanh(np.linspace(-4, 4, 2001))
    fraction, k = np.modf((x + 4) * 250)
    return [x, table], table[k.astype(int)] * (1 - fraction) + table[k.astype(int) + 1] * fraction


@builder
def push(r: Generator, scale: float) -> Problem:
    state = [(name, "f8") for name in ("x", "y", "z", "vx", "vy", "vz")]
    numbers = r.uniform(0.5, 1.5, (*odd(scale, 1_500_007), 8))
    e, b = r.random((2, 3))
    x, v, charge, mass = np.split(numbers, [3, 6, 7], axis=1)
    v = v + 0.01 * charge / mass * (e + np.cross(v, b))
    particles = numbers.view([*state, ("charge", "f8"), ("mass", "f8")])[:, 0]
    return [particles, e, b], np.hstack([x + 0.01 * v, v]).view(state)[:, 0]


@builder
def histogram(r: Generator, scale: float) -> Problem:
    x = r.standard_normal(odd(scale, 10_000_019))
    return [x], np.histogram(x, 201, (-4, 4))[0]


@builder
def transpose(r: Generator, scale: float) -> Problem:
    a = r.random(odd(scale, 3001, 2003))
    return [a], a.T.copy()


@builder
def luminance(r: Generator, scale: float) -> Problem:
    image = r.random((*odd(scale, 3001, 4003), 3), "f4")
    red, green, blue = np.moveaxis(image[5:-5, 7:-7], 2, 0)
    return [red, green, blue], 0.2126 * red + 0.7152 * green + 0.0722 * blue


@builder
def matmul3x3(r: Generator, scale: float) -> Problem:
    a, b = (r.random((*odd(scale, 700_001), 3, 3)) for _ in range(2))
    return [a, b], a @ b


KERNELS = list(BUILDERS)
