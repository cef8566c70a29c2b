"""The GenAI operators and the functions around them. `test_operators.py` has what holds for every operator."""

import os
import runpy
from pathlib import Path

import genai_calls
import operators
import pytest
import torch
from cases import attention, genai, kv_cache
from cases.genai import BF16, E8M0, FP8, HELPERS, ints, normal
from fbgemm_gpu.experimental.gemm.triton_gemm import fp4_quantize, fp8_gemm
from fbgemm_gpu.experimental.gen_ai import moe, quantize

ops = torch.ops.fbgemm
CASES = genai.CASES + attention.CASES + kv_cache.CASES
SHARED = [case for case in CASES + HELPERS if case.distance is not None]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name.rpartition(".")[2])


def assert_near(found, expected, distance):
    found, expected = found.cpu().double(), expected.cpu().double()
    assert found.shape == expected.shape
    assert (found - expected).norm() <= distance * expected.norm()


def assert_alike(case, found, expected):
    for ours, theirs in zip(case.defined(found), case.defined(expected), strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, 0.005 if case.distance is None else case.distance)


@pytest.fixture(scope="module")
def peer(on_peer):
    folder = os.environ.get("FBGEMM_RS_GENAI_PEER")
    if not folder or not torch.cuda.is_available():
        pytest.skip("this needs a GPU, and FBGEMM_RS_GENAI_PEER to name a folder with FBGEMM's GenAI build 1.6.0")
    calls, names = {case.name: case.call("cuda") for case in SHARED}, [case.operator for case in CASES]
    return on_peer("evaluate_all", calls, names, script="genai_calls.py", folder=folder)


@each(SHARED)
def test_agrees_with_the_peer(case, peer, strict):
    theirs = peer[0][case.name]
    assert not isinstance(theirs, str), theirs
    assert_alike(case, genai_calls.evaluate(*case.call("cuda")), theirs)


def test_schemas_equal_the_peers(peer):
    # FBGEMM declares one result for this one, and returns two. For the scatters it declares a result of `None`.
    wrong = {"gather_scale_quant_dense_tokens", "scatter_add_dense_tokens", "scatter_add_padded_tokens"}
    for name, (arguments, results) in operators.schemas(peer[1]).items():
        if name in ("gqa_attn_splitk", "mqa_attn"):
            assert [arguments.pop()[0] for _ in range(2)] == ["page_size", "block_tables"]
        assert arguments == peer[1][name][0] and (name in wrong or results == peer[1][name][1]), name


@each(CASES + HELPERS)
def test_a_gpu_agrees_with_the_cpu(case, gpu, strict):
    assert_alike(case, genai_calls.evaluate(*case.call(gpu)), genai_calls.evaluate(*case.call("cpu")))


@each(HELPERS)
def test_helpers_give_the_same_shapes_on_the_meta_device(case):
    name, arguments, keywords = case.call("meta")
    module, _, function = name.rpartition(".")
    traced = getattr(__import__(module, fromlist=[function]), function)(*arguments, **keywords)
    kinds = [
        [(t.shape, t.dtype) for t in r] for r in (operators.tensors(traced), genai_calls.evaluate(*case.call("cpu")))
    ]
    assert kinds[0] == kinds[1]


def int4_rowwise(x, w):
    codes, scales, zeros = quantize.int4_row_quantize_zp(w)
    return ops.bf16i4bf16_rowwise(x, quantize.pack_int4(codes), scales, zeros)


def int4_shuffled(x, w):
    codes, numbers = quantize.quantize_int4_preshuffle(w, dtype="bf16")
    return ops.bf16i4bf16_shuffled(x, codes, *numbers)


def int4_for_fp8(x, w):
    (xq, x_scale), (wq, (tables, w_scale)) = ops.quantize_fp8_per_row(x), quantize.quantize_int4_preshuffle(w)
    return ops.f8i4bf16_shuffled(xq, wq, x_scale, w_scale, tables)


def int8(x, w):
    (xq, x_scale), (wq, w_scale) = map(ops.per_tensor_dynamic_quantize_i8, (x, w))
    return ops.i8i8bf16_dynamic(xq, wq, x_scale.float() * w_scale)


