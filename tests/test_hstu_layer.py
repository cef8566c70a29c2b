"""`HSTULayer`, its fused norm, the joining of jagged tensors, and the example. The crates' tests cover the kernels."""

import codecs
import importlib.util
import os
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fbgemm_gpu.experimental.hstu import HSTULayer, concat_2D_jagged, gated_norm, split_2D_jagged
from torch.nn.functional import group_norm, layer_norm, linear, silu
from torch.testing import assert_close

LENGTHS = [5, 0, 19, 8]
EXAMPLE = Path(__file__).parents[1] / "examples/hstu_next_item.py"
needs_torchrec = pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")


def offsets_of(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0)


def draw(*shape, device):
    return torch.randn(*shape, device=device, requires_grad=True)


def with_gradients(output, inputs):
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return output, *torch.autograd.grad(output, inputs, seed.to(output))


def make_layer(device, **options):
    layer = HSTULayer(24, 2, 8, 16, max_seq_len=7, device=device, **options)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return layer


def plain_layer(layer, x, lengths, targets=None):
    """In FP64. Tokens after the last sequence attend to nothing."""
    x = x.double()
    p = {name: parameter.double() for name, parameter in layer.named_parameters()}
    normed = layer_norm(x, [24], p["input_norm_weight"], p["input_norm_bias"], layer.eps)
    u, v, q, k = linear(normed, p["uvqk.weight"], p["uvqk.bias"]).split([32, 32, 16, 16], 1)
    same = torch.block_diag(*(torch.ones(n, n) for n in lengths), torch.zeros(2 * [len(x) - sum(lengths)]))
    mask = same.tril() if layer.causal else same
    for end, count in zip(torch.tensor(lengths).cumsum(0), targets or [], strict=False):
        mask[end - count : end, end - count : end] = torch.eye(count)
    scores = torch.einsum("ihd,jhd->hij", q.unflatten(1, (2, 8)), k.unflatten(1, (2, 8)))
    weights = silu(scores / 8**0.5) * mask.to(x) / 7
    a = torch.einsum("hij,jhd->ihd", weights, v.unflatten(1, (2, 16))).flatten(1)
    y = silu(u) * group_norm(a, 2 if layer.group_norm else 1, p["output_norm_weight"], p["output_norm_bias"], layer.eps)
    return x + linear(torch.cat([silu(u), a, y], 1) if layer.concat else y, p["output.weight"])


def assert_near(found, expected, tolerance):
    """In norm, since each element is a long sum."""
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


@pytest.mark.parametrize(
    ("options", "targets"), [({}, [2, 0, 3, 1]), ({"group_norm": True, "concat": False, "causal": False}, None)]
)
def test_the_layer_equals_plain_pytorch(options, targets, device):
    layer = make_layer(device, eps=1e-3, **options)
    x = draw(sum(LENGTHS) + 3, 24, device=device)
    inputs = [x, *layer.parameters()]
    found = layer(x, offsets_of(LENGTHS, device), targets and torch.tensor(targets, device=device))
    assert_near(with_gradients(found, inputs), with_gradients(plain_layer(layer, x, LENGTHS, targets), inputs), 1e-5)


def test_the_layer_follows_autocast(device):
    # A first token's attention can be next to zero, and with a tiny epsilon the norm would magnify its rounding.
    layer = make_layer(device, eps=1e-2)
    x = draw(sum(LENGTHS), 24, device=device)
    inputs = [x, *layer.parameters()]
    with torch.autocast(device, torch.bfloat16):
        found = layer(x, offsets_of(LENGTHS, device))
    expected = plain_layer(layer, x, LENGTHS)
    assert found.dtype == torch.float32 and (found - expected).norm() > 1e-4 * expected.norm()
    # A gradient passes through about sixteen roundings, whose errors add up in squares.
    assert_near(with_gradients(found, inputs), with_gradients(expected, inputs), 4 * 2**-8)


def test_the_result_keeps_a_type_other_than_autocasts(device):
    x = torch.randn(32, 24, device=device).half()
    with torch.autocast(device, torch.bfloat16):
        assert make_layer(device)(x, offsets_of(LENGTHS, device)).dtype == torch.float16


