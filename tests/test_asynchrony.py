"""Deferred work. A gate holds a kernel back, so what has and has not happened is known without a clock."""

import gc
import itertools
import threading
import weakref

import numpy as np
import pytest

import offloom
from offloom import CompileError, DirectiveError, LaunchError, MappingError, acc, jit, omp
from offloom.runtime import devices, tasks

PATIENCE = 10  # seconds, after which a test has hung


class Gate:
    """Holds back the next calls of a backend's method, before they reach the device."""

    def __init__(self, monkeypatch, device, method, count):
        self.open, self.arrived = threading.Event(), threading.Semaphore(0)
        original, calls = getattr(device.backend, method), itertools.count()

        def held(*arguments):
            if next(calls) < count:
                self.arrived.release()
                assert self.open.wait(PATIENCE)
            original(*arguments)

        monkeypatch.setattr(device.backend, method, held)

    def reached(self):
        return self.arrived.acquire(timeout=PATIENCE)

    def open_once_waited_for(self, monkeypatch):
        progress = tasks._scheduler.progress
        monkeypatch.setattr(progress, "wait", lambda t, wait=progress.wait: (self.open.set(), wait(t)))


@pytest.fixture
def gate(monkeypatch):
    gates = []

    def make(device, method="launch", count=1):
        gates.append(Gate(monkeypatch, device, method, count))
        return gates[-1]

    yield make
    for each in gates:
        each.open.set()


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    assert tasks.drain() is None
    assert not tasks._scheduler.ledger._spaces
    assert not tasks._scheduler.failures._ledger._spaces


@jit
def step(a, factor, term, device=None, last=0):
    device = omp.get_default_device() if device is None else device
    with omp("target teams loop device(device) nowait depend(inout: a)"):
        for i in range(len(a)):
            a[i] = a[i + last] * factor + term


@jit
def queued(a, factor, term, queue, last=0):
    with acc("parallel loop async(queue)"):
        for i in range(len(a)):
            a[i] = a[i + last] * factor + term


@jit
def total_of(a):
    total = 0.0
    with omp("target teams loop reduction(+: total) map(to: a) nowait depend(in: a)"):
        for i in range(len(a)):
            total += a[i]
    return total


def test_python_goes_on_and_dependences_hold(anywhere, gate):
    a, held = np.ones(40), gate(anywhere)
    for term in range(4):
        step(a, 2.0, float(term))
    assert held.reached()
    assert (a == 1).all()
    held.open.set()
    omp("taskwait")
    assert (a == 27).all()


def test_sections_depend_by_overlap(anywhere, gate):
    a, held = np.ones(40), gate(anywhere)
    step(a[::2], 2.0, 0.0)
    assert held.reached()
    step(a[1::2], 3.0, 0.0)
    omp("taskwait depend(in: a[1::2])")
    assert list(a[:2]) == [1, 3]
    step(a[:2], 1.0, 1.0)
    held.open.set()
    omp("taskwait depend(in: a[1])")
    assert list(a[:2]) == [3, 4]


def test_readers_run_together_and_a_writer_follows_them(anywhere, gate):
    @jit
    def fan(a, b, c):
        token = 0
        for out in b, c:
            with omp("target map(to: a) nowait depend(in: token)"):
                out[0] = a[0]
        with omp("target nowait depend(out: token)"):
            a[0] = 5

    (a, b, c), held = np.array([[1.0], [0], [0]]), gate(anywhere, count=2)
    fan(a, b, c)
    assert held.reached()
    assert held.reached()
    held.open.set()
    omp("taskwait")
    assert [a[0], b[0], c[0]] == [5, 1, 1]


def test_the_elements_of_a_list_are_separate_tokens(on_host, gate):
    @jit
    def mark(a, tokens, k):
        with omp("target nowait depend(out: tokens[k])"):
            a[k] = 1

    a, tokens, held = np.zeros(2), [0, 0], gate(on_host)
    mark(a, tokens, 0)
    assert held.reached()
    mark(a, tokens, 1)
    omp("taskwait depend(in: tokens[1])")
    assert list(a) == [0, 1]
    with pytest.raises(DirectiveError, match=r"cannot depend on 'tokens\[2\]'"):
        omp("taskwait depend(in: tokens[2])")


def test_a_region_that_rebinds_finishes_first(anywhere, gate, monkeypatch):
    a = np.ones(8)
    gate(anywhere).open_once_waited_for(monkeypatch)
    step(a, 2.0, 0.0)
    assert total_of(a) == 16


