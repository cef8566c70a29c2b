"""Tables on an SSD, and tables that grow."""

import copy
import gc
import importlib.util
import io
import subprocess
import sys
import time
from pathlib import Path

import inference_scenario
import pytest
import torch
from conftest import needs_script
from fbgemm_gpu.runtime_monitor import StdLogStatsReporterConfig
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BackendType, EvictionPolicy, KVZCHParams
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from tables import batch, noise, split, tbe
from torch.testing import assert_close

SHAPES = [(300, 8), (4, 16), (1000, 8)]


def stored(folder, shapes=SHAPES, optimizer="EXACT_ROWWISE_ADAGRAD", pooling="SUM", dtype="FP32", **options):
    types = {"optimizer": tbe.OptimType[optimizer], "weights_precision": tbe.SparseType[dtype]}
    settings = {"learning_rate": 0.1, "eps": 0.05, "pooling_mode": tbe.PoolingMode[pooling], **types, **options}
    return SSDTableBatchedEmbeddingBags(shapes, settings.pop("feature_table_map", None), 1, str(folder), **settings)


def growing(folder, backend="DRAM", **policy):
    parameters = KVZCHParams([(2, 4)], [100], eviction_policy=EvictionPolicy(**policy))
    return stored(folder, [(2**60, 4)], backend_type=BackendType[backend], kv_zch_params=parameters)


def train(module, ids):
    module(torch.tensor(ids), torch.tensor([0, len(ids)])).sum().backward()


def test_every_second_step_is_reported(tmp_path, caplog):
    module = stored(tmp_path, [(9, 4)], stats_reporter_config=StdLogStatsReporterConfig(interval=2))
    with caplog.at_level("INFO"):
        for _ in range(5):
            train(module, [1, 2, 3])
    sizes = [message for message in caplog.messages if "tbe.fwd_input_size: 24 bytes" in message]
    assert [message.split(",")[0] for message in sizes] == ["step 2", "step 4"]


def existing(module):
    return (module.split_embedding_weights()[1][0].flatten() - 200).tolist()


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def contents(module):
    return [
        [t.clone() for t in part] for part in (module.split_embedding_weights()[0], *module.split_optimizer_states())
    ]


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"optimizer": "EXACT_ROWWISE_ADAGRAD", "dtype": "FP16"}, {"weighted": True}),
        ({"optimizer": "ADAM", "feature_table_map": [2, 0, 1, 0]}, {"sizes": [[3, 9], [20, 0], [7, 7], [1, 1]]}),
    ],
)
def test_training_equals_that_in_memory(device, tmp_path, options, inputs):
    module, plain = stored(tmp_path, **options), split(device, SHAPES, **options)
    for table, values in zip(module.split_embedding_weights()[0], plain.split_embedding_weights(), strict=True):
        table.copy_(values)
    for seed in range(5):
        results = []
        for own in (module, plain):
            arguments = batch(plain, seed, **inputs)
            own.prefetch(**{name: value for name, value in arguments.items() if name != "per_sample_weights"})
            output = own(**arguments)
            output.backward(noise(output.shape, seed).to(output))
            results.append([output, getattr(arguments.get("per_sample_weights"), "grad", None)])
        same(*results)
    expected = [plain.split_embedding_weights(), *plain.split_optimizer_states()]
    same(contents(module), [[tensor.cpu() for tensor in part] for part in expected])
    assert min(module.get_store_stats()[name] for name in ("hits", "misses", "written")) > 0


def test_a_folder_opens_at_its_last_checkpoint_for_one_writer(tmp_path):
    module = stored(tmp_path, SHAPES[:1])
    with pytest.raises(OSError, match="has a writer already"):
        stored(tmp_path, SHAPES[:1])
    train(module, [1, 2])
    module.checkpoint(b"first")
    train(module, [2, 3])
    module.flush()
    expected = contents(module)
    train(module, list(range(300)))
    del module
    gc.collect()
    with pytest.raises(OSError, match="holds other tables"):
        stored(tmp_path, SHAPES[1:])
    torch.manual_seed(1)
    module = stored(tmp_path, SHAPES[:1])
    same(contents(module), expected)
    assert module.get_attachment() == b""


def test_an_attachment_stays_as_long_as_its_rows(tmp_path):
    module = stored(tmp_path, SHAPES[:1])
    train(module, [1, 2])
    module.checkpoint(b"first")
    module.flush()
    twin = copy.deepcopy(module)
    train(module, [2, 3])
    del module
    module = stored(tmp_path, SHAPES[:1])
    module.flush()
    assert module.get_attachment() == twin.get_attachment() == b"first"


