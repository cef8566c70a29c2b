//! The optimizers' formulas in `f64`, one row at a time.

use fbgemm_tbe_common::Plan;
use fbgemm_tbe_training_backward::{Algorithm::*, Optimizer, RateMode, WeightDecayMode as Mode};
use fbgemm_testkit::tables::row_ranges;

/// All that an update can change.
#[derive(Clone, Debug, PartialEq)]
pub struct Values {
    pub tables: Vec<f64>,
    /// In the order of `Slot::ALL`; empty where unused.
    pub slots: [Vec<f64>; 5],
    pub step: i64,
}

fn norm(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}

fn mean_square(values: &[f64]) -> f64 {
    norm(values).powi(2) / values.len() as f64
}

fn combine(a: f64, x: &[f64], b: f64, y: &[f64]) -> Vec<f64> {
    x.iter().zip(y).map(|(x, y)| a * x + b * y).collect()
}

impl Values {
    pub fn advance(&mut self, plan: &Plan, optimizer: &Optimizer) {
        self.step += 1;
        if optimizer.counter.is_some_and(|counter| self.step % counter.refresh_interval as i64 == 0) {
            self.slots[4][0] = self.slots[3].iter().copied().fold(0.0, f64::max) + 1.0;
        }
        if let Some(average) = optimizer
            .moving_average
            .filter(|average| self.step % average.interval as i64 == 0 && self.step >= average.start_step)
        {
            for range in row_ranges(plan) {
                let row = &mut self.tables[range];
                let half = row.len() / 2;
                let second = row.len() - half;
                (0..half).for_each(|c| row[second + c] += f64::from(average.coefficient) * (row[c] - row[second + c]));
            }
        }
        if let Some(ensemble) = optimizer.ensemble {
            let moves = self.step % ensemble.average_interval as i64 == 0;
            if moves {
                let kept = if self.step > ensemble.start_step { ensemble.coefficient.into() } else { 0.0 };
                self.slots[1] = combine(kept, &self.slots[1], 1.0 - kept, &self.tables);
            }
            if self.step % ensemble.swap_interval as i64 == 0 {
                self.tables = self.slots[1].clone();
            }
            if moves && ensemble.resets {
                self.slots[1].fill(0.0);
            }
        }
    }

    pub fn missed_decay(&self, optimizer: &Optimizer, lr: f64, key: usize) -> f64 {
        match optimizer.global_decay {
            Some(global) if self.step >= global.start_step && self.slots[2][key] != 0.0 => {
                let missed = self.step as f64 - self.slots[2][key] - 1.0;
                (1.0 - lr * f64::from(optimizer.weight_decay)).powf(missed).max(global.lower_bound.into())
            }
            _ => 1.0,
        }
    }

    pub fn update(&mut self, optimizer: &Optimizer, lr: f64, (key, element): (usize, usize), g: &[f64]) {
        let [eps, beta1, beta2, wd] =
            [optimizer.eps, optimizer.beta1, optimizer.beta2, optimizer.weight_decay].map(f64::from);
        let row = element..element + g.len();
        let w = self.tables[row.clone()].to_vec();
        let new = match optimizer.algorithm {
            Sgd => combine(1.0, &w, -lr, g),
            Adagrad => {
                let squares = &mut self.slots[0][row.clone()];
                squares.iter_mut().zip(g).for_each(|(s, g)| *s += g * g);
                (0..g.len()).map(|c| w[c] - lr * g[c] / (squares[c].sqrt() + eps)).collect()
            }
            RowwiseAdagrad => self.rowwise(optimizer, lr, key, &w, g),
            RowwiseRmsprop => {
                let settings = optimizer.rmsprop.unwrap_or_default();
                let beta = f64::from(settings.beta);
                let d = if self.slots[2][key] == 0.0 { 1.0 } else { self.step as f64 - self.slots[2][key] };
                self.slots[2][key] = self.step as f64;
                self.slots[0][key] = beta * self.slots[0][key] + (1.0 - beta) * mean_square(g);
                let c = (1.0 - lr * f64::from(settings.alpha) * d).max(settings.min_shrinkage.into());
                combine(c, &w, -lr / (self.slots[0][key].sqrt() + eps), g)
            }
            LarsSgd => {
                let rate = lr * f64::from(optimizer.eta) * norm(&w) / (norm(g) + wd * norm(&w));
                let m = combine(optimizer.momentum.into(), &self.slots[0][row.clone()], rate, &combine(1.0, g, wd, &w));
                self.slots[0][row.clone()].copy_from_slice(&m);
                combine(1.0, &w, -1.0, &m)
            }
            algorithm => {
                let mut n = self.step as f64;
                if optimizer.rowwise_bias_correction {
                    self.slots[3][key] += 1.0;
                    n = self.slots[3][key];
                }
                let m = combine(beta1, &self.slots[0][row.clone()], 1.0 - beta1, g);
                self.slots[0][row.clone()].copy_from_slice(&m);
                let v = if matches!(algorithm, Adam | Lamb) {
                    let v = combine(
                        beta2,
                        &self.slots[1][row.clone()],
                        1.0 - beta2,
                        &g.iter().map(|g| g * g).collect::<Vec<_>>(),
                    );
                    self.slots[1][row.clone()].copy_from_slice(&v);
                    v
                } else {
                    self.slots[1][key] = beta2 * self.slots[1][key] + (1.0 - beta2) * mean_square(g);
                    vec![self.slots[1][key]; g.len()]
                };
                let direction =
                    |c: usize| m[c] / (1.0 - beta1.powf(n)) / ((v[c] / (1.0 - beta2.powf(n))).sqrt() + eps) + wd * w[c];
                let z: Vec<_> = (0..g.len()).map(direction).collect();
                let trust = if matches!(algorithm, Lamb | PartialRowwiseLamb) { norm(&w) / norm(&z) } else { 1.0 };
                combine(1.0, &w, -lr * trust, &z)
            }
        };
        self.tables[row].copy_from_slice(&new);
    }

