"""The generated launcher: that it is taken, and that nothing which changes between calls gets past it."""

import concurrent.futures
import contextlib
import ctypes
import gc
import pickle
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import offloom
from offloom import CompileError, DeviceError, DirectiveError, MappingError, acc, jit, omp
from offloom.api import runner, shortcuts
from offloom.codegen import launcher, objects
from offloom.runtime import devices, tasks
from tests.oracle import LOOP, agrees, loop_over, module_from, run_script
from tests.runtime.support import REAL_GPU, load_double

WARM = runner.WARM_UP + 2


@pytest.fixture(autouse=True)
def in_python(monkeypatch):
    """The launches that took the path through Python."""
    launches, original = [], runner.Runner._run

    def run(self, *args):
        launches.append(self.region.source.name)
        return original(self, *args)

    monkeypatch.setattr(runner.Runner, "_run", run)
    return launches


@pytest.fixture
def warm(in_python):
    """Repeats a call, and asserts that the launcher has taken it over."""

    def warm(function, *args):
        for _ in range(WARM):
            function(*args)
        in_python.clear()
        result = function(*args)
        assert not in_python
        return result

    return warm


@contextlib.contextmanager
def present(*arrays):
    with omp("target data map(tofrom: arrays)", arrays=arrays):
        yield


@jit
def scale(x, y, a):
    with omp(LOOP):
        for i in range(len(x)):
            y[i] = a * x[i]


@jit
def shifted(x, y, n, k):
    with omp(LOOP):
        for i in range(n):
            y[i] = x[i + k]


@jit
def total(x, s):
    with omp(f"{LOOP} reduction(+: s)"):
        for i in range(len(x)):
            s += x[i]
    return s


@jit
def where(out):
    with omp("target"):
        out[0] = omp.get_device_num()


def test_new_scalars_arrays_and_shapes_in_turn_need_no_python(on_host, warm, in_python):
    for n in 5, 16, 33:
        warm(scale, np.ones(n), np.ones(n), 1.0)
    kept = []
    for k, n in enumerate([5, 16, 33] * 4):
        kept.append((x := np.arange(n) + 1.0, y := np.zeros(n)))
        scale(x, y, k + 0.5)
        scale(y, x, 2.0)
        assert x.tolist() == [(2 * k + 1) * (i + 1) for i in range(n)]
    assert not in_python


def test_present_arrays_need_no_python_on_any_device(anywhere, warm, in_python):
    x, y = np.ones(16), np.ones(16)
    with present(x, y):
        warm(lambda: (scale(x, y, 1.0), scale(y, x, 1.0), total(x, 0.0)))
        for a in 2.0, 3.0:
            scale(x, y, a)
            scale(y, x, a)
        assert total(x, 0.5) == 16 * 36 + 0.5
        assert not in_python
    assert (x[0], y[0]) == (36, 12)


@pytest.mark.parametrize(
    "directive",
    [
        "omp('parallel for num_threads(2) if(n > 1)')",
        f"omp('{LOOP} map(to: x[0:n], a) map(from: y) num_teams(n) device(0)')",
        "acc('parallel loop copyin(x[:n]) copyout(y) num_gangs(2)')",
        "acc('kernels loop present(x, y)')",
    ],
)
def test_regions_with_clauses_need_no_python(anywhere, warm, tmp_path, directive):
    source = f"@jit\ndef f(x, y, n, a):\n with {directive}:\n  for i in range(n): y[i] = a * x[i]"
    f, x, y = module_from(tmp_path, source).f, np.arange(8.0), np.zeros(8)
    with contextlib.nullcontext() if "'parallel for" in directive else present(x, y):
        warm(f, x, y, 8, 1.0)
        warm(f, x, y, 4, 3.0)
    assert y.tolist() == [0, 3, 6, 9, 4, 5, 6, 7]


@pytest.mark.parametrize("kind", sorted(objects.SCALARS, key=repr))
def test_each_kind_of_scalar_arrives_whole(on_host, warm, in_python, tmp_path, kind):
    dtype = np.dtype(kind)
    kernel, out = loop_over(tmp_path, "out, v", "out[i] = v"), np.zeros(3, dtype)
    warm(kernel, out, kind(1))
    limits = np.iinfo(dtype) if dtype.kind in "iu" else SimpleNamespace(min=0, max=-1.1)
    for value in limits.min, limits.max:
        kernel(out, kind(value))
        assert out[0] == kind(value)
    assert not in_python


