//! The gradient of per-sample weights.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::clip::Limit;
use crate::gradient::Gradient;
use fbgemm_core::internal::{Operator, on_device, validate};
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_tbe_common::internal::Resolver;
use fbgemm_tbe_common::internal::batch::Checked;
use fbgemm_tbe_common::internal::saved::check_gradient;
use fbgemm_tbe_common::{Batch, Plan, Rows};

/// The optional arguments of [`sample_weights_gradient`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct WeightsOptions<'a> {
    max_gradient: Option<f32>,
    features: Option<View<'a>>,
}

impl<'a> WeightsOptions<'a> {
    /// None of them.
    pub fn new() -> Self {
        Self::default()
    }

    /// As in [`Optimizer::max_gradient`](crate::Optimizer::max_gradient).
    pub fn with_max_gradient(self, max_gradient: Option<f32>) -> Self {
        Self { max_gradient, ..self }
    }

    /// An I32 or I64 for each feature. Where it is zero, the feature's rows are not read and its gradients are zero.
    #[doc(alias = "feature_requires_grad")]
    pub fn with_features(self, wanted: impl Into<View<'a>>) -> Self {
        Self { features: Some(wanted.into()), ..self }
    }
}

/// The F32 gradient of each lookup's weight: the dot product of its row and its gradient, divided by the bag's length
/// under `Pooling::Mean`. Call it before [`backward`](crate::backward) changes the rows.
///
/// Bad indices and offsets are read as in the forward call, and not reported again.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_common::{Batch, Plan};
/// use fbgemm_tbe_training_backward::{WeightsOptions, sample_weights_gradient};
///
/// let (context, plan) = (Context::cpu(), Plan::builder().table(2, 2).build()?);
/// let (table, batch) = ([1.0f32, 2.0, 3.0, 4.0], Batch::new(&[1i32, 0], &[0i32, 2]));
/// let grad_output = View::from(&[1.0f32, 10.0]).reshape(&[1, 2])?;
/// let gradient = sample_weights_gradient(&context, &plan, &table, &batch, grad_output, WeightsOptions::new())?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [43.0, 21.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
///
/// # Errors
/// If a tensor's type, shape or device does not fit.
pub fn sample_weights_gradient<'a, 'b>(
    context: &Context,
    plan: &Plan,
    rows: impl Into<Rows<'a>>,
    batch: &Batch<'_>,
    grad_output: impl Into<View<'b>>,
    options: WeightsOptions<'_>,
) -> Result<Tensor> {
    let rows = rows.into();
    let grad_output = grad_output.into();
    Operator::run(context, "tbe_sample_weights_gradient", |_| {
        let batch = Checked::new(context, plan, batch)?;
        let rows = rows.resolver(context, plan, batch.lookups)?;
        check_gradient(context, &grad_output, &batch.output_shape)?;
        let gradient = Gradient::new(context, grad_output, options.max_gradient.map(Limit::of_all))?;
        if let Some(features) = &options.features {
            validate::vector("feature_requires_grad", features, validate::INDICES, context)?;
            validate::len("feature_requires_grad", features, plan.feature_count())?;
        }
        let features = options.features.map(|features| validate::Dense::new(context, features)).transpose()?;
        let features = features.as_ref().map(validate::Dense::view);
        let mut result = context.zeros(DType::F32, &[batch.lookups])?;
        on_device!(run(context, &Call { batch: &batch, rows, gradient, features }, &mut result))?;
        Ok(result)
    })
}

struct Call<'a> {
    batch: &'a Checked<'a>,
    rows: Resolver,
    gradient: Gradient<'a>,
    features: Option<View<'a>>,
}
