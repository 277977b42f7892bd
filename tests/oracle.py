"""Compares a compiled function with the same source run by Python."""

import array
import copy
import ctypes
import enum
import importlib.util
import itertools
import os
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest

LOOP = "target teams distribute parallel for"
HEADER = "import math\nimport numpy as np\nimport offloom\nfrom offloom import acc, jit, omp\n"
_BY_EQUALITY = (
    *(int, str, bytes, bytearray, range, slice, set, frozenset, type, np.dtype, np.ufunc, enum.Enum),
    *(types.NoneType, types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
)
_modules = itertools.count()


def agrees(function, *args, ulps=0):
    """Asserts that the arrays and the result match Python's, bit for bit unless `ulps` allows more."""
    expected_args = copy.deepcopy(args)
    with np.errstate(all="ignore"):
        expected = function.py_func(*expected_args)
    result = function(*args)
    assert_same((result, args), (expected, expected_args), ulps)
    return result


def agrees_or_raises_alike(function, *args):
    """The same, or else both raise one class of error. Gives that class."""
    try:
        with np.errstate(all="ignore"):
            function.py_func(*copy.deepcopy(args))
    except (ArithmeticError, ValueError) as error:
        with pytest.raises(type(error), match=r"\.py:\d+: "):
            function(*args)
        return type(error)
    agrees(function, *args)
    return None


def assert_same(actual, expected, ulps=0):
    """Compares types, and values down to the sign of a zero. It fails on a value that it cannot compare."""
    assert type(actual) is type(expected), f"{actual!r} is a {type(actual)}, and not a {type(expected)}"
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for mine, theirs in zip(actual, expected, strict=True):
            assert_same(mine, theirs, ulps)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()), ulps)
    elif isinstance(expected, np.ndarray | np.generic | float | complex):
        _assert_same_array(np.asarray(actual), np.asarray(expected), ulps)
    elif isinstance(expected, array.array | memoryview | ctypes.Array):
        _assert_same_array(np.asarray(memoryview(actual)), np.asarray(memoryview(expected)), ulps)
    elif isinstance(expected, _BY_EQUALITY):
        assert actual == expected, f"{actual!r} is not {expected!r}"
    else:
        assert hasattr(expected, "__dict__") or hasattr(expected, "__slots__"), f"cannot compare {expected!r}"
        assert_same(actual.__getstate__(), expected.__getstate__(), ulps)


def _assert_same_array(actual, expected, ulps):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.names:
        for name in expected.dtype.names:
            _assert_same_array(actual[name], expected[name], ulps)
    elif expected.dtype.kind in "fc" and ulps:
        np.testing.assert_allclose(actual, expected, rtol=ulps * np.finfo(expected.dtype).eps)
    elif expected.dtype.kind == "c":  # a NaN would hide the other part
        _assert_same_array(actual.real, expected.real, ulps)
        _assert_same_array(actual.imag, expected.imag, ulps)
    else:
        np.testing.assert_array_equal(actual, expected)
        if expected.dtype.kind == "f":
            np.testing.assert_array_equal(*(np.signbit(each) & (actual == 0) for each in (actual, expected)))


def module_from(folder, source):
    """Imports source text from a file of its own."""
    path = folder / f"generated_{next(_modules)}.py"
    path.write_text(HEADER + textwrap.dedent(source))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def loop_over(folder, parameters, body, clauses="", before="pass", after="pass"):
    """A @jit function whose one region runs `body` for each `i` of its first array."""
    first = parameters.split(",")[0]
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 12)
    source = (
        f"@jit\ndef kernel({parameters}):\n    {before}\n    with omp('{LOOP} {clauses}'):\n"
        f"        for i in range(len({first})):\n{lines}\n    {after}\n"
    )
    return module_from(folder, source).kernel


def run_script(folder, source, **variables):
    """The output of a program run in a process of its own, on the host unless `variables` say otherwise."""
    path = folder / "script.py"
    path.write_text(HEADER + textwrap.dedent(source))
    environment = {**os.environ, "OMP_TARGET_OFFLOAD": "disabled", **variables}
    done = subprocess.run(
        [sys.executable, path], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def random(shape, dtype=float, seed=0):
    """Values of both signs, over much of the type's range if it is an integer."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.uniform(-4, 4, shape).astype(dtype)
    if np.dtype(dtype).kind == "b":
        return rng.random(shape) < 0.5
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, dtype=dtype, endpoint=True)
    return values >> rng.integers(0, limits.bits, shape).astype(dtype)
