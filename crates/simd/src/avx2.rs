//! AVX2 with FMA and F16C: eight lanes.

use crate::memory::{first_lanes, load_through_buffer, store_through_buffer};
use crate::{Task, Vector};
use fbgemm_core::DType;
use std::arch::x86_64::*;

#[derive(Clone, Copy)]
struct Avx2(__m256);

#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) fn run<T: Task>(task: T) -> T::Output {
    task.run::<Avx2>()
}

crate::arithmetic!(Avx2: _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

impl Avx2 {
    crate::intrinsics! {
        fn int(self) -> __m256i { _mm256_castps_si256(self.0) }
        fn of_int(bits: __m256i) -> Self { Self(_mm256_castsi256_ps(bits)) }
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;

    crate::intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn floor(self) -> Self { Self(_mm256_floor_ps(self.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(self.0, other.0)) }
        fn clamp(self, low: f32, high: f32) -> Self {
            Self(_mm256_min_ps(_mm256_max_ps(self.0, _mm256_set1_ps(low)), _mm256_set1_ps(high)))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn first(self, count: usize) -> Self { Self(_mm256_and_ps(self.0, first_lanes::<Self>(count).0)) }
        fn from_bits(bits: u32) -> Self { Self::of_int(_mm256_set1_epi32(bits as i32)) }
        fn bits_and(self, other: Self) -> Self { Self(_mm256_and_ps(self.0, other.0)) }
        fn bits_xor(self, other: Self) -> Self { Self(_mm256_xor_ps(self.0, other.0)) }
        fn bits_add(self, other: Self) -> Self { Self::of_int(_mm256_add_epi32(self.int(), other.int())) }
        fn bits_sub(self, other: Self) -> Self { Self::of_int(_mm256_sub_epi32(self.int(), other.int())) }
        fn bits_mul(self, other: Self) -> Self { Self::of_int(_mm256_mullo_epi32(self.int(), other.int())) }
        fn bits_shift_right(self, by: u32) -> Self {
            Self::of_int(_mm256_srl_epi32(self.int(), _mm_cvtsi32_si128(by as i32)))
        }
        fn bits_to_float(self) -> Self { Self(_mm256_cvtepi32_ps(self.int())) }
    }

    crate::accesses! {
        fn load_f32(from: *const f32) -> Self { Self(_mm256_loadu_ps(from)) }
        fn load_f16(from: *const u16) -> Self { Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
        fn load_bf16(from: *const u16) -> Self {
            Self::of_int(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }
        fn load_codes(bits: usize, from: *const u8, first: usize) -> Self {
            let from = from.add(first * bits / 8);
            // Only a whole word is spread over the lanes by the load alone.
            let (word, shifts) = match bits {
                8 => return Self::of_int(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))),
                4 => (from, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28)),
                _ => (from.sub(2), _mm256_setr_epi32(16, 18, 20, 22, 24, 26, 28, 30)),
            };
            Self::of_int(_mm256_srlv_epi32(_mm256_set1_epi32(word.cast::<i32>().read_unaligned()), shifts))
        }
        fn splat_f16_pair(from: *const u8) -> [Self; 2] {
            let pairs = _mm256_cvtph_ps(_mm_set1_epi32(from.cast::<i32>().read_unaligned()));
            [Self(_mm256_moveldup_ps(pairs)), Self(_mm256_movehdup_ps(pairs))]
        }
        fn store_f32(self, to: *mut f32) { _mm256_storeu_ps(to, self.0) }
        fn store_f16(self, to: *mut u16) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        fn store_bf16(self, to: *mut u16) {
            let odd = self.bits_shift_right(16).bits_and(Self::from_bits(1));
            let rounded = self.bits_add(odd).bits_add(Self::from_bits(0x7FFF));
            let nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0);
            let halves = Self(_mm256_blendv_ps(rounded.0, Self::splat(f32::NAN).0, nan)).bits_shift_right(16).int();
            let packed = _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_storeu_si128(to.cast(), packed)
        }
        fn store_bytes(self, to: *mut u8) {
            let halves = _mm_packus_epi32(_mm256_castsi256_si128(self.int()), _mm256_extracti128_si256::<1>(self.int()));
            _mm_storel_epi64(to.cast(), _mm_packus_epi16(halves, halves))
        }
        fn load_part(dtype: DType, from: *const u8, count: usize) -> Self {
            match dtype {
                DType::F32 => Self(_mm256_maskload_ps(from.cast(), first_lanes::<Self>(count).int())),
                _ => load_through_buffer(dtype, from, count),
            }
        }
        fn store_part(self, dtype: DType, to: *mut u8, count: usize) {
            match dtype {
                DType::F32 => _mm256_maskstore_ps(to.cast(), first_lanes::<Self>(count).int(), self.0),
                _ => store_through_buffer(self, dtype, to, count),
            }
        }
    }
}
