"""What counts as a step, and what happens when one goes wrong."""

import gc
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from fbgemm_gpu import _native, faults
from tables import batch, noise, split, state, step, tbe
from torch.testing import assert_close

MIXED = {"locations": ["MANAGED_CACHING", "DEVICE", "MANAGED"], "cache_sets": 1}
DECAY = {
    "weight_decay_mode": tbe.WeightDecayMode.DECOUPLE_GLOBAL,
    "global_weight_decay": tbe.GlobalWeightDecayDefinition(),
}


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def contents(module):
    return module.split_embedding_weights(), module.split_optimizer_states(), module.iter


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize("options", [{}, {"gradient_clipping": True}, {"gradient_accumulation_steps": 2}])
def test_a_gradient_that_is_not_finite_never_reaches_a_row(any_device, bad, options, capfd):
    spoilt, clean = (split(any_device, [(9, 8)], "ADAM", locations=["MANAGED_CACHING"], **options) for _ in range(2))
    for module, rows, last in ((spoilt, [1, 2, 2], bad), (clean, [1, -1, -1], 0.0)):
        indices, offsets = (torch.tensor(own, device=module.current_device) for own in (rows, [0, 1, 2, 3]))
        gradient = torch.ones(3, 8, device=module.current_device)
        gradient[2, 5] = last
        module(indices, offsets).backward(gradient)
        module.apply_accumulated_gradients()
    same(state(spoilt), state(clean))
    assert (spoilt.get_skipped_rows(), clean.get_skipped_rows()) == (1, 0)
    assert "`grad_output` is not finite for 1 rows" in capfd.readouterr().err


def test_threads_that_accumulate_lose_and_repeat_nothing(device):
    module = split(device, [(4, 4)], learning_rate=1.0, gradient_accumulation_steps=3)
    table = module.split_embedding_weights()[0].zero_()
    indices, offsets = torch.tensor([1], device=device), torch.tensor([0, 1], device=device)
    torch.cuda.synchronize() if device == "cuda" else None

    def work():
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for _ in range(250):
                module(indices, offsets).sum().backward()

    interval, threads = sys.getswitchinterval(), [threading.Thread(target=work) for _ in range(4)]
    sys.setswitchinterval(1e-6)
    try:
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    module.apply_accumulated_gradients()
    assert (table[1].tolist(), module.iter.item()) == ([-1000] * 4, 334)


def test_a_failed_update_leaves_no_trace(device):
    module, plain = (split(device, optimizer="ADAM", gradient_accumulation_steps=2) for _ in range(2))
    step(module, 0), step(plain, 0)
    moment = module.split_optimizer_states()[0][0].untyped_storage()
    size = moment.nbytes()
    moment.resize_(0)
    with pytest.raises(RuntimeError, match="`momentum1` must be"):
        module(**batch(plain, 5)).sum().backward()
    moment.resize_(size).fill_(0)
    step(module, 1), step(plain, 1)
    same(state(module), state(plain))


CHANGES = [
    ({"optimizer": "ADAM"}, {"eps": 0.3, "beta1": 0.5, "beta2": 0.7, "weight_decay": 0.2}),
    ({"optimizer": "EXACT_ROWWISE_ADAGRAD", **DECAY}, {"weight_decay": 0.9}),
]


@pytest.mark.parametrize(("options", "changes"), CHANGES)
def test_kernels_read_changed_hyper_parameters(any_device, options, changes):
    changed, built = split(any_device, **options), split(any_device, **options, **changes)
    changed.update_hyper_parameters(changes)
    for seed in range(3):
        same(step(changed, seed), step(built, seed))
    same(state(changed), state(built))


