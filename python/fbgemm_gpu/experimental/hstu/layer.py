"""A whole HSTU layer, and the fused operator around its attention."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._ops.attention import Caller, Options, attend, attend_backward_into, is_eager
from ..._ops.gated_norm import Settings, draw_seed

__all__ = ["HSTULayer", "gated_norm"]

_ops = torch.ops.fbgemm_rs
_MOST_NORMED_COLUMNS = 4096
_LARGEST_HEAD = 256


def gated_norm(
    values: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    *,
    groups: int = 1,
    eps: float = 1e-6,
    concat: bool = False,
    dropout: float = 0.0,
    training: bool = True,
) -> Tensor:
    """`dropout(silu(gate) * layer_norm(values))` in one kernel. `concat` puts `silu(gate)` and `values` in front.

    `values` and `gate` are [rows, width], and may be column slices. Each of `groups` equal parts of a row is normed by
    itself. `weight` and `bias` have an element for each column, or for each group. Arithmetic is in FP32.
    """
    if gate is not None and gate.dtype != values.dtype:
        dtype = torch.promote_types(values.dtype, gate.dtype)
        values, gate = values.to(dtype), gate.to(dtype)
    if values.dim() == 2 and groups >= 1:
        weight, bias = (_for_each_column(vector, groups, values.shape[1]) for vector in (weight, bias))
    settings = Settings(groups, eps, concat, dropout if training else 0.0)
    seed = draw_seed(values, settings.dropout)
    output: Tensor = _ops.gated_norm.default(values, gate, weight.float(), bias.float(), seed, *settings)
    return output


def _for_each_column(vector: Tensor, groups: int, width: int) -> Tensor:
    return vector[:, None].expand(groups, width // groups).flatten() if vector.shape == (groups,) else vector


def _slices(uvqk: Tensor, heads: int, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gate, and Q, K and V with an axis of heads."""
    keys = uvqk.shape[1] // 2 - width
    u, *others = uvqk.split([width, width, keys, keys], 1)
    v, q, k = (part.unflatten(1, (heads, -1)) for part in others)
    return u, q, k, v


