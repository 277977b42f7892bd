"""Compares a compiled function with the same source run by Python."""

import copy
import importlib.util
import itertools
import os
import subprocess
import sys
import textwrap

import numpy as np

LOOP = "target teams distribute parallel for"
HEADER = "import math\nimport numpy as np\nimport offloom\nfrom offloom import acc, jit, omp\n"
_modules = itertools.count()


def agrees(function, *args, ulps=0):
    """Asserts that the arrays and the result match Python's, bit for bit unless `ulps` allows more."""
    expected_args = copy.deepcopy(args)
    with np.errstate(all="ignore"):
        expected = function.py_func(*expected_args)
    result = function(*args)
    assert_same((result, args), (expected, expected_args), ulps)
    return result


def assert_same(actual, expected, ulps=0):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list):
        for mine, theirs in zip(actual, expected, strict=True):
            assert_same(mine, theirs, ulps)
    elif isinstance(expected, np.ndarray) and expected.dtype.names:
        assert_same(*([each[name] for name in expected.dtype.names] for each in (actual, expected)), ulps)
    elif isinstance(expected, np.ndarray | np.generic | int | float):
        actual, expected = np.asarray(actual), np.asarray(expected)
        if expected.dtype.kind == "f" and ulps:
            np.testing.assert_allclose(
                actual, expected, rtol=ulps * np.finfo(expected.dtype).eps, strict=True
            )
            return
        np.testing.assert_array_equal(actual, expected, strict=True)
        if expected.dtype.kind == "f":
            np.testing.assert_array_equal(
                np.signbit(actual) & (actual == 0), np.signbit(expected) & (actual == 0)
            )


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
