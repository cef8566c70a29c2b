//! Batches of lookups, and the checks of their types and shapes.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

pub(crate) use cpu::is_sorted;
pub use cpu::{HostBatch, Span};
#[cfg(feature = "gpu")]
pub use gpu::{BatchParams, DeviceBatch};

use crate::{Plan, Pooling};
use bytemuck::{Pod, Zeroable};
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, View};

/// The most indices, and the most bags, of one batch. Kernels count both in 31 bits, with room for padding.
pub const MAX_LOOKUPS: usize = fbgemm_core::internal::backend::MAX_SORTED;

/// The lookups of one call.
///
/// With `F` features and `B` samples, `offsets` has `F * B + 1` entries, and the bag of feature `f` and sample `b` is
/// `indices[offsets[f * B + b]..offsets[f * B + b + 1]]`. An index is a row of the feature's own table, or -1 for none.
///
/// ```text
/// indices  [ 3 1 | 4 || | 0 2 2 ]     two features, two samples
/// offsets  [ 0     2    3 3       6 ]
/// ```
///
/// Indices and offsets are I32 or I64, independently, and may have any stride.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Batch<'a> {
    indices: View<'a>,
    offsets: View<'a>,
    weights: Option<View<'a>>,
    batch_sizes: Option<&'a [usize]>,
}

impl<'a> Batch<'a> {
    /// A batch in which every feature has the same number of samples.
    pub fn new(indices: impl Into<View<'a>>, offsets: impl Into<View<'a>>) -> Self {
        Self { indices: indices.into(), offsets: offsets.into(), weights: None, batch_sizes: None }
    }

    /// Multiplies each looked-up row by its own F32 weight.
    #[doc(alias = "per_sample_weights")]
    pub fn with_weights(self, per_sample_weights: impl Into<View<'a>>) -> Self {
        Self { weights: Some(per_sample_weights.into()), ..self }
    }

    /// Gives each feature its own number of samples from each of `R` ranks: `sizes[f * R + r]`.
    ///
    /// Bags are then ordered by feature, rank and sample. Pooled output is one-dimensional, and ordered by rank,
    /// feature, sample and column.
    #[doc(alias = "vbe", alias = "batch_size_per_feature_per_rank")]
    pub fn with_batch_sizes(self, sizes: &'a [usize]) -> Self {
        Self { batch_sizes: Some(sizes), ..self }
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> Batch<'a> {
    pub fn from_parts(
        indices: View<'a>,
        offsets: View<'a>,
        weights: Option<View<'a>>,
        batch_sizes: Option<&'a [usize]>,
    ) -> Self {
        Self { indices, offsets, weights, batch_sizes }
    }

    pub fn indices(&self) -> View<'a> {
        self.indices
    }

    pub fn offsets(&self) -> View<'a> {
        self.offsets
    }

    pub fn weights(&self) -> Option<View<'a>> {
        self.weights
    }

    pub fn batch_sizes(&self) -> Option<&'a [usize]> {
        self.batch_sizes
    }
}

/// The bags of one feature from one rank.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct Segment {
    /// Where the first bag's pooled output starts, in elements.
    pub output: usize,
    pub first_bag: u32,
    pub bags: u32,
}

/// A batch whose types and shapes fit a plan, without strides. Its values are still unchecked.
pub struct Checked<'a>(CheckedParts<'a>);

/// Unsafe code relies on these agreeing, so a [`Checked`] lends them only for reading.
pub struct CheckedParts<'a> {
    pub plan: &'a Plan,
    pub indices: Dense<'a>,
    pub offsets: Dense<'a>,
    pub weights: Option<Dense<'a>>,
    pub lookups: usize,
    pub bags: usize,
    pub ranks: usize,
    /// The most bags of any segment.
    pub batch_size: usize,
    /// By feature, then rank. Empty if all features have one batch size.
    pub segments: Vec<Segment>,
    pub output_shape: Vec<usize>,
}

