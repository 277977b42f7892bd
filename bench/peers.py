"""The contestants: offloom with each set of options, and the other compilers."""

import ctypes
import functools
import importlib.metadata
import re
import runpy
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from bench import catalog, translate
from bench.check import check

HERE = Path(__file__).parent
C_FLAGS = ["-O3", "-march=native", "-fopenmp", "-fPIC"]
Call = Callable[[], object]


class Missing(Exception):
    """Says why a peer cannot take part."""


class Peer(Protocol):
    version: str

    def bind(self, name: str, arrays: list[np.ndarray]) -> Call: ...


class Python:
    """A compiler of Python functions, which gets a translation of offloom's kernel."""

    def __init__(self, package: str, translation: type[translate.Translation], options: str = "") -> None:
        try:
            self.version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            raise Missing(f"the package {package} is not installed") from None
        self.translation, self.options = translation, options

    def bind(self, name: str, arrays: list[np.ndarray]) -> Call:
        float32 = any(array.dtype == np.float32 for array in arrays)
        path = Path(tempfile.mkdtemp(dir=_scratch().name), f"{name}.py")  # they read the function's source
        path.write_text(self.translation(self.options, float32=float32).source(name))
        return functools.partial(runpy.run_path(str(path))[name], *arrays)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


class Array(ctypes.Structure):
    """The `array` of applied/kernels.c."""

    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_long * 3), ("strides", ctypes.c_long * 3))


class C:
    def __init__(self, family: str, *flags: str) -> None:
        compiler = find_compiler(family)
        self.version = subprocess.check_output([compiler, "--version"], text=True).splitlines()[0]
        self.library = build(compiler, [HERE / "baseline/kernels.c", HERE / "applied/kernels.c"], *flags)

    def bind(self, name: str, arrays: list[np.ndarray]) -> Call:
        if name in catalog.BASELINE:
            arguments = [ctypes.c_long(len(arrays[0])), *(a.ctypes for a in arrays)]
        else:
            arguments = [
                Array(a.ctypes.data, a.shape, tuple(stride // a.itemsize for stride in a.strides))
                for a in arrays
            ]
        return functools.partial(getattr(self.library, name), *arguments)


def find_compiler(family: str) -> str:
    """`clang`, or else the newest `clang-N`."""
    for name in family, *(f"{family}-{version}" for version in range(30, 10, -1)):
        if shutil.which(name):
            return name
    raise Missing(f"{family} is not on the PATH")


def build(compiler: str, sources: list[Path], *flags: str) -> ctypes.CDLL:
    """Links without `flags`: a library linked with -ffast-math makes its whole process flush denormals."""
    folder = tempfile.mkdtemp(dir=_scratch().name)
    objects = [f"{k}.o" for k in range(len(sources))]
    steps = [[*flags, "-c", source, "-o", output] for source, output in zip(sources, objects, strict=True)]
    for step in *steps, ["-shared", *objects, "-o", "library.so", "-lm"]:
        done = subprocess.run([compiler, *C_FLAGS, *step], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise Missing(f"{compiler} failed: {re.search(r'.*error.*|$', done.stderr)[0]}")
    try:
        return ctypes.CDLL(f"{folder}/library.so")
    except OSError as error:
        raise Missing(f"what {compiler} built does not load: {error}") from None


OURS: dict[str, Callable[[], Peer]] = {
    "offloom": lambda: Python("offloom", translate.Offloom),
    "offloom-fast": lambda: Python("offloom", translate.Offloom, "fastmath=True"),
    "offloom-unchecked": lambda: Python("offloom", translate.Offloom, "boundscheck=False"),
}
RIVALS: dict[str, Callable[[], Peer]] = {
    "gcc": lambda: C("gcc"),
    "gcc-fast": lambda: C("gcc", "-ffast-math"),
    "clang": lambda: C("clang"),
    "clang-fast": lambda: C("clang", "-ffast-math", "-fveclib=libmvec"),
    "numba": lambda: Python("numba", translate.Numba),
    "numba-fast": lambda: Python("numba", translate.Numba, "fastmath=True"),
    "pyomp": lambda: Python("pyomp", translate.PyOMP, "fastmath=True"),
    "taichi": lambda: Python("taichi", translate.Taichi, "fast_math=True"),
}
UNFUSED = {"offloom", "offloom-unchecked", "numba"}  # these round each operation, as NumPy does


@functools.cache
def load(who: str) -> Peer:
    return (OURS | RIVALS)[who]()


def checked(who: str, name: str, arrays: list[np.ndarray], reference: np.ndarray) -> Call:
    """A call of `who`'s version of the kernel, which has been compiled and has given the reference."""
    call = load(who).bind(name, arrays)
    arrays[-1][...] = 0
    call()
    check(who, name, arrays[-1], reference, fused=who not in UNFUSED)
    return call
