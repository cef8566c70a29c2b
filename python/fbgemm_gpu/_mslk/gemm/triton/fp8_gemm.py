"""Row-wise and block-wise FP8 GEMMs."""

from fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm import matmul_fp8_block, matmul_fp8_row, to_mxfp8

__all__ = ["matmul_fp8_block", "matmul_fp8_row", "to_mxfp8"]
