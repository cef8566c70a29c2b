//! From F32 to rows.
//!
//! Rows of U8 are written by plain loops over chunks of a fixed length, which the compiler vectorises for the
//! task that they are inlined into.

use super::row_len;
use fbgemm_core::{DType, bf16, f16};
use fbgemm_simd::{MAX_LANES, Rounder, Scalar, Vector, load, store};

const CHUNK: usize = 16;

/// The bits of an F32's mantissa that E4M3 lacks. Rounding noise has as many.
const DROPPED_BITS: u32 = 20;
const E4M3_LARGEST: f32 = 448.0;
const E4M3_SMALLEST_NORMAL: f32 = 1.0 / 64.0;
/// What the code of NaN would stand for as a number.
const E4M3_NAN: f32 = 480.0;

/// Uniform below `2^DROPPED_BITS`. `key` must be well mixed.
#[inline(always)]
fn noise(key: u32, column: u32) -> u32 {
    let bits = key.wrapping_add(column.wrapping_mul(0x9E37_79B9));
    (bits ^ (bits >> 15)).wrapping_mul(0x85EB_CA6B) >> (32 - DROPPED_BITS)
}

/// One instruction, which `f32::min` is not. It gives `limit` for NaN.
#[inline(always)]
fn at_most(value: f32, limit: f32) -> f32 {
    if value < limit { value } else { limit }
}

/// As [`at_most`].
#[inline(always)]
fn at_least(value: f32, limit: f32) -> f32 {
    if value > limit { value } else { limit }
}

/// The code of the nearest number of E4M3, as [`store_e4m3`] finds it.
fn nearest_e4m3(value: f32) -> u8 {
    let mut code = 0;
    // SAFETY: there is room for one code.
    unsafe { store_e4m3(Scalar::splat(value), None, &mut code, 1) };
    code
}

/// The magnitudes' codes, with ties to even.
#[inline(always)]
fn nearest_codes<V: Vector>(magnitudes: V) -> V {
    let smallest_normal = V::splat(E4M3_SMALLEST_NORMAL);
    let binades = magnitudes.max(smallest_normal).bits_and(V::from_bits(0x7F80_0000));
    // Adding a number whose ULP is the step leaves the count of steps in the low bits.
    let magic = binades.bits_add(V::from_bits(DROPPED_BITS << 23));
    let steps = (magnitudes + magic).bits_sub(magic);
    binades.bits_sub(smallest_normal).bits_shift_right(DROPPED_BITS).bits_add(steps)
}

/// The code of one of each magnitude's two neighbours, with the magnitude as its expectation.
#[inline(always)]
fn stochastic_codes<V: Vector>(magnitudes: V, noise: V) -> V {
    // This moves the subnormal numbers into the binade below the normal ones, so that bits count steps throughout.
    let zero = V::splat(E4M3_SMALLEST_NORMAL / 2.0);
    let fixed_point = magnitudes.max(magnitudes.mul_add(V::splat(0.5), zero)).bits_sub(zero);
    fixed_point.bits_add(noise).bits_shift_right(DROPPED_BITS)
}

/// What is too large saturates.
///
/// # Safety
/// `to` must be valid for `count.min(LANES)` codes.
#[inline(always)]
unsafe fn store_e4m3<V: Vector>(values: V, rounder: Option<&mut Rounder<V>>, to: *mut u8, count: usize) {
    let saturated = V::splat(E4M3_LARGEST).min(values.bits_and(V::from_bits(!0 >> 1)));
    // NaN becomes the number that rounds to its code.
    let magnitudes = saturated.min(V::splat(E4M3_NAN));
    let codes = match rounder {
        Some(rounder) => stochastic_codes(magnitudes, rounder.noise(DROPPED_BITS)),
        None => nearest_codes(magnitudes),
    };
    let codes = codes.bits_xor(values.bits_shift_right(24).bits_and(V::from_bits(0x80)));
    let mut buffer = [0; MAX_LANES];
    // SAFETY: the caller's promise, and the buffer holds a whole vector.
    unsafe {
        if count >= V::LANES {
            return codes.store_bytes(to);
        }
        codes.store_bytes(buffer.as_mut_ptr());
        to.copy_from_nonoverlapping(buffer.as_ptr(), count);
    }
}

/// Stores `count.min(LANES)` values as any type but U8. With a rounder, which F32 must not have, they are rounded at
/// random.
///
/// # Safety
/// `to` must be valid for that many elements of `dtype`.
#[inline(always)]
pub unsafe fn store_values<V: Vector>(
    values: V,
    dtype: DType,
    rounder: Option<&mut Rounder<V>>,
    to: *mut u8,
    count: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match rounder {
            _ if dtype == DType::F8E4M3 => store_e4m3(values, rounder, to, count),
            Some(rounder) => store(rounder.round(values, dtype), dtype, to, count),
            None => store(values, dtype, to, count),
        }
    }
}

