"""The FP8 type."""

from fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm import get_fp8_constants, supports_float8_fnuz

__all__ = ["get_fp8_constants", "supports_float8_fnuz"]