def fp8_rows(x, w):
    (xq, x_scale), (wq, w_scale) = map(fp8_gemm.quantize_fp8_row, (x, w))
    return fp8_gemm.matmul_fp8_row(xq, wq, x_scale, w_scale)


def fp8_blocks(x, w):
    (xq, x_scale), (wq, w_scale) = fp8_gemm.quantize_fp8_block(x, 16, 64), fp8_gemm.quantize_fp8_block(w, 32, 64)
    return fp8_gemm.matmul_fp8_block(xq, wq, x_scale, w_scale, 16, 32, 64)


def fp8_groups(x, w):
    sizes = torch.tensor([7, 0, len(x) - 7], device=x.device)
    xq, x_scale = fp8_gemm.quantize_fp8_group(x, m_sizes=sizes)
    wq, w_scale = fp8_gemm.quantize_fp8_block(w, 128, 128, k_major=False)
    return ops.f8f8bf16_groupwise_grouped(xq, wq.expand(3, -1, -1), x_scale, w_scale.expand(3, -1, -1), sizes)


def mxfp4(x, w):
    (xq, x_scale), (wq, w_scale) = map(fp4_quantize.triton_quantize_mx4_unpack, (x, w))
    return ops.f4f4bf16(xq, wq, x_scale, w_scale)


def nvfp4(x, w):
    factors = [448 * 6 / tensor.abs().max().float() for tensor in (x, w)]
    (xq, x_scale), (wq, w_scale) = map(quantize.scale_nvfp4_quant, (x, w), factors)
    return ops.f4f4bf16(xq, wq, x_scale, w_scale, global_scale=1 / (factors[0] * factors[1]))


def mxfp4_by_columns(x, w):
    def parts(tensor):
        codes, scales = zip(*map(fp4_quantize.triton_quantize_mx4_unpack, tensor.split([96, 160], 1)), strict=True)
        return torch.cat(codes, 1), torch.cat([scale.flatten() for scale in scales]).view(E8M0)

    (xq, x_scale), (wq, w_scale) = parts(x), parts(w)
    return ops.f4f4bf16_grouped_mm(xq, wq.T, x_scale, w_scale, ints(96, 256).to(x.device)).sum(0)


def weight_gradient(x, w):
    return ops.bf16bf16bf16_grouped_wgrad(x.T, w.T, torch.tensor([100, 0, 156], device=x.device)).sum(0)


def scattered(x, w):
    sizes, order = ints(9, len(x) - 9).to(x.device), torch.arange(len(x), device=x.device).flip(0)
    target = x.new_zeros(len(x), len(w))
    return moe.grouped_gemm(x.flip(0), w.repeat(2, 1), sizes, _output_tensor=target, _scatter_add_indices=order)


#: Each way from weights and activations to their product, and its error.
ROUTES = {
    **dict.fromkeys([weight_gradient, scattered], 0.005),
    **dict.fromkeys([int8, fp8_rows, fp8_blocks, fp8_groups], 0.045),
    **dict.fromkeys([int4_rowwise, int4_shuffled, int4_for_fp8, nvfp4], 0.15),
    **dict.fromkeys([mxfp4, mxfp4_by_columns], 0.2),
}


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.__name__)
def test_a_quantized_product_is_near_the_exact_one(route, device):
    x, w = normal(40, 256) * torch.linspace(0.5, 2, 40)[:, None].to(BF16), normal(160, 256) / 8
    assert_near(route(x.to(device), w.to(device)), x.double() @ w.double().T, ROUTES[route])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, BF16, torch.float16, torch.float64])
