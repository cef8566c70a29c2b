"""`tbe.bench`: configurations, the batches made of them, and timing."""

import dataclasses
import itertools
import json

import inference_scenario
import pytest
import torch
from conftest import needs_script
from fbgemm_gpu.tbe import bench, monitoring
from fbgemm_gpu.tbe.bench import bench_runs
from fbgemm_gpu.tbe.bench import tbe_data_config_bench_helper as helper
from fbgemm_gpu.tbe.monitoring.bench_params_reporter import TBEBenchmarkParamsReporter
from fbgemm_gpu.tbe.utils import TBERequest
from tables import batch, split, tbe

LAW = bench.IndicesParams(torch.tensor([0.3, 0.1]), 1.0, 1.1)
CONFIG = bench.TBEDataConfig(2, 500, 8, False, True, bench.BatchParams(400), LAW, bench.PoolingParams(5), use_cpu=True)


def test_batches_follow_their_configuration():
    first, second = helper.generate_requests(dataclasses.replace(CONFIG, Es=[500, 7]), iters=2)
    assert first.offsets.tolist() == list(range(0, 4001, 5)) and not torch.equal(first.indices, second.indices)
    assert first.indices[:2000].max() > 100 and first.indices[2000:].max() == 6
    assert (first.indices == 0).float().mean() == pytest.approx(0.3, abs=0.03)  # four standard deviations
    assert split("cpu", [(500, 8), (7, 8)])(*first.unpack_3()).shape == (400, 16)

    varied = {
        "batch_params": bench.BatchParams(9, 3, vbe_num_ranks=4),
        "pooling_params": bench.PoolingParams(5, Ls=[0, 2]),
    }
    (request,) = helper.generate_requests(dataclasses.replace(CONFIG, **varied))
    few, many = map(sum, request.Bs_per_feature_per_rank)
    assert request.offsets.diff().tolist() == [0] * few + [2] * many
    listed = dataclasses.replace(CONFIG, batch_params=bench.BatchParams(1, Bs=[1, 2]))
    assert helper.generate_requests_with_Llist(listed, torch.tensor([4, 1]))[0].offsets.tolist() == [0, 4, 5, 6]

    _, dims = helper.generate_embedding_dims(dataclasses.replace(CONFIG, T=99, mixed_dim=True))
    assert set(dims) == {4, 8, 12}
    assert sorted(helper.generate_feature_requires_grad(CONFIG, 1).tolist()) == [0, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["traffic.json", "traffic.yaml"])
def test_a_configuration_comes_back_from_a_file(tmp_path, name, encoding):
    config = dataclasses.replace(CONFIG, embedding_specs=[(500, 8)], indices_params_list=[LAW, LAW])
    dump = pytest.importorskip("yaml").safe_dump if name.endswith("yaml") else json.dumps
    (tmp_path / name).write_text(dump(config.dict()), encoding)
    assert bench.TBEDataConfigLoader.load_from_file(str(tmp_path / name)) == config != CONFIG


def test_a_bad_configuration_names_its_field():
    with pytest.raises(ValueError, match="`Es` must have 2 entries, but has 1"):
        dataclasses.replace(CONFIG, Es=[5])
    with pytest.raises(ValueError, match="`L` must be at least 1, but is 0"):
        dataclasses.replace(CONFIG, pooling_params=bench.PoolingParams(0))
    with pytest.warns(UserWarning, match="no fields \\['Bs'\\]"):
        assert bench.TBEDataConfig.from_dict({**CONFIG.dict(), "Bs": [1]}) == CONFIG


