"""Importing the package, and its operators' registrations."""

import shutil
import subprocess
import sys
from pathlib import Path

import fbgemm_gpu
import inference_scenario
import pytest
import torch
from tables import batch, split, tbe

ROOT = Path(__file__).parents[1]


def python(code, folder=None):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=folder)


def test_import_is_silent_and_starts_no_thread():
    done = python(
        "import os, torch; threads = os.listdir('/proc/self/task')\n"
        "import fbgemm_gpu, fbgemm_gpu.split_table_batched_embeddings_ops, fbgemm_gpu.split_embedding_utils\n"
        "assert fbgemm_gpu.open_source is True and os.listdir('/proc/self/task') == threads\n"
        "assert not torch.cuda.is_initialized()"
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_an_old_torch_gets_a_plain_message(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.9.1+cpu'")
    assert (
        "ImportError: fbgemm-rs needs torch 2.11 or later, but this is torch 2.9.1"
        in python("import fbgemm_gpu", tmp_path).stderr
    )


def test_a_double_installation_gets_a_plain_message_whichever_came_second(tmp_path):
    ours = Path(fbgemm_gpu.__file__).parents[1]
    site = tmp_path / "site"
    package = site / "fbgemm_gpu"
    shutil.copytree(ours / "fbgemm_gpu", package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("fbgemm_rs.pth", "_fbgemm_rs_guard.py"):
        shutil.copy(ours / name, site)

    def complaint(first=""):
        code = f"import site, sys; sys.path.append({first!r}); site.addsitedir({str(site)!r}); import fbgemm_gpu"
        return subprocess.run([sys.executable, "-IS", "-c", code], capture_output=True, text=True).stderr

    (package / "fbgemm_gpu_py.so").touch()
    assert "files of both fbgemm-rs and FBGEMM_GPU" in python("import fbgemm_gpu", site).stderr
    (package / "__init__.py").write_text("")
    assert "files of both fbgemm-rs and FBGEMM_GPU" in complaint()
    (tmp_path / "fbgemm_gpu.py").touch()
    assert complaint(first=str(tmp_path)) == ""
    for name in ("fbgemm_gpu_py.so", "__init__.py"):
        (package / name).unlink()
    assert "lacks files of fbgemm-rs" in complaint()


@pytest.mark.skipif(not (ROOT / "companion").is_dir(), reason="the tests are not in the repository")
def test_the_companion_has_the_version_of_the_interface():
    assert f'"fbgemm-gpu=={fbgemm_gpu.__version__}"' in (ROOT / "companion/setup.py").read_text()


def test_operators_pass_opcheck(device):
    decay = {
        "weight_decay_mode": tbe.WeightDecayMode.DECOUPLE_GLOBAL,
        "global_weight_decay": tbe.GlobalWeightDecayDefinition(),
    }
    module, ops = split(device, [(9, 4), (5, 4)], "EXACT_ROWWISE_ADAGRAD", **decay), torch.ops.fbgemm_rs
    indices, offsets = batch(module, 0).values()
    average = {"emainplace_mode": tbe.EmainplaceModeDefinition(step_ema=1)}
    averaging = split(device, [(9, 4)], "EMAINPLACE_ROWWISE_ADAGRAD", **average)
    step, (_, rows) = module._handle, module._rows()
    # The arguments that each module gives to an update.
    state, (averaging_step, _, *averaged) = (own._update(lambda *given: given) for own in (module, averaging))
    forward = (step, None, rows, indices, offsets, None, None, None, None)
    output, saved = ops.tbe_forward(*forward)
    calls = [
        (ops.tbe_forward, forward),
        (ops.tbe_forward, (*forward[:5], indices.float(), [5, 7, 2, 10], None, None)),
        (ops.tbe_lookup, (*forward[:-2], module.bounds_check_warning)),
        (ops.tbe_update, (*state, None, saved, len(indices), output)),
        (ops.tbe_update_accumulated, (*state, [], [saved], [len(indices)], [output])),
        (ops.tbe_average, (averaging_step, *averaged)),
        (ops.tbe_sample_weights_gradient, (step, None, None, rows, indices, offsets, None, output, None)),
        (ops.tbe_dense_gradient, (step, saved, len(indices), output)),
        (ops.tbe_sparse_gradient, (step, saved, len(indices), output)),
        (
            torch.ops.fbgemm.bounds_check_indices,
            (module.rows_per_table, indices + 1, offsets, 2, module.bounds_check_warning),
        ),
    ]
    served, _ = inference_scenario.build(
        device, [tbe.SparseType.INT8] * 2, [4, 4], index_remapping=[torch.arange(9)] * 2
    )
    lookup, remapping = (served._plan, served._storage(), indices, offsets, None), served._remapping()
    calls += [
        (ops.tbe_inference, lookup),
        (ops.tbe_inference_counting, (*lookup, served.bounds_check_warning)),
        (ops.tbe_remap, (indices, offsets, *remapping, served.original_rows_per_table, served._plan)),
        (ops.tbe_remap_rows, (indices, indices % 2, *remapping)),
        (ops.tbe_update_rows, (served._table(1), indices[:1], served._table(0)[:1].clone())),
    ]
    private = [
        name.split("(")[0]
        for space, name in fbgemm_gpu._native.schemas()
        if space == "fbgemm_rs" and name[:4] == "tbe_"
    ]
    # A prefetch needs a cache or a store, which no graph has.
    assert {operator.__name__ for operator, _ in calls} == {*private, "bounds_check_indices"} - {"tbe_prefetch"}
    for operator, arguments in calls:
        torch.library.opcheck(operator.default, arguments)


@pytest.mark.parametrize("pooling", ["SUM", "NONE"])
def test_modules_work_on_the_meta_device(pooling):
    specs = [(2**40, 8, tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)] * 2
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(specs, pooling_mode=tbe.PoolingMode[pooling], device="meta")
    output = module(torch.empty(9, dtype=torch.int64, device="meta"), torch.empty(7, dtype=torch.int64, device="meta"))
    assert output.shape == ((3, 16) if pooling == "SUM" else (9, 8))