def test_a_bound_may_have_any_type(dtype, device):
    x, exact = normal(4, 256).to(device) * 9, torch.tensor([12.0], device=device)
    picks = [ints(0, 3).to(device), ints(1, 0).to(device), x[:, :2]]
    for quantizer in [
        lambda bound: ops.quantize_fp8_per_row(x, scale_ub=bound),
        lambda bound: fp8_gemm.quantize_fp8_block(x, 2, 64, bound),
        lambda bound: moe.silu_mul_quant(x, x, bound),
        lambda bound: moe.gather_scale_quant_dense_tokens(x, *picks, bound),
    ]:
        torch.testing.assert_close(quantizer(exact.to(dtype)), quantizer(exact), rtol=0, atol=0)
        assert quantizer(exact)[1].max().item() == pytest.approx(12 / 448)
    torch.testing.assert_close(fp8_gemm.quantize_fp8_row(x, 12), fp8_gemm.quantize_fp8_row(x, exact), rtol=0, atol=0)


@pytest.mark.parametrize("traced", [False, True])
def test_an_output_may_be_flat_or_empty(traced, device):
    x, w, sizes = normal(8, 64).to(device), normal(3, 16, 64).to(device), genai.sizes().to(device)

    def into(operator, output, *operands):
        def call():
            return operator(*operands, output)

        return (torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=False) if traced else call)()

    for output in (x.new_empty(8 * 16), x.new_empty(8 * 16, 2)[:, 1]):
        result = into(ops.bf16bf16bf16_grouped_stacked, output, x, w, sizes)
        assert result.equal(ops.bf16bf16bf16_grouped_stacked(x, w, sizes)) and result.flatten().equal(output)
    assert into(ops.bf16bf16bf16_grouped_stacked, x.new_empty(0), x[:0], w, 0 * sizes).shape == (0, 16)
    zeros = into(ops.bf16bf16bf16_grouped_wgrad, x.new_ones(3 * 16 * 64), x[:0, :16], x[:0], 0 * sizes)
    assert zeros.shape == (3, 16, 64) and not zeros.any()
    xq, wq, x_scale, w_scale = (tensor.to(device) for tensor in genai.rowwise())
    into(ops.f8f8bf16_rowwise_out, x.new_empty(0), xq[:0], wq, x_scale[:0], w_scale)
    with pytest.raises(RuntimeError, match=r"`output` must .*\[8, 16\]"):
        ops.bf16bf16bf16_grouped_stacked(x, w, sizes, x.new_empty(0))


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [((2, 16, 4, 5, 6), (8, 16, 2, 3, 3)), ((1, 3, 1, 7, 3), (4, 3, 1, 3, 3)), ((1, 16, 1, 2, 1), (8, 16, 1, 1, 1))],
)
def test_a_convolution_takes_the_channels_first_or_last(x_shape, w_shape, device):
    x, w = (genai.fp8(*shape).to(device, memory_format=torch.channels_last_3d) for shape in (x_shape, w_shape))
    options = torch.tensor([0.5], device=device), [0, 1, 2], [1, 2, 1], [1, 1, 2]
    expected = torch.nn.functional.conv3d(x.double(), w.double(), None, [1, 2, 1], [0, 1, 2], [1, 1, 2]) / 2
    first = ops.f8f8bf16_conv(x, w, *options)
    assert first.is_contiguous(memory_format=torch.channels_last_3d)
    assert_near(first, expected, 2**-8)
    assert ops.f8f8bf16_conv(x.movedim(1, 4), w.movedim(1, 4), *options).equal(first.movedim(1, 4))
    torch.library.opcheck(ops.f8f8bf16_conv.default, (x, w, *options), test_utils="test_faketensor")


def test_packed_rows_come_back(device):
    x = normal(2, 5, 30).to(device)
    packed = fp8_gemm.quantize_fp8_packed_row_raw(x)
    assert packed.shape == (2, 5, 34) and packed.dtype == FP8
    assert fp8_gemm.dequantize_fp8_packed_row(packed).equal(fp8_gemm.dequantize_fp8_row(*fp8_gemm.quantize_fp8_row(x)))


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_a_slice_of_shuffled_weights_is_the_shuffle_of_their_slice(kind):
    codes, dtype = torch.randint(-128, 128, (64, 64), dtype=torch.int8), FP8 if kind == "fp8" else BF16

    def shuffled(codes):
        return ops.preshuffle_i4(codes, torch.ones(1, len(codes), dtype=dtype))[0]

    assert quantize.shuffle_slice(shuffled(codes), 0, 16, 32, kind).equal(shuffled(codes[16:48]))
    assert quantize.shuffle_slice(shuffled(codes), 1, 32, 64, kind).equal(shuffled(codes[:, 16:48]))


