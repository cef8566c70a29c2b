//! The area under the ROC curve.
//!
//! Consecutive samples make a part of the curve: their false positives, their true positives, and the area under it.
//! Parts join by an associative rule, so this is one reduction, and no prefix sum is ever stored.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::reals::{FLOATS, input};
use fbgemm_core::internal::{on_device, validate};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

/// A part of an ROC curve, from its own origin.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct Curve {
    false_positives: f64,
    true_positives: f64,
    area: f64,
}

impl Curve {
    #[inline(always)]
    fn followed_by(self, next: Self) -> Self {
        Self {
            false_positives: self.false_positives + next.false_positives,
            true_positives: self.true_positives + next.true_positives,
            area: self.area + next.area + self.true_positives * next.false_positives,
        }
    }
}

/// Three lists of `tasks` rows of `samples` elements.
struct Job<'a> {
    order: &'a Ints<'a>,
    labels: View<'a>,
    weights: View<'a>,
    tasks: usize,
    samples: usize,
}

/// The weighted area under each task's ROC curve.
///
/// The three arguments have a row for each task, or are the row of a single one. `order` lists the samples from the
/// highest prediction down, and so decides ties. `labels` are from 0 to 1 and of any type. The result has an element
/// for each task: `f64` if the weights are, and else `f32`. It is 0.5 for a task with only one class. Sums are kept in
/// `f64`, in an order that is the same on every run.
///
/// # Errors
/// If the shapes differ, or an element of `order` is not a sample.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_metrics::auc;
///
/// let context = Context::cpu();
/// // The one positive sample has the second highest prediction of three.
/// let area = auc(&context, &[0i64, 1, 2], &[0.0f32, 1.0, 0.0], &[1.0f32; 3])?;
/// assert_eq!(context.to_vec::<f32>(&area)?, [0.5]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "batch_auc")]
pub fn auc<'a>(
    context: &Context,
    order: impl Into<View<'a>>,
    labels: impl Into<View<'a>>,
    weights: impl Into<View<'a>>,
) -> Result<Tensor> {
    Operator::run(context, "batch_auc", |op| {
        let order = order.into();
        let labels = labels.into();
        let weights = weights.into();
        let (tasks, samples) = match *order.shape() {
            [samples] => (1, samples),
            [tasks, samples] => (tasks, samples),
            ref shape => {
                let sentence = format_args!("`indices` must have one or two axes, but has shape {shape:?}");
                return Err(Error::bad_argument("indices", sentence));
            }
        };
        validate::shape("labels", &labels, order.shape())?;
        validate::shape("weights", &weights, order.shape())?;
        let order = Ints::new(op, "indices", order)?;
        let labels = input(op, "labels", labels, None)?;
        let weights = input(op, "weights", weights, Some(FLOATS))?;
        let job = Job { order: &order, labels: labels.view(), weights: weights.view(), tasks, samples };
        let dtype = if job.weights.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        // SAFETY: both back ends write every task's area, or fail.
        let areas = unsafe { op.uninit(dtype, &[tasks])? };
        on_device!(run(op, &job, &areas))?;
        Ok(areas)
    })
}