def test_loaders_read_a_command_line():
    click = pytest.importorskip("click")
    loaders = (bench.TBEDataConfigLoader, bench.TBEBenchmarkingConfigLoader, bench.EmbeddingOpsCommonConfigLoader)

    def load(**options):
        return [loader.load(click.get_current_context()) for loader in loaders]

    for loader in loaders:
        load = loader.options(load)
    line = "--tbe-num-embeddings-list 10,30 --tbe-indices-hitters 0.5,0.25 --tbe-indices-dtype 32 --tbe-weighted"
    line += " --tbe-embedding-specs (10,8),(30,4,EmbeddingLocation.HOST) --bench-iterations 7 --emb-weights-dtype fp16"
    data, run, tables = click.command()(load)([*line.split(), "--emb-pooling-mode", "MEAN"], standalone_mode=False)
    assert (data.T, data.E, data.D, data.weighted, data.embedding_specs) == (2, 20, 128, True, [(10, 8), (30, 4)])
    assert data.indices_params == bench.IndicesParams(torch.tensor([0.5, 0.25]), 0.1, 0.1, torch.int32, torch.int64)
    assert (run.iterations, run.num_requests) == (7, 7) and bench.TBEBenchmarkingConfig.from_json(run.json()) == run
    spec = (10, 8, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen([spec], **tables.split_args())
    assert (module.weights_precision, module.pooling_mode) == (tbe.SparseType.FP16, tbe.PoolingMode.MEAN)


def test_a_report_describes_the_batches_that_are_due(tmp_path):
    config = dataclasses.replace(CONFIG, pooling_params=bench.PoolingParams(5, Ls=[9, 0]))
    (request,) = helper.generate_requests(config)
    reporter = TBEBenchmarkParamsReporter(2, 1, 4, str(tmp_path), "reports/")
    for step in range(7):
        reporter.report_stats(torch.tensor([500, 9]), torch.tensor([8, 4]), step, *request.unpack_2(), "id")
    files = sorted(tmp_path.glob("reports/*"))
    assert [file.name for file in files] == [f"tbe-id-config-estimation-{step}.json" for step in (1, 3)]
    found = bench.TBEDataConfigLoader.load_from_file(str(files[0]))
    assert (found.Es, found.Ds, found.batch_params.B, found.pooling_params.Ls) == ([500, 9], [8, 4], 400, [9, 0])
    assert found.indices_params_list[0].heavy_hitters[0] == pytest.approx(0.3, abs=0.03)
    assert torch.equal(helper.generate_requests(found)[0].offsets, request.offsets)


def test_a_module_reports_its_batches_under_the_gate(tmp_path, monkeypatch, device):
    monkeypatch.setenv("FBGEMM_TBE_REPORT_INPUT_PARAMS", "1")
    monkeypatch.setenv("FBGEMM_REPORT_INPUT_PARAMS_BUCKET", str(tmp_path))
    module = split(device, [(30, 8), (4, 16)], feature_table_map=[1, 0, 0])
    module(**batch(module, 0, sizes=[[1, 2], [3, 4], [5, 0]]))
    found = bench.TBEDataConfigLoader.load_from_file(f"{tmp_path}/tbe-{module.uuid}-config-estimation-0.json")
    assert (found.Es, found.Ds, found.embedding_specs) == ([4, 30, 30], [16, 8, 8], [(30, 8), (4, 16)])
    assert (found.batch_params.Bs, found.batch_params.vbe_num_ranks) == ([3, 7, 5], 2)


@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=needs_script)])
def test_a_multiplexer_gets_the_tables_and_the_batches_that_it_wants(scripted):
    seen = []

    class Second(monitoring.TBEInputMultiplexer, monitoring.TBEInputMultiplexerConfig):
        def create_tbe_input_multiplexer(self, tbe_info):
            seen.append(tbe_info)
            return self

        def should_run(self, step):
            return step == 2

        def run(self, tbe_input_info):
            seen.append(tbe_input_info)

    module = split("cpu", [(30, 8)], tbe_input_multiplexer_config=Second(), embedding_shard_info=[(90, 16, 60, 8)])
    call = torch.jit.script(module) if scripted else module
    for seed in range(3):
        call(**batch(module, seed))
    tables, second = seen
    assert tables == monitoring.TBEInfo(["table-0"], [30], module.uuid, [0], [8], [90], [16], [60], [8])
    assert torch.equal(second.indices, batch(module, 1)["indices"])


def test_timing_counts_only_the_timed_calls(monkeypatch):
    """The clock is the test's own: a forward pass takes as long as its first index says, and a backward pass 100."""
    clock = [0]
    monkeypatch.setattr(bench_runs, "time", type("time", (), {"perf_counter": lambda: clock[0]}))

    def spend(seconds):
        clock[0] += seconds

    def lookup(indices, offsets, weights):
        spend(int(indices))
        output = torch.ones(2, requires_grad=True)
        output.register_hook(lambda gradient: spend(100))
        return output

    requests = [TBERequest(torch.tensor(seconds), None) for seconds in (1, 2, 9)]
    assert bench.benchmark_requests(requests, lookup, num_warmups=2) == 4 and clock == [15]
    assert bench.benchmark_requests(requests, lookup, check_median=True, iters=5, warmup_ms=3000) == 2
    assert bench.benchmark_requests(requests, lookup, bwd_only=True) == 100
    assert bench.benchmark_cpu_requests(requests, lookup) == 4
    assert bench.benchmark_pipelined_requests(requests, lookup, lambda *batch: spend(7)) == (4, 7)
    assert bench.benchmark_vbe([request.unpack_3() for request in requests], lookup, 1) == (2, 100)


def test_a_gpu_is_timed_by_events(gpu):
    requests = helper.generate_requests(dataclasses.replace(CONFIG, use_cpu=False), iters=2)
    module = split(gpu, [(500, 8)] * 2)
    for bwd_only, megabytes in itertools.product([False, True], [0, 1]):
        assert bench.benchmark_requests(requests, module, megabytes, bwd_only=bwd_only, nvtx_range="lookup") > 0
    assert bench.check_oom(0) == (False, "") and bench.check_oom(2**60)[0]


def test_scales_are_drawn_for_integer_tables():
    module, _ = inference_scenario.build("cpu", [tbe.SparseType.INT4], [8])
    bench.fill_random_scale_bias(module, 1, tbe.SparseType.INT4)
    scales = module.split_embedding_weights()[0][1].contiguous().view(torch.float16)[:, 0]
    assert 0.01 <= scales.min() < scales.max() <= 0.1
