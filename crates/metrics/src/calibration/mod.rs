//! Calibration by histogram: a prediction moves toward the rate of positives that its bin has seen.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::reals::{FLOATS, input};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, offsets_of};

/// How probabilities are divided. A bin includes its upper border, and the outer bins take whatever lies beyond them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(alias = "bin_boundaries")]
pub enum Bins<'a> {
    /// Bins of one width, from zero.
    Even {
        /// The number of bins.
        count: usize,
        /// The width of all bins together.
        span: f64,
    },
    /// The rising borders between the bins, of a floating-point type.
    Borders(View<'a>),
}

/// A histogram, and how far it is trusted.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Calibration<'a> {
    bins: Bins<'a>,
    examples: View<'a>,
    positives: View<'a>,
    feature: Option<Feature<'a>>,
    positive_weight: f64,
    threshold: f64,
    trust: f64,
}

/// The arguments of [`Calibration::with_feature`].
#[derive(Clone, Copy, Debug)]
struct Feature<'a> {
    count: usize,
    values: View<'a>,
    lengths: View<'a>,
}

impl<'a> Calibration<'a> {
    /// Bins, with how many examples and how many positives each has seen, in floating-point types.
    pub fn new(bins: Bins<'a>, examples: impl Into<View<'a>>, positives: impl Into<View<'a>>) -> Self {
        let examples = examples.into();
        let positives = positives.into();
        Self { bins, examples, positives, feature: None, positive_weight: 1.0, threshold: 0.0, trust: 1.0 }
    }

    /// Gives each of `count` values of a sparse feature its own histogram.
    ///
    /// The counts then hold `count + 1` histograms. Value `v` has number `v + 1`, and the first serves samples with no
    /// value or an unknown one. `lengths` says how many of `values` each sample has, and only its first counts.
    pub fn with_feature(self, count: usize, values: impl Into<View<'a>>, lengths: impl Into<View<'a>>) -> Self {
        Self { feature: Some(Feature { count, values: values.into(), lengths: lengths.into() }), ..self }
    }

    /// Multiplies the odds first, as to undo the sampling of negatives. The default is 1.
    pub fn with_positive_weight(self, positive_weight: f64) -> Self {
        Self { positive_weight, ..self }
    }

    /// A bin with more than `examples` examples contributes this `share` of a prediction. The defaults are 0 and 1.
    #[doc(alias = "bin_ctr_in_use_after", alias = "bin_ctr_weight_value")]
    pub fn with_trust(self, examples: f64, share: f64) -> Self {
        Self { threshold: examples, trust: share, ..self }
    }
}

/// What [`calibrate`] gives. Both tensors have the shape of the logits.
#[derive(Debug)]
#[non_exhaustive]
pub struct Calibrated {
    /// Probabilities, in the type of the logits.
    pub predictions: Tensor,
    /// Each one's index in the counts, as `i64`.
    pub bins: Tensor,
}

/// The scalars of one call.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct Binning {
    /// Added to each logit.
    logit_shift: f64,
    /// Zero if the bins have borders.
    bin_width: f64,
    /// A bin counts if it has more examples than this.
    threshold: f64,
    /// The weight of a bin's rate in a prediction.
    trust: f64,
    bins: usize,
    /// The values of the feature that have their own histogram.
    segments: usize,
}

/// A sparse feature's values, and the offsets of each logit's.
struct JaggedFeature<'a> {
    values: Ints<'a>,
    offsets: Ints<'a>,
}

struct Job<'a> {
    binning: Binning,
    logits: Dense<'a>,
    /// This and `positives` have at least `binning.bins * (binning.segments + 1)` elements.
    examples: Dense<'a>,
    positives: Dense<'a>,
    borders: Option<Dense<'a>>,
    feature: Option<JaggedFeature<'a>>,
}

