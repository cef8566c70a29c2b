//! Permutations of bags and features.

use super::with;
use crate::call::Call;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::sparse::{self, Bags};
use fbgemm::{Result, Tensor};
use fbgemm_core::internal::validate::{self, Dense};

type Permuted = (Tensor, Tensor, Option<Tensor>);

/// Permutes the rows of the lengths, or if there is a `run`, such runs of them as one list.
fn permute(
    [order, lengths, values]: [TorchTensor; 3],
    weights: Option<TorchTensor>,
    run: Option<usize>,
    total: Option<i64>,
) -> Result<Permuted> {
    let call = Call::on("values", &values)?;
    let (order, lengths) = (call.view("permute", &order)?, Dense::new(&call.context, call.view("lengths", &lengths)?)?);
    let (lengths, run) = match (lengths.view(), run) {
        (lengths, Some(run)) => (lengths.reshape(&[lengths.len()])?, run),
        (lengths, None) => (lengths, validate::axes::<2>("lengths", &lengths)?[1]),
    };
    let bags = Bags::new(lengths, call.view("values", &values)?);
    let bags = call.optional("weights", &weights)?.into_iter().fold(bags, Bags::with_weights);
    let total = total.map(|total| size("permuted_lengths_sum", total)).transpose()?;
    let result = sparse::permute(&call.context, bags, order, run, total)?;
    Ok((result.lengths, result.values, result.weights))
}

operators! {
    fbgemm "(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None, SymInt? permuted_lengths_sum=None) \
        -> (Tensor, Tensor, Tensor?)"
    fn permute_1D_sparse_data(
        order: TorchTensor, lengths: TorchTensor, values: TorchTensor, weights: Option<TorchTensor>, total: Option<i64>,
    ) -> Result<Permuted> {
        permute([order, lengths, values], weights, Some(1), total)
    }

    fbgemm "(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None, SymInt? permuted_lengths_sum=None) \
        -> (Tensor, Tensor, Tensor?)"
    fn permute_2D_sparse_data(
        order: TorchTensor, lengths: TorchTensor, values: TorchTensor, weights: Option<TorchTensor>, total: Option<i64>,
    ) -> Result<Permuted> {
        permute([order, lengths, values], weights, None, total)
    }

    fbgemm "(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None, SymInt? permuted_lengths_sum=None) \
        -> (Tensor, Tensor, Tensor?)"
    fn permute_sparse_data(
        order: TorchTensor, lengths: TorchTensor, values: TorchTensor, weights: Option<TorchTensor>, total: Option<i64>,
    ) -> Result<Permuted> {
        permute([order, lengths, values], weights, None, total)
    }

    fbgemm "(Tensor permute, Tensor lengths, Tensor values, SymInt stride, Tensor? weights=None, \
        SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"
    fn permute_2D_sparse_data_input1D(
        order: TorchTensor, lengths: TorchTensor, values: TorchTensor, stride: i64, weights: Option<TorchTensor>,
        total: Option<i64>,
    ) -> Result<Permuted> {
        permute([order, lengths, values], weights, Some(size("stride", stride)?), total)
    }

    fbgemm "(Tensor permute, Tensor lengths, Tensor indices, Tensor? weights=None) -> (Tensor, Tensor, Tensor?)"
    fn permute_sparse_features(
        order: TorchTensor, lengths: TorchTensor, values: TorchTensor, weights: Option<TorchTensor>,
    ) -> Result<Permuted> {
        permute([order, lengths, values], weights, None, None)
    }

    fbgemm "(Tensor permute, Tensor lengths, Tensor embeddings) -> (Tensor, Tensor)"
    fn permute_sequence_embeddings(order: TorchTensor, lengths: TorchTensor, values: TorchTensor) -> Result<(Tensor, Tensor)> {
        permute([order, lengths, values], None, None, None).map(|(lengths, values, _)| (lengths, values))
    }

    fbgemm_rs "(Tensor gradient, Tensor permute, Tensor lengths, SymInt rows) -> Tensor"
    fn permute_2D_backward(gradient: TorchTensor, order: TorchTensor, lengths: TorchTensor, rows: i64) -> Result<Tensor> {
        with([("gradient", &gradient), ("permute", &order), ("lengths", &lengths)], |context, [gradient, order, lengths]| {
            let [_, run] = validate::axes("lengths", &lengths)?;
            sparse::permute_backward(context, gradient, lengths, order, run, size("rows", rows)?)
        })
    }

    fbgemm "(Tensor permute) -> Tensor"
    fn invert_permute(order: TorchTensor) -> Result<Tensor> {
        with([("permute", &order)], |context, [order]| sparse::invert_permutation(context, order))
    }

    fbgemm "(Tensor permute, Tensor input_offset, Tensor output_offset, SymInt output_size) -> Tensor"
    fn expand_into_jagged_permute(order: TorchTensor, from: TorchTensor, to: TorchTensor, rows: i64) -> Result<Tensor> {
        with([("permute", &order), ("input_offset", &from), ("output_offset", &to)], |context, [order, from, to]| {
            sparse::expand_permutation(context, order, from, to, size("output_size", rows)?)
        })
    }
}
