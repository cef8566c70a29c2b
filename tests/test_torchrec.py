"""Unmodified TorchRec on our package, against the same on FBGEMM."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")

#: With their tolerances. A value next to a tie can round either way in a narrow type.
SCENARIOS = {
    "keyed_jagged_tensors": 0,
    "keyed_tensors": 1e-6,
    "pooled": 1e-5,
    "weighted": 1e-5,
    "half_precision": 4e-3,
    "variable_batches": 1e-5,
    "sequence": 1e-5,
    "sequence_without_duplicates": 1e-5,
    "quantized_collectives": 1e-2,
    "checkpoints": 1e-5,
    "managed_collisions": 1e-5,
    "inference": 1e-5,
    "pipelines": 1e-5,
    "position_weights": 1e-5,
    "fused_collections": 1e-5,
    "serving": 1e-5,
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    """Each rank's results on a device, with our package and with FBGEMM."""
    if "FBGEMM_RS_PEER" not in os.environ:
        pytest.skip("FBGEMM_RS_PEER does not name a folder with FBGEMM_GPU 1.6.0")
    peer_path = os.pathsep.join(filter(None, [os.environ["FBGEMM_RS_PEER"], os.environ.get("PYTHONPATH")]))
    sides = [(sys.executable, {}), (os.environ.get("FBGEMM_RS_PEER_PYTHON", sys.executable), {"PYTHONPATH": peer_path})]

    chosen = {
        item.callspec.params["name"]
        for item in request.session.items
        if "results" in getattr(item, "fixturenames", ()) and item.module is request.module
    }

    @functools.cache
    def on(device):
        folders, running = [tmp_path_factory.mktemp("torchrec") for _ in sides], []
        for (python, variables), folder in zip(sides, folders, strict=True):
            command = [python, Path(__file__).with_name("torchrec_scenarios.py"), device, folder, *sorted(chosen)]
            with open(folder / "log", "w") as log:
                running.append(subprocess.Popen(command, env={**os.environ, **variables}, stderr=log))
        for status, folder in zip([process.wait() for process in running], folders, strict=True):
            assert status == 0, (folder / "log").read_text()
        return [[torch.load(file) for file in sorted(folder.glob("*.pt"))] for folder in folders]

    return on


@pytest.mark.parametrize("name", SCENARIOS)
def test_agrees_with_the_peer(name, device, results):
    ours, theirs = ([rank[name] for rank in side] for side in results(device))
    assert len(ours) == (2 if device == "cpu" else 1)
    torch.testing.assert_close(ours, theirs, rtol=SCENARIOS[name], atol=SCENARIOS[name])


def test_the_example_learns_on_two_ranks():
    example = Path(__file__).parents[1] / "examples/torchrec_dlrm.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*launcher, "--nproc-per-node", "2", Path(__file__).with_name("process_groups.py"), example, "--steps", "60"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]
    assert len(losses) == 3 and losses[-1] < 0.8 * losses[0], done.stdout
