//! Merging requests, and making them up.

use super::{numbers, with};
use crate::call::Call;
use crate::ops::size;
use crate::shim::{ABI_VERSION, torch};
use crate::slots::{FromSlot, IntoSlot};
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::sparse::internal::Take;
use fbgemm::sparse::{self, Requests};
use fbgemm::{Device, Error, Result, Tensor, View};

/// A `max_batch_size` of zero or less asks for no padding.
fn requests(offsets: View<'_>, ads: i64, broadcast: bool, padded_ads: i64) -> Result<Requests<'_>> {
    let mut requests = Requests::new(offsets, size("num_ads_in_batch", ads)?);
    (requests.broadcast, requests.padded_ads) = (broadcast, usize::try_from(padded_ads).ok().filter(|&ads| ads > 0));
    Ok(requests)
}

/// A negative `total` is unknown. Without broadcasting, there are as many values as before.
fn reorder(
    values: &[TorchTensor],
    [from, to, starts]: [TorchTensor; 3],
    ads: i64,
    broadcast: bool,
    padded_ads: i64,
    total: i64,
) -> Result<Tensor> {
    let call = Call::on("cat_ad_offsets", &from)?;
    let (from, to) = (call.view("cat_ad_offsets", &from)?, call.view("reordered_cat_ad_offsets", &to)?);
    let (values, requests) = (
        call.views("cat_ad_indices", values)?,
        requests(call.view("batch_offsets", &starts)?, ads, broadcast, padded_ads)?,
    );
    let given = || values.iter().filter_map(|part| part.shape().first().copied()).fold(0, usize::saturating_add);
    let total = usize::try_from(total).ok().or((!broadcast).then(given));
    sparse::reorder_ad_values(&call.context, &values, from, to, &requests, total)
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
            _ => Err(Error::invalid("pinned_memory", "false where torch cannot pin the result", "true")),
        }
    }
}

operators! {
    fbgemm "(Tensor cat_ad_lengths, Tensor batch_offsets, SymInt num_ads_in_batch, bool broadcast_lengths=False, \
        SymInt max_batch_size=0) -> Tensor"
    fn reorder_batched_ad_lengths(
        lengths: TorchTensor, starts: TorchTensor, ads: i64, broadcast: bool, padded_ads: i64,
    ) -> Result<Tensor> {
        with([("cat_ad_lengths", &lengths), ("batch_offsets", &starts)], |context, [lengths, starts]| {
            sparse::reorder_ad_lengths(context, lengths, &requests(starts, ads, broadcast, padded_ads)?)
        })
    }

    fbgemm "(Tensor cat_ad_offsets, Tensor cat_ad_indices, Tensor reordered_cat_ad_offsets, Tensor batch_offsets, \
        SymInt num_ads_in_batch, bool broadcast_indices=False, SymInt num_indices_after_broadcast=-1) -> Tensor"
    fn reorder_batched_ad_indices(
        from: TorchTensor, values: TorchTensor, to: TorchTensor, starts: TorchTensor, ads: i64, broadcast: bool, total: i64,
    ) -> Result<Tensor> {
        reorder(&[values], [from, to, starts], ads, broadcast, 0, if broadcast { total } else { -1 })
    }

    fbgemm "(Tensor cat_sequence_embeddings_offsets, Tensor cat_sequence_embeddings, \
        Tensor reordered_cat_sequence_embeddings_offsets, Tensor batch_offsets, SymInt num_items_in_batch) -> Tensor"
    fn reorder_batched_sequence_embeddings(
        from: TorchTensor, values: TorchTensor, to: TorchTensor, starts: TorchTensor, ads: i64,
    ) -> Result<Tensor> {
        reorder(&[values], [from, to, starts], ads, false, 0, -1)
    }

    fbgemm "(Tensor cat_ad_offsets, Tensor[] cat_ad_indices, Tensor reordered_cat_ad_offsets, Tensor batch_offsets, \
        SymInt num_ads_in_batch, bool broadcast_indices, SymInt total_num_indices, bool pinned_memory=False, \
        SymInt max_batch_size=0) -> Tensor"
    fn cat_reorder_batched_ad_indices(
        from: TorchTensor, values: Vec<TorchTensor>, to: TorchTensor, starts: TorchTensor, ads: i64, broadcast: bool,
        total: i64, pin: bool, padded_ads: i64,
    ) -> Result<TorchTensor> {
        let result = reorder(&values, [from, to, starts], ads, broadcast, padded_ads, total)?;
        if pin && result.device() == Device::Cpu { pinned(result) } else { Ok(result.into()) }
    }

    // Two offsets give one count for all rows. They may be on the CPU, which saves waiting for a GPU.
    fbgemm "(Tensor input, Tensor k_offsets, bool requires_unique) -> Tensor"
    fn bottom_k_per_row(input: TorchTensor, offsets: TorchTensor, distinct: bool) -> Result<Tensor> {
        with([("input", &input), ("k_offsets", &offsets)], |context, [input, offsets]| {
            if offsets.len() != 2 {
                return sparse::internal::first_of_rows(context, input, Take::Between(context.copy(offsets)?.view()), distinct);
            }
            let ends = numbers(context, "k_offsets", offsets)?;
            let count = usize::try_from(ends[1].saturating_sub(ends[0]));
            let count = count.map_err(|_| Error::invalid("k_offsets", "in rising order", format_args!("{ends:?}")))?;
            sparse::internal::first_of_rows(context, input, Take::Each(count), distinct)
        })
    }

    // `place` is any tensor on the result's device.
    fbgemm_rs "(Tensor place, float a, SymInt n, int seed) -> Tensor"
    fn zipf(place: TorchTensor, exponent: f64, count: i64, seed: i64) -> Result<Tensor> {
        sparse::zipf(&Call::on("place", &place)?.context, exponent, size("n", count)?, seed as u64)
    }
}
