"""Saved models cross between FBGEMM and this package, in both directions."""

import importlib.util
import os
import subprocess
import sys

import fbgemm_gpu
import pytest
import saved_models
import torch
from conftest import needs_script
from test_library import serve, server  # noqa: F401
from torch.testing import assert_close

pytestmark = [needs_script, pytest.mark.filterwarnings("ignore")]

IS_FULL = bool(os.environ.get("FBGEMM_RS_FULL"))
needs_classes = pytest.mark.skipif(not IS_FULL, reason="the classes take long to compile: set FBGEMM_RS_FULL")

FILES = ["tables-script.pt", "hashed-script.pt"]
if IS_FULL:
    FILES += ["tables-trace.pt", "tables-core.pt2", "sequences-script.pt", "sequences-core.pt2"]
    FILES += ["tables-export.pt2", "sequences-export.pt2", "tables-aot.pt2", "sequences-aot.pt2"]
    FILES += ["sharded-script.pt"] * bool(importlib.util.find_spec("torchrec"))


def close_on(device):
    """FBGEMM's GPU rounds rows to FP16, and a bag sums up to five of them."""
    tolerance = 1e-5 if device == "cpu" else 16 * torch.finfo(torch.half).eps
    return {"rtol": tolerance, "atol": tolerance}


def inputs_of(saved):
    return {file: inputs for file, (inputs, _) in saved.items()}


def outputs_of(saved):
    return {file: outputs for file, (_, outputs) in saved.items()}


def assert_served(server, saved, folder, libraries, close):  # noqa: F811
    for file in filter(lambda file: file.endswith("script.pt"), saved):
        done, outputs = serve(server, folder / file, saved[file][0], folder, libraries)
        assert done.returncode == 0, done.stderr
        assert_close(outputs, saved[file][1], **close)


def test_fbgemm_loads_ours_and_we_its_graphs_without_classes(on_peer, tmp_path, request):
    saved = saved_models.save(tmp_path, "cpu", FILES)
    for file in FILES:
        assert not saved_models.private_operators(tmp_path / file), file
    assert_close(saved_models.load(tmp_path, inputs_of(saved)), outputs_of(saved))
    outputs, theirs, libraries = on_peer("exchange", str(tmp_path), inputs_of(saved), script="saved_models.py")
    assert_close(outputs, outputs_of(saved), **close_on("cpu"))
    assert_close(saved_models.load(tmp_path, inputs_of(theirs)), outputs_of(theirs), **close_on("cpu"))
    if IS_FULL:
        program = request.getfixturevalue("server")
        assert_served(program, saved, tmp_path, [fbgemm_gpu.library_path()], {})
        assert_served(program, saved, tmp_path, libraries, close_on("cpu"))


def test_ours_run_on_a_gpu(gpu, tmp_path, strict):
    saved = saved_models.save(tmp_path, gpu, FILES)
    assert not any(saved_models.private_operators(tmp_path / file) for file in FILES)
    assert_close(saved_models.load(tmp_path, inputs_of(saved)), outputs_of(saved))


@needs_classes
def test_we_load_fbgemms(server, on_peer, tmp_path):  # noqa: F811
    """Each form gets a process that has not loaded the classes yet."""
    saved = on_peer("save", str(tmp_path), "cpu", FILES, script="saved_models.py")
    ours = os.path.dirname(os.path.dirname(fbgemm_gpu.__file__))
    for form in saved_models.FORMS:
        own = {file: saved[file] for file in saved if file.endswith(form)}
        found = on_peer("load", str(tmp_path), inputs_of(own), script="saved_models.py", folder=ours)
        assert_close(found, outputs_of(own), **close_on("cpu"))
    assert_served(server, saved, tmp_path, [fbgemm_gpu.library_path(), fbgemm_gpu.classes_path()], close_on("cpu"))


@needs_classes
def test_the_classes_and_their_pickles_are_fbgemms(on_peer):
    theirs = on_peer("objects", script="saved_models.py")
    assert saved_models.use_objects(theirs) == on_peer("use_objects", saved_models.objects(), script="saved_models.py")


@needs_classes
def test_the_classes_keep_what_fbgemm_loses_and_refuse_bad_input():
    def reloaded(own):
        return torch._C._pickle_load_obj(torch._C._pickle_save(own))

    queue = torch.classes.fbgemm.TensorQueue(torch.empty(0))
    queue.push(torch.ones(2))
    assert reloaded(queue).pop().tolist() == [1, 1]
    pruned = torch.classes.fbgemm.PrunedMapCPU()
    indices, offsets = torch.tensor([5, 2**40]), torch.tensor([0, 1, 2])
    with pytest.raises(RuntimeError, match="no tables yet"):
        pruned.lookup(indices, offsets)
    pruned.insert(indices, torch.tensor([3, 4]), offsets, 2)
    assert reloaded(pruned).lookup(indices.repeat(2), offsets * 2).tolist() == [3, -1, -1, 4]
    for call, message in [
        (lambda: pruned.lookup(indices, offsets * 2), r"`offsets\[2\]` must be from 2 to 2, but is 4"),
        (lambda: pruned.lookup(indices, offsets[:2]), "`offsets` must be one longer .* is 2 long"),
        (lambda: pruned.lookup(indices.float(), offsets), "`indices` must be int32 or int64"),
        (lambda: pruned.insert(indices, indices[:1], offsets, 2), "`dense_indices` must be 2 long"),
        (lambda: pruned.insert(indices, indices, offsets, 0), "`T` must be from 1 to 2, but is 0"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


@needs_classes
@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")
def test_torchrec_registers_its_fake_classes():
    code = "import torchrec.pt2.utils as own; own.register_fake_classes(); own.deregister_fake_classes()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("compiler", "cause"), [("/no/such/c++", "cannot be run"), ("false", "has failed")])
def test_without_a_compiler_only_the_classes_fail(compiler, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("FBGEMM_RS_CACHE", str(tmp_path))
    with pytest.raises(RuntimeError, match=f"needs a C\\+\\+20 compiler.*{tmp_path}.*{cause}"):
        fbgemm_gpu._classes._built()
    with pytest.raises(RuntimeError, match="fbgemm.Other.* does not exist"):
        torch.classes.fbgemm.Other()
    assert not list(tmp_path.rglob("*.so"))
