"""The functions of `fp4_quantize`, against the formats written out in torch."""

import pytest
import torch
from cases.genai import E8M0, FP8, normal
from fbgemm_gpu.experimental.gemm.triton_gemm import fp4_quantize as fp4

ops = torch.ops.fbgemm
STEPS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def untiled(scales, rows, columns, first_row=0):
    """Row `r` and column `c` lie in tile `(r // 128, c // 4)`, at `r % 32 * 16 + r % 128 // 32 * 4 + c % 4`."""
    r, c = torch.arange(first_row, first_row + rows)[:, None], torch.arange(columns)
    tile = r // 128 * ((columns + 3) // 4) + c // 4
    assert scales.dim() == 1
    return scales.cpu().view(torch.uint8)[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4]


def assert_quantized(codes, steps, exact):
    """Each code, times its group's step, is as near to the exact value as any, but for the rounding of `f32`."""
    pairs = codes.cpu().view(torch.uint8).long()
    nibbles = torch.stack([pairs % 16, pairs // 16], -1).view(*steps.shape, -1)
    wanted = exact.view(nibbles.shape) / steps[..., None]
    every = torch.cat([STEPS, -STEPS])
    least = (wanted[..., None] - every).abs().amin(-1)
    assert ((every[nibbles] - wanted).abs() <= least + 1e-4).all()


def amax(exact, group):
    return exact.unflatten(1, (-1, group)).abs().amax(-1)


def assert_nvfp4(codes, scales, exact, global_scale, first_row=0):
    wanted = amax(exact, 16) / 6 * global_scale
    found = untiled(scales, *wanted.shape, first_row).view(FP8).double()
    # Half a step of three bits of mantissa, or of the subnormals.
    assert ((found - wanted).abs() <= wanted / 16 + 2**-10).all()
    assert_quantized(codes, found / global_scale, exact)


def gated(x, weight, group):
    return torch.nn.functional.silu(x.double()) * weight


def normalized(x, weight, group):
    return torch.nn.functional.rms_norm(x.double().unflatten(1, (-1, group)), [group], eps=1e-5).flatten(1) * weight


@pytest.mark.parametrize(
    ("function", "prologue"),
    [(fp4.triton_silu_quantize_mx4_unpack, gated), (fp4.triton_rms_quantize_mx4_unpack, normalized)],
)
def test_mxfp4_after_a_prologue(function, prologue, device):
    x, weight = normal(130, 150), normal(130, 150)
    codes, scales = function(x.to(device), weight.to(device))
    exact = prologue(*(torch.nn.functional.pad(tensor, (0, 10)) for tensor in (x, weight)), 32)
    assert codes.shape == (130, 80) and scales.shape == (256 * 8,) and scales.dtype == E8M0
    steps = untiled(scales, 130, 5).view(E8M0).double()
    ratios = amax(exact, 32) / steps
    assert (ratios > 2 - 1e-4).all() and (ratios <= 4 + 1e-4).all()
    assert_quantized(codes, steps, exact)


@pytest.mark.parametrize("weight_shape", [(7, 96), (96,)])
@pytest.mark.parametrize(
    ("function", "prologue"),
    [(fp4.triton_scale_nvfp4_quant_silu, gated), (fp4.triton_scale_nvfp4_quant_rms, normalized)],
)
def test_nvfp4_after_a_prologue(function, prologue, weight_shape, device):
    x, weight = normal(7, 96), normal(*weight_shape)
    codes, scales = function(x.to(device), weight.to(device), torch.tensor(100, device=device))
    assert_nvfp4(codes, scales, prologue(x, weight, 16), 100)


def test_scales_are_flat(device):
    x = normal(2, 3, 64).to(device)
    for (codes, scales), dtype in [
        (fp4.triton_quantize_mx4_unpack(x), torch.int8),
        (fp4.triton_scale_nvfp4_quant(x, x.new_ones(())), torch.uint8),
    ]:
        assert (codes.shape, scales.shape, scales.dtype) == ((2, 3, 32), (512,), dtype)


def test_nvfp4_scales_can_be_powers_of_two(device):
    x = torch.tensor([4, 7, 7.25, 8, 0.3])[:, None] * torch.linspace(-1, 0.5, 16)
    codes, scales = fp4.triton_scale_nvfp4_quant(x.to(device), torch.tensor(2.0, device=device), use_e8m0_scale=True)
    steps = untiled(scales, 5, 1).view(FP8).double()
    assert steps.flatten().tolist() == [2, 2, 4, 4, 0.125]
    assert_quantized(codes, steps / 2, x.double())


def test_every_way_to_a_stack_agrees(device, strict):
    sizes = torch.tensor([130, 0, 5, 1], device=device)
    x = (normal(136, 96) * torch.linspace(0.1, 9, 136)[:, None]).bfloat16()
    stack = x.to(device)
    global_scales, groups = fp4.calculate_group_max(stack, sizes)
    codes, scales, starts = fp4.mega_fp4_quantize_kernel(sizes, stack, global_scales, groups)
    assert starts.tolist() == [0, 256, 256, 384, 512] and groups.tolist() == [0] * 130 + [2] * 5 + [3]
    assert fp4.nvfp4_triton_cumsum(sizes).tolist() == [0, 130, 130, 135, 136]
    for group in (0, 2, 3):
        own = groups.cpu() == group
        global_scale = (2688 / x[own].double().abs().max()).item()
        assert global_scales[group].item() == pytest.approx(global_scale, rel=1e-6)
        assert_nvfp4(codes.cpu()[own], scales, x[own].double(), global_scale, starts[group].item())

    packed = fp4.mega_fp4_pack(stack, global_scales, per_tensor=True, m_sizes=sizes)
    assert packed.shape == (136, 54)
    torch.testing.assert_close(fp4.mega_fp4_unpack(sizes, packed), (codes, scales, starts))
    starts, groups, within = fp4.fused_single_block_cumsum_and_segmented_arange(sizes, 136)
    places = (global_scales, groups, starts, within)
    torch.testing.assert_close(fp4.triton_nvfp4_quant_stacked(stack, *places), (codes, scales))
    for stacked, single in [
        (fp4.triton_nvfp4_quant_stacked_silu, fp4.triton_scale_nvfp4_quant_silu),
        (fp4.triton_nvfp4_quant_stacked_rms, fp4.triton_scale_nvfp4_quant_rms),
    ]:
        codes, scales = stacked(stack, stack, *places)
        expected = single(stack[130:135], stack[130:135], global_scales[2])
        torch.testing.assert_close((codes[130:135], scales[256 * 8 : 384 * 8]), expected)


def test_a_stack_goes_into_the_grouped_gemm(device, strict):
    sizes, x, w = torch.tensor([9, 0, 140], device=device), normal(149, 128).to(device), normal(3, 32, 128).to(device)
    alphas, x_scales, w_scales = fp4.get_nvfp4_global_scales_naive(list(x.split([9, 0, 140])), list(w))
    wq, w_scale = map(torch.stack, fp4.quantize_nvfp4_naive(list(w), w_scales))
    xq, x_scale, starts = fp4.mega_fp4_quantize_kernel(sizes, x, torch.stack(x_scales))
    found = ops.f4f4bf16_grouped_stacked(xq, wq, x_scale, w_scale, sizes, torch.stack(alphas), starts, False)
    expected = torch.cat([x[:9].double() @ w[0].double().T, x[9:].double() @ w[2].double().T])
    assert (found - expected).norm() < 0.15 * expected.norm()


def test_a_plain_matrix_goes_into_tiles(device):
    plain = torch.randint(1, 255, (130, 5), dtype=torch.uint8)
    tiles = fp4._to_blocked(plain.to(device).view(FP8))
    assert tiles.dtype == FP8 and len(tiles) == 256 * 8 and tiles.view(torch.uint8).count_nonzero() == 130 * 5
    assert untiled(tiles, 130, 5).equal(plain)


def test_the_gemm_takes_vllms_arguments(device):
    x, w, one = normal(5, 64).to(device), normal(16, 64).to(device), torch.ones((), device=device)
    (xq, x_scale), (wq, w_scale) = (fp4.triton_scale_nvfp4_quant(tensor, one) for tensor in (x, w))
    operands, alpha = (xq, wq, x_scale, w_scale), one / 2
    expected = ops.f4f4bf16(*operands, global_scale=alpha)

    def as_in_vllm(*operands):
        return ops.f4f4bf16(*operands, use_mx=False)

    assert as_in_vllm(*operands, alpha).equal(expected) and alpha == 0.5
    assert ops.f4f4bf16(*operands, global_scale=alpha, use_mx=False).equal(expected)
    assert as_in_vllm(*operands).equal(2 * expected)
    assert torch.compile(as_in_vllm, backend="aot_eager", fullgraph=True)(*operands, alpha).equal(expected)
