"""Eviction from growing tables, their exports, and the modules that serve them."""

import copy
import gc
import importlib.util
import io
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import inference_scenario
import pytest
import torch
from conftest import needs_script
from fbgemm_gpu.tbe import cache
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference
from fbgemm_gpu.tbe.ssd import (
    BackendType,
    EvictionPolicy,
    KVZCHParams,
    SSDIntNBitTableBatchedEmbeddingBags,
    SSDTableBatchedEmbeddingBags,
    TurboSSDInferenceModule,
    _eviction,
)
from tables import tbe
from test_stored import same, stored

INT8, FP16, FP32 = tbe.SparseType.INT8, tbe.SparseType.FP16, tbe.SparseType.FP32
BY_HAND = {"eviction_trigger_mode": 3}
SCORES = {"eviction_strategy": 5, "feature_score_counter_decay_rates": [0.5, 0.5], "training_id_keep_count": [2, 2]}


def growing(folder, backend="DRAM", options=(), **policy):
    parameters = KVZCHParams(eviction_policy=EvictionPolicy(**policy))
    return stored(
        folder, [(2**60, 4)] * 2, backend_type=BackendType[backend], kv_zch_params=parameters, **dict(options)
    )


def request(device, first, second=()):
    ids = torch.tensor([*first, *second], dtype=torch.int64, device=device)
    return ids, torch.tensor([0, len(first), len(ids)], device=device)


def train(module, device, first, second=(), scores=None):
    weights = None if scores is None else torch.tensor(scores, device=device)
    module(*request(device, first, second), weights).sum().backward()


def existing(module):
    return [ids.flatten().tolist() for ids in module.split_embedding_weights()[1]]


def scores_of(module):
    return (module.split_embedding_weights()[3][0].flatten() >> 32).int().view(torch.float32).tolist()


def test_eviction_by_norm(device, tmp_path):
    module = growing(tmp_path, **BY_HAND, eviction_strategy=3, l2_weight_thresholds=[5.0, 0.0])
    train(module, device, [1, 2, 3], [1])
    module.split_embedding_weights()[0][0].copy_(torch.tensor([[3.0, 0, 0, 4], [0, 0, 4.9, 0], [-3, -3, -3, -3]]))
    assert (module.evict_rows(), existing(module)) == (1, [[1, 3], [1]])


@pytest.mark.parametrize("policy", [{"eviction_strategy": 0}, {"eviction_strategy": 4}, SCORES])
def test_eviction_by_age(tmp_path, monkeypatch, policy):
    module = growing(tmp_path, **BY_HAND, **policy | {"training_id_keep_count": [0, 0]}, ttls_in_mins=[2, 0])
    for minute, ids in [(0, [1, 2]), (2, [2, 3]), (3, [4])]:
        monkeypatch.setattr(_eviction.time, "time_ns", lambda minute=minute: minute * 60 * 10**9)
        train(module, "cpu", ids, ids)
    SSDTableBatchedEmbeddingBags.trigger_evict_in_all_tbes()
    assert existing(module) == [[2, 3, 4], [1, 2, 3, 4]] and not module.tbe_has_ongoing_eviction()


def test_eviction_by_feature_score(device, tmp_path):
    policy = BY_HAND | SCORES | {"enable_eviction_for_feature_score_eviction_policy": [True, False]}
    module = growing(tmp_path, "SSD", **policy)
    train(module, device, [1, 2, 2, 3], [7, 8, 9], [1.5, 1.0, 1.0, 0.25, 0.0, 0.0, 0.0])
    train(module, device, [3, 4], [], [0.25, 1.0])
    # Only lookups that train count.
    module(*request(device, [4]), torch.tensor([50.0], device=device))
    module.flush()
    twin = copy.deepcopy(module)
    del module
    gc.collect()
    for own in (twin, growing(tmp_path, "SSD", **policy)):
        assert scores_of(own) == [1.5, 2.0, 0.5, 1.0]
        assert (own.evict_rows(), existing(own), scores_of(own)) == (2, [[1, 2], [7, 8, 9]], [0.75, 1.0])
        assert (own.evict_rows(), scores_of(own)) == (0, [0.75, 1.0])
    with pytest.raises(ValueError, match="score for each of the 2 indices"):
        train(twin, device, [1, 2], scores=[1.0])


