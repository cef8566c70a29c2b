"""HSTU attention with the arguments of FBGEMM's own build. Despite the module's name, it runs on every device."""

from typing import Any

import torch
from torch import Tensor

from ..._ops.attention import Caller, Options, attend, attend_backward, attend_backward_into, autocast, is_eager
from ..._ops.attention_varlen import divisor_of, refuse_fp8

__all__ = ["cuda_hstu_attn_varlen", "hstu_attn_qkvpacked_func", "hstu_attn_varlen_func"]


def _bias(operator: str, rab: Tensor | None, has_drab: bool | None) -> Tensor | None:
    if rab is None:
        if has_drab:
            raise ValueError(f"{operator}: `rab` must be given with `has_drab`, but is None")
        return None
    return rab if has_drab else rab.detach()


def hstu_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int = -1,
    num_contexts: Tensor | None = None,
    num_targets: Tensor | None = None,
    target_group_size: int = 1,
    window_size: tuple[int, int] = (-1, -1),
    alpha: float = 1.0,
    rab: Tensor | None = None,
    has_drab: bool = False,
    kv_cache: Tensor | None = None,
    page_offsets: Tensor | None = None,
    page_ids: Tensor | None = None,
    last_page_lens: Tensor | None = None,
    func: Tensor | None = None,
    quant_mode: int | None = -1,
) -> Tensor:
    """`silu(alpha * (q @ k.T + rab)) @ v / scaling_seqlen` for each sequence and head, under the mask.

    `q` and `k` are [tokens, heads, d], and `v` is [tokens, heads, dv]. A `scaling_seqlen` of -1 means `max_seqlen_q`.
    The maximum lengths have no other effect. docs/hstu.md describes the masks, the bias and the pages.
    """
    refuse_fp8("hstu_attn_varlen_func", quant_mode)
    options = Options(
        Caller.VARLEN,
        cu_seqlens_q,
        cu_seqlens_k,
        alpha,
        divisor_of(scaling_seqlen, max_seqlen_q),
        window_size[0],
        window_size[1],
        num_targets=num_targets,
        target_group_size=target_group_size,
        num_contexts=num_contexts,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        func=func,
    )
    is_plain = kv_cache is None and page_offsets is None and page_ids is None and last_page_lens is None
    paging = () if is_plain else (kv_cache, page_offsets, page_ids, last_page_lens)
    return attend(q, k, v, _bias("hstu_attn_varlen_func", rab, has_drab), options, paging)[0]


class _Packed(torch.autograd.Function):
    """Writes the three gradients side by side, where autograd would make them apart and then join them."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, options: Options) -> Tensor:
        q, k, v = qkv.unbind(1)
        ctx.options = options
        ctx.save_for_backward(qkv, *(option for option in options if isinstance(option, Tensor)))
        return attend(q, k, v, None, options)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        qkv = ctx.saved_tensors[0]
        q, k, v = qkv.unbind(1)
        if torch.is_grad_enabled():
            return torch.stack(attend_backward(grad, q, k, v, ctx.options), 1), None
        gradient = qkv.new_empty(qkv.shape)
        attend_backward_into(gradient.unbind(1), grad, q, k, v, ctx.options)
        return gradient, None


def hstu_attn_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int = -1,
    num_contexts: Tensor | None = None,
    num_targets: Tensor | None = None,
    target_group_size: int = 1,
    window_size: tuple[int, int] = (-1, -1),
    alpha: float = 1.0,
    rab: Tensor | None = None,
    has_drab: bool = False,
    func: Tensor | None = None,
) -> Tensor:
    """As `hstu_attn_varlen_func`, for one tensor of [tokens, 3, heads, d]."""
    name = "hstu_attn_qkvpacked_func"
    if qkv.dim() != 4 or qkv.shape[1] != 3:
        raise ValueError(f"{name}: `qkv` must be of shape [tokens, 3, heads, d], but is of shape {list(qkv.shape)}")
    divisor = divisor_of(scaling_seqlen, max_seqlen_q)
    options = Options(Caller.QKVPACKED, cu_seqlens_q, cu_seqlens_k, alpha, divisor, *window_size)
    options = options._replace(num_contexts=num_contexts, num_targets=num_targets, target_group_size=target_group_size)
    options = options._replace(seqused_q=seqused_q, seqused_k=seqused_k, func=func)
    bias = _bias(name, rab, has_drab)
    if bias is None and is_eager(qkv):
        output: Tensor = _Packed.apply(*autocast(qkv), options)
        return output
    q, k, v = qkv.unbind(1)
    return attend(q, k, v, bias, options)[0]


def cuda_hstu_attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scaling_seqlen: int = -1,
    num_targets: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    alpha: float = 1.0,
    is_train: bool = True,
) -> Tensor:
    """`hstu_attn_varlen_func` with fewer arguments. Unless `is_train`, the result has no gradient."""
    lengths = (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, scaling_seqlen)
    output = hstu_attn_varlen_func(q, k, v, *lengths, num_targets=num_targets, window_size=window_size, alpha=alpha)
    return output if is_train else output.detach()
