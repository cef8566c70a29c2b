"""Operators for large language models. Importing `fbgemm_gpu` has registered them under `torch.ops.fbgemm`."""

# It defines `torch.ops.triton.quantize_fp8_row`, which torchao expects after this import.
from ..gemm.triton_gemm import fp8_gemm as _fp8_gemm  # noqa: F401

__all__ = ["open_source"]

open_source: bool = True
