"""Real releases of torchao and transformers quantize a model on our kernels: see `clients_scenario.py`."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent
COMPANION = str(TESTS.parent / "companion/mslk")
LINEAR = ["fp8+compile", "int4+compile", "int4-shuffled+compile", "fp8-int4+compile"]

needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0),
    reason="the clients pick these kernels only on Hopper or later",
)


def folder(variable):
    if variable not in os.environ:
        pytest.skip(f"{variable} does not name a folder with that release of torchao")
    return os.environ[variable]


def run(device, recipes, *folders):
    if importlib.util.find_spec("transformers") is None:
        if "FBGEMM_RS_TRANSFORMERS" not in os.environ:
            pytest.skip("FBGEMM_RS_TRANSFORMERS does not name a folder with `transformers` and what it needs")
        folders += (os.environ["FBGEMM_RS_TRANSFORMERS"],)
    path = os.pathsep.join([*folders, *sys.path])
    command = [sys.executable, TESTS / "clients_scenario.py", device, *recipes]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(": off by ") == len(recipes)


@needs_hopper
def test_an_old_torchao_finds_fbgemm():
    run("cuda", LINEAR, folder("FBGEMM_RS_OLD_TORCHAO"))


@needs_hopper
def test_the_newest_torchao_finds_mslk():
    run("cuda", [*LINEAR, "convolution+compile", "nvfp4+compile"], folder("FBGEMM_RS_TORCHAO"), COMPANION)


@needs_hopper
def test_transformers_loads_a_model_as_fp8():
    pytest.importorskip("accelerate")
    run("cuda", ["transformers+compile"])


def test_torchao_quantizes_on_the_cpu_too():
    run("cpu", ["int4+compile"], folder("FBGEMM_RS_OLD_TORCHAO"))
    run("cpu", ["int4+compile", "nvfp4"], folder("FBGEMM_RS_TORCHAO"), COMPANION)
