"""What a module with a cache hands out is current and takes writes, whenever it was taken."""

import concurrent.futures
import copy
import gc
import io
import pickle
import subprocess
import sys
import threading
import weakref

import inference_scenario
import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from tables import batch, noise, split, step, tbe, torch_device
from torch.testing import assert_close

SHAPES = [(40, 8), (30, 8)]
CACHED = {"locations": ["MANAGED_CACHING"] * 2, "cache_sets": 4}


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0, check_device=False)


def train(*modules):
    """Rows that are used again stay in the cache, and are not written home."""
    for module in modules:
        for _ in range(3):
            step(module, 0, samples=30)


def pair(gpu):
    return split(gpu, SHAPES, **CACHED), split(gpu, SHAPES)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def in_inference_mode(view):
    with torch.inference_mode():
        return view[1:].t().reshape(-1)


def from_storage(view):
    return torch.empty(0, device=view.device).set_(view.untyped_storage(), 0, view.shape).clone()


READS = {
    "operator": lambda view: view + 0,
    "list-argument": lambda view: torch.cat([view, view]),
    "tolist": lambda view: view.tolist(),
    "item": lambda view: [view[row, 0].item() for row in range(len(view))],
    "copying-reshape": lambda view: view.t().reshape(-1),
    "inference-mode": in_inference_mode,
    "data": lambda view: view.data.double(),
    "parameter": lambda view: torch.nn.Parameter(view).sum(0),
    "numpy": lambda view: view.numpy(force=True).copy(),
    "storage": from_storage,
    "text": lambda view: [ord(letter) for letter in repr(view)],
    "compiled": lambda view: torch.compile(lambda own: own * 1, backend="aot_eager")(view),
    "deepcopy": lambda view: copy.deepcopy(view).clone(),
    "pickle": lambda view: pickle.loads(pickle.dumps(view)),
    "save": lambda view: torch.load(saved(view)),
}
WRITES = {
    "fill": lambda view: view.fill_(7),
    "rows": lambda view: view.__setitem__(slice(3, 20), 2.0),
    "index": lambda view: view.index_fill_(0, torch.arange(9, device=view.device), 1),
    "accumulating": lambda view: view.data.mul_(3),
    "out": lambda view: torch.add(view, 1, out=view),
    "foreach": lambda view: torch._foreach_add_([view[:5], view[9:]], 1.0),
    "compiled": lambda view: torch.compile(lambda own: own.zero_(), backend="aot_eager")(view),
    "shallow-copy": lambda view: copy.copy(view).fill_(3),
    "chunk": lambda view: view.chunk(2)[0].zero_(),
    "init": lambda view: torch.nn.init.constant_(torch.nn.Parameter(view), 4),
    "bytes": lambda view: view.view(torch.uint8)[:, 0].zero_(),
}


@pytest.mark.parametrize("read", READS)
def test_an_early_view_reads_the_trained_rows(any_gpu, read):
    modules = pair(any_gpu)
    views = [module.split_embedding_weights()[0] for module in modules]
    train(*modules)
    same(*map(READS[read], views))


@pytest.mark.parametrize("write", WRITES)
def test_an_early_view_takes_writes(any_gpu, write):
    modules = pair(any_gpu)
    views = [module.split_embedding_weights()[0] for module in modules]
    train(*modules)
    for view in views:
        WRITES[write](view)
    same(*(step(module, 0, samples=30) for module in modules))
    same(*(module.split_embedding_weights() for module in modules))


def test_the_cache_has_rows_that_their_home_lacks(any_gpu):
    """Otherwise the tests here would show nothing."""
    cached, plain = pair(any_gpu)
    train(cached, plain)
    assert not torch.equal(cached.weights_uvm.plain(), plain.weights_dev)
    cached.reset_cache_states()
    same(cached.weights_uvm.plain(), plain.weights_dev)


