//! Threads trace pieces of a fixed length, which are then joined in order.

use super::Ranked;
use crate::reals::{Reals, store};
use fbgemm_core::{Result, Tensor};
use fbgemm_segments::{Operator, check};
use std::sync::OnceLock;

const PIECE: usize = 1 << 14;

#[derive(Clone, Copy, Default)]
struct Curve {
    right: f64,
    up: f64,
    area: f64,
}

impl Curve {
    #[inline(always)]
    fn then(self, next: Self) -> Self {
        Self {
            right: self.right + next.right,
            up: self.up + next.up,
            area: self.area + next.area + self.up * next.right,
        }
    }
}

pub(super) fn run(op: &Operator<'_>, ranked: &Ranked<'_>, areas: &Tensor) -> Result<()> {
    let order = ranked.order.host()?;
    let labels = Reals::new(ranked.labels)?;
    let weights = Reals::new(ranked.weights)?;
    let samples = ranked.samples;
    let per_task = ranked.samples.div_ceil(PIECE);
    let pieces = vec![OnceLock::new(); ranked.tasks * per_task];
    op.try_ranges(pieces.len(), 1, &|piece| {
        let row = piece.start / per_task * samples;
        let first = piece.start % per_task * PIECE;
        let mut curve = Curve::default();
        for rank in first..samples.min(first + PIECE) {
            let at = row + check::index("indices", row + rank, order.get(row + rank), samples)?;
            let label = labels.get(at);
            let weight = weights.get(at);
            let right = weight * (1.0 - label);
            let up = weight * label;
            // The curve starts at the first sample's point.
            curve = curve.then(Curve { right, up, area: if rank == 0 { 0.0 } else { 0.5 * right * up } });
        }
        pieces[piece.start].get_or_init(|| curve);
        Ok(())
    })?;
    for task in 0..ranked.tasks {
        let own = pieces[task * per_task..][..per_task].iter().filter_map(OnceLock::get);
        let Curve { right, up, area } = own.fold(Curve::default(), |curve, next| curve.then(*next));
        // SAFETY: the result is new, and has an element for each task.
        unsafe { store(areas, task, if right * up == 0.0 { 0.5 } else { area / (right * up) }) };
    }
    Ok(())
}