/// Turns logits of a floating-point type into calibrated probabilities.
///
/// # Errors
/// If there are no bins or too few counts for them, a weight or span is not positive, or the lengths do not fit the
/// logits and the values.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_metrics::{Bins, Calibration, calibrate};
///
/// let context = Context::cpu();
/// // Of the predictions above one half, eight in ten came true.
/// let how = Calibration::new(Bins::Even { count: 2, span: 1.0 }, &[10.0f64, 10.0], &[1.0f64, 8.0]);
/// let calibrated = calibrate(&context, &[3.0f32, -3.0], &how)?;
/// assert_eq!(context.to_vec::<f32>(&calibrated.predictions)?, [0.8, 0.1]);
/// assert_eq!(context.to_vec::<i64>(&calibrated.bins)?, [1, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "generic_histogram_binning_calibration_by_feature")]
#[doc(alias = "histogram_binning_calibration_by_feature")]
#[doc(alias = "histogram_binning_calibration")]
pub fn calibrate<'a>(context: &Context, logits: impl Into<View<'a>>, how: &Calibration<'_>) -> Result<Calibrated> {
    let name = match (how.bins, how.feature) {
        (Bins::Borders(_), _) => "generic_histogram_binning_calibration_by_feature",
        (_, Some(_)) => "histogram_binning_calibration_by_feature",
        _ => "histogram_binning_calibration",
    };
    Operator::run(context, name, |op| {
        let job = Job::new(op, logits.into(), how)?;
        let logits = job.logits.view();
        // SAFETY: both back ends write both results for every logit.
        let result = unsafe {
            Calibrated {
                predictions: op.uninit(logits.dtype(), logits.shape())?,
                bins: op.uninit(DType::I64, logits.shape())?,
            }
        };
        on_device!(run(op, &job, &result))?;
        Ok(result)
    })
}

fn positive(name: &str, value: f64) -> Result<f64> {
    if value > 0.0 && value.is_finite() { Ok(value) } else { Err(Error::invalid(name, "finite and above 0", value)) }
}

impl<'a> Job<'a> {
    fn new(op: &Operator<'_>, logits: View<'a>, how: &Calibration<'a>) -> Result<Self> {
        let mut bin_width = 0.0;
        let mut borders = None;
        let bins = match how.bins {
            Bins::Even { count: 0, .. } => return Err(Error::invalid("num_bins", "at least 1", 0)),
            Bins::Even { count, span } => {
                bin_width = positive("upper_bound - lower_bound", span)? / count as f64;
                count
            }
            Bins::Borders(given) => {
                borders = Some(input(op, "bin_boundaries", given, Some(FLOATS))?);
                given.len() + 1
            }
        };
        let segments = how.feature.map_or(0, |feature| feature.count);
        let needed = bins.saturating_mul(segments.saturating_add(1));
        if how.examples.len() < needed {
            return Err(Error::invalid("bin_num_examples", format_args!("at least {needed} long"), how.examples.len()));
        }
        validate::len("bin_num_positives", &how.positives, how.examples.len())?;
        let feature = how.feature.map(|Feature { values, lengths, .. }| {
            let values = Ints::new(op, "segment_value", values)?;
            let lengths = Ints::new(op, "segment_lengths", lengths)?;
            lengths.require_len(logits.len())?;
            let offsets = offsets_of(op, &lengths, values.len())?;
            Ok::<_, Error>(JaggedFeature { values, offsets })
        });
        let logit_shift = positive("positive_weight", how.positive_weight)?.ln();
        Ok(Self {
            binning: Binning { logit_shift, bin_width, threshold: how.threshold, trust: how.trust, bins, segments },
            logits: input(op, "logit", logits, Some(FLOATS))?,
            examples: input(op, "bin_num_examples", how.examples, Some(FLOATS))?,
            positives: input(op, "bin_num_positives", how.positives, Some(FLOATS))?,
            borders,
            feature: feature.transpose()?,
        })
    }
}
