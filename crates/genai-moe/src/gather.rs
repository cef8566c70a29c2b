//! Choosing tokens by index.

use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

/// `values[indices]`, for any type. The rows of `values` lie along its first axis.
///
/// # Errors
/// If an index is outside `values`.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_genai_moe::gather;
///
/// let context = Context::cpu();
/// assert_eq!(context.to_vec::<i32>(&gather(&context, &[10, 20, 30], &[2, 2, 0])?)?, [30, 30, 10]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn gather<'a>(context: &Context, values: impl Into<View<'a>>, indices: impl Into<View<'a>>) -> Result<Tensor> {
    gather_as("gather", context, values.into(), indices.into())
}

/// As [`gather`], with the name that errors get.
pub fn gather_as(name: &'static str, context: &Context, values: View<'_>, indices: View<'_>) -> Result<Tensor> {
    Operator::run(context, name, |op| {
        let indices = Ints::vector(op, "indices", indices)?;
        #[cfg(feature = "gpu")]
        if let Some(result) = try_with_tma(op, values, &indices)? {
            return Ok(result);
        }
        fbgemm_segments::gather(op, "values", values, &indices)
    })
}

/// The result from Hopper's TMA, if the rows are large enough to pay for it.
#[cfg(feature = "gpu")]
fn try_with_tma(op: &Operator<'_>, values: View<'_>, indices: &Ints<'_>) -> Result<Option<Tensor>> {
    use crate::bulk::{self, Direction};
    use crate::indexed::{IndexedRows, ValidCount};
    use fbgemm_core::{DType, Device};

    const MIN_ROW_BYTES: usize = 512;

    let (table_rows, width) = fbgemm_segments::rows_of(op, "values", &values)?;
    let row_bytes = width * values.dtype().size();
    if op.device() == Device::Cpu
        || !values.is_contiguous()
        || row_bytes < MIN_ROW_BYTES
        || !row_bytes.is_multiple_of(16)
    {
        return Ok(None);
    }
    fbgemm_gpu::Stream::run(op, |stream| {
        // A gather only copies, so any type goes as words.
        let mut rows = IndexedRows {
            indices,
            valid: &ValidCount { list: None },
            sources: None,
            table: values.as_ptr().cast_mut(),
            gathered: std::ptr::null_mut(),
            table_rows,
            width: row_bytes / 4,
            dtype: DType::F32,
        };
        if !bulk::can_move(stream, &rows) {
            return Ok(None);
        }
        // SAFETY: the result is aligned and has a row for each index, and the kernel writes them all.
        unsafe {
            let result = op.uninit(values.dtype(), &fbgemm_segments::with_rows(values.shape(), indices.len()))?;
            rows.gathered = result.data();
            bulk::run(op, stream, &rows, Direction::Gather)?;
            Ok(Some(result))
        }
    })
}
