"""The `sll_*` operators that are made of others. No product of `float32` uses TF32, whatever `allow_tf32` says."""

from typing import Any

import torch
from torch import Tensor

from .attention import Caller, Options, attend
from .register import define_composite

_public = torch.ops.fbgemm

_PRODUCT = "Tensor x, Tensor y, Tensor x_offsets, int N, bool allow_tf32, bool use_fbgemm_kernel=True"
_QKV = "Tensor q_weights, Tensor k_weights, Tensor v_weights"


@define_composite(_PRODUCT)
def sll_jagged_dense_bmm(
    x: Tensor, y: Tensor, x_offsets: Tensor, N: int, allow_tf32: bool, use_fbgemm_kernel: bool = True
) -> Any:
    return _public.jagged_dense_bmm_forward.default(x, x_offsets, y, N)


@define_composite(_PRODUCT)
def sll_jagged_jagged_bmm(
    x: Tensor, y: Tensor, x_offsets: Tensor, N: int, allow_tf32: bool, use_fbgemm_kernel: bool = True
) -> Any:
    return _public.jagged_jagged_bmm.default(x, y, x_offsets, N)


@define_composite("Tensor x, Tensor x_offsets, int max_seq_len, bool use_fbgemm_kernel=True")
def sll_jagged_softmax(x: Tensor, x_offsets: Tensor, max_seq_len: int, use_fbgemm_kernel: bool = True) -> Any:
    return _public.jagged_softmax_forward.default(x, x_offsets, max_seq_len)


@define_composite("Tensor x, Tensor x_offsets, Tensor y, int max_seq_len, bool use_fbgemm_kernel=True")
def sll_jagged_dense_elementwise_add(
    x: Tensor, x_offsets: Tensor, y: Tensor, max_seq_len: int, use_fbgemm_kernel: bool = True
) -> Any:
    return _public.jagged_dense_elementwise_add_jagged_output.default(x, [x_offsets], y)[0]


@define_composite(f"{_QKV}, Tensor attn_bias, Tensor offsets, int max_seq_len, bool allow_tf32=True")
def sll_jagged_dense_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_bias: Tensor, offsets: Tensor, max_seq_len: int, allow_tf32: bool = True
) -> Any:
    scores = _public.jagged_dense_bmm_forward.default(q, offsets, k.to(q.dtype), max_seq_len)
    scores = sll_jagged_dense_elementwise_add(scores, offsets, attn_bias, max_seq_len)
    weights = _public.jagged_softmax_forward.default(scores, offsets, max_seq_len)
    return _public.jagged_jagged_bmm.default(weights, v.to(weights.dtype), offsets, max_seq_len)


def _require_axes(operator: str, axes: int, q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in {"q_weights": q, "k_weights": k, "v_weights": v}.items():
        if tensor.dim() != axes:
            raise RuntimeError(f"{operator}: `{name}` must be {axes}-dimensional, but is of shape {list(tensor.shape)}")


def _softmax_options(offsets: Tensor, max_seq_len: int) -> Options:
    return Options(Caller.RAGGED_ATTENTION, offsets, offsets, 1.0, max_seq_len, -1, -1, softmax=True)


@define_composite(f"{_QKV}, Tensor offsets, int max_seq_len, bool use_mask=False, bool allow_tf32=True")
def sll_jagged_flash_attention_basic(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_seq_len: int, use_mask: bool = False, allow_tf32: bool = True
) -> Tensor:
    _require_axes("sll_jagged_flash_attention_basic", 2, q, k, v)
    q, k, v = (tensor.unsqueeze(1) for tensor in (q, k, v))
    options = _softmax_options(offsets, max_seq_len)
    if not use_mask:
        return attend(q, k, v, None, options)[0].squeeze(1)
    # The mask comes after the softmax, so a masked softmax is scaled by its share of the sum over all keys.
    output, of_visible = attend(q, k, v, None, options._replace(window_left=0))
    _, of_all = attend(q, k, v[..., :8].detach(), None, options)
    shares = (of_visible - of_all).nan_to_num().exp()
    masked: Tensor = output.squeeze(1) * shares.T
    return masked.to(output.dtype)


@define_composite(f"{_QKV}, Tensor offsets, int max_seq_len, bool allow_tf32=True")
def sll_multi_head_jagged_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_seq_len: int, allow_tf32: bool = True
) -> Tensor:
    _require_axes("sll_multi_head_jagged_flash_attention", 3, q, k, v)
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return attend(q, k, v, None, _softmax_options(offsets, max_seq_len))[0].transpose(0, 1).contiguous()
