"""The strided sections of `target update`, which Clang describes only in part.

It gives a lower bound, a count and a step in bytes for each dimension, and then for the element itself.
"""

from collections.abc import Sequence

from offloom.programs import native
from offloom.programs.clang.clauses import MEMBER_SHIFT, POINTER_AND_OBJECT, STRIDED, Clause
from offloom.programs.refusal import Refusal, warn_once
from offloom.runtime.views import View

_MOST_DIMENSIONS = 16


def view(clause: Clause, given: Sequence[Clause], where: str) -> View | None:
    """Return None for a contiguous section."""
    steps = _steps(clause.name)
    if not clause.type & STRIDED:
        if steps and steps[-1].isdecimal() and steps[-1] != "1":
            raise Refusal(f"{where}: Clang has dropped the step of '{clause.name}'. Build it with Clang 22.")
        if steps and steps[-1] not in ("", "1"):
            warn_once(
                where, f"Clang has dropped the step of '{clause.name}', so it is 1. Build with Clang 22."
            )
        return None
    dimensions, itemsize = _dimensions(clause, where)
    if not clause.name:
        warn_once(where, "without -g, Clang may not say where a strided section lies. Build with -g.")
    lows, counts, strides = zip(*dimensions, strict=True)
    parent = clause.type >> MEMBER_SHIFT
    if parent and not clause.type & POINTER_AND_OBJECT:
        # The base is the struct's. Only the span of its members tells where this one starts.
        if sum(each.type >> MEMBER_SHIFT == parent for each in given) > 1:
            raise _unplaced(clause, where, "Update each member in a directive of its own.")
        return View(given[parent - 1].start, counts, strides, itemsize)

    if len(steps) > len(dimensions):  # subscripts before the first section are left out
        raise _unplaced(clause, where, "Write each leading subscript [i] as the section [i:1].")

    # A bound counts rows, but only the step times the row's size is given. The text may tell them apart.
    rows = [*strides[:-1], itemsize]
    for k, step in enumerate(steps[:-1] if len(steps) == len(rows) else ()):
        if step.isdecimal() and int(step):
            rows[k] //= int(step)
        elif step and lows[k]:
            raise _unplaced(clause, where, "Give the outer step as a number, or start at the first row.")
    offset = sum(low * row for low, row in zip(lows, rows, strict=True))
    return View(clause.origin + offset, counts, strides, itemsize)


def _steps(text: str) -> list[str]:
    """Return the step in each of the brackets that end a clause's text."""
    steps: list[str] = []
    colons: list[int] = []
    depth = end = 0
    for at, character in reversed(list(enumerate(text))):
        if not depth and character != "]":
            break
        if character in "])":
            depth, end = depth + 1, end if depth else at
        elif character in "[(":
            if not (depth := depth - 1):
                steps.insert(0, text[colons[0] + 1 : end].strip() if len(colons) == 2 else "")
                colons = []
        elif depth == 1 and character in ":?":
            colons = [*colons, at] if character == ":" else colons[:-1]
    return steps


def _dimensions(clause: Clause, where: str) -> tuple[list[list[int]], int]:
    """The size should be the number of entries. If a length is not constant, it is the last dimension's bytes."""
    dimensions = [native.words(clause.start, 3)]
    while len(dimensions) <= _MOST_DIMENSIONS:
        low, count, nbytes = entry = native.words(clause.start + 24 * len(dimensions), 3)
        if (low, count) == (0, 1) and clause.nbytes in (len(dimensions) + 1, dimensions[-1][1] * nbytes):
            return dimensions, nbytes
        dimensions.append(entry)
    raise _unplaced(clause, where, "Give the section constant lengths, or update contiguous sections.")


def _unplaced(clause: Clause, where: str, advice: str) -> Refusal:
    return Refusal(
        f"{where}: Clang does not pass on where the strided section '{clause.label}' lies. {advice}"
    )
