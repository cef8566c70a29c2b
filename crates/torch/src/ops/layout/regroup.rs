//! Regrouping, joining and adding up several matrices.

use super::{call_on_first, sizes};
use crate::call::Call;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::layout::{self, Regrouping};
use fbgemm::{Error, Result, Tensor};
use fbgemm_core::internal::validate;

fn regrouping(keys: Vec<Vec<String>>, lengths: &[Vec<i64>], groups: &[Vec<String>]) -> Result<Regrouping> {
    if !keys.iter().map(Vec::len).eq(lengths.iter().map(Vec::len)) {
        return Err(Error::invalid("lengths", "one number for each of `keys`", format_args!("{lengths:?}")));
    }
    let features = keys
        .into_iter()
        .zip(lengths)
        .map(|(keys, widths)| Ok(keys.into_iter().zip(sizes("lengths", widths)?).collect()));
    Regrouping::new(&features.collect::<Result<Vec<_>>>()?, groups)
}

operators! {
    fbgemm "(Tensor embs, str[][] keys, int[][] lengths, str[][] groups) -> (Tensor, Tensor, Tensor, int[])"
    fn kt_regroup_arguments(
        like: TorchTensor, keys: Vec<Vec<String>>, lengths: Vec<Vec<i64>>, groups: Vec<Vec<String>>,
    ) -> Result<(Tensor, Tensor, Tensor, Vec<i64>)> {
        let (call, regrouping) = (Call::on("embs", &like)?, regrouping(keys, &lengths, &groups)?);
        let (inputs, outputs) = regrouping.shapes(&call.context)?;
        let widths = regrouping.output_widths().iter().map(|&width| width as i64).collect();
        Ok((regrouping.table(&call.context)?, inputs, outputs, widths))
    }

    // The two tensors of shapes repeat what the host knows, so only their lengths are looked at.
    fbgemm "(Tensor[] pooled_embs, Tensor permutes, Tensor in_shapes, Tensor out_shapes, SymInt[] out_lengths) -> Tensor[]"
    fn permute_multi_embedding(
        matrices: Vec<TorchTensor>, permutes: TorchTensor, inputs: TorchTensor, outputs: TorchTensor, widths: Vec<i64>,
    ) -> Result<Vec<Tensor>> {
        let call = call_on_first("pooled_embs", &matrices)?;
        validate::len("in_shapes", &call.view("in_shapes", &inputs)?, matrices.len())?;
        validate::len("out_shapes", &call.view("out_shapes", &outputs)?, widths.len())?;
        let (matrices, permutes) = (call.views("pooled_embs", &matrices)?, call.view("permutes", &permutes)?);
        layout::regroup_by_table(&call.context, &matrices, permutes, &sizes("out_lengths", &widths)?)
    }

    fbgemm_rs "(Tensor[] gradients, Tensor permutes, SymInt[] in_lengths) -> Tensor[]"
    fn permute_multi_embedding_backward(gradients: Vec<TorchTensor>, permutes: TorchTensor, widths: Vec<i64>) -> Result<Vec<Tensor>> {
        let call = call_on_first("gradients", &gradients)?;
        let (gradients, permutes) = (call.views("gradients", &gradients)?, call.view("permutes", &permutes)?);
        layout::regroup_by_table_backward(&call.context, &gradients, permutes, &sizes("in_lengths", &widths)?)
    }

    fbgemm "(Tensor[] pooled_embs, str[][] keys, int[][] lengths, str[][] groups) -> Tensor[]"
    fn regroup_keyed_tensor(
        matrices: Vec<TorchTensor>, keys: Vec<Vec<String>>, lengths: Vec<Vec<i64>>, groups: Vec<Vec<String>>,
    ) -> Result<Vec<Tensor>> {
        let call = call_on_first("pooled_embs", &matrices)?;
        layout::regroup(&call.context, &call.views("pooled_embs", &matrices)?, &regrouping(keys, &lengths, &groups)?)
    }

    fbgemm_rs "(Tensor[] pooled_embeddings, int cat_dim) -> Tensor"
    fn merge_pooled_embeddings(matrices: Vec<TorchTensor>, axis: i64) -> Result<Tensor> {
        let call = call_on_first("pooled_embeddings", &matrices)?;
        layout::concatenate(&call.context, &call.views("pooled_embeddings", &matrices)?, size("cat_dim", axis)?)
    }

    fbgemm_rs "(Tensor[] input_tensors) -> Tensor"
    fn sum_reduce_to_one(matrices: Vec<TorchTensor>) -> Result<Tensor> {
        let call = call_on_first("input_tensors", &matrices)?;
        layout::sum(&call.context, &call.views("input_tensors", &matrices)?)
    }
}
