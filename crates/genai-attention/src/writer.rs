//! Writing a cache's rows in its format. `writer.cuh` is the GPU's side, and has the same arithmetic.

use crate::layout::{HEADER_BYTES, Layout};
use crate::{CacheFormat, KvCacheMut};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result, ViewMut, f16};
use fbgemm_genai_quantize::internal::e4m3_encoder;
use fbgemm_segments::Operator;
use fbgemm_simd::narrow;

/// The largest E4M3 number, and the least scale of such codes.
pub(crate) const FP8_MAX: f32 = 448.0;
pub(crate) const MIN_SCALE: f32 = 1.0 / (FP8_MAX * 512.0);

/// A checked cache, which is borrowed exclusively. The arrays are indexed by `KEYS` and `VALUES`.
pub(crate) struct CacheWriter<'a> {
    pub layout: Layout<'a>,
    pub rows: [Shared<u8>; 2],
    /// Null unless they are separate.
    pub scales: [Shared<u8>; 2],
}

/// One row of a cache.
pub(crate) struct RowIndex {
    /// `KEYS` or `VALUES`.
    pub kv: usize,
    pub sequence: usize,
    pub slot: usize,
    pub head: usize,
}

/// Writes the E4M3 codes of `(value - shift) / scale`.
pub(crate) fn encode_fp8(values: &[f32], scale: f32, shift: f32, codes: &mut [u8]) {
    let encode = e4m3_encoder();
    let inverse = 1.0 / scale;
    // In `f64` the product is exact, as in a GPU's fused one.
    let factor = f64::from(inverse);
    let term = f64::from(-shift * inverse);
    for (code, &value) in codes.iter_mut().zip(values) {
        *code = encode((f64::from(value) * factor + term) as f32);
    }
}

/// Writes the codes of a group of elements, and returns its header: the scale and the shift.
fn quantize_group(format: CacheFormat, values: &[f32], codes: &mut [u8]) -> [f32; 2] {
    let low = values.iter().copied().fold(f32::NAN, f32::min);
    let high = values.iter().copied().fold(f32::NAN, f32::max);
    if format == CacheFormat::Fp8 {
        let scale = ((high - low) / 2.0 / FP8_MAX).max(MIN_SCALE);
        let shift = FP8_MAX.mul_add(scale, low);
        encode_fp8(values, scale, shift, codes);
        return [scale, shift];
    }
    // Values of few bits often lie halfway between two codes, where only these very steps round as FBGEMM does.
    let scale = (high - low) / 15.0;
    let inverse = 15.0 / (f64::from(scale) * 15.0 + 1e-8);
    let code = |value: f32| (((f64::from(value - low) * inverse) as f32).round_ties_even() as u8).min(15);
    for (byte, pair) in codes.iter_mut().zip(values.chunks_exact(2)) {
        *byte = code(pair[0]) | code(pair[1]) << 4;
    }
    [scale, low]
}

impl<'a> CacheWriter<'a> {
    pub(crate) fn new(op: &Operator<'_>, cache: &'a mut KvCacheMut<'_>) -> Result<Self> {
        let addresses = |views: &mut [ViewMut<'_>; 2]| views.each_mut().map(ViewMut::as_mut_ptr);
        let rows = addresses(&mut cache.rows).map(Shared);
        let scales = cache.scales.as_mut().map_or([std::ptr::null_mut(); 2], addresses).map(Shared);
        Ok(Self { layout: Layout::new(op, &cache.view())?, rows, scales })
    }

    /// The address of a head's scale, in a cache with one for each.
    pub(crate) fn head_scale(&self, kv: usize, sequence: usize, head: usize) -> *mut f32 {
        self.scales[kv].at(0).cast::<f32>().wrapping_add(sequence * self.layout.kv_heads + head)
    }

    /// # Safety
    /// The cache must be on the CPU and have this row, and `values` the head dim. Nothing else may use that row, or
    /// write a head's scale.
    pub(crate) unsafe fn write(&self, op: &Operator<'_>, index: RowIndex, values: &[f32]) {
        let RowIndex { kv, sequence, slot, head } = index;
        let Layout { format, kv_heads, groups, separate_scales, row_bytes, .. } = self.layout;
        let row = slot * kv_heads + head;
        let start = self.rows[kv].at(row * row_bytes);
        let codes_offset = self.layout.codes_offset();
        let code_bytes = row_bytes - codes_offset;
        // SAFETY: the caller's promise, and the layout has checked the lengths of the scales.
        unsafe {
            if format == CacheFormat::BF16 {
                return narrow(op, values, DType::BF16, start);
            }
            let codes = std::slice::from_raw_parts_mut(start.add(codes_offset), code_bytes);
            if format == CacheFormat::Fp8PerHead {
                return encode_fp8(values, self.head_scale(kv, sequence, head).read(), 0.0, codes);
            }
            let headers = if separate_scales { self.scales[kv].at(row * groups * HEADER_BYTES) } else { start };
            let by_group = values.chunks(values.len() / groups).zip(codes.chunks_mut(code_bytes / groups));
            for (group, (values, codes)) in by_group.enumerate() {
                let header = quantize_group(format, values, codes).map(f16::from_f32);
                headers.add(group * HEADER_BYTES).cast::<[f16; 2]>().write_unaligned(header);
            }
        }
    }
}
