"""CuPy and PyTorch themselves, which only a real NVIDIA GPU can run. `make gpu-check` does."""

import numpy as np
import pytest

from offloom import jit, omp
from tests.runtime.support import REAL_GPU

pytestmark = pytest.mark.skipif(not REAL_GPU, reason="needs a real NVIDIA GPU")
N = 1 << 24


@jit
def add_index(x):
    with omp("target teams loop"):
        for i in range(len(x)):
            x[i] += i


def test_a_cupy_array_is_used_in_place_after_its_streams_work(on_nvidia):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(N)
        for _ in range(100):
            x += 1
        add_index(x)
        np.testing.assert_array_equal((2 * x).get(), 2 * (np.arange(N) + 100))


def test_a_tensor_is_used_in_place_after_its_streams_work(on_nvidia):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(N, dtype=torch.float64, device="cuda")
        for _ in range(100):
            x += 1
        add_index(x)
        np.testing.assert_array_equal((2 * x).cpu().numpy(), 2 * (np.arange(N) + 100))


def test_cupy_works_on_a_mapped_array(on_nvidia):
    cupy, a = pytest.importorskip("cupy"), np.ones(N)
    with omp("target data map(tofrom: a) use_device_addr(a)") as copy:
        add_index(a)
        cupy.asarray(copy)[:] *= 2
    np.testing.assert_array_equal(a, 2 * (np.arange(N) + 1))
