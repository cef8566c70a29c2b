"""Checkpoints, copies and moves. `test_sequences.py` has their usual cases."""

import copy
import gc
import io

import inference_scenario
import pytest
import torch
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from tables import SHAPES, batch, dense, noise, split, state, step, tbe, torch_device
from torch.testing import assert_close

COW_CLIP = {
    "optimizer": "EXACT_ROWWISE_ADAGRAD",
    "weight_decay_mode": tbe.WeightDecayMode.COWCLIP,
    "cowclip_regularization": tbe.CowClipDefinition(counter_halflife=2, weight_norm_coefficient=0.01),
}
AVERAGE = {"optimizer": "EMAINPLACE_ROWWISE_ADAGRAD", "emainplace_mode": tbe.EmainplaceModeDefinition(2, 0, 0.4)}


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0, check_device=False)


def trained(module, steps=3):
    for seed in range(steps):
        step(module, seed)
    return module


def go_on_alike(found, expected):
    for module in (found, expected):
        trained(module, 4)
    same(found.split_embedding_weights(), expected.split_embedding_weights())


def load_as_torchrec_does(module, source):
    """It fills the views of the tables and of their state, and knows of nothing else."""
    for name in ("split_embedding_weights", "split_optimizer_states"):
        for view, values in zip(
            *(torch.utils._pytree.tree_leaves(getattr(m, name)()) for m in (module, source)), strict=True
        ):
            view.copy_(values)
    return module


@pytest.mark.parametrize("optimizer", ["ADAM", "PARTIAL_ROWWISE_LAMB"])
@pytest.mark.parametrize("compiled", [False, True])
def test_moments_without_their_step_are_refused(device, optimizer, compiled):
    torch.compiler.reset()
    first = trained(split(device, optimizer=optimizer))
    second = split(device, optimizer=optimizer)
    call = torch.compile(second, backend="aot_eager", fullgraph=True) if compiled else second
    call(**batch(second, 0))
    load_as_torchrec_does(second, first)
    with torch.no_grad():
        call(**batch(second, 0))
    with pytest.raises(RuntimeError, match="`set_optimizer_step`"):
        step(second, 0, call)
    second.set_optimizer_step(3)
    go_on_alike(second, first)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("location", ["DEVICE", "MANAGED_CACHING"])
def test_a_trained_module_and_its_copy_ask_for_the_step_of_filled_moments(any_gpu, location, mode):
    first, second = (trained(split(any_gpu, optimizer="ADAM", locations=[location] * 3), steps) for steps in (3, 5))
    with mode():
        views = [second.split_embedding_weights(), second.get_optimizer_state()]
        saved = [first.split_embedding_weights(), first.get_optimizer_state()]
        torch.utils._pytree.tree_map(torch.Tensor.copy_, views, saved)
    for module in (copy.deepcopy(second), second):
        with pytest.raises(RuntimeError, match="`set_optimizer_step`"):
            step(module, 0)
    second.set_optimizer_step(3)
    go_on_alike(second, first)


def test_stored_moments_without_their_step_are_refused(tmp_path):
    first = trained(split("cpu", optimizer="ADAM"))
    options = {"optimizer": tbe.OptimType.ADAM, "learning_rate": 0.1, "eps": 0.05}
    second = SSDTableBatchedEmbeddingBags(SHAPES, None, 1, str(tmp_path), **options)
    for t, table in enumerate(second.split_embedding_weights()[0]):
        table.copy_(first.split_embedding_weights()[t])
        for view, values in zip(second.split_optimizer_states()[t], first.split_optimizer_states()[t], strict=True):
            view.copy_(values)
    with pytest.raises(RuntimeError, match="`set_optimizer_step`"):
        second(**batch(first, 0))
    second.set_optimizer_step(3)
    for module in (first, second):
        module(**batch(first, 0)).sum().backward()
    same(second.debug_split_embedding_weights(), first.split_embedding_weights())


def test_a_trained_store_asks_for_the_step_of_filled_moments_but_not_of_edited_ones(tmp_path):
    module = SSDTableBatchedEmbeddingBags([(9, 4)], None, 1, str(tmp_path), optimizer=tbe.OptimType.ADAM)
    for views in (module.split_optimizer_states()[0], module.get_optimizer_state(None)[0].values()):
        for _ in range(2):
            module(torch.tensor([1]), torch.tensor([0, 1])).sum().backward()
        for view in views:
            view.copy_(view.clone())
    with pytest.raises(RuntimeError, match="`set_optimizer_step`"):
        module(torch.tensor([1]), torch.tensor([0, 1]))


