//! One vector trait over AVX-512, AVX2, NEON and scalar code. Internal to the fbgemm-rs crates.
//!
//! A kernel implements [`Task`] generically, and [`dispatch`] runs the copy that was compiled for the context's
//! level. Everything that a task calls with a vector must be `#[inline(always)]`, closures included: code that is
//! not inlined into the dispatcher is compiled without the instruction set.
#![doc(hidden)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod convert;
mod elementwise;
#[cfg(feature = "gemm")]
pub mod gemm;
mod math;
mod memory;
#[cfg(target_arch = "aarch64")]
mod neon;
mod rounding;
mod scalar;

pub use convert::{narrow, widen};
pub use elementwise::{NUMBERS, combine};
pub use math::{exponential, sigmoid};
pub use memory::{load, load_codes, prefetch, prefetch_line, store};
pub use rounding::Rounder;
pub use scalar::Scalar;

use fbgemm_core::{Context, SimdLevel};
use std::ops::{Add, Div, Mul, Sub};

/// The most lanes of any level.
pub const MAX_LANES: usize = 16;

/// A vector of `f32` lanes. The implementing types other than [`Scalar`] are private, and [`dispatch`] names one only on
/// a processor that has its instructions, which is what makes these methods safe.
pub trait Vector: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    const LANES: usize;

    fn splat(value: f32) -> Self;
    /// `self * factor + addend`, fused where the level has that instruction.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    /// NaN where `other` is. Unspecified where only `self` is.
    fn max(self, other: Self) -> Self;
    /// `self` where it is less than `other`, and `other` elsewhere, so also where either is NaN.
    fn min(self, other: Self) -> Self;
    /// Unspecified for NaN.
    fn clamp(self, low: f32, high: f32) -> Self;
    /// The sum of the lanes, in an order that is fixed for the level.
    fn sum(self) -> f32;
    /// Zeroes the lanes from `count` on.
    fn first(self, count: usize) -> Self;

    // These treat each lane's bits as a `u32`, and wrap.
    fn from_bits(bits: u32) -> Self;
    fn bits_and(self, other: Self) -> Self;
    fn bits_xor(self, other: Self) -> Self;
    fn bits_add(self, other: Self) -> Self;
    fn bits_sub(self, other: Self) -> Self;
    fn bits_mul(self, other: Self) -> Self;
    fn bits_shift_right(self, by: u32) -> Self;
    /// The value of each lane's bits, which are below 2^31.
    fn bits_to_float(self) -> Self;
    /// The values of what [`Vector::load_codes`] has loaded.
    #[inline(always)]
    fn codes_to_float(self, bits: usize) -> Self {
        if bits == 8 { self } else { self.bits_and(Self::from_bits((1 << bits) - 1)) }.bits_to_float()
    }

    /// # Safety
    /// For this and the other loads and stores, the address must be valid for `LANES` elements. Loads need no alignment.
    unsafe fn load_f32(from: *const f32) -> Self;
    /// # Safety
    /// See [`Vector::load_f32`].
    unsafe fn load_f16(from: *const u16) -> Self;
    /// # Safety
    /// See [`Vector::load_f32`].
    unsafe fn load_bf16(from: *const u16) -> Self;
    /// The unsigned codes of 2, 4 or 8 bits from number `first`, a multiple of `LANES`, as the lanes' lowest bits. Above
    /// a code of 8 bits there are zeros, and above a smaller one any bits. Within a byte the first code is the lowest.
    ///
    /// # Safety
    /// `from` must be valid for `first + LANES` codes, and for two bytes before codes of 2 bits.
    unsafe fn load_codes(bits: usize, from: *const u8, first: usize) -> Self;
    /// Two F16 values, each in every lane.
    ///
    /// # Safety
    /// `from` must be valid for four bytes.
    unsafe fn splat_f16_pair(from: *const u8) -> [Self; 2];
    /// # Safety
    /// See [`Vector::load_f32`].
    unsafe fn store_f32(self, to: *mut f32);
    /// Rounds to nearest, ties to even.
    ///
    /// # Safety
    /// See [`Vector::load_f32`].
    unsafe fn store_f16(self, to: *mut u16);
    /// Rounds to nearest, ties to even.
    ///
    /// # Safety
    /// See [`Vector::load_f32`].
    unsafe fn store_bf16(self, to: *mut u16);
    /// Stores each lane's bits, which are below 256.
    ///
    /// # Safety
    /// See [`Vector::load_f32`].
    unsafe fn store_bytes(self, to: *mut u8);

    /// Loads `count < LANES` elements and zeroes the other lanes.
    ///
    /// # Safety
    /// `from` must be valid for `count` elements of `dtype`.
    #[inline(always)]
    unsafe fn load_part(dtype: fbgemm_core::DType, from: *const u8, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { memory::load_through_buffer(dtype, from, count) }
    }

    /// Stores the first `count < LANES` lanes.
    ///
    /// # Safety
    /// `to` must be valid for `count` elements of `dtype`.
    #[inline(always)]
    unsafe fn store_part(self, dtype: fbgemm_core::DType, to: *mut u8, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { memory::store_through_buffer(self, dtype, to, count) }
    }
}

/// A piece of work that is generic over the vector type.
pub trait Task {
    type Output;

    /// Must be `#[inline(always)]`.
    fn run<V: Vector>(self) -> Self::Output;
}

/// Runs `task` with the context's instruction set.
#[inline]
pub fn dispatch<T: Task>(context: &Context, task: T) -> T::Output {
    match context.simd() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a context only ever holds a level that this processor has.
        SimdLevel::Avx512 => unsafe { avx512::run(task) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: as above.
        SimdLevel::Avx2 => unsafe { avx2::run(task) },
        #[cfg(target_arch = "aarch64")]
        SimdLevel::Neon => task.run::<neon::Neon>(),
        _ => task.run::<Scalar>(),
    }
}

/// Defines methods whose bodies are register-only intrinsics of the enclosing module's level.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arguments:tt)*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($arguments)*) -> $output {
            // SAFETY: the type is only named where the processor has the level (see `Vector`).
            unsafe { $body }
        }
    )*};
}

/// Defines the loads and stores of a level.
macro_rules! accesses {
    ($(fn $name:ident($($arguments:tt)*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name($($arguments)*) $(-> $output)? {
            // SAFETY: the processor has the level (see `Vector`), and the caller vouches for the address.
            unsafe { $body }
        }
    )*};
}

/// Implements `+`, `-`, `*` and `/` by four intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! arithmetic {
    ($type:ty: $add:ident, $sub:ident, $mul:ident, $div:ident) => {
        $crate::arithmetic!($type: Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);
    };
    ($type:ty: $($trait:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$trait for $type {
            type Output = Self;
            $crate::intrinsics! { fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) } }
        }
    )*};
}

use accesses;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use {arithmetic, intrinsics};
