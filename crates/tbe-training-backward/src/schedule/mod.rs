//! The step number, and the work on all rows that falls due with it.

mod averages;
mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::optimizers::Settings;
use crate::progress::{Hyper, Progress};
use crate::state::{StatePointers, missing};
use crate::{Optimizer, Slot, State};
use fbgemm_core::internal::{Operator, on_device, validate};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_tbe_common::internal::Resolver;
use fbgemm_tbe_common::internal::batch::Checked;
use fbgemm_tbe_common::{Batch, Plan};

/// Adds one to `step`, an I64 on the device, and does the periodic work that is due at the new number: the search
/// for the largest count and, if `training`, the moving average or the work of an ensemble. The host never reads
/// the number.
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
    Operator::run(context, "tbe_advance", |_| {
        validate::storage("step", &step.view(), DType::I64, 1, context)?;
        let state = state.pointers(context, plan, optimizer, 0)?;
        let work = PeriodicWork { step: step.as_mut_ptr().cast(), ahead: 0, ..PeriodicWork::ahead(plan, state) };
        let work = work.with_search(optimizer)?;
        on_device!(advance(context, plan, &if training { work.with_average(optimizer)? } else { work }))
    })
}

/// Does the moving average or the ensemble's work of the coming step, if that is due and has not been done. The state
/// must have its progress.
pub fn average_if_due(context: &Context, plan: &Plan, optimizer: &Optimizer, state: &mut State<'_>) -> Result<()> {
    let state = state.pointers(context, plan, optimizer, 0)?;
    run_ahead(context, plan, &PeriodicWork::ahead(plan, state).with_average(optimizer)?)
}

/// One I32 on the device, which is other than zero if [`average_if_due`] would now change the rows.
pub fn is_average_due(
    context: &Context,
    plan: &Plan,
    optimizer: &Optimizer,
    progress: &mut Progress<'_>,
) -> Result<Tensor> {
    let state = StatePointers { progress: progress.pointers(context)?, ..StatePointers::only(Resolver::NONE) };
    let work = PeriodicWork::ahead(plan, state).with_average(optimizer)?;
    let mut is_due = context.zeros(DType::I32, &[1])?;
    on_device!(find_if_due(context, &work, &mut is_due))?;
    Ok(is_due)
}

/// Searches for the largest count, if that is due at the coming step. The state must have its progress, and be that of
/// an update with this many lookups.
pub fn search_counts_if_due(
    context: &Context,
    plan: &Plan,
    optimizer: &Optimizer,
    state: &mut State<'_>,
    lookups: usize,
) -> Result<()> {
    if optimizer.counter.is_none_or(|counter| counter.refresh_interval == 0) {
        return Ok(());
    }
    let state = state.pointers(context, plan, optimizer, lookups)?;
    run_ahead(context, plan, &PeriodicWork::ahead(plan, state).with_search(optimizer)?)
}

fn run_ahead(context: &Context, plan: &Plan, work: &PeriodicWork) -> Result<()> {
    if work.step.is_null() {
        return Err(missing("step", 1, DType::I64));
    }
    on_device!(advance(context, plan, work))
}

/// Checked periodic work. An interval of zero means never.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct PeriodicWork {
    state: StatePointers,
    step: *mut i64,
    /// 1 if the work is that of the next step, which an update will count, and 0 if this call counts it.
    ahead: u64,
    refresh_interval: u64,
    average_interval: u64,
    /// Only an ensemble has one.
    swap_interval: u64,
    /// The `start_step` of the moving average or of the ensemble, as is the coefficient.
    start_step: i64,
    rows: usize,
    coefficient: f32,
    resets: u32,
    table_dtype: DType,
    /// That of an ensemble's average.
    average_dtype: DType,
}

// SAFETY: holding addresses is harmless on any thread; using them takes an `unsafe` block.
unsafe impl Sync for PeriodicWork {}

impl PeriodicWork {
    /// No work, for the step after that of the state's progress.
    fn ahead(plan: &Plan, state: StatePointers) -> Self {
        Self {
            state,
            step: state.progress.step,
            ahead: 1,
            refresh_interval: 0,
            average_interval: 0,
            swap_interval: 0,
            start_step: 0,
            rows: plan.rows(),
            coefficient: 0.0,
            resets: 0,
            table_dtype: plan.table_dtype(),
            average_dtype: DType::F32,
        }
    }

