//! Padding, and arithmetic with padded tensors.

use super::{hint, size, sizes};
use crate::call::Call;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::jagged::{self, Padding};
use fbgemm::{Result, Tensor};

fn to_dense(values: &TorchTensor, offsets: &TorchTensor, length: i64, padding: i64) -> Result<Tensor> {
    let call = Call::on("values", values)?;
    let (values, offsets) = (call.view("values", values)?, call.view("offsets", offsets)?);
    let length = size("max_sequence_length", length)?;
    jagged::to_padded(&call.context, values, &[offsets], &[length], padding.into())
}

fn stacked(
    values: &TorchTensor,
    lengths: &TorchTensor,
    starts: &[i64],
    longest: &[i64],
    padding: i64,
) -> Result<Vec<Tensor>> {
    let call = Call::on("values", values)?;
    let (values, lengths) = (call.view("values", values)?, call.view("lengths", lengths)?);
    let (starts, longest) = (sizes("offset_per_key", starts)?, sizes("max_lengths_per_key", longest)?);
    jagged::pack_keyed_segments(&call.context, values, lengths, &starts, &longest, padding.into())
}

fn pack(
    values: &TorchTensor,
    lengths: &TorchTensor,
    length: i64,
    padding: Padding,
    mask: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    let call = Call::on("t_in", values)?;
    let (values, lengths, length) =
        (call.view("t_in", values)?, call.view("lengths", lengths)?, size("max_length", length)?);
    let packed = jagged::pack_segments(&call.context, values, lengths, length, padding)?;
    Ok((packed, mask.then(|| jagged::presence_mask(&call.context, lengths, length)).transpose()?))
}

operators! {
    fbgemm "(Tensor values, Tensor[] offsets, SymInt[] max_lengths, float padding_value=0.) -> Tensor"
    fn jagged_to_padded_dense(values: TorchTensor, offsets: Vec<TorchTensor>, lengths: Vec<i64>, padding: f64) -> Result<Tensor> {
        let call = Call::on("values", &values)?;
        let (values, offsets) = (call.view("values", &values)?, call.views("offsets", &offsets)?);
        jagged::to_padded(&call.context, values, &offsets, &sizes("max_lengths", &lengths)?, padding.into())
    }

    fbgemm "(Tensor values, Tensor offsets, SymInt max_sequence_length) -> Tensor"
    fn jagged_2d_to_dense(values: TorchTensor, offsets: TorchTensor, length: i64) -> Result<Tensor> {
        to_dense(&values, &offsets, length, 0)
    }

    fbgemm "(Tensor values, Tensor offsets, SymInt max_sequence_length, int padding_value) -> Tensor"
    fn jagged_1d_to_dense(values: TorchTensor, offsets: TorchTensor, length: i64, padding: i64) -> Result<Tensor> {
        to_dense(&values, &offsets, length, padding)
    }

    fbgemm "(Tensor values, Tensor lengths, int[] offset_per_key, int[] max_lengths_per_key, int padding_value) -> Tensor[]"
    fn stacked_jagged_1d_to_dense(
        values: TorchTensor, lengths: TorchTensor, starts: Vec<i64>, longest: Vec<i64>, padding: i64,
    ) -> Result<Vec<Tensor>> {
        stacked(&values, &lengths, &starts, &longest, padding)
    }

    fbgemm "(Tensor values, Tensor lengths, int[] offset_per_key, int[] max_lengths_per_key, int padding_value=0) -> Tensor[]"
    fn stacked_jagged_2d_to_dense(
        values: TorchTensor, lengths: TorchTensor, starts: Vec<i64>, longest: Vec<i64>, padding: i64,
    ) -> Result<Vec<Tensor>> {
        stacked(&values, &lengths, &starts, &longest, padding)
    }

    fbgemm "(Tensor t_in, Tensor lengths, SymInt max_length) -> Tensor"
    fn pack_segments(values: TorchTensor, lengths: TorchTensor, length: i64) -> Result<Tensor> {
        Ok(pack(&values, &lengths, length, Padding::ZERO, false)?.0)
    }

    fbgemm "(Tensor t_in, Tensor lengths, SymInt max_length, bool pad_minf=False, bool return_presence_mask=False) \
        -> (Tensor packed_segments, Tensor? presence_mask)"
    fn pack_segments_v2(
        values: TorchTensor, lengths: TorchTensor, length: i64, minus_infinity: bool, mask: bool,
    ) -> Result<(Tensor, Option<Tensor>)> {
        pack(&values, &lengths, length, if minus_infinity { f64::NEG_INFINITY.into() } else { Padding::ZERO }, mask)
    }

    fbgemm_rs "(Tensor packed, Tensor lengths, SymInt total_length) -> Tensor"
    fn unpack_segments(packed: TorchTensor, lengths: TorchTensor, rows: i64) -> Result<Tensor> {
        let call = Call::on("packed", &packed)?;
        let (packed, lengths) = (call.view("packed", &packed)?, call.view("lengths", &lengths)?);
        jagged::unpack_segments(&call.context, packed, lengths, size("total_length", rows)?)
    }

    fbgemm_rs "(Tensor dense, Tensor[] x_offsets, SymInt? total_L) -> Tensor"
    fn dense_to_jagged(dense: TorchTensor, offsets: Vec<TorchTensor>, rows: Option<i64>) -> Result<Tensor> {
        let call = Call::on("dense", &dense)?;
        let (dense, offsets) = (call.view("dense", &dense)?, call.views("x_offsets", &offsets)?);
        jagged::from_padded(&call.context, dense, &offsets, hint("total_L", rows)?)
    }

    fbgemm_rs "(Tensor x_values, Tensor[] x_offsets, Tensor y) -> Tensor"
    fn jagged_dense_elementwise_add(values: TorchTensor, offsets: Vec<TorchTensor>, y: TorchTensor) -> Result<Tensor> {
        let call = Call::on("x_values", &values)?;
        let (values, offsets) = (call.view("x_values", &values)?, call.views("x_offsets", &offsets)?);
        jagged::add_to_padded(&call.context, values, &offsets, call.view("y", &y)?)
    }

    fbgemm_rs "(Tensor x_values, Tensor[] x_offsets, Tensor[] y) -> Tensor"
    fn jagged_dense_elementwise_add_jagged_output(
        values: TorchTensor, offsets: Vec<TorchTensor>, y: Vec<TorchTensor>,
    ) -> Result<Tensor> {
        let call = Call::on("x_values", &values)?;
        let (values, offsets) = (call.view("x_values", &values)?, call.views("x_offsets", &offsets)?);
        jagged::add_padded(&call.context, values, &offsets, &call.views("y", &y)?)
    }

    fbgemm_rs "(Tensor x_values, Tensor[] x_offsets, Tensor y) -> Tensor"
    fn jagged_dense_elementwise_mul(values: TorchTensor, offsets: Vec<TorchTensor>, y: TorchTensor) -> Result<Tensor> {
        let call = Call::on("x_values", &values)?;
        let (values, offsets) = (call.view("x_values", &values)?, call.views("x_offsets", &offsets)?);
        jagged::multiply_padded(&call.context, values, &offsets, call.view("y", &y)?)
    }
}
