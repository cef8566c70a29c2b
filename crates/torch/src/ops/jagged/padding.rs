//! Padding, and arithmetic with padded tensors.

use fbgemm::jagged::{self, Padding};
use fbgemm::{Context, Result, Tensor, View};
use fbgemm_torch_macros::operator;

#[operator(
    fbgemm,
    also = [jagged_to_padded_dense_forward],
    fake = empty(values, [offsets[0].shape[0] - 1, *max_lengths, *values.shape[1..]]),
)]
fn jagged_to_padded_dense(
    context: &Context,
    values: View,
    offsets: Vec<View>,
    #[symbolic] max_lengths: Vec<usize>,
    #[default(0.)] padding_value: f64,
) -> Result<Tensor> {
    jagged::to_padded(context, values, &offsets, &max_lengths, padding_value.into())
}

#[operator(fbgemm, fake = empty(values, [offsets.shape[0] - 1, max_sequence_length, *values.shape[1..]]))]
fn jagged_2d_to_dense(
    context: &Context,
    values: View,
    offsets: View,
    #[symbolic] max_sequence_length: usize,
) -> Result<Tensor> {
    jagged_1d_to_dense(context, values, offsets, max_sequence_length, 0)
}

#[operator(fbgemm, fake = empty(values, [offsets.shape[0] - 1, max_sequence_length, *values.shape[1..]]))]
fn jagged_1d_to_dense(
    context: &Context,
    values: View,
    offsets: View,
    #[symbolic] max_sequence_length: usize,
    padding_value: i64,
) -> Result<Tensor> {
    jagged::to_padded(context, values, &[offsets], &[max_sequence_length], padding_value.into())
}

#[operator(fbgemm)]
fn stacked_jagged_1d_to_dense(
    context: &Context,
    values: View,
    lengths: View,
    offset_per_key: Vec<usize>,
    max_lengths_per_key: Vec<usize>,
    padding_value: i64,
) -> Result<Vec<Tensor>> {
    jagged::pack_keyed_segments(context, values, lengths, &offset_per_key, &max_lengths_per_key, padding_value.into())
}

#[operator(fbgemm)]
fn stacked_jagged_2d_to_dense(
    context: &Context,
    values: View,
    lengths: View,
    offset_per_key: Vec<usize>,
    max_lengths_per_key: Vec<usize>,
    #[default(0)] padding_value: i64,
) -> Result<Vec<Tensor>> {
    stacked_jagged_1d_to_dense(context, values, lengths, offset_per_key, max_lengths_per_key, padding_value)
}

#[operator(fbgemm, fake = empty(t_in, [lengths.shape[0], max_length, *t_in.shape[1..]]))]
fn pack_segments(context: &Context, t_in: View, lengths: View, #[symbolic] max_length: usize) -> Result<Tensor> {
    jagged::pack_segments(context, t_in, lengths, max_length, Padding::ZERO)
}

#[operator(fbgemm, results = (packed_segments, presence_mask), fake = (
    empty(t_in, [lengths.shape[0], max_length, *t_in.shape[1..]]),
    if return_presence_mask { empty(t_in, [lengths.shape[0], max_length], bool) },
))]
fn pack_segments_v2(
    context: &Context,
    t_in: View,
    lengths: View,
    #[symbolic] max_length: usize,
    #[default(false)] pad_minf: bool,
    #[default(false)] return_presence_mask: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    let padding = if pad_minf { f64::NEG_INFINITY.into() } else { Padding::ZERO };
    let packed = jagged::pack_segments(context, t_in, lengths, max_length, padding)?;
    let mask = return_presence_mask.then(|| jagged::presence_mask(context, lengths, max_length)).transpose()?;
    Ok((packed, mask))
}

#[operator(fbgemm_rs, fake = empty(packed, [total_length, *packed.shape[2..]]))]
fn unpack_segments(context: &Context, packed: View, lengths: View, #[symbolic] total_length: usize) -> Result<Tensor> {
    jagged::unpack_segments(context, packed, lengths, total_length)
}

/// FBGEMM has no `_forward` half of this one.
#[operator(fbgemm_rs, fake = like(x_values))]
fn jagged_dense_elementwise_add_jagged_output(
    context: &Context,
    x_values: View,
    x_offsets: Vec<View>,
    y: View,
) -> Result<Tensor> {
    jagged::add_padded(context, x_values, &x_offsets, &[y])
}