    fn with_search(self, optimizer: &Optimizer) -> Result<Self> {
        let Some(counter) = optimizer.counter else { return Ok(self) };
        if !self.state.slot(Slot::RowCounter).is_flat() {
            let sentence =
                "`row_counter` is a list of addresses, but the search for the largest count needs one buffer";
            return Err(Error::bad_argument(Slot::RowCounter.name(), sentence));
        }
        Ok(Self { refresh_interval: counter.refresh_interval, ..self })
    }

    fn with_average(self, optimizer: &Optimizer) -> Result<Self> {
        if optimizer.averages() && (self.state.rows.is_addressed() || self.state.slot(Slot::Momentum2).is_addressed()) {
            return Err(Error::bad_argument(
                "weights",
                "`weights` are a list of addresses, but an average needs them all",
            ));
        }
        if let Some(ensemble) = optimizer.ensemble {
            return Ok(Self {
                average_interval: ensemble.average_interval,
                swap_interval: ensemble.swap_interval,
                start_step: ensemble.start_step,
                coefficient: ensemble.coefficient,
                resets: ensemble.resets.into(),
                average_dtype: optimizer.momentum2_dtype,
                ..self
            });
        }
        let Some(average) = optimizer.moving_average else { return Ok(self) };
        Ok(Self {
            average_interval: average.interval,
            start_step: average.start_step,
            coefficient: average.coefficient,
            ..self
        })
    }
}

/// The batch's weights, or ones, times the [`GlobalDecay`](crate::GlobalDecay) that each lookup's row has missed.
///
/// Pass the result to the forward call through its options' `with_read_weights`. The other tensors are those of
/// [`State`] and [`advance`].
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
    let upcoming = Upcoming { learning_rate: learning_rate.into(), hyper: None, step: step.into() };
    decay_weights(context, plan, optimizer, batch, prev_iter.into(), upcoming, 0)
}

/// What a forward call needs to know of the update that will follow it.
#[derive(Clone, Copy, Debug)]
pub struct Upcoming<'a> {
    /// One F32.
    pub learning_rate: View<'a>,
    /// As in [`Progress`](crate::progress::Progress).
    pub hyper: Option<View<'a>>,
    /// One I64 with the updates so far.
    pub step: View<'a>,
}

/// As [`decayed_weights`], for the step after the updates so far.
pub fn decayed_weights_before(
    context: &Context,
    plan: &Plan,
    optimizer: &Optimizer,
    batch: &Batch<'_>,
    prev_iter: View<'_>,
    upcoming: Upcoming<'_>,
) -> Result<Tensor> {
    decay_weights(context, plan, optimizer, batch, prev_iter, upcoming, 1)
}

fn decay_weights(
    context: &Context,
    plan: &Plan,
    optimizer: &Optimizer,
    batch: &Batch<'_>,
    prev_iter: View<'_>,
    Upcoming { learning_rate, hyper, step }: Upcoming<'_>,
    ahead: u64,
) -> Result<Tensor> {
    Operator::run(context, "tbe_decayed_weights", |_| {
        optimizer.check()?;
        let batch = Checked::new(context, plan, batch)?;
        validate::storage("prev_iter", &prev_iter, DType::F32, plan.rows(), context)?;
        validate::storage("learning_rate", &learning_rate, DType::F32, 1, context)?;
        validate::storage("step", &step, DType::I64, 1, context)?;
        let hyper = Hyper::pointer(context, hyper)?;
        let mut result = context.zeros(DType::F32, &[batch.lookups])?;
        let settings = Settings::new(optimizer);
        let decay = Decay { batch: &batch, settings, prev_iter, learning_rate, hyper, step, ahead };
        on_device!(decay(context, &decay, &mut result))?;
        Ok(result)
    })
}

/// Checked arguments of `decay_weights`.
struct Decay<'a> {
    batch: &'a Checked<'a>,
    settings: Settings,
    prev_iter: View<'a>,
    learning_rate: View<'a>,
    hyper: *const Hyper,
    step: View<'a>,
    /// What is added to the step.
    ahead: u64,
}
