"""The two FP4 quantizers whose results `f4f4bf16` takes."""

import torch
from torch import Tensor

from ...._unsupported import require_defaults
from ...gen_ai.quantize import scale_nvfp4_quant

__all__ = ["triton_quantize_mx4_unpack", "triton_scale_nvfp4_quant"]


def triton_quantize_mx4_unpack(
    input: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: int = 4,
    stochastic_casting: bool = False,
) -> tuple[Tensor, Tensor]:
    """Pairs of codes, and an E8M0 scale for each group, in tiles. By default its exponent is rounded up."""
    require_defaults(ebits=(ebits, 2), mbits=(mbits, 1), stochastic_casting=(stochastic_casting, False))
    codes, scales = torch.ops.fbgemm_rs.quantize_mx(input, True, group_size, int(rounding_mode), True)
    return codes, scales.view(torch.int8)


def triton_scale_nvfp4_quant(input: Tensor, input_global_scale: Tensor, group_size: int = 16) -> tuple[Tensor, Tensor]:
    """Pairs of codes, and an E4M3 scale for each group, in tiles."""
    require_defaults(group_size=(group_size, 16))
    codes, scales = scale_nvfp4_quant(input, input_global_scale)
    return codes.view(*input.shape[:-1], codes.shape[-1]), scales.view(torch.uint8)
