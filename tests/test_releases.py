"""What earlier releases have stored from Python must open for ever, and give the same results.

Each folder in `releases/` is a release's. Never change one. Running this file on a GPU adds the installed version's.
"""

import io
import pickle
import zipfile
from pathlib import Path

import fbgemm_gpu
import inference_scenario
import pytest
import tables
import torch
from conftest import needs_script
from fbgemm_gpu import _pickles
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BackendType, KVZCHParams
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from torch.testing import assert_close

RELEASES = Path(__file__).with_name("releases")
SHAPES = [(5, 8), (4, 4)]
CLOSE = {"rtol": 1e-5, "atol": 1e-5}

each_release = pytest.mark.parametrize("folder", sorted(RELEASES.glob("*")), ids=lambda folder: folder.name)


def new_modules():
    types, pruned = [SparseType.INT8, SparseType.INT4], [inference_scenario.remapping(), None]
    return {
        "split": tables.split("cpu", SHAPES, optimizer="ADAM"),
        "dense": tables.dense("cpu", SHAPES),
        "inference": inference_scenario.build("cpu", types, [16, 8], index_remapping=pruned)[0],
    }


def use(modules, batches):
    """Every output, and the state after a step of training."""
    outputs = {name: module(*batches[name]) for name, module in modules.items()}
    outputs["split"].sum().backward()
    return outputs, {name: tables.state(module) for name, module in modules.items()}


def without_sources(file):
    """TorchScript also stores where each line came from."""
    with zipfile.ZipFile(file) as archive, zipfile.ZipFile(result := io.BytesIO(), "w") as plain:
        for name in archive.namelist():
            if not name.endswith(".debug_pkl"):
                plain.writestr(name, archive.read(name))
    return result.getvalue()


def record(folder):
    folder.mkdir(parents=True)
    modules = new_modules()
    batches = {name: tuple(tables.batch(modules[name], 1).values()) for name in ("split", "dense")}
    batches["inference"] = inference_scenario.batch("cpu", 2)
    tables.step(modules["split"], 0)
    torch.save(modules, folder / "modules.pt")
    torch.jit.save(torch.jit.script(modules["inference"]), script := io.BytesIO())
    (folder / "scripted.pt").write_bytes(without_sources(script))
    states = {name: tables.state(module) for name, module in modules.items()}
    torch.save({"states": states, "batches": batches, "results": use(modules, batches)}, folder / "values.pt")


TIERS = {"locations": ["MANAGED_CACHING", "DEVICE"], "cache_sets": 1}
COW_CLIP = {"weight_decay_mode": tables.tbe.WeightDecayMode.COWCLIP}
COW_CLIP["cowclip_regularization"] = tables.tbe.CowClipDefinition(counter_halflife=3, weight_norm_coefficient=0.1)
UNDER_WAY = {
    "accumulating": {"optimizer": "ADAM", "gradient_accumulation_steps": 2},
    "halves": {"optimizer": "ADAM", "dtype": "FP16", "stochastic_rounding": False},
    "counting": {"optimizer": "EXACT_ROWWISE_ADAGRAD", **COW_CLIP},
}


def go_on(modules):
    """Every output of two more steps, and the tables after them."""
    served = modules.pop("served")
    outputs = [tables.step(module, seed) for module in modules.values() for seed in (3, 4)]
    outputs.append(served(*inference_scenario.batch(served.current_device, 2)))
    for module in modules.values():
        module.flush()
    return outputs, [[table.clone() for table in module.split_embedding_weights()] for module in modules.values()]


def record_under_way(folder, device):
    """Modules in the middle of their training. On a GPU, some of their rows are in a cache."""
    modules = {name: tables.split(device, SHAPES, **options, **TIERS) for name, options in UNDER_WAY.items()}
    for seed in range(3):
        for module in modules.values():
            tables.step(module, seed)
    served, _ = inference_scenario.build(device, [SparseType.INT8, SparseType.INT4], [16, 8])
    if device == "cuda":
        served.move_to_device_with_cache(torch.device(device), 0.5)
    modules["served"] = served
    torch.save(modules, folder / f"under-way-{device}.pt")
    torch.save(go_on(modules), folder / f"under-way-{device}-results.pt")


