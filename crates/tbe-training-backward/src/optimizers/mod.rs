//! The optimizers' formulas. Each family has a CPU file and a GPU file of one name.
//!
//! An optimizer sees one row. It may take sums over the row's elements, which changes nothing, and then updates them
//! once. A further optimizer is an [`OptimizerKind`], a function in each of those two files, and a line in `apply` here
//! and in `optimizers.cuh`.

mod adagrad;
mod adam;
mod rmsprop;
mod row;
mod sgd;

pub(crate) use adagrad::missed_decay;
pub(crate) use row::{RowRef, Step};

use crate::progress::Hyper;
use crate::{Algorithm, Optimizer, RateMode, WeightDecayMode};
use fbgemm_simd::Vector;

#[cfg(feature = "gpu")]
mod headers {
    use super::{OptimizerKind, Settings};
    use crate::Slot;
    use crate::progress::AVERAGED;
    use crate::state::{ROW_SLOTS, SLOT_NOISE_STEP, StatePointers};
    use fbgemm_codegen::header;

    header!(
        "state.cuh",
        types(OptimizerKind, Settings, Slot, StatePointers),
        constants(AVERAGED, ROW_SLOTS, SLOT_NOISE_STEP)
    );
    header!("row.cuh");
    header!("adagrad.cuh");
    header!("adam.cuh");
    header!("rmsprop.cuh");
    header!("sgd.cuh");
    header!("optimizers.cuh");
}

/// What kernels are specialised on. Those with a bias correction come last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[repr(u32)]
pub(crate) enum OptimizerKind {
    /// Stores the gradient over the row.
    StoreGradient,
    Sgd,
    LarsSgd,
    Adagrad,
    RowwiseAdagrad,
    CountingAdagrad,
    RowwiseRmsprop,
    Adam,
    PartialRowwiseAdam,
    Lamb,
    PartialRowwiseLamb,
}

impl OptimizerKind {
    pub(crate) fn of(optimizer: &Optimizer) -> Self {
        match optimizer.algorithm {
            Algorithm::Sgd => Self::Sgd,
            Algorithm::LarsSgd => Self::LarsSgd,
            Algorithm::Adagrad => Self::Adagrad,
            Algorithm::RowwiseAdagrad if optimizer.counter.is_some() || optimizer.cow_clip.is_some() => {
                Self::CountingAdagrad
            }
            Algorithm::RowwiseAdagrad => Self::RowwiseAdagrad,
            Algorithm::RowwiseRmsprop => Self::RowwiseRmsprop,
            Algorithm::Adam => Self::Adam,
            Algorithm::PartialRowwiseAdam => Self::PartialRowwiseAdam,
            Algorithm::Lamb => Self::Lamb,
            Algorithm::PartialRowwiseLamb => Self::PartialRowwiseLamb,
        }
    }

    /// How many of the two momentum slots, from the first, have a value per element.
    #[inline(always)]
    pub(crate) fn element_states(self) -> usize {
        match self {
            Self::StoreGradient | Self::Sgd | Self::RowwiseAdagrad | Self::CountingAdagrad | Self::RowwiseRmsprop => 0,
            Self::LarsSgd | Self::Adagrad | Self::PartialRowwiseAdam | Self::PartialRowwiseLamb => 1,
            Self::Adam | Self::Lamb => 2,
        }
    }

    /// Whether the next momentum slot has a value per row.
    #[inline(always)]
    pub(crate) fn has_row_state(self) -> bool {
        matches!(
            self,
            Self::RowwiseAdagrad
                | Self::CountingAdagrad
                | Self::RowwiseRmsprop
                | Self::PartialRowwiseAdam
                | Self::PartialRowwiseLamb
        )
    }

