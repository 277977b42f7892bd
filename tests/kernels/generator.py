"""Random kernels without races, which must give Python's answer bit for bit.

A variable keeps one type and Python integers stay small, so none of the listed differences from
Python arises. A kernel can raise only one type of error, since any failing iteration may be reported.
"""

import contextlib
import random

import numpy as np

from tests import oracle

PARAMETERS = "out, flat, tally, a, b, t, keys, n, m, p"
NARROW = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FAULTS = (None, None, None, IndexError, IndexError, ZeroDivisionError, AssertionError, ValueError, NameError)
REDUCTIONS = {
    "total": ("+", "total += {}"),
    "bits": ("^", "bits ^= {}"),
    "most": ("max", "most = max(most, {})"),
    "whole": ("+", "whole -= float({})"),  # exact in any order
    "least": ("min", "if (z := {}) < least: least = z"),
    "seen": ("||", "seen = seen or {} == 3"),
}
ROW = 37  # elements of `out` that each iteration owns


class Kernel:
    """`source` defines a function `kernel`, and `arguments()` makes a new set for it each time."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.fault = self.pick(*FAULTS)
        self.narrow = self.pick(*NARROW)
        self.collapsed = self.chance(0.25)
        self.has_scratch, self.has_atomic = self.chance(0.3), self.chance(0.3)
        self.own = "i, j" if self.collapsed else "i"
        self.lines, self.depth, self.serial = [], 0, 0
        self.helpers, self.outputs = [], []
        self.loops = 0
        for number in range(self.pick(0, 0, 1, 2)):
            self.helper(f"helper{number}")
        self.region()
        self.source = "\n".join(self.lines) + "\n"

    def pick(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def fresh(self, prefix):
        self.serial += 1
        return f"{prefix}{self.serial}"

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    @contextlib.contextmanager
    def under(self, line, *integers):
        """An indented block, in which more integers can be read."""
        self.emit(line)
        outer, self.integers = self.integers, [*self.integers, *integers, *integers]
        self.depth += 1
        yield
        self.depth -= 1
        self.integers = outer

    # Expressions

    def small(self):
        return f"({self.rng.randint(-4, 9)})"

    def steady(self, depth=2):
        """An integer that the bounds proofs can follow."""
        if depth <= 0 or self.chance(0.2):
            return self.pick(*self.integers, *self.integers[-2:], self.small())
        return self.arithmetic(self.steady(depth - 1), self.steady(depth - 2), self.steady)

    def arithmetic(self, x, y, operand):
        c, positive = self.small(), self.pick(1, 2, 3, 4, 7, 8)
        return self.pick(
            *(f"({x} + {y})", f"({x} - {y})", f"({x} + {c})", f"({c} - {x})", f"({x} * {c})", f"(-{x})"),
            *(f"({x} + {y})", f"({x} - 1)", f"({x} // {positive})", f"({x} % {positive})", f"abs({x})"),
            *(f"min({x}, {y})", f"max({x}, {y})", f"({x} & {y})", f"({x} >> {positive % 3})"),
            *(f"({x} << 1)", f"({x} ^ {y})", f"({x} // -{positive})", f"({x} % -{positive})"),
            f"({x} {self.pick('//', '%')} (abs({y}) + 1))",
            f"({x} {self.pick('//', '%')} {y} if {y} else {c})",
            f"({x} if {operand(0)} {self.relation()} {operand(0)} else {y})",
            f"({x} % 9 * ({y} % 5 - 2))",
            f"int(np.int64({x} * 9).astype(np.{self.pick('int8', 'uint8')}))",
        )

    def integer(self, depth=2):
        if depth <= 0:
            return self.pick("u", "v", self.steady(0), self.steady(0))
        match self.rng.randrange(12):
            case 0 | 1:
                return f"int(keys[{self.index('len(keys)', depth - 1)}])"
            case 2:
                return f"int({self.condition(depth - 1)})"
            case 3:
                return f"int({self.wrapping(depth - 1)} % 23)"
            case 4:
                x = self.pick("x", "y")
                return f"(int({x}) if abs({x}) < 50 else 1)"
            case 5 if self.helpers:
                arguments = f"{self.integer(0)}, {self.steady(1)}, {self.real(0)}"
                return f"{self.pick(*self.helpers)}({arguments}, a, b, t, keys, n, m, p)[0]"
            case 6 if self.fault is ZeroDivisionError and self.chance(0.4):
                return f"({self.integer(depth - 1)} // ({self.integer(1)} - 11))"
            case 7 | 8:
                return self.steady(depth)
        return self.arithmetic(self.integer(depth - 1), self.integer(depth - 2), self.integer)

    def index(self, extent, depth=1):
        x = self.pick(self.steady, self.steady, self.integer)(depth)
        if self.fault is IndexError and self.chance(0.25):
            return x
        return self.pick(
            f"{x} % {extent}",
            f"{x} % {extent} - {extent}",
            f"min(max({x}, 0), {extent} - 1)",
            f"max(min({x}, {extent} - 1), -{extent})",
            f"({x} if -{extent} <= {x} < {extent} else 0)",
        )

    def real(self, depth=2):
        """A float64."""
        if depth <= 0:
            return self.pick("x", "x", "np.float64(y)", f"np.float64({self.integer(0)})")
        x, y = self.real(depth - 1), self.real(depth - 2)
        match self.rng.randrange(9):
            case 0:
                return f"a[{self.index('len(a)')}]"
            case 1:
                return f"t[{self.index('len(t)')}{self.pick(', ', '][')}{self.index('t.shape[1]')}]"
            case 2:
                return f"({x} if {self.condition(depth - 1)} else {y})"
            case 3 if not self.in_helper:
                return self.pick(
                    f"flat[{self.own}]",
                    f"row[{self.index('len(row)')}]",
                    "a[i]",
                    "a[i - 2]",
                    self.neighbour(),
                )
            case 4:
                return f"({x} * {self.single(depth - 1)})"
        sign = self.pick("+", "-", "*", "/", "+", "-", "*", "/", "%", "//")
        return self.pick(*[f"({x} {sign} {y})"] * 3, f"max({x}, {y})", f"np.sqrt(abs({x}))", f"np.floor({x})")

    def neighbour(self):
        """An element that wraps, clamps or is left out at an edge."""
        x = f"({self.pick('i', self.integers[-1])} {self.pick('+', '-')} {self.pick(0, 1, 2, 'p', self.integers[-1])})"
        x = self.pick(x, x, x, f"(n - {x})")
        inside = self.pick(f"0 <= {x} < len(a)", f"{x} > 0 and {x} != n and {x} <= len(a) - 1")
        return self.pick(
            f"a[{x} % len(a)]", f"a[min(max({x}, 0), len(a) - 1)]", f"(a[{x}] if {inside} else x)"
        )

    def single(self, depth=2):
        """A float32."""
        if depth <= 0:
            return "y"
        if self.chance(0.3):
            return f"np.float32({self.real(depth - 1)})"
        other = self.pick("y", "0.3", self.integer(0))
        return f"({self.single(depth - 1)} {self.pick('+', '-', '*', '/')} {other})"

    def wrapping(self, depth=2):
        """An integer of the kernel's NumPy type."""
        if depth <= 0:
            return self.pick("w", "w", f"b[{self.index('len(b)', 0)}]")
        if self.chance(0.2):
            return f"np.int64({self.integer(depth - 1)}).astype(np.{self.narrow})"
        x, y = self.wrapping(depth - 1), self.wrapping(depth - 2)
        return self.pick(
            f"({x} {self.pick('+', '-', '*', '^', '&', '|')} {y})",
            f"({x} {self.pick('+', '*', '//', '%', '>>', '<<')} {self.rng.randint(1, 9)})",
            f"({x} {self.pick('//', '%', '>>', '<<')} ({y} | 1))",
            f"{self.pick('~', '-', 'abs')}({x})",
        )

    def relation(self):
        return self.pick("<", "<=", ">", ">=", "==", "!=")

    def condition(self, depth=2):
        match self.rng.randrange(9) if depth > 0 else 8:
            case 0 | 1:
                return f"({self.condition(depth - 1)} {self.pick('and', 'or')} {self.condition(depth - 1)})"
            case 2:
                return f"(not {self.condition(depth - 1)})"
            case 3:
                return f"({self.real(depth - 1)} {self.relation()} {self.pick('0.5', 'x', '-1')})"
            case 4:
                return f"({self.wrapping(depth - 1)} {self.relation()} {self.integer(0)})"
            case 5:
                return f"({self.integer(depth - 1)} % {self.pick(2, 3, 5)} == 0)"
            case 6:
                return f"(p {self.relation()} {self.steady(0)})"
        return f"({self.integer(depth - 1)} {self.relation()} {self.steady(1)})"

    # Statements

    def block(self, budget, may_leave=False):
        for _ in range(self.rng.randint(1, 3)):
            if budget > 0 and self.chance(0.6):
                compound = (self.branch, self.branch, self.for_loop, self.while_loop, self.guarded)
                self.pick(*compound, self.guarded if self.in_helper else self.row_loop)(budget - 1)
            else:
                self.simple()
        if may_leave and self.chance(0.4):
            self.leave()

    def leave(self):
        last = f"return {self.integer(1)} % 61, {self.real(1)}" if self.in_helper else "continue"
        self.emit(self.pick(last, "break", "break", "continue") if self.loops else last)

    def simple(self):
        match self.rng.randrange(8 if self.in_helper else 18):
            case 0 | 1:
                self.emit(f"{self.pick('u', 'v')} = {self.integer()} % 53 - 9")
            case 2:
                self.emit(self.pick("u += 1", "u, v = v, u", f"v = {self.small()}"))
            case 3:
                self.emit(f"x {self.pick('=', '+=')} {self.real()}")
            case 4:
                self.emit(self.pick(f"y = {self.single()}", f"w = {self.wrapping()}"))
            case 5:
                name = self.fresh("s")
                self.emit(f"{name} = {self.steady(1)}")
                self.integers = [*self.integers, name]
            case 6 if self.fault is AssertionError:
                self.emit(f"assert {self.condition()} or {self.integer(1)} != 7")
            case 6 if self.fault is ValueError:
                with self.under(f"if {self.condition()} and {self.integer(1)} == 7:"):
                    self.emit("raise ValueError('seven')")
            case 6 if self.fault is NameError and self.in_helper:  # in a region, Python would carry it
                name = self.fresh("maybe")
                self.emit(f"if {self.condition()} or {self.integer(1)} != 7: {name} = {self.integer(1)}")
                self.emit(f"if {self.condition()}: u = {name} % 7")
            case 6 | 7:
                start, stop = (self.pick("", self.steady(1), self.integer(0)) for _ in range(2))
                name = self.fresh("view")
                self.emit(f"{name} = a[{start}:{stop}:{self.pick('', 2, -1, -3)}]")
                with self.under(f"if len({name}):"):
                    self.emit(f"x += {name}[{self.index(f'len({name})')}]")
            case 8 | 9 if self.outputs:
                self.update_output()
            case 10:
                self.emit(f"flat[{self.own}] += {self.real()}")
            case 11:
                row, columns = (
                    self.pick("i", self.index("len(t)")),
                    self.rng.sample(range(5), self.pick(2, 3, 5)),
                )
                self.emit(f"x += {' - '.join(f't[{row}, {column}]' for column in columns)}")
            case 12:
                first = self.pick("0", "7", f"{self.integer(0)} % 30")
                for offset in self.rng.sample(range(5), self.pick(2, 3, 4, 5)):
                    value = self.pick(self.real(1), f"row[{first} + {self.rng.randrange(5)}] + x")
                    self.emit(f"row[{first} + {offset}] = {value}")
            case 13 | 14 if self.has_scratch:
                k, other = (self.pick(self.index("6"), self.rng.randrange(6)) for _ in range(2))
                self.emit(f"own[{k}] = {self.real(1)}")
                self.emit(f"x += own[{other}]")
            case 15 if self.has_atomic:
                with self.under("with omp('atomic'):"):
                    self.emit(f"tally[{self.index('len(tally)')}] += {self.integer(1)}")
            case _:
                self.emit(f"row[{self.index('len(row)')}] = {self.real()}")

    def update_output(self):
        name = self.pick(*self.outputs)
        self.emit((REDUCTIONS[name][1] if name in REDUCTIONS else "last = {}").format(self.integer()))

    def branch(self, budget):
        with self.under(f"if {self.condition()}:"):
            self.block(budget, may_leave=True)
        for line in self.pick([], [], ["else:"], [f"elif {self.condition()}:", "else:"]):
            with self.under(line):
                self.block(budget - 1, may_leave=True)

    def guarded(self, budget):
        """An index that a test keeps in range, or only just fails to."""
        name, slack = self.fresh("g"), self.pick(0, 0, 1) if self.fault is IndexError else 0
        self.emit(f"{name} = {self.steady()}")
        low, high = self.pick(0, 0, 1, -1, -2), f"len(a) + {slack}"
        inside = self.pick(
            f"{low} <= {name} < {high}",
            f"not ({name} < {low} or {name} >= {high})",
            f"{name} >= {low} and {name} <= {high} and {name} != {high}",
            f"({name} > {low} - 1) & ({high} > {name})",
        )
        with self.under(f"if {inside}:", name):
            self.emit(f"x += a[{name}]")
            self.block(budget - 1, may_leave=True)

    def loop_body(self, budget):
        self.loops += 1
        self.emit("x += 1")  # shows every pass
        self.block(budget, may_leave=self.chance(0.2))
        if self.chance(0.5):
            now_and_then = f"(v + {self.integers[-1]}) % 3 == 0"
            with self.under(f"if {self.pick(self.condition(), now_and_then)}:"):
                self.leave()
        self.loops -= 1

    def otherwise(self, budget):
        if self.chance(0.25):
            with self.under("else:"):
                self.block(budget - 1, may_leave=True)

    def for_loop(self, budget):
        name, x, y = self.fresh("k"), self.steady(1), self.integer(1)
        step = self.pick(1, 2, 3, -1, -2, f"({self.integer(0)} % 5 - 2 or 3)", "(p or 1)")
        bounds = self.pick(
            *(self.rng.randint(0, 5), "m", f"{y} % 6", f"{x} - 1, {x} + 2", f"{x}, {x} + {y} % 5"),
            *(f"{x} % 9, {y} % 9, {step}", f"{x}, {x} + {self.small()}, {step}", f"m, -2, {step}"),
        )
        survives = self.chance(0.4)
        if survives:
            self.emit(f"{name} = -1")
        with self.under(f"for {name} in range({bounds}):", name):
            self.loop_body(budget)
        if survives and self.chance(0.4):  # a search: only a `break` reaches what follows
            with self.under("else:"):
                self.leave()
        else:
            self.otherwise(budget)
        if survives:
            self.integers = [*self.integers, name]
            self.emit(f"x += {name}")

    def while_loop(self, budget):
        name = self.fresh("c")
        self.emit(f"{name} = {self.pick('3', 'm', self.integer(1))} % 6")
        test = self.pick(f"{name} > 0", f"{name} > 0 and {self.condition(1)}", "True")
        with self.under(f"while {test}:", name):
            self.emit(f"{name} -= 1")
            if test == "True":
                with self.under(f"if {name} < 0:"):
                    self.emit("break")
            self.loop_body(budget)
        self.otherwise(budget)

    def row_loop(self, budget):
        """A loop that may have lanes of its own, unless its iterations depend on each other."""
        name, stop = self.fresh("k"), self.pick("len(row) - 2", "17", f"{self.integer(1)} % 30")
        bounds = self.pick(f"2, {stop}", f"2, {stop}", f"{stop}, 1, -1", f"2, {stop}, 2")
        others = (f"{name} - 1", f"{name} + 1", f"{name} // 2", f"{name} - {name}", f"-{name}", "3")
        target = self.pick(name, name, name, *others[:3])
        source = self.pick(target, target, f"{target} - 1", self.pick(name, *others))
        with self.under(f"for {name} in range({bounds}):", name), contextlib.ExitStack() as stack:
            if self.chance(0.3):
                stack.enter_context(self.under(f"if {self.condition()}:"))
            if self.chance(0.2):
                shift = self.fresh("k")
                stack.enter_context(self.under(f"for {shift} in range(2):", shift))
                target = source = self.pick(target, f"{target} + {shift} - 1")
            self.emit(f"row[{target}] = row[{source}] * 0.5 + {self.real(1)}")
            if self.chance(0.5):  # what passes from one iteration to the next
                sums = (f"x += row[{target}]", f"v += {name} % 3", f"v = max(v, {self.steady(1)})")
                others = (
                    f"y = y * 0.5 + np.float32({name})",
                    f"u = (u * 3 + {name}) % 17",
                    f"flat[{self.own}] += 1",
                )
                self.emit(self.pick(*sums, *others))
            if self.outputs and self.chance(0.4):
                self.update_output()

    # Functions

    def begin_variables(self):
        self.emit("y, w = np.float32(x) * 0.7, b[v % len(b)]")

    def helper(self, name):
        self.integers, self.in_helper = ["n", "m", "p"], True
        with self.under(f"def {name}(u, h, x, a, b, t, keys, n, m, p):", "h"):
            self.emit("v = h % 11")
            self.begin_variables()
            self.block(2)
            self.emit("return (u + v) % 61, x")
        self.helpers.append(name)

    def region(self):
        self.integers, self.in_helper = ["n", "m", "p"], False
        self.outputs = [name for name in (*REDUCTIONS, "last") if self.chance(0.25)]
        clauses = [f"reduction({REDUCTIONS[name][0]}: {name})" for name in self.outputs if name != "last"]
        clauses += ["lastprivate(last)"] * ("last" in self.outputs) + ["collapse(2)"] * self.collapsed
        directive = " ".join([oracle.LOOP, *clauses])
        if not self.outputs and self.chance(0.2):
            directive = "target"
        self.emit(f"@jit(boundscheck={self.fault is IndexError or self.chance(0.8)})")
        with self.under(f"def kernel({PARAMETERS}):"):
            self.emit("total, bits, most, whole, least, seen, last = 5, 6, -7, 0.5, 4, False, -8")
            with self.under(f"with omp('{directive}'):"), contextlib.ExitStack() as stack:
                for name, stop in [("i", "n"), ("j", "m")][: 1 + self.collapsed]:
                    bounds = self.pick(stop, stop, f"1, {stop}", f"{stop} - 1, -1, -1", f"0, {stop}, 3")
                    stack.enter_context(self.under(f"for {name} in range({bounds}):", name))
                self.emit(f"row = out[{self.own}]")
                self.emit(f"u, v, x = {self.steady(1)}, int(keys[i]), a[i]")
                self.begin_variables()
                if self.has_scratch:
                    self.emit("own = np.zeros(6)")
                self.pick(self.row_loop, self.row_loop, self.for_loop, self.while_loop)(1)
                self.block(self.pick(0, 1, 2, 2, 3))
                self.emit(f"flat[{self.own}] += x + y + (u * 64 + v) + int(w % 101)")
            self.emit("return total, bits, most, whole, least, seen, last")

    def arguments(self):
        """A function that makes equal arguments each time. A deep copy would lose their layouts."""
        n, m, p = (
            self.pick(0, 1, 5, 16, 23, 33, 41, 67, 70),
            self.pick(1, 2, 3, 5, 9),
            self.rng.randint(-3, 6),
        )
        n = n if not self.collapsed else n // 3
        owners, size = (n, m)[: 1 + self.collapsed], max(2, n + self.pick(0, 0, 1, 8))
        shapes = [(*owners, ROW), owners, (7,), (size,), (19,), (size, 5), (size,)]
        dtypes = [float, float, int, float, self.narrow, float, self.pick("int8", "int32", "int64")]
        layouts, seed = [self.pick(*LAYOUTS) for _ in shapes], self.rng.randrange(1 << 30)

        def make():
            arrays = [
                oracle.random(*pair, seed + k) for k, pair in enumerate(zip(shapes, dtypes, strict=True))
            ]
            arrays[-1] = arrays[-1] % 29 - 9
            return (*(layout(array) for layout, array in zip(layouts, arrays, strict=True)), n, m, p)

        return make


LAYOUTS = (
    *[np.ascontiguousarray] * 4,
    np.asfortranarray,
    lambda array: array[::-1].copy()[::-1],
    lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
)
