//! Regrouping, joining and adding up several matrices.

use crate::arguments::TensorArg;
use fbgemm::layout::{self, Regrouping};
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_core::internal::validate;
use fbgemm_torch_macros::operator;

fn regrouping(keys: &[Vec<&str>], lengths: &[Vec<usize>], groups: &[Vec<&str>]) -> Result<Regrouping> {
    if !keys.iter().map(Vec::len).eq(lengths.iter().map(Vec::len)) {
        return Err(Error::invalid("lengths", "one number for each of `keys`", format_args!("{lengths:?}")));
    }
    let mut features = Vec::with_capacity(keys.len());
    for (names, dims) in keys.iter().zip(lengths) {
        features.push(names.iter().copied().zip(dims.iter().copied()).collect());
    }
    Regrouping::new(&features, groups)
}

/// `embs` only gives the device.
#[operator(fbgemm)]
fn kt_regroup_arguments(
    context: &Context,
    _embs: TensorArg,
    keys: Vec<Vec<&str>>,
    lengths: Vec<Vec<usize>>,
    groups: Vec<Vec<&str>>,
) -> Result<(Tensor, Tensor, Tensor, Vec<i64>)> {
    let regrouping = regrouping(&keys, &lengths, &groups)?;
    let (in_shapes, out_shapes) = regrouping.shapes(context)?;
    let out_lengths = regrouping.output_widths().iter().map(|&width| width as i64).collect();
    Ok((regrouping.table(context)?, in_shapes, out_shapes, out_lengths))
}

/// The two tensors of shapes repeat what the host knows, so only their lengths are looked at.
#[operator(fbgemm)]
fn permute_multi_embedding(
    context: &Context,
    pooled_embs: Vec<View>,
    permutes: View,
    in_shapes: View,
    out_shapes: View,
    #[symbolic] out_lengths: Vec<usize>,
) -> Result<Vec<Tensor>> {
    validate::len("in_shapes", &in_shapes, pooled_embs.len())?;
    validate::len("out_shapes", &out_shapes, out_lengths.len())?;
    layout::regroup_by_table(context, &pooled_embs, permutes, &out_lengths)
}

#[operator(fbgemm_rs)]
fn permute_multi_embedding_backward(
    context: &Context,
    gradients: Vec<View>,
    permutes: View,
    #[symbolic] in_lengths: Vec<usize>,
) -> Result<Vec<Tensor>> {
    layout::regroup_by_table_backward(context, &gradients, permutes, &in_lengths)
}

#[operator(fbgemm)]
fn regroup_keyed_tensor(
    context: &Context,
    pooled_embs: Vec<View>,
    keys: Vec<Vec<&str>>,
    lengths: Vec<Vec<usize>>,
    groups: Vec<Vec<&str>>,
) -> Result<Vec<Tensor>> {
    layout::regroup(context, &pooled_embs, &regrouping(&keys, &lengths, &groups)?)
}