def test_depend_without_nowait_waits_and_runs(anywhere, gate, monkeypatch):
    a = np.ones(8)
    gate(anywhere).open_once_waited_for(monkeypatch)
    omp("target enter data map(to: a) nowait depend(out: a)")
    step(a, 2.0, 0.0)
    omp("target exit data map(from: a) depend(in: a)")
    assert (a == 2).all()


def test_dependences_cross_devices(configure, gate):
    configure(OFFLOOM_VIRTUAL_DEVICES=2)
    a, held = np.ones(8), gate(devices.devices()[0])
    for device in 0, 1, 2, 0:
        step(a, 10.0, float(device), device)
    held.open.set()
    omp("taskwait")
    assert (a == 10120).all()


def test_counts_change_in_program_order(discrete, gate):
    a, held = np.ones(8), gate(discrete, "copy_to_device")
    omp("target enter data map(to: a) nowait depend(out: a)")
    assert omp.target_is_present(a, discrete.number)
    step(a, 2.0, 0.0)
    omp("target exit data map(from: a) nowait depend(inout: a)")
    assert not omp.target_is_present(a, discrete.number)
    held.open.set()
    omp("taskwait")
    assert (a == 2).all()


def test_a_kernel_never_finds_data_present_before_it_has_arrived(discrete, gate, monkeypatch):
    @jit
    def first(a, out):
        with omp("target"):
            out[0] = a[0]

    a, out = np.full(8, 7.0), np.zeros(1)
    held = gate(discrete, "copy_to_device")
    omp("target enter data map(to: a) nowait")
    assert held.reached()
    held.open_once_waited_for(monkeypatch)
    first(a, out)
    omp("target exit data map(delete: a)")
    assert out[0] == 7


def test_the_end_of_a_data_region_waits_for_its_users(anywhere, gate, monkeypatch):
    a = np.ones(8)
    gate(anywhere).open_once_waited_for(monkeypatch)
    with acc("data copy(a)"):
        queued(a, 2.0, 0.0, 1)
    assert (a == 2).all()
    gate(anywhere).open_once_waited_for(monkeypatch)
    acc.copyin(a)
    queued(a, 2.0, 0.0, 1)
    acc.copyout(a)
    assert (a == 4).all()


def test_memory_is_not_reused_under_a_kernel(discrete, gate):
    a, b, held = np.ones(8), np.zeros(8), gate(discrete)
    with acc("data copyin(a)"):
        address = omp.get_mapped_ptr(a, discrete.number)
        queued(a, 2.0, 0.0, 1)
    with acc("data copyin(b)"):
        assert omp.get_mapped_ptr(b, discrete.number) != address
    held.open.set()
    acc.wait(1)


def test_copies_overlap_with_a_kernel_and_with_each_other(discrete, gate):
    a, b, c = np.ones((3, 8))
    kernel = gate(discrete)
    queued(a, 2.0, 0.0, 1)
    assert kernel.reached()
    copy = gate(discrete, "copy_to_device")
    acc("enter data copyin(b) async(2)")
    assert copy.reached()
    queued(c, 3.0, 0.0, 3)
    acc("wait(3)")
    assert (a[0], c[0]) == (1, 3)
    assert [acc.async_test(q) for q in (1, 2, 3)] == [False, False, True]
    assert not acc.async_test_all()
    kernel.open.set(), copy.open.set()
    acc("exit data delete(b) wait")
    assert acc.async_test_all()
    assert a[0] == 2


@pytest.mark.parametrize(
    "join",
    [
        lambda: acc("wait(1) async(2)"),
        lambda: acc("wait async(2)"),
        lambda: acc.wait_async(1, 2),
        lambda: acc.wait_all_async(2),
    ],
)
def test_one_queue_waits_for_another_while_python_does_not(on_host, gate, join):
    a, held = np.ones(8), gate(on_host)
    queued(a, 2.0, 0.0, 1)
    join()
    queued(a, 1.0, 1.0, 2)
    assert not acc.async_test(2)
    held.open.set()
    acc.wait(2)
    assert (a == 3).all()


def test_a_queue_does_not_wait_for_one_that_waits_for_it(on_host, gate):
    (a, b), held = np.ones((2, 8)), gate(on_host)
    queued(a, 2.0, 0.0, 2)
    assert held.reached()
    acc.wait_async(1, 2)
    queued(b, 2.0, 0.0, 1)
    acc.wait(1)
    assert (a[0], b[0]) == (1, 2)


