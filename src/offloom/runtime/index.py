"""Finding, among many disjoint footprints, the few that another may touch."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

from offloom.runtime.views import Footprint

T = TypeVar("T")

# cell, period, breadth, phase, footprint: see `_key`.
_Key = tuple[int, int, int, int, Footprint]


class FootprintIndex(Generic[T]):
    """Values by footprint, with logarithmic search.

    Spans may nest and interleave, so one sorted list will not do. There is one for each power of two of
    the span, which bounds how far before an address a footprint that reaches it can start. Those that
    interleave, like the columns of a matrix, start close together, and are sorted by place in the row.
    """

    def __init__(self) -> None:
        self._levels: dict[int, list[_Key]] = {}
        self._values: dict[Footprint, T] = {}

    def add(self, footprint: Footprint, value: T) -> None:
        level, key = _key(footprint)
        self._values[footprint] = value
        insort(self._levels.setdefault(level, []), key)

    def discard(self, footprint: Footprint) -> None:
        level, key = _key(footprint)
        keys = self._levels.get(level, [])
        position = bisect_left(keys, key)
        if keys[position : position + 1] == [key]:
            del keys[position]
        if not keys:
            self._levels.pop(level, None)
        self._values.pop(footprint, None)

    def overlapping(self, wanted: Footprint) -> list[T]:
        """Return, once each, the values whose footprints have a byte in common with `wanted`."""
        near = [key[-1] for level, keys in list(self._levels.items()) for key in _near(wanted, level, keys)]
        return list(
            dict.fromkeys(self._values[footprint] for footprint in near if footprint.overlaps(wanted))
        )


def _key(footprint: Footprint) -> tuple[int, _Key]:
    """Describe a footprint as rows a period apart, which start at a phase and end within a breadth."""
    start, stop, axes = footprint
    level = (stop - start).bit_length()
    period = axes[-1][0]
    breadth = 1 << _row_reach(footprint, period).bit_length()
    return level, (start >> level, period, breadth, start % period, footprint)


def _row_reach(footprint: Footprint, period: int) -> int:
    """Return how far a footprint extends from its start, whole periods aside."""
    return sum(stride % period * (count - 1) for stride, count in footprint.axes)


def _near(wanted: Footprint, level: int, keys: list[_Key]) -> Iterator[_Key]:
    begin = bisect_left(keys, ((wanted.start >> level) - 1,))
    end = bisect_left(keys, ((wanted.stop >> level) + 1,), begin)
    while begin < end:
        cell, period, breadth, _, _ = keys[begin]
        alike = bisect_left(keys, (cell, period, breadth + 1), begin, end)
        phases = breadth + _row_reach(wanted, period)
        if phases >= period:
            yield from keys[begin:alike]
        else:
            first = (wanted.start - breadth + 1) % period
            for low in (first, first - period):  # the window may wrap round the end of the row
                lo = bisect_left(keys, (cell, period, breadth, low), begin, alike)
                yield from keys[lo : bisect_left(keys, (cell, period, breadth, low + phases), lo, alike)]
        begin = alike
