"""Hashing and pruning over several calls, which FBGEMM has only on a GPU."""

import pruning_scenario
import pytest
from torch.testing import assert_close


@pytest.mark.parametrize("name", ["inserted", "remapped", "pruned", "reset"])
def test_agrees_with_the_peer(gpu, on_peer, name):
    theirs = on_peer(name, gpu, script="pruning_scenario.py")
    for device in [gpu] if name == "reset" else [gpu, "cpu"]:
        assert_close(getattr(pruning_scenario, name)(device), theirs, rtol=0, atol=0)
