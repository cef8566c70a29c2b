//! Adagrad: per element, per row, and per row with counts.

use super::row::{Elements, Row, Step, inlined};
use super::{Settings, power};
use crate::{RateMode, WeightDecayMode};
use fbgemm_simd::Vector;

#[inline(always)]
pub(super) fn adagrad<V: Vector>(step: &Step<'_>, row: Row<'_, V, 1>) {
    row.update(inlined!(|e| {
        let squares = e.grad.mul_add(e.grad, e.moments[0]);
        let ratio = e.grad / (squares.sqrt() + V::splat(step.settings.hyper.eps));
        Elements { weight: ratio.mul_add(V::splat(-step.lr), e.weight), moments: [squares; 2], ..e }
    }));
}

/// The decoupled decay of the steps between a row's last one and this.
pub(crate) fn missed_decay(settings: &Settings, lr: f32, number: i64, last_step: f32) -> f32 {
    if number < settings.start_step || last_step == 0.0 {
        return 1.0;
    }
    let per_step = 1.0 - f64::from(lr) * f64::from(settings.hyper.weight_decay);
    (power(per_step, number.saturating_sub(last_step as i64).saturating_sub(1)) as f32).max(settings.hyper.lower_bound)
}

/// The gradient whose squares are summed.
#[inline(always)]
fn regularized<V: Vector>(settings: &Settings, e: Elements<V>) -> V {
    if settings.decay_mode == WeightDecayMode::L2 {
        e.weight.mul_add(V::splat(settings.hyper.weight_decay), e.grad)
    } else {
        e.grad
    }
}

/// Adds to the row's sum of squares, and returns the denominator of its learning rate.
#[inline(always)]
fn accumulate_squares<V: Vector>(settings: &Settings, row: &Row<'_, V, 0>) -> f32 {
    // Most rows need not be loaded for this.
    let mean = match settings.decay_mode {
        WeightDecayMode::L2 => row.mean_square(inlined!(|e| regularized(settings, e))),
        _ => row.mean_square(inlined!(|e| e.grad)),
    };
    row.change_squares(|squares| squares + mean).sqrt() + settings.hyper.eps
}

/// What weight decay, at `strength` times its usual amount, multiplies a row by.
fn decay_factor(step: &Step<'_>, strength: f32, row_lr: f32) -> f32 {
    match step.settings.decay_mode {
        WeightDecayMode::L2 => 1.0 - strength * step.settings.hyper.weight_decay * row_lr,
        WeightDecayMode::Decoupled | WeightDecayMode::AdagradW => {
            1.0 - strength * step.settings.hyper.weight_decay * step.lr
        }
        WeightDecayMode::None => 1.0,
    }
}

/// A step of gradient descent on decayed weights.
#[derive(Clone, Copy)]
struct Descent {
    decay: f32,
    lr: f32,
}

impl Descent {
    #[inline(always)]
    fn of<V: Vector>(self, e: Elements<V>) -> V {
        e.grad.mul_add(V::splat(-self.lr), e.weight * V::splat(self.decay))
    }
}

#[inline(always)]
pub(super) fn rowwise<V: Vector>(step: &Step<'_>, row: Row<'_, V, 0>) {
    let settings = step.settings;
    let lr = step.lr / accumulate_squares(settings, &row);
    let mut descent = Descent { decay: decay_factor(step, 1.0, lr), lr };
    if let Some(last_step) = row.prev_iter.filter(|_| step.number >= settings.start_step) {
        descent.decay *= missed_decay(settings, step.lr, step.number, last_step.replace(step.number as f32));
    }
    if settings.max_norm >= 0.0 {
        let norm = row.norm(inlined!(|e| descent.of(e)));
        if norm > settings.max_norm {
            descent.decay = descent.decay * settings.max_norm / norm;
            descent.lr = descent.lr * settings.max_norm / norm;
        }
    }
    row.update(inlined!(|e| Elements { weight: descent.of(e), ..e }));
}

#[inline(always)]
pub(super) fn counting<V: Vector>(step: &Step<'_>, row: Row<'_, V, 0>) {
    let settings = step.settings;
    let Some(last_step) = row.prev_iter else { return };
    let Some(count) = row.count else { return };
    let gap = step.steps_since(last_step.get());
    count.set(match settings.half_life {
        0.0 => 1.0,
        ..0.0 => count.get() + 1.0,
        half_life => 1.0 + count.get() * (-gap / half_life).exp2(),
    });
    if settings.half_life != 0.0 {
        last_step.set(step.number as f32);
    }

    let denominator = accumulate_squares(settings, &row);
    let descent = if settings.cow_clip != 0 {
        let limit =
            count.get() * settings.hyper.lower_bound.max(settings.clip_coefficient * row.norm(inlined!(|e| e.weight)));
        let norm = row.norm(inlined!(|e| regularized(settings, e)));
        let lr = step.lr / denominator * if norm > limit { limit / norm } else { 1.0 };
        Descent { decay: decay_factor(step, 1.0, lr), lr }
    } else {
        descent_by_count(step, count.get(), gap, denominator)
    };
    row.update(inlined!(|e| Elements { weight: descent.of(e), ..e }));
}

/// For a row with this count, which was last updated `gap` steps ago.
fn descent_by_count(step: &Step<'_>, count: f32, gap: f32, denominator: f32) -> Descent {
    let settings = step.settings;
    let lr = step.lr / denominator;
    let bound = step.settings.adjustment_bound;
    if step.number <= settings.start_step {
        return Descent { decay: 1.0, lr };
    }
    if settings.decay_mode == WeightDecayMode::AdagradW {
        let lr = match settings.half_life {
            -1.0 => lr * count.sqrt(),
            -2.0 => bound.min(step.lr * count) / denominator,
            _ => lr,
        };
        let decay = decay_factor(step, 1.0, lr);
        let missed_steps = (gap as i64).min(step.number.saturating_sub(settings.start_step)).saturating_sub(1);
        let missed = power(decay.into(), missed_steps) as f32;
        return Descent { decay: decay * missed, lr: lr * missed };
    }
    let threshold = if settings.tail_is_ratio != 0 {
        (settings.tail_threshold * step.max_count).floor()
    } else {
        settings.tail_threshold
    };
    let rarity = || (step.max_count / (count + 1.0)).powf(bound);
    let adjusted_lr = match settings.rate_mode {
        _ if count <= threshold => lr,
        RateMode::FavorRare => lr * rarity().clamp(1.0, 10.0),
        RateMode::FavorFrequent => lr / rarity().clamp(1.0, 10.0),
        RateMode::CountOnly => step.lr / ((bound * count).sqrt() + settings.hyper.eps),
        RateMode::Equal => lr,
    };
    Descent { decay: decay_factor(step, settings.half_life / count, lr), lr: adjusted_lr }
}
