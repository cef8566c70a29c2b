//! Finds the scales, and then gives each task whole tokens.

use super::{HEADROOM, Job, MAX_AMAX};
use crate::layout::MAX_HEAD_DIM;
use crate::places::Token;
use crate::writer::{FP8_MAX, MIN_SCALE, RowIndex, encode_fp8};
use fbgemm_core::Result;
use fbgemm_segments::Operator;
use fbgemm_simd::widen;

const ELEMENTS_PER_TASK: usize = 1 << 15;

fn scale_for(amax: f32) -> f32 {
    (amax.min(MAX_AMAX) / FP8_MAX).max(MIN_SCALE)
}

/// # Safety
/// The job's pointers must be live on the CPU, and nothing else may use what it writes.
pub(super) unsafe fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let qkv_heads = job.query_heads + 2 * job.kv_heads;
    let amax = job.amax.as_slice::<f32>()?;
    let tokens = job.places.resolve(job.writer.as_ref().map(|writer| &writer.layout))?;
    for token in tokens.iter().flatten() {
        // SAFETY: the caller's promise, and `resolve` has checked the token.
        unsafe { write_scales(job, token, &amax[token.sequence * qkv_heads..][..qkv_heads]) };
    }
    op.parallel_ranges(tokens.len(), ELEMENTS_PER_TASK.div_ceil(qkv_heads * job.head_dim), &|indices| {
        let values = &mut [0.0; MAX_HEAD_DIM][..job.head_dim];
        for index in indices {
            // SAFETY: the caller's promise. No other task has this index, and no two tokens have one slot.
            unsafe { quantize_token(op, job, index, tokens[index], values) };
        }
    });
    Ok(())
}

/// Writes the scales of a token's sequence, whose row `amax` is.
///
/// # Safety
/// As for [`run`], and the token must be one of the job's.
unsafe fn write_scales(job: &Job<'_>, token: &Token, amax: &[f32]) {
    let kv_heads = job.kv_heads;
    let (query_amax, kv_amax) = amax.split_at(job.query_heads);
    let query_scale = scale_for(query_amax.iter().copied().fold(0.0, f32::max));
    // SAFETY: the caller's promise, and the sequence is below `max_sequences`.
    unsafe {
        std::slice::from_raw_parts_mut(job.query_scales.at(token.sequence * kv_heads), kv_heads).fill(query_scale);
        if let Some(writer) = &job.writer
            && !token.has_scales
        {
            for (at, amax) in kv_amax.iter().enumerate() {
                writer.head_scale(at / kv_heads, token.sequence, at % kv_heads).write(scale_for(HEADROOM * amax));
            }
        }
    }
}

/// `values` is a buffer for one head.
///
/// # Safety
/// As for [`run`]. The token must be the job's at `index`, and no other task may have that index or its slot.
unsafe fn quantize_token(op: &Operator<'_>, job: &Job<'_>, index: usize, token: Option<Token>, values: &mut [f32]) {
    let Job { query_heads, kv_heads, head_dim, .. } = *job;
    let dtype = job.qkv.dtype();
    let first_row = index * (query_heads + 2 * kv_heads);
    // SAFETY: the caller's promise, and the shapes are checked.
    unsafe {
        let input = |qkv_head: usize| job.qkv.as_ptr().add((first_row + qkv_head) * head_dim * dtype.size());
        let query_len = query_heads * head_dim;
        let query_codes = std::slice::from_raw_parts_mut(job.query_codes.at(index * query_len), query_len);
        let Some(Token { sequence, slot, has_scales, .. }) = token else { return query_codes.fill(0) };
        let query_scale = job.query_scales.at(sequence * kv_heads).read();
        for (head, codes) in query_codes.chunks_mut(head_dim).enumerate() {
            widen(op, dtype, input(head), values);
            encode_fp8(values, query_scale, 0.0, codes);
        }
        if let Some(writer) = &job.writer
            && let Some(slot) = slot
            && !has_scales
        {
            for at in 0..2 * kv_heads {
                widen(op, dtype, input(query_heads + at), values);
                writer.write(op, RowIndex { kv: at / kv_heads, sequence, slot, head: at % kv_heads }, values);
            }
        }
    }
}
