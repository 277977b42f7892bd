"""Operations on a number whose type depends on the path, as after `x = 0.1 if test else a[i]`.

Such a number is held in the type that its paths were joined in, beside an `Alternative` for each other type.
Most operations would convert every alternative to the joined type anyway, and leave them unused. The others
are translated once for each type, under a branch.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

from offloom import ir
from offloom.frontend.building.builder import const, exact
from offloom.frontend.building.forms import Alternative
from offloom.frontend.building.joins import RESULT, Flow
from offloom.frontend.building.values import Bound, Complex, Number, complex_part, parts
from offloom.ir.types import FLOAT64, PY_BOOL, Scalar, promote

Function = Callable[..., Bound]


def operator(b: Flow, function: Function, name: str, *numbers: Number) -> Bound:
    """A unary or binary operator, or a comparison."""
    if not _has_alternatives(b, numbers):
        return _once(b, function, numbers)
    joined = _promoted(numbers)
    choices = list(itertools.product(*(cases(b, number) for number in numbers)))
    if _has_complex(numbers):  # Python divides and raises to powers in another way than NumPy
        is_alike = name not in ("div", "pow") and all(map(_has_complex, choices))
        is_alike &= all(_promoted(choice).strong == joined.strong for choice in choices)
    elif joined.is_float:
        is_alike = all(_promoted(choice).strong == joined.strong for choice in choices)
    else:
        is_alike = name in ir.COMPARISONS or all(_promoted(choice) == joined for choice in choices)
    for number in numbers:  # converting it to the joined type must not be an extra step that loses something
        is_alike &= (joined.is_float and parts(number)[0].type.strong == joined.strong) or _is_kept(b, number)
    if not is_alike:
        return _for_each_type(b, function, numbers)
    result = _once(b, function, numbers)
    assert isinstance(result, ir.Value | Complex)
    return result if parts(result)[0].type.weak else _weak_with(b, result, numbers)


def call(b: Flow, function: Function, args: Sequence[Bound], is_operator: bool) -> Bound:
    """A function of the library. That of an operator, such as `abs`, is Python's number if its operands are."""
    numbers = [arg for arg in args if isinstance(arg, Number)]
    all_cases = (parts(case)[0].type for number in numbers for case in cases(b, number))
    if _has_alternatives(b, numbers) and (is_operator or any(t.strong != FLOAT64 for t in all_cases)):
        return _for_each_type(b, function, args)
    return _once(b, function, args)


def conversion(b: Flow, function: Function, number: Number, type_: Scalar | None) -> Bound:
    joined = parts(number)[0].type
    if type_ and type_.is_float and (type_.strong == joined.strong or _is_kept(b, number)):
        return _once(b, function, [number])
    if type_ and joined.is_int64 and type_.is_int64 and _is_kept(b, number):
        return _once(b, function, [number])
    return _for_each_type(b, function, [number])


def _has_alternatives(b: Flow, numbers: Sequence[Bound]) -> bool:
    return b.keeps_alternatives and any(isinstance(x, Number) and x in b.alternatives for x in numbers)


def cases(b: Flow, number: Number) -> list[Number]:
    return [number, *(other.number for other in b.alternatives.get(number, ()))]


def _has_complex(numbers: Sequence[Number]) -> bool:
    return any(isinstance(number, Complex) for number in numbers)


def _promoted(numbers: Sequence[Number]) -> Scalar:
    """The type in which an operator works on them, or on their parts."""
    types = [parts(number)[0].type for number in sorted(numbers, key=lambda x: not isinstance(x, Complex))]
    return functools.reduce(complex_part if _has_complex(numbers) else promote, types)


def _is_kept(b: Flow, number: Number) -> bool:
    """Whether the joined type holds the very value of each alternative."""
    joined = parts(number)[0].type

    def is_kept(part: ir.Value) -> bool:
        if isinstance(part, ir.Const):
            return const(part.value, joined).value == exact(part) or part.value != part.value
        if joined.is_float:
            return part.type.is_bool or part.type.bits < joined.bits + part.type.is_float
        return joined.limits[0] <= part.type.limits[0] and part.type.limits[1] <= joined.limits[1]

    return all(is_kept(part) for case in cases(b, number)[1:] for part in parts(case))


def _once(b: Flow, function: Function, args: Sequence[Bound]) -> Bound:
    if not b.keeps_alternatives:
        return function(*args)
    with b.with_one_type():
        result = function(*args)
    return b.unmixed(result) if isinstance(result, Number) else result  # it may be an operand


def _for_each_type(b: Flow, function: Function, args: Sequence[Bound], start: int = 0) -> Bound:
    for k in range(start, len(args) if b.keeps_alternatives else 0):
        if isinstance(arg := args[k], Number) and arg in b.alternatives:
            return _cases_of(b, function, args, k, b.alternatives[arg])
    return _once(b, function, args)


def _cases_of(
    b: Flow, function: Function, args: Sequence[Bound], k: int, alternatives: Sequence[Alternative]
) -> Bound:
    if not alternatives:
        return _for_each_type(b, function, args, k + 1)
    (when, number), *rest = alternatives
    return b.branch(
        when,
        lambda: {RESULT: _for_each_type(b, function, [*args[:k], number, *args[k + 1 :]], k + 1)},
        lambda: {RESULT: _cases_of(b, function, args, k, rest)},
    )[RESULT]


def _weak_with(b: Flow, result: Number, operands: Sequence[Number]) -> Number:
    """The result is Python's own number, with the same value, wherever all of the operands are."""
    tests = []
    for operand in operands:
        alternatives = b.alternatives.get(operand, ())
        if not parts(operand)[0].type.weak:
            tests.append([when for when, other in alternatives if parts(other)[0].type.weak])
    if not all(tests):
        return result
    with b.uncounted():
        either, both = (functools.partial(b.op, name, PY_BOOL) for name in ("or", "and"))
        when = functools.reduce(both, (functools.reduce(either, each) for each in tests))
        weak = [b.cast(part, part.type._replace(weak=True)) for part in parts(result)]
    return b.mixed(result, [Alternative(when, Complex(*weak) if len(weak) == 2 else weak[0])])
