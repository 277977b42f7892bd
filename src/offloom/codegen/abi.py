"""What a compiled kernel assumes of a launch, and how the two exchange values.

The arguments are 8-byte words: the header; for each array its address, shape and strides, and for
each section a displacement from that address, and each axis's start, stop and step; then the scalars.
"""

from enum import IntEnum
from typing import NamedTuple

from offloom.ir import nodes as ir


class Header(IntEnum):
    REPORT = 0  # the address of the report
    DEVICE_NUM = 1
    IS_INITIAL_DEVICE = 2
    WORKERS = 3  # operating-system threads, on the CPU
    CHUNKS = 4  # pieces of work that those threads share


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


class Facts(NamedTuple):
    """What a launch has established. Each different set gets code of its own."""

    layouts: tuple[Layout, ...]
    disjoint: bool  # no element of a written array can be reached in a second way
    proven: tuple[bool, ...]  # for each of `provable(kernel)`: it is in range without wrapping
    max_lanes: int  # how many iterations of the parallel loop may run in step


def provable(kernel: ir.Kernel) -> list[ir.Index]:
    return [statement for statement in ir.walk(kernel.body) if isinstance(statement, ir.Index)]


def proven(kernel: ir.Kernel, facts: Facts) -> set[ir.Value]:
    return {index for index, holds in zip(provable(kernel), facts.proven, strict=True) if holds}


def argument_format(kernel: ir.Kernel, facts: Facts) -> str:
    """A letter for each word: `P` for an array's address, else as the `struct` module has it."""
    letters = "Q" + "q" * (len(Header) - 1)
    for array, layout in zip(kernel.arrays, facts.layouts, strict=True):
        letters += "P" + "q" * (2 * len(array.shape) + layout.sections * (1 + 3 * len(array.shape)))
    return letters + "".join({"f": "d", "u": "Q"}.get(scalar.type.kind, "q") for scalar in kernel.scalars)


def result_words(kernel: ir.Kernel) -> int:
    return sum(len(reduction.parts) for reduction in kernel.parallel.reductions)
