//! Unary embeddings.

use super::with;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::sparse::{self, UnaryLookups};
use fbgemm::{Result, Tensor};

operators! {
    fbgemm "(Tensor weight, Tensor table_offsets, Tensor offsets, Tensor indices) -> Tensor"
    fn batched_unary_embeddings(
        weight: TorchTensor, tables: TorchTensor, offsets: TorchTensor, indices: TorchTensor,
    ) -> Result<Tensor> {
        let arguments = [("weight", &weight), ("table_offsets", &tables), ("offsets", &offsets), ("indices", &indices)];
        with(arguments, |context, [weight, tables, offsets, indices]| {
            sparse::unary_embeddings(context, weight, &UnaryLookups::new(tables, offsets, indices))
        })
    }

    fbgemm_rs "(Tensor gradient, Tensor table_offsets, Tensor offsets, Tensor indices, SymInt rows) -> Tensor"
    fn batched_unary_embeddings_backward(
        gradient: TorchTensor, tables: TorchTensor, offsets: TorchTensor, indices: TorchTensor, rows: i64,
    ) -> Result<Tensor> {
        let arguments = [("gradient", &gradient), ("table_offsets", &tables), ("offsets", &offsets), ("indices", &indices)];
        with(arguments, |context, [gradient, tables, offsets, indices]| {
            sparse::unary_embeddings_backward(context, gradient, &UnaryLookups::new(tables, offsets, indices), size("rows", rows)?)
        })
    }
}