def test_a_view_reads_and_writes_only_its_part(tmp_path):
    table = stored(tmp_path, [(2**40, 8)]).split_embedding_weights()[0][0]
    part = torch.nn.Parameter(table).detach().narrow(0, 2**39, 5)
    expected = part.full_tensor()
    expected[1:3, 2:4] = 7
    part[1:3, 2:4].copy_(torch.tensor(7.0))
    same(table.get_weights_by_ids(2**39 + torch.arange(5)), expected)
    torch.save(part, file := io.BytesIO())
    same([torch.load(io.BytesIO(file.getvalue())), torch.empty(5, 8).copy_(part), part + 0], [expected] * 3)
    with pytest.raises(NotImplementedError, match="only with `copy_`"):
        part.zero_()


@pytest.mark.parametrize(
    "write",
    [
        lambda table: table.__setitem__(5, 1.0),
        lambda table: table.__setitem__((5, 2), 1.0),
        lambda table: table.__setitem__([1, 2], 1.0),
        lambda table: table[5].copy_(torch.ones(8)),
        lambda table: table[:, 3].fill_(1),
        lambda table: table[::2].copy_(torch.ones(8)),
        lambda table: table.view(-1)[:4].zero_(),
        lambda table: table.t().detach().add_(1),
        lambda table: table.chunk(2)[0].copy_(torch.ones(8)),
        lambda table: next(iter(table)).copy_(table[1:2]),
        lambda table: torch.nn.init.uniform_(table),
        lambda table: setattr(table, "data", torch.ones(10, 8)),
        lambda table: setattr(table[5], "data", torch.ones(8)),
        lambda table: setattr(torch.nn.Parameter(table), "data", torch.ones(10, 8)),
        lambda table: table.data.add_(1),
        lambda table: table.numpy().fill(1),
        lambda table: table[5].numpy().fill(1),
    ],
)
def test_a_write_that_would_be_lost_raises(tmp_path, write):
    table = stored(tmp_path, [(10, 8)]).split_embedding_weights()[0][0]
    values = table.full_tensor()
    with pytest.raises((NotImplementedError, ValueError), match="only with `copy_`|read-only"):
        write(table)
    same(
        [table[-2].clone(), table.t()[1:].tolist(), copy.deepcopy(table[::2])],
        [values[-2], values.t()[1:].tolist(), values[::2]],
    )


def test_a_view_hands_out_no_memory(tmp_path):
    table = stored(tmp_path, [(10, 4)]).split_embedding_weights()[0][0]
    for view in (table, table[3]):
        for export in (torch.from_dlpack, torch.utils.dlpack.to_dlpack):
            with pytest.raises(BufferError, match="clone"):
                export(view)
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            view.clone().data = view
        with pytest.raises(NotImplementedError, match="shared memory"):
            view.share_memory_()


def test_a_parameter_stays_in_its_store_when_its_model_moves(tmp_path):
    table = stored(tmp_path, [(10, 4)]).split_embedding_weights()[0][0]
    model = torch.nn.ParameterDict({"weight": torch.nn.Parameter(table)})
    for convert in (model.half, model.bfloat16, model.double, model.float, model.cpu):
        assert convert().weight.dtype == torch.float32
    model.to("meta").cuda().load_state_dict({"weight": torch.ones(10, 4)})
    assert table.tolist() == [[1] * 4] * 10 and table.to("meta").is_meta


def test_a_parameter_of_half_precision_keeps_its_type(tmp_path):
    table = stored(tmp_path, [(10, 4)], dtype="FP16").split_embedding_weights()[0][0]
    model = torch.nn.ParameterDict({"weight": torch.nn.Parameter(table)})
    assert (model.float().weight.dtype, table.float().dtype) == (torch.float16, torch.float32)


def test_a_deep_copy_of_a_view_is_a_copy(tmp_path):
    module = stored(tmp_path, [(10, 8), (2**50, 8)], feature_table_map=[0])
    table, vast = module.split_embedding_weights()[0]
    before, kept, written, lost = table.full_tensor(), *copy.deepcopy([table, table[2:4], vast])
    written.copy_(torch.ones(8))
    train(module, [2, 3])
    same([kept.full_tensor(), written.full_tensor()], [before, torch.ones(2, 8)])
    assert not torch.equal(table.full_tensor(), before)
    table.copy_(kept)
    same(table.full_tensor(), before)
    with pytest.raises(RuntimeError, match="no room for it"):
        lost[:1].full_tensor()


