//! Adding tokens to the rows that indices name.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::indexed::{IndexedRows, ValidCount};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::{Ints, Operator, rows_of, with_rows};

/// `target[indices[i]] += source[i]`, for F32, F16 or BF16 rows of any width. Indices may repeat.
///
/// A row's terms are summed in `f32` in the order of the indices and rounded once, so every run gives the same bits.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_genai_moe::ScatterAdd;
///
/// let context = Context::cpu();
/// let mut target = [1.0f32, 1.0];
/// ScatterAdd::new(&[10.0f32, 20.0], &[1, 1]).run(&context, &mut target)?;
/// assert_eq!(target, [1.0, 31.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ScatterAdd<'a> {
    name: &'static str,
    source: View<'a>,
    indices: View<'a>,
    valid: Option<View<'a>>,
    counts: Option<View<'a>>,
    any_order: bool,
}

/// Where the tokens of a padded source are, as `i64`.
struct PaddedSources {
    /// The number of tokens.
    total: Tensor,
    /// The source's row for each index.
    sources: Tensor,
}

impl<'a> ScatterAdd<'a> {
    /// `source` has a row for each index.
    pub fn new(source: impl Into<View<'a>>, indices: impl Into<View<'a>>) -> Self {
        let source = source.into();
        let indices = indices.into();
        Self { name: "scatter_add", source, indices, valid: None, counts: None, any_order: false }
    }

    /// For a `source` of `[ranks, indices, width]`, where each rank has equally many experts with these numbers of
    /// tokens. Index `i` takes row `i` of the rank that has token `i`, counting through the experts in order.
    pub fn padded(source: impl Into<View<'a>>, indices: impl Into<View<'a>>, counts: impl Into<View<'a>>) -> Self {
        Self { counts: Some(counts.into()), ..Self::new(source, indices) }
    }

    /// Ignores the indices from `count[0]` on. It is read on the device, and a padded source has its own.
    pub fn valid_count(self, count: impl Into<View<'a>>) -> Self {
        Self { valid: Some(count.into()), ..self }
    }

    /// Lets Hopper's TMA add large inputs, which is faster. It rounds after each term, and takes the terms of
    /// a repeated index in any order.
    pub fn any_order(self, any_order: bool) -> Self {
        Self { any_order, ..self }
    }

    /// Adds to `target`, whose rows lie along its first axis.
    ///
    /// # Errors
    /// If an index is outside `target`. The CPU then changes nothing, and a GPU leaves out that index.
    pub fn run<'b>(&self, context: &Context, target: impl Into<ViewMut<'b>>) -> Result<()> {
        let mut target = target.into();
        Operator::run(context, self.name, |op| {
            let (table_rows, width) = rows_of(op, "target", &target.view())?;
            let dtype = target.view().dtype();
            validate::one_of("target", dtype, FLOATS)?;
            validate::device("source", &self.source, op)?;
            validate::dtype("source", &self.source, &[dtype])?;
            let indices = Ints::vector(op, "indices", self.indices)?;
            let shape = with_rows(target.view().shape(), indices.len());
            let mut sources = None;
            let valid = if let Some(counts) = self.counts {
                let padded = self.padded_sources(op, counts, &shape)?;
                sources = Some(Ints::owned(op, "sources", padded.sources)?);
                ValidCount { list: Some(Ints::owned(op, "total", padded.total)?) }
            } else {
                validate::shape("source", &self.source, &shape)?;
                ValidCount::new(op, self.valid)?
            };
            let source = Dense::new(op, self.source)?;
            let rows = IndexedRows {
                indices: &indices,
                valid: &valid,
                sources: sources.as_ref(),
                table: target.as_mut_ptr(),
                gathered: source.view().as_ptr().cast_mut(),
                table_rows,
                width,
                dtype,
            };
            // SAFETY: the rows are those of the exclusive target and of the dense source.
            unsafe { on_device!(run(op, &rows, self.any_order)) }
        })
    }

    /// `rank_shape` is the shape that each rank's part of the source must have.
    fn padded_sources(&self, op: &Operator<'_>, counts: View<'_>, rank_shape: &[usize]) -> Result<PaddedSources> {
        let ranks = self.source.shape().first().copied().unwrap_or(1);
        validate::shape("source", &self.source, &[&[ranks], rank_shape].concat())?;
        let counts = Ints::new(op, "token_counts", counts)?;
        if ranks == 0 || !counts.len().is_multiple_of(ranks) {
            let sentence =
                format_args!("`token_counts` has {} elements, which do not divide among {ranks} ranks", counts.len());
            return Err(Error::bad_argument("token_counts", sentence));
        }
        on_device!(padded_sources(op, &counts, ranks, rank_shape[0]))
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> ScatterAdd<'a> {
    /// The name that errors get.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }
}
