//! AVX-512: sixteen lanes, with masked tails.

use crate::{Task, Vector};
use fbgemm_core::DType;
use std::arch::x86_64::*;

#[derive(Clone, Copy)]
struct Avx512(__m512);

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub(crate) fn run<T: Task>(task: T) -> T::Output {
    task.run::<Avx512>()
}

crate::arithmetic!(Avx512: _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

#[inline(always)]
fn mask(count: usize) -> __mmask16 {
    ((1u32 << count.min(16)) - 1) as u16
}

impl Avx512 {
    crate::intrinsics! {
        fn int(self) -> __m512i { _mm512_castps_si512(self.0) }
        fn of_int(bits: __m512i) -> Self { Self(_mm512_castsi512_ps(bits)) }
        fn of_f16(bits: __m256i) -> Self { Self(_mm512_cvtph_ps(bits)) }
        fn of_bf16(bits: __m256i) -> Self { Self::of_int(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bits))) }
        fn to_f16(self) -> __m256i { _mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0) }
        fn to_bf16(self) -> __m256i {
            let odd = self.bits_shift_right(16).bits_and(Self::from_bits(1));
            let rounded = self.bits_add(odd).bits_add(Self::from_bits(0x7FFF));
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0);
            let rounded = Self(_mm512_mask_blend_ps(nan, rounded.0, Self::splat(f32::NAN).0));
            _mm512_cvtepi32_epi16(rounded.bits_shift_right(16).int())
        }
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;

    crate::intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn floor(self) -> Self { Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn clamp(self, low: f32, high: f32) -> Self {
            Self(_mm512_min_ps(_mm512_max_ps(self.0, _mm512_set1_ps(low)), _mm512_set1_ps(high)))
        }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn first(self, count: usize) -> Self { Self(_mm512_maskz_mov_ps(mask(count), self.0)) }
        fn from_bits(bits: u32) -> Self { Self::of_int(_mm512_set1_epi32(bits as i32)) }
        fn bits_and(self, other: Self) -> Self { Self(_mm512_and_ps(self.0, other.0)) }
        fn bits_xor(self, other: Self) -> Self { Self(_mm512_xor_ps(self.0, other.0)) }
        fn bits_add(self, other: Self) -> Self { Self::of_int(_mm512_add_epi32(self.int(), other.int())) }
        fn bits_sub(self, other: Self) -> Self { Self::of_int(_mm512_sub_epi32(self.int(), other.int())) }
        fn bits_mul(self, other: Self) -> Self { Self::of_int(_mm512_mullo_epi32(self.int(), other.int())) }
        fn bits_shift_right(self, by: u32) -> Self {
            Self::of_int(_mm512_srl_epi32(self.int(), _mm_cvtsi32_si128(by as i32)))
        }
        fn bits_to_float(self) -> Self { Self(_mm512_cvtepi32_ps(self.int())) }
        fn codes_to_float(self, bits: usize) -> Self {
            let lanes = Self::of_int(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
            let values = lanes.bits_and(Self::from_bits((1 << bits) - 1)).bits_to_float();
            if bits == 8 { self.bits_to_float() } else { Self(_mm512_permutexvar_ps(self.int(), values.0)) }
        }
    }

    crate::accesses! {
        fn load_f32(from: *const f32) -> Self { Self(_mm512_loadu_ps(from)) }
        fn load_f16(from: *const u16) -> Self { Self::of_f16(_mm256_loadu_si256(from.cast())) }
        fn load_bf16(from: *const u16) -> Self { Self::of_bf16(_mm256_loadu_si256(from.cast())) }
        fn load_codes(bits: usize, from: *const u8, first: usize) -> Self {
            let from = from.add(first * bits / 8);
            let word = from.cast::<i32>();
            let words = match bits {
                8 => return Self::of_int(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))),
                4 => _mm512_mask_set1_epi32(_mm512_set1_epi32(word.read_unaligned()), 0xFF00, word.add(1).read_unaligned()),
                _ => _mm512_set1_epi32(word.read_unaligned()),
            };
            let shifts = if bits == 4 {
                _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28)
            } else {
                _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30)
            };
            Self::of_int(_mm512_srlv_epi32(words, shifts))
        }
        fn splat_f16_pair(from: *const u8) -> [Self; 2] {
            let pairs = _mm512_cvtph_ps(_mm256_set1_epi32(from.cast::<i32>().read_unaligned()));
            [Self(_mm512_moveldup_ps(pairs)), Self(_mm512_movehdup_ps(pairs))]
        }
        fn store_f32(self, to: *mut f32) { _mm512_storeu_ps(to, self.0) }
        fn store_f16(self, to: *mut u16) { _mm256_storeu_si256(to.cast(), self.to_f16()) }
        fn store_bf16(self, to: *mut u16) { _mm256_storeu_si256(to.cast(), self.to_bf16()) }
        fn store_bytes(self, to: *mut u8) { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(self.int())) }
        fn load_part(dtype: DType, from: *const u8, count: usize) -> Self {
            match dtype {
                DType::F16 => Self::of_f16(_mm256_maskz_loadu_epi16(mask(count), from.cast())),
                DType::BF16 => Self::of_bf16(_mm256_maskz_loadu_epi16(mask(count), from.cast())),
                _ => Self(_mm512_maskz_loadu_ps(mask(count), from.cast())),
            }
        }
        fn store_part(self, dtype: DType, to: *mut u8, count: usize) {
            match dtype {
                DType::F16 => _mm256_mask_storeu_epi16(to.cast(), mask(count), self.to_f16()),
                DType::BF16 => _mm256_mask_storeu_epi16(to.cast(), mask(count), self.to_bf16()),
                _ => _mm512_mask_storeu_ps(to.cast(), mask(count), self.0),
            }
        }
    }
}
