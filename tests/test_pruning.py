"""Hashing and pruning over several calls, which FBGEMM has only on a GPU."""

import pruning_scenario
import pytest
from conftest import needs_gpu
from torch.testing import assert_close


@pytest.fixture(scope="module")
def theirs(on_peer):
    return on_peer("everything", "cuda", script="pruning_scenario.py")


@needs_gpu
@pytest.mark.parametrize("name", pruning_scenario.NAMES)
def test_agrees_with_the_peer(theirs, name):
    for device in ["cuda"] if name == "reset" else ["cuda", "cpu"]:
        assert_close(getattr(pruning_scenario, name)(device), theirs[name], rtol=0, atol=0)