@pytest.mark.parametrize("start", [0.5, 3, np.float32(2), np.int64(-9), np.int8(-9), np.uint64(1), 1 - 2j])
def test_reductions_keep_their_types(on_host, warm, start):
    x = np.arange(9).astype(type(start))
    warm(total, x, start)
    agrees(total, x + x, start + start)
    warm(total, x[:0], start)
    assert total(x[:0], start) == start


def test_other_outputs_and_array_reductions(on_host, warm):
    @jit
    def f(keys, counts):
        last, flag, ones = -1, 0, 0
        with omp("parallel for lastprivate(last) reduction(+: counts, ones)"):
            for i in range(len(keys)):
                counts[keys[i]] += 1
                last = keys[i]
                ones += 1
                if keys[i] == 3:
                    with omp("atomic write"):
                        flag = 7
        return last, flag, ones

    warm(f, np.array([0, 1, 1]), np.zeros(4))
    assert f(np.array([3, 3, 2]), counts := np.zeros(4)) == (2, 7, 3)
    assert counts.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("bins", [4, 5000])
def test_a_reduced_array_gets_its_private_copies(on_host, warm, tmp_path, bins):
    kernel = loop_over(tmp_path, "keys, counts", "counts[keys[i]] += 1", "reduction(+: counts)")
    warm(kernel, np.zeros(99, int), np.zeros(bins))
    agrees(kernel, np.arange(99) % 4, np.ones(bins))


def test_a_backend_that_gives_no_calls_is_driven_from_python(on_nvidia, warm, monkeypatch):
    monkeypatch.setattr(on_nvidia.backend, "calls", lambda *args: None)
    with present(x := np.arange(9.0)):
        warm(total, x, 0.0)
        assert total(x, 0.5) == 36.5


@pytest.mark.skipif(REAL_GPU, reason="needs the double of the CUDA driver")
@pytest.mark.parametrize(
    "call", ["cuCtxPushCurrent", "cuLaunchKernel", "cuMemcpyDtoHAsync", "cuStreamSynchronize"]
)
def test_a_drivers_failure_is_named_and_leaves_no_context_current(on_nvidia, warm, in_python, call):
    double, context = load_double(), ctypes.c_void_p()
    with present(x := np.arange(9.0)):
        warm(total, x, 0.0)
        double.cuda_double_set_fault(call.encode(), 999, 1)
        try:
            with pytest.raises(DeviceError, match=f"{call}.* failed with .*999"):
                total(x, 0.0)
        finally:
            double.cuda_double_clear_faults()
        assert (double.cuCtxGetCurrent(ctypes.byref(context)), context.value) == (0, None)
        assert (total(x, 0.5), in_python) == (36.5, [])


def test_a_device_that_shares_memory_gives_scalars_back(configure, warm):
    @jit
    def count(x, n):
        with omp(f"{LOOP} map(tofrom: n)"):
            for i in range(len(x)):
                with omp("atomic"):
                    n += 1
        return n

    configure(OFFLOOM_VIRTUAL_DEVICES=1)
    omp("requires unified_shared_memory")
    assert warm(total, x := np.ones(5), 1.0) == 6
    assert [count(x, n) for n in range(4 * WARM)] == [n + 5 for n in range(4 * WARM)]


def test_fields_follow_their_array(on_host, warm, tmp_path):
    kernel = loop_over(tmp_path, "p, z", "p[i]['v'] += z[i].imag * p[i]['m']")
    dtype = np.dtype([("m", "f4"), ("v", "f8")], align=True)
    warm(kernel, np.ones(4, dtype), np.ones(4, complex))
    kernel(p := np.ones(4, dtype), np.arange(4) * 1j)
    assert p["v"].tolist() == [1, 2, 3, 4]


