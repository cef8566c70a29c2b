"""Attention over ragged sequences: HSTU for generative recommenders, and softmax."""

from .cuda_hstu_attention import cuda_hstu_attn_varlen, hstu_attn_qkvpacked_func, hstu_attn_varlen_func
from .jagged import concat_2D_jagged, split_2D_jagged
from .layer import HSTULayer, gated_norm
from .mha import delta_hstu_mha, hstu_mha
from .softmax import ragged_attention, single_query_attention

__all__ = [
    "HSTULayer",
    "concat_2D_jagged",
    "cuda_hstu_attn_varlen",
    "delta_hstu_mha",
    "gated_norm",
    "hstu_attn_qkvpacked_func",
    "hstu_attn_varlen_func",
    "hstu_mha",
    "ragged_attention",
    "single_query_attention",
    "split_2D_jagged",
]
