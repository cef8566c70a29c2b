//! Joining two jagged tensors, and cutting one in two.

use fbgemm::{Context, Result, Tensor, View, jagged};
use fbgemm_torch_macros::operator;

#[operator(fbgemm_rs)]
fn concat_2D_jagged(
    context: &Context,
    values_left: View,
    values_right: View,
    offsets_left: Option<View>,
    offsets_right: Option<View>,
) -> Result<(Tensor, Tensor)> {
    let joined = jagged::concat(context, values_left, offsets_left, values_right, offsets_right)?;
    Ok((joined.values, joined.offsets))
}

#[operator(fbgemm_rs, fake = (
    empty(values, [total_len_left, *values.shape[1..]]),
    empty(values, [values.shape[0] - total_len_left, *values.shape[1..]]),
))]
fn split_2D_jagged(
    context: &Context,
    values: View,
    offsets_left: Option<View>,
    offsets_right: Option<View>,
    #[symbolic] total_len_left: usize,
) -> Result<(Tensor, Tensor)> {
    let parts = jagged::split(context, values, offsets_left, offsets_right, total_len_left)?;
    Ok((parts.left, parts.right))
}
