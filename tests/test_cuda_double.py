"""The double of libcuda.so.1 refuses what the driver refuses, and runs PTX as a GPU would."""

import ctypes
import ctypes.util
import itertools
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64

import numpy as np
import pytest

from tests.doubles.build import MissingTool, cuda_double, libdevice, ptxas
from tests.doubles.cuda_client import Copy2D, Driver, compile_to_ptx, elementwise, run_on_host
from tests.runtime.support import lack

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_DEVICE = 1, 2, 3, 100, 101
INVALID_CONTEXT, INVALID_HANDLE, NOT_FOUND, NOT_READY = 201, 400, 500, 600
NON_BLOCKING, HOST, DEVICE = 1, 1, 2
POISON = 0x7FFDA5A5
SCRATCH = byref(c_uint64())


@pytest.fixture
def configured(tmp_path_factory, monkeypatch):
    """Makes a fresh driver, with CUDA_DOUBLE_ variables from the keywords."""
    try:
        cuda_double(), ptxas(), libdevice()
    except MissingTool as missing:
        lack(missing)
    for name in [name for name in os.environ if name.startswith(("CUDA_DOUBLE_", "CUDA_VISIBLE_"))]:
        monkeypatch.delenv(name)

    def make(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"CUDA_DOUBLE_{name.upper()}", value)
        return Driver(tmp_path_factory.mktemp("driver"))

    return make


@pytest.fixture
def cuda(configured):
    return configured().start()


def kernel(body, before="", tuning="", version="8.0", target="sm_90"):
    """A module whose kernel starts with its argument in %out and the thread's number in %t."""
    return f""".version {version}
        .target {target}
        .address_size 64
        {before}
        .visible .entry k(.param .u64 out) {tuning} {{
            .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<8>, %t; .reg .b64 %d<8>, %out;
            ld.param.u64 %out, [out]; mov.u32 %t, %tid.x;
            {body}
            ret;
        }}"""


# Stores %r0 in the thread's own element.
KEEP_R0 = "mad.wide.u32 %d7, %t, 4, %out; st.global.b32 [%d7], %r0;"


