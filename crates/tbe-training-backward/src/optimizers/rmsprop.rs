//! RMSprop with a mean square per row, and a decay that grows with the steps since the row's last.

use super::row::{Elements, Row, Step, inlined};
use fbgemm_simd::Vector;

#[inline(always)]
pub(super) fn rowwise<V: Vector>(step: &Step<'_>, row: Row<'_, V, 0>) {
    let settings = step.settings;
    let beta = settings.momentum;
    let alpha = settings.eta;
    let Some(last_step) = row.prev_iter else { return };
    let gap = step.steps_since(last_step.replace(step.number as f32)).max(1.0);
    let shrinkage = (1.0 - step.lr * alpha * gap).max(settings.hyper.lower_bound);

    let mean = row.mean_square(inlined!(|e| e.grad));
    let squares = row.change_squares(|squares| beta * squares + (1.0 - beta) * mean);
    let lr = step.lr / (squares.sqrt() + settings.hyper.eps);
    row.update(inlined!(|e| Elements { weight: e.grad.mul_add(V::splat(-lr), e.weight * V::splat(shrinkage)), ..e }));
}
