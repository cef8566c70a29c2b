//! Clamps each element of a gradient, keeping its type. NaN stays NaN.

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

mod cpu {
    use super::Limit;
    use fbgemm_core::internal::backend::Shared;
    use fbgemm_core::{Context, DType, Element, Result, Tensor, View, bf16, f16};
    use std::ops::Neg;

    pub(super) fn run(context: &Context, from: View<'_>, to: &Tensor, limit: Limit) -> Result<()> {
        let largest = |finite: f32| if limit.keeps_infinities { finite } else { f32::INFINITY };
        match from.dtype() {
            DType::F16 => run_as(context, from, to, [limit.magnitude, largest(f16::MAX.into())].map(f16::from_f32)),
            DType::BF16 => run_as(context, from, to, [limit.magnitude, largest(bf16::MAX.into())].map(bf16::from_f32)),
            _ => run_as(context, from, to, [limit.magnitude, largest(f32::MAX)]),
        }
    }

    fn run_as<T: Element + PartialOrd + Neg<Output = T>>(
        context: &Context,
        from: View<'_>,
        to: &Tensor,
        [limit, largest]: [T; 2],
    ) -> Result<()> {
        let from = from.as_slice::<T>()?;
        let to = Shared(to.data::<T>());
        context.parallel_ranges(from.len(), 1 << 16, &|range| {
            for (at, &value) in range.clone().zip(&from[range]) {
                let clipped = if value > limit && value <= largest {
                    limit
                } else if value < -limit && value >= -largest {
                    -limit
                } else {
                    value
                };
                // SAFETY: the result is as long as the gradient, and the ranges are disjoint.
                unsafe { to.at(at).write(clipped) };
            }
        });
        Ok(())
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::Limit;
    use crate::kernels::CLIP;
    use fbgemm_core::{Context, Result, Tensor, View};
    use fbgemm_gpu::{Grid, Stream};

    #[repr(C)]
    struct Params {
        from: *const u8,
        to: *mut u8,
        count: usize,
        limit: f32,
        dtype: u32,
        keeps_infinities: u32,
    }

    pub(super) fn run(context: &Context, from: View<'_>, to: &Tensor, limit: Limit) -> Result<()> {
        let params = Params {
            from: from.as_ptr(),
            to: to.data(),
            count: from.len(),
            limit: limit.magnitude,
            dtype: from.dtype() as u32,
            keeps_infinities: limit.keeps_infinities.into(),
        };
        let grid = Grid::covering(from.len(), 4 * 256, 256);
        // SAFETY: both tensors have `count` elements of this type.
        Stream::run(context, |stream| unsafe { stream.launch_untyped(CLIP.general(), "clip_gradient", grid, &params) })
    }
}
