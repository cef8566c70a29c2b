//! Merging requests, and making them up.

use crate::devices::TorchDevice;
use crate::ops::read_integers;
use crate::shim::{ABI_VERSION, torch};
use crate::slots::{FromSlot, IntoSlot};
use crate::tensor::TorchTensor;
use crate::{contexts, shim};
use fbgemm::sparse::internal::Take;
use fbgemm::sparse::{self, Requests};
use fbgemm::{Context, Device, Error, Result, Tensor, View};
use fbgemm_torch_macros::operator;

/// A `max_batch_size` of zero or less asks for no padding.
fn requests(batch_offsets: View<'_>, ads: usize, broadcast: bool, max_batch_size: i64) -> Requests<'_> {
    let mut requests = Requests::new(batch_offsets, ads);
    requests.broadcast = broadcast;
    requests.padded_ads = usize::try_from(max_batch_size).ok().filter(|&ads| ads > 0);
    requests
}

fn rows_in(parts: &[View<'_>]) -> usize {
    parts.iter().filter_map(|part| part.shape().first().copied()).fold(0, usize::saturating_add)
}

/// Without broadcasting there are as many values as before, so that their number needs no wait for the GPU.
fn reorder(
    context: &Context,
    values: &[View<'_>],
    offsets: View<'_>,
    reordered_offsets: View<'_>,
    requests: &Requests<'_>,
    total: Option<usize>,
) -> Result<Tensor> {
    let total = total.or((!requests.broadcast).then(|| rows_in(values)));
    sparse::reorder_ad_values(context, values, offsets, reordered_offsets, requests, total)
}

/// A copy of a tensor on the CPU in memory that a GPU can read directly.
fn pinned(tensor: Tensor) -> Result<TorchTensor> {
    let mut stack = [tensor.into_slot()?, None::<i64>.into_slot()?];
    // SAFETY: the operator takes a tensor and an optional device, which it owns from here on, and returns a tensor.
    unsafe {
        match torch().shim.torch_call_dispatcher(
            c"aten::_pin_memory".as_ptr(),
            c"".as_ptr(),
            stack.as_mut_ptr(),
            ABI_VERSION,
        ) {
            0 => TorchTensor::take(stack[0]),
            _ => Err(Error::bad_argument("pinned_memory", "`pinned_memory` is set, but torch cannot pin the result")),
        }
    }
}

#[operator(fbgemm)]
fn reorder_batched_ad_lengths(
    context: &Context,
    cat_ad_lengths: View,
    batch_offsets: View,
    #[symbolic] num_ads_in_batch: usize,
    #[default(false)] broadcast_lengths: bool,
    #[symbolic]
    #[default(0)]
    max_batch_size: i64,
) -> Result<Tensor> {
    let requests = requests(batch_offsets, num_ads_in_batch, broadcast_lengths, max_batch_size);
    sparse::reorder_ad_lengths(context, cat_ad_lengths, &requests)
}

/// A negative `num_indices_after_broadcast` is unknown.
#[operator(fbgemm)]
fn reorder_batched_ad_indices(
    context: &Context,
    cat_ad_offsets: View,
    cat_ad_indices: View,
    reordered_cat_ad_offsets: View,
    batch_offsets: View,
    #[symbolic] num_ads_in_batch: usize,
    #[default(false)] broadcast_indices: bool,
    #[symbolic]
    #[default(-1)]
    num_indices_after_broadcast: i64,
) -> Result<Tensor> {
    let requests = requests(batch_offsets, num_ads_in_batch, broadcast_indices, 0);
    let total = usize::try_from(num_indices_after_broadcast).ok().filter(|_| broadcast_indices);
    reorder(context, &[cat_ad_indices], cat_ad_offsets, reordered_cat_ad_offsets, &requests, total)
}

#[operator(fbgemm, fake = like(cat_sequence_embeddings))]
fn reorder_batched_sequence_embeddings(
    context: &Context,
    cat_sequence_embeddings_offsets: View,
    cat_sequence_embeddings: View,
    reordered_cat_sequence_embeddings_offsets: View,
    batch_offsets: View,
    #[symbolic] num_items_in_batch: usize,
) -> Result<Tensor> {
    let requests = requests(batch_offsets, num_items_in_batch, false, 0);
    reorder(
        context,
        &[cat_sequence_embeddings],
        cat_sequence_embeddings_offsets,
        reordered_cat_sequence_embeddings_offsets,
        &requests,
        None,
    )
}

/// A negative `total_num_indices` is unknown.
#[operator(fbgemm)]
fn cat_reorder_batched_ad_indices(
    context: &Context,
    cat_ad_offsets: View,
    cat_ad_indices: Vec<View>,
    reordered_cat_ad_offsets: View,
    batch_offsets: View,
    #[symbolic] num_ads_in_batch: usize,
    broadcast_indices: bool,
    #[symbolic] total_num_indices: i64,
    #[default(false)] pinned_memory: bool,
    #[symbolic]
    #[default(0)]
    max_batch_size: i64,
) -> Result<TorchTensor> {
    let requests = requests(batch_offsets, num_ads_in_batch, broadcast_indices, max_batch_size);
    let total = usize::try_from(total_num_indices).ok();
    let result = reorder(context, &cat_ad_indices, cat_ad_offsets, reordered_cat_ad_offsets, &requests, total)?;
    if pinned_memory && result.device() == Device::Cpu { pinned(result) } else { Ok(result.into()) }
}

/// Two offsets give one count for all rows. They may be on the CPU, which saves waiting for a GPU.
#[operator(fbgemm)]
fn bottom_k_per_row(context: &Context, input: View, k_offsets: View, requires_unique: bool) -> Result<Tensor> {
    if k_offsets.len() != 2 {
        let offsets = context.copy(k_offsets)?;
        return sparse::internal::first_of_rows(context, input, Take::Between(offsets.view()), requires_unique);
    }
    let offsets = read_integers(context, "k_offsets", k_offsets)?;
    let falling = |_| Error::invalid("k_offsets", "in rising order", format_args!("{offsets:?}"));
    let count = usize::try_from(offsets[1].saturating_sub(offsets[0])).map_err(falling)?;
    sparse::internal::first_of_rows(context, input, Take::Each(count), requires_unique)
}

/// The result is on torch's current GPU, or on the CPU if there is none.
#[operator(fbgemm, explicit, untraceable)]
fn zipf_cuda(a: f64, n: usize, seed: i64) -> Result<Tensor> {
    let device = TorchDevice::current_gpu()?.map_or_else(shim::cpu, |gpu| shim::gpu(gpu.ordinal()));
    sparse::zipf(&*contexts::current(device)?, a, n, seed as u64)
}