def test_a_deferred_data_region_and_kernels(anywhere, gate):
    @jit
    def twice(a, b):
        with acc("kernels copy(a) copyout(b) async(4) wait(1)"):
            for i in range(len(a)):
                b[i] = a[i] + 1
            for i in range(len(a)):
                a[i] = b[i] * 2

    (a, b), held = np.ones((2, 8)), gate(anywhere)
    queued(a, 3.0, 0.0, 1)
    twice(a, b)
    assert a[0] == 1
    held.open.set()
    acc.wait(4)
    assert (a[0], b[0]) == (8, 4)


def test_the_default_queue_and_the_synchronous_one(on_virtual, gate):
    a = np.ones(8)
    queued(a, 2.0, 0.0, acc.async_sync)
    assert a[0] == 2
    held = gate(on_virtual)
    acc.set_default_async(5)
    try:
        queued(a, 2.0, 0.0, acc.async_noval)
        assert (acc.get_default_async(), acc.async_test(5), acc.async_test(0)) == (5, False, True)
    finally:
        acc.set_default_async(acc.async_default)
    assert acc.get_default_async() == 0
    acc("wait(5) if(False)")
    held.open.set()
    acc.wait_all()
    assert a[0] == 4


@pytest.mark.parametrize(("queue", "problem"), [(-7, "no queue -7"), (1.5, "is a float")])
def test_a_bad_queue_is_refused(on_host, queue, problem):
    with pytest.raises(DirectiveError, match=problem):
        queued(np.ones(1), 1.0, 1.0, queue)
    with pytest.raises(DirectiveError, match=f"test_asynchrony.py.*{problem}"):
        acc.wait(queue)


def test_arrays_live_until_their_work_ends_and_no_longer(anywhere, gate):
    a, held = np.ones(8), gate(anywhere)
    alive = weakref.ref(a)
    step(a, 2.0, 0.0)
    del a
    gc.collect()
    assert alive() is not None
    held.open.set()
    omp("taskwait")
    assert alive() is None


def test_an_error_comes_once_at_its_wait_and_stops_what_depends_on_it(anywhere):
    a, b = np.ones((2, 8))
    with offloom.record() as events:
        step(a, 2.0, 0.0, last=100)
        step(a, 2.0, 0.0)
        step(b, 2.0, 0.0)
        omp("taskwait depend(in: b)")
        with pytest.raises(IndexError, match="deferred at"):
            omp("taskwait")
    assert sum(event.kind == "launch" for event in events) == 2
    step(a, 0.0, 5.0)
    omp("taskwait")
    assert (a[0], b[0]) == (5, 2)


def test_work_that_was_left_out_says_so_at_its_own_wait(on_virtual):
    a, b = np.ones((2, 8))
    queued(a, 2.0, 0.0, 1, last=100)
    acc.wait_async(1, 2)
    queued(b, 2.0, 0.0, 2)
    acc.wait(3)
    with pytest.raises(IndexError):
        acc.wait(1)
    with pytest.raises(LaunchError, match="did not run"):
        acc.wait(2)
    assert b[0] == 1


def test_many_errors_are_counted(on_host):
    for row in np.ones((200, 2)):
        step(row, 1.0, 1.0, last=5)
    with pytest.raises(IndexError, match="199 more deferred operations failed"):
        omp("taskwait")


def test_compile_and_mapping_errors_come_at_the_directive(on_virtual):
    a = np.ones(8)
    with pytest.raises(CompileError):
        step(a, "two", 0.0)
    with omp("target data map(to: a[:4])"), pytest.raises(MappingError, match="partly overlaps"):
        omp("target enter data map(to: a) nowait")


def test_taskwait_covers_only_its_own_threads_work(on_host, gate):
    a, held = np.ones(8), gate(on_host)
    other = threading.Thread(target=step, args=(a, 2.0, 0.0))
    other.start(), other.join()
    omp("taskwait")
    assert a[0] == 1
    assert held.reached()


def test_threads_share_a_mapping(on_virtual):
    @jit
    def add(out, table):
        with omp("target teams loop map(to: table) nowait depend(inout: out)"):
            for i in range(len(out)):
                out[i] += table[i]

    def work(out):
        for _ in range(100):
            add(out, table)
        omp("taskwait")

    table, outs = np.arange(64.0), np.zeros((4, 64))
    threads = [threading.Thread(target=work, args=(out,)) for out in outs]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert (outs == 100 * table).all()


def test_running_ahead_does_not_exhaust_the_device(configure, gate, monkeypatch):
    configure(OFFLOOM_VIRTUAL_DEVICES=1, OFFLOOM_VIRTUAL_MEMORY=1 << 20)
    rows = np.ones((12, 40_000))
    gate(devices.devices()[0]).open_once_waited_for(monkeypatch)
    for row in rows:
        queued(row, 2.0, 0.0, 1)
    acc.wait(1)
    assert (rows == 2).all()


