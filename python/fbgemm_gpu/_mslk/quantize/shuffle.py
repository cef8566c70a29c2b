"""Prepares weights for the INT4 GEMMs."""

from fbgemm_gpu.experimental.gen_ai.quantize import (
    int4_row_quantize,
    int4_row_quantize_zp,
    pack_int4,
    quantize_int4_preshuffle,
    shuffle_slice,
)

__all__ = ["int4_row_quantize", "int4_row_quantize_zp", "pack_int4", "quantize_int4_preshuffle", "shuffle_slice"]
