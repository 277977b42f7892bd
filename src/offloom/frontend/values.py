"""What a name can stand for while a region is translated."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from offloom.ir import nodes as ir


@dataclass(frozen=True)
class Span:
    """An axis of an array that a view still has. `start` and `step` are None if it has all of it."""

    axis: int
    length: ir.Value
    start: ir.Value | None = None
    step: ir.Value | None = None


@dataclass(frozen=True)
class View:
    array: ir.Array
    fixed: tuple[tuple[int, ir.Value], ...]  # (axis, checked index)
    spans: tuple[Span, ...]


@dataclass(frozen=True, eq=False)
class Host:
    """A Python object that stays on the host: a function, a module, `self`, a string.

    `path` names it in the code that fetches it again at each launch. It is None for a constant.
    """

    value: Any
    text: str
    path: str | None = None


@dataclass(frozen=True)
class Method:
    """A method with its receiver."""

    function: Host
    receiver: "Bound"


@dataclass(frozen=True)
class Maybe:
    """A variable that only some paths have assigned."""

    value: "Bound"
    defined: ir.Value


Bound: TypeAlias = ir.Value | View | Host | Method | Maybe | tuple["Bound", ...]
Environment: TypeAlias = dict[str, Bound]  # lacks the names that have no value
NONE = Host(None, "None")


def describe(value: Bound) -> str:
    match value:
        case ir.Value():
            return f"a number ({value.type})"
        case View():
            return f"an array ('{value.array.name}', {len(value.spans)}-D)"
        case tuple():
            return f"a tuple of {len(value)}"
        case Host(value=None):
            return "None"
        case Host():
            return f"'{value.text}' (of type {type(value.value).__name__})"
        case Maybe():
            return describe(value.value)
    return "a method"
