//! Joining the batches of several features. The results are the indices, the offsets or lengths, and the weights.

use fbgemm::{Context, DType, Result, Tensor, View, layout};
use fbgemm_core::internal::validate;
use fbgemm_torch_macros::operator;

/// On a GPU this waits.
fn read_flags(context: &Context, include_last_offsets: View<'_>) -> Result<Vec<bool>> {
    validate::dtype("include_last_offsets", &include_last_offsets, &[DType::Bool])?;
    let bytes = context.to_vec::<u8>(include_last_offsets.reinterpret(DType::U8)?)?;
    Ok(bytes.into_iter().map(|byte| byte != 0).collect())
}

#[operator(fbgemm)]
fn tbe_input_combine(
    context: &Context,
    indices_list: Vec<View>,
    offsets_list: Vec<View>,
    per_sample_weights: Vec<View>,
    include_last_offsets: View,
) -> Result<(Tensor, Tensor, Tensor)> {
    let has_last = read_flags(context, include_last_offsets)?;
    let combined =
        layout::combine_by_offsets(context, &indices_list, &offsets_list, &per_sample_weights, &has_last, None)?;
    Ok((combined.indices, combined.bags, combined.weights))
}

#[operator(fbgemm)]
fn padding_fused_tbe_input_combine(
    context: &Context,
    indices_list: Vec<View>,
    offsets_list: Vec<View>,
    per_sample_weights: Vec<View>,
    include_last_offsets: View,
    batch_size: usize,
) -> Result<(Tensor, Tensor, Tensor)> {
    let has_last = read_flags(context, include_last_offsets)?;
    let combined = layout::combine_by_offsets(
        context,
        &indices_list,
        &offsets_list,
        &per_sample_weights,
        &has_last,
        Some(batch_size),
    )?;
    Ok((combined.indices, combined.bags, combined.weights))
}

#[operator(fbgemm)]
fn tbe_input_combine_with_length(
    context: &Context,
    indices_list: Vec<View>,
    lengths_list: Vec<View>,
    per_sample_weights: Vec<View>,
) -> Result<(Tensor, Tensor, Tensor)> {
    let combined = layout::combine_by_lengths(context, &indices_list, &lengths_list, &per_sample_weights, None)?;
    Ok((combined.indices, combined.bags, combined.weights))
}

#[operator(fbgemm)]
fn padding_fused_tbe_input_combine_with_length(
    context: &Context,
    indices_list: Vec<View>,
    lengths_list: Vec<View>,
    per_sample_weights: Vec<View>,
    batch_size: usize,
) -> Result<(Tensor, Tensor, Tensor)> {
    let combined =
        layout::combine_by_lengths(context, &indices_list, &lengths_list, &per_sample_weights, Some(batch_size))?;
    Ok((combined.indices, combined.bags, combined.weights))
}