def stored_adam(directory):
    return SSDTableBatchedEmbeddingBags([(9, 4)], None, 1, str(directory), optimizer=tbe.OptimType.ADAM)


def train_one_row(module):
    module(torch.tensor([1]), torch.tensor([0, 1])).sum().backward()


def fill_moments(module):
    is_stored = isinstance(module, SSDTableBatchedEmbeddingBags)
    for view in module.get_optimizer_state(*[None] * is_stored)[0].values():
        view.copy_(torch.ones(9, 4))


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_given_step_serves_one_checkpoint(is_stored, tmp_path):
    module = stored_adam(tmp_path) if is_stored else split("cpu", [(9, 4)], "ADAM")
    module.set_optimizer_step(3)
    fill_moments(module)
    train_one_row(module)
    fill_moments(module)
    module.set_optimizer_step(7)
    fill_moments(module)
    with pytest.raises(RuntimeError, match="`set_optimizer_step`"):
        train_one_row(module)


def test_a_store_that_is_saved_before_its_step_is_given_still_asks_for_it(tmp_path):
    module = stored_adam(tmp_path / "first")
    train_one_row(module)
    fill_moments(module)
    module.flush()
    twin = copy.deepcopy(module)
    del module
    gc.collect()
    reopened = stored_adam(tmp_path / "first")
    for own in (twin, reopened):
        with pytest.raises(RuntimeError, match="`set_optimizer_step`"):
            train_one_row(own)
        own.set_optimizer_step(3)
        train_one_row(own)
    same(twin.debug_split_embedding_weights()[0][1], reopened.debug_split_embedding_weights()[0][1])


def test_counts_have_their_step_in_their_rows(device):
    first = trained(split(device, **COW_CLIP))
    go_on_alike(load_as_torchrec_does(split(device, **COW_CLIP), first), first)


def test_a_checkpoint_that_is_filled_in_between_the_passes_counts_for_the_update(device):
    first, second = trained(split(device, **COW_CLIP)), split(device, **COW_CLIP)
    output = second(**batch(second, 0))
    for name, own in second.state_dict().items():
        own.copy_(first.state_dict()[name])
    output.backward(noise(output.shape, 0).to(output))
    step(first, 0)
    same([second.iter, state(second)], [first.iter, state(first)])


@pytest.mark.parametrize("given", [1, 50])
def test_a_step_that_no_row_shows_is_carried(device, given):
    first, second = trained(split(device, **COW_CLIP)), split(device, **COW_CLIP)
    early = first.state_dict()
    first.set_optimizer_step(given)
    second.load_state_dict(early)
    assert second.iter.item() == given


def test_a_compiled_module_notices_a_checkpoint_that_is_filled_in(device):
    torch.compiler.reset()
    first, second = trained(split(device, **COW_CLIP), 5), split(device, **COW_CLIP)
    call = torch.compile(second, fullgraph=True)
    step(second, 0, call)
    for name, own in second.state_dict().items():
        own.copy_(first.state_dict()[name])
    step(second, 0, call), step(first, 0)
    same([second.iter, state(second)], [first.iter, state(first)])


def test_a_broadcast_of_all_buffers_is_no_checkpoint(device):
    module, empty = trained(split(device, **COW_CLIP)), {"length": 0}
    for _ in range(3):
        for buffer in module.buffers():
            buffer.copy_(buffer.clone())
        step(module, 0, **empty)
    assert module.iter.item() == 6


def test_hooks_see_a_checkpoint_first(device):
    def rename(module, checkpoint, *rest):
        checkpoint.update({name.removeprefix("old_"): checkpoint.pop(name) for name in list(checkpoint)})

    first, second = trained(split(device, dtype="FP16")), split(device, dtype="FP16")
    for module in (first, second):
        module.register_buffer("cache_of_the_user", torch.zeros(1))
    second.register_load_state_dict_pre_hook(rename)
    second.load_state_dict({f"old_{name}": value for name, value in first.state_dict().items()})
    go_on_alike(second, first)


