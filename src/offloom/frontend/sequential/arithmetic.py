"""Python's operators on numbers, with NumPy 2's types."""

import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable

from offloom import ir
from offloom.frontend.building.builder import Wide, const, exact, python_type
from offloom.frontend.building.joins import Flow
from offloom.frontend.building.values import Bound
from offloom.frontend.sequential import prelude
from offloom.ir.types import (
    BOOL,
    FLOAT64,
    INT64,
    PY_BOOL,
    PY_FLOAT,
    PY_INT,
    PY_UINT,
    UINT64,
    Scalar,
    join,
    promote,
)

_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_IN_PYTHON = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "pow", "xor")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
}


def _fits(value: ir.Value, type_: Scalar) -> bool:
    least, greatest = (value.value, value.value) if isinstance(value, ir.Const) else value.type.limits
    return type_.limits[0] <= least and greatest <= type_.limits[1]


def _loses_top_bit(name: str, x: ir.Value, y: ir.Value) -> bool:
    """Whether the result is an ordinary Python integer again, as after `(h & MASK) >> 11`."""
    least = {"shr": 1, "floordiv": 2, "and": 0}.get(name)
    sides = (x, y) if name == "and" else (y,)
    known = (side.value for side in sides if isinstance(side, ir.Const) and side.type == PY_INT)
    return y.type == PY_INT if name == "mod" else least is not None and any(value >= least for value in known)


def _fold(name: str, x: ir.Value, y: ir.Value) -> ir.Const | None:
    """An operation on two literals, done by Python itself."""
    if not (isinstance(x, ir.Const) and isinstance(y, ir.Const) and x.type.weak and y.type.weak):
        return None
    if name in ("pow", "shl") and isinstance(y.value, int) and abs(exact(y)) > 2048:
        return None
    try:
        value = _IN_PYTHON[name](exact(x), exact(y))
    except (ArithmeticError, TypeError, ValueError):
        return None
    if isinstance(value, complex):
        return None
    if python_type(value) is None and abs(value) <= sys.float_info.max:
        return Wide(PY_INT, PY_INT.wrap(value), value)
    return const(value, python_type(value) or PY_INT)


