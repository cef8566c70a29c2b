"""Attention over ragged sequences: the one call behind every interface, its gradient and its fake kernels."""

import operator
from typing import Any, Final, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .register import register_autograd, register_fake

_ops = torch.ops.fbgemm_rs
_below_autograd = torch._C._AutoDispatchBelowAutograd


class Caller:
    """The public function whose names an error uses."""

    VARLEN: Final = 0
    QKVPACKED: Final = 1
    HSTU_MHA: Final = 2
    DELTA_HSTU_MHA: Final = 3
    RAGGED_ATTENTION: Final = 4
    FORWARD_80: Final = 5
    FORWARD_90: Final = 6
    BACKWARD_80: Final = 7
    BACKWARD_90: Final = 8


class Options(NamedTuple):
    """The arguments that have no gradient, in the operators' order. A negative side of the window is unlimited."""

    caller: int
    query_offsets: Tensor
    key_offsets: Tensor
    alpha: float
    divisor: int
    window_left: int
    window_right: int
    softmax: bool = False
    num_targets: Tensor | None = None
    target_group_size: int = 1
    num_contexts: Tensor | None = None
    contextual_seq_len: int = 0
    min_full_attn_seq_len: int = 0
    attn_scale: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    func: Tensor | None = None


#: Nothing, or the cache, the offsets of each sequence's pages, their ids, and the lengths of the last ones.
Paging = tuple[Tensor | None, ...]
Results = tuple[Tensor, Any]

_TENSORS = "query_offsets key_offsets num_targets num_contexts attn_scale seqused_q seqused_k func"
_tensors_of = operator.itemgetter(*map(Options._fields.index, _TENSORS.split()))


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options, paging: Paging = ()) -> Results:
    """The output and, for a softmax, the log sums. It follows autocast, and has gradients unless it is paged."""
    q, k, v, bias = autocast(q, k, v, bias)
    results: Results
    if not is_eager(q):
        results = _ops.attention(q, k, v, bias, *options, *paging)
    elif not (torch.is_grad_enabled() and torch._C._any_requires_grad(q, k, v, bias)):
        with _below_autograd():
            results = _forward(q, k, v, bias, *options, *paging)
    elif paging:
        results = _forward(q, k, v, bias, *options, *paging)
    else:
        results = _apply(options, q, k, v, bias)
    return results


def autocast(*tensors: Any, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    """If autocast is on for the first tensor's device, all of them in its type, or in `dtype`."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    device = tensors[0].device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return tensors
    dtype = dtype or torch.get_autocast_dtype(device)
    floats = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(tensor.to(dtype) if tensor is not None and tensor.dtype in floats else tensor for tensor in tensors)


def is_eager(tensor: Tensor) -> bool:
    """Whether nothing is tracing or transforming the call."""
    return (
        not is_compiling()
        and type(tensor) is Tensor
        and not torch._C._are_functorch_transforms_active()
        and torch._C._get_tracing_state() is None
    )


def attend_backward_into(
    gradients: tuple[Tensor, Tensor, Tensor], grad: Tensor, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> None:
    """Writes the gradients of `q`, `k` and `v` for SiLU scores without a bias. They may be slices of one matrix."""
    _ops.attention_backward_into(*gradients, grad, q, k, v, None, *options)


def attend_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, ...]:
    """The same gradients as new tensors, which autograd tracks: differentiating them raises."""
    gradients: tuple[Tensor, ...] = _backward(grad, None, None, None, False, q, k, v, None, *options)
    return gradients[:3]


def _save(ctx: Any, options: Options, inputs: tuple[Any, ...], results: Results) -> None:
    output, log_sums = results
    ctx.options = options
    ctx.set_materialize_grads(False)
    # Autograd then refuses a backward pass after any of the lists has been changed in place.
    ctx.save_for_backward(None if log_sums is None else output, log_sums, *inputs, *_tensors_of(options))


def _gradients(ctx: Any, learns_bias: bool, grad: Tensor | None, log_sum_grad: Tensor | None) -> Any:
    output, log_sums, q, k, v, bias = ctx.saved_tensors[:6]
    if grad is None:
        grad = v.new_zeros(*q.shape[:2], v.shape[2])
    return _backward(grad, output, log_sums, log_sum_grad, learns_bias, q, k, v, bias, *ctx.options)


#: Only eager calls use it, so it can skip the operator's Python layer.
_forward = _ops.attention.default._op
_backward = _ops.attention_backward.default


class _Attention(torch.autograd.Function):
    """The operator's gradient for eager calls, whose many arguments then pass through the dispatcher only once."""

    @staticmethod
    def forward(ctx: Any, options: Options, *inputs: Any) -> Results:
        with _below_autograd():
            results: Results = _forward(*inputs, *options)
        _save(ctx, options, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled() or is_compiling():
            return None, *_gradients(ctx, ctx.needs_input_grad[4], *grads)
        with _below_autograd():
            return None, *_gradients(ctx, ctx.needs_input_grad[4], *grads)


# What `_Attention.apply` ends in. Its Python layer serves only functorch.
_apply = super(torch.autograd.Function, _Attention).apply


def _save_arguments(ctx: Any, arguments: tuple[Any, ...], results: Results) -> None:
    ctx.is_paged = arguments[-4] is not None
    _save(ctx, Options(*arguments[4:-4]), arguments[:4], results)


@register_autograd("fbgemm_rs::attention", setup_context=_save_arguments)
def _attention_backward(ctx: Any, *grads: Any) -> Any:
    if ctx.is_paged:
        raise RuntimeError("hstu_attn_varlen_func: `kv_cache` is given, but pages have no backward pass")
    return _gradients(ctx, 3 in ctx.needed, *grads)


@register_autograd("fbgemm_rs::attention_backward", "fbgemm_rs::attention_pool_backward", setup_context=lambda *_: None)
def _second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("attention over ragged sequences has no second derivative")


def pool(q: Tensor, k: Tensor, v: Tensor | None, offsets: Tensor, scale: float) -> Tensor:
    """Under autocast it takes the type of the keys, since converting those would cost more than all the rest."""
    q, v = autocast(q, v, dtype=k.dtype)
    output: Tensor = _ops.attention_pool(q, k, v, offsets, scale)[0]
    return output


@register_fake("fbgemm_rs::attention_pool")
def _pool_fake(q: Tensor, k: Tensor, v: Tensor | None, offsets: Tensor, alpha: float) -> Results:
    sequences, heads, _ = q.shape
    output = q.new_empty(sequences, heads, (k if v is None else v).shape[2])
    return output, q.new_empty(heads, sequences, dtype=torch.float32)


@register_fake("fbgemm_rs::attention_pool_backward")
def _pool_backward_fake(
    dout: Tensor, output: Tensor, log_sums: Tensor, q: Tensor, k: Tensor, v: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    return q.new_empty(q.shape), k.new_empty(k.shape), None if v is None else v.new_empty(v.shape)


def _save_pool(ctx: Any, arguments: tuple[Any, ...], results: Results) -> None:
    ctx.alpha = arguments[4]
    ctx.mark_non_differentiable(results[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*results, *arguments[:4])


@register_autograd("fbgemm_rs::attention_pool", setup_context=_save_pool)
def _pool_backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
    return () if grad is None else _ops.attention_pool_backward(grad, *ctx.saved_tensors, ctx.alpha)
