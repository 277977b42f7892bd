"""Builds the driver doubles, and finds the vendors' tools that the tests use."""

import fcntl
import functools
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
FOLDER = _HERE.parents[1] / "build" / "doubles"
_FLAGS = (
    *("-std=gnu11", "-O2", "-g", "-Wall", "-Wextra", "-Werror"),
    *("-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wl,--no-undefined"),
    # The interpreter's arithmetic must round exactly as each instruction says.
    *("-ffp-contract=off", "-frounding-math"),
)


class MissingTool(Exception):
    """Something that the tests need is not installed. `package` provides it."""

    def __init__(self, package: str) -> None:
        super().__init__(package)
        self.package = package

    def __str__(self) -> str:
        return f"the package {self.package} is not installed"


@functools.cache
def cuda_double() -> Path:
    """The folder that holds the double of `libcuda.so.1`. `cuda/cuda_double.h` tells how to configure it."""
    return _build("libcuda.so.1", _HERE / "cuda", cuda_header())


@functools.cache
def hsa_double() -> Path:
    """The same for `libhsa-runtime64.so.1` and `hsa/hsa_double.h`."""
    return _build("libhsa-runtime64.so.1", _HERE / "hsa", hsa_header())


@functools.cache
def hip_double() -> Path:
    """The same for `libamdhip64.so`, which other libraries load."""
    return _build("libamdhip64.so", _HERE / "hip", _HERE / "common.h")


def hsa_header() -> Path:
    """`hsa.h`, with `hsa_ext_amd.h` beside it."""
    for folder in ("/usr/include", "/opt/rocm/include"):
        if (path := Path(folder, "hsa", "hsa.h")).is_file():
            return path
    raise MissingTool("libhsa-runtime-dev")


def cuda_header() -> Path:
    return _wheel_file("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/include/cuda.h")


def ptxas() -> Path:
    return _wheel_file("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin/ptxas")


def nvdisasm() -> Path:
    return _wheel_file("nvidia-cuda-nvdisasm", "nvidia/cu13/bin/nvdisasm")


def libdevice() -> Path:
    return _wheel_file("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/nvvm/libdevice/libdevice.10.bc")


def _wheel_file(package: str, name: str) -> Path:
    for folder in sys.path:
        if (path := Path(folder, name)).is_file():
            return path.resolve()
    raise MissingTool(package)


def _build(soname: str, sources: Path, vendor_header: Path) -> Path:
    files = sorted(sources.glob("*.[ch]"))
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for file in [*files, _HERE / "common.h", vendor_header]:
        digest.update(file.name.encode() + file.read_bytes())
    folder = FOLDER / digest.hexdigest()[:16]
    library = folder / soname
    if library.exists():
        return folder

    gcc = shutil.which("gcc")
    if gcc is None:
        raise MissingTool("gcc")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = folder / "partial"
            command = [gcc, *_FLAGS, f"-Wl,-soname,{soname}", "-isystem", vendor_header.parent, "-o", partial]
            command += [*(file for file in files if file.suffix == ".c"), "-lm"]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"gcc could not build the double of {soname}:\n{result.stderr}")
            partial.rename(library)
    return folder
