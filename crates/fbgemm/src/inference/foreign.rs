//! The float matrices of another program's safetensors file, as tables.

use super::catalog::Catalog;
use super::{Plan, RowType};
use crate::file::{Reader, bad};
use fbgemm_core::{Context, DType, Error, Result, Tensor, f16};
use safetensors::Dtype;

/// The type of the table that a tensor of this type becomes.
fn row_type(dtype: Dtype) -> Option<RowType> {
    match dtype {
        Dtype::F16 | Dtype::F8_E4M3 | Dtype::F8_E5M2 => Some(RowType::F16),
        Dtype::BF16 => Some(RowType::BF16),
        Dtype::F32 | Dtype::F64 => Some(RowType::F32),
        _ => None,
    }
}

/// The numbers of the tensors that can be tables, in the order of their names.
pub(super) fn matrices(reader: &Reader) -> Result<Vec<usize>> {
    let is_table = |&number: &usize| {
        let tensor = &reader.tensors[number];
        matches!(tensor.shape[..], [_, dim] if dim > 0) && row_type(tensor.dtype).is_some()
    };
    let mut numbers: Vec<_> = (0..reader.tensors.len()).filter(is_table).collect();
    if numbers.is_empty() {
        let why =
            "is a safetensors file, but not a checkpoint of fbgemm-rs, and has no matrix of floats of 8 to 64 bits";
        return Err(bad(&reader.path, why));
    }
    numbers.sort_by_key(|&number| &reader.tensors[number].name);
    Ok(numbers)
}

/// `numbers` are some of those.
pub(super) fn describe(reader: &Reader, numbers: &[usize]) -> Result<(Plan, Catalog)> {
    let mut plan = Plan::builder();
    let mut names = Vec::new();
    for tensor in numbers.iter().map(|&number| &reader.tensors[number]) {
        plan = plan.table(tensor.shape[0], tensor.shape[1], row_type(tensor.dtype).unwrap_or(RowType::F32));
        names.push(tensor.name.clone());
    }
    let plan = plan.build().map_err(|error| bad(&reader.path, format_args!("cannot be read as tables: {error}")))?;
    let mut catalog = Catalog::default();
    catalog.name_tables(names, &plan)?;
    Ok((plan, catalog))
}

/// The bytes of some rows of a tensor as those of its table.
pub(super) fn decode(dtype: Dtype, rows: Tensor) -> Result<Tensor> {
    match dtype {
        Dtype::F64 => narrow(&rows),
        Dtype::F8_E4M3 => widen(&rows, from_e4m3),
        Dtype::F8_E5M2 => widen(&rows, |code| f16::from_le_bytes([0, code])),
        _ => Ok(rows),
    }
}

fn from_e4m3(code: u8) -> f16 {
    let magnitude = match code & 0x7F {
        0x7F => f16::NAN,
        // The exponent's bias is 7, and that of F16 is 15.
        bits => f16::from_bits(u16::from(bits) << 7) * f16::from_f32_const(256.0),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

/// F16 holds every value of 8 bits.
fn widen(rows: &Tensor, value_of: impl Fn(u8) -> f16) -> Result<Tensor> {
    let mut widened = Context::cpu().zeros(DType::U8, &[rows.shape()[0], 2 * rows.shape()[1]])?;
    let (halves, _) = widened.view_mut().into_bytes()?.as_chunks_mut();
    for (half, &code) in halves.iter_mut().zip(rows.view().as_bytes()?) {
        *half = value_of(code).to_le_bytes();
    }
    Ok(widened)
}

fn narrow(rows: &Tensor) -> Result<Tensor> {
    let mut narrowed = Context::cpu().zeros(DType::U8, &[rows.shape()[0], rows.shape()[1] / 2])?;
    let (doubles, _) = rows.view().as_bytes()?.as_chunks();
    let (singles, _) = narrowed.view_mut().into_bytes()?.as_chunks_mut();
    for (single, &double) in singles.iter_mut().zip(doubles) {
        let value = f64::from_le_bytes(double);
        if value.is_finite() && (value as f32).is_infinite() {
            return Err(Error::bad_argument("input", format_args!("a table has {value:e}, which no F32 can hold")));
        }
        *single = (value as f32).to_le_bytes();
    }
    Ok(narrowed)
}
