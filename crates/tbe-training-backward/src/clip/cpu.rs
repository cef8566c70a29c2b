//! Clamping on the CPU.

use super::Limit;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Context, DType, Element, Result, Tensor, View, bf16, f16};
use std::ops::Neg;

pub(super) fn run(context: &Context, from: View<'_>, to: &Tensor, limit: Limit) -> Result<()> {
    let largest = |finite: f32| if limit.keeps_infinities { finite } else { f32::INFINITY };
    match from.dtype() {
        DType::F16 => {
            run_as(context, from, to, f16::from_f32(limit.magnitude), f16::from_f32(largest(f16::MAX.into())))
        }
        DType::BF16 => {
            run_as(context, from, to, bf16::from_f32(limit.magnitude), bf16::from_f32(largest(bf16::MAX.into())))
        }
        _ => run_as(context, from, to, limit.magnitude, largest(f32::MAX)),
    }
}

/// Magnitudes above `largest` stay as they are.
fn run_as<T: Element + PartialOrd + Neg<Output = T>>(
    context: &Context,
    from: View<'_>,
    to: &Tensor,
    limit: T,
    largest: T,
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
