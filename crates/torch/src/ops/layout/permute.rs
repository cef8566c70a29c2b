//! Rearranging the columns of one matrix.

use super::sizes;
use crate::call::Call;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::layout::{self, Permutation};
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_core::internal::validate::{self, Dense};

fn permute(
    [matrix, offsets, order, permuted_offsets]: [TorchTensor; 4],
    operator: impl FnOnce(&Context, View<'_>, &Permutation<'_>) -> Result<Tensor>,
) -> Result<Tensor> {
    let call = Call::on("pooled_embs", &matrix)?;
    let (offsets, order) = (call.view("offset_dim_list", &offsets)?, call.view("permute_list", &order)?);
    let permutation = Permutation::new(offsets, order, call.view("inv_offset_dim_list", &permuted_offsets)?);
    operator(&call.context, call.view("pooled_embs", &matrix)?, &permutation)
}

/// The permutations have several names each, and `others` are this file's other operators. The gradient follows
/// `permute_list` backwards, so nothing needs its inverse.
macro_rules! permutations {
    ($($function:path: $($name:ident)*;)* => $($others:tt)*) => {
        operators! {
            $($(
                fbgemm "(Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list, Tensor inv_offset_dim_list, \
                    Tensor inv_permute_list) -> Tensor"
                fn $name(
                    matrix: TorchTensor, offsets: TorchTensor, order: TorchTensor, permuted: TorchTensor, _inverse: TorchTensor,
                ) -> Result<Tensor> {
                    permute([matrix, offsets, order, permuted], |context, matrix, order| $function(context, matrix, order))
                }
            )*)*
            $($others)*
        }
    };
}

permutations! {
    layout::permute_features:
        permute_pooled_embs permute_pooled_embs_split permute_pooled_embs_auto_grad permute_pooled_embs_auto_grad_split;
    layout::select_features:
        permute_duplicate_pooled_embs permute_duplicate_pooled_embs_split permute_duplicate_pooled_embs_auto_grad
        permute_duplicate_pooled_embs_auto_grad_split;
    =>
    fbgemm_rs "(Tensor gradient, Tensor offset_dim_list, Tensor permute_list, Tensor inv_offset_dim_list, SymInt width) -> Tensor"
    fn permute_pooled_embs_backward(
        gradient: TorchTensor, offsets: TorchTensor, order: TorchTensor, permuted: TorchTensor, width: i64,
    ) -> Result<Tensor> {
        permute([gradient, offsets, order, permuted], |context, gradient, permutation| {
            layout::permute_features_backward(context, gradient, permutation, size("width", width)?)
        })
    }

    fbgemm "(Tensor grad_output, int[] num_features_per_rank) -> Tensor"
    fn recat_embedding_grad_output(gradient: TorchTensor, counts: Vec<i64>) -> Result<Tensor> {
        let call = Call::on("grad_output", &gradient)?;
        let (gradient, counts) = (call.view("grad_output", &gradient)?, sizes("num_features_per_rank", &counts)?);
        let [rows, features, width] = validate::axes("grad_output", &gradient)?;
        if counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count)) != Some(features) {
            return Err(Error::invalid("num_features_per_rank", format_args!("of sum {features}"), format_args!("{counts:?}")));
        }
        let (gradient, widths): (_, Vec<_>) = (Dense::new(&call.context, gradient)?, counts.iter().map(|count| count * width).collect());
        layout::split_columns(&call.context, gradient.view().reshape(&[rows, features * width])?, &widths)
    }

    fbgemm "(Tensor grad_output, int[] dim_sum_per_rank) -> Tensor"
    fn recat_embedding_grad_output_mixed_D(gradient: TorchTensor, widths: Vec<i64>) -> Result<Tensor> {
        let call = Call::on("grad_output", &gradient)?;
        layout::split_columns(&call.context, call.view("grad_output", &gradient)?, &sizes("dim_sum_per_rank", &widths)?)
    }

    fbgemm "(Tensor grad_output, Tensor dim_sum_per_rank, Tensor cumsum_dim_sum_per_rank) -> Tensor"
    fn recat_embedding_grad_output_mixed_D_batch(gradient: TorchTensor, widths: TorchTensor, starts: TorchTensor) -> Result<Tensor> {
        let call = Call::on("grad_output", &gradient)?;
        let (widths, starts) = (call.view("dim_sum_per_rank", &widths)?, call.view("cumsum_dim_sum_per_rank", &starts)?);
        layout::internal::split_columns_at(&call.context, call.view("grad_output", &gradient)?, widths, starts)
    }
}
