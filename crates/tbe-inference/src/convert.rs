//! Between values and the rows of a table.

use crate::plan::Layout;
use crate::update::scatter_rows;
use crate::{Plan, RowType};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_quantize::{Format, dequantize, quantize};
use fbgemm_segments::Operator;

fn format(plan: &Plan, row_type: RowType) -> Result<Format> {
    match row_type {
        RowType::FP8 => Ok(Format::hfp8(plan.fp8)),
        _ => Ok(Format::nbit(row_type.bits() as u32)?.with_parameters_first()),
    }
}

/// The number of rows in `view`, which must have this width.
fn rows_of(context: &Context, name: &str, view: &View<'_>, width: usize) -> Result<usize> {
    validate::device(name, view, context)?;
    let [rows, _] = validate::axes(name, view)?;
    validate::shape(name, view, &[rows, width]).map(|()| rows)
}

/// The elements of a tensor as `[rows, width]` of another type.
fn recast(tensor: &Tensor, dtype: DType, rows: usize, width: usize) -> Result<View<'_>> {
    let view = tensor.view();
    assert_eq!(rows * width * dtype.size(), view.len() * view.dtype().size());
    // SAFETY: these are the bytes of the borrowed tensor, and any bits are elements.
    unsafe { View::from_raw_parts(view.as_ptr(), dtype, view.device(), &[rows, width], &[width, 1]) }
}

/// Turns `[n, dim]` values into `[n, row bytes]` rows of one of the plan's tables, with zeros for padding.
///
/// Values are F32, F16 or BF16 for a quantized table, and have the table's own type otherwise.
/// [`Format::nbit`] and [`Format::hfp8`] have the rules for rounding, NaN and huge values.
///
/// # Errors
/// If the values' type, shape or device does not fit, or no F16 can hold a row's scale or bias.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_inference::{Plan, RowType, quantize_rows};
///
/// let context = Context::cpu();
/// let plan = Plan::builder().table(9, 2, RowType::Int4).build()?;
/// let rows = quantize_rows(&context, &plan, 0, View::from(&[0.0f32, 15.0]).reshape(&[1, 2])?)?;
/// // The scale and the bias as `f16`, and then the codes.
/// assert_eq!(rows.view().as_bytes()?[..5], [0, 0x3C, 0, 0, 0xF0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn quantize_rows<'a>(context: &Context, plan: &Plan, table: usize, values: impl Into<View<'a>>) -> Result<Tensor> {
    Operator::run(context, "quantize_rows", |op| {
        let Layout { row_bytes, table, .. } = plan.layout(table)?;
        let values = values.into();
        let rows = rows_of(context, "values", &values, table.dim)?;
        let used = table.row_type.used_bytes(table.dim);
        let packed = match table.row_type.dtype() {
            Some(dtype) => validate::dtype("values", &values, &[dtype]).and_then(|()| context.copy(values))?,
            None => quantize(context, values, &format(plan, table.row_type)?)?,
        };
        if used == row_bytes && packed.dtype() == DType::U8 {
            return Ok(packed);
        }
        let mut padded = context.zeros(DType::U8, &[rows, row_bytes])?;
        scatter_rows(op, recast(&packed, DType::U8, rows, used)?, None, padded.view_mut(), row_bytes)?;
        Ok(padded)
    })
}

/// Turns `[n, row bytes]` rows of one of the plan's tables into `[n, dim]` values, which are F32 for a quantized table
/// and have the table's own type otherwise.
///
/// # Errors
/// If the rows' type, shape or device does not fit.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_inference::{Plan, RowType, dequantize_rows, quantize_rows};
///
/// let context = Context::cpu();
/// let plan = Plan::builder().table(9, 2, RowType::Int8).build()?;
/// let rows = quantize_rows(&context, &plan, 0, View::from(&[1.0f32, 256.0]).reshape(&[1, 2])?)?;
/// assert_eq!(context.to_vec::<f32>(&dequantize_rows(&context, &plan, 0, &rows)?)?, [1.0, 256.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn dequantize_rows<'a>(context: &Context, plan: &Plan, table: usize, rows: impl Into<View<'a>>) -> Result<Tensor> {
    Operator::run(context, "dequantize_rows", |_| {
        let Layout { row_bytes, table, .. } = plan.layout(table)?;
        let rows = rows.into();
        validate::dtype("rows", &rows, &[DType::U8])?;
        let count = rows_of(context, "rows", &rows, row_bytes)?;
        let used = rows.narrow(1, 0, table.row_type.used_bytes(table.dim))?;
        match table.row_type.dtype() {
            Some(dtype) => context.copy(recast(&context.copy(used)?, dtype, count, table.dim)?),
            None => dequantize(context, used, &format(plan, table.row_type)?, DType::F32),
        }
    })
}
