"""Tables in host memory. Whatever the cache holds, they give the bits that tables on the GPU give."""

import copy
import gc

import cache_scenario
import inference_scenario
import pytest
import torch
from fbgemm_gpu import faults, uvm
from tables import batch, noise, split, step, tbe
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

ops = torch.ops.fbgemm
SHAPES = [(3000, 8), (400, 16), (1000, 8)]
CACHED, MIXED = ["MANAGED_CACHING"] * 3, ["MANAGED_CACHING", "DEVICE", "MANAGED"]
COUNTER = {
    "weight_decay_mode": tbe.WeightDecayMode.COUNTER,
    "counter_based_regularization": tbe.CounterBasedRegularizationDefinition(max_counter_update_freq=2),
}


def pair(gpu, locations=CACHED, shapes=SHAPES, optimizer="EXACT_ROWWISE_ADAGRAD", **options):
    options = {"cache_sets": 2, **options}
    return [split(gpu, shapes, optimizer, locations=own, **options) for own in (locations, None)]


def contents(module):
    return module.split_embedding_weights(), module.split_optimizer_states()


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({}, {}),
        ({"dtype": "FP16", "cache_precision": tbe.SparseType.FP32}, {}),
        ({"locations": MIXED, "optimizer": "EXACT_ADAGRAD", "uvm_non_rowwise_momentum": True}, {}),
        ({"locations": MIXED, "optimizer": "ADAM", "dtype": "FP16"}, {"weighted": True}),
        ({"locations": ["MANAGED"] * 3, "pooling": "MEAN"}, {"sizes": [[3, 9], [20, 0], [7, 7]]}),
        ({"cache_algorithm": tbe.CacheAlgorithm.LFU, "gradient_accumulation_steps": 2, "dtype": "BF16"}, {}),
        ({"shapes": [(500, 7), (90, 33), (800, 1)], "feature_table_map": [2, 0, 1, 0], **COUNTER}, {}),
        ({"shapes": [(500, 12)] * 3, "pooling": "NONE", "enforce_hbm": True}, {}),
    ],
)
def test_training_equals_that_on_the_gpu(any_gpu, options, inputs):
    cached, plain = pair(any_gpu, **options)
    for seed in range(8):
        same(step(cached, seed, samples=40, **inputs), step(plain, seed, samples=40, **inputs))
    same(contents(cached), contents(plain))


@pytest.mark.parametrize("ahead", [1, 2])
@pytest.mark.parametrize("sets", [3, 400])
def test_a_prefetch_on_another_stream_changes_nothing(gpu, ahead, sets):
    cached, plain = pair(gpu, shapes=[(30_000, 64)] * 3, cache_sets=sets, prefetch_pipeline=True)
    batches = [batch(plain, seed, samples=2000) for seed in range(24)]
    main, side, outputs = torch.cuda.current_stream(), torch.cuda.Stream(), []
    side.wait_stream(main)
    for i in range(-ahead, len(batches)):
        if i + ahead < len(batches):
            with torch.cuda.stream(side):
                torch.cuda._sleep(i % 3 * 1_000_000)
                cached.prefetch(**batches[i + ahead], forward_stream=main)
        if i >= 0:
            torch.cuda._sleep(i % 4 * 700_000)
            outputs.append(cached(**batches[i]))
            outputs[-1].backward(outputs[-1].detach())
    for arguments, found in zip(batches, outputs, strict=True):
        expected = plain(**arguments)
        expected.backward(expected.detach())
        same(found, expected)
    same(contents(cached), contents(plain))
    assert cached.get_uvm_cache_stats()[tbe.UVMCacheStatsIndex.num_calls] == len(batches)


def test_a_batch_other_than_the_prefetched_one_trains_as_usual(any_gpu):
    cached, plain = pair(any_gpu)
    cached.prefetch(**batch(cached, 0, length=2))
    same(step(cached, 1, length=2), step(plain, 1, length=2))
    same(contents(cached), contents(plain))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(any_gpu, reentrant):
    cached, plain = pair(any_gpu, optimizer="ADAM", dtype="FP16")
    for seed in range(3):
        arguments = batch(cached, seed, weighted=True)
        cached.prefetch(arguments["indices"], arguments["offsets"])
        output = checkpoint(cached, *arguments.values(), use_reentrant=reentrant)
        output.backward(noise(output.shape, seed).to(output))
        same([output, arguments["per_sample_weights"].grad], step(plain, seed, weighted=True))
    same(contents(cached), contents(plain))


def test_the_size_and_the_counters(gpu):
    metrics = tbe.RecordCacheMetrics(True, True)
    module = split("cuda", SHAPES, locations=CACHED, cache_load_factor=0.5, record_cache_metrics=metrics)
    assert module.lxu_cache_weights.shape == (69 * 32, 16) and ops.is_uvm_tensor(module.weights_uvm)
    indices, offsets = torch.tensor([[1, 1, 2, 3], [0, 3, 3, 4]], device=gpu)
    with torch.no_grad():
        module(indices, offsets), module(indices, offsets)
    assert module.get_uvm_cache_stats().tolist() == [2, 8, 6, 3, 0, 0]
    assert module.get_cache_miss_counter().tolist() == [1, 3]
    assert module.get_table_wise_cache_miss().tolist() == [2, 0, 1]


def test_checkpoints_and_copies_see_through_the_cache(any_gpu):
    (cached, plain), (other, _) = pair(any_gpu, MIXED), pair(any_gpu, MIXED)
    step(cached, 0), step(plain, 0), step(other, 5)
    twin = copy.deepcopy(cached)
    other.load_state_dict(cached.state_dict())
    expected = step(plain, 1)
    for module in (other, twin):
        same(step(module, 1), expected)
        same(contents(module), contents(plain))


