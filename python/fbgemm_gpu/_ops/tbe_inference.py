"""The fake kernels of the operators of fbgemm-tbe-inference."""

import json

import torch
from torch import Tensor

from ..split_embedding_configs import SparseType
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


@register_fake(
    "int_nbit_split_embedding_codegen_lookup_function", "int_nbit_split_embedding_uvm_caching_codegen_lookup_function"
)
def _lookup_described(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    weights_tys: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_int2_D: int,
    max_int4_D: int,
    max_int8_D: int,
    max_float16_D: int,
    max_float32_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    indice_weights: Tensor | None = None,
    output_dtype: int = 1,
    lxu_cache_weights: Tensor | None = None,
    lxu_cache_locations: Tensor | None = None,
    row_alignment: int | None = None,
    max_float8_D: int | None = 0,
    *rest: object,
) -> Tensor:
    kind = SparseType.from_int(output_dtype)
    features = weights_offsets.shape[0]
    extra = 0 if kind.is_float() else 8
    if pooling_mode != 2:
        shape = ((offsets.shape[0] - 1) // features, total_D + extra * features)
        return dev_weights.new_empty(shape, dtype=kind.as_dtype())
    max_other_D = max(max_int2_D, max_int4_D, max_float16_D, max_float32_D, max_float8_D or 0)
    if kind == SparseType.INT8 and dev_weights.device.type == "cpu" and max_other_D == 0:
        extra = 4
    return dev_weights.new_empty((indices.shape[0], max(max_int8_D, max_other_D) + extra), dtype=kind.as_dtype())
