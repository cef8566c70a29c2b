//! The level that every processor has.

use crate::Vector;
use fbgemm_core::{bf16, f16};

/// One lane. Code may name it, since it needs no special instruction.
#[derive(Clone, Copy)]
pub struct Scalar(f32);

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl std::ops::$trait for Scalar {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

macro_rules! methods {
    ($(fn $name:ident($($arguments:tt)*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($arguments)*) -> $output $body
    )*};
}

impl Vector for Scalar {
    const LANES: usize = 1;

    methods! {
        fn splat(value: f32) -> Self { Self(value) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { self * factor + addend }
        fn sqrt(self) -> Self { Self(self.0.sqrt()) }
        fn floor(self) -> Self { Self(self.0.floor()) }
        fn max(self, other: Self) -> Self { if self.0 > other.0 { self } else { other } }
        fn min(self, other: Self) -> Self { if self.0 < other.0 { self } else { other } }
        fn clamp(self, low: f32, high: f32) -> Self { Self(self.0.max(low).min(high)) }
        fn sum(self) -> f32 { self.0 }
        fn first(self, count: usize) -> Self { self.bits_and(crate::memory::first_lanes(count)) }
        fn from_bits(bits: u32) -> Self { Self(f32::from_bits(bits)) }
        fn bits_and(self, other: Self) -> Self { Self::from_bits(self.0.to_bits() & other.0.to_bits()) }
        fn bits_xor(self, other: Self) -> Self { Self::from_bits(self.0.to_bits() ^ other.0.to_bits()) }
        fn bits_add(self, other: Self) -> Self { Self::from_bits(self.0.to_bits().wrapping_add(other.0.to_bits())) }
        fn bits_sub(self, other: Self) -> Self { Self::from_bits(self.0.to_bits().wrapping_sub(other.0.to_bits())) }
        fn bits_mul(self, other: Self) -> Self { Self::from_bits(self.0.to_bits().wrapping_mul(other.0.to_bits())) }
        fn bits_shift_right(self, by: u32) -> Self { Self::from_bits(self.0.to_bits() >> by) }
        fn bits_to_float(self) -> Self { Self(self.0.to_bits() as f32) }
    }

    crate::accesses! {
        fn load_f32(from: *const f32) -> Self { Self(from.read_unaligned()) }
        fn load_f16(from: *const u16) -> Self { Self(f16::from_bits(from.read_unaligned()).to_f32()) }
        fn load_bf16(from: *const u16) -> Self { Self(bf16::from_bits(from.read_unaligned()).to_f32()) }
        fn load_codes(bits: usize, from: *const u8, first: usize) -> Self {
            Self::from_bits(u32::from(from.add(first * bits / 8).read()) >> (first * bits % 8) & ((1 << bits) - 1))
        }
        fn splat_f16_pair(from: *const u8) -> [Self; 2] { [Self::load_f16(from.cast()), Self::load_f16(from.add(2).cast())] }
        fn store_f32(self, to: *mut f32) { to.write(self.0) }
        fn store_f16(self, to: *mut u16) { to.write(f16::from_f32(self.0).to_bits()) }
        fn store_bf16(self, to: *mut u16) { to.write(bf16::from_f32(self.0).to_bits()) }
        fn store_bytes(self, to: *mut u8) { to.write(self.0.to_bits() as u8) }
    }
}
