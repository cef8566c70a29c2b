"""The ways in which real programs drive a module."""

import copy
import pickle

import pytest
import torch
from tables import batch, dense, noise, split, state, step
from torch.testing import assert_close

EXACT = {"rtol": 0, "atol": 0}


def test_accumulated_batches_equal_one_large_batch(device):
    whole, parts = split(device, optimizer="ADAM"), split(device, optimizer="ADAM", gradient_accumulation_steps=3)
    for seed in range(2):
        indices, offsets = batch(whole, seed, samples=12, length=2).values()
        output = whole(indices, offsets)
        gradient, before = noise(output.shape, seed).to(output), parts.split_embedding_weights()[0].clone()
        output.backward(gradient)
        buffer = torch.empty_like(gradient[:4])
        for i in range(3):
            assert_close(parts.split_embedding_weights()[0], before, **EXACT)
            parts(indices.view(3, 3, 8)[:, i].flatten(), offsets[:13]).backward(
                buffer.copy_(gradient[4 * i : 4 * i + 4])
            )
        assert_close(state(parts), state(whole))


def test_a_short_accumulation_can_be_applied(device):
    once, accumulating = split(device), split(device, gradient_accumulation_steps=4)
    for module in (once, accumulating):
        step(module, 0)
        module.apply_accumulated_gradients()
    assert_close(state(accumulating), state(once), **EXACT)


def test_two_forward_calls_before_their_backward_calls(device):
    together, apart = split(device), split(device)
    outputs = []
    for seed in range(2):
        arguments = batch(together, seed)
        outputs.append(together(**arguments))
        arguments["indices"].zero_()
        step(apart, seed)
    sum((output * noise(output.shape, seed).to(output)).sum() for seed, output in enumerate(outputs)).backward()
    assert_close(state(together), state(apart))


def test_autocast(device):
    modules, head = [split(device), split(device)], torch.nn.Linear(32, 1, device=device)
    for module, enabled in zip(modules, (True, False), strict=True):
        arguments = batch(module, 0, weighted=True)
        with torch.autocast(device, torch.bfloat16, enabled):
            output = module(**{**arguments, "per_sample_weights": arguments["per_sample_weights"].bfloat16()})
            logits = head(output)
        logits.sum().backward()
        assert output.dtype == torch.float32 and logits.dtype == (torch.bfloat16 if enabled else torch.float32)
    assert_close(state(modules[0]), state(modules[1]), rtol=1e-2, atol=1e-2)


class Lookups(torch.utils.data.Dataset):
    def __init__(self, module):
        self.module = module

    def __len__(self):
        return 3

    def __getitem__(self, seed):
        return self.module(**batch(self.module, seed, samples=3000)).detach()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_after_the_parent_has_used_threads():
    dataset = Lookups(split("cpu"))
    expected = [dataset[i] for i in range(3)]
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    assert_close(list(loader), expected, **EXACT)


def test_results_do_not_depend_on_torchs_thread_count():
    original, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        module = split("cpu", optimizer="EXACT_ROWWISE_ADAGRAD", dtype="FP16")
        results.append((step(module, 0, samples=5000, weighted=True), state(module)))
    torch.set_num_threads(original)
    assert_close(*results, **EXACT)


def test_copies_and_replaced_storage(device):
    module = split(device, optimizer="ADAM")
    step(module, 0)
    twins = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    name = "weights_host" if device == "cpu" else "weights_dev"
    old = getattr(module, name)
    setattr(module, name, copy.deepcopy(old))
    old.untyped_storage().resize_(0)
    for each in [module, *twins]:
        step(each, 1)
    assert_close([state(twin) for twin in twins], [state(module)] * 2, **EXACT)


def test_settings_can_change(device):
    changed, built = split(device, optimizer="ADAM"), split(device, optimizer="ADAM", learning_rate=0.3, beta1=0.5)
    changed.update_hyper_parameters({"lr": 0.3, "beta1": 0.5})
    for module in (changed, built):
        module.set_optimizer_step(7)
        step(module, 0)
    assert changed.get_learning_rate() == pytest.approx(0.3) and changed.iter.item() == 8
    assert_close(state(changed), state(built), **EXACT)


def largest_allocation(device, call):
    with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return max(event.cpu_memory_usage if device == "cpu" else event.device_memory_usage for event in profile.events())


@pytest.mark.parametrize(
    ("optimizer", "dtype", "dynamic"), [("ADAM", "FP16", False), ("EXACT_ROWWISE_ADAGRAD", "FP32", True)]
)
def test_compiled_steps_equal_eager_ones_without_copying_tables(device, optimizer, dtype, dynamic):
    torch.compiler.reset()
    eager, module = (split(device, [(50_000, 8), (4, 16)], optimizer, dtype=dtype) for _ in range(2))
    compiled = torch.compile(module, fullgraph=True, dynamic=dynamic)
    for seed in range(3):
        for each in (eager, module):
            each.set_learning_rate(0.1 / (seed + 1))
        options = {"weighted": True, "length": None if dynamic else 3}
        assert_close(step(module, seed, compiled, **options), step(eager, seed, **options), **EXACT)
        assert_close(state(module), state(eager), **EXACT)
    # The smallest table-sized tensor is the row-wise state, at 200 kB.
    assert 0 < largest_allocation(device, lambda: step(module, 2, compiled, **options)) < 100_000


def test_compiled_dense_tables_with_variable_batches(device):
    torch.compiler.reset()
    eager, module, sizes = dense(device), dense(device), [[3, 5], [1, 2], [4, 4]]
    assert_close(
        step(module, 0, torch.compile(module, fullgraph=True), sizes=sizes), step(eager, 0, sizes=sizes), **EXACT
    )
    assert_close(module.weights.grad, eager.weights.grad, **EXACT)


# The larger batch takes the second stream.
@pytest.mark.parametrize("samples", [16, 20_000])
def test_graph_replays_equal_eager_steps(gpu, samples):
    eager, module = (split(gpu, optimizer="ADAM", dtype="FP16") for _ in range(2))
    arguments, gradient = batch(module, 0, samples, length=3), noise((samples, 32), 0).to(gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module(**arguments).backward(gradient)
    for seed in range(10):
        for each in (eager, module):
            each.set_learning_rate(0.1 / (seed + 1))
        arguments["indices"].copy_(batch(module, seed, samples, length=3)["indices"])
        gradient.copy_(noise(gradient.shape, seed))
        graph.replay()
        step(eager, seed, samples=samples, length=3)
        assert_close(state(module), state(eager), **EXACT)
    assert module.iter.item() == 10


def test_work_goes_to_the_current_stream(gpu):
    module, expected = split(gpu), split(gpu)
    arguments, stream = batch(module, 0, 20_000, length=3), torch.cuda.Stream()
    late = torch.zeros_like(arguments["indices"])
    expected(**arguments).sum().backward()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        module(late.copy_(arguments["indices"]), arguments["offsets"]).sum().backward()
    torch.cuda.synchronize()
    assert_close(state(module), state(expected), **EXACT)
