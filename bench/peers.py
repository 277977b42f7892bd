"""The same kernels under gcc and Numba. Each peer maps a kernel's name to a function of its arrays."""

import ctypes
import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench import translate

Peer = Callable[[str], Callable[..., object]]
GCC_FLAGS = ["-O3", "-march=native", "-fopenmp"]


def gcc() -> Peer | None:
    if not shutil.which("gcc"):
        return None
    source = Path(__file__).parent / "baseline" / "kernels.c"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        subprocess.run(["gcc", *GCC_FLAGS, "-shared", "-fPIC", source, "-o", path, "-lm"], check=True)
        library = ctypes.CDLL(str(path))

    def kernel(name: str) -> Callable[..., object]:
        def call(*arrays: np.ndarray) -> None:
            addresses = (ctypes.c_void_p(array.ctypes.data) for array in arrays)
            getattr(library, name)(ctypes.c_long(len(arrays[0])), *addresses)

        return call

    return kernel


def numba() -> Peer | None:
    if not importlib.util.find_spec("numba"):
        return None

    def kernel(name: str) -> Callable[..., object]:
        compiled = {}

        def call(*arrays: np.ndarray) -> None:
            if not compiled:
                float32 = any(array.dtype == np.float32 for array in arrays)
                exec(translate.Numba("njit(parallel=True)", float32=float32).source(name), compiled)
            compiled[name](*arrays)

        return call

    return kernel
