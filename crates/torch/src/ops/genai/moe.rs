//! Routing, gathering and scattering for mixtures of experts.

use super::pair;
use crate::call::Call;
use crate::ops::size;
use crate::shim::is_deterministic;
use crate::stack::operators;
use crate::tensor::TorchTensor as T;
use fbgemm::genai::moe::{self, Regrouping, Router, ScatterAdd, Tokens};
use fbgemm::{Result, Tensor, View};
use std::ops::Range;

/// Experts from `start` to `end`, among those along the last axis of `all`.
fn experts(all: View<'_>, start: Option<i64>, end: Option<i64>) -> Result<Range<usize>> {
    let count = all.shape().last().copied().unwrap_or(0);
    Ok(size("expert_start", start.unwrap_or(0))?..end.map_or(Ok(count), |end| size("expert_end", end))?)
}

fn regrouping<'a>(
    call: &Call,
    counts: &'a T,
    start: Option<i64>,
    end: Option<i64>,
    padded: Option<bool>,
) -> Result<Regrouping<'a>> {
    let counts = call.view("token_counts", counts)?;
    Ok(Regrouping::new(counts).experts(experts(counts, start, end)?).padded(padded == Some(true)))
}

fn limited<'a>(call: &Call, tokens: Tokens<'a>, valid: &'a Option<T>) -> Result<Tokens<'a>> {
    Ok(call.optional("valid_token_count", valid)?.map_or(tokens, |valid| tokens.valid_count(valid)))
}

fn gathered<'a>(call: &Call, [x, tokens, experts, scores]: [&'a T; 4], valid: &'a Option<T>) -> Result<Tokens<'a>> {
    let (tokens, experts) = (call.view("token_indices", tokens)?, call.view("expert_indices", experts)?);
    limited(call, Tokens::gathered(call.view("x", x)?, tokens, experts, call.view("scores", scores)?), valid)
}

fn gated<'a>(call: &Call, values: &'a T, gate: &'a T, valid: &'a Option<T>) -> Result<Tokens<'a>> {
    limited(call, Tokens::gated(call.view("x0", values)?, call.view("x1", gate)?), valid)
}

fn add(call: &Call, name: &'static str, target: &T, sum: ScatterAdd<'_>) -> Result<()> {
    call.change("target", target, |target| sum.named(name).any_order(!is_deterministic()).run(&call.context, target))
}