def test_stochastic_rounding_follows_torchs_seed(device):
    x = normal(4, 256).to(device)

    def draw(seed):
        torch.manual_seed(seed)
        return ops.quantize_fp8_per_row(x, stochastic_rounding=True)[0].float()

    assert draw(1).equal(draw(1)) and not draw(1).equal(draw(2))


def test_deterministic_mode_rounds_each_sum_once(device):
    # One at a time, BF16 would stop counting at 256.
    target, source = torch.zeros(2, 512, dtype=BF16, device=device), torch.ones(4096, 512, dtype=BF16, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        ops.scatter_add_along_first_dim(target, source, torch.arange(4096, device=device) % 2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert target.eq(2048).all()


def test_errors_name_the_operator(device, strict):
    x, w, bad = normal(8, 64).to(device), normal(2, 16, 64).to(device), ints(3, 9).to(device)
    with pytest.raises(RuntimeError, match=r"bf16bf16bf16_grouped_stacked: `sizes\[1\]` must be at most 5, but is 9"):
        ops.bf16bf16bf16_grouped_stacked(x, w, bad)
    with pytest.raises(RuntimeError, match=r"scatter_add_along_first_dim: `indices\[1\]` .* below 8, but is 9"):
        ops.scatter_add_along_first_dim(x, x[:2].clone(), bad)
    with pytest.raises(RuntimeError, match="`Src` overlaps `Dst` in memory"):
        ops.scatter_add_along_first_dim(x, x[:2], bad)
    with pytest.raises(RuntimeError, match="per_tensor_quantize_i8: `scale`"):
        ops.per_tensor_quantize_i8(x, 0.0)


def test_a_graph_replays_with_new_routes(gpu):
    x, w, scores = normal(64, 256).to(gpu), normal(4, 256, 256).to(gpu), torch.randn(64, 4, device=gpu)
    wq, w_scale = ops.quantize_fp8_per_row(w)

    def layer():
        counts, experts, tokens = moe.index_shuffling(scores)
        xq, x_scale = moe.gather_scale_quant_dense_tokens(x, tokens, experts, scores)
        result = x.clone()
        moe.scatter_add_dense_tokens(
            result, ops.f8f8bf16_rowwise_grouped_stacked(xq, wq, x_scale, w_scale, counts[:4]), tokens
        )
        return result

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer()
    scores.normal_()
    graph.replay()
    best, experts = scores.max(1)
    assert_near(result, x + best[:, None] * (w[experts].double() @ x.double()[..., None])[..., 0], 0.05)


@pytest.mark.parametrize(("kind", "error"), [("Fp8Linear", 0.06), ("Int4Linear", 0.12)])
def test_the_examples_layers_follow_the_originals(kind, error):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "quantize_language_model.py"))
    model, x = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.Linear(64, 24, False)), torch.randn(2, 9, 128)
    expected = model(x)
    example["replace_linear_layers"](model, example[kind])
    assert all(isinstance(layer, example[kind]) for layer in model)
    with torch.no_grad():
        assert_near(model(x), expected, error)


@pytest.mark.parametrize("graph", [False, True])
def test_attention_sees_what_the_previous_kernel_wrote(gpu, graph):
    queries, keys, values = (
        t.to(gpu) for t in (normal(5, 1, 8, 128), normal(5, 4096, 1, 128), normal(5, 4096, 1, 128))
    )
    steps, positions = torch.randint(-1, 4096, (20, 5), device=gpu), torch.zeros(5, dtype=torch.int64, device=gpu)

    def attend(step):
        return ops.mqa_attn(queries, keys, values, torch.add(step, 0, out=positions), 0.1)

    expected = torch.stack([attend(step).cpu() for step in steps])
    if graph:
        with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
            found = [attend(step) for step in steps]
        recorded.replay()
    else:
        found = [attend(step) for step in steps]
    assert torch.equal(torch.stack(found).cpu(), expected)
