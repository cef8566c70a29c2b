//! The norm, gate, concatenation and dropout around HSTU's attention.

use fbgemm::hstu::GatedNorm;
use fbgemm::{Context, Result, Tensor, View, ViewMut};
use fbgemm_torch_macros::operator;

fn with_options<'a>(
    norm: GatedNorm<'a>,
    gate: Option<View<'a>>,
    seed: Option<View<'a>>,
    dropout: f64,
) -> GatedNorm<'a> {
    let norm = gate.map_or(norm, |gate| norm.gate(gate));
    seed.map_or(norm, |seed| norm.dropout(dropout, seed))
}

/// There is dropout only with a seed.
#[operator(fbgemm_rs)]
fn gated_norm(
    context: &Context,
    values: View,
    gate: Option<View>,
    weight: View,
    bias: View,
    seed: Option<View>,
    groups: usize,
    epsilon: f64,
    concat: bool,
    dropout: f64,
) -> Result<Tensor> {
    let norm = GatedNorm::new(values, weight, bias).groups(groups).epsilon(epsilon as f32).concat(concat);
    with_options(norm, gate, seed, dropout).run(context)
}

/// Returns the gradients of the values, the weight and the bias. The gate's goes to the first columns of `gate_gradient`.
#[operator(fbgemm_rs, device = values, fake = (like(values), like(weight), like(bias)))]
fn gated_norm_backward(
    context: &Context,
    gradient: View,
    gate_gradient: Option<ViewMut>,
    values: View,
    gate: Option<View>,
    weight: View,
    bias: View,
    seed: Option<View>,
    groups: usize,
    epsilon: f64,
    concat: bool,
    dropout: f64,
) -> Result<(Tensor, Tensor, Tensor)> {
    let norm = GatedNorm::new(values, weight, bias).groups(groups).epsilon(epsilon as f32).concat(concat);
    let norm = with_options(norm, gate, seed, dropout);
    let gradients = match gate_gradient {
        Some(gate_gradient) => norm.backward_into(context, gradient, gate_gradient)?,
        None => norm.backward(context, gradient)?,
    };
    Ok((gradients.values, gradients.weight, gradients.bias))
}
