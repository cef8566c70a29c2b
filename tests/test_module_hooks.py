"""What TorchRec asks of a training module beside its lookups."""

import logging

import pytest
import tables
import torch
from fbgemm_gpu import runtime_monitor

SIZES = [[2, 1], [0, 3], [1, 1]]


def test_modules_share_an_output(device):
    apart, together = ([tables.split(device), tables.split(device, pooling="MEAN")] for _ in range(2))
    inputs = tables.batch(apart[0], 0, sizes=SIZES)
    # Ranks have 24 and 64 elements from each module.
    offsets = torch.tensor([[[0, 16, 16], [48, 56, 104]], [[24, 40, 40], [112, 120, 168]]], device=device)
    first, second = (module(**inputs) for module in apart)
    expected, found = torch.cat([first[:24], second[:24], first[24:], second[24:]]), torch.empty(176, device=device)
    for module, own in zip(together, offsets, strict=True):
        found = module(**inputs, vbe_output=found, vbe_output_offsets=own)
    assert torch.equal(found, expected)
    for output in (found, expected):
        output.backward(tables.noise(176, 1).to(device))
    torch.testing.assert_close([*map(tables.state, together)], [*map(tables.state, apart)], rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"`vbe_output_offsets\[1\]\[2\]` must leave room for 8 of the 175"):
        together[1](**inputs, vbe_output=found.detach()[1:], vbe_output_offsets=offsets[1])


def test_rows_are_reset_with_their_state(device):
    module = tables.split(device, optimizer="ADAM", feature_table_map=[0, 0, 1, 2])
    tables.step(module, 0, samples=200)

    def everything():
        pairs = zip(module.split_embedding_weights(), module.split_optimizer_states(), strict=True)
        return [torch.stack([table, *states]) for table, states in pairs]

    expected = everything()
    expected[1][:, [3]] = expected[2][:, [99, 5]] = 0
    lists = [torch.tensor(values, device=device) for values in ([99, 5, 3], [0, 2, 3], [2, 3], [1, 0])]
    module.reset_embedding_weight_momentum(*lists)
    with pytest.raises(ValueError, match="`pruned_indices` must be at least 0 and below 4, but one is 5"):
        module.reset_embedding_weight_momentum(*lists[:2], torch.tensor([0, 2]), torch.tensor([1, 0]))
    torch.testing.assert_close(everything(), expected, rtol=0, atol=0)


def test_every_second_step_is_reported(caplog):
    module = tables.split("cpu", stats_reporter_config=runtime_monitor.StdLogStatsReporterConfig(interval=2))
    with caplog.at_level(logging.INFO):
        for seed in range(5):
            tables.step(module, seed)
    sizes = [message for message in caplog.messages if "tbe.fwd_output_size: 1536 bytes" in message]
    assert [message.split(",")[0] for message in sizes] == ["step 2", "step 4"]


def test_the_timer_reports_finished_stretches(gpu):
    reports = []
    timer = runtime_monitor.AsyncSeriesTimer(lambda *report: reports.append(report))
    for name in "ab":
        with timer.recording(name):
            torch.rand(1 << 20, device=gpu)
        torch.cuda.synchronize()
    assert reports[0][0] == "a" and reports[0][1] > 0


def test_prepared_inputs_are_uniform_and_in_bounds(device):
    module = tables.split(device, embedding_table_index_type=torch.int32)
    indices = torch.tensor([29, 2**32 + 1, 3, 100], device=device)
    offsets = torch.tensor([0, 1, 2, 3, 4], device=device)
    weights = torch.ones(4, dtype=torch.float16, device=device)
    *prepared, metadata = module.prepare_inputs(indices, offsets, weights, [[2], [1], [1]])
    expected = [torch.tensor([29, 0, 3, 0], dtype=torch.int32, device=device), offsets.int(), weights.float()]
    torch.testing.assert_close(prepared, expected, rtol=0, atol=0)
    assert (metadata.output_size, int(module.bounds_check_warning)) == (40, 2)


def test_states_come_with_their_locations_and_offsets():
    module = tables.split("cpu", optimizer="EXACT_ROWWISE_ADAGRAD", feature_table_map=[0, 0, 1, 2])
    weights, sums = module.get_all_states()
    assert weights[1] is module.weights_host
    assert sums[1] is module.momentum1_host
    assert [part.tolist() for part in sums[3:]] == [[3, 3, 3], [0, 30, 34]]
    with pytest.raises(tables.tbe.DoesNotHavePrefix, match="but is 'momentum2'"):
        module.get_states("momentum2")


def test_logging_thins_out_and_names_the_module(caplog):
    module = tables.split("cpu")
    due = []
    for module.step in range(3000):
        due += [module.step + 1] * module.should_log()
    assert due == [*range(100, 1000, 100), 1000, 2000, 3000]
    tables.step(module, 0)
    assert module.step == 3000
    with caplog.at_level(logging.INFO):
        module.log(module.get_table_name_for_logging(["b", "a", "b"]))
    assert caplog.messages == [f"[TBE={module.uuid}] <2 tables>: ['a', 'b']"]


def test_prefetch_passes_cover_their_input():
    config = tables.tbe.MultiPassPrefetchConfig(num_passes=3, min_splitable_pass_size=2)
    rows = torch.arange(10)
    passes = tables.tbe.SplitTableBatchedEmbeddingBagsCodegen.get_prefetch_passes(config, rows, -rows)
    assert [(len(part), int(output[0]), start) for part, output, start in passes] == [(4, 0, 0), (4, -4, 4), (2, -8, 8)]
