"""The `sll_*` operators that are made of others. No product of `float32` uses TF32, whatever `allow_tf32` says."""

import torch
from torch import Tensor

from .register import define_composite

_public = torch.ops.fbgemm

_PRODUCT = "Tensor x, Tensor y, Tensor x_offsets, int N, bool allow_tf32, bool use_fbgemm_kernel=True"
_QKV = "Tensor q_weights, Tensor k_weights, Tensor v_weights"


@define_composite(_PRODUCT)
def sll_jagged_dense_bmm(
    x: Tensor, y: Tensor, x_offsets: Tensor, N: int, allow_tf32: bool, use_fbgemm_kernel: bool = True
) -> Tensor:
    return _public.jagged_dense_bmm_forward.default(x, x_offsets, y, N)


@define_composite(_PRODUCT)
def sll_jagged_jagged_bmm(
    x: Tensor, y: Tensor, x_offsets: Tensor, N: int, allow_tf32: bool, use_fbgemm_kernel: bool = True
) -> Tensor:
    return _public.jagged_jagged_bmm.default(x, y, x_offsets, N)


@define_composite("Tensor x, Tensor x_offsets, int max_seq_len, bool use_fbgemm_kernel=True")
def sll_jagged_softmax(x: Tensor, x_offsets: Tensor, max_seq_len: int, use_fbgemm_kernel: bool = True) -> Tensor:
    return _public.jagged_softmax_forward.default(x, x_offsets, max_seq_len)


@define_composite("Tensor x, Tensor x_offsets, Tensor y, int max_seq_len, bool use_fbgemm_kernel=True")
def sll_jagged_dense_elementwise_add(
    x: Tensor, x_offsets: Tensor, y: Tensor, max_seq_len: int, use_fbgemm_kernel: bool = True
) -> Tensor:
    return _public.jagged_dense_elementwise_add_jagged_output.default(x, [x_offsets], y)[0]


@define_composite(f"{_QKV}, Tensor attn_bias, Tensor offsets, int max_seq_len, bool allow_tf32=True")
def sll_jagged_dense_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_bias: Tensor, offsets: Tensor, max_seq_len: int, allow_tf32: bool = True
) -> Tensor:
    scores = _public.jagged_dense_bmm_forward.default(q, offsets, k.to(q.dtype), max_seq_len)
    scores = sll_jagged_dense_elementwise_add(scores, offsets, attn_bias, max_seq_len)
    weights = _public.jagged_softmax_forward.default(scores, offsets, max_seq_len)
    return _public.jagged_jagged_bmm.default(weights, v.to(weights.dtype), offsets, max_seq_len)
