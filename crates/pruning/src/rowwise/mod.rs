//! Pruning after training.

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, INDICES};
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, gather, rows_of};

/// Which rows [`prune_rows`] keeps.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Keep {
    threshold: f32,
    by_magnitude: bool,
    min_rows: usize,
}

impl Keep {
    /// Those whose indicator is above the threshold.
    pub fn above(threshold: f32) -> Self {
        Self { threshold, by_magnitude: false, min_rows: 0 }
    }

    /// Those whose indicator's magnitude is.
    pub fn magnitude_above(threshold: f32) -> Self {
        Self { by_magnitude: true, ..Self::above(threshold) }
    }

    /// And as many of the last rows as it takes to have this number.
    pub fn with_min_rows(self, rows: usize) -> Self {
        Self { min_rows: rows, ..self }
    }
}

/// What [`prune_rows`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pruned {
    /// The rows that are kept, in their order.
    pub rows: Tensor,
    /// For each row that there was, its index among those, or -1.
    #[doc(alias("index_remapping", "compressed_indices"))]
    pub places: Tensor,
}

/// The rows of a table that are kept, and for each row its index among those or -1, as `dtype`. Each row has an F32
/// indicator. The result's size depends on those, so a GPU is waited for.
///
/// ```text
/// indicators  [ 0.1 0.9 0.0 0.7 ]   above 0.5   ->   rows 1 and 3, and `places` [ -1 0 -1 1 ]
/// ```
///
/// # Errors
/// If there is not one indicator for each row, or `dtype` is not an integer type that holds the indices.
///
/// ```
/// use fbgemm_core::{Context, DType};
/// use fbgemm_pruning::{Keep, prune_rows};
///
/// let context = Context::cpu();
/// let pruned = prune_rows(&context, &[10, 11, 12, 13], &[0.1f32, 0.9, 0.0, 0.7], Keep::above(0.5), DType::I32)?;
/// assert_eq!(context.to_vec::<i32>(&pruned.rows)?, [11, 13]);
/// assert_eq!(context.to_vec::<i32>(&pruned.places)?, [-1, 0, -1, 1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "embedding_bag_rowwise_prune")]
pub fn prune_rows<'a>(
    context: &Context,
    table: impl Into<View<'a>>,
    indicators: impl Into<View<'a>>,
    keep: Keep,
    dtype: DType,
) -> Result<Pruned> {
    let table = table.into();
    let indicators = indicators.into();
    Operator::run(context, "embedding_bag_rowwise_prune", |op| {
        let (rows, _) = rows_of(op, "weight", &table)?;
        validate::vector("indicator", &indicators, &[DType::F32], op)?;
        validate::len("indicator", &indicators, rows)?;
        validate::one_of("compressed_indices_dtype", dtype, if rows >> 31 == 0 { INDICES } else { &[DType::I64] })?;
        let indicators = Dense::new(op, indicators)?;
        let mut remapping = op.zeros(dtype, &[rows])?;
        let keep = keep.with_min_rows(keep.min_rows.min(rows));
        let kept_rows = on_device!(select_rows(op, indicators.view(), keep, &mut remapping))?;
        let rows = gather(op, "weight", table, &Ints::owned(op, "indicator", kept_rows)?)?;
        Ok(Pruned { rows, places: remapping })
    })
}

mod cpu {
    use super::{DType, Keep, Operator, Result, Tensor, View};

    pub(super) fn select_rows(
        op: &Operator<'_>,
        indicators: View<'_>,
        keep: Keep,
        remapping: &mut Tensor,
    ) -> Result<Tensor> {
        let indicators = indicators.as_slice::<f32>()?;
        let mut kept_rows = Vec::new();
        let mut new_indices = Vec::new();
        for (row, &value) in indicators.iter().enumerate() {
            let passes = if keep.by_magnitude { value.abs() } else { value } > keep.threshold;
            let kept = passes || kept_rows.len() + indicators.len() - row <= keep.min_rows;
            new_indices.push(if kept { kept_rows.len() as i64 } else { -1 });
            if kept {
                kept_rows.push(row as i64);
            }
        }
        match remapping.dtype() {
            DType::I64 => op.copy_into(&new_indices, remapping)?,
            _ => op.copy_into(&new_indices.iter().map(|&index| index as i32).collect::<Vec<_>>(), remapping)?,
        }
        op.copy(&kept_rows)
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::{DType, Ints, Keep, Operator, Result, Tensor, View};
    use crate::{THREADS, blocks_for};
    use fbgemm_codegen::{DeviceType, Kernel};
    use fbgemm_gpu::Stream;
    use fbgemm_segments::{ScanKind, cumsum};
    use std::ptr::null_mut;

    #[derive(Kernel)]
    #[kernel(file = "rowwise.cu", constants(THREADS))]
    #[entry(mark_kept(Kept), threads = THREADS)]
    #[entry(number_kept(Kept), threads = THREADS)]
    struct RowwiseKernel;

    #[repr(C)]
    #[derive(DeviceType)]
    struct Kept {
        indicators: *const f32,
        marks: *mut u64,
        /// The prefix sum of the marks, with the total last.
        ranks: *mut u64,
        remapping: *mut u8,
        kept_rows: *mut u64,
        rows: usize,
        min_rows: usize,
        threshold: f32,
        by_magnitude: u32,
        wide: u32,
    }

    pub(super) fn select_rows(
        op: &Operator<'_>,
        indicators: View<'_>,
        keep: Keep,
        remapping: &mut Tensor,
    ) -> Result<Tensor> {
        let rows = indicators.len();
        let Keep { threshold, by_magnitude, min_rows } = keep;
        let marks = op.zeros(DType::I64, &[rows])?;
        let mut params = Kept {
            indicators: indicators.as_ptr().cast(),
            marks: marks.data(),
            ranks: null_mut(),
            remapping: remapping.data(),
            kept_rows: null_mut(),
            rows,
            min_rows,
            threshold,
            by_magnitude: by_magnitude.into(),
            wide: (remapping.dtype() == DType::I64).into(),
        };
        // SAFETY: the first kernel writes only the marks, and the second an index per row and an entry per kept row.
        Stream::run(op, |stream| unsafe {
            stream.launch(RowwiseKernel.mark_kept(), blocks_for(rows), &params)?;
            let ranks = cumsum(op, &Ints::new(op, "marks", marks.view())?, 1, ScanKind::Complete, &[rows + 1])?;
            let kept = Ints::new(op, "ranks", ranks.view())?.read(op, rows)? as usize;
            let kept_rows = op.zeros(DType::I64, &[kept.max(min_rows)])?;
            params.ranks = ranks.data();
            params.kept_rows = kept_rows.data();
            stream.launch(RowwiseKernel.number_kept(), blocks_for(rows), &params)?;
            Ok(kept_rows)
        })
    }
}
