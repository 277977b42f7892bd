"""A region reads Python objects afresh, and the code that a read runs sees what it would see in Python."""

import collections
import copy
import enum
import functools
import itertools
import operator
import types

import numpy as np
import pytest

from offloom import CompileError, jit, omp
from tests.libraries import require
from tests.oracle import agrees, loop_over, module_from

CALLS = 10  # enough for the launcher to take over
GRAVITY = 9.81


@pytest.fixture
def reader(tmp_path, on_host):
    """Makes a function that evaluates an expression of `x`, after it has changed `cells`."""

    def reader(expression):
        source = f"""
            @jit
            def kernel(x, cells):
                with omp("target map(from: result)"):
                    cells[0] += 5
                    result = {expression}
                return result
        """
        return module_from(tmp_path, source).kernel

    return reader


def repeated(kernel, x, cells=None):
    cells = np.zeros(1) if cells is None else cells
    return [kernel(x, cells) for _ in range(CALLS)][-1]


# Enumerations


@pytest.fixture
def steel():
    class Material(enum.Enum):
        STEEL = [2.0, 1]  # noqa: RUF012

        def __init__(self, value):
            self.cells, self.grade, self.price = np.zeros(1), 1, 3.0

        def weight(self, volume):
            return self.value[0] * volume * GRAVITY

        @property
        def first(self):
            return self.cells[0]

        @enum.property
        def pull(self):
            return GRAVITY

        @property
        def digits(self):
            return len(str(GRAVITY))

        def __bool__(self):
            return self.price > 0

        def __eq__(self, other):
            return isinstance(other, str) and self.price > 0

        __hash__ = enum.Enum.__hash__

    return Material.STEEL


@pytest.mark.parametrize(
    "expression",
    [
        *("x.weight(3)", "x.value[0]", "x.price", "x.pull", "x.digits", "x.value[x.grade]"),
        *("1 if x else 2", "x == 'steel'", "'steel' != x"),
    ],
)
def test_what_an_enumeration_reaches_is_read_afresh(reader, steel, monkeypatch, expression):
    kernel = reader(expression)
    before = repeated(kernel, steel)
    assert before == kernel.py_func(steel, np.zeros(1))
    monkeypatch.setitem(globals(), "GRAVITY", 1.625)
    steel.value[0], steel.price, steel.grade = 7.0, -1.0, 0
    assert kernel(steel, np.zeros(1)) == kernel.py_func(steel, np.zeros(1)) != before


def test_an_enumerations_property_sees_the_regions_writes(reader, steel):
    assert repeated(reader("x.first"), steel, steel.cells) == 5 * CALLS


def test_the_attributes_of_a_string_are_read_afresh(reader):
    class Unit(str):
        scale = 1.0

    kernel, other = reader("x.scale if x == 'm' else 0.0"), Unit("m")
    other.scale = 2.0
    assert (repeated(kernel, Unit("m")), repeated(kernel, other), repeated(kernel, Unit("s"))) == (1, 2, 0)


def test_a_number_with_operators_of_its_own_is_refused(reader):
    class Angle(float):
        def __add__(self, other):
            return (float(self) + other) % 360

    with pytest.raises(CompileError, match=r"'x' is a Angle.*float\(\)"):
        repeated(reader("x + 10"), Angle(355))
    assert repeated(reader("x | 2"), enum.IntFlag("Bits", "A B").A) == 3


# Hooks that compile


class Holder:
    def __init__(self):
        self.cells, self.n = np.zeros(1), 4


class WithGetattr(Holder):
    def __getattr__(self, name):
        if name == "first":
            return self.cells[0]
        raise AttributeError(name)


class Cell:
    index = 0

    def __get__(self, instance, owner):
        return self if instance is None else instance.cells[self.index]


class Doubled(property):
    def __get__(self, instance, owner):
        return self.fget(instance) * 2


class WithDescriptor(Holder):
    first = Cell()


class WithSubclassOfProperty(Holder):
    first = Doubled(lambda self: self.cells[0] / 2)


class WithSlots:
    __slots__ = ("cells", "first")

    def __init__(self):
        self.cells = np.zeros(1)

    __getattr__ = WithGetattr.__getattr__


class Proxy:
    def __init__(self):
        self.inner = WithDescriptor()

    def __getattr__(self, name):
        return getattr(self.inner, name)


class WithGetitem(Holder, dict):
    def __getitem__(self, key):
        return self.cells[0]


class WithMissing(Holder, dict):
    def __missing__(self, key):
        return self.cells[0]


class WithLen(Holder, list):
    def __len__(self):
        return int(self.cells[0])


def module_with_getattr():
    module, cells = types.ModuleType("lazy"), np.zeros(1)
    module.cells, module.__getattr__ = cells, lambda name: cells[0]
    return module


def class_with_descriptor():
    class OfClass:
        def __get__(self, instance, owner):
            return owner.cells[0]

    return type("Settings", (), {"cells": np.zeros(1), "first": OfClass()})