def test_compiled_and_exported_layers_take_other_lengths(device):
    layer = make_layer(device, dropout=0.3)
    backend = "inductor" if os.environ.get("FBGEMM_RS_FULL") else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 2
    exported = torch.export.export(
        layer, (draw(32, 24, device=device), offsets_of(LENGTHS, device)), dynamic_shapes=sizes
    )
    for lengths in (LENGTHS, [3, 40]):
        x = draw(sum(lengths), 24, device=device)
        results = []
        for program in (layer, compiled, exported.module()):
            torch.manual_seed(1)
            with torch._inductor.config.patch(fallback_random=True):
                results.append(with_gradients(program(x, offsets_of(lengths, device)), [x, *program.parameters()]))
        assert_near(results[1], results[0], 1e-6)
        assert_near(results[2][:2], results[0][:2], 1e-6)


def test_dropout_follows_the_seed_and_the_mode(device):
    layer = make_layer(device, dropout=0.5)
    x = draw(sum(LENGTHS), 24, device=device)
    offsets = offsets_of(LENGTHS, device)

    def two_steps(seed):
        torch.manual_seed(seed)
        return [with_gradients(layer(x, offsets), [x, *layer.parameters()]) for _ in range(2)]

    first, second = two_steps(3)
    assert_close(two_steps(3), [first, second], rtol=0, atol=0)
    assert not torch.equal(first[0], second[0]) and not torch.equal(first[0], two_steps(4)[0][0])
    torch.manual_seed(3)
    recomputed = torch.utils.checkpoint.checkpoint(layer, x, offsets, use_reentrant=False)
    assert_close(with_gradients(recomputed, [x, *layer.parameters()]), first, rtol=0, atol=0)
    assert_near([layer.eval()(x, offsets)], [plain_layer(layer, x, LENGTHS)], 1e-5)


def test_a_partly_frozen_layer_refuses_second_derivatives():
    layer = make_layer("cpu")
    layer.output.requires_grad_(False)
    output = layer(torch.randn(32, 24), offsets_of(LENGTHS, "cpu"))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(output.sum(), layer.uvqk.weight, create_graph=True)


def test_each_replay_of_a_graph_drops_other_elements(gpu):
    layer = make_layer(gpu, dropout=0.5).bfloat16()
    x = torch.randn(sum(LENGTHS), 24, device=gpu).bfloat16().requires_grad_()
    offsets = offsets_of(LENGTHS, gpu)

    def step():
        output = layer(x, offsets)
        return output.detach(), *torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    offsets.copy_(offsets_of([9, 9, 0, 4], gpu))
    torch.manual_seed(3)
    expected = [step(), step()]
    assert not torch.equal(expected[0][0], expected[1][0])
    torch.manual_seed(3)
    for due in expected:
        graph.replay()
        assert_close(results, due, rtol=0, atol=0)


def test_the_fused_norm_equals_plain_pytorch(device):
    inputs = both, weight, bias = draw(9, 48, device=device), draw(3, device=device), draw(24, device=device)
    values, gate = both.chunk(2, 1)
    found = gated_norm(values, gate, weight, bias, groups=3, eps=1e-5, concat=True, dropout=0.25)
    normed = group_norm(values, 3, weight.repeat_interleave(8), bias)
    expected = torch.cat([silu(gate), values, silu(gate) * normed], 1) * (found != 0) / 0.75
    assert 0.15 < (found == 0).float().mean() < 0.35
    assert_near(with_gradients(found, inputs), with_gradients(expected, inputs), 1e-5)


def test_a_single_group_may_have_one_weight(device):
    inputs = values, weight, bias = draw(9, 24, device=device), draw(1, device=device), draw(1, device=device)
    expected = layer_norm(values, [24], eps=1e-6) * weight + bias
    assert_near(with_gradients(gated_norm(values, None, weight, bias), inputs), with_gradients(expected, inputs), 1e-5)


@pytest.mark.parametrize("right_lengths", [[1, 4, 0, 2], [2] * 4])
def test_joining_and_splitting_have_gradients(right_lengths, device):
    inputs = left, right = draw(sum(LENGTHS), 3, device=device), draw(sum(right_lengths), 3, device=device)
    sides = {"offsets_left": offsets_of(LENGTHS, device)}
    sides |= {"max_len_right": 2} if right_lengths[0] == 2 else {"offsets_right": offsets_of(right_lengths, device)}
    pairs = zip(left.split(LENGTHS), right.split(right_lengths), strict=True)
    expected = torch.cat([part for pair in pairs for part in pair])
    assert_close(with_gradients(concat_2D_jagged(None, left, right, **sides), inputs), with_gradients(expected, inputs))

    def round_trip(left, right):
        return split_2D_jagged(None, 2 * concat_2D_jagged(None, left, right, **sides), len(left), **sides)[1]

    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(with_gradients(compiled(left, right), inputs), with_gradients(2 * right + 0 * left.sum(), inputs))
    assert_close(split_2D_jagged(None, expected, **sides), inputs)


