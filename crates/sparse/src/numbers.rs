//! The types that operators add up on the CPU.

use fbgemm_core::{DType, Element, bf16, f16};
use std::num::Wrapping;
use std::ops::Add;

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("numbers.cuh");

pub(crate) const NUMBERS: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F64, DType::I32, DType::I64];

/// An element, and the type of its accumulator.
pub(crate) trait Number: Element {
    type Sum: Copy + Default + Add<Output = Self::Sum>;

    fn term(self) -> Self::Sum;
    fn rounded(sum: Self::Sum) -> Self;
}

macro_rules! numbers {
    ($($type:ty: $sum:ty, $term:expr, $rounded:expr;)*) => {$(
        impl Number for $type {
            type Sum = $sum;

            #[inline(always)]
            fn term(self) -> $sum {
                $term(self)
            }

            #[inline(always)]
            fn rounded(sum: $sum) -> Self {
                $rounded(sum)
            }
        }
    )*};
}

numbers! {
    f32: f32, f32::from, f32::from;
    f16: f32, f16::to_f32, f16::from_f32;
    bf16: f32, bf16::to_f32, bf16::from_f32;
    f64: f64, f64::from, f64::from;
    i32: Wrapping<i32>, Wrapping, |sum: Wrapping<i32>| sum.0;
    i64: Wrapping<i64>, Wrapping, |sum: Wrapping<i64>| sum.0;
}

/// The instance of a generic function for a floating-point type, or with `or integer` for any of [`NUMBERS`].
macro_rules! instance {
    ($function:ident, $dtype:expr) => {
        match $dtype {
            fbgemm_core::DType::F16 => $function::<fbgemm_core::f16>,
            fbgemm_core::DType::BF16 => $function::<fbgemm_core::bf16>,
            fbgemm_core::DType::F64 => $function::<f64>,
            _ => $function::<f32>,
        }
    };
    ($function:ident, $dtype:expr, or integer) => {
        match $dtype {
            fbgemm_core::DType::I32 => $function::<i32>,
            fbgemm_core::DType::I64 => $function::<i64>,
            dtype => $crate::numbers::instance!($function, dtype),
        }
    };
}

pub(crate) use instance;
