//! The float matrices of another program's safetensors file, as tables.

use super::catalog::Catalog;
use super::{Plan, RowType};
use crate::file::{Reader, bad};
use fbgemm_core::{Context, DType, Error, Result, Tensor};
use safetensors::Dtype;

/// The type of the table that a tensor of this type becomes.
fn row_type(dtype: Dtype) -> Option<RowType> {
    match dtype {
        Dtype::F16 => Some(RowType::F16),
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
            "is a safetensors file, but not a checkpoint of fbgemm-rs, and has no matrix of F16, BF16, F32 or F64";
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

/// The bytes of some F64 rows as those of F32 rows.
pub(super) fn narrow(rows: &Tensor) -> Result<Tensor> {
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
