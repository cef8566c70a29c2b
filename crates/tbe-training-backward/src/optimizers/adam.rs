//! Adam and LAMB, with the second moment per element (`STATES` is 2) or per row (1).

use super::row::{Elements, Row, Step, inlined};
use fbgemm_simd::Vector;

#[inline(always)]
pub(super) fn adam<V: Vector, const STATES: usize>(step: &Step<'_>, row: Row<'_, V, STATES>, lamb: bool) {
    let settings = step.settings;
    let beta1 = settings.hyper.beta1;
    let beta2 = settings.hyper.beta2;
    let [correction1, correction2] = row.count.map_or(step.bias_corrections, |count| {
        count.set(count.get() + 1.0);
        settings.bias_corrections(count.get() as i64)
    });
    let mut row_squares = 0.0;
    if STATES == 1 {
        let mean = row.mean_square(inlined!(|e| e.grad));
        row_squares = row.change_squares(|squares| beta2 * squares + (1.0 - beta2) * mean);
    }
    let row_scale = correction1 / ((row_squares * correction2).sqrt() + settings.hyper.eps);

    // The elements with their new moments, and the direction for their gradient.
    let advance = inlined!(|e| {
        let m = e.grad.mul_add(V::splat(1.0 - beta1), e.moments[0] * V::splat(beta1));
        let v = (e.grad * e.grad).mul_add(V::splat(1.0 - beta2), e.moments[1] * V::splat(beta2));
        let ratio = match STATES {
            1 => m * V::splat(row_scale),
            _ => m * V::splat(correction1) / ((v * V::splat(correction2)).sqrt() + V::splat(settings.hyper.eps)),
        };
        Elements {
            grad: e.weight.mul_add(V::splat(settings.hyper.weight_decay), ratio),
            weight: e.weight,
            moments: [m, v],
        }
    });
    let mut lr = step.lr;
    if lamb {
        let weight_norm = row.norm(inlined!(|e| e.weight));
        let direction_norm = row.norm(inlined!(|e| advance(e).grad));
        if weight_norm != 0.0 && direction_norm != 0.0 {
            lr *= weight_norm / direction_norm;
        }
    }
    row.update(inlined!(|e| {
        let e = advance(e);
        Elements { weight: e.grad.mul_add(V::splat(-lr), e.weight), ..e }
    }));
}
