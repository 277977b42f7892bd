"""Random kernels against Python, and the failures that they have found.

For a longer search, set OFFLOOM_TEST_SEEDS to a range such as 1000:3000.
"""

import contextlib
import os

import numpy as np
import pytest

from offloom import CompileError
from offloom.api import planner as launches
from tests import oracle
from tests.kernels.forcing import as_if_large, force_lanes
from tests.kernels.generator import Kernel
from tests.oracle import agrees, assert_same, loop_over, module_from

SEEDS = range(*map(int, os.environ.get("OFFLOOM_TEST_SEEDS", "0:16").split(":")))


def check(folder, seed):
    kernel = Kernel(seed)
    function = module_from(folder, kernel.source).kernel
    print(kernel.source)
    make, errors = kernel.arguments(), (kernel.fault,) if kernel.fault else ()
    actual, expected = make(), make()
    try:
        with np.errstate(all="ignore"):
            result = function.py_func(*expected)
    except errors:
        with pytest.raises(errors):
            function(*actual)
    else:
        assert_same((function(*actual), actual), (result, expected))


@pytest.mark.parametrize("seed", SEEDS)
def test_forced_lanes(on_host, monkeypatch, tmp_path, seed):
    force_lanes(monkeypatch, "parallel" if seed % 3 else "inner", seed)
    check(tmp_path, seed)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_as_planned_for_a_large_launch(on_host, monkeypatch, tmp_path, seed):
    as_if_large(monkeypatch, past_cache=seed % 4 == 0)
    check(tmp_path, seed)


@pytest.mark.parametrize("seed", SEEDS[::8])
def test_as_planned(anywhere, tmp_path, seed):
    check(tmp_path, seed)


class OneIndex(Kernel):
    """A kernel whose only access is `a[... + shift] = 0`, under tests and loops that proofs follow."""

    def helper(self, name):
        pass

    def comparison(self):
        x, y = (f"({self.steady(0)} {self.relation()} {self.steady(1)})" for _ in range(2))
        return self.pick(x, x, f"(not {x})", f"({x} {self.pick('and', 'or', '&', '|', '^')} {y})")

    def region(self):
        self.integers = ["n", "m", "p"]
        self.emit("@jit")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.under("def kernel(a, shift, n, m, p):"))
            stack.enter_context(self.under(f"with omp('{oracle.LOOP}'):"))
            for kind in ["for", *self.rng.choices(["for", "if", "skip", "join"], k=self.rng.randint(0, 3))]:
                name, step = self.fresh("k"), self.pick(1, 1, 2, 3, -1, -2, f"({self.steady(1)} or 2)")
                if kind == "for":
                    bounds = f"{self.steady(1)}, {self.steady(1)}, {step}"
                    stack.enter_context(self.under(f"for {name} in range({bounds}):", name))
                elif kind == "if":
                    stack.enter_context(self.under(f"if {self.comparison()}:"))
                elif kind == "skip":
                    self.emit(f"if {self.comparison()}: continue")
                else:
                    self.emit(f"{name} = {self.steady(1)}")
                    self.emit(f"if {self.comparison()}: {name} = {self.steady()}")
                    self.integers = [*self.integers, name]
            self.emit(f"a[{self.steady(self.pick(0, 1, 2))} + shift] = 0")


class Proven(Exception):
    """Ends a launch before anything is compiled, with the verdicts."""


@pytest.mark.parametrize("seed", SEEDS)
def test_no_proof_holds_for_an_array_that_is_one_short(on_host, monkeypatch, tmp_path, seed):
    def generate(kernel, facts, gpu):
        raise Proven(*facts.proven)

    monkeypatch.setattr(launches, "_generate", generate)
    for kernel in map(OneIndex, range(10 * seed, 10 * seed + 10)):
        function = module_from(tmp_path, kernel.source).kernel
        for _ in range(20):
            touched, scalars = {}, [kernel.rng.randint(-6, 12) for _ in range(3)]
            function.py_func(touched, 0, *scalars)
            low, high = min(touched, default=0), max(touched, default=0)
            for shift, size in [(-low - 1, 1000), (500, 500 + high)] if touched and high > -500 else ():
                with pytest.raises(Proven) as verdicts:
                    function(np.zeros(size), shift, *scalars)
                assert verdicts.value.args == (False,), (kernel.source, shift, size, scalars)


