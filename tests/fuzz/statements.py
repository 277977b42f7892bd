"""Random statements. They write only to the variables and the elements that their iteration owns."""

import contextlib

from tests.fuzz.expressions import COMPLEX, FLOATS, INTEGERS, Expressions

ROW = 37  # elements of `out` that each iteration owns
SCRATCH = 72  # more than any loop has iterations
# Each output's reduction and update. Sums of floats are of whole numbers, and so exact in any order.
OUTPUTS = {
    "total": ("+", "total += {}"),
    "bits": ("^", "bits ^= {}"),
    "mask": ("&", "mask &= {} | 5"),
    "most": ("max", "most = max(most, {})"),
    "whole": ("+", "whole -= float({})"),
    "least": ("min", "if (z := {}) < least: least = z"),
    "seen": ("||", "seen = seen or {} == 3"),
    "product": ("*", "product *= np.int64({}).astype(np.int16) | 1"),
    "last": (None, "last = {}"),
    "peak": ("max", "peak = {}"),
}
# Ways to a maximum, which differ in what they do with NaN.
PEAKS = "max(peak, {0})", "np.maximum(peak, {0})", "np.fmax({0}, peak)", "z if (z := {0}) > peak else peak"


class Statements(Expressions):
    # What `scope` restores
    _SCOPED = (
        "integers",
        "variables",
        "places",
        "mine",
        "row",
        "own",
        "loops",
        "outputs",
        "may_fork",
        "scratch",
    )

    def __init__(self, seed):
        super().__init__(seed)
        self.lines, self.depth, self.serial = [], 0, 0
        self.budget = 0  # of statements
        self.used = set()  # the kinds of statement so far
        self.mine = []  # the variables that may be assigned: an integer, and one for each type of the palette
        self.own = self.row = self.scratch = None  # this iteration's index, row of `out` and scratch array
        self.loops = 0  # that `break` could leave
        self.outputs = []
        self.may_fork = False
        self.peak = self.pick(*PEAKS)
        self.short_width, self.is_flat = self.pick(2, 3, 3, 4, 5), False  # of the rows of `short`

    def fresh(self, prefix):
        self.serial += 1
        return f"{prefix}{self.serial}"

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    @contextlib.contextmanager
    def scope(self):
        saved = {name: getattr(self, name) for name in self._SCOPED}
        yield
        vars(self).update(saved)

    @contextlib.contextmanager
    def under(self, line, *integers):
        """An indented block, in which more integers can be read."""
        self.emit(line)
        with self.scope():
            self.integers = [*self.integers, *integers]
            self.depth += 1
            yield
            self.depth -= 1

    def value(self, dtype=None):
        return self.typed(dtype or self.palette[0], self.pick(1, 1, 2, 2, 3 if self.has("deep") else 1))

    def accumulate(self, value, dtype=None):
        """Makes a value count in the result."""
        dtype = dtype or self.palette[0]
        self.emit(f"{self.mine[1 + self.palette.index(dtype)]} += {value}")

    def block(self, may_leave=False):
        for _ in range(self.pick(1, 1, 2, 3)):
            self.statement()
            if self.budget <= 0:
                break
        if may_leave and self.has("leaving") and self.chance(0.5):
            self.leave()

    def statement(self):
        self.budget -= 1
        kinds = [self.assignment] * 3
        for feature, kind, is_possible in (
            *(("branches", self.branch, self.budget > 0),) * 2,
            ("guards", self.guarded, self.budget > 0),
            *(("for", self.for_loop, self.budget > 0),) * 2,
            *(("while", self.while_loop, self.budget > 0),) * 2,
            ("views", self.view, True),
            ("large integers", self.hashing, True),
            ("mixed types", self.mixed_loop, self.palette[0] in FLOATS),
            ("tables", self.table_row, True),
            ("vectors", self.vector, self.palette[0] not in COMPLEX),
            *(("faults", self.check, True),) * 2,
            ("scratch", self.use_scratch, self.scratch),
            ("stencils", self.stencil, self.own),
            ("products", self.product, self.own),
            ("steps", self.stepped, self.own),
            ("short rows", self.short_row, self.own),
            ("rows", self.store, self.row),
            ("groups", self.group, self.row),
            ("row loops", self.row_loop, self.row),
            ("slices", self.slices, self.row and self.palette[0] not in COMPLEX),
            ("records", self.record, self.own),
            ("tallies", self.tally, self.own),
            ("print", self.show, self.own),
            ("outputs", self.update_output, self.outputs),
            ("levels", self.fork, self.may_fork),
        ):
            if is_possible and self.has(feature):
                kinds += [kind] * (1 if kind in self.used else 5)
        self.used.add(kind := self.pick(*kinds))
        kind()

    def fork(self):
        raise NotImplementedError

    def tally(self):
        raise NotImplementedError

    # Simple statements

    def assignment(self):
        u, k = self.mine[0], self.rng.randrange(len(self.palette))
        x, dtype = self.mine[1 + k], self.palette[k]
        match self.rng.randrange(8):
            case 0 | 1:
                self.emit(self.pick(*[f"{u} = {self.integer(2)} % 53 - 9"] * 3, f"{u} += 1"))
            case 2:
                self.emit(f"{u}, {x} = {self.integer()} % 31, {self.typed(dtype)}")
            case 3:
                self.emit(f"{(name := self.fresh('s'))} = {self.steady(1)}")
                self.integers = [*self.integers, name]
                self.accumulate(self.element(dtype), dtype)
            case _:
                self.emit(f"{x} {self.pick('=', '+=', '+=', '-=', '*=')} {self.value(dtype)}")

    def leave(self):
        last = "continue" if self.own else f"return {self.integer()} % 61, {self.typed(self.palette[0])}"
        self.emit(self.pick(last, "break", "break", "continue") if self.loops else last)

    def check(self):
        """May raise the kernel's error."""
        rarely = f"{self.condition()} and {self.integer(0)} % 7 == 2"
        if self.fault is IndexError:
            self.accumulate(f"a0[{self.steady(1)}]")
        elif self.fault is ZeroDivisionError:
            self.emit(f"{self.mine[0]} = 40 {self.pick('//', '%')} ({self.integer()} - 7)")
        elif self.fault is AssertionError:
            message = self.pick("", ", 'seven'", f", f'at {{{self.integer(0)}}}'")
            self.emit(f"assert not ({rarely}){message}")
        elif self.fault is ValueError:
            converts = (
                f"{self.mine[0]} = {self.pick('int', 'round', 'math.floor')}(math.nan if {rarely} else 2.5)"
            )
            self.emit(self.pick(f"if {rarely}: raise ValueError('seven')", converts))
        elif self.fault is OverflowError:
            self.overflow()
        elif not self.own:  # only in a helper: in a region, Python would carry the value
            self.emit(f"if not ({rarely}): {(name := self.fresh('maybe'))} = {self.integer()}")
            self.emit(f"if {self.condition()}: {self.mine[0]} = {name} % 7")
        else:
            self.accumulate(f"{self.call()}[1]")

    def overflow(self):
        """Python raises as it converts, and so just where a single operation before that passes 64 bits."""
        x, y, u = f"({self.integer()} % 64 - 32)", f"({self.integer(0)} % 64)", self.mine[0]
        large = self.pick(
            f"{x} * {2**58 + 2**54}",
            f"({x} << 58) {self.pick('+', '-')} ({y} << 54)",
            f"{x} << {y} // 3 + 39",
            f"({x} * {2**26}) * ({y} * {2**26 + 2**24})",
            f"({x} % 5) ** ({y} // 2 + 2)",
        )
        narrow = f"np.{self.pick('int8', 'uint8', 'uint64')}({x} * 4 + {self.pick(0, 1, 127)} + {y} // 60)"
        self.emit(f"{u} = int({self.pick(f'np.int64({large})', f'np.int64({large})', narrow)} % 53)")
        if self.own:
            self.emit(f"result0[{self.own}] += {u}")

    def hashing(self):
        """Wraps in a loop, where only the mask after it says that it may."""
        name, k = self.fresh("hash"), self.fresh("k")
        self.emit(f"{name} = {self.integer(0)}")
        with self.under(f"for {k} in range({self.pick(3, 'm')}):", k):
            term = f"{self.pick('+', '^')} {self.wrapping(1)}{self.pick('', '', ' & 2**64 - 1')}"
            self.emit(f"{name} = {name} * 1099511628211 {term}")
        self.emit(f"{self.mine[0]} = ({name} & 2**64 - 1) % 53")

    def mixed_loop(self):
        """The variable is Python's until a pass makes it NumPy's."""
        name, k, dtype = self.fresh("mixed"), self.fresh("k"), self.palette[0]
        self.emit(f"{name} = {self.weak(dtype)}")
        with self.under(f"for {k} in range({self.integer(0)} % 3):", k):
            guard = f"if {self.condition(0)}: " * self.chance(0.4)
            x = self.pick(self.typed(dtype, 0), self.mixed(dtype, 1))
            self.emit(
                f"{guard}{name} = {self.pick(f'{name} + {x}', f'{name} * 0.9 - {x}', f'max({name}, {x})', x)}"
            )
        self.accumulate(f"np.{dtype}({name} {self.pick('/ 3', '* 0.1', f'* np.float32({self.integer(0)})')})")

    def show(self):
        self.emit(f"if {self.condition()}: print({self.own}, f'{{{self.integer()}:4d}}', {self.mine[1]})")

    def update_output(self):
        name, value = self.pick(*self.outputs), self.integer()
        if name == "seen" and self.fault:  # whether `or` skips a fault would depend on the order
            self.emit(f"z = {value}")
            value = "z"
        self.output(name, value)

    def output(self, name, value):
        if name == "peak":  # `+ 0` hides the sign of a zero, which depends on the order
            value = self.peak.format(f"np.float64({self.cast('float64', 0)} + 0)")
        self.emit(OUTPUTS[name][1].format(value))

    # Arrays

    def view(self):
        start, stop = (self.pick("", self.steady(1), self.integer(0)) for _ in range(2))
        name, section = self.fresh("view"), f"{start}:{stop}:{self.pick('', 2, -1, -3)}"
        whole = self.pick("a0", "a0", f"t[:, {self.index('t.shape[1]')}]", f"t.T[{self.pick(1, -1)}]")
        self.emit(f"{name} = {whole}[{section}]")
        with self.under(f"if {self.pick(f'len({name})', f'{name}.size > 0')}:"):
            self.accumulate(f"{name}[{self.index(f'len({name})')}]")

    def table_row(self):
        row = self.pick("i" if "i" in self.integers else "0", self.index("len(t)"))
        columns = self.rng.sample(range(5), self.pick(2, 3, 5))
        self.accumulate(" - ".join(f"t[{row}, {column}]" for column in columns))

    def store(self):
        self.emit(f"{self.row}[{self.index(ROW)}] {self.pick('=', '=', '+=')} {self.value()}")

    def group(self):
        """Loads and stores of neighbouring elements in any order, which may be moved as one short row."""
        first, width = self.pick("0", "7", f"{self.integer(0)} % 30"), self.pick(2, 3, 4, 5)

        def place():
            row = self.pick(*[self.row] * 5, f"alias[{self.own}]" if self.has("aliases") else self.row)
            return f"{row}[{self.pick(*[first] * 7, '1')} + {self.rng.randrange(width)}]"

        for _ in range(self.rng.randint(3, 7)):
            target = place() if self.chance(0.75) else self.mine[1]
            guard = f"if {self.condition(0)}: " * self.chance(0.12)
            value = self.pick(self.mine[1], f"{place()} + {self.mine[1]}", f"{place()} - {place()}")
            self.emit(f"{guard}{target} = {value}")

    def axis(self):
        """One of the iteration's own indices. None is negative, or past the longest loop."""
        return self.pick(*self.own.split(", "))

    def use_scratch(self):
        def element():
            i = self.axis()
            along = (i, f"{SCRATCH - 1} - {i}", f"{i} - 2", f"{i} % 10", f"2 * {i} % {SCRATCH}")
            return f"{self.scratch}[{self.pick(self.index(10), self.rng.randrange(10), *along)}]"

        if self.chance(0.5):
            with self.under(f"for {(k := self.fresh('k'))} in range({self.pick(10, SCRATCH)}):", k):
                self.emit(f"{self.scratch}[{k}] = a0[({self.axis()} + {k}) % len(a0)]")
        self.emit(f"{element()} = {self.typed(self.palette[0])}")
        self.accumulate(f"{element()} - {element()}")

    def stencil(self):
        i, j = self.axis(), self.axis()
        shifts = [(self.rng.randint(-1, 2), self.rng.randint(-1, 2)) for _ in range(self.pick(1, 3, 5))]
        self.accumulate(" - ".join(f"grid[{i} + {down}, {j} + {across}]" for down, across in shifts))

    def product(self):
        i, j, k = self.axis(), self.axis(), self.fresh("k")
        with self.under(f"for {k} in range({self.pick('m', 3, 'min(11, n)', 'len(grid)', i)}):", k):
            left, right = (self.pick(f"grid[{x}, {k}]", f"grid[{k}, {x}]") for x in (i, j))
            self.accumulate(f"{left} * {self.pick(right, right, self.typed(self.palette[0], 0))}")

    def stepped(self):
        start = f"{self.pick(2, 3, 4, 5, 8, -1, -2, -3, 'm')} * {self.axis()}"
        offsets = [self.pick(0, 1, 2, 3, self.axis()) for _ in range(self.pick(1, 2, 3))]
        self.accumulate(" - ".join(f"wide[{start} + {offset}]" for offset in offsets))

    def short_row(self):
        """Stores to rows that follow each other without a gap."""
        width = self.short_width
        for k in self.rng.sample(range(width), width - self.chance(0.2)):
            place = f"short[{width} * i + {k}]" if self.is_flat else f"short[{self.own}, {k}]"
            self.emit(f"{place} {self.pick(*'=' * 9, '+=')} {self.typed(self.palette[0], self.pick(0, 1))}")

    def record(self):
        def field(name):
            return self.pick(f"cells[{self.own}]['{name}']", f"cells['{name}'][{self.own}]")

        self.emit(f"{field('k')} = {self.integer()} % 99")
        self.emit(f"{field('x')} {self.pick('=', '+=')} {self.typed(self.palette[0])}")
        self.accumulate(field("x"))

    def vector(self):
        name, dtype, x = self.fresh("vector"), self.palette[0], self.mine[1]
        row = f"t[{self.index('len(t)')}, {self.pick(':3', '1:4', '::2', '3:0:-1')}]"
        made = f"np.array(({x}, {self.typed(dtype)}, {x}))"
        self.emit(f"{name} = {self.pick(f'{row} * {x}', f'{row}.copy()', made, f'np.full(3, {x})')}")
        changes = (f"{name} += t[0, 2:]", f"{name}[{self.index(3)}] = {x}", f"{name} = {name}[::-1] - {name}")
        self.emit(self.pick(*changes, f"{name}[1:] = {name}[:-1]"))
        if dtype in INTEGERS and self.chance(0.5):
            total = self.pick(f"{name}.max()", f"np.min({name})", f"{name} @ {name}", f"{name}.sum()")
            self.accumulate(f"({total}).astype(np.{dtype})")
        elif self.row and self.chance(0.5):
            self.emit(f"{self.row}[4:7] {self.pick('=', '-=')} {name}")
        else:
            self.accumulate(f"{name}[{self.index(3)}]")

    def slices(self):
        """Source and destination may overlap."""
        length = self.pick(2, 5, 17, f"{self.integer(0)} % 18")

        def section():
            start, step = self.pick(0, 1, 2, f"{self.integer(0)} % 3"), self.pick(1, 1, 2)
            forwards = f"{self.row}[{start}:{start} + {step} * ({length}):{step}]"
            return forwards + "[::-1]" * self.chance(0.2)

        x = self.mine[1]
        value = self.pick(x, (source := section()), f"{section()} * {x}", f"{section()} - {section()}")
        target = section()
        if value == source and (":2]" in source) != (":2]" in target):
            value = f"+{value}"  # with unequal steps, NumPy's plain copy may read what it has written
        self.emit(f"{target} {self.pick('=', '=', '+=')} {value}")

    # Control flow

    def branch(self):
        with self.under(f"if {self.condition(self.pick(1, 1, 2))}:"):
            self.block(may_leave=True)
        for line in self.pick([], [], ["else:"], [f"elif {self.condition()}:", "else:"]):
            with self.under(line):
                self.block(may_leave=True)

    def guarded(self):
        """An index that a test keeps in range, or only just fails to."""
        name, slack = self.fresh("g"), self.pick(0, 1) if self.fault is IndexError else 0
        self.emit(f"{name} = {self.steady()}")
        low, high = self.pick(0, 0, 1, -1, -2), f"len(a0) + {slack}"
        inside = self.pick(
            f"{low} <= {name} < {high}",
            f"not ({name} < {low} or {name} >= {high})",
            f"{name} >= {low} and {name} <= {high} and {name} != {high}",
            f"({name} > {low} - 1) & ({high} > {name})",
        )
        with self.under(f"if {inside}:", name):
            self.accumulate(f"a0[{name}]")
            self.block(may_leave=True)

    def loop_body(self):
        self.loops += 1
        self.accumulate(1)  # shows every pass
        self.block(may_leave=self.chance(0.2))
        if self.has("leaving") and self.chance(0.6):
            now_and_then = f"({self.mine[0]} + {self.integers[-1]}) % 3 == 0"
            with self.under(f"if {self.pick(self.condition(), now_and_then)}:"):
                self.leave()

    def otherwise(self):
        if self.has("leaving") and self.chance(0.25):
            with self.under("else:"):
                self.block(may_leave=True)

    def for_loop(self):
        name, x, y = self.fresh("k"), self.steady(1), self.integer(self.pick(0, 1))
        step = self.pick(1, 2, 3, -1, -2, f"({self.integer(0)} % 5 - 2 or 3)", "(p or 1)")
        bounds = self.pick(
            *(self.rng.randint(0, 5), "m", f"{y} % 6", f"{x} - 1, {x} + 2", f"{x}, {x} + {y} % 5"),
            *(f"{x} % 9, {y} % 9, {step}", f"{x}, {x} + {self.small()}, {step}", f"m, -2, {step}"),
        )
        survives = self.chance(0.3)
        if survives:
            self.emit(f"{name} = -1")
        with self.under(f"for {name} in range({bounds}):", name):
            self.loop_body()
        if survives and self.chance(0.4):  # a search: only a `break` reaches what follows
            with self.under("else:"):
                self.leave()
        else:
            self.otherwise()
        if survives:
            self.emit(f"{self.mine[0]} = ({self.mine[0]} + {name}) % 59")
            self.integers = [*self.integers, name]

    def while_loop(self):
        name = self.fresh("c")
        self.emit(f"{name} = {self.pick('3', 'm', self.integer(0), self.integer(1))} % 6")
        test = self.pick(f"{name} > 0", f"{name} > 0 and {self.condition()}", "True")
        with self.under(f"while {test}:", name):
            self.emit(f"{name} -= 1")
            if test == "True":
                self.emit(f"if {name} < 0: break")
            self.loop_body()
        self.otherwise()

    def row_loop(self):
        """A loop that may have lanes of its own, unless its iterations depend on each other."""
        row, u, x = self.row, *self.mine[:2]
        name, stop = self.fresh("k"), self.pick(f"len({row}) - 2", "17", f"{self.integer(0)} % 30")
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
            factor = 0.5 if self.palette[0] in FLOATS else 3
            self.emit(f"{row}[{target}] = {row}[{source}] * {factor} + {self.typed(self.palette[0])}")
            if self.chance(0.5):  # what passes from one iteration to the next
                sums = (f"{x} += {row}[{target}]", f"{u} += {name} % 3", f"{u} = max({u}, {self.steady(1)})")
                others = (f"{x} = {x} * {factor} + 1", f"{u} = ({u} * 3 + {name}) % 17", f"{row}[0] += 1")
                self.emit(self.pick(*sums, *others))
            if self.outputs and self.chance(0.4):
                self.update_output()
