"""Operations on constants, for integer and boolean results."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from offloom import ir
from offloom.ir.types import Scalar

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", *ir.COMPARISONS)},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": min,
    "max": max,
    "trips": lambda start, stop, step: max(0, -((start - stop) // (step or 1))),
}
# What the host can compute as a kernel would, given integers.
ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **_FOLDS,
    "abs": abs,
    "cast": int,
    "floordiv": lambda x, y: x // (y or 1),
    "mod": lambda x, y: x % (y or 1),
    "shl": lambda x, y: x << y if 0 <= y < 64 else 0,
    "shr": lambda x, y: x >> (y if 0 <= y < 64 else 64),
    "select": lambda condition, x, y: x if condition else y,
}


def computed(name: str, type_: Scalar, *known: Any) -> int:
    """`name` is one of `ON_INTEGERS`."""
    return type_.wrap(int(ON_INTEGERS[name](*(int(x) if isinstance(x, bool) else x for x in known))))


def folded(name: str, type_: Scalar, known: Sequence[Any]) -> ir.Const | None:
    if type_.is_float or name not in _FOLDS:
        return None
    value = computed(name, type_, *known)
    return ir.Const(type_, bool(value) if type_.is_bool else value)