impl<'a> std::ops::Deref for Checked<'a> {
    type Target = CheckedParts<'a>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'a> Checked<'a> {
    pub fn new(context: &Context, plan: &'a Plan, batch: &Batch<'a>) -> Result<Self> {
        validate::vector("indices", &batch.indices, validate::INDICES, context)?;
        validate::vector("offsets", &batch.offsets, validate::INDICES, context)?;
        let lookups = batch.indices.len();
        let entries = batch.offsets.len();
        let features = plan.feature_count();
        for (name, len) in [("indices", lookups), ("offsets", entries)] {
            if len > MAX_LOOKUPS {
                return Err(Error::invalid(
                    name,
                    format_args!("at most {MAX_LOOKUPS} long"),
                    format_args!("{len} long"),
                ));
            }
        }
        if let Some(weights) = &batch.weights {
            check_weights(context, "per_sample_weights", weights, lookups)?;
        }
        let wrong_length = |expected: &str| Error::invalid("offsets", expected, format_args!("{entries} long"));
        let bags = entries.checked_sub(1).ok_or_else(|| wrong_length("one longer than the number of bags"))?;

        let mut ranks = 1;
        let mut batch_size = bags / features;
        let mut segments = Vec::new();
        if let Some(sizes) = batch.batch_sizes {
            if sizes.is_empty() || !sizes.len().is_multiple_of(features) {
                let count = sizes.len();
                let sentence = format_args!(
                    "`batch_sizes` has {count} sizes, but each of the {features} features needs one per rank"
                );
                return Err(Error::bad_argument("batch_sizes", sentence));
            }
            let total = sizes.iter().fold(0usize, |total, &size| total.saturating_add(size));
            if total != bags {
                return Err(wrong_length(&format!("one longer than the sum of the batch sizes, {total}")));
            }
            ranks = sizes.len() / features;
            batch_size = sizes.iter().copied().max().unwrap_or(0);
            segments = lay_out(plan, sizes);
        } else if !bags.is_multiple_of(features) {
            return Err(wrong_length(&format!("one longer than a multiple of the {features} features")));
        }
        let output_shape = match segments.last() {
            _ if plan.pooling() == Pooling::None => vec![lookups, plan.output_width()],
            Some(last) => vec![last.output + last.bags as usize * plan.features()[features - 1].table.dim],
            None => vec![batch_size, plan.output_width()],
        };
        let indices = Dense::new(context, batch.indices)?;
        let offsets = Dense::new(context, batch.offsets)?;
        let weights = batch.weights.map(|weights| Dense::new(context, weights)).transpose()?;
        Ok(Self(CheckedParts {
            plan,
            indices,
            offsets,
            weights,
            lookups,
            bags,
            ranks,
            batch_size,
            segments,
            output_shape,
        }))
    }

    /// The bags of feature `segment / ranks` from rank `segment % ranks`.
    pub fn segment(&self, segment: usize) -> Segment {
        self.segments.get(segment).copied().unwrap_or_else(|| Segment {
            output: self.plan.features()[segment].column,
            first_bag: (segment * self.batch_size) as u32,
            bags: self.batch_size as u32,
        })
    }

    /// The distance between the pooled outputs of two neighbouring bags of a feature with this embedding dim.
    pub fn output_stride(&self, dim: usize) -> usize {
        if self.segments.is_empty() { self.plan.output_width() } else { dim }
    }
}

/// Checks a list with one F32 for each lookup.
pub fn check_weights(context: &Context, name: &str, weights: &View<'_>, lookups: usize) -> Result<()> {
    validate::vector(name, weights, &[DType::F32], context)?;
    validate::len(name, weights, lookups)
}

/// The segments of a batch with variable sizes. The last one's output is the last too.
fn lay_out(plan: &Plan, sizes: &[usize]) -> Vec<Segment> {
    let ranks = sizes.len() / plan.feature_count();
    let mut first_bag = 0;
    let mut elements = 0;
    let mut segments = Vec::with_capacity(sizes.len());
    for &size in sizes {
        segments.push(Segment { output: 0, first_bag, bags: size as u32 });
        first_bag += size as u32;
    }
    for rank in 0..ranks {
        for (f, feature) in plan.features().iter().enumerate() {
            segments[f * ranks + rank].output = elements;
            elements += sizes[f * ranks + rank] * feature.table.dim;
        }
    }
    segments
}
