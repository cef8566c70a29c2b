//! NEON: four lanes. Half-precision conversions are inline assembly, since their intrinsics need a newer Rust.

use crate::Vector;
use crate::memory::first_lanes;
use std::arch::aarch64::*;
use std::arch::asm;

#[derive(Clone, Copy)]
pub(crate) struct Neon(float32x4_t);

crate::arithmetic!(Neon: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

impl Neon {
    crate::intrinsics! {
        fn int(self) -> uint32x4_t { vreinterpretq_u32_f32(self.0) }
        fn of_int(bits: uint32x4_t) -> Self { Self(vreinterpretq_f32_u32(bits)) }
    }
}

impl Vector for Neon {
    const LANES: usize = 4;

    crate::intrinsics! {
        fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn floor(self) -> Self { Self(vrndmq_f32(self.0)) }
        fn max(self, other: Self) -> Self { Self(vmaxq_f32(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(vbslq_f32(vcltq_f32(self.0, other.0), self.0, other.0)) }
        fn clamp(self, low: f32, high: f32) -> Self {
            Self(vminq_f32(vmaxq_f32(self.0, vdupq_n_f32(low)), vdupq_n_f32(high)))
        }
        fn sum(self) -> f32 { vaddvq_f32(self.0) }
        fn first(self, count: usize) -> Self { Self::of_int(vandq_u32(self.int(), first_lanes::<Self>(count).int())) }
        fn from_bits(bits: u32) -> Self { Self::of_int(vdupq_n_u32(bits)) }
        fn bits_and(self, other: Self) -> Self { Self::of_int(vandq_u32(self.int(), other.int())) }
        fn bits_xor(self, other: Self) -> Self { Self::of_int(veorq_u32(self.int(), other.int())) }
        fn bits_add(self, other: Self) -> Self { Self::of_int(vaddq_u32(self.int(), other.int())) }
        fn bits_sub(self, other: Self) -> Self { Self::of_int(vsubq_u32(self.int(), other.int())) }
        fn bits_mul(self, other: Self) -> Self { Self::of_int(vmulq_u32(self.int(), other.int())) }
        fn bits_shift_right(self, by: u32) -> Self { Self::of_int(vshlq_u32(self.int(), vdupq_n_s32(-(by as i32)))) }
        fn bits_to_float(self) -> Self { Self(vcvtq_f32_u32(self.int())) }
    }

    crate::accesses! {
        fn load_f32(from: *const f32) -> Self { Self(vld1q_f32(from)) }
        fn load_f16(from: *const u16) -> Self {
            let wide: float32x4_t;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) vld1_u16(from), options(pure, nomem, nostack));
            Self(wide)
        }
        fn load_bf16(from: *const u16) -> Self { Self::of_int(vshll_n_u16::<16>(vld1_u16(from))) }
        fn load_codes(bits: usize, from: *const u8, first: usize) -> Self {
            let mut word = [0; 4];
            word.as_mut_ptr().copy_from_nonoverlapping(from.add(first * bits / 8), bits / 2);
            let shifts = [0, 1, 2, 3].map(|lane| -lane * bits as i32);
            let codes = vshlq_u32(vdupq_n_u32(u32::from_le_bytes(word)), vld1q_s32(shifts.as_ptr()));
            Self::of_int(codes).bits_and(Self::from_bits((1 << bits) - 1))
        }
        fn splat_f16_pair(from: *const u8) -> [Self; 2] {
            let pairs = Self::load_f16([from.cast::<u32>().read_unaligned(); 2].as_ptr().cast()).0;
            [Self(vdupq_laneq_f32::<0>(pairs)), Self(vdupq_laneq_f32::<1>(pairs))]
        }
        fn store_f32(self, to: *mut f32) { vst1q_f32(to, self.0) }
        fn store_f16(self, to: *mut u16) {
            let narrow: uint16x4_t;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) self.0, options(pure, nomem, nostack));
            vst1_u16(to, narrow)
        }
        fn store_bf16(self, to: *mut u16) {
            let odd = self.bits_shift_right(16).bits_and(Self::from_bits(1));
            let rounded = self.bits_add(odd).bits_add(Self::from_bits(0x7FFF));
            let rounded = vbslq_u32(vceqq_f32(self.0, self.0), rounded.int(), Self::splat(f32::NAN).int());
            vst1_u16(to, vshrn_n_u32::<16>(rounded))
        }
        fn store_bytes(self, to: *mut u8) {
            let halves = vmovn_u32(self.int());
            let bytes = vmovn_u16(vcombine_u16(halves, halves));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_u8(bytes)))
        }
    }
}
