//! Gradient descent: plain, and with LARS's rate per row.

use super::row::{Cell, Row, Step, cells};
use fbgemm_simd::Vector;

#[inline(always)]
pub(super) fn gradient<V: Vector>(row: Row<'_, V, 0>) {
    row.update(cells!(|cell| Cell { w: cell.g, ..cell }));
}

#[inline(always)]
pub(super) fn sgd<V: Vector>(step: &Step<'_>, row: Row<'_, V, 0>) {
    row.update(cells!(|cell| Cell { w: cell.g.mul_add(V::splat(-step.rate), cell.w), ..cell }));
}

#[inline(always)]
pub(super) fn lars<V: Vector>(step: &Step<'_>, row: Row<'_, V, 1>) {
    let settings = step.settings;
    let weights = row.norm(cells!(|cell| cell.w));
    let divisor = row.norm(cells!(|cell| cell.g)) + settings.hyper.weight_decay * weights;
    let rate = if divisor == 0.0 { 0.0 } else { step.rate * settings.eta * weights / divisor };
    row.update(cells!(|cell| {
        let decayed = cell.w.mul_add(V::splat(settings.hyper.weight_decay), cell.g);
        let velocity = decayed.mul_add(V::splat(rate), cell.m[0] * V::splat(settings.momentum));
        Cell { w: cell.w - velocity, m: [velocity; 2], ..cell }
    }));
}
