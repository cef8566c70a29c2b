//! Routing, gathering and scattering for mixtures of experts.

use super::codes_and_scales;
use crate::arguments::{OperatorName, TensorArgMut};
use crate::shim::is_deterministic;
use fbgemm::genai::moe::{self, Regrouping, Router, ScatterAdd, Tokens};
use fbgemm::{Context, Result, Tensor, View};
use fbgemm_torch_macros::operator;
use std::ops::Range;

/// Experts from `start` to `end`, among those along the last axis of `per_expert`.
fn experts(per_expert: View<'_>, start: Option<usize>, end: Option<usize>) -> Range<usize> {
    let count = per_expert.shape().last().copied().unwrap_or(0);
    start.unwrap_or(0)..end.unwrap_or(count)
}

fn with_valid_count<'a>(tokens: Tokens<'a>, valid_token_count: Option<View<'a>>) -> Tokens<'a> {
    valid_token_count.map_or(tokens, |count| tokens.valid_count(count))
}

fn scatter_add(context: &Context, target: TensorArgMut<'_>, scatter: ScatterAdd<'_>) -> Result<()> {
    target.change(context, |target| scatter.any_order(!is_deterministic()).run(context, target))
}

#[operator(fbgemm, fake = empty(Data, [Index.shape[0], *Data.shape[1..]]))]
fn gather_along_first_dim(context: &Context, name: OperatorName, Data: View, Index: View) -> Result<Tensor> {
    moe::internal::gather_as(name, context, Data, Index)
}

#[operator(fbgemm, fake = ())]
fn scatter_add_along_first_dim(
    context: &Context,
    name: OperatorName,
    Dst: TensorArgMut,
    Src: View,
    Index: View,
) -> Result<()> {
    scatter_add(context, Dst, ScatterAdd::new(Src, Index).named(name))
}

#[operator(fbgemm, fake = ())]
fn scatter_add_dense_tokens(
    context: &Context,
    name: OperatorName,
    out_tokens: TensorArgMut,
    in_tokens: View,
    token_indices: View,
    #[default(None)] valid_token_count: Option<View>,
) -> Result<()> {
    let mut scatter = ScatterAdd::new(in_tokens, token_indices).named(name);
    if let Some(count) = valid_token_count {
        scatter = scatter.valid_count(count);
    }
    scatter_add(context, out_tokens, scatter)
}

#[operator(fbgemm, device = out_tokens, fake = ())]
fn scatter_add_padded_tokens(
    context: &Context,
    name: OperatorName,
    in_tokens: View,
    token_counts: View,
    token_indices: View,
    out_tokens: TensorArgMut,
) -> Result<()> {
    scatter_add(context, out_tokens, ScatterAdd::padded(in_tokens, token_indices, token_counts).named(name))
}

#[operator(fbgemm, fake = empty(x, [token_indices.shape[0], *x.shape[1..]]))]
fn gather_scale_dense_tokens(
    context: &Context,
    name: OperatorName,
    x: View,
    token_indices: View,
    expert_indices: View,
    scores: View,
    #[default(None)] valid_token_count: Option<View>,
) -> Result<Tensor> {
    let tokens = Tokens::gathered(x, token_indices, expert_indices, scores).named(name);
    with_valid_count(tokens, valid_token_count).run(context)
}

#[operator(fbgemm, fake = (
    empty(x, [token_indices.shape[0], *x.shape[1..]], float8_e4m3fn),
    empty(x, [token_indices.shape[0], *x.shape[1..-1]], float32),
))]
fn gather_scale_quant_dense_tokens(
    context: &Context,
    name: OperatorName,
    x: View,
    token_indices: View,
    expert_indices: View,
    scores: View,
    #[default(None)] scale_ub: Option<View>,
    #[default(None)] valid_token_count: Option<View>,
) -> Result<(Tensor, Tensor)> {
    let tokens = Tokens::gathered(x, token_indices, expert_indices, scores).named(name);
    codes_and_scales(with_valid_count(tokens, valid_token_count).quantize(context, scale_ub)?)
}

#[operator(fbgemm, fake = like(x0))]
fn silu_mul(context: &Context, x0: View, x1: View, #[default(None)] valid_token_count: Option<View>) -> Result<Tensor> {
    with_valid_count(Tokens::gated(x0, x1), valid_token_count).run(context)
}

#[operator(fbgemm, fake = (like(x0, float8_e4m3fn), empty(x0, [*x0.shape[..-1]], float32)))]
fn silu_mul_quant(
    context: &Context,
    x0: View,
    x1: View,
    #[default(None)] scale_ub: Option<View>,
    #[default(None)] valid_token_count: Option<View>,
) -> Result<(Tensor, Tensor)> {
    codes_and_scales(with_valid_count(Tokens::gated(x0, x1), valid_token_count).quantize(context, scale_ub)?)
}

#[operator(fbgemm, fake = (
    empty(routing_scores, [routing_scores.shape[1] + 2], int32),
    empty(routing_scores, [routing_scores.shape[0] * top_k], int32),
    empty(routing_scores, [routing_scores.shape[0] * top_k], int32),
))]
fn index_shuffling(
    context: &Context,
    routing_scores: View,
    #[default(None)] expert_index_start: Option<usize>,
    #[default(None)] expert_index_end: Option<usize>,
    #[default(None)] valid_token_count: Option<View>,
    #[default(1)] top_k: usize,
) -> Result<(Tensor, Tensor, Tensor)> {
    let experts = experts(routing_scores, expert_index_start, expert_index_end);
    let mut router = Router::new(routing_scores).experts(experts).top(top_k);
    if let Some(count) = valid_token_count {
        router = router.valid_count(count);
    }
    let routes = router.run(context)?;
    Ok((routes.counts, routes.experts, routes.tokens))
}

fn regrouping(
    token_counts: View<'_>,
    start: Option<usize>,
    end: Option<usize>,
    is_padded: Option<bool>,
) -> Regrouping<'_> {
    Regrouping::new(token_counts).experts(experts(token_counts, start, end)).padded(is_padded == Some(true))
}

#[operator(fbgemm)]
fn combine_shuffling(
    context: &Context,
    name: OperatorName,
    tokens: View,
    token_counts: View,
    #[default(None)] expert_start: Option<usize>,
    #[default(None)] expert_end: Option<usize>,
    #[default(false)] is_padded: Option<bool>,
) -> Result<(Tensor, Tensor)> {
    let combined =
        regrouping(token_counts, expert_start, expert_end, is_padded).named(name).by_expert(context, tokens)?;
    Ok((combined.tokens, combined.counts))
}

#[operator(fbgemm, fake = like(tokens))]
fn split_shuffling(
    context: &Context,
    name: OperatorName,
    tokens: View,
    token_counts: View,
    #[default(None)] expert_start: Option<usize>,
    #[default(None)] expert_end: Option<usize>,
    #[default(false)] is_padded: Option<bool>,
    #[default(false)] _init_with_zeros: Option<bool>,
) -> Result<Tensor> {
    regrouping(token_counts, expert_start, expert_end, is_padded).named(name).by_rank(context, tokens)
}