@pytest.mark.parametrize(
    "update",
    [
        "out[i, k] = out[i, k - 1] + 1",
        "out[i, k + 1] = out[i, k] + 1",
        "out[i, 2 * k] = out[i, k] + 1",
        "out[i, k // 2] += k",
        "out[i, k - k] += k",
        "out[i, k * zero] += k",
        "for j in range(3): out[i, k + j] = out[i, k + j] * 2 + j",
        "out[i, k] = alias[i, k - 1] + 1",
    ],
)
def test_an_inner_loop_with_a_dependence_keeps_its_order(on_host, monkeypatch, tmp_path, update):
    force_lanes(monkeypatch, "inner")
    body, before = f"for k in range(1, 20):\n    {update}", "alias, zero = out[:], 0"
    agrees(loop_over(tmp_path, "out", body, before=before), oracle.random((3, 40)))


def test_a_search_keeps_each_iterations_own_index(anywhere, monkeypatch, tmp_path):
    force_lanes(monkeypatch, "parallel")
    body = """
        for k in range(len(a)):
            if a[k] > a[i]:
                break
        else:
            continue
        out[i] = k
    """
    agrees(loop_over(tmp_path, "out, a", body), np.zeros(41), np.sort(oracle.random(41)))


@pytest.mark.parametrize(
    ("operator", "start", "update"), [("||", False, "or 1 > 2"), ("&&", True, "and 1 < 2")]
)
def test_a_logical_reduction_of_a_constant(on_host, tmp_path, operator, start, update):
    clause = f"reduction({operator}: flag)"
    kernel = loop_over(tmp_path, "a", f"flag = flag {update}", clause, f"flag = {start}", "return flag")
    agrees(kernel, np.zeros(9))


def test_each_call_of_a_helper_types_its_loop_afresh(on_host, tmp_path):
    source = f"""
        def add_up(n, halve):
            total = 2**60
            for k in range(n):
                total += k / 2 if halve else k
            return total

        @jit
        def kernel(halves, wholes):
            with omp("{oracle.LOOP}"):
                for i in range(len(halves)):
                    halves[i] = add_up(i, True)
                    wholes[i] = add_up(i, False)
    """
    agrees(module_from(tmp_path, source).kernel, np.zeros(9), np.zeros(9, int))


def test_a_condition_with_shared_parts_compiles_quickly(on_host, tmp_path):
    body = "p, q = i > 1, i < 7\n" + "p, q = p & q, q & p\n" * 40 + "if p: out[i] = i"
    agrees(loop_over(tmp_path, "out", body), np.zeros(9))


@pytest.mark.parametrize(
    "inner", ["total = before + k", "before = total; total += k", "total = before if k == 20 else total + k"]
)
def test_an_inner_loop_that_takes_back_part_of_a_sum(on_host, monkeypatch, tmp_path, inner):
    force_lanes(monkeypatch, "inner")
    after = "total = before" if inner.startswith("before") else ""
    body = f"before = total\nfor k in range(40): {inner}\n{after}"
    agrees(loop_over(tmp_path, "a", body, "reduction(+: total)", "total = 3", "return total"), np.zeros(5))


@pytest.mark.parametrize(
    "body",
    [
        "x = a[i]\nif x < most: most = a[i]",
        "x = a[i]\nmost = x if most >= x else most",
        "x = a[i]\nmost = most if x > most else x",
    ],
)
def test_a_maximum_that_keeps_the_smaller_value_is_refused(on_host, tmp_path, body):
    kernel = loop_over(tmp_path, "a", body, "reduction(max: most)", "most = 0.0", "return most")
    with pytest.raises(CompileError, match="does not update 'most' as its reduction says"):
        kernel(np.zeros(5))
    kernel = loop_over(tmp_path, "a", body, "reduction(min: most)", "most = np.float64(0)", "return most")
    agrees(kernel, oracle.random(50))


@pytest.mark.parametrize(
    "value",
    [
        "a[i] / 2**64",
        "i / 2**64",
        "i * 0.5 * -(10**30)",
        "10**30 // 10**25",
        "a[i] < 1 << 64",
        "float(3**50)",
    ],
)
def test_arithmetic_on_literals_may_pass_64_bits(on_host, tmp_path, value):
    agrees(loop_over(tmp_path, "out, a", f"out[i] = {value}"), np.zeros(9), oracle.random(9, np.uint64))