def test_a_view_outlives_its_module(any_gpu):
    cached, plain = pair(any_gpu)
    state, module = cached.state_dict(), weakref.ref(cached)
    train(cached, plain)
    cache = weakref.ref(cached._cache)
    del cached
    assert module() is None
    same(state["weights_uvm"], plain.weights_dev)
    del state
    gc.collect()
    assert cache() is None


def test_a_to_dlpack_that_was_imported_first_gives_no_stale_memory():
    program = """
from torch.utils.dlpack import to_dlpack as export
import pytest, torch
from fbgemm_gpu._cached_tensor import CachedTensor
assert torch.from_dlpack(export(torch.ones(1))).item() == 1
with pytest.raises(BufferError, match="clone"):
    export(CachedTensor.behind(None, torch.ones(1)))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_other_libraries_get_no_stale_memory(any_gpu):
    tables = pair(any_gpu)[0].weights_uvm
    for export in (torch.from_dlpack, torch.to_dlpack, torch.utils.dlpack.to_dlpack):
        with pytest.raises(BufferError, match="clone"):
            export(tables)
    same(torch.from_dlpack(torch.utils.dlpack.to_dlpack(tables.clone())), tables)
    for target in (torch.nn.Parameter(tables.clone()), pair(any_gpu)[0].weights_uvm):
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            target.data = tables
    parameter = torch.nn.Parameter(tables)
    parameter.data = tables[:8]
    same(parameter.detach(), tables[:8])
    with pytest.raises(RuntimeError, match="a plain tensor would not see"):
        torch.empty(0, device=tables.device).set_(tables)


def test_an_early_array_reads_the_trained_rows(any_gpu):
    cached, plain = pair(any_gpu)
    on_host = cached.weights_uvm if any_gpu == "emulator" else torch.ops.fbgemm.uvm_to_cpu(cached.weights_uvm)
    array = on_host.numpy()[8:]
    train(cached, plain)
    same(torch.tensor(array), plain.weights_dev[8:])
    del array
    assert not cached._cache._readers


def test_the_cpus_view_of_the_memory_is_current(gpu):
    cached, plain = pair(gpu)
    on_host = torch.ops.fbgemm.uvm_to_cpu(cached.weights_uvm)
    train(cached, plain)
    same(on_host.clone(), plain.weights_dev)
    on_host.mul_(2), plain.weights_dev.mul_(2)
    same(step(cached, 0), step(plain, 0))


@pytest.mark.filterwarnings("ignore:.*torch.distributed")
def test_a_distributed_checkpoint_fills_the_state_in_place(any_gpu, tmp_path):
    cached, plain = (split(any_gpu, SHAPES, "ADAM", dtype="FP16", **own) for own in (CACHED, {}))
    state = cached.state_dict()
    train(cached, plain)
    distributed_checkpoint.save(state, checkpoint_id=tmp_path)
    train(cached)
    distributed_checkpoint.load(state, checkpoint_id=tmp_path)
    train(cached, plain)
    same(cached.weights_uvm, plain.weights_dev)


def test_torchrecs_parameters_are_current(any_gpu):
    slices = pytest.importorskip("torchrec.distributed.composable.table_batched_embedding_slice")
    cached, plain = pair(any_gpu)
    found, expected = (
        slices.TableBatchedEmbeddingSlice(flat, 320, 560, 30, 8) for flat in (cached.weights_uvm, plain.weights_dev)
    )
    assert isinstance(found, slices.TableBatchedEmbeddingSlice) and found.grad is None
    train(cached, plain)
    same([found.detach(), copy.deepcopy(found).detach()], [expected.detach()] * 2)
    found.data.add_(1), expected.data.add_(1)
    same(step(cached, 0), step(plain, 0))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: torch.load(saved(model), weights_only=False)])
def test_a_models_parameters_follow_its_copy(any_gpu, duplicate):
    cached, plain = pair(any_gpu)
    model = torch.nn.ModuleDict({"bags": cached})
    model.first = torch.nn.Parameter(cached.split_embedding_weights()[0])
    train(cached, plain)
    twin = duplicate(model)
    train(twin.bags, plain)
    same(twin.first.detach(), plain.split_embedding_weights()[0])
    assert not torch.equal(model.first, twin.first)


def test_replaced_tables_get_the_cache_and_the_old_ones_their_rows(any_gpu):
    cached, plain = pair(any_gpu)
    train(cached, plain)
    old, trained = cached.weights_uvm, plain.weights_dev.clone()
    cached.weights_uvm, plain.weights_dev = (noise(560, 5).to(old.device) for _ in range(2))
    train(cached, plain)
    same([old, cached.weights_uvm], [trained, plain.weights_dev])
    other, _ = pair(any_gpu)
    other.weights_uvm = cached.weights_uvm
    with pytest.raises(ValueError, match="behind another module's"):
        other(**batch(plain, 0))


def served(device, location):
    location = tbe.EmbeddingLocation["HOST" if device == "cpu" else location]
    specs = [("t", inference_scenario.ROWS, 256, tbe.SparseType.FP32, location)]
    module = inference_scenario.Module(specs, device=torch_device(device), output_dtype=tbe.SparseType.FP32)
    torch.manual_seed(0)
    module.fill_random_weights()
    return module


def test_an_early_view_of_an_inference_table_takes_writes(any_gpu):
    modules = [served(any_gpu, location) for location in ("MANAGED_CACHING", "DEVICE")]
    views = [module.split_embedding_weights()[0][0] for module in modules]
    request = inference_scenario.batch(torch_device(any_gpu), 1)
    same(*(module(*request) for module in modules))
    for view in views:
        view.copy_(view.flip(0))
    same(*(module(*request) for module in modules))
    twins = [copy.deepcopy(modules[0]), torch.load(saved(modules[0]), weights_only=False)]
    views[0].zero_()
    same([twin(*request) for twin in twins], [modules[1](*request)] * 2)
    assert any_gpu != "cuda" or all(torch.ops.fbgemm.is_uvm_tensor(twin.weights_uvm) for twin in twins)


def assert_whole_rows(device, look_up, update):
    """All rows have one value, which each update changes. It runs on a thread and a stream of its own."""
    done = threading.Event()

    def keep_updating():
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            while not done.is_set():
                update()

    torch.cuda.synchronize() if device == "cuda" else None
    with concurrent.futures.ThreadPoolExecutor(1) as pool, torch.no_grad():
        updating = pool.submit(keep_updating)
        try:
            assert all(len(look_up().unique()) == 1 for _ in range(60))
        finally:
            done.set()
        updating.result()


def each_row(device, times):
    indices = torch.arange(inference_scenario.ROWS, device=device).repeat(times)
    return indices, torch.arange(len(indices) + 1, device=device)


@pytest.mark.parametrize("location", ["DEVICE", "MANAGED", "MANAGED_CACHING"])
def test_a_served_lookup_never_sees_half_of_an_update(device, location):
    module, rows = served(device, location), list(range(inference_scenario.ROWS))
    versions = [torch.full((len(rows), 256), float(value), device=device).view(torch.uint8) for value in (1, 2)]
    request = each_row(device, 20_000 if device == "cuda" else 10)

    def update():
        versions.reverse()
        module.embedding_inplace_update([0], [rows], versions[:1])

    update()
    assert_whole_rows(device, lambda: module(*request), update)


@pytest.mark.parametrize("locations", [["DEVICE"] * 2, ["MANAGED"] * 2, ["MANAGED_CACHING"] * 2, ["DEVICE", "MANAGED"]])
def test_a_lookup_never_sees_half_of_a_training_step(device, locations):
    shapes = [(inference_scenario.ROWS, 256), (1, 8)]
    module = split(device, shapes, locations=locations, feature_table_map=[0], learning_rate=1.0)
    module.split_embedding_weights()[0].zero_()
    request, once = each_row(device, 20_000 if device == "cuda" else 10), each_row(device, 1)
    assert_whole_rows(device, lambda: module(*request), lambda: module(*once).sum().backward())