    fn rowwise(&mut self, optimizer: &Optimizer, lr: f64, key: usize, w: &[f64], g: &[f64]) -> Vec<f64> {
        let eps = f64::from(optimizer.eps);
        let wd = f64::from(optimizer.weight_decay);
        let mode = optimizer.weight_decay_mode;
        let n = self.step;
        let h = combine(1.0, g, if mode == Mode::L2 { wd } else { 0.0 }, w);
        self.slots[0][key] += mean_square(&h);
        let root = self.slots[0][key].sqrt() + eps;
        let a = lr / root;
        let decay = |rate: f64| {
            wd * if mode == Mode::L2 {
                rate
            } else if mode == Mode::None {
                0.0
            } else {
                lr
            }
        };

        let Some(half_life) = optimizer.counter.map(|c| c.half_life).or(optimizer.cow_clip.map(|c| c.half_life)) else {
            let new = combine((1.0 - decay(a)) * self.missed_decay(optimizer, lr, key), w, -a, g);
            if optimizer.global_decay.is_some_and(|global| n >= global.start_step) {
                self.slots[2][key] = n as f64;
            }
            let shrink = optimizer.max_norm.map_or(1.0, |limit| (f64::from(limit) / norm(&new)).min(1.0));
            return new.iter().map(|value| value * shrink).collect();
        };
        let d = if self.slots[2][key] == 0.0 { 1.0 } else { n as f64 - self.slots[2][key] };
        let half_life = half_life as f64;
        let k = 1.0
            + self.slots[3][key] * if half_life > 0.0 { (-d / half_life).exp2() } else { f64::from(half_life < 0.0) };
        self.slots[3][key] = k;
        if half_life != 0.0 {
            self.slots[2][key] = n as f64;
        }
        if let Some(clip) = optimizer.cow_clip {
            let rate =
                a * (k * (f64::from(clip.coefficient) * norm(w)).max(clip.lower_bound.into()) / norm(&h)).min(1.0);
            return combine(1.0 - decay(rate), w, -rate, g);
        }
        let counter = optimizer.counter.unwrap();
        let u = f64::from(counter.adjustment_bound);
        let largest = self.slots[4][0].max(1.0);
        if n <= counter.adjustment_step {
            return combine(1.0, w, -a, g);
        }
        if mode == Mode::AdagradW {
            let rate = if half_life == -1.0 {
                a * k.sqrt()
            } else if half_life == -2.0 {
                (lr * k).min(u) / root
            } else {
                a
            };
            let missed = (1.0 - wd * lr).powf(d.min((n - counter.adjustment_step) as f64) - 1.0);
            return combine((1.0 - wd * lr) * missed, w, -rate * missed, g);
        }
        let threshold = f64::from(counter.tail_threshold);
        let rate = match counter.rate_mode {
            _ if k <= if counter.tail_is_ratio { (threshold * largest).floor() } else { threshold } => a,
            RateMode::FavorRare => a * (largest / (k + 1.0)).powf(u).clamp(1.0, 10.0),
            RateMode::FavorFrequent => a * ((k + 1.0) / largest).powf(u).clamp(0.1, 1.0),
            RateMode::CountOnly => lr / ((u * k).sqrt() + eps),
            _ => a,
        };
        combine(1.0 - half_life / k * decay(a), w, -rate, g)
    }
}
