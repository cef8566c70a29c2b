//! Launches `append.cu`.

use super::Job;
use crate::kernels::APPEND;
use crate::layout::MAX_WIDTH;
use crate::places::DevicePlaces;
use crate::store::DeviceStore;
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::Operator;
use std::f64::consts::TAU;

const THREADS: u32 = 128;
/// The threads that fill a large GPU. Only beyond these does a group take several heads.
const FILL: usize = 1 << 18;

#[repr(C)]
#[derive(Clone, Copy)]
struct Part {
    from: *const u8,
    to: *mut u8,
    strides: [usize; 2],
}

#[repr(C)]
struct Params {
    store: DeviceStore,
    places: DevicePlaces,
    parts: [Part; 3],
    largest: *mut f32,
    /// Each pair's angle at position 1, in 2^-64 turns.
    turns: [u64; MAX_WIDTH / 2],
    decays: [f32; MAX_WIDTH / 2],
    offset: f64,
    query_heads: u32,
    heads: u32,
    share: u32,
    lanes: u32,
    dtype: u32,
    rotates: u32,
    normalizes: u32,
}

/// # Safety
/// The job's pointers must be live on the operator's GPU, and nothing else may use what it writes.
pub(super) unsafe fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let tokens = job.places.tokens();
    let heads = job.heads();
    let lanes = (job.store.layout.width / 8).next_power_of_two();
    let share = (tokens * heads * lanes / FILL).clamp(1, 8);
    let part = |part: usize| {
        let input = job.inputs.get(part).unwrap_or(&job.inputs[0]).view();
        Part { from: input.as_ptr(), to: job.outputs[part], strides: [input.strides()[0], input.strides()[1]] }
    };
    Stream::run(op, |stream| {
        let mut params = Params {
            store: job.store.device(),
            places: job.places.device(op, stream),
            parts: [0, 1, 2].map(part),
            largest: job.largest,
            turns: [0; _],
            decays: [0.0; _],
            offset: 0.0,
            query_heads: job.query_heads() as u32,
            heads: heads as u32,
            share: share as u32,
            lanes: lanes as u32,
            dtype: job.inputs[0].view().dtype() as u32,
            rotates: job.pairs.is_some().into(),
            normalizes: job.normalize.into(),
        };
        if let Some(pairs) = &job.pairs {
            let fixed = |angle: f64| ((angle / TAU).fract() * 2f64.powi(64)) as u64;
            params.turns.iter_mut().zip(&pairs.angles).for_each(|(turn, &angle)| *turn = fixed(angle));
            params.decays.iter_mut().zip(&pairs.decays).for_each(|(own, &decay)| *own = decay as f32);
            params.offset = pairs.offset;
        }
        let grid = Grid::covering(tokens * heads.div_ceil(share) * lanes, THREADS as usize, THREADS);
        // SAFETY: the caller's promise, and the kernel checks each token's place.
        unsafe { stream.launch_untyped(APPEND.general(), "append_tokens", grid, &params) }
    })
}
