//! Finds the scales, and then gives each task whole tokens.

use super::Job;
use crate::layout::MAX_WIDTH;
use crate::store::{FP8_MAX, MIN_SCALE, encode_fp8};
use fbgemm_core::Result;
use fbgemm_genai_quantize::internal::widen;
use fbgemm_segments::Operator;

/// The elements that a task should have.
const SHARE: usize = 1 << 15;
/// As in `per_head.cu`.
const HEADROOM: f32 = 64.0;
const REACH: f32 = 12_000.0;

fn scale(largest: f32) -> f32 {
    (largest.min(REACH) / FP8_MAX).max(MIN_SCALE)
}

/// # Safety
/// The job's pointers must be live on the CPU, and nothing else may use what it writes.
pub(super) unsafe fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let [query_heads, heads, width] = job.shape;
    let dtype = job.heads.dtype();
    let columns = query_heads + 2 * heads;
    let largest = job.largest.as_slice::<f32>()?;
    let places = job.places.resolve(job.store.as_ref().map(|store| &store.layout))?;
    for place in places.iter().flatten() {
        let (of_queries, others) = largest[place.sequence * columns..][..columns].split_at(query_heads);
        let shared = scale(of_queries.iter().copied().fold(0.0, f32::max));
        // SAFETY: the caller's promise, and the sequence is below the limit.
        unsafe {
            std::slice::from_raw_parts_mut(job.scales.add(place.sequence * heads), heads).fill(shared);
            let Some(store) = job.store.as_ref().filter(|_| !place.has_scales) else { continue };
            for (at, largest) in others.iter().enumerate() {
                store.head_scale(at / heads, place.sequence, at % heads).write(scale(HEADROOM * largest));
            }
        }
    }
    op.parallel_ranges(places.len(), SHARE.div_ceil(columns * width), &|tokens| {
        let values = &mut [0.0; MAX_WIDTH][..width];
        for (token, column) in tokens.flat_map(|token| (0..columns).map(move |column| (token, column))) {
            let from = job.heads.as_ptr().wrapping_add((token * columns + column) * width * dtype.size());
            // SAFETY: the caller's promise. The shapes are checked, and no two places have one slot.
            unsafe {
                if column < query_heads {
                    let codes =
                        std::slice::from_raw_parts_mut(job.codes.add((token * query_heads + column) * width), width);
                    widen(op, dtype, from, values);
                    match places[token] {
                        Some(place) => encode_fp8(values, job.scales.add(place.sequence * heads).read(), 0.0, codes),
                        None => codes.fill(0),
                    }
                } else if let Some((store, place)) = job.store.as_ref().zip(places[token])
                    && let (Some(slot), false) = (place.slot, place.has_scales)
                {
                    let at = column - query_heads;
                    widen(op, dtype, from, values);
                    store.write(op, at / heads, [place.sequence, slot, at % heads], values);
                }
            }
        }
    });
    Ok(())
}
