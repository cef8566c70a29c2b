//! Clamps each element of a gradient, keeping its type. NaN stays NaN.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::{Context, Result, Tensor, View};

#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub magnitude: f32,
    /// An update must see them, to skip their rows.
    pub keeps_infinities: bool,
}

impl Limit {
    pub fn of_all(magnitude: f32) -> Self {
        Self { magnitude, keeps_infinities: false }
    }

    pub fn of_finite(magnitude: f32) -> Self {
        Self { magnitude, keeps_infinities: true }
    }
}

/// `gradient` has been checked to be of a floating-point type on the context's device.
pub(crate) fn clip(context: &Context, gradient: View<'_>, limit: Limit) -> Result<Tensor> {
    let gradient = Dense::new(context, gradient)?;
    // SAFETY: both back ends write every element.
    let clipped = unsafe { context.uninit(gradient.view().dtype(), gradient.view().shape())? };
    on_device!(run(context, gradient.view(), &clipped, limit))?;
    Ok(clipped)
}
