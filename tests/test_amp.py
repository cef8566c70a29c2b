"""Fused updates under a loss scaler."""

import copy
import pickle

import process_groups
import pytest
import torch
from fbgemm_gpu import amp
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from tables import SHAPES, batch, dense, noise, split, tbe
from torch.testing import assert_close


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


class Run:
    """Tables under a dense head. A scale that is a power of two changes no bit."""

    def __init__(self, device, bags, scaled, fused=False):
        self.bags, self.head = bags, torch.nn.Parameter(noise(32, 0).to(device))
        self.optimizer = torch.optim.Adam([self.head], 0.1, fused=fused)
        self.scaler = torch.amp.GradScaler(device, init_scale=1024.0, enabled=scaled)
        self.batches = split(device)
        amp.attach(self.scaler, torch.nn.ModuleList([bags]))

    def step(self, seed, spoil=None, unscale=False):
        """Returns the unscaled gradient of the per-sample weights."""
        arguments = batch(self.batches, seed, weighted=True)
        output = self.bags(**arguments)
        if spoil == "tables":
            output.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(3).to(output.device), torch.inf))
        self.optimizer.zero_grad()
        self.scaler.scale((output * self.head).square().sum()).backward()
        if spoil == "head":
            self.head.grad[0] = torch.nan
        if unscale:
            self.scaler.unscale_(self.optimizer)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return arguments["per_sample_weights"].grad / scale

    def contents(self):
        read = getattr(self.bags, "debug_split_embedding_weights", self.bags.split_embedding_weights)
        return read(), self.head


@pytest.mark.parametrize("spoil", ["tables", "head"])
@pytest.mark.parametrize(
    ("options", "style"),
    [
        ({}, {}),
        ({"gradient_clipping": True, "dtype": "FP16"}, {"unscale": True}),
        ({"gradient_accumulation_steps": 2}, {}),
        ({"locations": ["MANAGED_CACHING", "DEVICE", "MANAGED"], "cache_sets": 1}, {"fused": True}),
    ],
)
def test_updates_are_unscaled_and_skipped_with_the_dense_step(device, spoil, options, style):
    fused, unscale = style.get("fused", False), style.get("unscale", False)
    scaled, plain = (Run(device, split(device, optimizer="ADAM", **options), on, fused) for on in (True, False))
    for seed in range(4):
        same(scaled.step(seed, unscale=unscale), plain.step(seed))
        if seed == 2:
            scaled.step(9, spoil, unscale)
        same(scaled.contents(), plain.contents())
    assert scaled.scaler.get_scale() == 512 and scaled.bags.get_skipped_rows() == 0


def test_stored_tables_follow(device, tmp_path):
    modules = [SSDTableBatchedEmbeddingBags(SHAPES, None, 1, str(tmp_path / name)) for name in "ab"]
    scaled, plain = (Run(device, module, on) for module, on in zip(modules, (True, False), strict=True))
    scaled.step(9, "tables")
    same([scaled.step(0), scaled.contents()], [plain.step(0), plain.contents()])


def test_tables_in_plain_lists_are_found():
    model, bags = torch.nn.Module(), split("cpu", optimizer="ADAM", output_dtype=tbe.SparseType.FP16)
    model.lookups = [torch.nn.ModuleDict({"bags": bags})]
    scaler, before = torch.amp.GradScaler("cpu"), bags.weights_host.clone()
    amp.attach(scaler, model)
    # The scale overflows the output's type, and the optimizer has no gradient of its own.
    scaler.scale(bags(**batch(bags, 0)).float().sum()).backward()
    scaler.step(torch.optim.SGD(bags.parameters(), 0.1))
    scaler.update()
    same(bags.weights_host, before)
    assert pickle.loads(pickle.dumps(scaler)).get_scale() == 2**15 and copy.deepcopy(bags).iter.item() == 0


def test_a_model_without_tables_is_an_error():
    amp.attach(torch.amp.GradScaler("cpu"), dense("cpu"))
    with pytest.raises(ValueError, match="this Linear has none"):
        amp.attach(torch.amp.GradScaler("cpu"), torch.nn.Linear(1, 1))


def one_rank():
    scaled, plain = (Run("cpu", split("cpu"), on) for on in (True, False))
    scaled.step(9, "tables" if torch.distributed.get_rank() == 0 else None)
    scaled.step(0), plain.step(0)
    same(scaled.contents(), plain.contents())


def test_ranks_skip_together(tmp_path):
    process_groups.run("cpu", tmp_path, one_rank, start_method="spawn")
