//! What optimizers do before a forward call: count the step, and do the work that falls due with it.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::rules::Settings;
use crate::state::Pointers;
use crate::{Optimizer, State};
use fbgemm_core::internal::{on_device, validate};
use fbgemm_core::{Context, DType, Result, Tensor, View, ViewMut};
use fbgemm_tbe_common::internal::Resolver;
use fbgemm_tbe_common::internal::batch::Checked;
use fbgemm_tbe_common::{Batch, Plan};

/// Adds one to `step`, an I64 on the device, and does the periodic work that is due at the new number: the search
/// for the largest count and, if `training`, the moving average. The host never reads the number.
///
/// Call it before each forward call of an optimizer that [uses the step](Optimizer::uses_step), and pass `step` on.
///
/// # Errors
/// If `step` or the state does not fit the plan, the optimizer and the context.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_tbe_common::Plan;
/// use fbgemm_tbe_training_backward::{Algorithm, Optimizer, Slot, State, advance};
///
/// let context = Context::cpu();
/// let (plan, adam) = (Plan::builder().table(1, 1).build()?, Optimizer::new(Algorithm::Adam));
/// let (mut table, mut first, mut second, mut step) = ([0.0f32], [0.0f32], [0.0f32], [0i64]);
/// let state = State::new(&mut table, &[0.1f32]).with_slot(Slot::Momentum1, &mut first);
/// advance(&context, &plan, &adam, state.with_slot(Slot::Momentum2, &mut second), &mut step, true)?;
/// assert_eq!(step, [1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn advance<'a>(
    context: &Context,
    plan: &Plan,
    optimizer: &Optimizer,
    mut state: State<'_>,
    step: impl Into<ViewMut<'a>>,
    training: bool,
) -> Result<()> {
    let mut step = step.into();
    validate::operator("tbe_advance", || {
        validate::storage("step", &step.view(), DType::I64, 1, context)?;
        let state = state.pointers(context, plan, optimizer, 0)?;
        let average = optimizer.moving_average.filter(|_| training && !state.rows.is_addressed());
        let refresh_interval = optimizer.counter.unwrap_or_default().refresh_interval;
        let due = Due {
            state,
            refresh_interval: if state.max_counter.is_null() { 0 } else { refresh_interval },
            average_interval: average.map_or(0, |average| average.interval),
            average_from: average.map_or(0, |average| average.start_step),
            rows: plan.rows(),
            coefficient: average.map_or(0.0, |average| average.coefficient),
            table_type: plan.table_dtype() as u32,
            ..Due::nothing(&mut step)
        };
        on_device!(advance(context, plan, &due))
    })
}

/// As [`advance`], for an optimizer without periodic work. It borrows no table, so a tracing compiler sees none change.
pub fn advance_step<'a>(context: &Context, plan: &Plan, step: impl Into<ViewMut<'a>>) -> Result<()> {
    let mut step = step.into();
    validate::operator("tbe_advance", || {
        validate::storage("step", &step.view(), DType::I64, 1, context)?;
        on_device!(advance(context, plan, &Due::nothing(&mut step)))
    })
}

/// Checked arguments of `advance`: `Due` in `schedule.cu`. An interval of zero means never.
#[repr(C)]
#[derive(Clone, Copy)]
struct Due {
    state: Pointers,
    step: *mut i64,
    refresh_interval: u64,
    average_interval: u64,
    average_from: i64,
    rows: usize,
    coefficient: f32,
    table_type: u32,
}

impl Due {
    fn nothing(step: &mut ViewMut<'_>) -> Self {
        Self {
            state: Pointers::only(Resolver { tables: std::ptr::null_mut(), addresses: std::ptr::null() }),
            step: step.as_mut_ptr().cast(),
            refresh_interval: 0,
            average_interval: 0,
            average_from: 0,
            rows: 0,
            coefficient: 0.0,
            table_type: 0,
        }
    }
}

/// The batch's weights, or ones, times the [`GlobalDecay`](crate::GlobalDecay) that each lookup's row has missed.
///
/// Pass the result to the forward call through its options' `with_read_weights`. The other tensors are those of [`State`] and [`advance`].
///
/// # Errors
/// If a tensor's type, shape or device does not fit.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_tbe_common::{Batch, Plan};
/// use fbgemm_tbe_training_backward::{Algorithm, GlobalDecay, Optimizer, WeightDecayMode, decayed_weights};
///
/// let context = Context::cpu();
/// let (plan, mut optimizer) = (Plan::builder().table(2, 1).build()?, Optimizer::new(Algorithm::RowwiseAdagrad));
/// (optimizer.weight_decay, optimizer.weight_decay_mode) = (0.5, WeightDecayMode::Decoupled);
/// optimizer.global_decay = Some(GlobalDecay::default());
/// // Before step 4, row 0 has missed two steps and row 1 none.
/// let batch = Batch::new(&[0, 1], &[0, 2]);
/// let weights = decayed_weights(&context, &plan, &optimizer, &batch, &[1.0f32, 3.0], &[1.0f32], &[4i64])?;
/// assert_eq!(context.to_vec::<f32>(&weights)?, [0.25, 1.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn decayed_weights<'a>(
    context: &Context,
    plan: &Plan,
    optimizer: &Optimizer,
    batch: &Batch<'_>,
    prev_iter: impl Into<View<'a>>,
    learning_rate: impl Into<View<'a>>,
    step: impl Into<View<'a>>,
) -> Result<Tensor> {
    let (prev_iter, learning_rate, step) = (prev_iter.into(), learning_rate.into(), step.into());
    validate::operator("tbe_decayed_weights", || {
        optimizer.check()?;
        let batch = Checked::new(context, plan, batch)?;
        validate::storage("prev_iter", &prev_iter, DType::F32, plan.rows(), context)?;
        validate::storage("learning_rate", &learning_rate, DType::F32, 1, context)?;
        validate::storage("step", &step, DType::I64, 1, context)?;
        let mut result = context.zeros(DType::F32, &[batch.lookups])?;
        let decay = Decay { batch: &batch, settings: Settings::new(optimizer), prev_iter, learning_rate, step };
        on_device!(decay(context, &decay, &mut result))?;
        Ok(result)
    })
}

/// Checked arguments of `decayed_weights`.
struct Decay<'a> {
    batch: &'a Checked<'a>,
    settings: Settings,
    prev_iter: View<'a>,
    learning_rate: View<'a>,
    step: View<'a>,
}
