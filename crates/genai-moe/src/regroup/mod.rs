//! Moving tokens between the order of the ranks that sent them and the order of the experts that take them.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, rows_of};
use std::ops::Range;

/// Reorders tokens by `counts[rank][expert]`, which is read on the device. Rows that get no token are zero.
///
/// ```text
/// by rank:    r0e0 r0e1 r1e0 r1e1
/// by expert:  r0e0 r1e0 r0e1 r1e1
/// ```
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_genai_moe::Regrouping;
///
/// let context = Context::cpu();
/// let regrouping = Regrouping::new(View::from(&[1, 2, 1, 0]).reshape(&[2, 2])?);
/// let grouped = regrouping.by_expert(&context, &[1.0f32, 2.0, 3.0, 4.0])?;
/// assert_eq!(context.to_vec::<f32>(&grouped.tokens)?, [1.0, 4.0, 2.0, 3.0]);
/// assert_eq!(context.to_vec::<f32>(&regrouping.by_rank(&context, &grouped.tokens)?)?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Regrouping<'a> {
    name: &'static str,
    counts: View<'a>,
    experts: Option<Range<usize>>,
    padded: bool,
}

struct CheckedRegrouping<'a> {
    counts: Ints<'a>,
    ranks: usize,
    experts: usize,
    kept: Range<usize>,
    /// If the ranks are padded.
    rows_per_rank: Option<usize>,
    to_expert_order: bool,
    /// Contiguous, with `rows` rows of `row_bytes` bytes, as is the result.
    tokens: View<'a>,
    rows: usize,
    row_bytes: usize,
}

struct Regrouped {
    tokens: Tensor,
    /// The tokens of each kept expert, and then their sum.
    totals: Tensor,
}

/// What [`Regrouping::by_expert`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct ByExpert {
    /// The tokens, expert by expert.
    pub tokens: Tensor,
    /// The number that each expert has, and then their sum.
    pub counts: Tensor,
}

impl<'a> Regrouping<'a> {
    /// `counts` is `[ranks, experts]`.
    pub fn new(counts: impl Into<View<'a>>) -> Self {
        Self { name: "regroup", counts: counts.into(), experts: None, padded: false }
    }

    /// Only these experts' tokens move. The order by rank has rows for the others too.
    pub fn experts(self, experts: Range<usize>) -> Self {
        Self { experts: Some(experts), ..self }
    }

    /// Whether each rank has an equal share of the rows, which begins with its tokens. Otherwise there are no gaps.
    pub fn padded(self, padded: bool) -> Self {
        Self { padded, ..self }
    }

    /// Brings each expert's tokens together.
    ///
    /// # Errors
    /// If a count is negative, or there are too few rows for the counts.
    #[doc(alias = "combine_shuffling")]
    pub fn by_expert<'b>(&self, context: &Context, tokens: impl Into<View<'b>>) -> Result<ByExpert> {
        let Regrouped { tokens, totals } = self.run(context, tokens.into(), true)?;
        Ok(ByExpert { tokens, counts: totals })
    }

    /// Undoes [`Regrouping::by_expert`].
    #[doc(alias = "split_shuffling")]
    pub fn by_rank<'b>(&self, context: &Context, tokens: impl Into<View<'b>>) -> Result<Tensor> {
        Ok(self.run(context, tokens.into(), false)?.tokens)
    }

    fn run(&self, context: &Context, tokens: View<'_>, to_expert_order: bool) -> Result<Regrouped> {
        Operator::run(context, self.name, |op| {
            let [ranks, experts] = validate::axes("token_counts", &self.counts)?;
            let (rows, width) = rows_of(op, "tokens", &tokens)?;
            let counts = Ints::new(op, "token_counts", self.counts)?;
            let kept = crate::experts::kept(self.experts.as_ref(), experts)?;
            if rows.max(counts.len()).max(experts) >= 1 << 30 {
                let sentence = format_args!(
                    "`tokens` has {rows} rows for {ranks} ranks of {experts} experts, but rows and counts must be fewer than 2^30"
                );
                return Err(Error::bad_argument("tokens", sentence));
            }
            if self.padded && (ranks == 0 || !rows.is_multiple_of(ranks)) {
                let sentence =
                    format_args!("`tokens` is padded, but its {rows} rows do not divide among {ranks} ranks");
                return Err(Error::bad_argument("tokens", sentence));
            }
            let dense = Dense::new(op, tokens)?;
            // SAFETY: both back ends write every element, or fail.
            let result = unsafe { op.uninit(tokens.dtype(), tokens.shape())? };
            // SAFETY: as above.
            let totals = unsafe { op.uninit(counts.dtype(), &[kept.len() + 1])? };
            let regrouping = CheckedRegrouping {
                counts,
                ranks,
                experts,
                kept,
                rows_per_rank: self.padded.then(|| rows / ranks),
                to_expert_order,
                tokens: dense.view(),
                rows,
                row_bytes: width * tokens.dtype().size(),
            };
            on_device!(run(op, &regrouping, &result, &totals))?;
            Ok(Regrouped { tokens: result, totals })
        })
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> Regrouping<'a> {
    /// The name that errors get.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }
}