@pytest.mark.parametrize(
    ("make", "expression"),
    [
        *((make, "x.first") for make in (WithGetattr, WithDescriptor, WithSubclassOfProperty, WithSlots)),
        *((make, "x.first") for make in (Proxy, module_with_getattr, class_with_descriptor)),
        *((WithGetitem, "x['first']"), (WithMissing, "x['first']"), (WithLen, "len(x)")),
    ],
)
def test_a_hook_sees_the_regions_writes(reader, make, expression):
    x = make()
    assert repeated(reader(expression), x, x.cells) == 5 * CALLS


def test_a_hook_sees_the_devices_copy(discrete):
    @jit
    def peek(x, out):
        with omp("target data map(x.cells)"):
            with omp("target"):
                x.cells[0] = 5
            with omp("target"):
                out[0] = x.first

    agrees(peek, WithGetattr(), np.zeros(1))


@pytest.mark.parametrize("make", [WithGetattr, WithDescriptor, WithSlots, module_with_getattr])
def test_a_stored_attribute_hides_the_hook_while_it_is_there(reader, make):
    kernel, x = reader("x.first"), make()
    x.first = np.float64(-1)
    assert repeated(kernel, x, x.cells) == -1
    del x.first
    assert repeated(kernel, x, x.cells) == x.cells[0]
    x.first = np.float64(-2)
    assert kernel(x, x.cells) == -2


def test_a_stored_item_hides_the_hook_while_it_is_there(reader):
    kernel, x = reader("x['first']"), WithMissing()
    x["first"] = np.float64(-1)
    assert repeated(kernel, x, x.cells) == -1
    x.clear()
    assert kernel(x, x.cells) == x.cells[0]


def test_a_class_may_gain_and_lose_a_property(reader):
    class Patched(Holder):
        first = np.float64(-1)

    kernel, x = reader("x.first"), Patched()
    assert repeated(kernel, x, x.cells) == -1
    Patched.first = property(lambda self: self.cells[0])
    assert repeated(kernel, x, x.cells) == x.cells[0]
    Patched.first = 2
    assert kernel(x, x.cells) == 2


# Hooks that do not compile


class Options:
    def __init__(self):
        self._values = {"cells": np.zeros(1), "n": 4, "dt": 0.5}

    def __getattr__(self, name):
        try:
            return self._values[name]
        except KeyError:
            raise AttributeError(name) from None

    def resize(self, n):
        self._values["n"] = n


class Bunch(dict):
    __getattr__ = dict.get

    def __init__(self):
        super().__init__(cells=np.zeros(1), n=4, dt=0.5)

    def resize(self, n):
        self["n"] = n


class Computing(Holder):
    def __getattribute__(self, name):
        if name == "dt":
            return float(np.linspace(0, 1, 3)[1])
        if name == "first":
            return self.cells.tolist()[0]
        return object.__getattribute__(self, name)

    def resize(self, n):
        self.n = n


@pytest.mark.parametrize("make", [Options, Bunch])
def test_a_hook_that_hands_on_stored_values_is_read_at_each_launch(reader, make):
    kernel, x = reader("x.cells[0] + x.n * x.dt"), make()
    assert repeated(kernel, x, x.cells) == 5 * CALLS + 2
    x.resize(8)
    assert kernel(x, x.cells) == x.cells[0] + 4


def test_a_torch_modules_buffers_are_read(reader):
    require("torch")
    import torch

    (x := torch.nn.Module()).register_buffer("cells", torch.zeros(1))
    assert repeated(reader("x.cells[0]"), x, x.cells) == 5 * CALLS


def test_a_data_frames_column_has_a_shape(reader):
    require("pandas")
    import pandas as pd

    assert repeated(reader("x.mass.shape[0]"), pd.DataFrame({"mass": [1.0, 2.0]})) == 2


def test_a_hook_is_refused_once_it_could_see_the_regions_writes(reader):
    kernel, x = reader("x.first + x.dt + x.n"), Computing()
    assert repeated(kernel, x) == 4.5
    x.resize(8)
    x.cells[0] = 1
    assert repeated(kernel, x) == 9.5
    with pytest.raises(CompileError, match=r"'x.first' runs Python.*array that the region writes. Read it"):
        kernel(x, x.cells)


class Caching(Holder):
    computed = 0

    @functools.cached_property
    def points(self):
        self.computed += 1
        return np.linspace(0, 3, self.n)

    @functools.cached_property
    def total(self):
        return self.summed()

    @functools.cached_property
    def indexed(self):
        return self[0]

    alias = property(operator.attrgetter("total"))

    def summed(self):
        return self.cells.sum()

    def __getitem__(self, k):
        return self.cells[k]


