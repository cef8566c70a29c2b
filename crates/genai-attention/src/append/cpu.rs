//! A task takes whole tokens, whose heads share their sines and cosines.

use super::rotation::RopeTable;
use super::{Job, K, Q};
use crate::layout::MAX_HEAD_DIM;
use crate::places::Token;
use crate::writer::RowIndex;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result};
use fbgemm_segments::Operator;
use fbgemm_simd::{narrow, widen};

const ELEMENTS_PER_TASK: usize = 1 << 15;

/// The rotation of one pair of elements, times its xPos decay.
#[derive(Clone, Copy, Default)]
struct CosSin {
    cos: f32,
    sin: f32,
}

/// Those of all pairs at one position, indexed by `Q` or `K`.
type Rotations = [[CosSin; MAX_HEAD_DIM / 2]; 2];

fn fill_rotations(rope: &RopeTable, position: f64, rotations: &mut Rotations) {
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (sin, cos) = (position * frequency).sin_cos();
        let scaled = |factor: f64| CosSin { cos: (cos * factor) as f32, sin: (sin * factor) as f32 };
        let decay = rope.decays.get(pair).map_or(1.0, |decay| (decay * (position - rope.offset)).exp2());
        rotations[Q][pair] = scaled(decay);
        rotations[K][pair] = scaled(1.0 / decay);
    }
}

fn rotate(rotations: &[CosSin], head: &mut [f32]) {
    for (pair, CosSin { cos, sin }) in head.chunks_exact_mut(2).zip(rotations) {
        let x = pair[0];
        let y = pair[1];
        pair[0] = x * cos - y * sin;
        pair[1] = y * cos + x * sin;
    }
}

fn rms_normalize(head: &mut [f32]) {
    let mean_square = head.iter().map(|value| value * value).sum::<f32>() / head.len() as f32;
    let factor = if mean_square == 0.0 { 1.0 } else { 1.0 / mean_square.sqrt() };
    head.iter_mut().for_each(|value| *value *= factor);
}

/// # Safety
/// As for [`run`]. No other task may have this index, or the token's slot. `amax` is null or has room for its heads.
unsafe fn append_token(
    op: &Operator<'_>,
    job: &Job<'_>,
    index: usize,
    token: Option<Token>,
    rotations: &Rotations,
    amax: *mut f32,
) {
    let head_dim = job.writer.layout.head_dim;
    let mut qkv_head = 0;
    let mut buffer = [0.0; MAX_HEAD_DIM];
    let values = &mut buffer[..head_dim];
    let stored = token.filter(|token| job.can_store(token));
    for (qkv, (input, output)) in job.inputs.iter().zip(&job.outputs).enumerate() {
        let input = input.view();
        let heads = input.shape()[1];
        let dtype = input.dtype();
        let strides = input.strides();
        let is_live_query_or_key = token.is_some() && qkv <= K;
        for head in 0..heads {
            // SAFETY: the caller's promise, and the shapes are checked.
            unsafe {
                widen(op, dtype, input.as_ptr().add((index * strides[0] + head * strides[1]) * dtype.size()), values);
                if is_live_query_or_key && job.rope.is_some() {
                    rotate(&rotations[qkv], values);
                }
                if is_live_query_or_key && job.normalize {
                    rms_normalize(values);
                }
                if !output.at(0).is_null() {
                    narrow(op, values, dtype, output.at((index * heads + head) * head_dim * dtype.size()));
                }
                if qkv != Q
                    && let Some(Token { sequence, slot: Some(slot), .. }) = stored
                {
                    job.writer.write(op, RowIndex { kv: qkv - K, sequence, slot, head }, values);
                }
                if !amax.is_null() {
                    amax.add(qkv_head).write(values.iter().fold(0.0, |amax, value| value.abs().max(amax)));
                }
            }
            qkv_head += 1;
        }
    }
}

/// # Safety
/// The job's pointers must be live on the CPU, and nothing else may use what it writes.
pub(super) unsafe fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let layout = &job.writer.layout;
    let tokens = job.places.resolve(job.has_kv().then_some(layout))?;
    let heads = job.heads();
    // Tasks may share a sequence, so they find each token's amax, and this thread reduces those.
    let wants_amax = !job.amax.at(0).is_null();
    let token_amax = wants_amax.then(|| op.zeros(DType::F32, &[tokens.len(), heads])).transpose()?;
    let shared_amax = token_amax.as_ref().map(|tensor| Shared(tensor.data::<f32>()));
    op.parallel_ranges(tokens.len(), ELEMENTS_PER_TASK.div_ceil(heads.max(1) * layout.head_dim), &|indices| {
        let mut rotations: Rotations = [[CosSin::default(); _]; _];
        for index in indices {
            if let Some(rope) = &job.rope
                && let Some(token) = tokens[index]
            {
                fill_rotations(rope, token.position as f64, &mut rotations);
            }
            let amax = shared_amax.as_ref().map_or(std::ptr::null_mut(), |amax| amax.at(index * heads));
            // SAFETY: the caller's promise, and no two tokens have one slot.
            unsafe { append_token(op, job, index, tokens[index], &rotations, amax) };
        }
    });
    let Some(token_amax) = token_amax else { return Ok(()) };
    for (token, found) in tokens.iter().zip(token_amax.view().as_slice::<f32>()?.chunks(heads.max(1))) {
        let Some(token) = token else { continue };
        // SAFETY: the caller's promise, and the sequence is below `max_sequences`.
        let row = unsafe { std::slice::from_raw_parts_mut(job.amax.at(token.sequence * job.qkv_heads()), heads) };
        let unstored_heads = if job.can_store(token) { job.query_heads() } else { heads };
        for (amax, found) in row.iter_mut().zip(&found[..unstored_heads]) {
            *amax = amax.max(*found);
        }
    }
    Ok(())
}
