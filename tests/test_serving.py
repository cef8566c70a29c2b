"""Tables go from modules to checkpoints and back, and on to Rust."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import inference_scenario
import pytest
import tables
import torch
from fbgemm_gpu._serving import tables as chunking
from fbgemm_gpu.serving import load_tables, read_tables, save_tables
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from tables import tbe

ROOT = Path(__file__).parents[1]
needs_torchrec = pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "_STAGING_ELEMENTS", 200)
    return tmp_path / "tables.safetensors"


@pytest.fixture
def build():
    if "FBGEMM_RS_BUILD" not in os.environ:
        pytest.skip("FBGEMM_RS_BUILD does not name a folder with `fbgemm` and `examples/serve`")
    return Path(os.environ["FBGEMM_RS_BUILD"])


def exactly(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def weights(module):
    return [table.detach().cpu().clone() for table in module.split_embedding_weights()]


def run(*command, **options):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("dtype", ["FP32", "FP16", "BF16"])
def test_trained_tables_come_back_by_name(device, dtype, path):
    module = tables.split(device, dtype=dtype, table_names=["a", "b", "c"])
    tables.step(module, 0)
    save_tables(module, path)
    exactly(read_tables(path), dict(zip("abc", weights(module), strict=True)))
    other = tables.dense(device, [tables.SHAPES[2], tables.SHAPES[0]])
    load_tables(other, path, names=["c", "a"])
    exactly(weights(other), [weights(module)[t].float() for t in (2, 0)])


def test_rows_in_a_cache_are_saved_and_replaced(any_gpu, path):
    locations = ["MANAGED_CACHING", "DEVICE", "MANAGED_CACHING"]
    cached = tables.split(any_gpu, locations=locations, cache_sets=1)
    tables.step(cached, 0)
    save_tables(cached, path)
    saved = weights(cached)
    exactly(list(read_tables(path).values()), saved)
    before, *_ = tables.step(cached, 1)
    load_tables(cached, path)
    exactly(tables.step(cached, 1)[0], before)


def test_stored_tables_are_saved_and_loaded(tmp_path, path):
    plain = tables.split("cpu")
    save_tables(plain, path)
    stored = SSDTableBatchedEmbeddingBags(tables.SHAPES, None, 1, str(tmp_path / "store"))
    load_tables(stored, path)
    save_tables(stored, path, names=["x", "y", "z"])
    exactly(read_tables(path), dict(zip("xyz", weights(plain), strict=True)))


def test_quantized_tables_keep_their_bits_under_any_alignment(device, path):
    types, dims = inference_scenario.TYPES, [3, 5, 7, 9, 6, 12]
    module, _ = inference_scenario.build(device, types, dims, output_dtype=tbe.SparseType.FP32, row_alignment=16)
    save_tables(torch.compile(module), path)
    other = type(module)(module.embedding_specs, device=module.current_device, row_alignment=1)
    other.initialize_weights()
    load_tables(other, path)
    exactly(other.split_embedding_weights(), module.split_embedding_weights())
    ids = torch.arange(inference_scenario.ROWS, dtype=torch.int32, device=device).repeat(len(types))
    rows = module(ids, torch.arange(len(ids) + 1, dtype=torch.int32, device=device))
    torch.testing.assert_close(torch.cat([table.float() for table in read_tables(path).values()], 1), rows.cpu())


def test_tables_without_a_name_of_their_own_get_one(path):
    named = tables.split("cpu", table_names=["a", "a", "b"])
    model = torch.nn.ModuleDict({"left": tables.dense("cpu"), "right": tables.split("cpu"), "x": named, "again": named})
    save_tables(model, path)
    numbered = [f"{side}.{t}" for side in ("left", "right") for t in range(3)]
    assert list(read_tables(path)) == [*numbered, "a.0", "a.1", "b"]


def test_a_file_that_does_not_fit_changes_nothing(path):
    source = tables.split("cpu")
    tables.step(source, 0)
    save_tables(source, path)
    shorter = tables.split("cpu", [*tables.SHAPES[:2], (99, 8)])
    with pytest.raises(ValueError, match=r"table `2` is \[99, 8\] in `model`, but \[100, 8\]"):
        load_tables(shorter, path)
    served, _ = inference_scenario.build("cpu", [tbe.SparseType.INT8], [8])
    with pytest.raises(ValueError, match="of int8 in `model`, but of f32"):
        load_tables(served, path, names=["0"])

    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    module = tables.split("cpu")
    with pytest.raises(OSError, match="`tables.2.rows` does not match its checksum"):
        load_tables(module, path)
    exactly(weights(module), weights(tables.split("cpu")))
    exactly(weights(shorter)[0], weights(module)[0])


def test_what_cannot_be_saved_leaves_the_old_file(path):
    path.write_text("old")
    pruned, _ = inference_scenario.build(
        "cpu", [tbe.SparseType.INT8], [8], index_remapping=[inference_scenario.remapping()]
    )
    for model, names, error, message in [
        (pruned, None, NotImplementedError, "`t0` is pruned"),
        (tables.split("cpu").to("meta"), None, ValueError, "meta device"),
        (torch.nn.Linear(1, 1), None, ValueError, "is a Linear"),
        ({}, None, TypeError, "is a dict"),
        (tables.split("cpu"), ["a", "a", "b"], ValueError, "3 distinct names"),
        (tables.split("cpu"), "abc", ValueError, "3 distinct names"),
    ]:
        with pytest.raises(error, match=message):
            save_tables(model, path, names)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_the_command_takes_what_python_saves_and_back(build, path):
    options = {"feature_table_map": [2, 0, 1, 0], "bounds_check_mode": tbe.BoundsCheckMode.FATAL}
    module = tables.split("cpu", pooling="MEAN", table_names=["a", "b", "c"], **options)
    save_tables(module, path)
    small = path.with_name("small")
    report = json.loads(run(build / "fbgemm", "quantize", path, small, "--bits", "4", "--json"))
    described = json.loads(run(build / "fbgemm", "inspect", small, "--json"))["tables"]
    assert [(table["name"], table["features"]) for table in described] == [("a", [1, 3]), ("b", [2]), ("c", [0])]

    host = tbe.EmbeddingLocation.HOST
    specs = [(name, *shape, tbe.SparseType.INT4, host) for name, shape in zip("abc", tables.SHAPES, strict=True)]
    served = inference_scenario.Module(
        specs, [2, 0, 1, 0], None, tbe.PoolingMode.MEAN, output_dtype=tbe.SparseType.FP32
    )
    served.initialize_weights()
    load_tables(served, small)
    batch = tables.batch(module, 0)
    tolerance = max(table["max_error"] for table in report["tables"]) + 1e-6
    torch.testing.assert_close(served(**batch), module(**batch), rtol=0, atol=tolerance)
    assert "error:" in run(build / "examples/serve", small, input="b 4\n")


def test_the_server_keeps_its_model_when_a_damaged_one_comes(build, path):
    save_tables(tables.split("cpu"), path)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([build / "examples/serve", path], text=True, **pipes) as server:
        assert "serving version 1" in server.stderr.readline()
        path.write_bytes(path.read_bytes()[:-1])
        assert "keeping version 1" in server.stderr.readline()
        _, version, values = server.communicate("1 3\n")[0].split("\t")
    assert version == "1"
    exactly(torch.tensor(json.loads(values)), weights(tables.split("cpu"))[1][3])


@needs_torchrec
def test_torchrecs_collections_are_saved_and_loaded_under_any_sharding(device, tmp_path):
    run(sys.executable, Path(__file__).with_name("serving_scenario.py"), device, tmp_path)


@needs_torchrec
def test_the_example_goes_from_torchrec_to_rust(build):
    output = run(sys.executable, ROOT / "tests/process_groups.py", ROOT / "examples/torchrec_to_rust.py", build)
    assert re.fullmatch(r"version 1: \d+ answers.*\nversion 2: \d+ answers.*\n", output), output
