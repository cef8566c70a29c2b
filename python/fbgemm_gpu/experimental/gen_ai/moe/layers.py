"""Llama 4's layer of experts, for inference: a shared expert, plus the routed ones that a token scores best.

A token is multiplied by the sigmoid of its score before it goes into a routed expert. With several model-parallel
ranks, the result is this rank's term of their sum.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ...._ops.genai_gemm import multiply
from ...gemm.triton_gemm.fp8_gemm import quantize_fp8_row
from . import _exchange
from ._experts import (
    Experts,
    InitMethods,
    RoutedExperts,
    ScaledParameter,
    SharedExperts,
    built,
    init_params,
    new_parameter,
)

__all__ = [
    "BaselineMoE",
    "Experts",
    "MetaShufflingMoE",
    "MoEArgs",
    "RoutedExperts",
    "ScaledParameter",
    "SharedExperts",
    "init_params",
]

_ops = torch.ops.fbgemm
_Layer = TypeVar("_Layer", bound="BaselineMoE")
#: Rows of activations, with their scales if they are FP8.
_Rows = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class MoEArgs:
    """`ep_size` ranks share out the experts, and `mp_size` ranks each one's `hidden_dim`.

    With `dedup_comm`, model-parallel ranks share out the columns of the tokens that they exchange. `precision` is only
    a label: the weights that `build` is given decide.
    """

    precision: str
    dim: int
    hidden_dim: int
    num_experts: int
    top_k: int
    mp_size: int
    ep_size: int
    mp_size_for_routed_experts: int | None
    use_fast_accum: bool
    dedup_comm: bool

    @property
    def num_local_experts(self) -> int:
        return self.num_experts // self.ep_size


def _rank_in(name: str, group: ProcessGroup | None, size: int) -> int:
    """A single rank needs no group."""
    if size == 1:
        return 0
    if group is None or group.size() != size:
        raise ValueError(f"`{name}` must have {size} ranks, but has {None if group is None else group.size()}")
    return group.rank()


class BaselineMoE(torch.nn.Module):
    """The plain definition in torch, where every expert sees every token. It is for checking `MetaShufflingMoE`."""

    def __init__(self, ep_group: ProcessGroup, ep_mp_group: ProcessGroup, moe_args: MoEArgs) -> None:
        super().__init__()
        self.moe_args = moe_args
        self.mp_size = moe_args.mp_size
        self.ep_size = moe_args.ep_size
        self.ep_mp_size = moe_args.mp_size_for_routed_experts or moe_args.mp_size
        self.num_experts = moe_args.num_experts
        self.num_local_experts = moe_args.num_local_experts
        self.top_k = moe_args.top_k
        if self.num_experts % self.ep_size:
            raise ValueError(f"`num_experts` must be a multiple of `ep_size`, {self.ep_size}, not {self.num_experts}")
        if self.ep_mp_size != self.mp_size:
            raise ValueError(f"`mp_size_for_routed_experts` must be `mp_size`, {self.mp_size}, not {self.ep_mp_size}")
        self.ep_group = ep_group
        self.ep_mp_group = ep_mp_group
        self.ep_rank = _rank_in("ep_group", ep_group, self.ep_size)
        self.ep_mp_rank = _rank_in("ep_mp_group", ep_mp_group, self.mp_size)
        self.dtype = torch.get_default_dtype()
        self._router_DE: ScaledParameter | None = None
        self.routed_experts = RoutedExperts(self.num_local_experts, moe_args.dim, moe_args.hidden_dim, self.mp_size)
        self.shared_experts = SharedExperts(moe_args.dim, moe_args.hidden_dim, self.mp_size)

    def build(self: _Layer, init_methods: InitMethods | None = None) -> _Layer:
        """Makes the weights. `init_methods` may have `router_DE`, and the names of both kinds of experts."""
        self._router_DE = new_parameter("router_DE", (self.moe_args.dim, self.num_experts), self.dtype, init_methods)
        self.routed_experts.build(init_methods)
        self.shared_experts.build(init_methods)
        return self

    @property
    def router_DE(self) -> ScaledParameter:
        return built(self._router_DE)

    @property
    def is_shared_fp8_rowwise(self) -> bool:
        return self.shared_experts.is_fp8_rowwise

    @property
    def is_routed_fp8_rowwise(self) -> bool:
        return self.routed_experts.is_fp8_rowwise

    @property
    def E(self) -> int:
        return self.num_experts

    @property
    def EG(self) -> int:
        return self.num_local_experts

    @property
    def K(self) -> int:
        return self.top_k

    @torch.no_grad()
    def forward(self, x: Tensor, use_static_shape: bool) -> Tensor:
        """Tokens of `[B, T, dim]` give results of that shape.

        Among several ranks, `use_static_shape` exchanges more, but needs no wait for the GPU, so a CUDA graph can hold
        it. All ranks must then have as many tokens.
        """
        tokens = x.flatten(0, -2)
        scores = torch.sigmoid(tokens @ self.router_DE)
        return self._mix(tokens, scores, use_static_shape).view(x.shape)

    def _mix(self, tokens: Tensor, scores: Tensor, use_static_shape: bool) -> Tensor:
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
        kept = torch.zeros_like(scores).scatter(1, best, scores.gather(1, best))
        weighted = kept.T[:, :, None] * tokens
        if self.ep_size > 1:
            weighted = _exchange.all_to_all(weighted, self.ep_group)()
        # The experts' matrices broadcast over the ranks.
        routed = _swiglu(weighted.unflatten(0, (self.ep_size, -1)), self.routed_experts).flatten(0, 1)
        if self.ep_size > 1:
            routed = _exchange.all_to_all(routed, self.ep_group)()
        return _swiglu(tokens, self.shared_experts) + routed.sum(0)


def _linear(x: Tensor, w: ScaledParameter) -> Tensor:
    if not w.is_scaled:
        return x @ w.weights.mT
    codes, scales = quantize_fp8_row(x)
    return ((codes.float() @ w.weights.float().mT) * scales[..., None] * w.scales[..., None, :]).to(x.dtype)


def _swiglu(x: Tensor, experts: Experts) -> Tensor:
    values, gate = _linear(x, experts.w13).chunk(2, -1)
    return _linear(torch.nn.functional.silu(values) * gate, experts.w2)


def _takes_fp8(w: ScaledParameter) -> bool:
    """Codes without scales count too, so that their GEMM refuses them."""
    return w.is_scaled or w.element_size() == 1


class MetaShufflingMoE(BaselineMoE):
    """Sorts the tokens by expert, for grouped GEMMs in BF16 or FP8. The shared expert runs during the exchanges."""

    def __init__(self, ep_group: ProcessGroup, ep_mp_group: ProcessGroup, moe_args: MoEArgs) -> None:
        super().__init__(ep_group, ep_mp_group, moe_args)
        self.use_fast_accum = moe_args.use_fast_accum
        self.dedup_comm = moe_args.dedup_comm
        if self.dedup_comm and moe_args.dim % self.mp_size:
            raise ValueError(f"`dim` must be a multiple of {self.mp_size} under `dedup_comm`, but is {moe_args.dim}")
        #: The `scale_ub` of FP8 activations.
        self.activation_scale_ub: Tensor | None = None

    def _mix(self, tokens: Tensor, scores: Tensor, use_static_shape: bool) -> Tensor:
        counts, experts, indices = _ops.index_shuffling(scores, top_k=self.top_k)
        counts = counts[: self.num_experts]
        routes = (tokens, indices, experts, scores)
        if self.ep_size > 1:
            among_ranks = self._with_static_shapes if use_static_shape else self._with_dynamic_shapes
            return among_ranks(tokens, _ops.gather_scale_dense_tokens(*routes), counts, indices)
        if _takes_fp8(self.routed_experts.w13):
            rows = _ops.gather_scale_quant_dense_tokens(*routes, self.activation_scale_ub)
        else:
            rows = _ops.gather_scale_dense_tokens(*routes), None
        result = self._outer(self._inner(tokens, self.shared_experts), self.shared_experts)
        hidden = self._gemm(rows, self.routed_experts.w13, counts, tokens.dtype)
        _ops.scatter_add_dense_tokens(result, self._outer(hidden, self.routed_experts, counts), indices)
        return result

    def _exchange(self) -> _exchange.Exchange:
        return _exchange.Exchange(self.ep_group, self.ep_mp_group if self.dedup_comm and self.mp_size > 1 else None)

    def _with_static_shapes(self, tokens: Tensor, by_expert: Tensor, counts: Tensor, indices: Tensor) -> Tensor:
        """Every rank gets all tokens, and gives each rank back as many rows, of which only its own experts' count."""
        exchange = self._exchange()
        all_counts = _exchange.all_gather(counts[None], self.ep_group)
        arriving = exchange.gather(by_expert)
        hidden = self._inner(tokens, self.shared_experts)
        first = self.ep_rank * self.num_local_experts
        returning = exchange.give_back(self._routed(arriving(), all_counts(), first))
        result = self._outer(hidden, self.shared_experts)
        _ops.scatter_add_padded_tokens(returning().view(self.ep_size, *by_expert.shape), counts, indices, result)
        return result

    def _with_dynamic_shapes(self, tokens: Tensor, by_expert: Tensor, counts: Tensor, indices: Tensor) -> Tensor:
        """Every rank gets only its own experts' tokens, whose numbers the host waits for."""
        exchange = self._exchange()
        sent_counts = counts.view(self.ep_size, -1)
        received_counts = _exchange.all_to_all(sent_counts, self.ep_group)()
        sent, received = torch.stack([sent_counts, received_counts]).sum(2).tolist()
        arriving = exchange.dispatch(by_expert, sent, received)
        hidden = self._inner(tokens, self.shared_experts)
        returning = exchange.give_back(self._routed(arriving(), received_counts, 0), received, sent)
        result = self._outer(hidden, self.shared_experts)
        _ops.scatter_add_dense_tokens(result, returning(), indices)
        return result

    def _routed(self, by_rank: Tensor, counts: Tensor, first: int) -> Tensor:
        """Runs this rank's experts, which have the columns of `counts` from `first` on, over all ranks' tokens."""
        own = (counts, first, first + self.num_local_experts)
        by_expert, sizes = _ops.combine_shuffling(by_rank, *own)
        hidden = self._inner(by_expert, self.routed_experts, sizes[:-1])
        results: Tensor = _ops.split_shuffling(self._outer(hidden, self.routed_experts, sizes[:-1]), *own)
        return results

    def _inner(self, tokens: Tensor, experts: Experts, sizes: Tensor | None = None) -> Tensor:
        rows = quantize_fp8_row(tokens, self.activation_scale_ub) if _takes_fp8(experts.w13) else (tokens, None)
        return self._gemm(rows, experts.w13, sizes, tokens.dtype)

    def _outer(self, hidden: Tensor, experts: Experts, sizes: Tensor | None = None) -> Tensor:
        values, gate = hidden.chunk(2, 1)
        if _takes_fp8(experts.w2):
            rows = _ops.silu_mul_quant(values, gate, self.activation_scale_ub)
        else:
            rows = _ops.silu_mul(values, gate), None
        return self._gemm(rows, experts.w2, sizes, hidden.dtype)

    def _gemm(self, rows: _Rows, w: ScaledParameter, sizes: Tensor | None, dtype: torch.dtype) -> Tensor:
        x, x_scale = rows
        if x_scale is None:
            return x @ w.mT if sizes is None else multiply("grouped_gemm", x, w, sizes=sizes)
        name = "matmul_fp8_row" if sizes is None else "grouped_gemm_fp8_rowwise"
        options: dict[str, Any] = {"sizes": sizes, "fast": self.use_fast_accum, "dtype": dtype}
        return multiply(name, x, w, x_scale=x_scale, w_scale=w.scales, **options)