operators! {
    fbgemm "(Tensor Data, Tensor Index) -> Tensor"
    fn gather_along_first_dim(values: T, indices: T) -> Result<Tensor> {
        let call = Call::on("Data", &values)?;
        moe::internal::gather_as("gather_along_first_dim", &call.context, call.view("Data", &values)?, call.view("Index", &indices)?)
    }

    fbgemm "(Tensor(a!) Dst, Tensor Src, Tensor Index) -> ()"
    fn scatter_add_along_first_dim(target: T, source: T, indices: T) -> Result<()> {
        let call = Call::on("Dst", &target)?;
        let sum = ScatterAdd::new(call.view("Src", &source)?, call.view("Index", &indices)?);
        add(&call, "scatter_add_along_first_dim", &target, sum)
    }

    fbgemm "(Tensor(a!) out_tokens, Tensor in_tokens, Tensor token_indices, Tensor? valid_token_count=None) -> ()"
    fn scatter_add_dense_tokens(target: T, source: T, indices: T, valid: Option<T>) -> Result<()> {
        let call = Call::on("out_tokens", &target)?;
        let sum = ScatterAdd::new(call.view("in_tokens", &source)?, call.view("token_indices", &indices)?);
        let sum = call.optional("valid_token_count", &valid)?.map_or(sum, |valid| sum.valid_count(valid));
        add(&call, "scatter_add_dense_tokens", &target, sum)
    }

    fbgemm "(Tensor in_tokens, Tensor token_counts, Tensor token_indices, Tensor(a!) out_tokens) -> ()"
    fn scatter_add_padded_tokens(source: T, counts: T, indices: T, target: T) -> Result<()> {
        let call = Call::on("out_tokens", &target)?;
        let (source, indices) = (call.view("in_tokens", &source)?, call.view("token_indices", &indices)?);
        add(&call, "scatter_add_padded_tokens", &target, ScatterAdd::padded(source, indices, call.view("token_counts", &counts)?))
    }

    fbgemm "(Tensor x, Tensor token_indices, Tensor expert_indices, Tensor scores, Tensor? valid_token_count=None) -> Tensor"
    fn gather_scale_dense_tokens(x: T, tokens: T, experts: T, scores: T, valid: Option<T>) -> Result<Tensor> {
        let call = Call::on("x", &x)?;
        gathered(&call, [&x, &tokens, &experts, &scores], &valid)?.named("gather_scale_dense_tokens").run(&call.context)
    }

    fbgemm "(Tensor x, Tensor token_indices, Tensor expert_indices, Tensor scores, Tensor? scale_ub=None, \
        Tensor? valid_token_count=None) -> (Tensor, Tensor)"
    fn gather_scale_quant_dense_tokens(
        x: T, tokens: T, experts: T, scores: T, bound: Option<T>, valid: Option<T>,
    ) -> Result<(Tensor, Tensor)> {
        let call = Call::on("x", &x)?;
        let rows = gathered(&call, [&x, &tokens, &experts, &scores], &valid)?.named("gather_scale_quant_dense_tokens");
        pair(rows.quantize(&call.context, call.optional("scale_ub", &bound)?)?)
    }

    fbgemm "(Tensor x0, Tensor x1, Tensor? valid_token_count=None) -> Tensor"
    fn silu_mul(values: T, gate: T, valid: Option<T>) -> Result<Tensor> {
        let call = Call::on("x0", &values)?;
        gated(&call, &values, &gate, &valid)?.run(&call.context)
    }

    fbgemm "(Tensor x0, Tensor x1, Tensor? scale_ub=None, Tensor? valid_token_count=None) -> (Tensor, Tensor)"
    fn silu_mul_quant(values: T, gate: T, bound: Option<T>, valid: Option<T>) -> Result<(Tensor, Tensor)> {
        let call = Call::on("x0", &values)?;
        pair(gated(&call, &values, &gate, &valid)?.quantize(&call.context, call.optional("scale_ub", &bound)?)?)
    }

    fbgemm "(Tensor routing_scores, int? expert_index_start=None, int? expert_index_end=None, \
        Tensor? valid_token_count=None, int top_k=1) -> (Tensor, Tensor, Tensor)"
    fn index_shuffling(scores: T, start: Option<i64>, end: Option<i64>, valid: Option<T>, top: i64) -> Result<(Tensor, Tensor, Tensor)> {
        let call = Call::on("routing_scores", &scores)?;
        let scores = call.view("routing_scores", &scores)?;
        let mut router = Router::new(scores).experts(experts(scores, start, end)?).top(size("top_k", top)?);
        if let Some(valid) = call.optional("valid_token_count", &valid)? {
            router = router.valid_count(valid);
        }
        router.run(&call.context).map(|routes| (routes.counts, routes.experts, routes.tokens))
    }

    fbgemm "(Tensor tokens, Tensor token_counts, int? expert_start=None, int? expert_end=None, bool? is_padded=False) \
        -> (Tensor, Tensor)"
    fn combine_shuffling(tokens: T, counts: T, start: Option<i64>, end: Option<i64>, padded: Option<bool>) -> Result<(Tensor, Tensor)> {
        let call = Call::on("tokens", &tokens)?;
        let regrouping = regrouping(&call, &counts, start, end, padded)?.named("combine_shuffling");
        regrouping.by_expert(&call.context, call.view("tokens", &tokens)?).map(|found| (found.tokens, found.counts))
    }

    fbgemm "(Tensor tokens, Tensor token_counts, int? expert_start=None, int? expert_end=None, bool? is_padded=False, \
        bool? init_with_zeros=False) -> Tensor"
    fn split_shuffling(
        tokens: T, counts: T, start: Option<i64>, end: Option<i64>, padded: Option<bool>, _zeroes: Option<bool>,
    ) -> Result<Tensor> {
        let call = Call::on("tokens", &tokens)?;
        regrouping(&call, &counts, start, end, padded)?.named("split_shuffling").by_rank(&call.context, call.view("tokens", &tokens)?)
    }
}
