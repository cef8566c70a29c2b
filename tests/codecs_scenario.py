"""Calls of the Python modules around quantization, which ours and FBGEMM's both run."""

import sys

import torch
from fbgemm_gpu import quantize_utils
from fbgemm_gpu.quantize_comm import QuantizedCommCodec
from fbgemm_gpu.split_embedding_configs import SparseType


def run(device):
    torch.manual_seed(0)
    values, results = (torch.randn(6, 64) * torch.logspace(-2, 0, 6)[:, None]).to(device), {}
    settings = [("FP32", {}), ("FP16", {"loss_scale": 0.5}), ("BF16", {}), ("FP8", {}), ("INT8", {}), ("MX4", {})]
    settings += [("MX4", {"row_dim": 16, "output_dtype": SparseType.BF16})]
    settings += [("FP8", {"row_dim": 16, "is_fwd": False})] * (device == "cuda")
    for name, options in settings:
        codec = QuantizedCommCodec(SparseType[name], **options)
        context = codec.create_context()
        encoded = codec.encode(values, context)
        sizes = [codec.calc_quantized_size(384, context), codec.padded_size(values[:, :40], [8, 40], 1, context)]
        results[f"{name} {options}"] = [encoded, codec.decode(encoded, context), sizes, context.padded_dim_sum_per_rank]
    narrow = quantize_utils.fp32_to_mx4(values, 32, 3, 0)
    results["three exponent bits"] = [narrow, quantize_utils.mx4_to_fp32(narrow, 32, True, 3, 0)]
    return results


if __name__ == "__main__":
    function, arguments = torch.load(sys.argv[1])
    torch.save(globals()[function](*arguments), sys.argv[1])
