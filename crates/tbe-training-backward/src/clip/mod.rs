//! Clamps each element of a gradient, keeping its type. What is not finite stays so, for the update to skip.

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::{Context, Result, Tensor, View};

/// `gradient` has been checked to be of a floating-point type on the context's device.
pub(crate) fn clip(context: &Context, gradient: View<'_>, limit: f32) -> Result<Tensor> {
    let gradient = Dense::new(context, gradient)?;
    // SAFETY: both back ends write every element.
    let clipped = unsafe { context.uninit(gradient.view().dtype(), gradient.view().shape())? };
    on_device!(run(context, gradient.view(), &clipped, limit))?;
    Ok(clipped)
}

mod cpu {
    use fbgemm_core::internal::backend::Shared;
    use fbgemm_core::{Context, DType, Element, Result, Tensor, View, bf16, f16};
    use std::ops::Neg;

    pub(super) fn run(context: &Context, from: View<'_>, to: &Tensor, limit: f32) -> Result<()> {
        match from.dtype() {
            DType::F16 => run_as(context, from, to, f16::from_f32(limit), f16::MAX),
            DType::BF16 => run_as(context, from, to, bf16::from_f32(limit), bf16::MAX),
            _ => run_as(context, from, to, limit, f32::MAX),
        }
    }

    fn run_as<T: Element + PartialOrd + Neg<Output = T>>(
        context: &Context,
        from: View<'_>,
        to: &Tensor,
        limit: T,
        largest: T,
    ) -> Result<()> {
        let (from, to) = (from.as_slice::<T>()?, Shared(to.data::<T>()));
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
    use crate::kernels::CLIP;
    use fbgemm_core::{Context, Result, Tensor, View};
    use fbgemm_gpu::{Grid, Queue};

    #[repr(C)]
    struct Params {
        from: *const u8,
        to: *mut u8,
        count: usize,
        limit: f32,
        dtype: u32,
    }

    pub(super) fn run(context: &Context, from: View<'_>, to: &Tensor, limit: f32) -> Result<()> {
        let params =
            Params { from: from.as_ptr(), to: to.data(), count: from.len(), limit, dtype: from.dtype() as u32 };
        let grid = Grid::covering(from.len(), 4 * 256, 256);
        // SAFETY: both tensors have `count` elements of this type.
        Queue::run(context, |queue| unsafe { queue.launch(CLIP.general(), "clip_gradient", grid, &params) })
    }
}