def test_tasks_and_threads_are_bounded(on_host, gate, monkeypatch):
    rows, most = np.zeros((40, 1)), 0
    gate(on_host, count=40).open_once_waited_for(monkeypatch)
    for k in range(4000):
        queued(rows[k % 40], 1.0, 1.0, k % 40)
        most = max(most, len(tasks.pending))
    assert most == tasks.MAX_PENDING
    assert len(tasks._scheduler.crews[on_host.backend].streams) == tasks.MAX_STREAMS
    acc.wait_all()
    assert (rows == 100).all()


def test_barriers_complete_deferred_work(on_host, gate, monkeypatch):
    def plain(a):
        with omp("single"):
            step(a, 2.0, 0.0)

    def explicit(a):
        step(a, 2.0, 0.0)
        omp("barrier")

    for function in plain, explicit, jit(plain), jit(explicit):
        a = np.ones(8)
        gate(on_host).open_once_waited_for(monkeypatch)
        function(a)
        assert (a == 2).all()


def test_work_that_is_left_out_leaves_nothing_behind(on_virtual):
    a = np.ones(8)
    queued(a, 1.0, 1.0, 1, last=100)
    for _ in range(300):
        queued(a, 1.0, 1.0, 1)
    tasks.await_device(on_virtual.backend)
    assert sum(len(failure.accesses) for failure in tasks.unreported) < 10
    with pytest.raises(IndexError, match="depends on it did not run"):
        acc.wait_all()


def test_the_async_forms_of_the_data_routines(discrete, gate):
    a, out, held = np.ones(8), np.zeros(8), gate(discrete, "copy_to_device")
    block = acc.malloc(a.nbytes)
    acc.copyin_async(a, 1)
    acc.create_async(a, a.nbytes, 1)
    queued(a, 2.0, 0.0, 1)
    acc.update_self_async(a[:2], async_arg=1)
    acc.memcpy_device_async(block, acc.deviceptr(a), a.nbytes, 1)
    acc.memcpy_to_device_async(block, np.full(4, 9.0), 1)  # an array that only the copy holds
    acc.memcpy_from_device_async(out, block, out.nbytes, 1)
    acc.delete_finalize_async(a, 1)
    assert not (acc.is_present(a) or out.any() or acc.async_test(1))
    held.open.set()
    acc.free(block)
    assert list(out) == [9] * 4 + [2] * 4
    assert list(a) == [2] * 2 + [1] * 6
    with pytest.raises(MappingError, match="must be present"):
        acc.update_device_async(a, 1)
    with pytest.raises(TypeError, match="and then a queue"):
        acc.copyout_async(a)


def test_each_device_has_its_own_queues(configure, gate):
    configure(OFFLOOM_VIRTUAL_DEVICES=2)
    (a, b), held = np.ones((2, 8)), gate(devices.devices()[0])
    queued(a, 2.0, 0.0, 1)
    acc.set_device_num(1, acc.device_not_host)
    queued(b, 2.0, 0.0, 1)
    acc.wait_all()
    assert (a[0], b[0]) == (1, 2)
    acc.set_device_num(0, acc.device_not_host)
    held.open.set()
    acc.wait(1)
    assert a[0] == 2


def test_an_array_reduction_and_private_copies_stay_deferred(anywhere, gate):
    @jit
    def add_up(a, weights, total):
        with omp("target teams distribute parallel for firstprivate(weights) reduction(+: total) nowait"):
            for i in range(len(a)):
                total[0] += a[i] * weights[0]

    weights, total, held = np.full(1, 2.0), np.zeros(1), gate(anywhere)
    add_up(np.ones(50), weights, total)
    weights[0] = 0
    assert total[0] == 0
    held.open.set()
    omp("taskwait")
    assert total[0] == 100


@pytest.mark.parametrize("seed", range(4))
def test_random_dependences_give_the_sequential_answer(configure, seed):
    @jit
    def mix(into, out_of, device):
        with omp(
            "target teams loop device(device) nowait map(to: out_of) depend(in: out_of) depend(inout: into)"
        ):
            for i in range(len(into)):
                into[i] = into[i] * 3 + out_of[i]

    def run(function):
        rng, a = np.random.default_rng(seed), np.arange(64, dtype="u8")
        for _ in range(300):
            into, out_of = (a[k : k + 8] for k in rng.integers(0, 25, 2) + rng.permutation([0, 32]))
            function(into, out_of, int(rng.integers(3)))
        omp("taskwait")
        return a

    configure(OFFLOOM_VIRTUAL_DEVICES=2)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run(mix), run(mix.py_func))
