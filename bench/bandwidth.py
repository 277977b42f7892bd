"""Streaming kernels against the memory's bandwidth: that of the best hand-written loop in the same race.

Only useful bytes count: each element that is read or written, once.
"""

import ctypes
import functools
from collections.abc import Iterator

import numpy as np

from bench import catalog, machine, peers, race
from bench.check import check

# One pass over each array, in order, with little arithmetic.
STREAMING = ["triad", "dot", "push", "luminance", "matmul3x3"]


def aligned(n: int) -> np.ndarray:
    room = np.zeros(n + 8)
    return room[-room.ctypes.data % 64 // 8 :][:n]


def loops(n: int) -> dict[str, tuple[peers.Call, int]]:
    """The checked loops of bandwidth.c on `n` elements, each with the bytes that it moves."""
    library = peers.build(peers.find_compiler("gcc"), [peers.HERE / "bandwidth.c"])
    a, b, c = aligned(n), aligned(n), aligned(n)
    for array in b, c:
        np.random.default_rng(array is b).random(out=array)
    triad = b + 3.0 * c
    found = {}
    for name, streams, reference in [
        ("read1", 1, b.sum(keepdims=True)),
        ("read2", 2, b.sum(keepdims=True) + c.sum()),
        ("copy", 2, b),
        ("triad", 3, triad),
        ("copy_nt", 2, b),
        ("triad_nt", 3, triad),
    ]:
        if hasattr(library, name):
            call = functools.partial(getattr(library, name), ctypes.c_long(n), b.ctypes, c.ctypes, a.ctypes)
            call()
            check("bandwidth.c", name, a[: len(reference)], reference)
            found[name] = call, streams * b.nbytes
    return found


def measure(names: list[str], rounds: int, scale: float) -> Iterator[tuple[str, dict[str, float]]]:
    """For each kernel, the bytes a second of offloom and of each loop."""
    yardsticks = loops(64 * int(1 + scale * max(2**28, 4 * machine.cache_nbytes()) / 8 / 64))
    for name in names:
        arrays, reference = catalog.problem(name, scale)
        ours = peers.checked("offloom", name, arrays, reference), sum(array.nbytes for array in arrays)
        entrants = {"offloom": ours, **yardsticks}
        turns = {who: functools.partial(race.turn, call) for who, (call, _) in entrants.items()}
        best = race.race(turns, rounds)
        yield name, {who: nbytes / best[who] for who, (_, nbytes) in entrants.items()}
