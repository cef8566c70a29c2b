//! Gradient descent: plain, and with LARS's learning rate per row.

use super::row::{Elements, Row, Step, inlined};
use fbgemm_simd::Vector;

#[inline(always)]
pub(super) fn store_gradient<V: Vector>(row: Row<'_, V, 0>) {
    row.update(inlined!(|e| Elements { weight: e.grad, ..e }));
}

#[inline(always)]
pub(super) fn sgd<V: Vector>(step: &Step<'_>, row: Row<'_, V, 0>) {
    row.update(inlined!(|e| Elements { weight: e.grad.mul_add(V::splat(-step.lr), e.weight), ..e }));
}

#[inline(always)]
pub(super) fn lars<V: Vector>(step: &Step<'_>, row: Row<'_, V, 1>) {
    let settings = step.settings;
    let weight_norm = row.norm(inlined!(|e| e.weight));
    let denominator = row.norm(inlined!(|e| e.grad)) + settings.hyper.weight_decay * weight_norm;
    let lr = if denominator == 0.0 { 0.0 } else { step.lr * settings.eta * weight_norm / denominator };
    row.update(inlined!(|e| {
        let decayed = e.weight.mul_add(V::splat(settings.hyper.weight_decay), e.grad);
        let velocity = decayed.mul_add(V::splat(lr), e.moments[0] * V::splat(settings.momentum));
        Elements { weight: e.weight - velocity, moments: [velocity; 2], ..e }
    }));
}
