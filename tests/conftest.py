import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# NCCL listens on the interface that it is given.
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript in Python")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu(request):
    return request.param


@pytest.fixture
def emulator(monkeypatch):
    """Meanwhile torch's CPU counts as a GPU, whose kernels run on the emulator."""
    from fbgemm_gpu import _host_memory, _native

    if not _native.HAS_EMULATOR:
        assert "emulator" not in os.environ.get("FBGEMM_RS_REQUIRE", "").split(",")
        pytest.skip("the package was built without the feature `emulator`")
    monkeypatch.setattr(_host_memory, "is_gpu", lambda device: device.type == "cpu")
    _native.emulate(True)
    yield "emulator"
    try:
        _native.check(0)
    finally:
        gc.collect()
        _native.emulate(False)


def off_the_emulator(method):
    """A store's views work on the CPU itself."""
    from fbgemm_gpu import _native

    def call(*arguments):
        _native.emulate(False)
        try:
            return method(*arguments)
        finally:
            _native.emulate(True)

    return call


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=needs_gpu)])
def any_gpu(request):
    return request.getfixturevalue("emulator") if request.param == "emulator" else request.param


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=needs_gpu)])
def any_device(request):
    return request.getfixturevalue("emulator") if request.param == "emulator" else request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def strict():
    from fbgemm_gpu import faults

    faults.set_strict(True)
    yield
    faults.set_strict(False)


@pytest.fixture(scope="module")
def on_peer(tmp_path_factory):
    """Calls a function of a script in this folder, in a process where `fbgemm_gpu` is FBGEMM's."""
    if "FBGEMM_RS_PEER" not in os.environ:
        pytest.skip("FBGEMM_RS_PEER does not name a folder with FBGEMM_GPU 1.6.0")
    file = tmp_path_factory.mktemp("peer") / "exchange.pt"

    def call(name, *arguments, script="scenarios.py", folder=None):
        torch.save((name, arguments), file)
        python = os.environ.get("FBGEMM_RS_PEER_PYTHON", sys.executable)
        command = [python, Path(__file__).with_name(script), file]
        done = subprocess.run(
            command,
            env={**os.environ, "PYTHONPATH": folder or os.environ["FBGEMM_RS_PEER"]},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return torch.load(file)

    return call