@pytest.mark.parametrize("make", [dense, lambda device: split(device, **COW_CLIP)])
def test_tensors_of_inference_mode_can_be_looked_up(device, make):
    module = trained(make(device))
    arguments = batch(module, 0)
    with torch.inference_mode():
        twin, clones = copy.deepcopy(module), {name: value.clone() for name, value in module.state_dict().items()}
        outputs = [twin(**arguments), torch.func.functional_call(module, clones, (), arguments)]
    same([*outputs, twin(**arguments)], [module(**arguments)] * 3)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_moving_average_is_done_once_for_its_step(device, compiled):
    torch.compiler.reset()
    plain, first, second = (split(device, **AVERAGE) for _ in range(3))
    call = torch.compile(first, backend="aot_eager", fullgraph=True) if compiled else first
    step(plain, 0), step(first, 0, call)
    call(**batch(first, 1)), call(**batch(first, 1))
    second.load_state_dict(first.state_dict())
    go_on_alike(second, plain)


@pytest.mark.parametrize("options", [AVERAGE, {"optimizer": "ADAM"}])
def test_two_compiled_forward_calls_can_precede_their_backward_calls(device, options):
    torch.compiler.reset()
    eager, module = trained(split(device, **options), 1), trained(split(device, **options), 1)
    for call in (eager, torch.compile(module, fullgraph=True)):
        for output in [call(**batch(eager, seed, length=2)) for seed in range(2)]:
            output.sum().backward()
    same(state(module), state(eager))


def test_a_checkpoint_without_its_pending_gradients_is_refused(device):
    first, second = (split(device, gradient_accumulation_steps=4) for _ in range(2))
    early = first.state_dict()
    step(first, 0)
    out_of_date = first.state_dict()
    step(first, 1)
    before = state(second)
    for lacking in (early, out_of_date):
        with pytest.raises(RuntimeError, match="`apply_accumulated_gradients`"):
            second.load_state_dict(lacking)
    same(state(second), before)
    for name, own in second.state_dict().items():
        own.copy_(early[name])
    with pytest.raises(RuntimeError, match="`apply_accumulated_gradients`"):
        step(second, 0)
    first.apply_accumulated_gradients()
    second.load_state_dict(out_of_date)
    go_on_alike(second, first)


@pytest.mark.parametrize("make", [split, dense])
@pytest.mark.parametrize("other", [{"shapes": SHAPES[::-1]}, {"feature_table_map": [2, 1, 0]}])
def test_a_checkpoint_of_other_tables_is_refused(device, make, other):
    module = make(device)
    before = state(module)
    with pytest.raises(RuntimeError, match="`hash_size_cumsum` is"):
        module.load_state_dict(make(device, **other).state_dict(), strict=False)
    same(state(module), before)


def test_other_tables_that_are_loaded_in_place_are_refused(device):
    module, other = split(device), split(device, SHAPES[::-1]).state_dict()
    for name, own in module.state_dict().items():
        own.copy_(other[name])
    with pytest.raises(RuntimeError, match="`hash_size_cumsum` is"):
        step(module, 0)


def test_another_placement_that_is_loaded_in_place_is_followed(any_gpu):
    orders = (["MANAGED_CACHING", "DEVICE"], ["DEVICE", "MANAGED_CACHING"])
    first, second = (split(any_gpu, [(30, 8)] * 2, "ADAM", locations=own) for own in orders)
    filled = second.state_dict()
    for name, values in trained(first).state_dict().items():
        filled[name].copy_(values)
    with pytest.raises(RuntimeError, match="pass the dictionary to `load_state_dict`"):
        step(second, 0)
    second.load_state_dict(filled)
    go_on_alike(second, first)


def test_a_checkpoint_of_the_cpu_loads_on_a_gpu(gpu):
    first = trained(split("cpu", optimizer="ADAM"))
    second = split(gpu, optimizer="ADAM", locations=["MANAGED", "DEVICE", "MANAGED_CACHING"])
    second.load_state_dict(first.state_dict())
    same(second.split_embedding_weights(), first.split_embedding_weights())
    same(second.split_optimizer_states(), first.split_optimizer_states())


def test_rows_in_the_cache_of_a_checkpoint_of_fbgemms_are_taken(any_gpu):
    module = split(any_gpu, locations=["MANAGED_CACHING", "DEVICE", "MANAGED_CACHING"])
    expected, lines = [table.clone().cpu() for table in module.split_embedding_weights()], noise((32, 8), 1)
    keys = torch.full((1, 32), -1)
    keys[0, 4], keys[0, 9], expected[0][29], expected[2][0] = 29, 30, lines[4], lines[9]
    cache = {"lxu_cache_state": keys, "lxu_cache_weights": lines, "lxu_state": keys}
    module.load_state_dict({**state(module), **cache, "cache_hash_size_cumsum": torch.tensor([0, -1, 30, 130])})
    same(module.split_embedding_weights(), expected)


