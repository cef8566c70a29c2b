//! Writing a cache's rows in its format. `store.cuh` is the GPU's side, and has the same arithmetic.

use crate::layout::{HEADER, Layout};
use crate::{CacheFormat, KvCacheMut};
use fbgemm_core::{DType, Result, ViewMut, f16};
use fbgemm_genai_quantize::internal::{e4m3_encoder, narrow};
use fbgemm_segments::Operator;

/// The largest E4M3 number, and the least scale of such codes.
pub(crate) const FP8_MAX: f32 = 448.0;
pub(crate) const MIN_SCALE: f32 = 1.0 / (FP8_MAX * 512.0);

/// A checked cache, which is borrowed exclusively. Part 0 is the keys, and part 1 the values.
pub(crate) struct Store<'a> {
    pub layout: Layout<'a>,
    rows: [*mut u8; 2],
    scales: [*mut u8; 2],
}

// SAFETY: only `unsafe` functions follow the pointers.
unsafe impl Sync for Store<'_> {}

/// Writes the E4M3 codes of `(value - shift) / scale`.
pub(crate) fn encode_fp8(values: &[f32], scale: f32, shift: f32, codes: &mut [u8]) {
    let encode = e4m3_encoder();
    let inverse = 1.0 / scale;
    // In `f64` the product is exact, as in a GPU's fused one.
    let factor = f64::from(inverse);
    let term = f64::from(-shift * inverse);
    codes.iter_mut().zip(values).for_each(|(code, &value)| *code = encode((f64::from(value) * factor + term) as f32));
}

/// Writes the codes of a group of elements, and returns its scale and shift.
fn encode_group(format: CacheFormat, values: &[f32], codes: &mut [u8]) -> [f32; 2] {
    let [low, high] = [f32::min, f32::max].map(|pick| values.iter().copied().fold(f32::NAN, pick));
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
    codes.iter_mut().zip(values.chunks_exact(2)).for_each(|(byte, pair)| *byte = code(pair[0]) | code(pair[1]) << 4);
    [scale, low]
}

impl<'a> Store<'a> {
    pub(crate) fn new(op: &Operator<'_>, cache: &'a mut KvCacheMut<'_>) -> Result<Self> {
        let addresses = |parts: &mut [ViewMut<'_>; 2]| parts.each_mut().map(ViewMut::as_mut_ptr);
        let scales = cache.scales.as_mut().map_or([std::ptr::null_mut(); 2], addresses);
        Ok(Self { rows: addresses(&mut cache.rows), scales, layout: Layout::new(op, &cache.view())? })
    }

    /// The address of a head's scale, in a cache with one for each.
    pub(crate) fn head_scale(&self, part: usize, sequence: usize, head: usize) -> *mut f32 {
        self.scales[part].cast::<f32>().wrapping_add(sequence * self.layout.heads + head)
    }

    /// # Safety
    /// The cache must be on the CPU and have this sequence, slot and head, whose width `values` must have. Nothing else
    /// may use that row, or write a head's scale.
    pub(crate) unsafe fn write(
        &self,
        op: &Operator<'_>,
        part: usize,
        [sequence, slot, head]: [usize; 3],
        values: &[f32],
    ) {
        let Layout { format, heads, groups, apart, row_bytes, .. } = self.layout;
        let row = slot * heads + head;
        let codes_at = self.layout.codes_at();
        // SAFETY: the caller's promise, and the layout has checked the lengths of the scales.
        unsafe {
            let start = self.rows[part].add(row * row_bytes);
            if format == CacheFormat::BF16 {
                return narrow(op, values, DType::BF16, start);
            }
            let codes = std::slice::from_raw_parts_mut(start.add(codes_at), row_bytes - codes_at);
            if format == CacheFormat::Fp8PerHead {
                return encode_fp8(values, self.head_scale(part, sequence, head).read(), 0.0, codes);
            }
            let headers = if apart { self.scales[part].add(row * groups * HEADER) } else { start };
            let each = values.chunks(values.len() / groups).zip(codes.chunks_mut((row_bytes - codes_at) / groups));
            for (group, (values, codes)) in each.enumerate() {
                let header = encode_group(format, values, codes).map(f16::from_f32);
                headers.add(group * HEADER).cast::<[f16; 2]>().write_unaligned(header);
            }
        }
    }

    #[cfg(feature = "gpu")]
    pub(crate) fn device(&self) -> DeviceStore {
        DeviceStore { layout: self.layout.device(), rows: self.rows, scales: self.scales }
    }
}

/// `Store` of `store.cuh`.
#[cfg(feature = "gpu")]
#[repr(C)]
pub(crate) struct DeviceStore {
    layout: crate::layout::DeviceLayout,
    rows: [*mut u8; 2],
    scales: [*mut u8; 2],
}

#[cfg(feature = "gpu")]
impl DeviceStore {
    /// For a kernel that is told to store nothing.
    // SAFETY: all fields are numbers or pointers.
    pub(crate) const NONE: Self = unsafe { std::mem::zeroed() };
}