@pytest.mark.parametrize(("options", "changes"), CHANGES)
def test_a_graph_sees_changed_hyper_parameters(gpu, options, changes):
    captured, built = split(gpu, **options), split(gpu, **options, **changes)
    arguments, gradient, graph = batch(built, 0, length=1), noise((12, 32), 0).to(gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured(**arguments).backward(gradient)
    captured.update_hyper_parameters(changes)
    for seed in range(4):
        arguments["indices"].copy_(batch(built, seed, length=1)["indices"])
        graph.replay()
        built(**arguments).backward(gradient)
    same(state(captured), state(built))


# The larger batch is sorted by table, on a second stream.
@pytest.mark.parametrize("samples", [1_000, 200_000])
def test_a_graph_repairs_offsets_in_just_the_replays_that_need_it(gpu, samples):
    captured, plain = (split(gpu, bounds_check_mode=tbe.BoundsCheckMode.IGNORE) for _ in range(2))
    arguments = batch(plain, 0, samples, length=2)
    gradient = noise((samples, 32), 0).to(gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = captured(**arguments)
        output.backward(gradient)
    for seed in range(5):
        for name, values in batch(plain, seed, samples, length=2).items():
            arguments[name].copy_(values)
        if seed % 2:
            arguments["offsets"][samples] = 3
        graph.replay()
        expected = plain(**arguments)
        expected.backward(gradient)
        same(output, expected)
    same(state(captured), state(plain))


def test_an_accumulation_refuses_to_be_captured(gpu):
    module = split(gpu, gradient_accumulation_steps=2)
    arguments = batch(module, 0)
    with pytest.raises(RuntimeError, match="`gradient_accumulation_steps`.*cannot be captured"):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            module(**arguments).sum().backward()


def test_a_compiled_accumulation_runs_eagerly(device):
    torch.compiler.reset()
    eager, module = (split(device, optimizer="ADAM", gradient_accumulation_steps=2) for _ in range(2))
    for seed in range(4):
        step(eager, seed), step(module, seed, torch.compile(module, backend="aot_eager"))
    same(state(module), state(eager))


def test_a_weight_decay_without_effect_is_told_once():
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        split("cpu", optimizer="ADAM", weight_decay=0.1)
        module, plain = (split("cpu", optimizer="EXACT_ROWWISE_ADAGRAD", weight_decay=decay) for decay in (0.1, 0))
        module.update_hyper_parameters({"weight_decay": 0.2})
        step(module, 0), step(plain, 0)
    assert ["`weight_decay` is 0.1 and has no effect" in str(warning.message) for warning in told] == [True]
    same(state(module), state(plain))


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ADAGRAD", "ADAM"])
def test_a_mode_of_decay_that_the_optimizer_lacks_is_told_once(optimizer):
    with pytest.warns(UserWarning, match="has no effect") as told:
        module = split("cpu", optimizer=optimizer, weight_decay=0.1, weight_decay_mode=tbe.WeightDecayMode.L2)
    assert len(told) == 1
    plain = split("cpu", optimizer=optimizer, weight_decay=0.1 if optimizer == "ADAM" else 0)
    step(module, 0), step(plain, 0)
    same(contents(module), contents(plain))


def test_an_infinite_limit_clips_nothing():
    module, plain = split("cpu", gradient_clipping=True, max_gradient=float("inf")), split("cpu")
    step(module, 0), step(plain, 0)
    same(contents(module), contents(plain))


@pytest.mark.parametrize("report", ["state_dict", "flush", "__getstate__"])
def test_the_last_calls_fault_is_reported_before_a_checkpoint(any_gpu, report):
    module = split(any_gpu, bounds_check_mode=tbe.BoundsCheckMode.FATAL)
    arguments = batch(module, 0)
    arguments["indices"][3] = 10**6
    module(**arguments)
    with pytest.raises(RuntimeError, match="1000000"):
        getattr(module, report)()


@pytest.mark.parametrize(("mode", "status"), [("FATAL", 1), ("WARNING", 0)])
def test_the_last_calls_fault_is_reported_at_exit(gpu, mode, status):
    program = (
        "import tables, torch\n"
        f"module = tables.split('cuda', bounds_check_mode=tables.tbe.BoundsCheckMode.{mode})\n"
        "arguments = tables.batch(module, 0); arguments['indices'][3] = 10**6; torch.cuda.synchronize()\n"
        "with torch.cuda.stream(torch.cuda.Stream()): torch.cuda._sleep(10**9); module(**arguments)\n"
        "print('ended')"
    )
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    done = subprocess.run([sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": paths}, capture_output=True)
    assert (done.returncode, done.stdout) == (status, b"ended\n") and b"1000000" in done.stderr


@pytest.mark.parametrize("tiers", [{}, MIXED])
def test_a_gpu_without_room_raises_and_the_module_goes_on(gpu, tiers):
    module, plain = split(gpu, optimizer="ADAM", **tiers), split(gpu, optimizer="ADAM")
    step(module, 0), step(plain, 0)
    large = batch(plain, 1, samples=1_000_000, length=2)
    gc.collect(), torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (32 << 20)) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            module(**large)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    same(step(module, 2), step(plain, 2))
    same(contents(module), contents(plain))
    faults.check()


def test_a_cpu_without_room_raises_and_the_module_goes_on():
    module, plain = (split("cpu", [(2, 2**20)], "ADAM", pooling="NONE") for _ in range(2))
    with pytest.raises(torch.OutOfMemoryError):
        module(torch.zeros(2**26, dtype=torch.int32), torch.tensor([0, 2**26]))
    same(step(module, 0, samples=2), step(plain, 0, samples=2))
    same(state(module), state(plain))


def test_plans_are_freed_with_their_modules():
    module = split("cpu", [(12345, 4)])
    handle = module._handle
    del module
    with pytest.raises(RuntimeError, match="a module that still exists"):
        _native.StepShapes(handle)
