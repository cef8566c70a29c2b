"""Runs a quantized layer as torchao does, with the companion `mslk` that an installer has put in the folder given."""

import sys
from pathlib import Path

import mslk.gemm
import mslk.quantize.triton.fp8_quantize
import torch

assert Path(mslk.__file__) == Path(sys.argv[1]) / "mslk.py"

torch.manual_seed(0)
x = torch.randn(4, 64)
w = torch.randn(16, 64)
xq, x_scale = torch.ops.triton.quantize_fp8_row(x)
wq, w_scale = torch.ops.triton.quantize_fp8_row(w)
found = torch.ops.mslk.f8f8bf16_rowwise(xq, wq, x_scale, w_scale)
assert (found - x @ w.T).norm() < 0.06 * (x @ w.T).norm()
