"""The fake kernels of the operators of fbgemm-tbe-inference."""

import json

import torch
from torch import Tensor

from .register import register_fake

_OUTPUTS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "u8": torch.uint8}


@register_fake("fbgemm_rs::tbe_inference", "fbgemm_rs::tbe_inference_counting")
def _lookup(plan: str, weights: Tensor, indices: Tensor, offsets: Tensor, *rest: object) -> Tensor:
    described = json.loads(plan)
    tables = described["tables"]
    dtype = _OUTPUTS[described["output_dtype"]]
    dims = [tables[t]["dim"] for t in described["features"]]
    extra = 8 if dtype == torch.uint8 else 0
    if described["pooling"] != "none":
        return weights.new_empty(((offsets.shape[0] - 1) // len(dims), sum(dims) + extra * len(dims)), dtype=dtype)
    if extra and weights.device.type == "cpu" and all(table["row_type"] == "int8" for table in tables):
        extra = 4
    return weights.new_empty((indices.shape[0], dims[0] + extra), dtype=dtype)
