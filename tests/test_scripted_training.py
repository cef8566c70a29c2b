"""`torch.jit.script` of the training modules."""

import copy
import gc
import io

import pytest
import tables
import torch
from conftest import needs_script
from torch.testing import assert_close

pytestmark = [needs_script, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

EXACT = {"rtol": 0, "atol": 0}
SIZES = [[2, 1], [0, 3], [1, 1]]


class Model(torch.nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags = bags

    def forward(self, indices: torch.Tensor, offsets: torch.Tensor):
        self.bags.set_learning_rate(0.25)
        return self.bags(indices, offsets) * 2


def adam(device):
    locations = ["MANAGED_CACHING", "DEVICE", "MANAGED"]
    return tables.split(device, optimizer="ADAM", dtype="FP16", locations=locations, cache_sets=1)


def test_a_scripted_module_trains_saves_and_loads_as_its_original(any_device):
    eager = adam(any_device)
    scripted = torch.jit.script(adam(any_device))
    gc.collect()
    for seed, options in enumerate([{}, {"weighted": True}, {"sizes": SIZES}]):
        assert_close(tables.step(scripted, seed, **options), tables.step(eager, seed, **options), **EXACT)
        for module in (eager, scripted):
            module.set_learning_rate(0.5 / (seed + 1))
    assert_close(scripted.get_optimizer_state(), eager.get_optimizer_state(), **EXACT)
    assert_close(tables.state(scripted), tables.state(eager), **EXACT)

    resumed = torch.jit.script(adam(any_device))
    resumed.load_state_dict(tables.state(eager))
    resumed.set_learning_rate(eager.get_learning_rate())
    assert resumed.half() is resumed
    for module in (eager, resumed):
        tables.step(module, 7)
    assert_close(tables.state(resumed), tables.state(eager), **EXACT)


def test_the_original_of_a_scripted_model_shares_its_tables(device):
    eager = Model(tables.split(device))
    original = Model(tables.split(device))
    scripted = torch.jit.script(original)
    for seed, model in enumerate([scripted, original, scripted]):
        assert_close(tables.step(eager.bags, seed, model), tables.step(eager.bags, seed, eager), **EXACT)
    assert_close(tables.state(copy.deepcopy(original)), tables.state(eager), **EXACT)
    with pytest.raises(RuntimeError, match="Could not export Python function call"):
        torch.jit.save(scripted, io.BytesIO())
    with pytest.raises(RuntimeError, match="cannot be copied: copy the original"):
        tables.step(eager.bags, 0, copy.deepcopy(scripted.bags))


def test_scripted_dense_tables_follow_their_optimizer_and_casts(device):
    modules = [tables.dense(device), torch.jit.script(tables.dense(device))]
    for module in modules:
        optimizer = torch.optim.SGD(module.half().parameters(), lr=0.5)
        for seed in range(2):
            optimizer.zero_grad()
            tables.step(module, seed)
            optimizer.step()
    assert modules[1].weights.dtype == torch.float16
    assert not torch.equal(modules[0].weights, tables.dense(device).half().weights)
    assert_close(*map(tables.state, modules), **EXACT)
