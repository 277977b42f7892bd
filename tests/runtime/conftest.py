import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from offloom.runtime import devices
from tests.doubles import build
from tests.runtime.support import REAL_GPU, inherited, load_double, need


@pytest.fixture
def double():
    """The hooks of the double of libcuda.so.1."""
    if REAL_GPU:
        pytest.skip("needs the double of the CUDA driver, and OFFLOOM_TEST_GPU=1 asks for the real one")
    library = need(load_double)
    yield library
    library.cuda_double_clear_faults()


@pytest.fixture
def virtual(configure):
    configure(OFFLOOM_VIRTUAL_DEVICES=1)
    [device] = devices.devices()
    yield device
    assert (len(device.table), len(device.pool)) == (0, 0)


@pytest.fixture
def gpu():
    library = None if REAL_GPU else need(load_double)
    live = library and library.cuda_double_live_allocations()
    device = devices.devices()[0]
    assert device.kind in (("nvidia", "amd") if REAL_GPU else ("nvidia",))
    yield device
    assert (len(device.table), len(device.pool)) == (0, 0)
    if library:
        library.cuda_double_clear_faults()
        device.pool.trim()
        assert library.cuda_double_live_allocations() == live


@pytest.fixture(params=["virtual", "gpu"])
def device(request):
    """Each kind of device with memory of its own. A test must leave nothing mapped or allocated."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def script():
    """Give the output of code run in a new process, as the double reads its configuration only once."""
    folder = need(build.cuda_double)

    def run(code, **variables):
        prelude = "from offloom.errors import *\nfrom offloom.runtime.devices import *\n"
        result = subprocess.run(
            [sys.executable, "-c", prelude + textwrap.dedent(code)],
            env={**inherited(), "LD_LIBRARY_PATH": str(folder), **variables},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def node():
    """Give the variables with which a new process finds these GPUs on the two doubles, and no others."""
    folders = f"{need(build.cuda_double)}:{need(build.hsa_double)}"
    return lambda nvidia="", amd="", **more: {
        "LD_LIBRARY_PATH": folders,
        "CUDA_DOUBLE_DEVICES": nvidia,
        "HSA_DOUBLE_DEVICES": amd,
        **more,
    }
