//! The operators behind `single_query_attention`. Without `v`, the keys are the values too.

use fbgemm::hstu::Pool;
use fbgemm::{Context, Result, Tensor, View};
use fbgemm_torch_macros::operator;

fn pool<'a>(q: View<'a>, k: View<'a>, v: Option<View<'a>>, offsets: View<'a>, alpha: f64) -> Pool<'a> {
    let pool = Pool::new(q, k, offsets).alpha(alpha as f32);
    match v {
        Some(values) => pool.values(values),
        None => pool,
    }
}

#[operator(fbgemm_rs)]
fn attention_pool(
    context: &Context,
    q: View,
    k: View,
    v: Option<View>,
    offsets: View,
    alpha: f64,
) -> Result<(Tensor, Option<Tensor>)> {
    let attended = pool(q, k, v, offsets, alpha).run(context)?;
    Ok((attended.output, attended.log_sums))
}

#[operator(fbgemm_rs)]
fn attention_pool_backward(
    context: &Context,
    dout: View,
    output: View,
    log_sums: View,
    q: View,
    k: View,
    v: Option<View>,
    offsets: View,
    alpha: f64,
) -> Result<(Tensor, Tensor, Option<Tensor>)> {
    let gradients = pool(q, k, v, offsets, alpha).backward_of(context, output, log_sums, dout)?;
    Ok((gradients.queries, gradients.keys, gradients.values))
}