class Arithmetic(Flow, ABC):
    @abstractmethod
    def inline(self, function: Callable[..., object], *args: Bound, **keywords: Bound) -> Bound:
        """Calls a function of the prelude."""

    def inline_as(self, type_: Scalar, function: Callable[..., object], *args: ir.Value) -> ir.Value:
        """The same, with the arguments and the result converted to one type."""
        result = self.inline(function, *(self.cast(arg, type_) for arg in args))
        assert isinstance(result, ir.Value)
        return self.cast(result, type_)

    def compute(self, name: str, type_: Scalar, *args: ir.Value) -> ir.Value:
        return self.op(name, type_, *(self.cast(arg, type_) for arg in args))

    def truth(self, value: ir.Value) -> ir.Value:
        return value if value.type.is_bool else self.cast(value, PY_BOOL)

    def negate(self, condition: ir.Value) -> ir.Value:
        return self.compute("not", PY_BOOL, condition)

    def unary(self, name: str, x: ir.Value) -> ir.Value:
        """`name` is neg, pos, not (for `~`) or abs."""
        type_ = PY_INT if x.type == PY_BOOL else x.type
        if (type_ == BOOL and name in ("neg", "pos")) or (type_.is_float and name == "not"):
            self.refuse(f"this operator is not defined for {type_} in NumPy. Convert with int().")
        if name == "pos" or (name == "abs" and type_.kind in "bu"):
            return self.cast(x, type_)
        if name == "neg" and isinstance(x, Wide):
            return self.binary("sub", const(0), x)
        if name == "neg" and isinstance(x, ir.Const):
            return self.literal(-x.value) if type_.weak else const(-x.value, type_)
        return self.compute(name, type_, x)

    def binary(self, name: str, x: ir.Value, y: ir.Value) -> ir.Value:
        if folded := _fold(name, x, y):
            return folded
        type_ = promote(x.type, y.type)
        if name in _SYMBOLS and type_.is_float:
            self.refuse(
                f"'{_SYMBOLS[name]}' is not defined for {x.type} and {y.type}. Convert to one integer type."
            )
        if type_.is_bool and name not in ("and", "or", "xor"):
            if not type_.weak and name == "sub":
                self.refuse("NumPy does not subtract booleans. Use '^', or convert with int().")
            if not type_.weak and name in ("add", "mul"):
                return self.compute("or" if name == "add" else "and", type_, x, y)
            type_ = PY_INT if type_.weak else Scalar("i", 8)
        if name == "pow":
            return self._power(type_, x, y)
        if name == "div" and not type_.is_float:
            if type_.weak and not isinstance(y, Wide):
                self.check(self.test("ne", y, 0), ZeroDivisionError, "division by zero")
            return self.compute("div", PY_FLOAT if type_.weak else FLOAT64, x, y)
        if name in ("floordiv", "mod") and type_.is_float:
            return self.inline_as(type_, prelude.float_mod if name == "mod" else prelude.float_floordiv, x, y)
        if name in ("floordiv", "mod", "shr") and (isinstance(x, Wide) or isinstance(y, Wide)):
            if name != "mod" or not isinstance(y, Wide) or y.exact != 1 << 64:
                self.refuse("this operation needs integers that fit in 64 bits.")
            return self.cast(x, PY_UINT if type_.weak else UINT64)
        if type_ == PY_UINT and _loses_top_bit(name, x, y):
            if name in ("floordiv", "mod"):
                self.check(self.test("ne", y, 0), ZeroDivisionError, "integer division or modulo by zero")
                self.check(
                    self.test("gt", y, 0),
                    OverflowError,
                    "an unsigned 64-bit integer needs a positive divisor",
                )
            return self.cast(self.compute(name, type_, x, y), PY_INT)
        if name in ("floordiv", "mod"):
            self.check(self.test("ne", y, 0), ZeroDivisionError, "integer division or modulo by zero")
        if name in ("shl", "shr") and type_.weak:
            self.check(self.test("ge", y, 0), ValueError, "negative shift count")
        if (
            name in ("floordiv", "mod", "shl", "shr")
            and type_.bits < 64
            and not (_fits(x, type_) and _fits(y, type_))
        ):
            # Narrowing a Python integer first would change more than the high bits of the result.
            return self.cast(self.compute(name, INT64, x, y), type_)
        return self.compute(name, type_, x, y)

    def _power(self, type_: Scalar, x: ir.Value, y: ir.Value) -> ir.Value:
        x, one = self.cast(x, type_), const(1, type_)
        exponent = y.value if isinstance(y, ir.Const) else None
        if exponent is not None and exponent in (0, 1, 2, 3, 4):
            square = self.op("mul", type_, x, x)
            factors = ((one,), (x,), (square,), (square, x), (square, square))[int(exponent)]
            return factors[0] if len(factors) == 1 else self.op("mul", type_, *factors)
        if not type_.is_float:
            result = self.inline(
                prelude.integer_power, x, self.cast(y, UINT64 if y.type.kind == "u" else PY_INT), one
            )
            assert isinstance(result, ir.Value)
            return result
        if exponent == -1:
            return self.op("div", type_, one, x)
        if exponent == 0.5:
            return self.inline_as(type_, prelude.square_root_by_power, x)
        return self.compute("pow", type_, x, y)

    def compare(self, name: str, x: ir.Value, y: ir.Value) -> ir.Value:
        result = PY_BOOL if x.type.weak and y.type.weak else BOOL
        if x.type.is_float or y.type.is_float:
            type_: Scalar | None = promote(x.type, y.type)
        elif isinstance(x, Wide) or isinstance(y, Wide):  # beyond every integer that the other can be
            sides = (side.exact if isinstance(side, Wide) else 0 for side in (x, y))
            return const(getattr(operator, name)(*sides), result)
        else:  # integers compare exactly, whatever their types
            choices = (promote(x.type, y.type), INT64, UINT64)
            type_ = next((t for t in choices if not t.is_float and _fits(x, t) and _fits(y, t)), None)
        if type_ is not None:
            return self.op(name, result, self.cast(x, type_), self.cast(y, type_))
        if x.type.kind == "u":
            name, x, y = ir.MIRRORED[name], y, x
        unsigned = self.op(name, result, self.cast(x, UINT64), self.cast(y, UINT64))
        return self.select(self.test("lt", x, 0), const(name in ("lt", "le", "ne"), result), unsigned)

    def extremum(self, name: str, x: ir.Value, y: ir.Value) -> ir.Value:
        """Python's `min` or `max`."""
        type_ = join(x.type, y.type)
        if type_.is_float or (_fits(x, type_) and _fits(y, type_)):
            return self.compute(name, type_, x, y)
        replaces = self.compare("gt" if name == "max" else "lt", y, x)
        return self.select(replaces, self.cast(y, type_), self.cast(x, type_))