@pytest.mark.parametrize("backend", ["DRAM", "SSD"])
def test_growing_tables_go_through_a_checkpoint(tmp_path, backend):
    source, target = growing(tmp_path / "a", backend), growing(tmp_path / "b", backend)
    train(source, [150, -(2**63), 7, 7, 2**62])
    (weights,), (ids,), (buckets,), (history,) = source.split_embedding_weights()
    assert (existing(source), buckets.tolist()) == ([-(2**63), 7, 150, 2**62], [[2], [2]])
    assert (history >> 32).eq(1).all() and (history % 2**32 - int(time.time())).abs().max() < 60
    train(target, [7, 99])
    target.set_local_weight_counts_for_table(0, 4)
    target.enable_load_state_dict_mode()
    (new_weights,), (new_ids,), _, (new_history,) = target.split_embedding_weights()
    new_weights.copy_(weights), new_ids.copy_(ids), new_history.copy_(history + (5 << 32) - 1000)
    target.get_optimizer_state(None)[0]["momentum1"].copy_(source.get_optimizer_state([ids])[0]["momentum1"])
    target.apply_state_dict()
    same([contents(target), target.split_embedding_weights()[3]], [contents(source), [new_history]])
    target.direct_write_embedding(torch.tensor([9]), torch.tensor([0, 1]), torch.ones(1, 4))
    assert target(torch.tensor([9]), torch.tensor([0, 1])).tolist() == [[1.0] * 4]


def test_policies_evict(tmp_path):
    counts = {"eviction_strategy": 1, "counter_thresholds": [1], "counter_decay_rates": [0.5]}
    module = growing(tmp_path, eviction_trigger_mode=1, eviction_step_intervals=2, **counts)
    train(module, [1, 2]), train(module, [2, 3])
    assert existing(module) == [2]

    module = growing(tmp_path, eviction_trigger_mode=4, training_id_eviction_trigger_count=[2], ttls_in_mins=[0.005])
    train(module, [1, 2])
    time.sleep(0.4)
    train(module, [3])
    assert existing(module) == [3]

    module = growing(tmp_path, eviction_trigger_mode=2, eviction_mem_threshold_gb=1e-5, **counts)
    for step in range(10):
        train(module, [0, *range(1 + 50 * step, 51 + 50 * step)])
    assert 80 < len(existing(module)) < 120 and existing(module)[0] == 0
    with pytest.raises(ValueError, match="`ttls_in_mins`"):
        growing(tmp_path, eviction_trigger_mode=3)


def test_enrichment_is_refused(tmp_path):
    with pytest.raises(NotImplementedError, match="enrichment_policy"):
        stored(tmp_path, [(2**60, 4)], kv_zch_params=KVZCHParams([(2, 4)], [100], enrichment_policy=True))


@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")
# TorchRec's own modules for hashing need TorchScript.
@needs_script
def test_torchrec_runs_on_every_tier(device, tmp_path):
    script = Path(__file__).with_name("torchrec_tiers.py")
    done = subprocess.run(
        [sys.executable, script.with_name("process_groups.py"), script, device, tmp_path],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-4000:]


def test_an_update_of_a_serving_table_keeps_its_other_rows(device):
    plain, _ = inference_scenario.build(device, [tbe.SparseType.INT4, tbe.SparseType.FP16], [16, 12])
    module = KVEmbeddingInference(plain.embedding_specs, device=device, weight_lists=plain.split_embedding_weights())
    rows, request = plain.split_embedding_weights(False)[1][0][:9].flip(0), inference_scenario.batch(device, 2)
    for own in (plain, module):
        own.embedding_inplace_update([1], [list(range(9))], [rows])
        own.embedding_inplace_update_internal([1] * 9, list(range(10, 19)), rows)
    same(module(*request), plain(*request))


@pytest.mark.parametrize("zeros", [False, True])
def test_growing_tables_serve_their_updates(device, zeros):
    plain, _ = inference_scenario.build(device, [tbe.SparseType.INT4, tbe.SparseType.FP16], [16, 12])
    module, far = KVEmbeddingInference(plain.embedding_specs, device=device, embedding_cache_mode=zeros), 2**55
    module.init_tbe_config([0, 100])
    for table, (rows, _) in enumerate(plain.split_embedding_weights(False)):
        module.embedding_inplace_update_per_table(table, far + 100 * table + torch.arange(len(rows)), rows, 10 + table)
    indices, offsets, scales = inference_scenario.batch(device, 2)
    expected = plain(indices, offsets, scales)
    same(module(indices.long() + far, offsets.long(), scales), expected)

    module.embedding_trigger_evict(11)
    output = module(indices.long() + far, offsets.long(), scales)
    same(output[:, 16:], expected[:, 16:])
    assert output[:, :16].abs().max() < 0.06 and bool(output[:, :16].any()) != zeros
    with pytest.raises(RuntimeError, match="`rows`"):
        module.embedding_inplace_update([1], [[3, 4]], [rows[:1]])