def test_a_cached_property_is_computed_once_for_each_object(reader):
    kernel = reader("x.points[1]")
    for n, step in (4, 1), (7, 0.5):
        x = Caching()
        x.n = n
        assert (repeated(kernel, x, x.cells), x.computed) == (step, 1)


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("name", ["total", "indexed"])
def test_a_cached_property_is_not_filled_ahead_of_the_regions_writes(reader, name, is_warm):
    kernel, x = reader(f"x.{name}"), Caching()
    if is_warm:
        assert repeated(kernel, Caching()) == 0
    for _ in range(2):
        with pytest.raises(CompileError, match="may read an array that the region writes"):
            kernel(x, x.cells)
    assert getattr(x, name) == 0 == kernel(x, x.cells)


def test_a_property_of_a_built_in_getter_is_followed(reader):
    x = Caching()
    with pytest.raises(CompileError, match="may read an array"):
        reader("x.alias")(x, x.cells)


def test_a_dicts_default_is_judged_too(reader):
    kernel, cells = reader("x['k']"), np.zeros(1)
    assert repeated(kernel, collections.defaultdict(lambda: 3)) == 3
    assert repeated(kernel, collections.Counter()) == 0
    with pytest.raises(CompileError, match="may read an array"):
        reader("x['k']")(collections.defaultdict(lambda: cells[0]), cells)


class Counting:
    reads, tickets = 0, itertools.count()

    def __getattr__(self, name):
        if name == "ticket":
            return next(self.tickets)
        self.reads += 1
        return 1


@pytest.mark.parametrize("name", ["ticket", "anything"])
def test_a_hook_with_an_effect_is_refused(reader, name):
    with pytest.raises(CompileError, match="changes something each time"):
        reader(f"x.{name}")(Counting(), np.zeros(1))


def test_a_hook_that_reads_a_variable_of_the_region_is_refused(on_host, tmp_path):
    source = """
        level = 0
        class Gauge:
            def __getattr__(self, name):
                return level
        @jit
        def kernel(x, out):
            global level
            with omp("target map(from: level)"):
                level = 3
                out[0] = x.reading
    """
    module = module_from(tmp_path, source)
    with pytest.raises(CompileError, match="may read 'level', which the region assigns"):
        module.kernel(module.Gauge(), np.zeros(1))


def test_a_tuple_that_iterates_in_its_own_way_is_refused(reader):
    class Backwards(tuple):
        def __iter__(self):
            return reversed(self[:])

    with pytest.raises(CompileError, match="gives its items in its own way"):
        reader("(*x,)[0]")(Backwards((1, 2)), np.zeros(1))


# What is changed in place


@pytest.mark.parametrize("is_nested", [False, True])
def test_fields_may_be_renamed(anywhere, tmp_path, is_nested):
    pair = [("x", "f8"), ("y", "f8")]
    a = np.zeros(3, [("p", pair)] if is_nested else pair)
    kernel = loop_over(tmp_path, "a", "a[i]['p']['x'] += 1" if is_nested else "a[i]['x'] += 1")
    for _ in range(CALLS):
        kernel(a)
    (a.dtype["p"] if is_nested else a.dtype).names = "y", "x"
    kernel(a)
    assert a.view("f8").tolist() == [CALLS, 1] * 3


def test_the_names_of_a_dtype_are_read_afresh(reader):
    kernel, dtype = reader("x.names[0] == 'x'"), np.dtype([("x", "f8"), ("y", "f8")])
    assert repeated(kernel, dtype)
    dtype.names = "y", "x"
    assert not kernel(dtype, np.zeros(1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("name", "value"), [("shape", (2, 2)), ("dtype", np.int64)])
def test_an_array_may_be_reshaped_or_retyped(reader, name, value):
    kernel, x = reader("x[1].sum() if x.ndim > 1 else x[1]"), np.arange(4.0)
    before = repeated(kernel, x)
    setattr(x, name, value)
    assert kernel(x, np.zeros(1)) == kernel.py_func(copy.copy(x), np.zeros(1)) != before


def test_a_helpers_code_and_defaults_may_be_replaced(reader):
    def helper(a=1, *, b=10):
        return a + b

    kernel = reader("x()")
    assert repeated(kernel, helper) == 11
    helper.__defaults__, helper.__kwdefaults__ = (2,), {"b": 0.5}
    assert repeated(kernel, helper) == 2.5
    helper.__code__ = (lambda a, *, b: a * b).__code__
    assert repeated(kernel, helper) == 1


def test_so_may_those_of_a_jit_function(on_host):
    @jit
    def kernel(out, a=1, *, b=10):
        with omp("target"):
            out[0] = a + b
        return out[0]

    def other(out, a, *, b):
        with omp("target"):
            out[0] = a * b
        return out[0]

    def results():
        return {function(np.zeros(1)) for function in [kernel.py_func, *[kernel] * CALLS]}

    assert results() == {11}
    kernel.__defaults__, kernel.__kwdefaults__ = (2,), {"b": 3}
    assert results() == {5}
    kernel.__code__ = other.__code__
    assert results() == {6}