def test_scores_follow_variable_batches_and_accumulation(device, tmp_path):
    module = growing(tmp_path, options={"gradient_accumulation_steps": 2}, **BY_HAND, **SCORES)
    indices, offsets = torch.tensor([1, 2, 1, 9], device=device), torch.tensor([0, 1, 3, 4], device=device)
    for _ in range(4):
        scores = torch.tensor([1.0, 2.0, 4.0, 8.0], device=device)
        module(indices, offsets, scores, batch_size_per_feature_per_rank=[[2], [1]]).sum().backward()
        scores.zero_()
    assert scores_of(module) == [20.0, 8.0]


def test_the_memory_limit_runs_the_strategy_and_spares_exempt_tables(device, tmp_path):
    limit = {"eviction_trigger_mode": 2, "eviction_mem_threshold_gb": 1e-4}
    module = growing(tmp_path, **limit, eviction_strategy=1, counter_thresholds=[2, 0], counter_decay_rates=[1, 1])
    train(module, device, [0], range(20))
    sizes = []
    for step in range(100):
        train(module, device, [0, *range(1 + 20 * step, 21 + 20 * step)])
        sizes.append(len(existing(module)[0]))
    assert 1 in sizes and max(sizes) > 500 and existing(module)[1] == list(range(20))
    with pytest.raises(torch.OutOfMemoryError, match="limit"):
        train(module, device, [], range(5000))


def test_a_number_of_rows_and_free_memory_trigger(device, tmp_path):
    pauses = {"interval_for_sufficient_eviction_s": 0, "interval_for_insufficient_eviction_s": 0}
    module = growing(tmp_path, eviction_trigger_mode=4, training_id_eviction_trigger_count=[4, 0], **SCORES, **pauses)
    sizes = []
    for row in range(9):
        train(module, device, [row, row], scores=[9.0 - row, 0.0])
        sizes.append(len(existing(module)[0]))
    # The first run has halved row 1's score of 8, and row 5 is the newer one with 4.
    assert (sizes, existing(module)[0]) == ([1, 2, 3, 4, 2, 3, 4, 2, 3], [0, 5, 8])

    for gigabytes, kept in [(0, 4), (module.get_free_cpu_memory_gb() + 100, 2)]:
        trigger = {"eviction_free_mem_threshold_gb": gigabytes, "eviction_free_mem_check_interval_batch": 1}
        module.set_free_mem_eviction_trigger_config(EvictionPolicy(**trigger))
        train(module, device, [20])
        assert len(existing(module)[0]) == kept


def test_rows_that_are_written_back_stay(tmp_path):
    counts = {"eviction_strategy": 1, "counter_thresholds": [9, 9], "counter_decay_rates": [1, 1]}
    module = growing(tmp_path, "DRAM_SSD", **BY_HAND, **counts, enable_ssd_writeback=True)
    train(module, "cpu", [1])
    assert (module.evict_rows(), existing(module)) == (0, [[1], []])


