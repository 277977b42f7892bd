import os
import subprocess

import pytest

from offloom.codegen import nvptx
from offloom.runtime import devices
from tests.doubles import build
from tests.runtime.support import REAL_GPU, load_double, need


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFLOOM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def configure(monkeypatch):
    """Start from an environment that says nothing, and give a way to set variables."""
    for name in list(os.environ):
        if name.startswith(("OMP_", "OMPI_", "MPI_", "MV2_", "SLURM_", "OFFLOOM_VIRTUAL_")):
            monkeypatch.delenv(name)

    def configure(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        devices.reset()

    configure()
    yield configure
    devices.reset()


@pytest.fixture
def on_host(configure):
    configure(OMP_TARGET_OFFLOAD="disabled", OMP_NUM_THREADS=3)
    return devices.host()


@pytest.fixture
def on_virtual(configure):
    configure(OFFLOOM_VIRTUAL_DEVICES=1, OMP_NUM_THREADS=3)
    device = devices.devices()[0]
    yield device
    assert len(device.table) == 0


@pytest.fixture
def on_nvidia(monkeypatch, tmp_path):
    """The `cuda` plugin. The real assembler must accept all the PTX that the test runs."""
    if not REAL_GPU:
        need(load_double)
    compile_kernel = nvptx.compile_kernel

    def compile_and_assemble(kernel, facts, info):
        image = compile_kernel(kernel, facts, info)
        if not REAL_GPU:  # a real driver assembles it itself
            (tmp_path / "kernel.ptx").write_bytes(image.code)
            command = [need(build.ptxas), "-O0", f"-arch={info.isa}", "kernel.ptx"]
            subprocess.run(command, cwd=tmp_path, check=True)
        return image

    monkeypatch.setattr(nvptx, "compile_kernel", compile_and_assemble)
    device = devices.devices()[0]
    assert device.kind == "nvidia"
    yield device
    assert len(device.table) == 0


@pytest.fixture(params=["host", "virtual", "nvidia"])
def anywhere(request):
    """Makes each kind of device the default in turn. A test must leave nothing mapped."""
    return request.getfixturevalue(f"on_{request.param}")


@pytest.fixture(params=["virtual", "nvidia"])
def discrete(request):
    """The same, for those with memory of their own."""
    return request.getfixturevalue(f"on_{request.param}")
