"""`silu(x0) * x1`."""

from fbgemm_gpu.experimental.gen_ai.moe import silu_mul, silu_mul_quant

__all__ = ["silu_mul", "silu_mul_quant"]
