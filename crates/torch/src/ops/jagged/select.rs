//! Choosing segments, rows and distinct ids.

use super::{hint, size};
use crate::call::Call;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::jagged::{self, KeyedSelection, Selected};
use fbgemm::{Result, Tensor};

fn listed(chosen: Selected) -> Vec<Tensor> {
    [chosen.values, chosen.lengths].into_iter().chain(chosen.weights).collect()
}

fn keyed<'a>(call: &Call, [lengths, offsets, indices]: [&'a TorchTensor; 3], batch: i64) -> Result<KeyedSelection<'a>> {
    let (lengths, offsets) = (call.view("lengths", lengths)?, call.view("offsets", offsets)?);
    Ok(KeyedSelection::new(lengths, offsets, call.view("indices", indices)?, size("batch_size", batch)?))
}

operators! {
    fbgemm "(Tensor values, Tensor lengths, Tensor indices, int? num_dense_output_rows=None) -> Tensor[]"
    fn jagged_index_select(
        values: TorchTensor, lengths: TorchTensor, indices: TorchTensor, rows: Option<i64>,
    ) -> Result<Vec<Tensor>> {
        let call = Call::on("values", &values)?;
        let (values, lengths) = (call.view("values", &values)?, call.view("lengths", &lengths)?);
        let (indices, rows) = (call.view("indices", &indices)?, hint("num_dense_output_rows", rows)?);
        jagged::select(&call.context, values, lengths, indices, rows).map(listed)
    }

    fbgemm_rs "(Tensor gradient, Tensor lengths, Tensor indices, SymInt rows) -> Tensor"
    fn jagged_index_select_backward(gradient: TorchTensor, lengths: TorchTensor, indices: TorchTensor, rows: i64) -> Result<Tensor> {
        let call = Call::on("gradient", &gradient)?;
        let (gradient, lengths) = (call.view("gradient", &gradient)?, call.view("lengths", &lengths)?);
        let (indices, rows) = (call.view("indices", &indices)?, size("rows", rows)?);
        jagged::select_backward(&call.context, gradient, lengths, indices, rows)
    }

    fbgemm "(Tensor values, Tensor indices, Tensor input_offsets, Tensor output_offsets, int? num_dense_output_rows=None) -> Tensor"
    fn jagged_index_select_2d_forward_v2(
        values: TorchTensor, indices: TorchTensor, ends: TorchTensor, new_ends: TorchTensor, rows: Option<i64>,
    ) -> Result<Tensor> {
        let call = Call::on("values", &values)?;
        let (values, indices) = (call.view("values", &values)?, call.view("indices", &indices)?);
        let (ends, new_ends) = (call.view("input_offsets", &ends)?, call.view("output_offsets", &new_ends)?);
        jagged::internal::select_by_ends(&call.context, values, indices, ends, new_ends, hint("num_dense_output_rows", rows)?)
    }

    fbgemm "(Tensor values, Tensor lengths, Tensor offsets, Tensor indices, SymInt batch_size, Tensor? weights=None, \
        SymInt? selected_lengths_sum=None) -> Tensor[]"
    fn keyed_jagged_index_select_dim1(
        values: TorchTensor, lengths: TorchTensor, offsets: TorchTensor, indices: TorchTensor, batch: i64,
        weights: Option<TorchTensor>, rows: Option<i64>,
    ) -> Result<Vec<Tensor>> {
        let call = Call::on("values", &values)?;
        let (values, weights) = (call.view("values", &values)?, call.optional("weights", &weights)?);
        let (selection, rows) = (keyed(&call, [&lengths, &offsets, &indices], batch)?, hint("selected_lengths_sum", rows)?);
        jagged::select_keyed(&call.context, values, weights, &selection, rows).map(listed)
    }

    fbgemm_rs "(Tensor gradient, Tensor lengths, Tensor offsets, Tensor indices, SymInt batch_size, SymInt rows) -> Tensor"
    fn keyed_jagged_index_select_dim1_backward(
        gradient: TorchTensor, lengths: TorchTensor, offsets: TorchTensor, indices: TorchTensor, batch: i64, rows: i64,
    ) -> Result<Tensor> {
        let call = Call::on("gradient", &gradient)?;
        let (gradient, selection) = (call.view("gradient", &gradient)?, keyed(&call, [&lengths, &offsets, &indices], batch)?);
        jagged::select_keyed_backward(&call.context, gradient, &selection, size("rows", rows)?)
    }

    fbgemm "(Tensor x_values, Tensor x_lengths, Tensor start, int slice_length) -> (Tensor, Tensor)"
    fn jagged_slice(values: TorchTensor, lengths: TorchTensor, start: TorchTensor, length: i64) -> Result<(Tensor, Tensor)> {
        let call = Call::on("x_values", &values)?;
        let (values, lengths) = (call.view("x_values", &values)?, call.view("x_lengths", &lengths)?);
        let (start, length) = (call.view("start", &start)?, size("slice_length", length)?);
        jagged::slice(&call.context, values, lengths, Some(start), length).map(|slices| (slices.values, slices.lengths))
    }

    fbgemm_rs "(Tensor gradient, Tensor x_lengths, Tensor start, int slice_length, SymInt rows) -> Tensor"
    fn jagged_slice_backward(
        gradient: TorchTensor, lengths: TorchTensor, start: TorchTensor, length: i64, rows: i64,
    ) -> Result<Tensor> {
        let call = Call::on("gradient", &gradient)?;
        let (gradient, lengths) = (call.view("gradient", &gradient)?, call.view("x_lengths", &lengths)?);
        let (start, length) = (call.view("start", &start)?, size("slice_length", length)?);
        jagged::slice_backward(&call.context, gradient, lengths, Some(start), length, size("rows", rows)?)
    }

    fbgemm "(Tensor values, Tensor lengths, int max_truncated_length) -> Tensor"
    fn jagged_1d_to_truncated_values(values: TorchTensor, lengths: TorchTensor, length: i64) -> Result<Tensor> {
        let call = Call::on("values", &values)?;
        let (values, lengths) = (call.view("values", &values)?, call.view("lengths", &lengths)?);
        Ok(jagged::slice(&call.context, values, lengths, None, size("max_truncated_length", length)?)?.values)
    }

    // The mask's length is always checked.
    fbgemm "(Tensor values, Tensor lengths, Tensor mask, bool? check_length=False) -> (Tensor, Tensor)"
    fn masked_select_jagged_1d(
        values: TorchTensor, lengths: TorchTensor, mask: TorchTensor, _check: Option<bool>,
    ) -> Result<(Tensor, Tensor)> {
        let call = Call::on("values", &values)?;
        let (values, lengths) = (call.view("values", &values)?, call.view("lengths", &lengths)?);
        let kept = jagged::select_masked(&call.context, values, lengths, call.view("mask", &mask)?)?;
        Ok((kept.values, kept.lengths))
    }

    fbgemm "(Tensor lengths) -> Tensor"
    fn repeat_arange(lengths: TorchTensor) -> Result<Tensor> {
        let call = Call::on("lengths", &lengths)?;
        jagged::positions(&call.context, call.view("lengths", &lengths)?)
    }

    fbgemm "(Tensor num_sources, Tensor num_targets, SymInt output_size) -> Tensor"
    fn get_source_mask(sources: TorchTensor, targets: TorchTensor, len: i64) -> Result<Tensor> {
        let call = Call::on("num_sources", &sources)?;
        let (sources, targets) = (call.view("num_sources", &sources)?, call.view("num_targets", &targets)?);
        jagged::source_mask(&call.context, sources, targets, size("output_size", len)?)
    }

    fbgemm "(Tensor hash_size_cumsum, Tensor hash_size_offsets, Tensor offsets, Tensor indices) -> (Tensor, Tensor, Tensor, Tensor)"
    fn jagged_unique_indices(
        bases: TorchTensor, tables: TorchTensor, offsets: TorchTensor, indices: TorchTensor,
    ) -> Result<(Tensor, Tensor, Tensor, Tensor)> {
        let call = Call::on("indices", &indices)?;
        let (bases, tables) = (call.view("hash_size_cumsum", &bases)?, call.view("hash_size_offsets", &tables)?);
        let (offsets, indices) = (call.view("offsets", &offsets)?, call.view("indices", &indices)?);
        let unique = jagged::unique_indices(&call.context, bases, tables, offsets, indices)?;
        Ok((unique.lengths, unique.offsets, unique.indices, unique.reverse_indices))
    }

    fbgemm "(Tensor offsets, Tensor indices, int batch_size) -> (Tensor, Tensor)"
    fn jagged_hash_size_cumsum(offsets: TorchTensor, indices: TorchTensor, batch: i64) -> Result<(Tensor, Tensor)> {
        let call = Call::on("indices", &indices)?;
        let (offsets, indices) = (call.view("offsets", &offsets)?, call.view("indices", &indices)?);
        jagged::internal::table_bounds(&call.context, offsets, indices, size("batch_size", batch)?)
    }

    fbgemm "(Tensor weights, Tensor reverse_indices, int num_unique_indices) -> Tensor"
    fn jagged_acc_weights_and_counts(weights: TorchTensor, indices: TorchTensor, count: i64) -> Result<Tensor> {
        let call = Call::on("weights", &weights)?;
        let (weights, indices) = (call.view("weights", &weights)?, call.view("reverse_indices", &indices)?);
        jagged::sum_and_count(&call.context, weights, indices, size("num_unique_indices", count)?)
    }
}
