"""Softmax attention over ragged sequences, for models such as SASRec and DIN."""

from typing import Literal, overload

from torch import Tensor

from ..._ops.attention import Caller, Options, attend, pool

__all__ = ["ragged_attention", "single_query_attention"]


@overload
def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    query_offsets: Tensor | None = ...,
    causal: bool = ...,
    window_size: tuple[int, int] = ...,
    num_targets: Tensor | None = ...,
    bias: Tensor | None = ...,
    scale: float | None = ...,
    divisor: int = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...


@overload
def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    query_offsets: Tensor | None = ...,
    causal: bool = ...,
    window_size: tuple[int, int] = ...,
    num_targets: Tensor | None = ...,
    bias: Tensor | None = ...,
    scale: float | None = ...,
    divisor: int = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    query_offsets: Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    num_targets: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    divisor: int = 1,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * (q @ k.T + bias)) @ v / divisor` for each sequence and head.

    `q` and `k` are [tokens, heads, d], and `v` is [tokens, heads, dv]. `offsets` bound the sequences' keys, and their
    queries too unless `query_offsets` do. The default `scale` is `d ** -0.5`. The masks and `bias` are those of
    `hstu_attn_varlen_func`, and a query that sees no key gives zeros.

    With `return_lse` a second result, [heads, query tokens] in FP32, is the logarithm of each query's sum of
    exponentials. It has a gradient too.
    """
    options = Options(
        Caller.RAGGED_ATTENTION,
        offsets if query_offsets is None else query_offsets,
        offsets,
        q.shape[-1] ** -0.5 if scale is None else scale,
        divisor,
        window_size[0],
        0 if causal else window_size[1],
        softmax=True,
        num_targets=num_targets,
    )
    output, log_sums = attend(q, k, v, bias, options)
    return (output, log_sums) if return_lse else output


def single_query_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *, scale: float | None = None) -> Tensor:
    """Softmax attention of one query over each sequence, which pools a history into one row.

    `q` is [sequences, heads, d], `k` is [tokens, heads, d] and `v` is [tokens, heads, dv]. All three may lack the axis
    of heads. The default `scale` is `d ** -0.5`, and an empty sequence gives zeros. If `v` is `k`, each row is read
    once and gets one gradient.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if q.dim() == k.dim() == v.dim() == 2:
        return pool(q.unsqueeze(1), k.unsqueeze(1), None if v is k else v.unsqueeze(1), offsets, scale).squeeze(1)
    return pool(q, k, None if v is k else v, offsets, scale)
