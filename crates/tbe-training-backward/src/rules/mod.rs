//! The update rules. Each family has a CPU file and a GPU file of one name.
//!
//! A rule sees one row. It may take sums over the row's cells, which changes nothing, and then updates them once.
//! A further optimizer is a number in [`Rule`], a function in each of those two files, and a line in each `apply`.

mod adagrad;
mod adam;
mod row;
mod sgd;

pub(crate) use adagrad::missed_decay;
pub(crate) use row::{Place, Step};

use crate::progress::Hyper;
use crate::{Algorithm, Optimizer};
use fbgemm_simd::Vector;

/// What kernels are specialised on. `rules.cuh` has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// Stores the gradient in place of the row.
    Gradient = 0,
    Sgd = 1,
    LarsSgd = 2,
    Adagrad = 3,
    RowwiseAdagrad = 4,
    CountingAdagrad = 5,
    Adam = 6,
    PartialRowwiseAdam = 7,
    Lamb = 8,
    PartialRowwiseLamb = 9,
}

impl Rule {
    pub(crate) fn of(optimizer: &Optimizer) -> Self {
        match optimizer.algorithm {
            Algorithm::Sgd => Self::Sgd,
            Algorithm::LarsSgd => Self::LarsSgd,
            Algorithm::Adagrad => Self::Adagrad,
            Algorithm::RowwiseAdagrad if optimizer.counter.is_some() || optimizer.cow_clip.is_some() => {
                Self::CountingAdagrad
            }
            Algorithm::RowwiseAdagrad => Self::RowwiseAdagrad,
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
            Self::Gradient | Self::Sgd | Self::RowwiseAdagrad | Self::CountingAdagrad => 0,
            Self::LarsSgd | Self::Adagrad | Self::PartialRowwiseAdam | Self::PartialRowwiseLamb => 1,
            Self::Adam | Self::Lamb => 2,
        }
    }

    /// Whether the next momentum slot has a value per row.
    #[inline(always)]
    pub(crate) fn has_row_state(self) -> bool {
        matches!(
            self,
            Self::RowwiseAdagrad | Self::CountingAdagrad | Self::PartialRowwiseAdam | Self::PartialRowwiseLamb
        )
    }

    /// Updates one row on the CPU.
    ///
    /// # Safety
    /// The step's state must have been checked for this rule, and nothing else may touch the row or its state.
    #[inline(always)]
    pub(crate) unsafe fn apply<V: Vector>(self, step: &Step<'_>, place: &Place) {
        // SAFETY: the caller's promise, and each function's row has the `element_states` of its rules.
        unsafe {
            match self {
                Self::Gradient => sgd::gradient::<V>(place.row(step)),
                Self::Sgd => sgd::sgd::<V>(step, place.row(step)),
                Self::LarsSgd => sgd::lars::<V>(step, place.row(step)),
                Self::Adagrad => adagrad::adagrad::<V>(step, place.row(step)),
                Self::RowwiseAdagrad => adagrad::rowwise::<V>(step, place.row(step)),
                Self::CountingAdagrad => adagrad::counting::<V>(step, place.row(step)),
                Self::Adam | Self::Lamb => adam::adam::<V, 2>(step, place.row(step), self == Self::Lamb),
                Self::PartialRowwiseAdam | Self::PartialRowwiseLamb => {
                    adam::adam::<V, 1>(step, place.row(step), self == Self::PartialRowwiseLamb)
                }
            }
        }
    }
}

/// An optimizer's numbers, flat: `Settings` in `row.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    /// From `Counter::adjustment_step` or `GlobalDecay::start_step`.
    start_step: i64,
    hyper: Hyper,
    momentum: f32,
    eta: f32,
    /// Negative for none.
    max_norm: f32,
    half_life: f32,
    adjustment_bound: f32,
    tail_threshold: f32,
    clip_coefficient: f32,
    decay_mode: u32,
    rate_mode: u32,
    tail_is_ratio: u32,
    cow_clip: u32,
}

impl Settings {
    /// Whether row-wise Adagrad decays or limits its rows.
    #[cfg(feature = "gpu")]
    pub(crate) fn shrinks_rows(&self) -> bool {
        self.decay_mode != 0 || self.max_norm >= 0.0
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
        Self {
            start_step: optimizer.counter.map_or(global.start_step, |counter| counter.adjustment_step),
            hyper: Hyper::of(optimizer),
            momentum: optimizer.momentum,
            eta: optimizer.eta,
            max_norm: optimizer.max_norm.unwrap_or(-1.0),
            half_life: optimizer.cow_clip.map_or(counter.half_life, |clip| clip.half_life) as f32,
            adjustment_bound: counter.adjustment_bound,
            tail_threshold: counter.tail_threshold,
            clip_coefficient: optimizer.cow_clip.unwrap_or_default().coefficient,
            decay_mode: optimizer.weight_decay_mode as u32,
            rate_mode: counter.rate_mode as u32,
            tail_is_ratio: counter.tail_is_ratio.into(),
            cow_clip: optimizer.cow_clip.is_some().into(),
        }
    }
}

/// `base` to a whole power, where one below zero counts as zero. In `f64`, since `1 - beta^n` cancels.
fn power(base: f64, exponent: i64) -> f64 {
    base.powf(exponent.max(0) as f64)
}
