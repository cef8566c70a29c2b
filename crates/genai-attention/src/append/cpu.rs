//! A task takes whole tokens, whose heads share their sines and cosines.

use super::Job;
use super::rotation::Pairs;
use crate::layout::MAX_WIDTH;
use crate::places::Place;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result};
use fbgemm_genai_quantize::internal::{narrow, widen};
use fbgemm_segments::Operator;

/// The elements that a task should have.
const SHARE: usize = 1 << 15;

/// The cosine and the sine of each pair, times the decay of a query, and of a key.
type Turns = [[[f32; 2]; MAX_WIDTH / 2]; 2];

fn find_turns(pairs: &Pairs, position: f64, turns: &mut Turns) {
    for (pair, angle) in pairs.angles.iter().enumerate() {
        let (sine, cosine) = (position * angle).sin_cos();
        let decay = pairs.decays.get(pair).map_or(1.0, |decay| (decay * (position - pairs.offset)).exp2());
        [turns[0][pair], turns[1][pair]] = [decay, 1.0 / decay].map(|by| [(cosine * by) as f32, (sine * by) as f32]);
    }
}

/// Rotates and normalizes a query or a key.
fn prepare(job: &Job<'_>, turns: &[[f32; 2]], head: &mut [f32]) {
    if job.pairs.is_some() {
        for (pair, [cosine, sine]) in head.chunks_exact_mut(2).zip(turns) {
            (pair[0], pair[1]) = (pair[0] * cosine - pair[1] * sine, pair[1] * cosine + pair[0] * sine);
        }
    }
    if job.normalize {
        let mean = head.iter().map(|value| value * value).sum::<f32>() / head.len() as f32;
        let factor = if mean == 0.0 { 1.0 } else { 1.0 / mean.sqrt() };
        head.iter_mut().for_each(|value| *value *= factor);
    }
}

/// # Safety
/// As for [`run`]. No other task may have this token, or its slot. `largest` is null or has room for its heads.
unsafe fn append(
    op: &Operator<'_>,
    job: &Job<'_>,
    (token, place): (usize, Option<Place>),
    turns: &Turns,
    largest: *mut f32,
) {
    let width = job.store.layout.width;
    let mut column = 0;
    let mut buffer = [0.0; MAX_WIDTH];
    let values = &mut buffer[..width];
    let stored = place.filter(|place| job.can_store(place));
    for (part, (input, output)) in job.inputs.iter().zip(job.outputs).enumerate() {
        let input = input.view();
        let heads = input.shape()[1];
        let dtype = input.dtype();
        let strides = input.strides();
        for head in 0..heads {
            // SAFETY: the caller's promise, and the shapes are checked.
            unsafe {
                widen(op, dtype, input.as_ptr().add((token * strides[0] + head * strides[1]) * dtype.size()), values);
                if let (Some(_), Some(turns)) = (place, turns.get(part)) {
                    prepare(job, turns, values);
                }
                if !output.is_null() {
                    narrow(op, values, dtype, output.add((token * heads + head) * width * dtype.size()));
                }
                if let (1.., Some(Place { sequence, slot: Some(slot), .. })) = (part, stored) {
                    job.store.write(op, part - 1, [sequence, slot, head], values);
                }
                if !largest.is_null() {
                    largest.add(column).write(values.iter().fold(0.0, |most, value| value.abs().max(most)));
                }
            }
            column += 1;
        }
    }
}

/// # Safety
/// The job's pointers must be live on the CPU, and nothing else may use what it writes.
pub(super) unsafe fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let places = job.places.resolve(job.stores().then_some(&job.store.layout))?;
    let heads = job.heads();
    let by_token = (!job.largest.is_null()).then(|| op.zeros(DType::F32, &[places.len(), heads])).transpose()?;
    let largest = by_token.as_ref().map(|tensor| Shared(tensor.data::<f32>()));
    op.parallel_ranges(places.len(), SHARE.div_ceil(heads.max(1) * job.store.layout.width), &|tokens| {
        let mut turns = [[[0.0; 2]; MAX_WIDTH / 2]; 2];
        for token in tokens {
            if let Some((pairs, place)) = job.pairs.as_ref().zip(places[token]) {
                find_turns(pairs, place.position as f64, &mut turns);
            }
            let largest = largest.as_ref().map_or(std::ptr::null_mut(), |largest| largest.at(token * heads));
            // SAFETY: the caller's promise, and no two places have one slot.
            unsafe { append(op, job, (token, places[token]), &turns, largest) };
        }
    });
    let Some(by_token) = by_token else { return Ok(()) };
    for (place, found) in places.iter().zip(by_token.view().as_slice::<f32>()?.chunks(heads.max(1))) {
        let Some(place) = place else { continue };
        // SAFETY: the caller's promise, and the sequence is below the limit.
        let row = unsafe { std::slice::from_raw_parts_mut(job.largest.add(place.sequence * job.columns()), heads) };
        let counted = if job.can_store(place) { job.query_heads() } else { heads };
        row.iter_mut().zip(&found[..counted]).for_each(|(most, found)| *most = most.max(*found));
    }
    Ok(())
}