/// Writes the code of each value and its column.
#[inline(always)]
fn write_codes(values: &[f32], codes: &mut [u8], code_of: impl Fn(f32, u32) -> u8) {
    let (chunks, rest) = values.as_chunks::<CHUNK>();
    let (code_chunks, rest_codes) = codes.as_chunks_mut::<CHUNK>();
    let mut first = 0;
    for (chunk, to) in chunks.iter().zip(code_chunks) {
        let mut chunk_codes = [0; CHUNK];
        for i in 0..CHUNK {
            chunk_codes[i] = code_of(chunk[i], first + i as u32);
        }
        *to = chunk_codes;
        first += CHUNK as u32;
    }
    for (i, (&value, code)) in rest.iter().zip(rest_codes).enumerate() {
        *code = code_of(value, first + i as u32);
    }
}

/// Maps the bits of floats to integers in the same order, and back.
#[inline(always)]
fn ordered(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

/// The least and the greatest of the values that are not NaN. The compiler vectorises such a search only for integers.
#[inline(always)]
fn range(values: &[f32]) -> (f32, f32) {
    let key = |value: f32| ordered(value.to_bits() as i32);
    let mut low = key(f32::INFINITY);
    let mut high = key(f32::NEG_INFINITY);
    for &value in values {
        low = low.min(key(at_most(value, f32::INFINITY)));
        high = high.max(key(at_least(value, f32::NEG_INFINITY)));
    }
    (f32::from_bits(ordered(low) as u32), f32::from_bits(ordered(high) as u32))
}

/// The integer nearest to `steps`, from 0 to 255.
#[inline(always)]
fn nearest_byte(steps: f32) -> u8 {
    // The sum has the integer in its last bits.
    (at_most(at_least(steps, 0.0), 255.0) + 8_388_608.0).to_bits() as u8
}

/// The bias is the least value, and the scale a 255th of the range.
#[inline(always)]
fn encode_int8(values: &[f32], noise_key: Option<u32>, row: &mut [u8]) {
    let (codes, parameters) = row.split_at_mut(values.len());
    let (bias, high) = range(values);
    let scale = (high - bias) / 255.0;
    let inverse = if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 };
    match noise_key {
        None => write_codes(
            values,
            codes,
            #[inline(always)]
            |value, _| nearest_byte((value - bias) * inverse),
        ),
        Some(key) => write_codes(
            values,
            codes,
            #[inline(always)]
            |value, column| {
                let dither = (noise(key, column) as i32 as f32 + 0.5) / (1 << DROPPED_BITS) as f32 - 0.5;
                nearest_byte((value - bias) * inverse + dither)
            },
        ),
    }
    parameters.copy_from_slice(bytemuck::bytes_of(&[scale, bias]));
}

/// Writes a row of any type. With a key, what is not F32 is rounded at random.
///
/// # Safety
/// `row` must be a row of this type with as many values, which nothing else is using.
#[inline(always)]
pub unsafe fn encode_row<V: Vector>(dtype: DType, values: &[f32], noise_key: Option<u32>, row: *mut u8) {
    let dim = values.len();
    if dtype == DType::U8 {
        // SAFETY: the caller's promise.
        let row = unsafe { std::slice::from_raw_parts_mut(row, row_len(dtype, dim)) };
        return encode_int8(values, noise_key, row);
    }
    let mut rounder = Rounder::new(noise_key.unwrap_or(0));
    let is_stochastic = noise_key.is_some() && dtype != DType::F32;
    let mut column = 0;
    while column < dim {
        // SAFETY: `values` has the columns up to `dim`.
        let vector: V = unsafe { load(DType::F32, values.as_ptr().add(column).cast(), dim - column) };
        let rounder = is_stochastic.then_some(&mut rounder);
        // SAFETY: the caller's promise.
        unsafe { store_values(vector, dtype, rounder, row.add(column * dtype.size()), dim - column) };
        column += V::LANES;
    }
}

/// Writes the bytes of a row of any type, at any alignment, from the value of each column. It rounds to nearest.
pub fn write_row(dtype: DType, dim: usize, value_of: impl Fn(usize) -> f32, row: &mut [u8]) {
    let values = (0..dim).map(value_of);
    if dtype == DType::U8 {
        return encode_int8(&values.collect::<Vec<_>>(), None, row);
    }
    for (value, bytes) in values.zip(row.chunks_exact_mut(dtype.size())) {
        match dtype {
            DType::F8E4M3 => bytes[0] = nearest_e4m3(value),
            DType::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            DType::BF16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            _ => bytes.copy_from_slice(&value.to_le_bytes()),
        }
    }
}
