//! Adam and LAMB, with the second moment per element (`STATES` is 2) or per row (1).

use super::row::{Cell, Row, Step, cells};
use fbgemm_simd::Vector;

#[inline(always)]
pub(super) fn adam<V: Vector, const STATES: usize>(step: &Step<'_>, row: Row<'_, V, STATES>, lamb: bool) {
    let settings = step.settings;
    let beta1 = settings.hyper.beta1;
    let beta2 = settings.hyper.beta2;
    let [first, second] = row.count.map_or(step.corrections, |count| {
        count.set(count.get() + 1.0);
        settings.corrections(count.get() as i64)
    });
    let mut of_row = 0.0;
    if STATES == 1 {
        let mean = row.mean_square(cells!(|cell| cell.g));
        of_row = row.change_squares(|squares| beta2 * squares + (1.0 - beta2) * mean);
    }
    let per_root = first / ((of_row * second).sqrt() + settings.hyper.eps);

    // The cell with its new moments, and the direction in place of the gradient.
    let advance = cells!(|cell| {
        let m = cell.g.mul_add(V::splat(1.0 - beta1), cell.m[0] * V::splat(beta1));
        let v = (cell.g * cell.g).mul_add(V::splat(1.0 - beta2), cell.m[1] * V::splat(beta2));
        let ratio = match STATES {
            1 => m * V::splat(per_root),
            _ => m * V::splat(first) / ((v * V::splat(second)).sqrt() + V::splat(settings.hyper.eps)),
        };
        Cell { g: cell.w.mul_add(V::splat(settings.hyper.weight_decay), ratio), w: cell.w, m: [m, v] }
    });
    let mut rate = step.rate;
    if lamb {
        let weights = row.norm(cells!(|cell| cell.w));
        let direction = row.norm(cells!(|cell| advance(cell).g));
        if weights != 0.0 && direction != 0.0 {
            rate *= weights / direction;
        }
    }
    row.update(cells!(|cell| {
        let cell = advance(cell);
        Cell { w: cell.g.mul_add(V::splat(-rate), cell.w), ..cell }
    }));
}
