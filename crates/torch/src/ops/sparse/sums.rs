//! Prefix sums, sums of segments, and ranges.

use fbgemm::{Context, Result, Tensor, View, sparse};
use fbgemm_torch_macros::operator;

#[operator(fbgemm, fake = empty(t_in, [*t_in.shape[..-1], t_in.shape[-1] + 1]))]
fn asynchronous_complete_cumsum(context: &Context, t_in: View) -> Result<Tensor> {
    sparse::complete_cumsum(context, t_in)
}

#[operator(fbgemm, fake = empty(values, [*values.shape[..-1], values.shape[-1] + 1]))]
fn asynchronous_batched_complete_cumsum(context: &Context, values: View) -> Result<Tensor> {
    sparse::complete_cumsum(context, values)
}

#[operator(fbgemm, fake = like(t_in))]
fn asynchronous_exclusive_cumsum(context: &Context, t_in: View) -> Result<Tensor> {
    sparse::exclusive_cumsum(context, t_in)
}

#[operator(fbgemm, fake = like(t_in))]
fn asynchronous_inclusive_cumsum(context: &Context, t_in: View) -> Result<Tensor> {
    sparse::inclusive_cumsum(context, t_in)
}

#[operator(fbgemm, device = values, fake = empty(values, [csr_seg.numel() - 1]))]
fn segment_sum_csr(context: &Context, #[symbolic] batch_size: usize, csr_seg: View, values: View) -> Result<Tensor> {
    sparse::segment_sum(context, values, csr_seg, batch_size)
}

#[operator(fbgemm, fake = empty(offsets, [range_size]))]
fn offsets_range(context: &Context, offsets: View, #[symbolic] range_size: usize) -> Result<Tensor> {
    sparse::offsets_range(context, offsets, range_size)
}

#[operator(fbgemm)]
pub fn lengths_range(
    context: &Context,
    t_in: View,
    #[symbolic]
    #[default(None)]
    shape: Option<Vec<usize>>,
) -> Result<Tensor> {
    let total = shape.map(|shape| shape.into_iter().fold(1, usize::saturating_mul));
    sparse::lengths_range(context, t_in, total)
}