@pytest.mark.parametrize(
    ("policy", "name"),
    [
        ({"eviction_strategy": 3}, "l2_weight_thresholds"),
        ({"eviction_strategy": 3, "l2_weight_thresholds": [1.0]}, "l2_weight_thresholds"),
        ({"ttls_in_mins": [-1, 1]}, "ttls_in_mins"),
        (SCORES | {"feature_score_counter_decay_rates": [1, 2]}, "feature_score_counter_decay_rates"),
    ],
)
def test_bad_policies_are_named(tmp_path, policy, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        growing(tmp_path, **BY_HAND, **policy)


def make_server(kind, device, folder, names="ab"):
    specs = [(name, 8, 4, row_type) for name, row_type in zip(names, (FP32, FP16), strict=True)]
    if kind == "ssd":
        options = {"cache_sets": 1, "ssd_storage_directory": str(folder), "ssd_uniform_init_upper": 0.0}
        return SSDIntNBitTableBatchedEmbeddingBags(specs, output_dtype=FP32, **options)
    location = tbe.EmbeddingLocation.HOST if device == "cpu" else tbe.EmbeddingLocation.DEVICE
    specs = [(*spec, location) for spec in specs]
    return KVEmbeddingInference(specs, device=device, output_dtype=FP32, embedding_cache_mode=True)


def catch_up(trainer, server, max_rows=3):
    """Returns the chunks."""
    chunks = []
    while not (chunks and chunks[-1].is_last):
        chunks.append(pickle.loads(pickle.dumps(trainer.get_changes(server.get_marks(), max_rows))))
        server.apply_changes(chunks[-1])
    return chunks


def assert_current(trainer, server, device):
    ids = torch.arange(-3, 12)
    batch = ids.repeat(2).to(device), torch.arange(2 * len(ids) + 1, device=device)
    with torch.no_grad():
        first, second = trainer(*batch).cpu().split(4, 1)
    exists = [torch.isin(ids, torch.tensor(own, dtype=torch.int64))[:, None] for own in existing(trainer)]
    same(server(*batch).cpu(), torch.cat([first * exists[0], second.half().float() * exists[1]], 1))


@pytest.mark.parametrize("kind", ["ram", "ssd"])
def test_a_server_follows_its_trainer(device, tmp_path, kind):
    counts = {"eviction_strategy": 1, "counter_thresholds": [2, 2], "counter_decay_rates": [1, 1]}
    trainer, server = growing(tmp_path, **BY_HAND, **counts), make_server(kind, device, tmp_path)
    train(trainer, device, [1, 2, 3, -2], [5, 11])
    assert [chunk.since is None for chunk in catch_up(trainer, server)] == [True, False]
    assert_current(trainer, server, device)
    earlier = copy.deepcopy(trainer.state_dict())

    train(trainer, device, [1, 4], [5])
    trainer.evict_rows()
    train(trainer, device, [2])
    (chunk,) = catch_up(trainer, server, 100)
    assert [(table.ids.tolist(), sorted(table.evicted.tolist())) for table in chunk.tables] == [
        ([1, 2], [-2, 3, 4]),
        ([5], [11]),
    ]
    assert_current(trainer, server, device)
    with pytest.raises(RuntimeError, match="does not follow"):
        server.apply_changes(chunk)

    train(trainer, device, [7], [7])
    catch_up(trainer, server)
    trainer.load_state_dict(earlier)
    assert catch_up(trainer, server)[0].since is None
    assert_current(trainer, server, device)
    assert catch_up(copy.deepcopy(trainer), server)[0].since is None


def test_a_reader_that_falls_behind_gets_everything(tmp_path):
    trainer, server = growing(tmp_path, options={"max_tracked_changes": 4}), make_server("ram", "cpu", tmp_path)
    catch_up(trainer, server)
    train(trainer, "cpu", range(4))
    assert catch_up(trainer, server)[0].since is not None
    train(trainer, "cpu", range(5))
    assert catch_up(trainer, server)[0].since is None
    assert_current(trainer, server, "cpu")
    with pytest.raises(RuntimeError, match="`since` is unreadable"):
        trainer.get_changes("yesterday")


def test_tables_are_matched_by_name(tmp_path):
    trainer = growing(tmp_path, options={"table_names": ["b", "a"]})
    train(trainer, "cpu", [1], [2])
    by_name, by_hand = make_server("ram", "cpu", tmp_path), make_server("ram", "cpu", tmp_path, "xy")
    by_name.apply_changes(changes := trainer.get_changes())
    with pytest.raises(ValueError, match="give `tables`"):
        by_hand.apply_changes(changes)
    by_hand.apply_changes(changes, [None, 0])
    assert by_name(*request("cpu", [2], [1])).all()
    same(by_hand(*request("cpu", [2], [1])), by_name(*request("cpu", [2])))


def test_the_views_of_a_server_follow_its_rows(device, tmp_path):
    trainer, server = growing(tmp_path), make_server("ram", device, tmp_path)
    server.fill_random_weights()
    view = server.split_embedding_weights()[0][0].view(torch.float32)
    every_row = torch.arange(8, device=device).repeat(2), torch.arange(17, device=device)
    train(trainer, "cpu", [1, 2**40])
    catch_up(trainer, server)
    assert view.any(1).nonzero().tolist() == [[1]]
    train(trainer, "cpu", [5])
    catch_up(trainer, server)
    server.embedding_inplace_update([0], [[6]], [torch.ones(1, 4).view(torch.uint8)])
    view[2] = 7
    same(server(*every_row)[:, :4], view)
    assert view.any(1).nonzero().flatten().tolist() == [1, 2, 5, 6]

    view[3] = 8
    torch.save(server, file := io.BytesIO())
    twins = [copy.deepcopy(server), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    expected = [server(*every_row), server(*request(device, [2**40])), server.get_marks()]
    server.embedding_trigger_evict(2**40)
    assert not view.any() and not server(*every_row).any()
    for twin in twins:
        same([twin(*every_row), twin(*request(device, [2**40]))], expected[:2])
        assert twin.get_marks() == expected[2]
    twins[0].assign_embedding_weights(server.split_embedding_weights())
    assert not twins[0](*every_row).any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_server_takes_writes_that_torch_does_not_count(device, mode):
    location = tbe.EmbeddingLocation["HOST" if device == "cpu" else "MANAGED_CACHING"]
    with mode():
        server = KVEmbeddingInference([("a", 10, 4, FP32, location)], device=device, output_dtype=FP32)
        server.fill_random_weights()
        rows = server.split_embedding_weights(False)[0][0]
        server.embedding_inplace_update([0], [[2**40]], [rows[:1].clone()])
        for value, view in enumerate((rows, rows.data)):
            view.view(torch.float32).fill_(value)
            assert server(*torch.tensor([[1, 2], [0, 2]], device=device)).tolist() == [[2 * value] * 4]
    assert not rows.is_cpu or not rows.numpy().flags.writeable


@needs_script
def test_a_server_can_be_scripted_before_it_grows():
    server = KVEmbeddingInference([("a", 10, 4, FP32, tbe.EmbeddingLocation.HOST)])
    server.fill_random_weights()
    assert torch.equal(torch.jit.script(server).split_embedding_weights()[0][0], server.split_embedding_weights()[0][0])


def test_a_growing_server_moves_with_its_rows(gpu):
    specs = [("a", 8, 6, INT8, tbe.EmbeddingLocation.DEVICE)]
    server = KVEmbeddingInference(specs, device=gpu, output_dtype=FP32)
    server.fill_random_weights()
    rows = server.split_embedding_weights(False)[0][0].clone()
    server.embedding_inplace_update([0], [[2**40]], [rows[3:4]])
    batch = torch.tensor([3, 2**40, 4], device=gpu), torch.arange(4, device=gpu)
    expected = server(*batch)
    server.move_to_device_with_cache(torch.device(gpu), 0.5)
    same([server(*batch), expected[0]], [expected, expected[1]])
    server.split_embedding_weights(False)[0][0][4].copy_(rows[3])
    same(server(*batch), expected[[0, 0, 0]])
    server.move_to_device_with_cache(torch.device("cpu"), 1.0)
    server.embedding_inplace_update([0], [[5]], [server.split_embedding_weights(False)[0][0][3:4].clone()])
    assert len(server(torch.tensor([3, 5, 2**40]), torch.arange(4)).unique(dim=0)) == 1


def test_tables_on_an_ssd_serve_as_those_in_memory(device, tmp_path):
    plain, _ = inference_scenario.build(device, [tbe.SparseType.INT4, FP16], [16, 24], row_alignment=16)
    specs, batch = [spec[:4] for spec in plain.embedding_specs], inference_scenario.batch(device, 2)
    options = {"output_dtype": tbe.SparseType.from_int(plain.output_dtype), "ssd_storage_directory": str(tmp_path)}
    module = SSDIntNBitTableBatchedEmbeddingBags(specs, cache_sets=1, **options)
    assert 0 < module(*batch[:2]).abs().max() < 0.1
    first, second = (rows.cpu() for rows, _ in plain.split_embedding_weights(False))
    module.streaming_update(torch.arange(len(first)), torch.nn.functional.pad(first, (0, 48 - first.shape[1])))
    module.ssd_db.set_cuda(len(first) + torch.arange(len(second)), second, torch.tensor([len(second)]), 0)
    linear = module.prefetch(*batch[:2])
    same(module(*batch), plain(*batch))
    assert (linear - batch[0]).unique().tolist() == [0, len(first)]
    for own, expected in zip(module.split_embedding_weights(), plain.split_embedding_weights(), strict=True):
        assert [part is None or part.tolist() for part in own] == [part is None or part.tolist() for part in expected]

    module.ssd_db.flush()
    saved = module.ssd_directory
    other = TurboSSDInferenceModule(SSDIntNBitTableBatchedEmbeddingBags(specs, **options))
    with pytest.raises(OSError, match="has a writer already"):
        other.load_snapshot(saved)
    del module, own
    gc.collect()
    other.load_snapshot(saved)
    same(other(*batch), plain(*batch))
    assert list(tmp_path.iterdir()) == [Path(saved)]
    with pytest.raises(IndexError, match="`indices` must be below"):
        other.streaming_update(torch.tensor([10**9]), second[:1])


def test_a_serving_cache_is_sized_from_its_target(tmp_path):
    specs = [("a", 2**30, 124, INT8)]
    assert TurboSSDInferenceModule.estimate_hbm_gb(specs, 0.5) == 64
    module = TurboSSDInferenceModule.from_embedding_specs(specs, str(tmp_path), hbm_budget_gb=1e-3)
    row = torch.cat([torch.tensor([0.0, 3.0]).half().view(torch.uint8), torch.zeros(124, dtype=torch.uint8)])
    module.streaming_update(torch.tensor([2**29]), row[None])
    assert module(torch.tensor([2**29]), torch.tensor([0, 1])).unique().tolist() == [3]


def test_rows_by_linear_index(tmp_path):
    module = stored(tmp_path, [(10, 8), (5, 4)])
    tables, rows = module.split_embedding_weights()[0], torch.arange(32.0).view(4, 8)
    untouched = tables[0][4].clone()
    module.ssd_db.set(torch.tensor([3, -1, 12, 4]), rows, torch.tensor([3]))
    same([tables[0][3].clone(), tables[1][2].clone(), tables[0][4].clone()], [rows[0], rows[2, :4], untouched])
    module.ssd_db.set_range_to_storage(rows[:2], 9, 2)
    module.ssd_db.get_cuda(torch.tensor([10, 9, -1]), found := torch.full((3, 8), 5.0), torch.tensor([3]))
    assert found.tolist() == [[8, 9, 10, 11, 0, 0, 0, 0], rows[0].tolist(), [5] * 8]
    with pytest.raises(ValueError, match="without optimizer state"):
        module.ssd_db.set(torch.tensor([0]), torch.zeros(1, 12), 1)

    tables[0].wrapped.set_range(0, 5, 4, rows)
    tables[0].wrapped.set_weights_and_ids(rows[:2], torch.tensor([1, 0]))
    same([tables[0].wrapped.narrow(0, 5, 4), tables[0][:2].clone()], [rows, rows[:2].flip(0)])
    with pytest.raises(IndexError, match="not within"):
        tables[0].wrapped.set_range(0, 8, 4, rows)
    with pytest.raises(ValueError, match="must have the shape"):
        tables[0].wrapped.set_range(0, 0, 4, rows[:1])

    module.streaming_write_weight_and_id_per_table(
        rows[:2, :4], [torch.tensor([6.0, 7.0])], torch.tensor([[4], [1]]), 10
    )
    (states,), is_found = module.fetch_from_l1_sp_w_row_ids(torch.tensor([11, 14, -1]), only_get_optimizer_states=True)
    assert (states.tolist(), is_found.tolist()) == ([[7], [6], [0]], [True, True, False])
    same(module.fetch_from_l1_sp_w_row_ids(torch.tensor([14]))[0][0][0, :4], rows[0, :4])


def test_an_empty_table_lists_the_ids_that_are_announced(tmp_path):
    module = stored(tmp_path, [(400, 4)], kv_zch_params=KVZCHParams([(2, 4)], [100]))
    module.set_global_id_per_rank_for_table(0, ids := torch.tensor([[205], [399]]))
    module.split_embedding_weights()[0][0].copy_(rows := torch.arange(8.0).view(2, 4))
    (table,), (found,), _, _ = module.split_embedding_weights()
    same([found, table.get_weights_by_ids(ids), module(torch.tensor([5, 199]), torch.arange(3))], [ids, rows, rows])


def test_a_hook_sees_the_rows_before_they_are_evicted(tmp_path):
    counts = {"eviction_strategy": 1, "counter_thresholds": [9, 9], "counter_decay_rates": [1, 1]}
    module, seen = growing(tmp_path, eviction_trigger_mode=1, eviction_step_intervals=1, **counts), []
    module.register_backward_hook_before_eviction(lambda _: seen.append(existing(module)))
    train(module, "cpu", [3])
    assert (seen, existing(module)) == ([[[3], []]], [[], []])


def test_the_small_methods_of_a_stored_module(tmp_path):
    module = stored(tmp_path, [(10, 8), (5, 4)])
    batch = torch.tensor([1, 2, 1], dtype=torch.int32), torch.arange(4, dtype=torch.int32), torch.ones(3).half()
    *prepared, metadata = module.prepare_inputs(*batch, [[2], [1]])
    assert [tensor.dtype for tensor in prepared] == [torch.int64, torch.int64, torch.float32]
    assert (metadata.B_offsets.tolist(), metadata.output_size) == ([0, 2, 3], 20)
    for _ in range(4):
        train(module, "cpu", [1], [1])
    module.reset_inference_mode()
    assert (module.l2_cache_hit_rate, module.training) == (75, False)


def test_the_helpers_of_caches():
    cached, plain = tbe.EmbeddingLocation.MANAGED_CACHING, tbe.EmbeddingLocation.DEVICE
    state = cache.CacheState.construct([2, 9, 1], [cached, plain, cached], [0, 0, 1, 2])
    assert state == ([0, 0, -1, 2, 3], [1, 1, 3], 3)
    unique, length, counts = cache.get_unique_indices_v2(torch.tensor([4, 1, 4]), 5, compute_count=True)
    assert (unique[:length].tolist(), counts[:length].tolist()) == ([1, 4], [1, 2])


def test_the_example_keeps_its_server_fresh(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fresh_server.py", "--steps", "40", "--device", device])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/fresh_server.py"), run_name="__main__")
    chunks, full, _, evicted, kept, seen, error = map(float, re.findall(r"[\d.]+", capsys.readouterr().out))
    assert chunks >= 40 and full == 2 and evicted > 0 and 0 < kept < seen
    # Half a step of 8-bit codes over a range below 2, and the rounding of their FP16 scale and bias.
    assert error < 1 / 255 + 2 * 2**-10


@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")
def test_torchrec_trains_saves_and_resumes_virtual_tables(device, tmp_path):
    script = Path(__file__).with_name("torchrec_virtual.py")
    done = subprocess.run([sys.executable, script, device, tmp_path], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