def assert_ptxas_accepts(ptx, folder):
    source = folder / "k.ptx"
    source.write_text(ptx)
    command = [ptxas(), "-arch=sm_90", "-O0", source, "-o", folder / "k.cubin"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


# Devices and contexts


def test_nothing_works_before_init_or_without_a_context(configured):
    cuda = configured()
    assert cuda.get("cuDriverGetVersion") == 12090
    assert cuda.cuDeviceGetCount(SCRATCH) == NOT_INITIALIZED
    cuda.ok("cuInit", 0)
    assert cuda.cuDeviceGet(SCRATCH, 1) == INVALID_DEVICE
    cuda.get("cuDevicePrimaryCtxRetain", 0)
    assert cuda.cuMemAlloc_v2(SCRATCH, 8) == INVALID_CONTEXT
    name = ctypes.c_char_p()
    cuda.ok("cuGetErrorName", INVALID_CONTEXT, byref(name))
    assert name.value == b"CUDA_ERROR_INVALID_CONTEXT"


@pytest.mark.parametrize(
    ("visible", "majors"),
    [("0,1,2", [9, 7, 8]), ("2,0", [8, 9]), ("1,7,0", [7]), ("GPU-d2", [8]), ("GPU-d", []), ("", [])],
)
def test_visible_devices_filter_and_reorder(configured, monkeypatch, visible, majors):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    cuda = configured(devices="sm_90,sm_75,sm_80")
    assert cuda.cuInit(0) == (0 if majors else NO_DEVICE)
    count = cuda.get("cuDeviceGetCount") if majors else 0
    assert [cuda.get("cuDeviceGetAttribute", 75, device) for device in range(count)] == majors


def test_faults_are_injected_and_calls_counted(configured):
    cuda = configured(fail="cuDeviceGetCount=999,cuMemAlloc=2@2").start()
    assert cuda.cuDeviceGetCount(SCRATCH) == 999
    assert [cuda.cuMemAlloc_v2(SCRATCH, 8) for _ in range(3)] == [0, OUT_OF_MEMORY, 0]
    cuda.cuda_double_set_fault(b"cuMemAlloc_v2", 700, 1)
    assert cuda.cuMemAlloc_v2(SCRATCH, 8) == 700
    assert (cuda.cuda_double_calls(b"cuMemAlloc"), cuda.cuda_double_live_allocations()) == (4, 2)
    cuda.cuda_double_clear_faults()
    assert cuda.get("cuDeviceGetCount") == 1


def test_the_last_release_wipes_the_context(cuda):
    cuda.get("cuDevicePrimaryCtxRetain", 0)
    stream = cuda.get("cuStreamCreate", 0)
    cuda.get("cuMemAlloc_v2", 8)
    cuda.ok("cuDevicePrimaryCtxRelease_v2", 0)
    assert cuda.cuda_double_live_allocations() == 1
    cuda.ok("cuDevicePrimaryCtxRelease_v2", 0)
    assert (cuda.cuda_double_live_allocations(), cuda.cuCtxSynchronize()) == (0, 709)
    assert cuda.start().cuStreamSynchronize(stream) == INVALID_HANDLE


def test_each_thread_has_its_own_current_context(cuda):
    context = cuda.get("cuCtxGetCurrent")

    def work(seed):
        assert cuda.cuCtxSynchronize() == INVALID_CONTEXT
        cuda.ok("cuCtxPushCurrent_v2", context)
        data = np.full(64, seed, np.int32)
        assert cuda.run(kernel("red.global.add.u32 [%out], 1;"), data, threads=64) == 0
        assert cuda.get("cuCtxPopCurrent_v2") == context
        return data[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == list(range(64, 104))


def test_objects_and_faults_belong_to_their_context(configured):
    cuda = configured(devices="sm_90,sm_90").start(0)
    store = kernel("st.global.b8 [%out], 0;")
    address, stream, function = cuda.get("cuMemAlloc_v2", 8), cuda.get("cuStreamCreate", 0), cuda.load(store)
    cuda.start(1)
    assert cuda.cuMemFree_v2(address) == INVALID_CONTEXT
    assert cuda.cuStreamSynchronize(stream) == cuda.launch(function, address) == INVALID_HANDLE
    assert (cuda.launch(cuda.load(store), address), cuda.cuCtxSynchronize()) == (0, 700)
    assert cuda.start(0).cuCtxSynchronize() == 0


@pytest.mark.usefixtures("configured")
def test_the_loader_finds_it_and_a_forked_child_is_refused():
    script = """
        import ctypes, os
        cuda = ctypes.CDLL("libcuda.so.1")
        assert cuda.cuInit(0) == 0
        if os.fork() == 0:
            os._exit(10 * cuda.cuInit(0) + cuda.cuDeviceGetCount(None))
        raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    environment = {**os.environ, "LD_LIBRARY_PATH": str(cuda_double())}
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment).returncode == 33


# Memory and streams


def test_allocations_are_limited_poisoned_and_not_host_memory(configured):
    cuda = configured(devices="sm_90:memory=1M").start()
    assert cuda.cuMemAlloc_v2(SCRATCH, 0) == INVALID_VALUE
    address = cuda.get("cuMemAlloc_v2", 1 << 19)
    assert address % 256 == 0
    assert cuda.cuMemAlloc_v2(SCRATCH, (1 << 19) + 1) == OUT_OF_MEMORY
    assert np.isnan(cuda.download(address, 4, np.float32)).all()
    assert np.isnan(cuda.download(address, 4, np.float64)).all()
    with open("/proc/self/maps") as maps:
        mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in maps]
    assert not any(address in span for span in mapped)
    frees = [cuda.cuMemFree_v2(address + offset) for offset in (256, 0, 0)]
    assert frees == [INVALID_VALUE, 0, INVALID_VALUE]


def test_copies_stay_inside_their_allocations(cuda):
    data = np.arange(64, dtype=np.uint8)
    address = cuda.upload(data[:32])
    assert cuda.cuMemcpyHtoD_v2(address + 1, data, 32) == INVALID_VALUE
    assert cuda.cuMemcpyDtoH_v2(data, address, 33) == INVALID_VALUE
    assert cuda.cuMemcpyDtoH_v2(address, address, 8) == INVALID_VALUE
    assert cuda.cuMemsetD8_v2(address, 0, 33) == INVALID_VALUE


def test_rectangles_check_their_pitches(cuda):
    data, result = np.arange(32, dtype=np.uint8).reshape(4, 8), np.zeros((2, 3), np.uint8)
    plan = {
        "srcMemoryType": DEVICE,
        "srcDevice": cuda.upload(data),
        "srcPitch": 8,
        "srcXInBytes": 2,
        "srcY": 1,
    }
    plan |= {
        "dstMemoryType": HOST,
        "dstHost": result.ctypes.data,
        "dstPitch": 3,
        "WidthInBytes": 3,
        "Height": 2,
    }
    cuda.ok("cuMemcpy2D_v2", byref(Copy2D(**plan)))
    assert (result == data[1:3, 2:5]).all()
    on_device = {"dstMemoryType": DEVICE, "dstDevice": cuda.upload(result)}
    for change in ({"srcXInBytes": 6}, {"srcY": 3}, {"dstPitch": 2}, {"dstPitch": 1 << 31}, on_device):
        assert cuda.cuMemcpy2D_v2(byref(Copy2D(**plan | change))) == INVALID_VALUE
    cuda.ok("cuMemcpy2DUnaligned_v2", byref(Copy2D(**plan | on_device)))


def test_work_runs_only_when_something_waits_for_it(cuda):
    first, second = (cuda.get("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    address, result = cuda.get("cuMemAlloc_v2", 4), np.zeros(1, np.uint32)
    cuda.ok("cuMemsetD8Async", address, 1, 4, first)
    cuda.ok("cuMemcpyDtoHAsync_v2", result, address, 4, second)
    assert (cuda.cuStreamQuery(second), result[0]) == (NOT_READY, 0)
    assert (cuda.cuStreamQuery(second), result[0]) == (0, POISON)

    event = cuda.get("cuEventCreate", 0)
    cuda.ok("cuEventRecord", event, first)
    cuda.ok("cuStreamWaitEvent", second, event, 0)
    cuda.ok("cuMemcpyDtoHAsync_v2", result, address, 4, second)
    assert (cuda.cuStreamSynchronize(second), result[0]) == (0, 0x01010101)


@pytest.mark.parametrize(("flags", "seen"), [(0, 7), (NON_BLOCKING, POISON)])
def test_only_blocking_streams_wait_for_a_plain_upload(cuda, flags, seen):
    stream, result = cuda.get("cuStreamCreate", flags), np.zeros(1, np.uint32)
    cuda.ok("cuMemcpyDtoHAsync_v2", result, cuda.upload(np.uint32([7])), 4, stream)
    assert (cuda.cuStreamSynchronize(stream), result[0]) == (0, seen)


def test_a_pinned_source_is_read_late_and_a_pageable_one_at_once(cuda):
    pinned = np.ctypeslib.as_array((ctypes.c_uint8 * 1).from_address(cuda.get("cuMemHostAlloc", 1, 0)))
    address = cuda.get("cuMemAlloc_v2", 2)
    for offset, source in enumerate([pinned, np.empty(1, np.uint8)]):
        source[0] = 1
        cuda.ok("cuMemcpyHtoDAsync_v2", address + offset, source, 1, 0)
        source[0] = 2
    assert list(cuda.download(address, 2)) == [2, 1]
    cuda.ok("cuMemFreeHost", pinned)


@pytest.mark.parametrize(("pageable", "status"), [(0, 700), (1, 0)])
def test_kernels_reach_host_memory_only_on_some_devices(configured, pageable, status):
    cuda, data = configured(devices=f"sm_90:pageable={pageable}").start(), np.zeros(1, np.uint8)
    cuda.launch(cuda.load(kernel("st.b8 [%out], 1;")), data.ctypes.data)
    assert (cuda.cuCtxSynchronize(), data[0]) == (status, pageable)


# Modules and launches


@pytest.mark.parametrize(
    ("ptx", "status", "log"),
    [
        (kernel("frobnicate.u32 %r0, %r1;"), 218, "line 8; error   : Instruction 'frobnicate.u32'"),
        (kernel("div.f64 %d0, %d1, %d2;"), 218, "'div.f64'"),
        (kernel("add.u32 %r0, %r1, %d1;"), 218, "'%d1' has 64 bits"),
        (kernel("mov.b32 %r8, 0;"), 218, "Unknown symbol '%r8'"),
        (kernel("bra nowhere;"), 218, "Unknown label 'nowhere'"),
        (kernel("call sin, ();", ".extern .func sin();"), 218, "Unresolved extern function 'sin'"),
        (kernel("st.shared.b8 [s], 0;", ".shared .b8 s[49153];"), 218, "too much shared data"),
        (kernel("", version="7.0"), 218, "does not support .target sm_90"),
        (kernel("", version="8.5"), 222, "Unsupported .version 8.5"),
        (kernel("", version="8.4", target="sm_90a"), 0, ""),
        (kernel("", target="sm_75"), 0, ""),
        ("not PTX", 200, ""),
    ],
    ids=lambda value: str(value)[-20:] if len(str(value)) < 50 else "",
)
def test_loading_judges_the_module(configured, ptx, status, log):
    cuda = configured(driver="12040").start()
    assert cuda.try_loading(ptx)[0] == status
    assert log in cuda.log.value.decode()


def test_a_newer_target_does_not_load(configured):
    assert configured(devices="sm_75").start().try_loading(kernel(""))[0] == 209


def test_every_truncation_of_a_module_is_refused(cuda):
    ptx = compile_to_ptx(CALLS_AND_TABLES)
    statuses = {cuda.try_loading(ptx[:end])[0] for end in range(ptx.index(".entry"), ptx.rindex("}"))}
    assert statuses == {218}


def test_launches_respect_the_limits(configured):
    cuda = configured(devices="sm_90:regs=128").start()
    plain, bounded = cuda.load(kernel("")), cuda.load(kernel("", tuning=".maxntid 128"))
    assert [cuda.get("cuFuncGetAttribute", 0, function) for function in (plain, bounded)] == [512, 128]
    assert cuda.get("cuOccupancyMaxActiveBlocksPerMultiprocessor", plain, 128, 0) == 4
    assert cuda.launch(plain, 0, threads=513) == 701
    for geometry in ({"threads": 129}, {"threads": 0}, {"blocks": 0}, {"blocks": 1 << 31}, {"shared": 49153}):
        assert cuda.launch(bounded, 0, **geometry) == INVALID_VALUE
    assert cuda.cuModuleGetFunction(SCRATCH, cuda.try_loading(kernel(""))[1], b"other") == NOT_FOUND


def test_packed_arguments_must_have_the_kernels_size(cuda):
    function, address = cuda.load(kernel("st.b8 [%out], 5;")), cuda.get("cuMemAlloc_v2", 1)
    assert cuda.launch_packed(function, np.uint64([address, 0])) == INVALID_VALUE
    assert cuda.launch_packed(function, np.uint64([address])) == 0
    assert cuda.download(address, 1) == 5


LOW_HALF = "setp.lt.u32 %p0, %t, 16;"


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("ld.global.b32 %r0, [%out+16];", 700, "offset 16 of an allocation of 16 bytes"),
        ("st.global.b8 [%out+-1], 0;", 700, "store of 1 bytes"),
        ("ld.global.v2.b32 {%r0, %r1}, [%out+4];", 716, "misaligned"),
        (".shared .b32 a[2], b[2]; st.shared.b32 [b], 0; ld.shared.b32 %r0, [a+8];", 700, "shared variable"),
        (".shared .b32 a; mov.u64 %d0, a; ld.b32 %r0, [%d0];", 700, "no allocation"),
        (".local .b32 a[2]; mov.u64 %d0, a; st.local.b32 [%d0+8], 0;", 700, "no local variable"),
        ("trap;", 719, "trap"),
        (f"{LOW_HALF} @%p0 bar.sync 0; @!%p0 bar.sync 0;", 719, "divergent barrier"),
        (f"{LOW_HALF} @%p0 barrier.sync 0; @!%p0 barrier.sync 1;", 719, "deadlock"),
        (f"{LOW_HALF} @%p0 shfl.sync.down.b32 %r0, %t, 1, 31, -1; bar.sync 0;", 719, "deadlock"),
        ("shfl.sync.down.b32 %r0, %t, 1, 31, 1;", 715, "leaves this lane out"),
        ("again: bra again;", 702, "still running"),
    ],
)
def test_a_kernel_fault_is_explained_late_and_sticks(configured, capfd, body, status, message):
    cuda = configured(timeout="0.05").start()
    address = cuda.get("cuMemAlloc_v2", 16)
    assert cuda.launch(cuda.load(kernel(body)), address, threads=64) == 0
    assert cuda.cuMemAlloc_v2(SCRATCH, 8) == 0
    assert cuda.cuStreamSynchronize(0) == cuda.cuMemAlloc_v2(SCRATCH, 8) == status
    assert message in capfd.readouterr().err
    cuda.cuda_double_revive()
    cuda.ok("cuMemFree_v2", address)


# Threads together


def per_thread(cuda, body, threads, **geometry):
    result = np.zeros(threads, np.uint32)
    assert cuda.run(kernel(body + KEEP_R0), result, threads=threads, **geometry) == 0
    return result.tolist()


@pytest.mark.parametrize("barrier", ["bar.sync 0;", ""])
def test_a_missing_barrier_gives_wrong_data(cuda, barrier):
    body = f""".shared .b32 s[64]; mov.u32 %r1, s;
        mad.lo.u32 %r2, %t, 4, %r1; st.shared.b32 [%r2], %t; {barrier}
        mad.lo.s32 %r2, %t, -4, %r1; ld.shared.b32 %r0, [%r2+252];"""
    result = per_thread(cuda, body, 64)
    assert result == list(range(63, -1, -1)) if barrier else POISON in result


INCREMENT = "ld.volatile.b32 %r0, [%out]; add.u32 %r0, %r0, 1; st.volatile.b32 [%out], %r0;"
LOCKED_INCREMENT = f"""spin: atom.acquire.gpu.cas.b32 %r1, [%out+4], 0, 1;
    setp.ne.u32 %p0, %r1, 0; @%p0 bra spin;
    {INCREMENT} membar.gl; atom.exch.b32 %r1, [%out+4], 0;"""


@pytest.mark.parametrize(("blocks", "threads"), [(1, 64), (64, 1), (4, 16)])
def test_updates_are_lost_without_a_lock(cuda, blocks, threads):
    unlocked, locked = np.zeros((2, 2), np.uint32)
    cuda.run(kernel(INCREMENT), unlocked, blocks=blocks, threads=threads)
    cuda.run(kernel(LOCKED_INCREMENT), locked, blocks=blocks, threads=threads)
    assert unlocked[0] < locked[0] == 64


def test_blocks_start_out_of_order_and_may_wait_for_each_other(cuda):
    body = """atom.add.u32 %r0, [%out+32], 1; mov.u32 %t, %ctaid.x;
        wait: ld.acquire.gpu.b32 %r1, [%out+32]; setp.lt.u32 %p0, %r1, 8; @%p0 bra wait;"""
    tickets = np.zeros(9, np.uint32)
    assert cuda.run(kernel(body + KEEP_R0), tickets, blocks=8) == 0
    assert sorted(tickets) == list(range(9)) != list(tickets)


ODD = "and.b32 %r1, %t, 1; setp.ne.u32 %p1, %r1, 0;"
COLLECTIVES = {
    "shfl.sync.down.b32 %r0, %t, 4, 31, -1;": lambda t: t if t % 32 > 27 else t + 4 if t < 36 else POISON,
    "shfl.sync.up.b32 %r0|%p0, %t, 3, 0, -1; @!%p0 mov.b32 %r0, 99;": lambda t: t - 3 if t % 32 > 2 else 99,
    "shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;": lambda t: t ^ 5,
    "shfl.sync.idx.b32 %r0, %t, 2, 0x181f, -1;": lambda t: t // 8 * 8 + 2,
    ODD + "vote.sync.ballot.b32 %r0, !%p1, -1;": lambda t: 0x55555555 if t < 32 else 0x55,
    LOW_HALF + "vote.sync.any.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1;": lambda t: t < 32,
    LOW_HALF + "vote.sync.uni.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1;": lambda t: t >= 32,
    "redux.sync.add.u32 %r0, %t, -1;": lambda t: sum(range(32) if t < 32 else range(32, 40)),
    ODD + "@%p1 exit; activemask.b32 %r0;": lambda t: 0 if t % 2 else 0x55555555 if t < 32 else 0x55,
    ODD + "bar.red.popc.u32 %r0, 0, %p1;": lambda t: 20,
    ODD + "@%p1 exit; bar.warp.sync -1; bar.sync 1; mov.u32 %r0, %laneid;": lambda t: 0 if t % 2 else t % 32,
    "": lambda t: POISON,
}


@pytest.mark.parametrize("body", COLLECTIVES)
def test_collectives_in_a_full_and_a_partial_warp(cuda, body):
    assert per_thread(cuda, body, 40) == [COLLECTIVES[body](t) for t in range(40)]


# Single instructions. Each leaves its result in %r0.

ONE, TINY, NAN = "0f3F800000", "0f00000001", "0f7FC00000"
AS_WORD = "selp.u32 %r0, 1, 0, %p0;"
INSTRUCTIONS = {
    "mul.hi.s32 %r0, -2, 3;": 0xFFFFFFFF,
    "mul24.hi.u32 %r0, 0xFFFFFF, 0x10000;": 0xFFFFFF,
    "add.sat.s32 %r0, 0x7FFFFFFF, 1;": 0x7FFFFFFF,
    "min.relu.s32 %r0, -3, 4;": 0,
    "sad.s32 %r0, -3, 4, 10;": 17,
    "add.cc.u32 %r1, -1, 1; addc.cc.u32 %r1, -1, 0; addc.u32 %r0, 5, 0;": 6,
    "sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 5, 1;": 3,
    "mad.lo.cc.u32 %r1, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0;": 0xFFFFFFFF,
    "bfe.s32 %r0, 0xF00, 8, 4;": 0xFFFFFFFF,
    "bfe.s32 %r0, 0x80000000, 28, 8;": 0xFFFFFFF8,
    "bfe.u32 %r0, 0xABCD, 4, 8;": 0xBC,
    "bfi.b32 %r0, 0xAB, 0x11111111, 28, 8;": 0xB1111111,
    "bfind.s32 %r0, -9;": 3,
    "bfind.shiftamt.u32 %r0, 1;": 31,
    "prmt.b32 %r0, 0x33221180, 0x77665544, 0x8741;": 0xFF774411,
    "shf.r.clamp.b32 %r0, 1, 2, 40;": 2,
    "shr.s32 %r0, -8, 99;": 0xFFFFFFFF,
    "shl.b32 %r0, 1, 32;": 0,
    "lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x1A;": 0x1A,
    "slct.u32.f32 %r0, 1, 2, 0f80000000;": 1,
    "set.lo.f32.u32 %r0, 1, -1;": 0x3F800000,
    "setp.eq.u32 %p1, 0, 0; setp.gt.and.s32 %p2|%p0, 1, 2, %p1;" + AS_WORD: 1,
    f"setp.ltu.f32 %p0, {NAN}, {ONE};" + AS_WORD: 1,
    f"testp.subnormal.f32 %p0, {TINY};" + AS_WORD: 1,
    f"add.rp.f32 %r0, {ONE}, {TINY};": 0x3F800001,
    f"add.rp.ftz.f32 %r0, {ONE}, {TINY};": 0x3F800000,
    f"sub.rz.f32 %r0, {ONE}, {TINY};": 0x3F7FFFFF,
    f"sub.rm.f32 %r0, {ONE}, {ONE};": 0x80000000,
    f"fma.rp.f32 %r0, {TINY}, {TINY}, {ONE};": 0x3F800001,
    f"div.rz.f32 %r0, {ONE}, 0f40400000;": 0x3EAAAAAA,
    f"add.sat.f32 %r0, {NAN}, {ONE};": 0,
    f"max.f32 %r0, {NAN}, {ONE};": 0x3F800000,
    f"max.NaN.f32 %r0, {NAN}, {ONE};": 0x7FFFFFFF,
    "min.f32 %r0, 0f00000000, 0f80000000;": 0x80000000,
    f"copysign.f32 %r0, 0fC0000000, {ONE};": 0xBF800000,
    "sqrt.rm.f64 %d0, 2.0; mov.b64 {%r0, %r1}, %d0;": 0x667F3BCC,
    "fma.rp.f64 %d0, 1e-200, 1e-200, 1.0; mov.b64 {%r0, _}, %d0;": 1,
    "cvt.rz.f32.u64 %r0, 0xFFFFFFFFFFFFFFFF;": 0x5F7FFFFF,
    "cvt.rm.f32.f64 %r0, 0.1;": 0x3DCCCCCC,
    "cvt.rni.s32.f64 %r0, 2.5;": 2,
    "cvt.rmi.s32.f64 %r0, -2.5;": 0xFFFFFFFD,
    "cvt.rzi.s32.f64 %r0, 1e30;": 0x7FFFFFFF,
    "cvt.rzi.u32.f32 %r0, 0fBF800000;": 0,
    f"cvt.rzi.s32.f32 %r0, {NAN};": 0,
    "cvt.sat.s8.s32 %r0, -300;": 0xFFFFFF80,
    "cvt.rz.f16.f64 %h0, 1e9; cvt.rn.f16.f64 %h1, 65520.0; mov.b32 %r0, {%h0, %h1};": 0x7C007BFF,
    "mov.b32 %r1, 0x3C004000; add.f16x2 %r0, %r1, %r1;": 0x40004400,
    "mov.b32 %r0, 1; { .reg .b32 %r0; mov.b32 %r0, 2; bra x; x: } { bra x; mov.b32 %r0, 3; x: }": 1,
    "mov.b32 %r0, 1; all: .branchtargets a, b, c; brx.idx %r0, all; a: trap; c: trap; b:": 1,
    "st.global.b32 [%out], 5; red.global.inc.u32 [%out], 5; atom.global.dec.u32 %r0, [%out], 9;": 0,
    "st.global.b32 [%out], -5; red.global.max.s32 [%out], 2; ld.global.b32 %r0, [%out];": 2,
}


@pytest.mark.parametrize("body", INSTRUCTIONS)
def test_an_instruction(cuda, body):
    assert hex(per_thread(cuda, body, 1)[0]) == hex(INSTRUCTIONS[body])


def test_ptxas_accepts_the_instructions_above(cuda, tmp_path):
    assert_ptxas_accepts(
        kernel("".join(f"{{ {body} }}\n" for body in [*INSTRUCTIONS, *COLLECTIVES])), tmp_path
    )


# Kernels from LLVM

CALLS_AND_TABLES = r"""
@table = internal addrspace(4) constant [4 x i16] [i16 -1, i16 20, i16 300, i16 4000]
@pointer = addrspace(1) global ptr addrspacecast (ptr addrspace(4) @table to ptr)
@format = private constant [17 x i8] c"%d %s %lld %.1f\0A\00"
@word = private constant [3 x i8] c"is\00"
@dynamic = external addrspace(3) global [0 x i64]
declare i32 @vprintf(ptr, ptr)

define i64 @factorial_into(i32 %n, ptr %depths) noinline optnone {
  %slot = getelementptr i32, ptr %depths, i32 %n
  store i32 %n, ptr %slot
  %done = icmp eq i32 %n, 0
  br i1 %done, label %base, label %step
base:
  ret i64 1
step:
  %m = sub i32 %n, 1
  %rest = call i64 @factorial_into(i32 %m, ptr %depths)
  %wide = zext i32 %n to i64
  %product = mul i64 %wide, %rest
  ret i64 %product
}

define ptx_kernel void @k(ptr %out) {
  %depths = alloca [21 x i32]
  %arguments = alloca {i32, ptr, i64, double}
  %n = load i32, ptr %out
  %result = call i64 @factorial_into(i32 %n, ptr %depths)
  store volatile i64 %result, ptr addrspace(3) @dynamic
  %again = load volatile i64, ptr addrspacecast (ptr addrspace(3) @dynamic to ptr)
  %slot = getelementptr i32, ptr %depths, i32 2
  %two = load i32, ptr %slot
  %table = load ptr, ptr addrspace(1) @pointer
  %entry = getelementptr i16, ptr %table, i32 %two
  %short = load i16, ptr %entry
  %real = sitofp i16 %short to double
  %a = insertvalue {i32, ptr, i64, double} {i32 0, ptr @word, i64 0, double 0.0}, i32 %n, 0
  %b = insertvalue {i32, ptr, i64, double} %a, i64 %again, 2
  %c = insertvalue {i32, ptr, i64, double} %b, double %real, 3
  store {i32, ptr, i64, double} %c, ptr %arguments
  call i32 @vprintf(ptr @format, ptr %arguments)
  ret void
}
"""


def test_calls_tables_and_printing(cuda, capfd):
    assert cuda.run(compile_to_ptx(CALLS_AND_TABLES), np.int32([20]), shared=8) == 0
    assert capfd.readouterr().out == "20 is 2432902008176640000 300.0\n"


def on_device(cuda, type_, expressions, x, y, cpu="sm_90"):
    out = np.zeros((len(expressions), len(x)), x.dtype)
    assert (
        cuda.run(compile_to_ptx(elementwise(type_, expressions, len(x))[0], cpu), x, y, out, blocks=len(x))
        == 0
    )
    return out


def assert_same_as_host(cuda, type_, expressions, values, cpu="sm_90"):
    x, y = np.array(list(itertools.product(values, values)), values.dtype).T.copy()
    got = on_device(cuda, type_, expressions, x, y, cpu)
    want = np.zeros_like(got)
    run_on_host(elementwise(type_, expressions, len(x))[1], x, y, want)
    bits = f"u{x.itemsize}"
    wrong = (got.view(bits) != want.view(bits)) & ~(np.isnan(got) & np.isnan(want))
    assert not [(expressions[j], x[i], y[i], got[j, i], want[j, i]) for j, i in np.argwhere(wrong)[:5]]


@pytest.mark.parametrize("cpu", ["sm_75", "sm_90"])
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_integer_code_agrees_with_the_host(cuda, bits, cpu):
    wide, name = f"i{2 * bits}", f"i{bits}"
    binary = ["smin", "smax", "umin", "umax", "sadd.sat", "uadd.sat", "ssub.sat", "usub.sat"]
    comparisons = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]
    expressions = [
        *(f"{op} T %x, %y" for op in ("add", "sub", "mul", "and", "or", "xor")),
        *(f"and T %y, {bits - 1}; {op} T %x, %" for op in ("shl", "lshr", "ashr")),
        *(f"and T %y, -4; or T %, 2; {op} T %x, %" for op in ("sdiv", "udiv", "srem", "urem")),
        *(f"{op} T %x, 7" for op in ("sdiv", "udiv", "srem", "urem")),
        *(f"icmp {op} T %x, %y; select i1 %, T %x, T 3" for op in comparisons),
        *(f"call T @llvm.{op}.{name}(T %x, T %y)" for op in binary),
        *(f"call T @llvm.{op}.{name}(T %x, i1 0)" for op in ("abs", "ctlz", "cttz")),
        *(f"call T @llvm.{op}.{name}(T %x)" for op in ("ctpop", "bitreverse", "bswap")[: 2 + (bits > 8)]),
        *(f"call T @llvm.{op}.{name}(T %x, T %y, T %y)" for op in ("fshl", "fshr")),
        *(f"{op} T %x to {wide}; mul {wide} %, %; lshr {wide} %, {bits}; trunc {wide} % to T"
          for op in ("sext", "zext")),
        *(f"trunc T %x to i{n}; sext i{n} % to T" for n in (1, 5, 8, 16, 32) if n < bits),
        *(f"{op} T %x to {real}; bitcast {real} % to i{n}; zext i{n} % to i128; trunc i128 % to T"
          for op in ("sitofp", "uitofp") for real, n in (("float", 32), ("double", 64))),
        "lshr T %x, 3; and T %, 15",
        f"call T @llvm.smin.{name}(T %x, T %y); call T @llvm.smax.{name}(T %, T 0)",
    ]  # fmt: skip
    edges = [0, 1, 2, -1, -2, 2 ** (bits - 1) - 1, -(2 ** (bits - 1))]
    random = np.random.default_rng(0).integers(-(2**63), 2**63, 17) >> np.arange(0, 51, 3)
    assert_same_as_host(cuda, name, expressions, np.r_[edges, random].astype(f"i{bits // 8}"), cpu)


REALS = {"float": np.float32, "double": np.float64}


def real_values(dtype, count):
    limits, rng = np.finfo(dtype), np.random.default_rng(1)
    edges = [0, 0.5, 1, 2.5, 3, limits.max, limits.smallest_normal, limits.smallest_subnormal, np.inf, np.nan]
    huge = 10 ** rng.uniform(-limits.maxexp * 0.3, limits.maxexp * 0.3, count)
    values = np.r_[edges, rng.uniform(0, 1, count), rng.uniform(1, 30, count), huge].astype(dtype)
    return np.r_[values, -values]


@pytest.mark.parametrize("type_", REALS)
def test_ieee_arithmetic_has_the_hosts_bits(cuda, type_):
    name = f"f{np.finfo(REALS[type_]).bits}"
    comparisons = [order + op for order in "ou" for op in ("eq", "ne", "lt", "le", "gt", "ge")] + [
        "ord",
        "uno",
    ]
    expressions = [
        *(f"{op} T %x, %y" for op in ("fadd", "fsub", "fmul", "fdiv")),
        *(f"fcmp {op} T %x, %y; select i1 %, T %x, T 3.0" for op in comparisons),
        *(f"call T @llvm.{op}.{name}(T %x)" for op in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint")),
        *(f"call T @llvm.{op}.{name}(T %x, T %y)" for op in ("copysign", "minimum", "maximum")),
        *(f"call i{n} @llvm.fpto{s}i.sat.i{n}.{name}(T %x); {s}itofp i{n} % to T"
          for s in "su" for n in (8, 32, 64)),
        f"call T @llvm.fma.{name}(T %x, T %y, T %x)",
        "fmul T %x, %y; fadd T %, %x",
        "fneg T %x",
        "fdiv T 1.0, %x",
        "fptrunc T %x to float; fpext float % to T" if type_ == "double"
        else "fpext T %x to double; fptrunc double % to T",
    ]  # fmt: skip
    assert_same_as_host(cuda, type_, expressions, real_values(REALS[type_], 5))


def test_half_precision_agrees_with_numpy(cuda):
    x, y = np.random.default_rng(2).integers(0, 1 << 16, (2, 4000), np.uint16).view(np.float16)
    got = on_device(cuda, "half", ["fadd T %x, %y", "fmul T %x, %y", "fdiv T %x, %y"], x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, [x + y, x * y, x / y])


# The most units in the last place by which libdevice may differ from libm.
UNARY = {
    0: "floor ceil trunc rint round fabs",
    4: "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "exp exp2 expm1 log log2 log10 log1p cbrt erf",
    1: "sqrt",  # approximate in f32, unless __CUDA_PREC_SQRT is set
    10: "erfc tgamma lgamma",
}
BINARY = {0: "fmod remainder nextafter copysign ldexp", 4: "pow hypot atan2"}


@pytest.mark.parametrize("type_", REALS)
@pytest.mark.parametrize("table", [UNARY, BINARY], ids=["unary", "binary"])
def test_libdevice_agrees_with_libm(cuda, type_, table):
    dtype, suffix = REALS[type_], "f" * (type_ == "float")
    x = y = real_values(dtype, 60)
    if table is BINARY:
        x, y = np.array(list(itertools.product(real_values(dtype, 4), repeat=2))).T.copy()
    bounds = {name: ulps for ulps, names in table.items() for name in names.split()}
    operands = "T %x" if table is UNARY else "T %x, T %y"
    calls = {name: f"call T @__nv_{name}{suffix}({operands})" for name in bounds}
    if table is BINARY:
        exponent = f"call i16 @llvm.fptosi.sat.i16.f{8 * x.itemsize}(T %y); sext i16 % to i32"
        calls["ldexp"] = f"{exponent}; call T @__nv_ldexp{suffix}(T %x, i32 %)"

    libm, real = ctypes.CDLL(ctypes.util.find_library("m")), np.ctypeslib.as_ctypes_type(dtype)
    wrong = []
    for name, got in zip(calls, on_device(cuda, type_, list(calls.values()), x, y), strict=True):
        function = libm[name + suffix]
        function.restype = real
        second = (
            np.nan_to_num(y).clip(-32768, 32767).astype(int).tolist() if name == "ldexp" else map(real, y)
        )
        want = np.array([function(real(a), b) for a, b in zip(x, second, strict=True)], dtype)
        with np.errstate(all="ignore"):
            # Near its negative roots, lgamma has only an absolute bound.
            scale = np.maximum(abs(want), 1) if name == "lgamma" else abs(want)
            close = (got == want) | (abs(got - want) <= bounds[name] * np.spacing(scale))
        wrong += [
            (name, x[i], y[i], got[i], want[i])
            for i in np.flatnonzero(~close & ~(np.isnan(got) & np.isnan(want)))[:3]
        ]
    assert not wrong
