//! Choosing segments, rows and distinct ids.

use fbgemm::jagged::{self, KeyedSelection, Selected};
use fbgemm::{Context, Result, Tensor, View};
use fbgemm_torch_macros::operator;

fn into_list(selected: Selected) -> Vec<Tensor> {
    let mut list = vec![selected.values, selected.lengths];
    list.extend(selected.weights);
    list
}

#[operator(fbgemm, fake = [
    empty(values, [dynamic_unless(num_dense_output_rows), *values.shape[1..]]),
    empty(lengths, [*indices.shape]),
])]
fn jagged_index_select(
    context: &Context,
    values: View,
    lengths: View,
    indices: View,
    #[default(None)] num_dense_output_rows: Option<usize>,
) -> Result<Vec<Tensor>> {
    jagged::select(context, values, lengths, indices, num_dense_output_rows).map(into_list)
}

#[operator(fbgemm_rs, fake = empty(gradient, [rows, *gradient.shape[1..]]))]
fn jagged_index_select_backward(
    context: &Context,
    gradient: View,
    lengths: View,
    indices: View,
    #[symbolic] rows: usize,
) -> Result<Tensor> {
    jagged::select_backward(context, gradient, lengths, indices, rows)
}

#[operator(fbgemm, fake = empty(values, [dynamic_unless(num_dense_output_rows), *values.shape[1..]]))]
fn jagged_index_select_2d_forward_v2(
    context: &Context,
    values: View,
    indices: View,
    input_offsets: View,
    output_offsets: View,
    #[default(None)] num_dense_output_rows: Option<usize>,
) -> Result<Tensor> {
    jagged::internal::select_by_ends(context, values, indices, input_offsets, output_offsets, num_dense_output_rows)
}

#[operator(fbgemm)]
pub fn keyed_jagged_index_select_dim1(
    context: &Context,
    values: View,
    lengths: View,
    offsets: View,
    indices: View,
    #[symbolic] batch_size: usize,
    #[default(None)] weights: Option<View>,
    #[symbolic]
    #[default(None)]
    selected_lengths_sum: Option<usize>,
) -> Result<Vec<Tensor>> {
    let selection = KeyedSelection::new(lengths, offsets, indices, batch_size);
    jagged::select_keyed(context, values, weights, &selection, selected_lengths_sum).map(into_list)
}

#[operator(fbgemm_rs, fake = empty(gradient, [rows, *gradient.shape[1..]]))]
fn keyed_jagged_index_select_dim1_backward(
    context: &Context,
    gradient: View,
    lengths: View,
    offsets: View,
    indices: View,
    #[symbolic] batch_size: usize,
    #[symbolic] rows: usize,
) -> Result<Tensor> {
    let selection = KeyedSelection::new(lengths, offsets, indices, batch_size);
    jagged::select_keyed_backward(context, gradient, &selection, rows)
}

#[operator(fbgemm, fake = (empty(x_values, [dynamic(), *x_values.shape[1..]]), like(x_lengths)))]
fn jagged_slice(
    context: &Context,
    x_values: View,
    x_lengths: View,
    start: View,
    slice_length: usize,
) -> Result<(Tensor, Tensor)> {
    let slices = jagged::slice(context, x_values, x_lengths, Some(start), slice_length)?;
    Ok((slices.values, slices.lengths))
}

#[operator(fbgemm_rs, fake = empty(gradient, [rows, *gradient.shape[1..]]))]
fn jagged_slice_backward(
    context: &Context,
    gradient: View,
    x_lengths: View,
    start: View,
    slice_length: usize,
    #[symbolic] rows: usize,
) -> Result<Tensor> {
    jagged::slice_backward(context, gradient, x_lengths, Some(start), slice_length, rows)
}

#[operator(fbgemm, fake = empty(values, [dynamic(), *values.shape[1..]]))]
fn jagged_1d_to_truncated_values(
    context: &Context,
    values: View,
    lengths: View,
    max_truncated_length: usize,
) -> Result<Tensor> {
    Ok(jagged::slice(context, values, lengths, None, max_truncated_length)?.values)
}

/// The mask's length is always checked.
#[operator(fbgemm, fake = (empty(values, [dynamic(), *values.shape[1..]]), like(lengths)))]
fn masked_select_jagged_1d(
    context: &Context,
    values: View,
    lengths: View,
    mask: View,
    #[default(false)] _check_length: Option<bool>,
) -> Result<(Tensor, Tensor)> {
    let selected = jagged::select_masked(context, values, lengths, mask)?;
    Ok((selected.values, selected.lengths))
}

#[operator(fbgemm)]
fn repeat_arange(context: &Context, lengths: View) -> Result<Tensor> {
    jagged::positions(context, lengths)
}

#[operator(fbgemm, fake = empty(num_sources, [output_size], bool))]
fn get_source_mask(
    context: &Context,
    num_sources: View,
    num_targets: View,
    #[symbolic] output_size: usize,
) -> Result<Tensor> {
    jagged::source_mask(context, num_sources, num_targets, output_size)
}

#[operator(fbgemm, device = indices, fake = (
    empty(offsets, [offsets.shape[0] - 1]),
    like(offsets),
    empty(indices, [dynamic()]),
    like(indices, int64),
))]
fn jagged_unique_indices(
    context: &Context,
    hash_size_cumsum: View,
    hash_size_offsets: View,
    offsets: View,
    indices: View,
) -> Result<(Tensor, Tensor, Tensor, Tensor)> {
    let unique = jagged::unique_indices(context, hash_size_cumsum, hash_size_offsets, offsets, indices)?;
    Ok((unique.lengths, unique.offsets, unique.indices, unique.reverse_indices))
}

#[operator(fbgemm, device = indices, fake = (
    empty(indices, [(offsets.shape[0] - 1) / batch_size + 1]),
    empty(indices, [(offsets.shape[0] - 1) / batch_size + 1]),
))]
fn jagged_hash_size_cumsum(
    context: &Context,
    offsets: View,
    indices: View,
    batch_size: usize,
) -> Result<(Tensor, Tensor)> {
    jagged::internal::table_bounds(context, offsets, indices, batch_size)
}

#[operator(fbgemm, fake = empty(weights, [num_unique_indices, 2], float32))]
fn jagged_acc_weights_and_counts(
    context: &Context,
    weights: View,
    reverse_indices: View,
    num_unique_indices: usize,
) -> Result<Tensor> {
    jagged::sum_and_count(context, weights, reverse_indices, num_unique_indices)
}