def test_a_step_can_be_captured_and_compiled(gpu):
    cached, plain = pair(gpu)
    same(step(cached, 0, call=torch.compile(cached, backend="aot_eager")), step(plain, 0))
    arguments, graph = batch(cached, 1, length=3), torch.cuda.CUDAGraph()
    gradient = noise((12, 32), 0).cuda()
    with torch.cuda.graph(graph):
        cached(**arguments).backward(gradient)
    for seed in range(4):
        arguments["indices"].copy_(batch(cached, seed, length=3)["indices"])
        graph.replay()
        plain(**arguments).backward(gradient)
    same(contents(cached), contents(plain))


def test_tables_in_host_memory_have_shapes_on_the_meta_device():
    specs = [(2**30, 8, tbe.EmbeddingLocation[name], tbe.ComputeDevice.CUDA) for name in MIXED]
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(specs, device="meta", cache_sets=5)
    assert (module.weights_physical_offsets, module.lxu_cache_weights.shape) == ([0, 0, 2**33], (160, 8))
    assert module(*(torch.empty(n, dtype=torch.int64, device="meta") for n in (9, 7))).shape == (2, 24)
    with pytest.raises(NotImplementedError, match="`cache_precision`"):
        tbe.SplitTableBatchedEmbeddingBagsCodegen(specs, device="meta", cache_precision=tbe.SparseType.INT8)


def test_state_lies_beside_its_table():
    module = split("cuda", SHAPES, "PARTIAL_ROWWISE_ADAM", locations=MIXED, device="meta")
    assert (len(module.momentum1_dev), len(module.momentum1_uvm)) == (400 * 16, 4000 * 8)
    assert (len(module.momentum2_dev), len(module.momentum2_uvm)) == (4400, 0)


@pytest.mark.parametrize("kind", ["host_mapped", "managed", "vanilla_managed"])
def test_host_and_gpu_share_the_memory(gpu, kind):
    tensor = getattr(ops, f"new_{kind}_tensor")(torch.zeros(0, dtype=torch.half, device=gpu), [300, 50])
    assert tensor.is_cuda and ops.is_uvm_tensor(tensor) and not ops.is_uvm_tensor(tensor.clone())
    tensor += 2
    on_host, copied = ops.uvm_to_cpu(tensor[1:, 3]), ops.uvm_to_cpu_clone(tensor[1:, 3])
    assert ops.uvm_storage(on_host) and not ops.is_uvm_tensor(on_host) and not ops.uvm_storage(copied)
    uvm.cudaMemAdvise(tensor[5:], uvm.cudaMemoryAdvise.cudaMemAdviseSetAccessedBy)
    uvm.cudaMemPrefetchAsync(tensor), uvm.cudaMemPrefetchAsync(on_host, tensor)
    ops.uvm_mem_advice_dont_fork(tensor), ops.copy_to_shared(tensor)
    faults.check()
    on_host += 1
    back = ops.uvm_to_device(on_host, tensor)
    del tensor, on_host
    gc.collect()
    assert back.is_cuda and back.tolist() == [3.0] * 299 and copied.tolist() == [2.0] * 299
    with pytest.raises(RuntimeError, match="uvm_to_cpu: .*managed or mapped"):
        ops.uvm_to_cpu(back.clone())


def test_the_operators_fill_a_cache_as_the_peers_do(gpu, on_peer):
    same(cache_scenario.filled(gpu), on_peer("filled", gpu, script="cache_scenario.py"))


def served(locations, **options):
    """A module of INT8, INT4 and FP16 tables on the GPU, and one with the same rows in these locations."""
    types = [tbe.SparseType.INT8, tbe.SparseType.INT4, tbe.SparseType.FP16]
    plain, _ = inference_scenario.build("cuda", types, [16, 40, 12], **options)
    specs = [
        (*spec[:4], tbe.EmbeddingLocation[own]) for spec, own in zip(plain.embedding_specs, locations, strict=True)
    ]
    return plain, type(plain)(specs, weight_lists=plain.split_embedding_weights(), **options)


@pytest.mark.parametrize(
    ("locations", "options"),
    [
        (["MANAGED"] * 3, {}),
        (["MANAGED_CACHING"] * 3, {"cache_sets": 1}),
        (["MANAGED_CACHING"] * 3, {"cache_assoc": 1, "index_remapping": [inference_scenario.remapping()] * 3}),
        (["MANAGED", "DEVICE", "MANAGED_CACHING"], {"cache_algorithm": tbe.CacheAlgorithm.LFU}),
    ],
)
def test_inference_equals_that_on_the_gpu(gpu, locations, options):
    plain, module = served(locations, **options)
    batches = [inference_scenario.batch(gpu, 3, bags=bags) for bags in (7, 300, 20)]
    for inputs in batches[:2]:
        module.prefetch(*inputs[:2])
    same([module(*inputs) for inputs in batches], [plain(*inputs) for inputs in batches])
    rows = plain.split_embedding_weights(False)[2][0][:9].flip(0)
    for own in (plain, module):
        own.embedding_inplace_update([2], [list(range(9))], [rows])
    same(module(*batches[1]), plain(*batches[1]))
    assert module.get_uvm_cache_stats()[0] == 4 * ("MANAGED_CACHING" in locations)
    for factor in (0.5, 1.0, 0.0):
        module.move_to_device_with_cache(torch.device(gpu), factor)
        same(module(*batches[1]), plain(*batches[1]))
    faults.check()
