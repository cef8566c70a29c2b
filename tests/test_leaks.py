"""Memory in use does not grow with the number of calls."""

import contextlib
import ctypes
import functools
import gc
import os
import sys

import inference_scenario
import operators
import pytest
import torch
from tables import batch, noise, split, tbe

STEPS = 100_000 if os.environ.get("FBGEMM_RS_FULL") else 4000


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`, which covers Rust, torch and the GPU's driver."""

    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e used f g".split()]


@pytest.fixture(autouse=True)
def quick():
    """A collection need not visit torch's own objects, and small calls need no second thread."""
    threads = torch.get_num_threads()
    gc.freeze(), torch.set_num_threads(1)
    yield
    gc.unfreeze(), torch.set_num_threads(threads)


def growth(work, warm_up, calls):
    """The bytes that `calls` more calls keep: in the heap, as Python's small objects, and on the GPU."""
    heap = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("this needs glibc 2.33")
    heap.restype, found = Heap, []
    for count in (warm_up, calls):
        for number in range(count):
            work(number)
        torch.cuda.synchronize() if torch.cuda.is_initialized() else None
        # Python keeps the last few thousand names that were looked up.
        sys._clear_type_cache(), gc.collect()
        found.append([heap().used + heap().mapped, 16 * sys.getallocatedblocks(), torch.cuda.memory_allocated()])
    return [after - before for before, after in zip(*found, strict=True)]


def test_steps_leak_nothing(device):
    """The tables train in turn, on a GPU also through a cache. Lookups and refused calls come in between."""
    tiers = {"locations": ["MANAGED_CACHING", "DEVICE", "MANAGED"], "cache_sets": 1} if device == "cuda" else {}
    modules = [split(device, optimizer="EXACT_ROWWISE_ADAGRAD"), split(device, optimizer="ADAM", **tiers)]
    batches, gradient = [batch(modules[0], seed) for seed in range(5)], noise((12, 32), 0).to(device)
    served, _ = inference_scenario.build(device, [tbe.SparseType.INT4], [16])
    request = inference_scenario.batch(device, 1)

    def step(number):
        module, arguments = modules[number % 2], batches[number % 5]
        module(**arguments).backward(gradient)
        if number % 25 == 0:
            # A lookup whose gradient never comes must let go of its rows.
            module(**arguments), served(*request)
            with contextlib.suppress(RuntimeError):
                module(arguments["indices"], arguments["offsets"][1:])

    with torch.autograd.set_multithreading_enabled(False):
        on_heap, in_python, on_gpu = growth(step, 500, STEPS)
    print(f"{STEPS} steps keep {on_heap} bytes of the heap, {in_python} of Python's and {on_gpu} of the GPU's")
    # Free lists make the counts wander. The smallest leak at each step would be 64 kB in the short run.
    assert on_heap < 30_000 and in_python < 30_000 and on_gpu == 0


def test_operators_leak_nothing(device):
    leaking = []
    for case in {
        case.operator: case for case in operators.all_cases() if device != "cpu" or not case.needs_gpu
    }.values():
        name, arguments, keywords = case.call(device)
        call = functools.partial(getattr(torch.ops.fbgemm, name), *arguments, **keywords)
        # Free lists fill up once, but a leak keeps 16 bytes or more at each call of every run.
        if all(max(growth(lambda _, call=call: call(), 1, 20)) >= 16 * 20 for _ in range(20)):
            leaking.append(name)
    assert not leaking
