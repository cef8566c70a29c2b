"""Whole mixtures of experts, against a loop over the tokens in `f64`. Ranks are threads, under Gloo."""

import copy
import datetime
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm import quantize_fp8_row
from fbgemm_gpu.experimental.gen_ai.moe.layers import BaselineMoE, MetaShufflingMoE, MoEArgs

DIM, HIDDEN, EXPERTS = 64, 128, 4
#: BF16 rounds about six times in a row. FP8 rounds both operands of three GEMMs to 3 bits of mantissa.
ERRORS = {"bf16": 0.015, "fp8": 0.09}


@pytest.fixture(autouse=True)
def in_bf16():
    torch.set_default_dtype(torch.bfloat16)
    yield
    torch.set_default_dtype(torch.float32)


def draw_weights():
    inner, outer = (EXPERTS, DIM, HIDDEN), (EXPERTS, HIDDEN, DIM)
    shapes = {"moe_w_in_eDF": inner, "moe_w_swiglu_eDF": inner, "moe_w_out_eFD": outer, "router_DE": (DIM, EXPERTS)}
    shapes |= {"w_in_shared_FD": (HIDDEN, DIM), "w_swiglu_FD": (HIDDEN, DIM), "w_out_shared_DF": (DIM, HIDDEN)}
    weights = {name: torch.randn(shape) / 8 for name, shape in shapes.items()}
    # The scores are the first elements of a token, so no device rounds them in its own way.
    return weights | {"router_DE": torch.eye(DIM, EXPERTS)}


def draw_tokens(count):
    tokens = torch.randn(1, count, DIM)
    tokens[0, :, :EXPERTS] = torch.rand(count, EXPERTS, dtype=torch.float32).argsort() - 1
    return tokens


def reference(weights, tokens, top_k):
    w = {name: weight.double() for name, weight in weights.items()}

    def swiglu(x, first, gate, second):
        return (torch.nn.functional.silu(x @ first) * (x @ gate)) @ second

    def mix(x):
        result = swiglu(x, w["w_in_shared_FD"].T, w["w_swiglu_FD"].T, w["w_out_shared_DF"].T)
        for score, e in zip(*torch.sigmoid(x @ w["router_DE"]).topk(top_k), strict=True):
            result += swiglu(score * x, w["moe_w_in_eDF"][e], w["moe_w_swiglu_eDF"][e], w["moe_w_out_eFD"][e])
        return result

    return torch.stack([mix(x) for x in tokens[0].double()])[None]


def make(kind, weights, precision, top_k=1, ep_group=None, mp_group=None, dedup=False, only="", dtype=None):
    """FP8 is `only` for the weights whose names start so, and their codes are then converted to `dtype`."""
    (ep_rank, ep_size), (mp_rank, mp_size) = ((g.rank(), g.size()) if g else (0, 1) for g in (ep_group, mp_group))

    def method(name):
        own = weights[name]
        if name == "router_DE":
            return lambda empty: own
        is_routed = name.startswith("moe")
        own = own.chunk(ep_size)[ep_rank] if is_routed else own
        own = own.chunk(mp_size, -1 if name.endswith("F") else -2)[mp_rank]
        if precision == "bf16" or not name.startswith(only):
            return lambda empty: own
        codes, scales = quantize_fp8_row(own.mT if is_routed else own)
        codes = codes.float().to(dtype or codes.dtype)
        return lambda empty: (codes.mT if is_routed else codes, scales)

    arguments = MoEArgs(precision, DIM, HIDDEN, EXPERTS, top_k, mp_size, ep_size, None, True, dedup)
    return kind(ep_group, mp_group, arguments).build({name: method(name) for name in weights})


def assert_near(found, expected, precision):
    assert found.shape == expected.shape
    assert (found.cpu().double() - expected).norm() < ERRORS[precision] * expected.norm()


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize(("kind", "top_k"), [(BaselineMoE, 2), (MetaShufflingMoE, 1), (MetaShufflingMoE, 2)])
def test_one_rank(kind, top_k, precision, device, strict):
    weights, tokens = draw_weights(), draw_tokens(21)
    layer = make(kind, weights, precision, top_k).to(device)
    assert_near(layer(tokens.to(device), False), reference(weights, tokens, top_k), precision)
    assert layer(tokens[:, :0].to(device), True).shape == (1, 0, DIM)


