"""The key-value cache from Python. The crate's tests have the arithmetic, and `test_genai.py` compares with FBGEMM."""

import os
import re
import subprocess
import sys
from pathlib import Path

import fbgemm_gpu  # noqa: F401
import pytest
import torch
from cases.genai import FP8, ints, normal
from cases.kv_cache import empty_cache

ops = torch.ops.fbgemm


def cache_on(device, form, **options):
    named = empty_cache(form, **options).items()
    return {name: torch.as_tensor(v, device=device) if isinstance(v, torch.Tensor | list) else v for name, v in named}


def rotated(heads, positions):
    angles = positions.double()[:, None, None] * 1e4 ** -(torch.arange(64, device=heads.device).double() / 64)
    return torch.view_as_real(
        torch.view_as_complex(heads.double().unflatten(2, (64, 2))) * (1j * angles).exp()
    ).flatten(2)


def assert_near(found, expected, relative=0.005):
    torch.testing.assert_close(found.double(), expected.double(), rtol=relative, atol=0.01)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_prefill_finds_the_scales_of_each_head(device, compiled, strict):
    given, sequences, positions = (t.to(device) for t in (normal(3, 8, 128), ints(0, 0, 1), ints(0, 1, 0)))
    cache, known = cache_on(device, "fp8-per-head"), torch.zeros(3, dtype=torch.bool, device=device)
    rows, scales = (cache["cache_K"], cache["cache_V"]), (cache["qparam_k"], cache["qparam_v"])

    def prefill(heads):
        largest, codes = torch.zeros(2, 8, device=device), torch.empty(3, 4, 128, dtype=FP8, device=device)
        options = {
            "qparam_k": scales[0],
            "qparam_v": scales[1],
            "amax_qkv": largest,
            "kv_quant_scale_precomputed": known,
        }
        q, k, v = heads[:, :4], heads[:, 4:6], heads[:, 6:]
        ops.rope_qkv_varseq_prefill(q, k, v, *rows, sequences, positions, 1e4, **options)
        return codes, ops.quantize_qkv_per_head(largest, heads, positions, sequences, known, *rows, codes, 2, *scales)

    heads = given.clone()
    codes, scale = (torch.compile(prefill, backend="aot_eager", fullgraph=True) if compiled else prefill)(heads)
    assert_near(heads, torch.cat([rotated(given[:, :6], positions), given[:, 6:]], 1))
    assert_near(codes.float() * scale[sequences, :1, None], heads[:, :4], 0.07)
    stored = ops.dequantize_fp8_cache(*rows, ints(2, 1).to(device), *scales)
    assert_near(torch.cat([part[sequences, positions] for part in stored], 1), heads[:, 4:], 0.07)


def test_keys_are_written_back_only_if_asked(device, strict):
    given, sequences, positions = (t.to(device) for t in (normal(3, 6, 128), ints(0, 0, 1), ints(2, -1, 3)))
    for asked in (False, True):
        heads, cache = given.clone(), cache_on(device, "bf16")
        places = {"varseq_batch": sequences, "varseq_seqpos": positions}
        queries = ops.rope_qkv_varseq_prefill(*heads.split(2, 1), theta=1e4, write_k_back=asked, **places, **cache)
        expected = rotated(given, positions.clamp(min=0))
        assert_near(queries, expected[:, :2])
        assert_near(heads, torch.cat([given[:, :2], (expected if asked else given)[:, 2:4], given[:, 4:]], 1))
        assert cache["cache_V"].any(3).all(2).nonzero().tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"seqpos": ints(0, 4)}, "`seqpos[1]` must be at least 0 and below 4, but is 4"),
        ({"block_tables": ints(0, 1, 4, 2).view(2, 2)}, "`block_tables[2]` must be at least 0 and below 4, but is 4"),
        ({"page_size": 3}, "`page_size`"),
        ({"XK": None, "XV": None}, "`XK` must be given unless `update_kv` is False"),
        ({"qparam_k": ints(0)}, "`qparam_v` must be given"),
        ({"cache_logical_dtype_int": 2}, "`XQ` must be of shape [2, 2, 256]"),
        ({"num_groups": 2}, "`num_groups` must be 1"),
    ],
)
def test_bad_arguments_are_named(device, wrong, message, strict):
    heads = dict(zip(["XQ", "XK", "XV"], normal(3, 2, 2, 128), strict=True))
    named = (heads | {"seqpos": ints(0, 1)} | cache_on(device, "fp8", paged=True) | wrong).items()
    with pytest.raises(RuntimeError, match=re.escape(f"nope_qkv_decoding: {message}")):
        ops.nope_qkv_decoding(**{name: v.to(device) if isinstance(v, torch.Tensor) else v for name, v in named})


def test_a_graph_replays_with_new_positions(gpu):
    heads, positions, count = normal(3, 2, 2, 128).to(gpu), ints(0, 0).to(gpu), torch.tensor([2], device=gpu)
    cache, graph = cache_on(gpu, "bf16"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        queries = ops.rope_qkv_decoding(*heads, seqpos=positions, theta=1e4, actual_batch_size=count, **cache)
    positions.copy_(ints(3, 99))
    count.fill_(1)
    graph.replay()
    assert_near(queries[:1], rotated(heads[0], positions)[:1])
    assert cache["cache_K"].any(3).all(2).nonzero().tolist() == [[0, 3]]


def test_the_example_follows_distilgpt2():
    if "FBGEMM_RS_TRANSFORMERS" not in os.environ:
        pytest.skip("FBGEMM_RS_TRANSFORMERS does not name a folder with `transformers` and what it needs")
    path = os.pathsep.join(filter(None, map(os.environ.get, ["PYTHONPATH", "FBGEMM_RS_TRANSFORMERS"])))
    command = [sys.executable, Path(__file__).parents[1] / "examples" / "decode_language_model.py"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    errors = re.findall(r"cache: largest error (\S+) of (\S+), spread (\S+) of (\S+)", done.stdout)
    assert len(errors) == 3
    # The example allows twice the format's own error. The CPU rounds nothing that the format does not, so it gets 1.5.
    for largest, largest_allowed, spread, spread_allowed in errors:
        assert 0 < float(largest) <= 1.5 / 2 * float(largest_allowed)
        assert 0 < float(spread) <= 1.5 / 2 * float(spread_allowed)
