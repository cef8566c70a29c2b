//! Sums each row's gradients and applies the optimizer to it.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod hot;
#[cfg(feature = "gpu")]
mod order;
mod staging;
mod terms;

use crate::clip::Limit;
use crate::gradient::Gradient;
use crate::optimizers::{OptimizerKind, Settings};
use crate::state::StatePointers;
use crate::{Optimizer, State};
use fbgemm_core::internal::{Operator, on_device};
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_tbe_common::internal::Plane;
use fbgemm_tbe_common::{Plan, Rows, RowsMut, Saved};

const NAME: &str = "tbe_backward";

/// Updates the rows of one forward call, and their state, from the gradient of its output.
///
/// `grad_output` has the output's shape, any strides, and is F32, F16 or BF16. A batch that failed a `Fatal` bounds
/// check updates nothing. A row whose gradient is not finite is left as it is, with its state, and a warning is logged.
///
/// # Errors
/// If a tensor's type, shape or device does not fit the plan, the optimizer and the context. Nothing has changed then.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_common::{Batch, Plan};
/// use fbgemm_tbe_training_backward::{Algorithm, Optimizer, Slot, State, backward};
/// use fbgemm_tbe_training_forward::{Options, forward};
///
/// let context = Context::cpu();
/// let (plan, mut table) = (Plan::builder().table(2, 1).build()?, [1.0f32, 2.0]);
/// let (_, saved) = forward(&context, &plan, &table, &Batch::new(&[1], &[0, 1]), Options::new())?;
///
/// let (adagrad, mut squares) = (Optimizer::new(Algorithm::RowwiseAdagrad), [0.0f32; 2]);
/// let state = State::new(&mut table, &[0.5f32]).with_slot(Slot::Momentum1, &mut squares);
/// backward(&context, &plan, &adagrad, state, &saved, View::from(&[4.0f32]).reshape(&[1, 1])?)?;
/// assert_eq!((table, squares), ([1.0, 1.5], [0.0, 16.0]));
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn backward<'a>(
    context: &Context,
    plan: &Plan,
    optimizer: &Optimizer,
    mut state: State<'_>,
    saved: &Saved<'_>,
    grad_output: impl Into<View<'a>>,
) -> Result<()> {
    let grad_output = grad_output.into();
    Operator::run(context, NAME, |_| {
        saved.check(context, plan, &grad_output)?;
        let kind = OptimizerKind::of(optimizer);
        let aligned = state.is_aligned(kind);
        let state = state.pointers(context, plan, optimizer, saved.layout().lookups)?;
        let gradient = Gradient::new(context, grad_output, optimizer.max_gradient.map(Limit::of_finite))?;
        let settings = Settings::new(optimizer);
        let dtype = plan.table_dtype();
        on_device!(run(context, &Update { plan, dtype, kind, settings, state, aligned, saved, gradient }))
    })
}

/// As [`backward`], for several forward calls and their gradients at once: each row gets one update, from the sum of
/// its gradients in all of them.
///
/// # Errors
/// As for [`backward`].
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_common::{Batch, Plan};
/// use fbgemm_tbe_training_backward::{Algorithm, Optimizer, State, backward_accumulated};
/// use fbgemm_tbe_training_forward::{Options, forward};
///
/// let context = Context::cpu();
/// let (plan, mut table) = (Plan::builder().table(2, 1).build()?, [1.0f32, 2.0]);
/// let (_, first) = forward(&context, &plan, &table, &Batch::new(&[1], &[0, 1]), Options::new())?;
/// let (_, second) = forward(&context, &plan, &table, &Batch::new(&[0, 1], &[0, 2]), Options::new())?;
///
/// let (sgd, gradient) = (Optimizer::new(Algorithm::Sgd), View::from(&[1.0f32]).reshape(&[1, 1])?);
/// let state = State::new(&mut table, &[0.25f32]);
/// backward_accumulated(&context, &plan, &sgd, state, &[(&first, gradient), (&second, gradient)])?;
/// assert_eq!(table, [0.75, 1.5]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn backward_accumulated(
    context: &Context,
    plan: &Plan,
    optimizer: &Optimizer,
    state: State<'_>,
    batches: &[(&Saved<'_>, View<'_>)],
) -> Result<()> {
    let (saved, gradient) = Operator::run(context, NAME, |_| Saved::merge(context, plan, batches))?;
    backward(context, plan, optimizer, state, &saved, &gradient)
}

/// The gradient of the values of all tables, for an optimizer elsewhere. It has their type, or F32 if that has 8 bits.
///
/// # Errors
/// As for [`backward`].
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_common::{Batch, Plan};
/// use fbgemm_tbe_training_backward::dense_gradient;
/// use fbgemm_tbe_training_forward::{Options, forward};
///
/// let context = Context::cpu();
/// let plan = Plan::builder().table(3, 1).build()?;
/// let (_, saved) = forward(&context, &plan, &[0.0f32; 3], &Batch::new(&[2, 0, 2], &[0, 3]), Options::new())?;
/// let gradient = dense_gradient(&context, &plan, &saved, View::from(&[1.5f32]).reshape(&[1, 1])?)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [1.5, 0.0, 3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn dense_gradient<'a>(
    context: &Context,
    plan: &Plan,
    saved: &Saved<'_>,
    grad_output: impl Into<View<'a>>,
) -> Result<Tensor> {
    let grad_output = grad_output.into();
    Operator::run(context, "tbe_dense_gradient", |_| {
        saved.check(context, plan, &grad_output)?;
        let mut gradient = context.zeros(plan.gradient_dtype(), &[plan.values()])?;
        store_gradients(context, plan, (&mut gradient).into(), saved, Gradient::new(context, grad_output, None)?)?;
        Ok(gradient)
    })
}

/// Runs a forward call on `rows`. Meanwhile a GPU's kernel for the update is compiled, if it is new.
#[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
pub fn compile_update_beside<T>(
    context: &Context,
    plan: &Plan,
    optimizer: &Optimizer,
    rows: Rows<'_>,
    forward: impl FnOnce() -> Result<T>,
) -> Result<T> {
    #[cfg(feature = "gpu")]
    if context.device() != fbgemm_core::Device::Cpu {
        return gpu::compile_beside(context, plan, optimizer, rows.is_addressed(), forward);
    }
    forward()
}

/// Writes each touched row's gradient over that row. `saved` has been checked against `gradient`.
pub(crate) fn store_gradients(
    context: &Context,
    plan: &Plan,
    mut rows: RowsMut<'_>,
    saved: &Saved<'_>,
    gradient: Gradient<'_>,
) -> Result<()> {
    let aligned = rows.is_aligned();
    let dtype = plan.gradient_dtype();
    let plane = Plane { name: "gradient", dtype, len: plan.values() };
    let state = StatePointers::only(rows.resolver(context, plan, plane, saved.layout().lookups)?);
    let settings = Settings::new(&Optimizer::default());
    on_device!(run(
        context,
        &Update { plan, dtype, kind: OptimizerKind::StoreGradient, settings, state, aligned, saved, gradient }
    ))
}

/// Checked arguments, which stay borrowed while this lives.
struct Update<'a> {
    plan: &'a Plan,
    /// That of the rows that are written.
    dtype: DType,
    kind: OptimizerKind,
    settings: Settings,
    state: StatePointers,
    /// Whether the weights and the state per element start where vector accesses can.
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    aligned: bool,
    saved: &'a Saved<'a>,
    gradient: Gradient<'a>,
}
