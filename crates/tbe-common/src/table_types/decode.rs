//! From rows to F32.

use crate::pool::RowFormat;
use bytemuck::pod_read_unaligned;
use fbgemm_core::{DType, bf16, f16};
use fbgemm_simd::{MAX_LANES, Vector, load, load_codes, store};

#[derive(Clone, Copy)]
pub(crate) struct E4m3;

/// The F16 of 1/256 the code's value.
#[inline(always)]
fn e4m3_as_f16(code: u8) -> u16 {
    // The exponent's top bit gets a copy of the sign. Only the bits of NaN carry into it, and so leave it set.
    let bits = (i16::from(code as i8) << 7) as u16;
    bits ^ (bits.wrapping_add(0x80) & 0x4000)
}

impl RowFormat for E4m3 {
    const BITS: usize = 8;

    #[inline(always)]
    unsafe fn load<V: Vector>(self, values: *const u8, column: usize, count: usize) -> V {
        let mut halves = [0u16; MAX_LANES];
        // SAFETY: the caller's promise, and the buffer holds a whole vector.
        unsafe {
            if count >= V::LANES {
                for (lane, half) in halves[..V::LANES].iter_mut().enumerate() {
                    *half = e4m3_as_f16(values.add(column + lane).read());
                }
                return V::load_f16(halves.as_ptr()) * V::splat(256.0);
            }
            load_e4m3_part(values.add(column), count)
        }
    }
}

/// It has a buffer of its own, so that the one for whole vectors stays in a register.
///
/// # Safety
/// `from` must be valid for `count < LANES` codes.
#[inline(always)]
unsafe fn load_e4m3_part<V: Vector>(from: *const u8, count: usize) -> V {
    let mut halves = [0u16; MAX_LANES];
    // SAFETY: the caller's promise, and the buffer holds a whole vector.
    unsafe {
        for (lane, half) in halves.iter_mut().enumerate().take(count) {
            *half = e4m3_as_f16(from.add(lane).read());
        }
        V::load_f16(halves.as_ptr()) * V::splat(256.0)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Int8;

impl Int8 {
    /// The scale and the bias of a row.
    ///
    /// # Safety
    /// `row` must be a row of U8 with `dim` values.
    #[inline(always)]
    pub(crate) unsafe fn parameters<V: Vector>(row: *const u8, dim: usize) -> [V; 2] {
        // SAFETY: the caller's promise.
        let [scale, bias] = unsafe { row.add(dim).cast::<[f32; 2]>().read_unaligned() };
        [V::splat(scale), V::splat(bias)]
    }
}

impl RowFormat for Int8 {
    const BITS: usize = 8;
    const SCALED_AT_END: bool = true;

    #[inline(always)]
    unsafe fn load<V: Vector>(self, values: *const u8, column: usize, count: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { load_codes::<V>(8, values, column, count) }.bits_to_float()
    }
}

/// The values of a row from `column`, a multiple of `LANES`. Lanes beyond the row hold the value of a zero code.
///
/// # Safety
/// `row` must be a row of this type with `dim` values, and `column` below that.
#[inline(always)]
pub unsafe fn load_values<V: Vector>(dtype: DType, row: *const u8, dim: usize, column: usize) -> V {
    let count = dim - column;
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::F8E4M3 => E4m3.load(row, column, count),
            DType::U8 => {
                let [scale, bias] = Int8::parameters(row, dim);
                Int8.load::<V>(row, column, count).mul_add(scale, bias)
            }
            _ => load(dtype, row.add(column * dtype.size()), count),
        }
    }
}

/// Fills `values` from a row.
///
/// # Safety
/// `row` must be a row of this type with as many values.
#[inline(always)]
pub unsafe fn decode_row<V: Vector>(dtype: DType, row: *const u8, values: &mut [f32]) {
    // SAFETY: the caller's promise. With the type as a constant, a loop has no branch on it.
    unsafe {
        match dtype {
            DType::F8E4M3 => decode_vectors::<V>(DType::F8E4M3, row, values),
            DType::U8 => decode_vectors::<V>(DType::U8, row, values),
            DType::BF16 => decode_vectors::<V>(DType::BF16, row, values),
            _ => decode_vectors::<V>(dtype, row, values),
        }
    }
}

/// # Safety
/// As for [`decode_row`].
#[inline(always)]
unsafe fn decode_vectors<V: Vector>(dtype: DType, row: *const u8, values: &mut [f32]) {
    let dim = values.len();
    let to = values.as_mut_ptr();
    let mut column = 0;
    // SAFETY: the caller's promise, and `values` has the columns up to `dim`.
    unsafe {
        while dim - column >= V::LANES {
            load_values::<V>(dtype, row, dim, column).store_f32(to.add(column));
            column += V::LANES;
        }
        if column < dim {
            store(load_values::<V>(dtype, row, dim, column), DType::F32, to.add(column).cast(), dim - column);
        }
    }
}

/// As [`decode_row`], from bytes that start with the row, at any alignment.
pub fn read_row(dtype: DType, row: &[u8], values: &mut [f32]) {
    let parameter = |at: usize| pod_read_unaligned::<f32>(&row[at..at + 4]);
    let [scale, bias] = if dtype == DType::U8 { [values.len(), values.len() + 4].map(parameter) } else { [1.0, 0.0] };
    for (value, bytes) in values.iter_mut().zip(row.chunks_exact(dtype.size())) {
        *value = match dtype {
            DType::U8 => f32::from(bytes[0]) * scale + bias,
            DType::F8E4M3 => f16::from_bits(e4m3_as_f16(bytes[0])).to_f32() * 256.0,
            DType::F16 => f16::from_bits(pod_read_unaligned(bytes)).to_f32(),
            DType::BF16 => bf16::from_bits(pod_read_unaligned(bytes)).to_f32(),
            _ => pod_read_unaligned(bytes),
        };
    }
}