    /// Updates one row on the CPU.
    ///
    /// # Safety
    /// The step's state must have been checked for this optimizer, and nothing else may touch the row or its state.
    #[inline(always)]
    pub(crate) unsafe fn apply<V: Vector>(self, step: &Step<'_>, row: &RowRef) {
        // SAFETY: the caller's promise, and each function's row has the `element_states` of its optimizers.
        unsafe {
            match self {
                Self::StoreGradient => sgd::store_gradient::<V>(row.borrow(step)),
                Self::Sgd => sgd::sgd::<V>(step, row.borrow(step)),
                Self::LarsSgd => sgd::lars::<V>(step, row.borrow(step)),
                Self::Adagrad => adagrad::adagrad::<V>(step, row.borrow(step)),
                Self::RowwiseAdagrad => adagrad::rowwise::<V>(step, row.borrow(step)),
                Self::CountingAdagrad => adagrad::counting::<V>(step, row.borrow(step)),
                Self::RowwiseRmsprop => rmsprop::rowwise::<V>(step, row.borrow(step)),
                Self::Adam | Self::Lamb => adam::adam::<V, 2>(step, row.borrow(step), self == Self::Lamb),
                Self::PartialRowwiseAdam | Self::PartialRowwiseLamb => {
                    adam::adam::<V, 1>(step, row.borrow(step), self == Self::PartialRowwiseLamb)
                }
            }
        }
    }
}

/// An optimizer's numbers, flat.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct Settings {
    /// From `Counter::adjustment_step` or `GlobalDecay::start_step`.
    start_step: i64,
    hyper: Hyper,
    /// LARS's, or RMSprop's `beta`.
    momentum: f32,
    /// LARS's, or RMSprop's `alpha`.
    eta: f32,
    /// Negative for none.
    max_norm: f32,
    half_life: f32,
    adjustment_bound: f32,
    tail_threshold: f32,
    clip_coefficient: f32,
    decay_mode: WeightDecayMode,
    rate_mode: RateMode,
    tail_is_ratio: u32,
    cow_clip: u32,
}

impl Settings {
    /// Whether row-wise Adagrad decays or limits its rows.
    #[cfg(feature = "gpu")]
    pub(crate) fn shrinks_rows(&self) -> bool {
        self.decay_mode != WeightDecayMode::None || self.max_norm >= 0.0
    }

    /// These with the hyper-parameters at `hyper`, unless that is null.
    ///
    /// # Safety
    /// The pointer must have been checked on the CPU, and still be borrowed.
    pub(crate) unsafe fn current(self, hyper: *const Hyper) -> Self {
        // SAFETY: the caller's promise.
        Self { hyper: unsafe { hyper.as_ref() }.copied().unwrap_or(self.hyper), ..self }
    }

    pub(crate) fn new(optimizer: &Optimizer) -> Self {
        let counter = optimizer.counter.unwrap_or_default();
        let global = optimizer.global_decay.unwrap_or_default();
        let is_rmsprop = optimizer.algorithm == Algorithm::RowwiseRmsprop;
        let rmsprop = optimizer.rmsprop.unwrap_or_default();
        Self {
            start_step: optimizer.counter.map_or(global.start_step, |counter| counter.adjustment_step),
            hyper: Hyper::of(optimizer),
            momentum: if is_rmsprop { rmsprop.beta } else { optimizer.momentum },
            eta: if is_rmsprop { rmsprop.alpha } else { optimizer.eta },
            max_norm: optimizer.max_norm.unwrap_or(-1.0),
            half_life: optimizer.cow_clip.map_or(counter.half_life, |clip| clip.half_life) as f32,
            adjustment_bound: counter.adjustment_bound,
            tail_threshold: counter.tail_threshold,
            clip_coefficient: optimizer.cow_clip.unwrap_or_default().coefficient,
            decay_mode: optimizer.weight_decay_mode,
            rate_mode: counter.rate_mode,
            tail_is_ratio: counter.tail_is_ratio.into(),
            cow_clip: optimizer.cow_clip.is_some().into(),
        }
    }
}

/// `base` to a whole power, where one below zero counts as zero. In `f64`, since `1 - beta^n` cancels.
fn power(base: f64, exponent: i64) -> f64 {
    base.powf(exponent.max(0) as f64)
}
