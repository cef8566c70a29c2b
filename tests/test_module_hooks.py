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
