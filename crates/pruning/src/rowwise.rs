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
    least: usize,
}

impl Keep {
    /// Those whose indicator is above the threshold.
    pub fn above(threshold: f32) -> Self {
        Self { threshold, by_magnitude: false, least: 0 }
    }

    /// Those whose indicator's magnitude is.
    pub fn magnitude_above(threshold: f32) -> Self {
        Self { by_magnitude: true, ..Self::above(threshold) }
    }

    /// And as many of the last rows as it takes to have this number.
    pub fn with_min_rows(self, rows: usize) -> Self {
        Self { least: rows, ..self }
    }
}

/// What [`prune_rows`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pruned {
    /// The rows that are kept, in their order.
    pub rows: Tensor,
    /// For each row that there was, its place among those, or -1.
    pub places: Tensor,
}

/// The rows of a table that are kept, and for each row its place among those or -1, as `dtype`. Each row has an F32
/// indicator. The result's size depends on those, so a GPU is waited for.
///
/// ```text
/// indicators  [ 0.1 0.9 0.0 0.7 ]   above 0.5   ->   rows 1 and 3, and the places [ -1 0 -1 1 ]
/// ```
///
/// # Errors
/// If there is not one indicator for each row, or `dtype` is not an integer type that holds the places.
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
        let mut places = op.zeros(dtype, &[rows])?;
        let picks = on_device!(pick(op, indicators.view(), keep.with_min_rows(keep.least.min(rows)), &mut places))?;
        Ok(Pruned { rows: gather(op, "weight", table, &Ints::owned(op, "indicator", picks)?)?, places })
    })
}

mod cpu {
    use super::{DType, Keep, Operator, Result, Tensor, View};

    pub(super) fn pick(op: &Operator<'_>, indicators: View<'_>, keep: Keep, places: &mut Tensor) -> Result<Tensor> {
        let indicators = indicators.as_slice::<f32>()?;
        let mut picks = Vec::new();
        let mut found = Vec::new();
        for (row, &value) in indicators.iter().enumerate() {
            let passes = if keep.by_magnitude { value.abs() } else { value } > keep.threshold;
            let kept = passes || picks.len() + indicators.len() - row <= keep.least;
            found.push(if kept { picks.len() as i64 } else { -1 });
            picks.extend(kept.then_some(row as i64));
        }
        match places.dtype() {
            DType::I64 => op.copy_into(&found, places)?,
            _ => op.copy_into(&found.iter().map(|&place| place as i32).collect::<Vec<_>>(), places)?,
        }
        op.copy(&picks)
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::{DType, Ints, Keep, Operator, Result, Tensor, View};
    use crate::grid;
    use crate::kernels::PRUNING;
    use fbgemm_gpu::Stream;
    use fbgemm_segments::{ScanKind, cumsum};

    #[repr(C)]
    struct Params {
        indicators: *const u8,
        /// The marks, the ranks, the places and the picks.
        lists: [*mut u8; 4],
        rows: usize,
        least: usize,
        threshold: f32,
        by_magnitude: u32,
        wide: u32,
    }

    pub(super) fn pick(op: &Operator<'_>, indicators: View<'_>, keep: Keep, places: &mut Tensor) -> Result<Tensor> {
        let rows = indicators.len();
        let Keep { threshold, by_magnitude, least } = keep;
        let marks = op.zeros(DType::I64, &[rows])?;
        let wide = (places.dtype() == DType::I64).into();
        let indicators = indicators.as_ptr();
        let lists = [marks.data(); 4];
        let by_magnitude = by_magnitude.into();
        let mut params = Params { indicators, lists, rows, least, threshold, by_magnitude, wide };
        // SAFETY: the first kernel writes only the marks, and the second a place per row and a pick per kept row.
        Stream::run(op, |stream| unsafe {
            stream.launch_untyped(PRUNING.general(), "mark_kept", grid(rows), &params)?;
            let ranks = cumsum(op, &Ints::new(op, "marks", marks.view())?, 1, ScanKind::Complete, &[rows + 1])?;
            let kept = Ints::new(op, "ranks", ranks.view())?.read(op, rows)? as usize;
            let picks = op.zeros(DType::I64, &[kept.max(least)])?;
            params.lists = [marks.data(), ranks.data(), places.data(), picks.data()];
            stream.launch_untyped(PRUNING.general(), "number_kept", grid(rows), &params).map(|()| picks)
        })
    }
}
