"""Random expressions that meet none of the listed differences from Python.

Each has one known type, whatever types its parts have on different paths. Python's integers pass 64 bits only
under a mask, or where the kernel is to raise `OverflowError`. No NumPy integer is divided by zero.
"""

import functools
import itertools
import random

import numpy as np

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FLOATS = ("float32", "float64")
COMPLEX = {"complex64": "float32", "complex128": "float64"}


@functools.cache
def operand_types(palette, result):
    """The pairs whose arithmetic has the type `result`."""
    types = dict.fromkeys((*palette, result))
    return [pair for pair in itertools.product(types, repeat=2) if np.result_type(*pair) == result]


class Expressions:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.fault = (
            None  # the one type of error that may be raised, as any failing iteration may be reported
        )
        self.features = set()
        self.palette = ()  # the kernel's NumPy types. The array `a0` has the first, and so on
        self.integers = ["n", "m", "p"]  # Python integers that the bounds proofs can follow
        self.variables = []  # (name, type) of the others
        self.places = []  # (function that writes an element which may be read here, type)
        self.helpers = []

    def pick(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def has(self, feature):
        return feature in self.features

    def relation(self):
        return self.pick("<", "<=", ">", ">=", "==", "!=")

    # Python's integers

    def small(self):
        return f"({self.rng.randint(-4, 9)})"

    def steady(self, depth=2):
        """An integer that the bounds proofs can follow."""
        if depth <= 0 or self.chance(0.25):
            return self.pick(*self.integers, *self.integers[-2:], *self.integers[3:], self.small())
        return self.arithmetic(self.steady(depth - 1), self.steady(depth - 2), self.steady)

    def arithmetic(self, x, y, operand):
        c, positive = self.small(), self.pick(1, 2, 3, 4, 7, 8)
        return self.pick(
            *(f"({x} + {y})", f"({x} - {y})", f"({x} + {c})", f"({c} - {x})", f"({x} * {c})", f"(-{x})"),
            *(f"({x} + {y})", f"({x} - 1)", f"({x} // {positive})", f"({x} % {positive})", f"abs({x})"),
            *(f"min({x}, {y})", f"max({x}, {y})", f"({x} & {y})", f"({x} >> {positive % 3})"),
            *(f"({x} << 1)", f"({x} ^ {y})", f"({x} // -{positive})", f"({x} % -{positive})", f"(~{x})"),
            f"({x} {self.pick('//', '%')} (abs({y}) + 1))",
            f"({x} {self.pick('//', '%')} {y} if {y} else {c})",
            f"({x} if {operand(0)} {self.relation()} {operand(0)} else {y})",
            f"({x} % 9 * ({y} % 5 - 2))",
            f"divmod({x}, {self.pick(3, -4)})[{self.pick(0, 1, -1)}]",
            f"({x} {self.pick('and', 'or')} {y})",
            f"int(np.int64({x} * 9).astype(np.{self.pick('int8', 'uint8')}))",
        )

    def integer(self, depth=1):
        if depth <= 0:
            return self.pick(*self.named("int"), *self.named("int"), self.steady(0))
        if self.has("large integers") and self.chance(0.3):
            return self.from_large(depth)
        match self.rng.randrange(10):
            case 0 | 1:
                return self.key(self.index("len(keys)", depth - 1))
            case 2:
                return f"int({self.condition(depth - 1)})"
            case 3 if (dtype := self.pick(*self.palette)) not in COMPLEX:
                x = self.typed(dtype, depth - 1)
                rounding = self.pick("int", "int", "round", "math.floor", "math.ceil")
                return f"int({x} % 23)" if dtype in INTEGERS else f"({rounding}({x}) if abs({x}) < 50 else 1)"
            case 4 | 5 if self.helpers:
                return f"{self.call()}[0]"
            case 4 | 6 if self.fault is ZeroDivisionError:
                return f"({self.integer(depth - 1)} {self.pick('//', '%')} ({self.integer(0)} - 11))"
            case 7:
                return self.steady(depth)
        return self.arithmetic(self.integer(depth - 1), self.integer(depth - 2), self.integer)

    def key(self, index):
        return f"keys[{index}]" if self.has("buffers") else f"int(keys[{index}])"

    def wrapping(self, depth):
        """An integer of any size, whose low bits follow from those of its parts."""
        if depth <= 0:
            constant = self.pick(
                0x9E3779B97F4A7C15, 2**63 - 25, 2**64 - 1, -(2**63), 3**50, 6364136223846793005
            )
            return self.pick(
                f"({self.integer(0)} * {constant})", f"({self.integer(0)} + {constant})", self.integer(0)
            )
        x, y = self.wrapping(depth - 1), self.wrapping(depth - 2)
        return self.pick(
            f"({x} {self.pick('+', '-', '*', '*', '^', '|')} {y})",
            f"({x} << {self.pick(13, 63, 70, f'{self.integer(0)} % 67')})",
            f"({self.pick('-', '~')}{x})",
            f"({x} ** {self.pick(2, 7)})",
            f"({x} if {self.condition(0)} else {y})",
        )

    def large(self, depth):
        """An integer of up to 64 bits, of either sign if it has fewer."""
        bits = self.pick(31, 53, 55, 62, 63, 64, 64)
        masks = (
            f"& {2**bits - 1}",
            f"% 2**{bits}",
            f"& (1 << 50 + {self.steady(0)} % 13) - 1",
            "% 2 ** (m + 50 & 59)",
        )
        masked = f"({self.wrapping(depth)} {self.pick(*masks)})"
        return f"({masked} - {2**bits // 3})" if bits < 63 and self.chance(0.5) else masked

    def from_large(self, depth):
        """A small integer that depends on a large one's high bits."""
        x, y = self.large(depth), self.large(0)
        return self.pick(
            f"({x} {self.pick('>> 57', '% 61', f'// {2**58 + 1}')})",
            f"int({x} {self.relation()} {self.pick(y, f'float({x})', f'float({y})')})",
            f"int(np.float64({x} / ({y} | 1)).view(np.int64) % 59)",
            f"int(np.float32({x}).view(np.int32) % 59)",
            f"({self.pick('min', 'max')}({x}, {y}) >> 58)",
        )

    def index(self, extent, depth=1):
        x = self.pick(self.steady, self.steady, self.integer)(depth - self.chance(0.5))
        if self.fault is IndexError and self.chance(0.3):
            return x
        if self.chance(0.1) and (dtype := self.pick(*self.palette)) in INTEGERS and depth > 0:
            return f"{self.typed(dtype, 0)} % {extent}"
        return self.pick(
            f"{x} % {extent}",
            f"{x} % {extent} - {extent}",
            f"min(max({x}, 0), {extent} - 1)",
            f"max(min({x}, {extent} - 1), -{extent})",
            f"({x} if -{extent} <= {x} < {extent} else 0)",
        )

    def call(self):
        """Gives an integer, and a value of the palette's first type."""
        h = self.pick("", f", {self.steady(0)}", f", h={self.steady(0)}")
        arguments = f"{self.inputs()}, {self.integer(0)}, {self.typed(self.palette[0], 0)}{h}"
        return f"{self.pick(*self.helpers)}({arguments})"

    def inputs(self):
        return ", ".join([*(f"a{k}" for k in range(len(self.palette))), "t, keys, n, m, p"])

    # NumPy's scalars

    def named(self, dtype):
        return [name for name, its in self.variables if its == dtype]

    def typed(self, dtype, depth=1):
        if depth <= 0 or self.chance(0.1):
            return self.pick(*self.named(dtype)) if self.named(dtype) else self.cast(dtype, 0)
        if self.has("mixed types") and self.chance(0.3):
            return self.from_mixed(dtype, depth)
        match self.rng.randrange(12):
            case 0 | 1 | 2 if dtype in self.palette:
                return self.element(dtype)
            case 3 | 4 if places := [place for place, its in self.places if its == dtype]:
                return self.pick(*places)()
            case 5:
                return self.cast(dtype, depth - 1)
            case 6:
                x, y, test = self.typed(dtype, depth - 1), self.typed(dtype, 0), self.condition(depth - 1)
                return f"({x} if {test} else {y})"
            case 7 if self.helpers and dtype == self.palette[0]:
                return f"{self.call()}[1]"
            case 7 | 8:
                return self.unary(dtype, self.typed(dtype, depth - 1))
        return self.binary(dtype, depth)

    def mixed(self, dtype, depth):
        """A real number whose type depends on the path. With an integer `dtype`, it is small."""
        if dtype in INTEGERS:
            sides = [self.rng.randint(0, 5), f"({self.integer(0)} % 6)", f"({self.typed(dtype, 0)} % 11)"]
            sides += [f"np.int16({self.integer(0)} % 9)"] * (dtype != "uint64")
        else:
            sides = [
                self.weak(dtype),
                self.weak(dtype),
                self.typed(dtype, 0),
                self.cast(self.pick(*FLOATS), 0),
            ]
        x, y = self.rng.sample(sides, 2)
        x = self.mixed(dtype, depth - 1) if depth > 1 and self.chance(0.3) else x
        return self.pick(
            f"({x} if {self.condition(0)} else {y})", f"{self.pick('min', 'max')}({x}, {y})", f"({x} or {y})"
        )

    def from_mixed(self, dtype, depth):
        real = COMPLEX.get(dtype, dtype)
        x, y = self.mixed(real, depth), self.pick(self.mixed(real, 0), self.typed(real, 0), 3)
        if dtype in INTEGERS:
            return f"np.{dtype}({x} {self.pick('+', '*', '^', '|')} {y})"
        value = self.pick(
            f"{x} {self.pick('+', '-', '*')} {y}", f"{x} / 7", f"abs({x}) * 0.3", f"math.sqrt(abs({x}))"
        )
        return f"np.{dtype}({value})"

    def cast(self, dtype, depth):
        source = self.pick(*[its for _, its in self.variables if its != dtype], "int")
        if source == "int":
            x = self.integer(depth)
            return f"np.int64({x}).astype(np.{dtype})" if dtype in INTEGERS else f"np.{dtype}({x})"
        x = self.typed(source, depth)
        if source in COMPLEX and dtype not in COMPLEX:
            x, source = f"{x}.{self.pick('real', 'imag')}", COMPLEX[source]
        if dtype not in INTEGERS:
            return self.pick(f"np.{dtype}({x})", f"{x}.astype(np.{dtype})")
        if source in FLOATS:
            return f"(np.{dtype}(abs({x})) if abs({x}) < 100 else np.{dtype}(3))"
        how = (
            "view" if np.dtype(source).itemsize == np.dtype(dtype).itemsize and self.chance(0.3) else "astype"
        )
        return f"{x}.{how}(np.{dtype})"

    def unary(self, dtype, x):
        if dtype in COMPLEX:
            return self.pick(f"(-{x})", f"np.conj({x})", f"{x}.conjugate()")
        power = 2 if dtype in INTEGERS else 1  # Python's `pow` misrounds about one square in a thousand
        shared = (f"(-{x})", f"abs({x})", f"np.sign({x})", f"({x} ** {power})", f"np.square({x})")
        if dtype in INTEGERS:
            return self.pick(*shared, f"(~{x})", f"({x} ** 3)", f"np.clip({x}, 2, 77)")
        rounded = f"np.{self.pick('floor', 'ceil', 'trunc', 'rint')}({x})"
        in_double = (
            f"np.{dtype}(math.{self.pick('sqrt', 'fabs', 'degrees')}(abs({x})) {self.pick('', '/ 3', '- 1')})"
        )
        return self.pick(*shared, in_double, rounded, rounded, f"np.sqrt(abs({x}))", f"np.sqrt({x})")

    def binary(self, dtype, depth):
        first, second = self.pick(*operand_types(self.palette, dtype))
        x, y = self.typed(first, depth - 1), self.typed(second, depth - self.pick(1, 2))
        if first == dtype and self.chance(0.3):
            y = self.weak(dtype)
            x, y = (x, y) if self.chance(0.7) else (y, x)
            second = None
        if dtype in COMPLEX:
            return f"({x} {self.pick('+', '-', '*', '*', '/')} {y})"
        if first == second and self.chance(0.2):
            return self.extreme(dtype, x, y)
        if dtype in FLOATS:
            divisions = ("//", "%") if dtype in (first, second) else ()
            return f"({x} {self.pick(*['+', '-', '*', '/'] * 4, *divisions)} {y})"
        if self.chance(0.3):
            return f"({x} {self.pick('//', '%', '>>', '<<')} ({y} | 1))"
        return f"({x} {self.pick('+', '-', '*', '+', '-', '*', '^', '&', '|')} {y})"

    def extreme(self, dtype, x, y):
        name = self.pick("min", "max", "np.minimum", "np.maximum", "np.fmin", "np.fmax")
        # Which of two zeros NumPy picks depends on the processor.
        return f"({name}({x}, {y}) + 0)" if dtype in FLOATS and "np." in name else f"{name}({x}, {y})"

    def weak(self, dtype):
        """A Python number, which takes the type of the other operand."""
        literal = self.rng.randint(1, 9)
        if dtype in INTEGERS:
            return self.pick(literal, literal, self.integer(0) if dtype == "int64" else literal)
        outside = ("SCALE", "settings.dt", "table['k']") if self.has("globals") else ()
        return self.pick(literal, "0.3", "-2.5", self.integer(0), f"({self.steady(0)} / 4)", *outside)

    def element(self, dtype):
        a = f"a{self.palette.index(dtype)}"
        if dtype == self.palette[0] and self.chance(0.3):
            return f"t[{self.index('len(t)')}{self.pick(', ', '][')}{self.index('t.shape[1]')}]"
        if "i" in self.integers and self.chance(0.6):
            return self.pick(f"{a}[i]", f"{a}[i - 2]", f"{a}[-1 - i]", self.neighbour(a, dtype))
        return f"{a}[{self.index(f'len({a})')}]"

    def neighbour(self, a, dtype):
        """An element that wraps, clamps or is left out at an edge."""
        inner = self.integers[-1]
        x = f"({self.pick('i', inner)} {self.pick('+', '-')} {self.pick(0, 1, 2, 'p', inner)})"
        x = self.pick(x, x, x, f"(n - {x})")
        inside = self.pick(f"0 <= {x} < len({a})", f"{x} > 0 and {x} != n and {x} <= len({a}) - 1")
        return self.pick(
            f"{a}[{x} % len({a})]",
            f"{a}[min(max({x}, 0), len({a}) - 1)]",
            f"({a}[{x}] if {inside} else {self.typed(dtype, 0)})",
        )

    def condition(self, depth=1):
        match self.rng.randrange(10) if depth > 0 else self.pick(3, 9):
            case 0 | 1:
                return f"({self.condition(depth - 1)} {self.pick('and', 'or')} {self.condition(depth - 1)})"
            case 2:
                return f"(not {self.condition(depth - 1)})"
            case 3 | 4:
                return self.comparison(depth)
            case 5:
                return f"({self.integer(depth - 1)} % {self.pick(2, 3, 5)} == 0)"
            case 6:
                return f"(p {self.relation()} {self.steady(0)})"
            case 7:
                return f"({self.integer(depth - 1)} {self.pick('in', 'not in')} (1, p, {self.small()}))"
        return f"({self.integer(depth - 1)} {self.relation()} {self.steady(depth)})"

    def comparison(self, depth):
        first, second = self.pick(*self.palette), self.pick(*self.palette)
        x, y = self.typed(first, depth), self.typed(second, 0)
        x, y = (f"{x}.real" if first in COMPLEX else x), (f"{y}.imag" if second in COMPLEX else y)
        if first not in INTEGERS and self.chance(0.15):
            return f"{self.pick('math', 'np')}.{self.pick('isnan', 'isinf', 'isfinite')}({x})"
        return f"({x} {self.relation()} {self.pick(y, y, '0.5', '-1', self.integer(0))})"
