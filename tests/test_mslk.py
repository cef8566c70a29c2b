"""The companion `mslk`, and the operators under `torch.ops.triton`."""

import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import operators
import pytest
import torch
from cases import genai
from cases.genai import E8M0, FP8, fp8, normal, rowwise, scales
from fbgemm_gpu.experimental.gemm.triton_gemm import fp4_quantize, fp8_gemm

COMPANION = Path(__file__).parents[1] / "companion/mslk"


@pytest.fixture(scope="module", autouse=True)
def mslk():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(COMPANION)
        package = importlib.import_module("mslk")
    for module in pkgutil.walk_packages(package.__path__, "mslk."):
        importlib.import_module(module.name)
    return package


def assert_near(found, expected, distance):
    assert found.shape == expected.shape
    assert (found.cpu().double() - expected.cpu()).norm() <= distance * expected.norm()


def test_each_operator_gives_what_its_namesake_does(device, strict):
    names = {name.removeprefix("mslk::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("mslk::")}
    cases = {case.operator: case for case in reversed(genai.CASES)}
    assert names - cases.keys() == {"bf16x9_gemm"}
    for name in sorted(names & cases.keys()):
        outcomes = []
        for namespace in (torch.ops.mslk, torch.ops.fbgemm):
            _, arguments, keywords = cases[name].call(device)
            tensors = operators.tensors([getattr(namespace, name)(*arguments, **keywords), arguments])
            outcomes.append(
                [(t.shape, t.dtype, t.flatten().view(torch.uint8).cpu().numpy().tobytes()) for t in tensors]
            )
        assert outcomes[0] == outcomes[1], name


def test_a_compiled_graph_keeps_the_writes(device):
    def layer(x, w, w_scale, output):
        xq, x_scale = torch.ops.triton.quantize_fp8_row(x, scale_ub=None)
        torch.ops.mslk.f8f8bf16_rowwise_out(xq, w, x_scale, w_scale, output)
        return torch.ops.mslk.f8f8bf16_rowwise(xq, w, x_scale, w_scale, use_fast_accum=True)

    x, w, w_scale, output = (t.to(device) for t in (normal(2, 5, 64), fp8(16, 64), scales(16), normal(2, 5, 16)))
    result = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, w, w_scale, output)
    assert result.equal(output)
    assert_near(result, x.double() @ (w.double() * w_scale[:, None]).T, 0.04)


def test_tritons_names_call_the_functions(mslk, device):
    quantizers = mslk.quantize.triton.fp8_quantize
    x = normal(2, 3, 40)
    for function, arguments in [
        (quantizers.quantize_fp8_row, (x, torch.tensor([1]), None, True, None, 16)),
        (quantizers.quantize_fp8_tensor, (x.transpose(0, 2),)),
        (quantizers.quantize_fp8_block, (x[0], 2, 16)),
        (fp8_gemm.quantize_fp8_packed_row, (x,)),
        (fp8_gemm.quantize_fp8_packed_row_raw, (x,)),
        (fp8_gemm.matmul_fp8_row, rowwise()),
        (fp8_gemm.matmul_fp8_block, genai.blocks()),
    ]:
        operator = getattr(torch.ops.triton, function.__name__)
        arguments = [each.to(device) if isinstance(each, torch.Tensor) else each for each in arguments]
        torch.testing.assert_close(operator(*arguments), function(*arguments), rtol=0, atol=0)
        torch.library.opcheck(operator.default, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize(("options", "least"), [({}, 1 / 512), ({"eps_opt": None}, 1e-12), ({"eps_opt": 3.0}, 3.0)])
def test_rows_are_divided_by_scales_with_a_floor(mslk, options, least, device):
    x = genai.rows()
    codes, found = mslk.quantize.triton.fp8_quantize.quantize_fp8_row(x.to(device), **options)
    expected = x.float().abs().amax(1).clamp(min=least) / 448
    assert found.cpu().equal(expected)
    assert codes.cpu().float().equal((x.float() / expected[:, None]).to(FP8).float())


def test_a_tensor_keeps_its_order_in_memory(mslk, device):
    x = normal(2, 4, 3, 5, 6).to(device, memory_format=torch.channels_last_3d)
    codes, scale = mslk.quantize.triton.fp8_quantize.quantize_fp8_tensor(x)
    assert codes.stride() == x.stride() and scale.cpu().equal(x.cpu().float().abs().max() / 448)
    assert codes.float().equal((x.float() / scale).to(FP8).float())


def test_nvfp4_has_mslks_shapes_and_comes_back(mslk, device):
    quantizers, utils = mslk.quantize.triton.fp4_quantize, mslk.quantize.triton.fp4_utils
    x = normal(130, 96).to(device)
    for global_scale, options in [
        (utils.global_scale_nvfp4(x), {}),
        (None, {}),
        (quantizers.cal_global_scale_mx4_as_nvfp4(x), {"use_e8m0_scale": True}),
    ]:
        codes, tiles = quantizers.triton_quantize_nvfp4(x, global_scale, **options)
        assert (codes.shape, codes.dtype, tiles.shape, tiles.dtype) == (
            (130, 48),
            torch.float4_e2m1fn_x2,
            (256, 8),
            FP8,
        )
        assert tiles.float().max() == (256 if options else 448) or global_scale is None
        restored = utils.dequantize_nvfp4(codes, tiles, x.new_ones(()) if global_scale is None else global_scale)
        assert_near(restored, x.double(), 0.13)

    sizes = torch.tensor([1, 129], device=device)
    global_scales, _ = quantizers.calculate_group_max(x, sizes)
    codes, tiles = quantizers.nvfp4_quantize_stacked(sizes, x, global_scales)
    assert tiles.shape == (130 + 2 * 127, 8)
    assert_near(utils.dequantize_nvfp4(codes[1:], tiles[128:], global_scales[1]), x[1:].double(), 0.13)


@pytest.mark.parametrize(
    ("shape", "tiles_shape"),
    [((0, 64), (0, 4)), ((0, 2, 64), (0, 0, 4)), ((3, 5, 64), (128, 4)), ((2, 128, 64), (2, 128, 4))],
)
def test_nvfp4_takes_any_stack_and_no_rows(mslk, shape, tiles_shape, device):
    quantizers, utils = mslk.quantize.triton.fp4_quantize, mslk.quantize.triton.fp4_utils
    x = normal(*shape).to(device)
    global_scale = quantizers.cal_global_scale_mx4_as_nvfp4(x)
    codes, tiles = quantizers.triton_quantize_nvfp4(x, global_scale)
    assert codes.shape == (*shape[:-1], 32) and tiles.shape == tiles_shape
    assert_near(utils.dequantize_nvfp4(codes, tiles, global_scale), x.double(), 0.13)


def test_mxfp4_can_have_blocks_of_16(mslk, device):
    def restored(codes, tiles):
        steps = mslk.quantize.triton.fp4_quantize._from_blocked(tiles, (len(codes), 8)).view(E8M0).cpu().double()
        return mslk.quantize.triton.fp4_utils.fp4_to_float(codes).cpu() * steps.repeat_interleave(16, 1)

    x, w = (normal(*shape).to(device) * torch.logspace(-1, 1, 128, device=device) for shape in [(9, 128), (32, 128)])
    (xq, x_scale), (wq, w_scale) = (fp4_quantize.triton_quantize_mx4_unpack(tensor, 16) for tensor in (x, w))
    found = torch.ops.mslk.f4f4bf16(xq, wq, x_scale.view(E8M0), w_scale, mxfp4_block_size=16)
    assert_near(found, restored(xq, x_scale) @ restored(wq, w_scale).T, 2**-8)
    with pytest.raises(RuntimeError, match="f4f4bf16: `block size` must be 16 or 32, but is 8"):
        torch.ops.mslk.f4f4bf16(xq, wq, x_scale, w_scale, mxfp4_block_size=8)


def test_nine_products_of_bf16_are_as_exact_as_fp32(device):
    x, w = torch.randn(9, 100, device=device), torch.randn(20, 100, device=device)
    output = x.new_empty(9, 20)
    assert torch.ops.mslk.bf16x9_gemm(x, w, output).equal(torch.ops.mslk.bf16x9_gemm(x, w))
    assert_near(output, x.double() @ w.double().T, 2**-19)


def test_nine_products_keep_infinities_and_the_largest_numbers(device):
    largest = torch.finfo(torch.float32).max
    x = torch.tensor([[torch.inf, 1], [torch.nan, 1], [largest, 0], [0.999, 3]], device=device)
    w = torch.tensor([[0.499, 1], [-0.25, 1], [0, 1], [0.5, -torch.inf]], device=device)
    expected = (x[:, None] * w).sum(2)
    torch.testing.assert_close(torch.ops.mslk.bf16x9_gemm(x, w), expected, equal_nan=True)


def test_the_grouped_gemm_adds_a_bias_and_weighs_tokens(mslk, device):
    x, w, bias, weights = normal(8, 64), normal(3, 16, 64), normal(3, 16) * 8, scales(8)
    arguments = (tensor.to(device) for tensor in (x, w.flatten(0, 1), genai.sizes(), bias, weights))
    groups = [0] * 3 + [2] * 5
    expected = ((w[groups].double() @ x.double()[..., None])[..., 0] + bias[groups]) * weights[:, None]
    assert_near(mslk.gemm.triton.grouped_gemm.grouped_gemm(*arguments), expected, 2**-8)


STAND_IN = """
import torch

@torch.library.custom_op("triton::{name}", mutates_args=())
def theirs(a: torch.Tensor) -> torch.Tensor:
    return a + 1
"""

BESIDE_MSLK = """
import fbgemm_gpu, torch
import mslk.first, fbgemm_gpu.experimental.gen_ai
assert not hasattr(mslk, "fbgemm_rs_version") and not hasattr(torch.ops.mslk, "f8f8bf16_rowwise")
codes, scales = torch.ops.triton.quantize_fp8_row(torch.tensor([[448.0, 2.0]]), scale_ub=None)
assert codes.float().tolist() == [[448, 2]] and scales == 1
import mslk.later
assert torch.ops.triton.matmul_fp8_row(torch.ones(1)) == torch.ops.triton.quantize_fp8_row(torch.ones(1)) == 2
"""


def test_a_real_mslk_wins_and_keeps_its_operators(tmp_path):
    shutil.copy(COMPANION / "mslk.py", tmp_path)
    (tmp_path / "mslk").mkdir()
    (tmp_path / "mslk/__init__.py").touch()
    (tmp_path / "mslk/first.py").write_text(STAND_IN.format(name="matmul_fp8_row"))
    (tmp_path / "mslk/later.py").write_text(STAND_IN.format(name="quantize_fp8_row"))
    path = os.pathsep.join([str(tmp_path), *map(os.path.abspath, sys.path)])
    command = [sys.executable, "-c", BESIDE_MSLK]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_distribution_has_the_modules_version(mslk):
    assert f'version = "{mslk.__version__}+rs"' in (COMPANION / "pyproject.toml").read_text()