def test_layouts_types_and_overlaps_are_told_apart(on_host, warm):
    @jit
    def f(x, y):
        with omp("parallel for"):
            for i in range(1):
                for j in range(len(x)):
                    y[j] = x[j] + 1

    def cases(buffer):
        raw = buffer.view("u1")
        yield buffer[:32], buffer[64:96]
        yield buffer[:32], buffer[1:33]
        yield buffer[1:33], buffer[:32]
        yield buffer[:32], buffer[:32]
        yield buffer[:64:2], buffer[1:64:2]
        yield buffer[:64:2], buffer[2:66:2]
        yield buffer[40:8:-1], buffer[39:7:-1]
        yield buffer[:32].view("i8"), buffer[64:96]
        yield buffer[:32], raw[513:769].view("f8")
        yield buffer[:32].view(np.recarray), buffer[64:96]

    for position in range(10):
        warm(f, *list(cases(np.zeros(99)))[position])
        for mine, theirs in zip(cases(a := np.arange(99.0)), cases(b := np.arange(99.0)), strict=True):
            f(*mine)
            f.py_func(*theirs)
            assert a.tobytes() == b.tobytes()


def test_an_array_that_is_changed_in_place_is_looked_at_again(on_host, warm):
    warm(scale, x := np.ones(8), y := np.ones(8), 2.0)
    y.flags.writeable = False
    with pytest.raises((ValueError, CompileError), match="read-only"):
        scale(x, y, 3.0)
    y.flags.writeable = True
    with pytest.raises(CompileError, match="byte-swapped"):
        scale(x.view(">f8"), y, 3.0)
    with pytest.raises(CompileError, match="indexes in its own way"):
        scale(np.ma.array(x), y, 3.0)
    y.resize(4, refcheck=False)
    with pytest.raises(IndexError):
        scale(x, y, 3.0)


def test_scalars_that_steer_indices_are_checked(anywhere, warm):
    x, y = np.arange(8.0), np.zeros(4)
    with present(x, y):
        warm(shifted, x, y, 4, 4)
        for n, k in (4, 5), (5, 0), (4, 2**62):
            with pytest.raises(IndexError):
                shifted(x, y, n, k)
        shifted(x, y, 4, -2)
    assert y.tolist() == [6, 7, 0, 1]


@pytest.mark.parametrize("kind", [int, np.int16])
def test_an_index_that_never_repeats_needs_no_python_while_it_is_in_range(anywhere, in_python, kind):
    x, y = np.arange(100.0), np.zeros(4)
    with present(x, y):
        for k in [*range(40, 97), *range(39, -1, -1)]:
            shifted(x, y, 4, kind(k))
        assert len(in_python) <= WARM
        for k in 97, -101, 97:
            with pytest.raises(IndexError):
                shifted(x, y, 4, kind(k))
        for k in [*range(-9, 9), -1]:
            shifted(x, y, 3, kind(k))
    assert y[:3].tolist() == [99, 0, 1]


@pytest.mark.parametrize("index", ["i + j", "j * k", "i * k - j", "j % 7 + k // 3", "abs(j) if k > 2 else i"])
def test_a_walk_of_two_indices_matches_python(on_host, in_python, tmp_path, index):
    kernel, x = loop_over(tmp_path, "y, x, j, k", f"y[i] = x[{index}]"), np.arange(30.0)

    def outcome(function, *args):
        try:
            function(y := np.zeros(3), x, *args)
        except IndexError:
            return None
        return y.tolist()

    rng = np.random.default_rng(0)
    for j, k in [*rng.integers(0, 6, (30, 2)).tolist(), *rng.integers(-35, 35, (300, 2)).tolist()]:
        assert outcome(kernel, j, k) == outcome(kernel.py_func, j, k)
    assert len(in_python) < 320


def test_an_integer_that_does_not_fit_is_not_cut_short(on_host, warm):
    warm(scale, x := np.ones(2), y := np.ones(2), 2)
    for large in 2**63, 2**70:
        scale(x, y, large)
        assert y[0] == large


def test_a_kernels_error_is_raised_and_then_gone(anywhere, warm, in_python, tmp_path):
    kernel = loop_over(tmp_path, "a, d", "s += a[i] // d", "reduction(+: s)", "s = 0", "return s")
    with present(a := np.arange(4)):
        warm(kernel, a, 1)
        with pytest.raises(ZeroDivisionError, match=r"a\[i\] // d"):
            kernel(a, 0)
        assert kernel(a, 2) == 2
    assert not in_python


