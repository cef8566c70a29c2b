//! Works on a row of a square at a time.

use super::{Formula, Job};
use crate::squares::layout::{Square, Squares};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result, Tensor, View, bf16, f16};
use fbgemm_segments::Operator;
use fbgemm_simd::combine;
use std::num::Wrapping;
use std::ops::Sub;

/// The bytes that a task of padding writes.
const TASK_BYTES: usize = 1 << 18;

/// Writes row `row` of a square of differences.
///
/// # Safety
/// `values` must have the square's side and one more element of type `T`, and `to` room for the side.
unsafe fn subtract<T: Copy + Sub<Output = T>>(values: *const u8, row: usize, side: usize, to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe {
        let values = std::slice::from_raw_parts(values.cast::<T>(), side + 1);
        for (column, &other) in values[1..].iter().enumerate() {
            to.cast::<T>().add(column).write(values[row] - other);
        }
    }
}

pub(super) fn fill(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let dtype = job.values.dtype();
    let size = dtype.size();
    let result = Shared(job.result.data::<u8>());
    let (pitch, per_segment) = job.dense_strides();
    let subtract = match dtype {
        DType::F32 => subtract::<f32>,
        DType::F16 => subtract::<f16>,
        DType::BF16 => subtract::<bf16>,
        DType::F64 => subtract::<f64>,
        DType::I32 => subtract::<Wrapping<i32>>,
        _ => subtract::<Wrapping<i64>>,
    };
    job.squares.for_each_band(op, &|Square { segment, start, side, source }, rows| {
        let values = job.values.as_ptr();
        for row in rows {
            let byte = (start + row * side) * size;
            let dense = job.dense.as_ptr().wrapping_add((segment * per_segment + row * pitch) * size);
            let to = result.at(byte);
            // SAFETY: a checked square lies inside the values and the result, fits a dense matrix, and has its sources.
            // Arithmetic has been asked only of numbers, and no other task has this row.
            unsafe {
                match job.formula {
                    Formula::Unpad => to.copy_from_nonoverlapping(dense, side * size),
                    Formula::Multiply => combine(op, dtype, true, [values.add(byte), dense], to, side),
                    Formula::Subtract => subtract(values.add(source * size), row, side, to),
                }
            }
        }
    })
}

pub(super) fn pad(
    op: &Operator<'_>,
    squares: &Squares<'_>,
    values: View<'_>,
    filler: u64,
    result: &Tensor,
) -> Result<()> {
    let squares = squares.checked(op)?;
    if result.view().is_empty() {
        return Ok(());
    }
    let size = values.dtype().size();
    let length = result.shape()[1];
    let pitch = length * size;
    let padding: Vec<_> = filler.to_ne_bytes().into_iter().cycle().take(pitch).collect();
    let result = Shared(result.data::<u8>());
    op.parallel_ranges(squares.len() * length, TASK_BYTES.div_ceil(pitch), &|rows| {
        for at in rows {
            let Square { start, side, .. } = squares[at / length];
            let row = at % length;
            let copied = if row < side { side * size } else { 0 };
            let from = values.as_ptr().wrapping_add((start + row.min(side) * side) * size);
            // SAFETY: a checked square lies inside the values and fits its matrix, and no other task has this row.
            unsafe {
                result.at(at * pitch).copy_from_nonoverlapping(from, copied);
                result.at(at * pitch + copied).copy_from_nonoverlapping(padding.as_ptr(), pitch - copied);
            }
        }
    });
    Ok(())
}
