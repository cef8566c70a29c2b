//! What training carries from one update to the next, beside the rows and their state.
//!
//! All of it is in device memory and is changed by the update's own kernels. So a captured graph replays with current
//! values, and a call that fails or updates nothing leaves no trace.

use crate::{Algorithm, Optimizer};
use fbgemm_core::internal::random::mix;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, ErrorKind, Result, View, ViewMut};
use std::ptr::{null, null_mut};

/// The low half of the counter's I64 counts updates, for the rounding noise. The high half holds flags.
///
/// This flag says that the moving average of the coming step has been done. An update clears it. The others are the
/// caller's.
pub(crate) const AVERAGED: u32 = 1;

/// The hyper-parameters that can change during training, as kernels read them.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct Hyper {
    pub eps: f32,
    pub beta1: f32,
    pub beta2: f32,
    pub weight_decay: f32,
    /// That of CowClip or of global decay, or RMSprop's least shrinkage.
    pub lower_bound: f32,
}

impl Hyper {
    pub const LEN: usize = size_of::<Self>() / size_of::<f32>();

    pub fn of(optimizer: &Optimizer) -> Self {
        let Optimizer { eps, beta1, beta2, weight_decay, .. } = *optimizer;
        let global = optimizer.global_decay.unwrap_or_default();
        let lower_bound = match optimizer.algorithm {
            Algorithm::RowwiseRmsprop => optimizer.rmsprop.unwrap_or_default().min_shrinkage,
            _ => optimizer.cow_clip.map_or(global.lower_bound, |clip| clip.lower_bound),
        };
        Self { eps, beta1, beta2, weight_decay, lower_bound }
    }

    /// The contents of [`Progress::hyper`].
    pub fn to_array(self) -> [f32; Self::LEN] {
        [self.eps, self.beta1, self.beta2, self.weight_decay, self.lower_bound]
    }

    /// The address of a tensor of them, or null without one.
    pub(crate) fn pointer(context: &Context, hyper: Option<View<'_>>) -> Result<*const Self> {
        let Some(hyper) = hyper else { return Ok(null()) };
        validate::storage("hyper_parameters", &hyper, DType::F32, Self::LEN, context)?;
        Ok(hyper.as_ptr().cast())
    }
}

/// Borrows the counters of training. Each is one I64.
#[derive(Debug)]
pub struct Progress<'a> {
    /// The updates so far. An update is step number one more than this.
    pub step: ViewMut<'a>,
    /// That of the rounding noise. Without one it is zero.
    pub seed: Option<View<'a>>,
    /// Its low half counts the updates that have rounded, and the lowest bit of its high half is the step's own.
    pub counter: ViewMut<'a>,
    /// How often a row was left as it was, because its gradient was not finite.
    pub skipped: ViewMut<'a>,
    /// F32 that replace the optimizer's own numbers: see [`Hyper`].
    pub hyper: Option<View<'a>>,
}

/// The two halves of the counter.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct UpdateCounter {
    pub updates: u32,
    pub flags: u32,
}

/// Checked progress. Any of it may be null.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct ProgressPointers {
    pub step: *mut i64,
    pub seed: *const u64,
    pub counter: *mut UpdateCounter,
    pub skipped: *mut i64,
    pub hyper: *const Hyper,
}

impl ProgressPointers {
    /// What the rounding noise of the coming update depends on, beside the row and the column.
    ///
    /// # Safety
    /// The pointers must have been checked on the CPU, and still be borrowed.
    pub unsafe fn rounding_seed(&self) -> Option<u64> {
        // SAFETY: the caller's promise.
        let (seed, counter) = unsafe { (self.seed.as_ref(), self.counter.as_ref()?) };
        Some(mix(seed.copied().unwrap_or(0), counter.updates.into()))
    }

    pub const NONE: Self =
        Self { step: null_mut(), seed: null(), counter: null_mut(), skipped: null_mut(), hyper: null() };
}

impl Progress<'_> {
    /// The same counters, for a shorter time.
    pub fn reborrow(&mut self) -> Progress<'_> {
        Progress {
            step: self.step.reborrow(),
            seed: self.seed,
            counter: self.counter.reborrow(),
            skipped: self.skipped.reborrow(),
            hyper: self.hyper,
        }
    }

    /// The result may be written through while `self` is borrowed.
    pub(crate) fn pointers(&mut self, context: &Context) -> Result<ProgressPointers> {
        let word = |name, view: View<'_>| validate::storage(name, &view, DType::I64, 1, context);
        word("step", self.step.view())?;
        word("rounding", self.counter.view())?;
        word("skipped", self.skipped.view())?;
        if let Some(seed) = self.seed {
            word("seed", seed)?;
        }
        Ok(ProgressPointers {
            step: self.step.as_mut_ptr().cast(),
            seed: self.seed.map_or(null(), |seed| seed.as_ptr().cast()),
            counter: self.counter.as_mut_ptr().cast(),
            skipped: self.skipped.as_mut_ptr().cast(),
            hyper: Hyper::pointer(context, self.hyper)?,
        })
    }
}

/// The warning for an update that has skipped rows.
pub(crate) fn describe_skipped([rows, ..]: [i64; 4]) -> Error {
    let message = format_args!("`grad_output` is not finite for {rows} rows, which were left as they were");
    Error::new(ErrorKind::InvalidArgument, message)
}
