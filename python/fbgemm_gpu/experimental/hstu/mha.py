"""HSTU attention with the arguments of generative-recommenders."""

import torch
from torch import Tensor

from ..._ops.attention import Caller, Options, attend

__all__ = ["delta_hstu_mha", "hstu_mha"]


def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    attn_scale: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    kernel: object = None,
    enable_tma: bool = False,
) -> Tensor:
    """`silu(alpha * q @ k.T) @ v / max_seq_len` for each sequence and head, under the mask.

    `attn_scale`, one value or one for each token, replaces `1 / max_seq_len`. The last three arguments choose between
    other libraries' kernels, and change nothing here.
    """
    if training and dropout_pr > 0:
        raise ValueError(f"hstu_mha: `dropout_pr` must be 0 in training, but is {dropout_pr}")
    for name, size in {"max_attn_len": max_attn_len, "contextual_seq_len": contextual_seq_len}.items():
        if not causal and size > 0:
            raise ValueError(f"hstu_mha: `{name}` must be 0 unless the mask is causal, but is {size}")
    scales = None if attn_scale is None else attn_scale.float().flatten()
    ratios = None
    if scales is not None and scales.requires_grad:
        # The kernel applies the scales, which keeps FP16 in range. Their gradient comes through ratios of 1, or of 0.
        applied = torch.where(scales == 0, 1 / max(max_seq_len, 1), scales.detach())
        ratios = (scales / applied)[:, None, None]
        scales = applied
    options = Options(
        Caller.HSTU_MHA,
        seq_offsets,
        seq_offsets,
        alpha,
        max_seq_len if attn_scale is None else 1,
        max_attn_len or -1,
        0 if causal else -1,
        num_targets=num_targets,
        contextual_seq_len=contextual_seq_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        attn_scale=scales,
    )
    output = attend(q, k, v, None, options)[0]
    return output if ratios is None else (output * ratios).to(output.dtype)


def delta_hstu_mha(
    max_seq_len: int,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    kernel: object = None,
    enable_tma: bool = False,
) -> Tensor:
    """As `hstu_mha`, for the last positions of each sequence. `delta_q` holds equally many queries for each."""
    sequences = seq_offsets.numel() - 1
    each = delta_q.shape[0] // max(sequences, 1)
    if each * sequences != delta_q.shape[0]:
        raise ValueError(
            f"delta_hstu_mha: `delta_q` must have equally many rows for each of {sequences} sequences, "
            f"but has {delta_q.shape[0]}"
        )
    options = Options(
        Caller.DELTA_HSTU_MHA,
        torch.arange(sequences + 1, device=seq_offsets.device) * each,
        seq_offsets,
        alpha,
        max_seq_len,
        max_attn_len or -1,
        0,
        num_targets=num_targets,
        contextual_seq_len=contextual_seq_len,
    )
    return attend(delta_q, k, v, None, options)[0]
