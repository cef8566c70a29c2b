//! Dequantizes a row of a cache to `f32`, on the CPU.

use crate::CacheFormat;
use crate::layout::{HEADER_BYTES, Layout};
use fbgemm_core::DType;
use fbgemm_simd::{Vector, load, load_codes, store};

/// The values of E4M3 codes.
#[inline(always)]
fn from_fp8<V: Vector>(codes: V) -> V {
    let magnitudes = codes.bits_and(V::from_bits(127));
    // The negated value if the code is normal, and if it is subnormal. The one nearer to zero is right.
    let normal = magnitudes.bits_mul(V::from_bits(1 << 20)).bits_add(V::from_bits(1 << 31 | 120 << 23));
    let subnormal = normal.mul_add(V::splat(2.0), V::splat(1.0 / 64.0));
    let nan = magnitudes.bits_add(V::from_bits(1)).bits_shift_right(7).bits_mul(V::from_bits(f32::NAN.to_bits()));
    (nan - normal.max(subnormal)).bits_xor(codes.bits_shift_right(7).bits_mul(V::from_bits(1 << 31)))
}

/// Writes a row's elements, without the scale of its head if the format has one.
///
/// # Safety
/// `row` must be a row of the layout, and `separate` its headers if those are separate. `to` must have room for a
/// head.
#[inline(always)]
pub(crate) unsafe fn read_row<V: Vector>(layout: &Layout<'_>, row: *const u8, separate: *const u8, to: *mut f32) {
    let headers = if layout.separate_scales { separate } else { row };
    let len = layout.head_dim / layout.groups.max(1);
    // SAFETY: the caller's promise. Each access ends within its group of `len` elements.
    unsafe {
        for group in 0..layout.groups.max(1) {
            let [scale, shift] = match layout.groups {
                0 => [V::splat(1.0), V::splat(-0.0)],
                _ => V::splat_f16_pair(headers.add(HEADER_BYTES * group)),
            };
            let codes = row.add(layout.codes_offset());
            let first = group * len;
            for at in (0..len).step_by(V::LANES) {
                let values: V = match layout.format {
                    CacheFormat::BF16 => load(DType::BF16, codes.add(2 * at), len - at),
                    CacheFormat::Int4(_) => load_codes::<V>(4, codes.add(first / 2), at, len - at).codes_to_float(4),
                    _ => from_fp8(load_codes(8, codes, at, len - at)),
                };
                store(values.mul_add(scale, shift), DType::F32, to.add(first + at).cast(), len - at);
            }
        }
    }
}
