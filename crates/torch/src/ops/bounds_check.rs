//! `bounds_check_indices`.

use super::size;
use crate::call::Call;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::tbe::{BoundsCheck, ops};
use fbgemm::{Context, DType, Error, Result, View};
use fbgemm_core::internal::validate;

/// The number of bags of each feature. On a GPU this waits.
fn batch_sizes(context: &Context, starts: View<'_>, features: usize) -> Result<Vec<usize>> {
    validate::dtype("B_offsets", &starts, validate::INDICES)?;
    validate::len("B_offsets", &starts, features + 1)?;
    let starts: Vec<i64> = match starts.dtype() {
        DType::I32 => context.to_vec::<i32>(starts)?.into_iter().map(i64::from).collect(),
        _ => context.to_vec(starts)?,
    };
    starts.windows(2).map(|pair| size("each step of B_offsets", pair[1].saturating_sub(pair[0]))).collect()
}

operators! {
    // The arguments after `B_offsets` tune FBGEMM's kernels or describe its scratch memory. They change no result.
    fbgemm "(Tensor rows_per_table, Tensor(a!) indices, Tensor(b!) offsets, int bounds_check_mode, Tensor(c!) warning, \
        Tensor(d!)? weights=None, Tensor? B_offsets=None, SymInt max_B=-1, Tensor? b_t_map=None, int info_B_num_bits=-1, \
        int info_B_mask=-1, int bounds_check_version=1, bool prefetch_pipeline=False) -> ()"
    fn bounds_check_indices(
        rows: TorchTensor, indices: TorchTensor, offsets: TorchTensor, mode: i64, warning: TorchTensor,
        weights: Option<TorchTensor>, starts: Option<TorchTensor>, _max_batch: i64, _map: Option<TorchTensor>,
        _bits: i64, _mask: i64, _version: i64, _prefetch: bool,
    ) -> Result<()> {
        let call = Call::on("indices", &indices)?;
        let mode = match mode {
            0 | 6 => BoundsCheck::Fatal,
            1 | 5 => BoundsCheck::Warning,
            2 | 4 => BoundsCheck::Ignore,
            3 => BoundsCheck::None,
            _ => return Err(Error::invalid("bounds_check_mode", "from 0 to 6", mode)),
        };
        let (rows, weights) = (call.view("rows_per_table", &rows)?, call.optional("weights", &weights)?);
        let sizes = call.optional("B_offsets", &starts)?.map(|starts| batch_sizes(&call.context, starts, rows.len())).transpose()?;
        let warning = call.view_mut("warning", &warning)?;
        call.change("indices", &indices, |indices| {
            let mut weights = weights.iter().filter(|weights| !weights.is_empty());
            weights.try_for_each(|weights| validate::len("weights", weights, indices.view().len()))?;
            call.change("offsets", &offsets, |offsets| {
                ops::bounds_check_indices(&call.context, rows, indices, offsets, sizes.as_deref(), mode, Some(warning))
            })
        })
    }
}
