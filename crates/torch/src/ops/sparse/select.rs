//! Choosing rows by index, and the gradients of that.

use crate::arguments::size;
use crate::contexts;
use crate::ops::{check_len, read_integers};
use fbgemm::sparse::{self, PackedTable, RowOrder};
use fbgemm::{Context, Result, Tensor, View};
use fbgemm_torch_macros::operator;

/// The last three arguments tune FBGEMM's kernels.
#[operator(fbgemm, fake = empty(input, [indices.shape[0], *input.shape[1..]]))]
fn index_select_dim0(
    context: &Context,
    input: View,
    indices: View,
    #[symbolic]
    #[default(0)]
    _consecutive_range_start: Option<i64>,
    #[symbolic]
    #[default(0)]
    _consecutive_range_length: Option<i64>,
    #[default(None)] _skip_indices_sorting_fwd: Option<bool>,
) -> Result<Tensor> {
    Ok(sparse::select_rows(context, &[(input, indices)])?.remove(0))
}

#[operator(fbgemm)]
pub fn group_index_select_dim0(input_group: Vec<View>, indices_group: Vec<View>) -> Result<Vec<Tensor>> {
    check_len("indices_group", indices_group.len(), input_group.len())?;
    let Some(first) = input_group.first() else { return Ok(Vec::new()) };
    let context = contexts::current(first.device())?;
    let groups: Vec<_> = input_group.into_iter().zip(indices_group).collect();
    sparse::select_rows(&context, &groups)
}

#[operator(fbgemm_rs)]
fn index_select_backward(
    gradients: Vec<View>,
    indices: Vec<View>,
    #[symbolic] rows: Vec<usize>,
) -> Result<Vec<Tensor>> {
    check_len("indices", indices.len(), gradients.len())?;
    check_len("rows", rows.len(), gradients.len())?;
    let Some(first) = gradients.first() else { return Ok(Vec::new()) };
    let context = contexts::current(first.device())?;
    let groups: Vec<_> = (0..rows.len()).map(|group| (gradients[group], indices[group], rows[group])).collect();
    sparse::select_rows_backward(&context, &groups)
}

fn packed_tables(num_indices: &[usize], rows: &[usize], columns: &[usize]) -> Result<Vec<PackedTable>> {
    check_len("input_rows", rows.len(), num_indices.len())?;
    check_len("input_columns", columns.len(), num_indices.len())?;
    Ok((0..rows.len()).map(|table| PackedTable::new(rows[table], columns[table], num_indices[table])).collect())
}

/// As [`packed_tables`], for sizes that came as tensors. Those on a GPU are waited for.
fn read_packed_tables(num_indices: View<'_>, rows: View<'_>, columns: View<'_>) -> Result<Vec<PackedTable>> {
    let read = |name: &str, list: View<'_>| -> Result<Vec<usize>> {
        let context = contexts::current(list.device())?;
        read_integers(&context, name, list)?.into_iter().map(|value| size(name, value)).collect()
    };
    packed_tables(
        &read("input_num_indices", num_indices)?,
        &read("input_rows", rows)?,
        &read("input_columns", columns)?,
    )
}

fn row_order(by_index: bool) -> RowOrder {
    if by_index { RowOrder::ByIndex } else { RowOrder::ByTable }
}

#[operator(fbgemm)]
pub fn batch_index_select_dim0(
    context: &Context,
    inputs: View,
    indices: View,
    #[symbolic] input_num_indices: Vec<usize>,
    #[symbolic] input_rows: Vec<usize>,
    #[symbolic] input_columns: Vec<usize>,
    #[default(false)] permute_output_dim_0_1: bool,
) -> Result<Tensor> {
    let tables = packed_tables(&input_num_indices, &input_rows, &input_columns)?;
    sparse::select_packed_rows(context, inputs, indices, &tables, row_order(permute_output_dim_0_1))
}

#[operator(fbgemm_rs)]
fn batch_index_select_backward(
    context: &Context,
    gradient: View,
    indices: View,
    #[symbolic] counts: Vec<usize>,
    #[symbolic] rows: Vec<usize>,
    #[symbolic] widths: Vec<usize>,
    by_index: bool,
) -> Result<Tensor> {
    let tables = packed_tables(&counts, &rows, &widths)?;
    sparse::select_packed_rows_backward(context, gradient, indices, &tables, row_order(by_index))
}

#[operator(fbgemm, fake = empty(inputs, [dynamic()]))]
pub fn batch_index_select_dim0_tensor(
    context: &Context,
    inputs: View,
    indices: View,
    input_num_indices: View,
    input_rows: View,
    input_columns: View,
    #[default(false)] permute_output_dim_0_1: bool,
) -> Result<Tensor> {
    let tables = read_packed_tables(input_num_indices, input_rows, input_columns)?;
    sparse::select_packed_rows(context, inputs, indices, &tables, row_order(permute_output_dim_0_1))
}

/// The size of the result is there for tracing.
#[operator(fbgemm_rs, fake = empty(gradient, [size]))]
fn batch_index_select_tensor_backward(
    context: &Context,
    gradient: View,
    indices: View,
    counts: View,
    rows: View,
    widths: View,
    by_index: bool,
    #[symbolic] _size: i64,
) -> Result<Tensor> {
    let tables = read_packed_tables(counts, rows, widths)?;
    sparse::select_packed_rows_backward(context, gradient, indices, &tables, row_order(by_index))
}
