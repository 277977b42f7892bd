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
    "min": min,
    "max": max,
    "trips": lambda start, stop, step: max(0, -((start - stop) // (step or 1))),
}


def folded(name: str, type_: Scalar, known: Sequence[Any]) -> ir.Const | None:
    if type_.is_float or (name not in _FOLDS and name != "not"):
        return None
    value = _FOLDS[name](*known) if name in _FOLDS else not known[0] if type_.is_bool else ~int(known[0])
    return ir.Const(type_, bool(value) if type_.is_bool else type_.wrap(int(value)))
