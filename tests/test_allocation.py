"""Frameworks choose how a training module's tensors start, and free them between its forward and backward calls."""

import pytest
import tables
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from torch.testing import assert_close

MIXED = ["MANAGED_CACHING", "DEVICE", "MANAGED"]
STOCK = tbe.apply_split_helper


def sums_start_at_a_tenth(keep, assign, *arguments, enforce_hbm=False, uvm_host_mapped=False):
    def filling(hand_over):
        def fill(name, value):
            if name in ("momentum1_dev", "momentum1_host", "momentum1_uvm"):
                value.data.fill_(0.1)
            hand_over(name, value)

        return fill

    STOCK(filling(keep), filling(assign), *arguments, enforce_hbm=enforce_hbm, uvm_host_mapped=uvm_host_mapped)


@pytest.mark.parametrize("optimizer", ["EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
def test_a_replaced_helper_chooses_the_first_state(any_device, optimizer, monkeypatch):
    expected = tables.split(any_device, optimizer=optimizer, locations=MIXED)
    for (sums,) in expected.split_optimizer_states():
        sums.fill_(0.1)
    monkeypatch.setattr(tbe, "apply_split_helper", sums_start_at_a_tenth)
    made = tables.split(any_device, optimizer=optimizer, locations=MIXED)
    from_meta = tables.split(any_device, optimizer=optimizer, locations=MIXED, device="meta")
    tables.filled(from_meta.to_empty(device=tables.torch_device(any_device)))
    for module in (expected, made, from_meta):
        tables.step(module, 0)
    assert_close([tables.state(made), tables.state(from_meta)], [tables.state(expected)] * 2, rtol=0, atol=0)


def test_replacements_that_the_kernels_cannot_follow_are_refused(monkeypatch):
    def in_halves(*arguments, **options):
        STOCK(*arguments[:-1], torch.float16, **options)

    with monkeypatch.context() as patch:
        patch.setattr(tbe, "apply_split_helper", in_halves)
        with pytest.raises(ValueError, match=r"`apply_split_helper` for `weights_host` .* torch.float16"):
            tables.split("cpu")
    construct = tbe.construct_split_state
    monkeypatch.setattr(tbe, "construct_split_state", lambda specs, **options: construct(specs[::-1], **options))
    with pytest.raises(NotImplementedError, match=r"`construct_split_state` must give .* for `weights`"):
        tables.split("cpu")


def test_states_are_divided_by_location():
    dev, managed, cached = (tbe.EmbeddingLocation[name] for name in ("DEVICE", "MANAGED", "MANAGED_CACHING"))
    specs = [(rows, 4, place, tbe.ComputeDevice.CUDA) for rows, place in ((2, cached), (3, dev), (5, managed))]
    assert tbe.construct_split_state(specs, False, True) == (12, 0, 28, [cached, dev, managed], [0, 0, 8])
    assert tbe.construct_split_state(specs, True, False) == (10, 0, 0, [dev] * 3, [0, 2, 5])
    in_host = tbe.construct_split_state(specs, False, False, tbe.SparseType.INT8, placement=managed)
    assert in_host == (0, 0, 120, [managed] * 3, [0, 24, 60])


def test_tables_train_in_preallocated_memory():
    given = {"weights": torch.empty(1104), "momentum1": torch.zeros(134)}
    module = tables.split("cpu", optimizer="EXACT_ROWWISE_ADAGRAD", preallocated_host_buffers=given)
    expected = tables.split("cpu", optimizer="EXACT_ROWWISE_ADAGRAD")
    tables.step(module, 0)
    tables.step(expected, 0)
    assert torch.equal(given["weights"], expected.weights_host)
    assert torch.equal(given["momentum1"], expected.momentum1_host)
    with pytest.raises(ValueError, match=r"must be among \['weights'\], but one is 'momentum1'"):
        tables.split("cpu", preallocated_host_buffers=given)
    with pytest.raises(ValueError, match=r"for `weights_host` .*\[1104\].* but has .*\[134\]"):
        tables.split("cpu", preallocated_host_buffers={"weights": given["momentum1"]})


def stash(tensor, restore):
    """Frees the tensor's memory, and gives it other memory with other contents, or its own again."""
    contents = tensor.detach().clone()
    storage = tensor.untyped_storage()
    size = storage.size()
    storage.resize_(0)
    squatter = torch.zeros(size, dtype=torch.uint8, device=tensor.device)
    storage.resize_(size)
    tensor.data.copy_(contents if restore else torch.full_like(contents, torch.nan))
    return squatter


@pytest.mark.parametrize("location", ["DEVICE", "MANAGED_CACHING"])
@pytest.mark.parametrize("weighted", [False, True])
def test_stashing_between_forward_and_backward_changes_nothing(any_gpu, location, weighted):
    """As TorchRec's memory stashing does it."""
    plain = tables.split(any_gpu)
    module = tables.split(any_gpu, locations=[location] * 3, cache_sets=2)
    for seed in range(3):
        batch = tables.batch(plain, seed, weighted=weighted)
        output = module(**batch)
        if location == "DEVICE":
            stash(module.weights_dev, restore=True)
        else:
            module.flush()
            stash(module.lxu_cache_weights, restore=False)
            module.reset_cache_states()
            module.lxu_cache_locations_list.clear()
            module.prefetch(indices=batch["indices"], offsets=batch["offsets"])
        output.backward(tables.noise(output.shape, seed).to(output))
        found = [output.detach()] + ([batch["per_sample_weights"].grad] if weighted else [])
        assert_close(found, tables.step(plain, seed, weighted=weighted), rtol=0, atol=0)
    assert_close(module.split_embedding_weights(), plain.split_embedding_weights(), rtol=0, atol=0, check_stride=False)
