//! Adagrad: per element, per row, and per row with counts.

use super::row::{Cell, Row, Step, cells};
use super::{Settings, power};
use crate::{RateMode, WeightDecayMode};
use fbgemm_simd::Vector;

const L2: u32 = WeightDecayMode::L2 as u32;
const DECOUPLED: u32 = WeightDecayMode::Decoupled as u32;
const ADAGRADW: u32 = WeightDecayMode::AdagradW as u32;

#[inline(always)]
pub(super) fn adagrad<V: Vector>(step: &Step<'_>, row: Row<'_, V, 1>) {
    row.update(cells!(|cell| {
        let squares = cell.g.mul_add(cell.g, cell.m[0]);
        let ratio = cell.g / (squares.sqrt() + V::splat(step.settings.hyper.eps));
        Cell { w: ratio.mul_add(V::splat(-step.rate), cell.w), m: [squares; 2], ..cell }
    }));
}

/// The decoupled decay of the steps between a row's last one and this.
pub(crate) fn missed_decay(settings: &Settings, rate: f32, number: i64, last: f32) -> f32 {
    if number < settings.start_step || last == 0.0 {
        return 1.0;
    }
    let per_step = 1.0 - f64::from(rate) * f64::from(settings.hyper.weight_decay);
    (power(per_step, number.saturating_sub(last as i64).saturating_sub(1)) as f32).max(settings.hyper.lower_bound)
}

/// The gradient whose squares are summed.
#[inline(always)]
fn regularized<V: Vector>(settings: &Settings, cell: Cell<V>) -> V {
    if settings.decay_mode == L2 { cell.w.mul_add(V::splat(settings.hyper.weight_decay), cell.g) } else { cell.g }
}

/// Adds to the row's sum of squares, and returns the root that divides the rate.
#[inline(always)]
fn accumulate<V: Vector>(settings: &Settings, row: &Row<'_, V, 0>) -> f32 {
    let mean = row.mean_square(cells!(|cell| regularized(settings, cell)));
    row.change_squares(|squares| squares + mean).sqrt() + settings.hyper.eps
}

/// What weight decay, at `strength` times its usual amount, multiplies a row by.
fn kept(step: &Step<'_>, strength: f32, row_rate: f32) -> f32 {
    match step.settings.decay_mode {
        L2 => 1.0 - strength * step.settings.hyper.weight_decay * row_rate,
        DECOUPLED | ADAGRADW => 1.0 - strength * step.settings.hyper.weight_decay * step.rate,
        _ => 1.0,
    }
}

#[inline(always)]
fn descend<V: Vector>(cell: Cell<V>, keep: f32, rate: f32) -> V {
    cell.g.mul_add(V::splat(-rate), cell.w * V::splat(keep))
}

#[inline(always)]
pub(super) fn rowwise<V: Vector>(step: &Step<'_>, row: Row<'_, V, 0>) {
    let settings = step.settings;
    let mut rate = step.rate / accumulate(settings, &row);
    let mut keep = kept(step, 1.0, rate);
    if let Some(last) = row.prev_iter.filter(|_| step.number >= settings.start_step) {
        keep *= missed_decay(settings, step.rate, step.number, last.replace(step.number as f32));
    }
    if settings.max_norm >= 0.0 {
        let norm = row.norm(cells!(|cell| descend(cell, keep, rate)));
        if norm > settings.max_norm {
            (keep, rate) = (keep * settings.max_norm / norm, rate * settings.max_norm / norm);
        }
    }
    row.update(cells!(|cell| Cell { w: descend(cell, keep, rate), ..cell }));
}

#[inline(always)]
pub(super) fn counting<V: Vector>(step: &Step<'_>, row: Row<'_, V, 0>) {
    let (settings, Some((last, count))) = (step.settings, row.prev_iter.zip(row.count)) else { return };
    let gap = if last.get() == 0.0 { 1.0 } else { step.number.saturating_sub(last.get() as i64) as f32 };
    count.set(match settings.half_life {
        0.0 => 1.0,
        ..0.0 => count.get() + 1.0,
        half_life => 1.0 + count.get() * (-gap / half_life).exp2(),
    });
    if settings.half_life != 0.0 {
        last.set(step.number as f32);
    }

    let root = accumulate(settings, &row);
    let (keep, rate) = if settings.cow_clip != 0 {
        let limit =
            count.get() * settings.hyper.lower_bound.max(settings.clip_coefficient * row.norm(cells!(|cell| cell.w)));
        let norm = row.norm(cells!(|cell| regularized(settings, cell)));
        let rate = step.rate / root * if norm > limit { limit / norm } else { 1.0 };
        (kept(step, 1.0, rate), rate)
    } else {
        by_count(step, count.get(), gap, root)
    };
    row.update(cells!(|cell| Cell { w: descend(cell, keep, rate), ..cell }));
}

/// What a row with this count is multiplied by, and its rate.
fn by_count(step: &Step<'_>, count: f32, gap: f32, root: f32) -> (f32, f32) {
    let settings = step.settings;
    let rate = step.rate / root;
    let bound = step.settings.adjustment_bound;
    if step.number <= settings.start_step {
        return (1.0, rate);
    }
    if settings.decay_mode == ADAGRADW {
        let rate = match settings.half_life {
            -1.0 => rate * count.sqrt(),
            -2.0 => bound.min(step.rate * count) / root,
            _ => rate,
        };
        let keep = kept(step, 1.0, rate);
        let missed =
            power(keep.into(), (gap as i64).min(step.number.saturating_sub(settings.start_step)).saturating_sub(1))
                as f32;
        return (keep * missed, rate * missed);
    }
    let threshold = if settings.tail_is_ratio != 0 {
        (settings.tail_threshold * step.max_count).floor()
    } else {
        settings.tail_threshold
    };
    let rarity = || (step.max_count / (count + 1.0)).powf(bound);
    let adjusted = match settings.rate_mode {
        _ if count <= threshold => rate,
        mode if mode == RateMode::FavorRare as u32 => rate * rarity().clamp(1.0, 10.0),
        mode if mode == RateMode::FavorFrequent as u32 => rate / rarity().clamp(1.0, 10.0),
        mode if mode == RateMode::CountOnly as u32 => step.rate / ((bound * count).sqrt() + settings.hyper.eps),
        _ => rate,
    };
    (kept(step, settings.half_life / count, rate), adjusted)
}
