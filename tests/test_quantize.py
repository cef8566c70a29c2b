"""What the table of calls in `cases/quantize.py` does not cover."""

import logging

import codecs_scenario
import pytest
import torch
from fbgemm_gpu import quantize, quantize_utils
from fbgemm_gpu.quantize_comm import QuantizedCommCodec
from fbgemm_gpu.split_embedding_configs import SparseType
from torch.testing import assert_close

ops = torch.ops.fbgemm


def test_codecs_agree_with_the_peer(on_peer, device):
    assert_close(codecs_scenario.run(device), on_peer("run", device, script="codecs_scenario.py"), rtol=0, atol=0)


def test_scaled_fp8_travels_on_any_device(device):
    codec, values = QuantizedCommCodec(SparseType.FP8, row_dim=16), torch.randn(64, device=device)
    encoded = codec.encode(values, codec.create_context())
    assert len(encoded) == codec.calc_quantized_size(64, codec.create_context())
    assert_close(codec.decode(encoded, codec.create_context()), values, rtol=1 / 16, atol=1e-4)


def test_a_loss_scale_keeps_values_that_fp16_would_lose():
    codec, values = QuantizedCommCodec(SparseType.FP16, loss_scale=4096.0), torch.tensor([2.0**-27])
    assert torch.equal(codec.decode(codec.encode(values)), values)


def test_random_casts_follow_the_seed_and_are_right_on_average(device):
    def cast():
        values = torch.tensor([4.0, 1.2, -0.1, 2.9], device=device).repeat(4000, 1)
        return quantize_utils.mx4_to_fp32(quantize_utils.fp32_to_mx4(values, 4, stochastic_casting=True), 4).cpu()

    first, second = cast(), cast()
    torch.manual_seed(0)
    assert torch.equal(cast(), first) and not torch.equal(first, second)
    assert_close(first.mean(0), torch.tensor([4.0, 1.2, -0.1, 2.9]), rtol=0, atol=0.02)


def test_outputs_are_resized(device):
    values, output = torch.randn(3, 8, device=device), torch.empty(0, dtype=torch.uint8, device=device)
    assert ops.FloatToFused8BitRowwiseQuantizedOut(output, values) is output
    assert torch.equal(output, ops.FloatToFused8BitRowwiseQuantized(values))


def test_the_error_of_fp16_is_logged(caplog):
    with caplog.at_level(logging.INFO):
        quantize_utils.measure_fp16_quant_error(torch.tensor([1e-9, 1.0, torch.nan]))
    assert "1 are NaN and 1 become zero" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.Fused8BitRowwiseQuantizedToFloat(x[:, :5].byte()), r"ToFloat: `input` .* \[2, 5\].* 8 bytes"),
        (lambda x: ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 0), "SBHalf: `bit_rate` must be 2, 4 or 8, but is 0"),
        (lambda x: ops.FusedNBitRowwiseQuantizedSBHalfToFloat(x.byte(), -4), "`bit_rate` .* -4"),
        (lambda x: ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x[:, :3], 4), r"\[2, 3\].* multiple of 2 values"),
        (lambda x: ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x * 1e9, 4), "`input` .* 1e9 in row .* f16"),
        (lambda x: ops.FloatToFused8BitRowwiseQuantized(x.long()), "`input` must be of type .* i64"),
        (lambda x: ops.FloatToPaddedFP8RowwiseQuantized(x, True, 0), "`row_dim` .* is 0"),
        (lambda x: ops.FloatToHFP8Quantized(x, 9, 7, 1.0), "`exponent_bits` .* is 9"),
        (lambda x: ops.FloatToMSFPQuantized(x, 0, 4, 3, 7, 0.1, 1.0), "`bounding_box_size` .* is 0"),
        (lambda x: ops.FP8RowwiseQuantizedToFloat(x.byte(), True, 2), "`output_dtype` .* is 2"),
        (lambda x: ops.FloatToFused8BitRowwiseQuantizedOut(x, x), "`output` must be of type u8"),
        (lambda x: quantize.quantize_mx(x, elem_ebits=3), r"elem_ebits.* \(8, 3, 3, 6.0\)"),
        (lambda x: quantize.dequantize_mx(x.byte()), "17 bytes"),
    ],
)
def test_bad_input_is_named(call, message, device, strict):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(2, 16, device=device))