@pytest.mark.parametrize(
    ("only", "dtype"),
    [
        ("moe_w_out", None),
        (("moe_w_in", "moe_w_swiglu"), None),
        ("w_out", None),
        ("moe", torch.float8_e5m2),
        ("moe", torch.bfloat16),
    ],
)
def test_each_weight_with_scales_is_scaled(only, dtype, device):
    weights, tokens = draw_weights(), draw_tokens(21)
    layer = make(MetaShufflingMoE, weights, "fp8", only=only, dtype=dtype).to(device)
    assert_near(layer(tokens.to(device), True), reference(weights, tokens, 1), "fp8")


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
@pytest.mark.parametrize("only", ["", "moe"])
def test_fp8_experts_answer_in_the_tokens_type(only, dtype, device):
    weights, tokens = draw_weights(), draw_tokens(21)
    found = make(MetaShufflingMoE, weights, "fp8", only=only).to(device, dtype)(tokens.to(device, dtype), True)
    assert found.dtype == dtype
    assert_near(found, reference(weights, tokens, 1), "fp8")


@pytest.mark.parametrize(
    ("kind", "precision", "static", "dedup"),
    [
        (BaselineMoE, "bf16", True, False),
        (MetaShufflingMoE, "bf16", True, False),
        (MetaShufflingMoE, "bf16", False, True),
        (MetaShufflingMoE, "fp8", False, False),
        (MetaShufflingMoE, "fp8", True, True),
    ],
)
def test_two_by_two_ranks(kind, precision, static, dedup, device):
    weights, tokens = draw_weights(), [draw_tokens(9), draw_tokens(9 if static else 2)]
    store = dist.HashStore()

    def group(name, rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = datetime.timedelta(seconds=120)
        return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, 2, options)

    def run(ep_rank, mp_rank):
        groups = group(f"experts{mp_rank}", ep_rank), group(f"model{ep_rank}", mp_rank)
        layer = make(kind, weights, precision, 2, *groups, dedup).to(device)
        return layer(tokens[ep_rank].to(device), static).double(), groups

    with ThreadPoolExecutor(4) as threads:
        terms = [term for term, _ in list(threads.map(run, [0, 0, 1, 1], [0, 1, 0, 1]))]
    assert_near(terms[0] + terms[1], reference(weights, tokens[0], 2), precision)
    assert_near(terms[2] + terms[3], reference(weights, tokens[1], 2), precision)


def test_scales_stay_with_their_weights(tmp_path):
    layer, tokens = make(MetaShufflingMoE, draw_weights(), "fp8"), draw_tokens(5)
    torch.save(layer, tmp_path / "layer.pt")
    copies = [
        copy.deepcopy(layer),
        torch.load(tmp_path / "layer.pt", weights_only=False),
        copy.deepcopy(layer).bfloat16(),
    ]
    for assign in (False, True):
        copies.append(make(MetaShufflingMoE, draw_weights(), "fp8"))
        copies[-1].load_state_dict(layer.state_dict(), assign=assign)
    assert all(each(tokens, False).equal(layer(tokens, False)) for each in copies)
    with pytest.raises(RuntimeError, match=r'Missing key.*"routed_experts._w13_scales"'):
        layer.load_state_dict({key: value for key, value in layer.state_dict().items() if "scales" not in key})


def test_a_graph_replays_with_new_tokens(gpu):
    weights, tokens = draw_weights(), draw_tokens(21)
    layer, given = make(MetaShufflingMoE, weights, "fp8").to(gpu), draw_tokens(21).to(gpu)
    layer(given, True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(given, True)
    given.copy_(tokens)
    graph.replay()
    assert_near(result, reference(weights, tokens, 1), "fp8")
