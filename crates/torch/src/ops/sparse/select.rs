//! Choosing rows by index, and the gradients of that.

use super::{numbers, with};
use crate::call::Call;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::sparse::{self, PackedTable, RowOrder};
use fbgemm::{Error, Result, Tensor};

/// The numbers of indices, rows and columns of each table.
type Sizes = [Vec<i64>; 3];
const SIZES: [&str; 3] = ["input_num_indices", "input_rows", "input_columns"];

fn same_len(name: &str, len: usize, due: usize) -> Result<()> {
    if len == due { Ok(()) } else { Err(Error::invalid(name, format_args!("{due} long"), format_args!("{len} long"))) }
}

fn packed(input: TorchTensor, indices: TorchTensor, sizes: Sizes, by_index: bool, backward: bool) -> Result<Tensor> {
    SIZES.iter().zip(&sizes).try_for_each(|(name, list)| same_len(name, list.len(), sizes[0].len()))?;
    let get = |list: usize, table: usize| size(SIZES[list], sizes[list][table]);
    let tables = (0..sizes[0].len()).map(|at| Ok(PackedTable::new(get(1, at)?, get(2, at)?, get(0, at)?)));
    let (tables, order) =
        (tables.collect::<Result<Vec<_>>>()?, if by_index { RowOrder::ByIndex } else { RowOrder::ByTable });
    with([("inputs", &input), ("indices", &indices)], |context, [input, indices]| {
        if backward {
            return sparse::select_packed_rows_backward(context, input, indices, &tables, order);
        }
        sparse::select_packed_rows(context, input, indices, &tables, order)
    })
}

/// Sizes that came as tensors. Those on a GPU are waited for.
fn read(tensors: [TorchTensor; 3]) -> Result<Sizes> {
    let list = |at: usize| with([(SIZES[at], &tensors[at])], |context, [list]| numbers(context, SIZES[at], list));
    Ok([list(0)?, list(1)?, list(2)?])
}

operators! {
    // The last three arguments tune FBGEMM's kernels.
    fbgemm "(Tensor input, Tensor indices, SymInt? consecutive_range_start=0, SymInt? consecutive_range_length=0, \
        bool? skip_indices_sorting_fwd=None) -> Tensor"
    fn index_select_dim0(
        input: TorchTensor, indices: TorchTensor, _start: Option<i64>, _len: Option<i64>, _skip: Option<bool>,
    ) -> Result<Tensor> {
        with([("input", &input), ("indices", &indices)], |context, [input, indices]| {
            Ok(sparse::select_rows(context, &[(input, indices)])?.remove(0))
        })
    }

    fbgemm "(Tensor[] input_group, Tensor[] indices_group) -> Tensor[]"
    fn group_index_select_dim0(inputs: Vec<TorchTensor>, indices: Vec<TorchTensor>) -> Result<Vec<Tensor>> {
        same_len("indices_group", indices.len(), inputs.len())?;
        let Some(first) = inputs.first() else { return Ok(Vec::new()) };
        let call = Call::on("input_group", first)?;
        let pairs = call.views("input_group", &inputs)?.into_iter().zip(call.views("indices_group", &indices)?);
        sparse::select_rows(&call.context, &pairs.collect::<Vec<_>>())
    }

    fbgemm_rs "(Tensor[] gradients, Tensor[] indices, SymInt[] rows) -> Tensor[]"
    fn index_select_backward(gradients: Vec<TorchTensor>, indices: Vec<TorchTensor>, rows: Vec<i64>) -> Result<Vec<Tensor>> {
        same_len("indices", indices.len(), gradients.len())?;
        same_len("rows", rows.len(), gradients.len())?;
        let Some(first) = gradients.first() else { return Ok(Vec::new()) };
        let call = Call::on("gradients", first)?;
        let part = |at: usize| Ok((call.view("gradients", &gradients[at])?, call.view("indices", &indices[at])?, size("rows", rows[at])?));
        sparse::select_rows_backward(&call.context, &(0..rows.len()).map(part).collect::<Result<Vec<_>>>()?)
    }

    fbgemm "(Tensor inputs, Tensor indices, SymInt[] input_num_indices, SymInt[] input_rows, SymInt[] input_columns, \
        bool permute_output_dim_0_1=False) -> Tensor"
    fn batch_index_select_dim0(
        inputs: TorchTensor, indices: TorchTensor, counts: Vec<i64>, rows: Vec<i64>, widths: Vec<i64>, by_index: bool,
    ) -> Result<Tensor> {
        packed(inputs, indices, [counts, rows, widths], by_index, false)
    }

    fbgemm_rs "(Tensor gradient, Tensor indices, SymInt[] counts, SymInt[] rows, SymInt[] widths, bool by_index) -> Tensor"
    fn batch_index_select_backward(
        gradient: TorchTensor, indices: TorchTensor, counts: Vec<i64>, rows: Vec<i64>, widths: Vec<i64>, by_index: bool,
    ) -> Result<Tensor> {
        packed(gradient, indices, [counts, rows, widths], by_index, true)
    }

    fbgemm "(Tensor inputs, Tensor indices, Tensor input_num_indices, Tensor input_rows, Tensor input_columns, \
        bool permute_output_dim_0_1=False) -> Tensor"
    fn batch_index_select_dim0_tensor(
        inputs: TorchTensor, indices: TorchTensor, counts: TorchTensor, rows: TorchTensor, widths: TorchTensor, by_index: bool,
    ) -> Result<Tensor> {
        packed(inputs, indices, read([counts, rows, widths])?, by_index, false)
    }

    // The size of the result is there for tracing.
    fbgemm_rs "(Tensor gradient, Tensor indices, Tensor counts, Tensor rows, Tensor widths, bool by_index, SymInt size) -> Tensor"
    fn batch_index_select_tensor_backward(
        gradient: TorchTensor, indices: TorchTensor, counts: TorchTensor, rows: TorchTensor, widths: TorchTensor,
        by_index: bool, _size: i64,
    ) -> Result<Tensor> {
        packed(gradient, indices, read([counts, rows, widths])?, by_index, true)
    }
}
