//! The lookup, and what it saves for the backward pass.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "gpu")]
mod tiling;

use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::internal::{Operator, on_device};
use fbgemm_core::{Context, DType, Result, Tensor, View, ViewMut};
use fbgemm_tbe_common::internal::batch::{Checked, check_weights};
use fbgemm_tbe_common::internal::{Resolver, warning_counter};
use fbgemm_tbe_common::{Batch, Plan, Rows, Saved};

const NAME: &str = "tbe_forward";

/// The optional arguments of [`lookup()`] and [`forward`].
#[derive(Debug, Default)]
#[must_use]
pub struct Options<'a> {
    warning: Option<ViewMut<'a>>,
    step: Option<View<'a>>,
    read_weights: Option<View<'a>>,
}

impl<'a> Options<'a> {
    /// None of them.
    pub fn new() -> Self {
        Self::default()
    }

    /// One I64 that becomes the number of this call's repairs, if the plan's bounds check is `Warning`.
    pub fn with_warning(self, count: impl Into<ViewMut<'a>>) -> Self {
        Self { warning: Some(count.into()), ..self }
    }

    /// One I64 with the step number, which [`forward`] saves for optimizers that use it. Without it the step is 1.
    pub fn with_step(self, step: impl Into<View<'a>>) -> Self {
        Self { step: Some(step.into()), ..self }
    }

    /// One F32 per index that scales the row as it is read, instead of the batch's weights, which still scale its
    /// gradient. This is how rows get weight decay that is pending.
    pub fn with_read_weights(self, weights: impl Into<View<'a>>) -> Self {
        Self { read_weights: Some(weights.into()), ..self }
    }
}

/// Looks up and pools a batch. It writes neither the tables nor the batch.
///
/// ```text
///             feature 0   feature 1
/// sample 0  [ . . . . . | . . . ]     pooled: [samples, sum of the features' dims]
/// sample 1  [ . . . . . | . . . ]     unpooled: [indices, dim]
/// ```
///
/// Rows are added in F32, in the order of the batch. A GPU may add a bag of more than eight in parts, where it cuts
/// by the lengths of all bags. [`Batch::with_batch_sizes`] has the layout for variable batch sizes, and
/// [`BoundsCheck`](fbgemm_tbe_common::BoundsCheck) the rules for bad indices and offsets.
///
/// # Errors
/// If a tensor's type, shape or device does not fit the plan and the context, or the bounds check is `Fatal` and fails.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_tbe_common::{Batch, Plan};
/// use fbgemm_tbe_training_forward::{Options, lookup};
///
/// let context = Context::cpu();
/// let plan = Plan::builder().table(3, 1).build()?;
/// let batch = Batch::new(&[0, 2], &[0, 2]).with_weights(&[10.0f32, 0.5]);
/// assert_eq!(context.to_vec::<f32>(&lookup(&context, &plan, &[1.0f32, 2.0, 3.0], &batch, Options::new())?)?, [11.5]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn lookup<'a>(
    context: &Context,
    plan: &Plan,
    rows: impl Into<Rows<'a>>,
    batch: &Batch<'_>,
    options: Options<'_>,
) -> Result<Tensor> {
    run(context, plan, rows.into(), batch, options, false).map(|(output, _)| output)
}

/// As [`lookup()`], and also returns what the backward pass needs. On a GPU that work overlaps the lookup.
///
/// # Errors
/// As for [`lookup()`].
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_tbe_common::{Batch, Plan};
/// use fbgemm_tbe_training_forward::{Options, forward};
///
/// let context = Context::cpu();
/// let (plan, batch) = (Plan::builder().table(3, 1).build()?, Batch::new(&[0, 2], &[0, 2]));
/// let (output, _for_backward) = forward(&context, &plan, &[1.0f32, 2.0, 3.0], &batch, Options::new())?;
/// assert_eq!(context.to_vec::<f32>(&output)?, [4.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn forward<'a>(
    context: &Context,
    plan: &Plan,
    rows: impl Into<Rows<'a>>,
    batch: &Batch<'_>,
    options: Options<'_>,
) -> Result<(Tensor, Saved<'static>)> {
    let (output, saved) = run(context, plan, rows.into(), batch, options, true)?;
    Ok((output, saved.expect("`run` saves when it is asked to")))
}

/// Checked arguments.
struct Call<'a> {
    batch: &'a Checked<'a>,
    rows: Resolver,
    /// Whether every four elements of every row can be moved with one access.
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    aligned: bool,
    /// What scales the rows as they are read.
    weights: Option<View<'a>>,
    warning: Option<ViewMut<'a>>,
    step: Option<View<'a>>,
    /// Uninitialised.
    output: &'a Tensor,
    save: bool,
}

fn run(
    context: &Context,
    plan: &Plan,
    rows: Rows<'_>,
    batch: &Batch<'_>,
    options: Options<'_>,
    save: bool,
) -> Result<(Tensor, Option<Saved<'static>>)> {
    Operator::run(context, NAME, |_| {
        let batch = Checked::new(context, plan, batch)?;
        let aligned = rows.is_aligned() && plan.dims_are_multiples_of_four();
        let rows = rows.resolver(context, plan, batch.lookups)?;
        let warning = warning_counter(context, plan.bounds_check(), options.warning)?;
        if let Some(step) = &options.step {
            validate::storage("step", step, DType::I64, 1, context)?;
        }
        if let Some(weights) = &options.read_weights {
            check_weights(context, "read_weights", weights, batch.lookups)?;
        }
        let read_weights = options.read_weights.map(|weights| Dense::new(context, weights)).transpose()?;
        let weights = read_weights.as_ref().or(batch.weights.as_ref()).map(Dense::view);

        // SAFETY: both back ends write every bag, or every lookup if there is no pooling.
        let output = unsafe { context.uninit(plan.output_dtype(), &batch.output_shape)? };
        let call = Call { batch: &batch, rows, aligned, weights, warning, step: options.step, output: &output, save };
        let saved = on_device!(run(context, call))?;
        Ok((output, saved))
    })
}