def test_globals_attributes_and_functions_are_read_afresh(on_host, warm, in_python, tmp_path):
    source = """
        K, root = 1.0, math.sqrt
        def step(v):
            return v + K
        class Model:
            @jit
            def run(self):
                with omp("parallel for"):
                    for i in range(len(self.x)):
                        self.x[i] = step(root(self.a))
                return self.x[0]
        @jit
        def direct(x):
            with omp("parallel for"):
                for i in range(len(x)):
                    x[i] = root(K)
            return x[0]
    """
    m = module_from(tmp_path, source)
    first, second = m.Model(), m.Model()
    first.x, first.a, second.x, second.a = np.ones(3), 4.0, np.ones(3), 16.0
    warm(lambda: (first.run(), m.direct(first.x)))
    m.K = 9.0
    assert (first.run(), second.run(), m.direct(first.x), in_python) == (11, 13, 3, [])
    m.root = abs
    assert (first.run(), m.direct(first.x)) == (13, 9)
    warm(first.run)
    m.step.__code__ = (lambda v: -v).__code__
    assert first.run() == -4
    del first.x
    with pytest.raises(AttributeError):
        first.run()


def test_clauses_are_evaluated_and_checked_each_time(on_virtual, warm):
    @jit
    def f(out, teams, stop, on_device):
        with omp("target teams num_teams(teams) if(target: on_device) map(tofrom: out[:stop])"):
            out[2] = omp.get_num_teams()

    with present(out := np.zeros(4)):
        warm(f, out, 2, 4, True)
        f(out, 3, 4, False)
        assert out[2] == 3
        with pytest.raises(DirectiveError, match="needs an integer"):
            f(out, 2.0, 4, True)
        with pytest.raises(MappingError, match="takes integers"):
            f(out, 2, 4.0, True)
        with pytest.raises(IndexError):
            f(out, 2, 2, True)
        teams = np.array(2)  # its value is not in a signature
        for _ in range(WARM):
            f(out, teams, 4, True)
        teams[()] = 5
        f(out, teams, 4, True)
    assert out[2] == 5


def test_a_recording_sees_every_launch(anywhere, warm):
    with present(x := np.ones(4)):
        warm(total, x, 0.0)
        with offloom.record() as events:
            total(x, 0.0)
    assert [event.kind for event in events] == ["launch"]


def test_the_controls_of_each_thread_and_of_the_process_hold(on_host, warm):
    @jit
    def sizes(out):
        with omp("parallel"):
            out[0] = omp.get_num_threads()
        with omp("target teams"):
            out[1] = omp.get_num_teams()
        return out.tolist()

    out = np.zeros(2, int)
    assert warm(sizes, out)[0] == 3
    omp.set_num_teams(7)
    assert warm(sizes, out) == [3, 7]
    omp.set_num_threads(2)
    assert warm(sizes, out) == [2, 7]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(sizes, out).result() == [3, 7]
    devices.reset()
    assert sizes(out)[0] == 3


def test_the_default_device_of_each_standard_holds(configure, warm):
    @jit
    def add(a):
        with acc("serial"):
            a[0] += 1

    configure(OFFLOOM_VIRTUAL_DEVICES=2)
    out = np.zeros(1)
    with omp("target data map(to: out) device(0)"):
        warm(where, out)
        warm(add, out)
        omp.set_default_device(1)
        where(out)
        assert out[0] == 1
        acc.set_device_num(1, acc.device_not_host)
        add(out)
        assert out[0] == 2


def test_a_mapping_that_has_ended_or_moved_is_not_used(discrete, warm):
    x, y, other = np.ones(8), np.zeros(8), np.zeros(8)
    with present(x, y):
        warm(scale, x, y, 2.0)
        scale(x, other, 9.0)
        assert other[0] == 9
    scale(x, y, 3.0)
    assert y[0] == 3
    with present(other, y, x):
        scale(x, y, 4.0)
        assert y[0] == 3
    assert (y[0], other[0]) == (4, 9)


def test_always_copies_every_time(discrete, tmp_path):
    kernel = loop_over(tmp_path, "a", "a[i] += 1", "map(always, tofrom: a)")
    with present(a := np.zeros(2)):
        for k in range(2 * WARM):
            a[0] = 10 * k
            kernel(a)
            assert a[0] == 10 * k + 1