def _gated_attention(
    uvqk: Tensor, weight: Tensor, bias: Tensor, seed: Tensor | None, heads: int, options: Options, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The gated norm's output, and the attention's."""
    u, q, k, v = _slices(uvqk, heads, weight.shape[0])
    attended = attend(q, k, v, None, options)[0].flatten(1)
    return _ops.gated_norm.default(attended, u, weight, bias, seed, *settings), attended


class _GatedAttention(torch.autograd.Function):
    """Both backward kernels write into the projection's one gradient, which autograd would have to concatenate."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        output, attended = _gated_attention(*arguments)
        ctx.heads, ctx.options, ctx.settings = arguments[4:]
        # Autograd then refuses a backward pass after either list has been changed in place.
        ctx.save_for_backward(attended, *arguments[:4], ctx.options.key_offsets, ctx.options.num_targets)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("HSTULayer: `create_graph` must be off, since there is no second derivative")
        attended, uvqk, weight, bias, seed = ctx.saved_tensors[:5]
        u, q, k, v = _slices(uvqk, ctx.heads, weight.shape[0])
        of_uvqk = uvqk.new_empty(uvqk.shape)
        of_attended, of_weight, of_bias = _ops.gated_norm_backward.default(
            grad, of_uvqk, attended, u, weight, bias, seed, *ctx.settings
        )
        _, of_q, of_k, of_v = _slices(of_uvqk, ctx.heads, weight.shape[0])
        attend_backward_into((of_q, of_k, of_v), of_attended.view(v.shape), q, k, v, ctx.options)
        return of_uvqk, of_weight, of_bias, None, None, None, None


class HSTULayer(nn.Module):
    """One residual layer of HSTU, on sequences that are packed end to end.

    `attention_dim` is a head's size for Q and K, and `hidden_dim` for U and V. `max_seq_len` divides the attention's
    result: it is part of the model, and no limit. `group_norm` norms each head by itself, and without `concat` only
    the gated part is projected. `causal`, `max_attn_len` and `contextual_seq_len` are the mask, as in `hstu_mha`.
    """

    def __init__(
        self,
        embedding_dim: int,
        num_heads: int,
        attention_dim: int,
        hidden_dim: int | None = None,
        *,
        max_seq_len: int,
        dropout: float = 0.0,
        group_norm: bool = False,
        concat: bool = True,
        causal: bool = True,
        max_attn_len: int = 0,
        contextual_seq_len: int = 0,
        alpha: float | None = None,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_dim = attention_dim if hidden_dim is None else hidden_dim
        sizes = {"embedding_dim": embedding_dim, "num_heads": num_heads, "max_seq_len": max_seq_len}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"HSTULayer: `{name}` must be at least 1, but is {size}")
        for name, size in {"attention_dim": attention_dim, "hidden_dim": hidden_dim}.items():
            if not 1 <= size <= _LARGEST_HEAD:
                raise ValueError(f"HSTULayer: `{name}` must be from 1 to {_LARGEST_HEAD}, but is {size}")
        normed = {"embedding_dim": embedding_dim, "num_heads * hidden_dim": 1 if group_norm else num_heads * hidden_dim}
        for name, size in normed.items():
            if size > _MOST_NORMED_COLUMNS:
                raise ValueError(f"HSTULayer: `{name}` must be at most {_MOST_NORMED_COLUMNS}, but is {size}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"HSTULayer: `dropout` must be from 0 to 1, but is {dropout}")
        for name, size in {"max_attn_len": max_attn_len, "contextual_seq_len": contextual_seq_len}.items():
            if size < 0 or (size > 0 and not causal):
                raise ValueError(f"HSTULayer: `{name}` must be 0, or positive with `causal`, but is {size}")
        self.num_heads = num_heads
        self.max_seq_len = max_seq_len
        self.dropout = dropout
        self.group_norm = group_norm
        self.concat = concat
        self.causal = causal
        self.max_attn_len = max_attn_len
        self.contextual_seq_len = contextual_seq_len
        self.alpha = attention_dim**-0.5 if alpha is None else alpha
        self.eps = eps

        like: dict[str, Any] = {"device": device, "dtype": dtype}
        width = num_heads * hidden_dim
        self.input_norm_weight = nn.Parameter(torch.empty(embedding_dim, **like))
        self.input_norm_bias = nn.Parameter(torch.empty(embedding_dim, **like))
        self.uvqk = nn.Linear(embedding_dim, 2 * width + 2 * num_heads * attention_dim, **like)
        self.output_norm_weight = nn.Parameter(torch.empty(width, **like))
        self.output_norm_bias = nn.Parameter(torch.empty(width, **like))
        self.output = nn.Linear(3 * width if concat else width, embedding_dim, bias=False, **like)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Gives the projections Xavier's initial values, and the norms ones and zeros."""
        for matrix in (self.uvqk.weight, self.output.weight):
            nn.init.xavier_uniform_(matrix)
        for weight in (self.input_norm_weight, self.output_norm_weight):
            nn.init.ones_(weight)
        for bias in (self.input_norm_bias, self.uvqk.bias, self.output_norm_bias):
            nn.init.zeros_(bias)

    def forward(self, x: Tensor, seq_offsets: Tensor, num_targets: Tensor | None = None) -> Tensor:
        """`x` and the result are [tokens, embedding_dim]. A sequence's last `num_targets` do not see each other."""
        if x.dim() != 2 or x.shape[1] != self.input_norm_weight.shape[0]:
            width = self.input_norm_weight.shape[0]
            raise ValueError(f"HSTULayer: `x` must be of shape [tokens, {width}], but is of shape {list(x.shape)}")
        uvqk = self.uvqk(gated_norm(x, None, self.input_norm_weight, self.input_norm_bias, eps=self.eps))
        options = Options(
            Caller.HSTU_MHA,
            seq_offsets,
            seq_offsets,
            self.alpha,
            self.max_seq_len,
            self.max_attn_len or -1,
            0 if self.causal else -1,
            num_targets=num_targets,
            contextual_seq_len=self.contextual_seq_len,
        )
        dropout = self.dropout if self.training else 0.0
        settings = Settings(self.num_heads if self.group_norm else 1, self.eps, self.concat, dropout)
        norm = self.output_norm_weight.float(), self.output_norm_bias.float()
        arguments = (uvqk, *norm, draw_seed(x, dropout), self.num_heads, options, settings)
        gated = _GatedAttention.apply(*arguments) if is_eager(uvqk) else _gated_attention(*arguments)[0]
        output: Tensor = x + self.output(gated)
        return output.to(x.dtype)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, max_seq_len={self.max_seq_len}, dropout={self.dropout}"
