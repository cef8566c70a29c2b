"""`silu(x0) * x1`, plain or quantized by rows."""

import torch

__all__ = ["silu_mul", "silu_mul_quant"]

silu_mul = torch.ops.fbgemm.silu_mul
silu_mul_quant = torch.ops.fbgemm.silu_mul_quant
