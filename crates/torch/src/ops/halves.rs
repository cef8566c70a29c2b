//! The forward halves of the operators that select rows and columns, as graphs that FBGEMM has exported hold them.
//!
//! After their results most return what FBGEMM saves for its own backward kernels. A graph only counts those tensors,
//! so here they are empty.

use super::check_len;
use super::jagged::select::keyed_jagged_index_select_dim1;
use super::sparse::select::{batch_index_select_dim0, batch_index_select_dim0_tensor, group_index_select_dim0};
use crate::arguments::OperatorName;
use fbgemm::{Context, DType, Result, Tensor, View, layout};
use fbgemm_torch_macros::operator;

fn with_saved(context: &Context, mut results: Vec<Tensor>, saved: usize) -> Result<Vec<Tensor>> {
    for _ in 0..saved {
        results.push(context.zeros(DType::I64, &[0])?);
    }
    Ok(results)
}

/// `inputs` are each group's indices, and then each group's table.
#[operator(fbgemm)]
fn group_index_select_dim0_gpu_impl(context: &Context, inputs: Vec<View>, group_size: usize) -> Result<Vec<Tensor>> {
    check_len("inputs", inputs.len(), group_size.saturating_mul(2))?;
    let (indices, tables) = inputs.split_at(group_size);
    with_saved(context, group_index_select_dim0(tables.to_vec(), indices.to_vec())?, 2)
}

#[operator(fbgemm, also = [batch_index_select_dim0_forward_cuda_impl])]
fn batch_index_select_dim0_forward_cpu_impl(
    context: &Context,
    name: OperatorName,
    inputs: View,
    indices: View,
    #[symbolic] input_num_indices: Vec<usize>,
    #[symbolic] input_rows: Vec<usize>,
    #[symbolic] input_columns: Vec<usize>,
    permute_output_dim_0_1: bool,
) -> Result<Vec<Tensor>> {
    let by_index = permute_output_dim_0_1;
    let selected =
        batch_index_select_dim0(context, inputs, indices, input_num_indices, input_rows, input_columns, by_index)?;
    with_saved(context, vec![selected], if name.ends_with("cpu_impl") { 5 } else { 6 })
}

#[operator(fbgemm, also = [batch_index_select_dim0_tensor_forward_cuda_impl])]
fn batch_index_select_dim0_tensor_forward_cpu_impl(
    context: &Context,
    name: OperatorName,
    inputs: View,
    indices: View,
    input_num_indices: View,
    input_rows: View,
    input_columns: View,
    permute_output_dim_0_1: bool,
) -> Result<Vec<Tensor>> {
    let by_index = permute_output_dim_0_1;
    let selected = batch_index_select_dim0_tensor(
        context,
        inputs,
        indices,
        input_num_indices,
        input_rows,
        input_columns,
        by_index,
    )?;
    with_saved(context, vec![selected], if name.ends_with("cpu_impl") { 1 } else { 6 })
}

#[operator(fbgemm)]
fn keyed_jagged_index_select_dim1_forward(
    context: &Context,
    values: View,
    lengths: View,
    offsets: View,
    indices: View,
    #[symbolic] batch_size: usize,
    weights: Option<View>,
    #[symbolic] selected_lengths_sum: Option<usize>,
) -> Result<Vec<Tensor>> {
    let total = selected_lengths_sum;
    let selected =
        keyed_jagged_index_select_dim1(context, values, lengths, offsets, indices, batch_size, weights, total)?;
    with_saved(context, selected, 2)
}

/// With `reverse` it is the gradient of `permute_multi_embedding`. The host knows what the two tensors of shapes say.
#[operator(fbgemm)]
fn permute_multi_embedding_function(
    context: &Context,
    pooled_embs: Vec<View>,
    permutes: View,
    _in_shapes: View,
    _out_shapes: View,
    #[symbolic] out_lengths: Vec<usize>,
    #[default(false)] reverse: bool,
) -> Result<Vec<Tensor>> {
    if reverse {
        return layout::regroup_by_table_backward(context, &pooled_embs, permutes, &out_lengths);
    }
    layout::regroup_by_table(context, &pooled_embs, permutes, &out_lengths)
}
