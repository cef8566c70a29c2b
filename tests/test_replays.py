"""A CUDA graph's replay notices a checkpoint, as a step does."""

import gc
import weakref

import pytest
import torch
from conftest import off_the_emulator
from fbgemm_gpu import _host_memory
from tables import split, torch_device
from test_resuming import fill_moments, stored_adam


@pytest.fixture
def capture(any_device, monkeypatch):
    """Makes a graph of a function. Without a GPU it is a stand-in, whose replay runs nothing."""

    def on_gpu(function):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            function()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            function()
        return graph

    def on_cpu(function):
        graph = torch.cuda.CUDAGraph()
        with monkeypatch.context() as during:
            during.setattr(_host_memory, "is_capturing", lambda _: True)
            function()
        graph.capture_end()
        return graph

    class Idle:
        def capture_end(self):
            pass

        def replay(self):
            pass

    if any_device == "cuda":
        return on_gpu
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Idle)
    return on_cpu


def trainer(module, device):
    indices, offsets = (torch.tensor(values, device=torch_device(device)) for values in ([1], [0, 1]))
    return lambda: module(indices, offsets).sum().backward()


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_replay_asks_for_the_step_of_filled_moments(any_device, capture, is_stored, tmp_path):
    module = stored_adam(tmp_path) if is_stored else split(any_device, [(9, 4)], "ADAM")
    graph = capture(trainer(module, any_device))
    unrelated = capture(trainer(split(any_device, [(9, 4)], "ADAM"), any_device))
    graph.replay()
    fill = off_the_emulator(fill_moments) if is_stored and any_device == "emulator" else fill_moments
    fill(module)
    unrelated.replay()
    with pytest.raises(RuntimeError, match="`set_optimizer_step`"):
        graph.replay()
    module.set_optimizer_step(3)
    graph.replay()


def test_a_replay_refuses_other_tables_that_were_filled_in(any_device, capture):
    module = split(any_device, [(9, 4)])
    graph = capture(trainer(module, any_device))
    for own, other in zip(
        module.state_dict().values(), split(any_device, [(3, 12)]).state_dict().values(), strict=True
    ):
        if own.shape == other.shape:
            own.copy_(other)
    with pytest.raises(RuntimeError, match="this module's shapes"):
        graph.replay()


def test_a_replay_refuses_a_store_that_lacks_its_checkpoints_rows(any_device, capture, tmp_path):
    module = stored_adam(tmp_path)
    graph = capture(trainer(module, any_device))
    module.state_dict()["_is_filled"].zero_()
    with pytest.raises(RuntimeError, match="`load_state_dict`"):
        graph.replay()


@pytest.mark.parametrize("any_device", ["cpu"])
def test_a_graph_keeps_no_module_alive(any_device, capture):
    module = split(any_device, [(9, 4)], "ADAM")
    graph = capture(trainer(module, any_device))
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None
    graph.replay()