def test_a_running_kernel_keeps_its_mappings_and_lets_other_threads_run(on_virtual, warm, in_python):
    @jit
    def wait_for(flag, out):
        with omp("target"):
            seen = 0
            while seen == 0:
                with omp("atomic read"):
                    seen = flag[0]
            out[0] = seen

    flag, out = np.ones(1, int), np.zeros(1, int)
    with present(flag), concurrent.futures.ThreadPoolExecutor(1) as other:
        omp("target enter data map(to: out)")
        other.submit(warm, wait_for, flag, out).result()
        flag[0] = 0
        omp("target update to(flag)")
        mapping = on_virtual.table.mapping_at(omp.get_mapped_ptr(out, 0))
        waiting = other.submit(wait_for, flag, out)
        for _ in range(1000):
            if mapping.count < 2:
                concurrent.futures.wait([waiting], 0.01)
        omp("target exit data map(release: out)")
        flag[0] = 5
        omp("target update to(flag)")
    assert (out[0], in_python) == (5, [])


def test_deferred_work_comes_first(on_virtual, warm, in_python):
    release = threading.Event()
    with present(x := np.ones(4)):
        warm(total, x, 0.0)
        tasks.submit(tasks.Task(on_virtual.backend, lambda: release.wait(10), "here", None, []))
        assert (total(x, 0.0), in_python) == (4, ["total"])
        release.set()
        assert tasks.drain() is None


def test_nothing_is_kept_alive_and_nothing_leaks(anywhere, warm):
    x, start = np.ones(4), float("0.25")
    view = x[:]
    with present(x):
        warm(total, view, start)
        gc.collect()
        before = sys.getrefcount(view), sys.getrefcount(start), sys.getallocatedblocks()
        for _ in range(500):
            total(view, start)
        gc.collect()
        assert (sys.getrefcount(view), sys.getrefcount(start)) == before[:2]
        assert sys.getallocatedblocks() < before[2] + 100
    references = weakref.ref(x), weakref.ref(view)
    del x, view
    assert [reference() for reference in references] == [None, None]


def test_threads_share_a_launcher_that_keeps_forgetting(anywhere, monkeypatch):
    monkeypatch.setattr(shortcuts, "_REMEMBERED", 3)
    x = np.arange(64.0)

    def work(k):
        return [total(x[: 8 + k], float(j)) - j for j in range(60)]

    with present(x), concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(6))) == [[x[: 8 + k].sum()] * 60 for k in range(6)]


def test_more_arrays_than_a_signature_holds(on_host, tmp_path):
    kernel = loop_over(tmp_path, "a, others", "a[i] += 1", "map(to: others)")
    a = np.zeros(2)
    for count in 60, 200:
        for _ in range(WARM + 1):
            kernel(a, (a,) * count)
    assert a[0] == 2 * (WARM + 1)


@pytest.mark.parametrize("name", ["ITEMS", "BYTES", "VALUE", "ITEMSIZE", "LENGTH", "WRITEABLE"])
def test_another_layout_of_objects_is_noticed(on_host, monkeypatch, in_python, tmp_path, name):
    monkeypatch.setattr(objects, name, getattr(objects, name) - 8)
    monkeypatch.setattr(objects, "are_as_assumed", objects.are_as_assumed.__wrapped__)
    monkeypatch.setattr(launcher, "load", launcher.load.__wrapped__)
    kernel, a = loop_over(tmp_path, "a", "a[i] += 1"), np.zeros(2)
    for _ in range(2 * WARM):
        kernel(a)
    assert a[0] == len(in_python) == 2 * WARM


class Holder:
    @jit
    def method(self, k=1):
        return self, k


def test_a_bound_method_stays_bound():
    holder = Holder()
    other = type("Other", (), {"kept": holder.method})()
    assert other.kept(k=2) == (holder, 2)
    assert pickle.loads(pickle.dumps(holder.method))()[1] == 1


def test_ctrl_c_and_fork(tmp_path):
    source = """
        import os, signal, threading, warnings
        warnings.simplefilter("ignore")

        @jit
        def count(a, n):
            with omp("parallel for"):
                for i in range(len(a)):
                    while a[i] < n:
                        a[i] += 1.0

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(9):
            count(a := np.zeros(10**5), 1.0)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            count(a, math.inf)
        except KeyboardInterrupt:
            print("stopped", flush=True)
        if os.fork() == 0:
            count(a := np.zeros(10**5), 2.0)
            os._exit(int(a.sum() != 2e5 or len(os.listdir("/proc/self/task")) != 3))
        print(os.wait()[1])
    """
    assert run_script(tmp_path, source, OMP_NUM_THREADS="3") == "stopped\n0\n"
