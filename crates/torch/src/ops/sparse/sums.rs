//! Running sums, sums of segments, and ranges.

use super::with;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::{Result, Tensor, sparse};

operators! {
    fbgemm "(Tensor t_in) -> Tensor"
    fn asynchronous_complete_cumsum(values: TorchTensor) -> Result<Tensor> {
        with([("t_in", &values)], |context, [values]| sparse::complete_cumsum(context, values))
    }

    fbgemm "(Tensor values) -> Tensor"
    fn asynchronous_batched_complete_cumsum(values: TorchTensor) -> Result<Tensor> {
        with([("values", &values)], |context, [values]| sparse::complete_cumsum(context, values))
    }

    fbgemm "(Tensor t_in) -> Tensor"
    fn asynchronous_exclusive_cumsum(values: TorchTensor) -> Result<Tensor> {
        with([("t_in", &values)], |context, [values]| sparse::exclusive_cumsum(context, values))
    }

    fbgemm "(Tensor t_in) -> Tensor"
    fn asynchronous_inclusive_cumsum(values: TorchTensor) -> Result<Tensor> {
        with([("t_in", &values)], |context, [values]| sparse::inclusive_cumsum(context, values))
    }

    fbgemm "(SymInt batch_size, Tensor csr_seg, Tensor values) -> Tensor"
    fn segment_sum_csr(scale: i64, offsets: TorchTensor, values: TorchTensor) -> Result<Tensor> {
        with([("values", &values), ("csr_seg", &offsets)], |context, [values, offsets]| {
            sparse::segment_sum(context, values, offsets, size("batch_size", scale)?)
        })
    }

    fbgemm "(Tensor offsets, SymInt range_size) -> Tensor"
    fn offsets_range(offsets: TorchTensor, rows: i64) -> Result<Tensor> {
        with([("offsets", &offsets)], |context, [offsets]| sparse::offsets_range(context, offsets, size("range_size", rows)?))
    }

    fbgemm "(Tensor t_in, SymInt[]? shape=None) -> Tensor"
    fn lengths_range(lengths: TorchTensor, shape: Option<Vec<i64>>) -> Result<Tensor> {
        let product = |shape: Vec<i64>| shape.into_iter().try_fold(1usize, |all, extent| Ok(all.saturating_mul(size("shape", extent)?)));
        with([("t_in", &lengths)], |context, [lengths]| sparse::lengths_range(context, lengths, shape.map(product).transpose()?))
    }
}