def test_two_dense_sides_join_as_torch_does(device):
    left, right = torch.randn(4, 3, 5, device=device), torch.randn(4, 2, 5, device=device).half()
    joined = concat_2D_jagged(5, left.flatten(0, 1), right.flatten(0, 1), 3, 2)
    assert_close(joined, torch.cat([left, right], 1).flatten(0, 1))
    parts = split_2D_jagged(5, joined, max_len_left=3, max_len_right=2)
    assert_close(parts, (left.flatten(0, 1), right.flatten(0, 1).float()))


class Split(torch.nn.Module):
    def forward(self, values, offsets_left, offsets_right):
        return split_2D_jagged(None, values, offsets_left=offsets_left, offsets_right=offsets_right)


def test_an_exported_split_reads_its_totals_from_the_offsets():
    values = torch.arange(6.0)[:, None]
    exported = torch.export.export(Split(), (values, offsets_of([1, 2], "cpu"), offsets_of([3, 0], "cpu")))
    left, right = exported.module()(values, offsets_of([2, 2], "cpu"), offsets_of([1, 1], "cpu"))
    assert_close((left, right), (values[[0, 1, 3, 4]], values[[2, 5]]))


def test_bad_arguments_are_named(device, strict):
    layer = make_layer(device)
    x = draw(32, 24, device=device)
    offsets = offsets_of(LENGTHS, device)
    wrong = {
        r"`x` must be of shape \[tokens, 24\]": lambda: layer(x[None], offsets),
        r"`seq_offsets\[4\]` must be at most 30, but is 32": lambda: layer(x[:30], offsets),
        "`dropout` must be from 0 to 1, but is 2": lambda: make_layer(device, dropout=2),
        "`dropout` must be from 0 to 1, but is -0.5": lambda: gated_norm(x, x, x[0], x[0], dropout=-0.5),
        "`attention_dim` must be from 1 to 256, but is 300": lambda: HSTULayer(24, 2, 300, max_seq_len=7),
        "`contextual_seq_len` must be 0, or positive": lambda: make_layer(device, causal=False, contextual_seq_len=2),
        "4 in all, but has 32": lambda: concat_2D_jagged(None, x, x, max_len_right=1, offsets_left=offsets),
        r"must have 30 \+ 4 rows": lambda: split_2D_jagged(None, x, 30, max_len_right=1, offsets_left=offsets),
    }
    for message, call in wrong.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()


def ratings():
    """Each user walks through the movies from a random start, and now and then jumps."""
    rng = random.Random(0)
    lines = []
    for user in range(40):
        movie = rng.randrange(150)
        for time in range(rng.randrange(3, 50)):
            movie = (movie + 1) % 150 if rng.random() < 0.9 else rng.randrange(150)
            lines.append(f"{user},{7 * movie},4.0,{time}")
    rng.shuffle(lines)
    return "\n".join(["userId,movieId,rating,timestamp", *lines, ""])


@needs_torchrec
def test_the_example_beats_the_most_popular_movies(device, tmp_path):
    (tmp_path / "ratings.csv").write_text(ratings())
    sizes = ["--dim=16", "--layers=1", "--negatives=32", "--batch-size=8", "--epochs=6", "--table-learning-rate=0.03"]
    done = subprocess.run(
        [
            sys.executable,
            Path(__file__).with_name("process_groups.py"),
            EXAMPLE,
            tmp_path / "ratings.csv",
            f"--device={device}",
            *sizes,
        ],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    of_model, of_popular = map(float, re.search(r"HSTU (\S+), most popular (\S+)", done.stdout).groups())
    assert of_model > 0.5 and of_popular < 0.2, done.stdout


@needs_torchrec
def test_the_example_reads_a_file_that_a_spreadsheet_has_saved(tmp_path):
    read_histories = runpy.run_path(str(EXAMPLE))["read_histories"]

    def read(content):
        (tmp_path / "ratings.csv").write_bytes(content)
        return read_histories(tmp_path / "ratings.csv")

    quoted = re.sub(r"[^,\n]+", r'"\g<0>"', ratings()).replace("\n", "\r\n") + "\r\n"
    assert_close(read(codecs.BOM_UTF8 + quoted.encode()), read(ratings().encode()))
    with pytest.raises(ValueError, match="with commas"):
        read(ratings().replace(",", ";").encode())
