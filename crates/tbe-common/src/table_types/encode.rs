//! From F32 to rows.
//!
//! The rows of bytes are written by plain loops over chunks of a fixed length, which the compiler vectorises for the
//! task that they are inlined into.

use super::row_len;
use fbgemm_core::{DType, bf16, f16};
use fbgemm_simd::{Vector, load, round_stochastically, store};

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

/// The magnitude, saturated. NaN becomes the number that rounds to its code, so that it needs no branch later.
#[inline(always)]
fn e4m3_magnitude(value: f32) -> f32 {
    let magnitude = value.abs();
    at_most(if magnitude > E4M3_LARGEST { E4M3_LARGEST } else { magnitude }, E4M3_NAN)
}

/// The code of `value`, from that of its magnitude.
#[inline(always)]
fn signed_e4m3(magnitude_code: u32, value: f32) -> u8 {
    (magnitude_code | (value.to_bits() >> 24 & 0x80)) as u8
}

/// Ties go to even, and what is too large saturates.
#[inline(always)]
fn nearest_e4m3(value: f32) -> u8 {
    let magnitude = e4m3_magnitude(value);
    let binade = at_least(magnitude, E4M3_SMALLEST_NORMAL).to_bits() & 0x7F80_0000;
    // Adding a number whose ULP is the step leaves the count of steps in the low bits.
    let magic = binade + (DROPPED_BITS << 23);
    let steps = (magnitude + f32::from_bits(magic)).to_bits() - magic;
    signed_e4m3(((binade - E4M3_SMALLEST_NORMAL.to_bits()) >> DROPPED_BITS) + steps, value)
}

/// One of the value's two neighbours, with the value as its expectation.
#[inline(always)]
fn stochastic_e4m3(value: f32, noise: u32) -> u8 {
    let magnitude = e4m3_magnitude(value);
    // This moves the subnormal numbers into the binade below the normal ones, so that bits count steps throughout.
    let zero = E4M3_SMALLEST_NORMAL / 2.0;
    let fixed_point = at_least(magnitude, magnitude * 0.5 + zero).to_bits() - zero.to_bits();
    signed_e4m3((fixed_point + noise) >> DROPPED_BITS, value)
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

/// Writes a row of F8E4M3 or U8. With a key, each value is rounded at random, by noise that depends on that and its
/// column.
#[inline(always)]
fn encode_bytes(dtype: DType, values: &[f32], noise_key: Option<u32>, row: &mut [u8]) {
    match noise_key {
        _ if dtype == DType::U8 => encode_int8(values, noise_key, row),
        None => write_codes(
            values,
            row,
            #[inline(always)]
            |value, _| nearest_e4m3(value),
        ),
        Some(key) => write_codes(
            values,
            row,
            #[inline(always)]
            |value, column| stochastic_e4m3(value, noise(key, column)),
        ),
    }
}

/// Writes a row of any type. With a key, what is not F32 is rounded at random.
///
/// # Safety
/// `row` must be a row of this type with as many values, which nothing else is using.
#[inline(always)]
pub unsafe fn encode_row<V: Vector>(dtype: DType, values: &[f32], noise_key: Option<u32>, row: *mut u8) {
    let dim = values.len();
    if dtype.size() == 1 {
        // SAFETY: the caller's promise.
        let row = unsafe { std::slice::from_raw_parts_mut(row, row_len(dtype, dim)) };
        return encode_bytes(dtype, values, noise_key, row);
    }
    let mut column = 0;
    while column < dim {
        // SAFETY: `values` has the columns up to `dim`.
        let mut vector: V = unsafe { load(DType::F32, values.as_ptr().add(column).cast(), dim - column) };
        if let Some(key) = noise_key.filter(|_| dtype != DType::F32) {
            vector = round_stochastically(vector, dtype, key, column);
        }
        // SAFETY: the caller's promise.
        unsafe { store(vector, dtype, row.add(column * dtype.size()), dim - column) };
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