def test_a_cast_of_the_model_leaves_fused_tables_as_they_are(device):
    options = {"optimizer": "ADAM", "dtype": "FP16"}
    model = torch.nn.Sequential(trained(split(device, **options))).bfloat16().double()
    go_on_alike(model[0], trained(split(device, **options)))


def test_shared_memory():
    module = split("cpu", optimizer="ADAM").share_memory()
    assert all(tensor.is_shared() for tensor in (module.weights_host, module.momentum1_host, module.iter))
    go_on_alike(module, split("cpu", optimizer="ADAM"))


@pytest.mark.parametrize("optimizer", ["ADAM", "NONE"])
def test_a_module_trains_where_it_is_moved(gpu, optimizer):
    shapes = [(30, 8), (50, 8)]
    for here, there in (("cpu", gpu), (gpu, "cpu")):
        locations = ["DEVICE", "MANAGED_CACHING"] if optimizer == "ADAM" else None
        module = split(here, shapes, optimizer, locations=locations)
        parameters = list(module.parameters())
        go_on_alike(module.to(there), split(there, shapes, optimizer))
        assert all(now is before for now, before in zip(module.parameters(), parameters, strict=True))


def test_copies_stay_in_host_memory(gpu):
    module = trained(split(gpu, [(200_000, 16)] * 2, "ADAM", locations=["MANAGED_CACHING"] * 2, cache_sets=2))
    torch.save(module, file := io.BytesIO())
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    twins = [copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False), module.cpu().cuda()]
    assert torch.cuda.max_memory_allocated() < before + module.weights_uvm.nbytes // 10
    go_on_alike(*twins[:2])
    torch.save(module, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    with pytest.raises(RuntimeError, match="must be saved with `_use_new_zipfile_serialization`"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("assign", [False, True])
def test_tables_come_back_from_the_meta_device(device, assign):
    place = split(device).embedding_specs[0][2:]
    with torch.device("meta"):
        options = {"optimizer": tbe.OptimType.ADAM, "learning_rate": 0.1, "eps": 0.05}
        empties = [
            tbe.DenseTableBatchedEmbeddingBagsCodegen(SHAPES, use_cpu=device == "cpu"),
            tbe.SplitTableBatchedEmbeddingBagsCodegen([(*shape, *place) for shape in SHAPES], **options),
        ]
    for first, second in zip([dense(device), trained(split(device, optimizer="ADAM"))], empties, strict=True):
        assert second.split_embedding_weights()[0].is_meta
        loaded = copy.deepcopy(first.state_dict())
        (second if assign else second.to_empty(device=device)).load_state_dict(loaded, assign=assign)
        same([step(second, 0), state(second)], [step(first, 0), state(first)])
        same(*([parameter.grad for parameter in module.parameters()] for module in (second, first)))


def test_dense_tables_follow_a_cast(device):
    cast, built = dense(device).half(), dense(device, weights_precision=tbe.SparseType.FP16)
    same([step(cast, 0), cast.weights.grad], [step(built, 0), built.weights.grad])


@pytest.mark.parametrize("make", [dense, lambda device: split(device, [(9, 4)], "NONE")])
def test_weights_that_change_before_their_backward_pass_are_an_error(device, make):
    module = make(device)
    output = module(**batch(module, 0, weighted=True))
    module.split_embedding_weights()[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def served(device, dims=(16, 8)):
    pruned = [inference_scenario.remapping(), None]
    return inference_scenario.build(device, [tbe.SparseType.INT8] * 2, dims, index_remapping=pruned)[0]


def test_an_inference_module_moves_with_its_rows(device):
    module, request = served("cpu"), inference_scenario.batch("cpu", 2)
    expected = module(*request)
    assert_close(module.to(device).half()(*request).cpu(), expected)
    same(module.cpu()(*request), expected)
    empty = copy.deepcopy(module).to("meta").to_empty(device=torch_device(device))
    with pytest.raises(RuntimeError, match="no rows yet"):
        empty(*request)
    empty.set_index_remappings([inference_scenario.remapping(), None])
    empty.assign_embedding_weights(module.split_embedding_weights())
    assert_close(empty(*request).cpu(), expected)
    with pytest.raises(RuntimeError, match="`D_offsets` is"):
        module.load_state_dict(served("cpu", (8, 16)).state_dict())
