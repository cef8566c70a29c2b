"""The hash table in front of stored tables."""

import copy

import pytest
import torch
from fbgemm_gpu import faults
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BackendType, EvictionPolicy, KVZCHParams
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from tables import noise, tbe
from torch.testing import assert_close

DIMS = [8, 16, 8]


def growing(folder, cache_sets, policy=None, **options):
    torch.manual_seed(0)
    parameters = KVZCHParams([(0, 1)] * 3, [2**50] * 3, eviction_policy=policy or EvictionPolicy())
    settings = {"optimizer": tbe.OptimType.ADAM, "weights_precision": tbe.SparseType.FP16, "learning_rate": 0.1}
    settings |= {"backend_type": BackendType.DRAM, "kv_zch_params": parameters, "l2_cache_size": 2, **options}
    return SSDTableBatchedEmbeddingBags([(2**50, dim) for dim in DIMS], None, cache_sets, str(folder), **settings)


def batch(device, seed, bags=16, ids=200):
    indices = torch.randint(ids, (3 * bags * 4,), generator=torch.Generator().manual_seed(seed)) * 0x1_F3D5_B79B % 2**50
    gradient = noise((bags, sum(DIMS)), seed)
    return [tensor.to(device) for tensor in (indices, torch.arange(0, len(indices) + 1, 4), gradient)]


def step(module, indices, offsets, gradient):
    output = module(indices, offsets)
    output.backward(gradient)
    return output.detach()


def contents(module):
    weights, ids, _, histories = module.split_embedding_weights()
    states = [[state.clone() for state in own] for own in module.split_optimizer_states()]
    return [[table.clone() for table in weights], ids, [history >> 32 for history in histories], states]


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def test_no_size_of_the_cache_changes_a_bit(device, tmp_path):
    """The last size is what TorchRec derives from the virtual one."""
    modules = [growing(tmp_path, sets) for sets in (1, 10, 1000, int(0.2 * 3 * 2**50 / 32))]
    for seed in range(6):
        outputs = []
        for module in modules:
            module.set_learning_rate(0.1 / (seed + 1))
            module.prefetch(*batch(device, seed + 1)[:2])
            outputs.append(step(module, *batch(device, seed)))
        same(outputs[1:], outputs[:1] * 3)
    same([contents(module) for module in modules[1:]], [contents(modules[0])] * 3)


def test_an_id_gets_its_row_after_some_sightings(device, tmp_path):
    module, plain = growing(tmp_path, 100, admit_after=3), growing(tmp_path, 100)
    inputs = batch(device, 0)
    module = copy.deepcopy(module)
    with torch.no_grad():
        initial = [module(*inputs[:2]) for _ in range(3)]
    same([step(module, *inputs) for _ in range(2)], initial[:2])
    assert [len(ids) for ids in contents(module)[1]] == [0] * 3
    plain.set_optimizer_step(2)
    same(step(module, *inputs), step(plain, *inputs))
    same(contents(module)[1:], contents(plain)[1:])
    for name, value in [("admit_after", 0), ("admit_after", 2**40), ("admit_after", 1.5), ("admission_memory", -1)]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            growing(tmp_path, 1, **{name: value})


def test_the_counts_of_admission_are_saved_with_the_rows(device, tmp_path):
    module, loaded = (growing(tmp_path, 100, admit_after=3, admission_memory=2**18) for _ in range(2))
    for seed in range(3):
        step(module, *batch(device, seed))
        step(loaded, *batch(device, seed + 9))
    loaded.load_state_dict(copy.deepcopy(module.state_dict()))
    copies = [loaded, copy.deepcopy(module)]
    for each in [module, *copies]:
        step(each, *batch(device, 3))
    same([contents(each) for each in copies], [contents(module)] * 2)


def test_rows_follow_their_inputs_to_another_device(gpu, tmp_path):
    module, twin = (growing(tmp_path, 1000, admit_after=2) for _ in range(2))
    for seed in range(4):
        for own in (module, twin):
            step(own, *batch(gpu, seed))
        with torch.no_grad():
            assert_close(module(*batch("cpu", seed)[:2]), twin(*batch(gpu, seed)[:2]).cpu())
    same(contents(module), contents(twin))


def test_a_step_does_not_wait_while_its_rows_fit(gpu, tmp_path):
    policy = EvictionPolicy(eviction_trigger_mode=1, eviction_step_intervals=100, ttls_in_mins=[5] * 3)
    module = growing(tmp_path, 1000, policy)
    batches = [batch(gpu, seed, ids=10**6) for seed in range(5)]
    module.set_learning_rate(0.1)
    for inputs in batches[:2]:
        step(module, *inputs)
    # The GPU is busy for some seconds.
    torch.cuda._sleep(5 * 10**9)
    (end := torch.cuda.Event()).record()
    for inputs in batches[2:]:
        module.set_learning_rate(0.05)
        module.prefetch(*inputs[:2])
        step(module, *inputs)
    assert not end.query()


def captured(module, inputs):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(module, *inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = step(module, *inputs)

    def replay(new):
        for buffer, values in zip(inputs, new, strict=True):
            buffer.copy_(values)
        graph.replay()
        return output.clone()

    return replay


# The larger batch is ranked and sorted on a second stream.
@pytest.mark.parametrize("bags", [16, 30_000])
def test_a_graph_replays_steps_with_new_ids(gpu, tmp_path, bags):
    policy = EvictionPolicy(3, 1, counter_thresholds=[2] * 3, counter_decay_rates=[1.0] * 3)
    module, eager = (growing(tmp_path, 2**15, policy, admit_after=2) for _ in range(2))
    replay = captured(module, batch(gpu, 0, bags, 5 * bags))
    step(eager, *batch(gpu, 0, bags, 5 * bags))
    for seed in range(1, 10):
        inputs = batch(gpu, seed, bags, 5 * bags)
        for own in (module, eager):
            own.set_learning_rate(0.1 / seed)
        same(step(module, *inputs) if seed == 3 else replay(inputs), step(eager, *inputs))
        if seed == 5:
            assert module.evict_rows() == eager.evict_rows() > 0
        if seed == 7:
            module.load_state_dict(eager.state_dict())
    same(contents(module), contents(eager))


def test_a_replay_without_room_raises_and_changes_nothing(gpu, tmp_path):
    module = growing(tmp_path, 10)
    replay = captured(module, batch(gpu, 0, ids=10))
    replay(batch(gpu, 1, ids=10**9))
    before = contents(module)
    replay(batch(gpu, 2, ids=10**9))
    with pytest.raises(RuntimeError, match="captured step got no rows"):
        faults.check()
    same(contents(module), before)


def test_prefetches_on_another_stream_change_no_bit(gpu, tmp_path):
    module, plain = growing(tmp_path, 4000), growing(tmp_path, 2**15)
    batches = [batch(gpu, seed, 4000, 100_000) for seed in range(12)]
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    for (indices, offsets, gradient), later in zip(batches, batches[1:], strict=False):
        output = module(indices, offsets)
        with torch.cuda.stream(side):
            module.prefetch(*later[:2])
        output.backward(gradient)
        same(output.detach(), step(plain, indices, offsets, gradient))
    same(contents(module), contents(plain))
