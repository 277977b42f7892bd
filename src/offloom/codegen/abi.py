"""What a compiled kernel assumes of a launch, and how the two exchange values.

The arguments are 8-byte words: the header; for each array its address, shape and strides, and for
each section a displacement from that address, and each axis's start, stop and step; then the scalars;
and last the address of each array that has a copy for every team or thread.
"""

from enum import IntEnum
from typing import NamedTuple

from offloom import ir

MAX_WARPS = 32
FEW_TRIPS = 1 << 30  # as no grid is larger, 32 bits then count a batch past the end


class Header(IntEnum):
    REPORT = 0  # the address of the report
    DEVICE_NUM = 1
    IS_INITIAL_DEVICE = 2
    WORKERS = 3  # operating-system threads, on the CPU
    CHUNKS = 4  # pieces of work that those threads share
    DEVICE_TYPE = 5  # as OpenACC numbers them
    THREAD_LIMIT = 6


class Report(IntEnum):
    """Words of device memory that the kernel writes. The first and TICKET are zero between launches."""

    SITE = 0  # 1 + the position of the error among the kernel's sites
    DETAILS = 1  # three words for the error's message
    TICKET = 4  # counts the teams that have finished
    RESULTS = 5  # one word for each part of a reduction; on a GPU, as many again for each team


class Layout(NamedTuple):
    unit_axis: int | None  # along which elements are adjacent
    aligned: bool
    sections: int  # how many of them are on the device, if the whole is not
    stepped: bool  # whether one skips elements
    strides: tuple[int | None, ...] = ()  # the small ones, in bytes, if the launch is large

    def stride(self, axis: int, itemsize: int) -> int | None:
        return itemsize if axis == self.unit_axis else self.strides[axis] if self.strides else None


class Remedies(NamedTuple):
    """For the updates of elements that iterations may share."""

    atomic: frozenset[ir.Store] = frozenset()
    without_lanes: frozenset[ir.Loop | ir.Parallel] = frozenset()
    in_order: tuple[tuple[ir.Store, str], ...] = ()  # the updates for which one thread runs it all, and why


class Facts(NamedTuple):
    """What a launch has established. Each different set gets code of its own."""

    layouts: tuple[Layout, ...]
    disjoint: bool  # no element of a written array can be reached in a second way
    proven: tuple[bool, ...]  # for each of `provable(kernel)`: it is in range without wrapping
    max_lanes: int  # how many iterations of the parallel loop may run in step
    lone_threads: bool = False  # on the CPU: each team is one thread
    few_trips: bool = False  # on a GPU: the kernel's nest has at most FEW_TRIPS iterations
    pools_scratch: bool = False  # on a GPU: a last argument is the address of the threads' larger scratch
    conditions: tuple[bool, ...] = ()  # for each `provable` operation: it holds
    remedies: Remedies = Remedies()
    # The rest is established only for large launches.
    trips: tuple[int | None, ...] = ()  # for each of `ir.all_ranges`: its length, if that is short and fixed
    share: int = 64  # on the CPU: each system thread has at least this many iterations
    past_cache: bool = False  # on the CPU: the launch touches more memory than the caches hold


def provable(kernel: ir.Kernel) -> list[ir.Index]:
    return [s for s in ir.walk(kernel.body) if isinstance(s, ir.Index) and not s.is_copy]


def proven(kernel: ir.Kernel, facts: Facts) -> dict[ir.Value, ir.Value]:
    """Each index that is in range, with the raw value that it therefore equals."""
    return {index: index.raw for index, holds in zip(provable(kernel), facts.proven, strict=True) if holds}


def argument_format(kernel: ir.Kernel, facts: Facts) -> str:
    """A letter for each word: `P` for an array's address, else as the `struct` module has it."""
    letters = "Q" + "q" * (len(Header) - 1)
    for array, layout in zip(kernel.arrays, facts.layouts, strict=True):
        letters += "P" + "q" * (2 * len(array.shape) + layout.sections * (1 + 3 * len(array.shape)))
    return (
        letters
        + "".join({"f": "d", "u": "Q"}.get(scalar.type.kind, "q") for scalar in kernel.scalars)
        + "P" * (len(copies(kernel)) + facts.pools_scratch)
    )


def copies(kernel: ir.Kernel) -> list[ir.Array]:
    return kernel.scratch(ir.Space.THREAD_COPIES, ir.Space.TEAM_COPIES)


def layouts(kernel: ir.Kernel, facts: Facts) -> dict[ir.Array, Layout]:
    """Of the kernel's own arrays too, which are in C order."""
    own = {array: len(array.shape) for array in copies(kernel)}
    own |= {array: len(array.shape) - 1 for array in kernel.scratch(ir.Space.PRIVATE, ir.Space.TEAM)}
    given = dict(zip(kernel.arrays, facts.layouts, strict=True))
    return given | {array: Layout(last if last >= 0 else None, True, 0, False) for array, last in own.items()}


def meets(kernel: ir.Kernel) -> bool:
    """Whether a team's threads wait for each other, other than to hand in the kernel's results."""
    return any(map(ir.synchronises, ir.walk(kernel.parallel.body)))


def exchange_words(kernel: ir.Kernel) -> int:
    """The most values that a team's threads combine or pass to each other at once."""
    meetings = [s for s in ir.walk(kernel.parallel.body) if ir.synchronises(s)]
    counts = [len(s.values) for s in meetings if isinstance(s, ir.Guarded)]
    return max(
        [0, *counts, *(len(s.carried) - len(s.private) for s in meetings if isinstance(s, ir.Parallel))]
    )


def shared_words(kernel: ir.Kernel) -> tuple[int, int]:
    """Of a GPU's shared memory: those for reductions, with a row for each warp; and those for broadcasts."""
    nested = (s for s in ir.walk(kernel.parallel.body) if isinstance(s, ir.Parallel) and s.threads)
    widest = max(len(s.carried) - len(s.private) for s in (kernel.parallel, *nested))
    return MAX_WARPS * widest, exchange_words(kernel) + (1 if widest or meets(kernel) else 0)


def shared_nbytes(kernel: ir.Kernel) -> int:
    return 8 * sum(shared_words(kernel)) + sum(
        a.nbytes + -a.nbytes % 8 for a in kernel.scratch(ir.Space.TEAM)
    )


def result_words(kernel: ir.Kernel) -> int:
    return sum(len(reduction.parts) for reduction in kernel.parallel.reductions)