def new_growing():
    parameters = KVZCHParams([(0, 1)] * 2, [2**50] * 2)
    options = {"optimizer": tables.tbe.OptimType.ADAM, "backend_type": BackendType.DRAM, "kv_zch_params": parameters}
    options |= {"admit_after": 2, "admission_memory": 2**12}
    return SSDTableBatchedEmbeddingBags([(2**50, 8), (2**50, 4)], None, 1, "unused", **options)


def grow(module):
    """The outputs of two steps, after which some ids wait for admission."""
    outputs = []
    for _ in range(2):
        first = sum(len(ids) for ids in module.split_embedding_weights()[1]) + len(outputs)
        outputs.append(module((torch.arange(8) + first) << 40, torch.arange(0, 9, 2)))
        outputs[-1].sum().backward()
    return outputs


def record_growing(folder):
    module = new_growing()
    grow(module)
    torch.save(module, folder / "growing.pt")
    torch.save(module.state_dict(), folder / "growing-state.pt")
    torch.save(grow(module), folder / "growing-results.pt")


@pytest.mark.parametrize("file", sorted(RELEASES.glob("*/growing.pt")), ids=lambda file: file.parent.name)
def test_growing_tables_go_on(file):
    """Version 0.1.0 kept their rows only in a directory."""
    loaded = new_growing()
    loaded.load_state_dict(torch.load(file.with_name("growing-state.pt")))
    for module in (loaded, torch.load(file, weights_only=False)):
        moments = module.split_optimizer_states()[0][0]
        moments.copy_(moments.clone())
        assert_close(grow(module), torch.load(file.with_name("growing-results.pt")), **CLOSE)


@each_release
@pytest.mark.parametrize("saved_on", ["cpu", "cuda"])
def test_modules_that_were_pickled_in_training_go_on(folder, saved_on, any_device):
    device = tables.torch_device(any_device)
    modules = torch.load(folder / f"under-way-{saved_on}.pt", map_location=device, weights_only=False)
    if saved_on == any_device == "cuda":
        assert all(torch.ops.fbgemm.is_uvm_tensor(module.weights_uvm) for module in modules.values())
    expected = torch.load(folder / f"under-way-{saved_on}-results.pt", map_location=device)
    assert_close(go_on(modules), expected)


def test_this_version_has_its_files():
    assert (RELEASES / fbgemm_gpu.fbgemm_rs_version).is_dir()


@each_release
def test_pickled_modules_go_on(folder):
    values, modules = torch.load(folder / "values.pt"), torch.load(folder / "modules.pt", weights_only=False)
    assert_close({name: tables.state(module) for name, module in modules.items()}, values["states"], rtol=0, atol=0)
    assert_close(use(modules, values["batches"]), values["results"], **CLOSE)
    # A method that these calls do not reach may need a new attribute.
    for name, new in new_modules().items():
        assert vars(new).keys() <= vars(modules[name]).keys()


@each_release
def test_state_dicts_load(folder):
    values, modules = torch.load(folder / "values.pt"), new_modules()
    for name, module in modules.items():
        module.load_state_dict(values["states"][name])
    assert_close(use(modules, values["batches"]), values["results"], **CLOSE)


@each_release
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_script
def test_scripted_models_run(folder):
    values = torch.load(folder / "values.pt")
    output = torch.jit.load(folder / "scripted.pt")(*values["batches"]["inference"])
    assert_close(output, values["results"][0]["inference"])


def test_a_newer_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_pickles, "_VERSION", 99)
        pickles = [pickle.dumps(module) for module in new_modules().values()]
    for newer in pickles:
        with pytest.raises(RuntimeError, match="has format version 99, and this release reads 2: upgrade"):
            pickle.loads(newer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("known", "newer"), [('"placed"', '"layout"'), ('"int4"', '"int3"')])
@needs_script
def test_a_newer_scripted_plan_is_refused(known, newer):
    model = torch.jit.load(RELEASES / "0.1.0" / "scripted.pt")
    model._plan = model._plan.replace(known, newer)
    with pytest.raises(RuntimeError, match=f"`plan`.*unknown .* `{newer[1:-1]}`"):
        model(*inference_scenario.batch("cpu", 2))


if __name__ == "__main__":
    record(RELEASES / fbgemm_gpu.fbgemm_rs_version)
    record_growing(RELEASES / fbgemm_gpu.fbgemm_rs_version)
    for device in ("cpu", "cuda"):
        record_under_way(RELEASES / fbgemm_gpu.fbgemm_rs_version, device)
