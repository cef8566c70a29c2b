//! Rotary position embeddings.

use fbgemm_core::{Error, Result};
use std::f64::consts::TAU;

/// How queries and keys are rotated for their position.
///
/// Elements `2i` and `2i + 1` of a head are a point of the plane, which turns by `position * theta^(-2i / width)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Rotation {
    theta: f64,
    stretch: Option<Stretch>,
    decay: Option<Decay>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Stretch {
    context: f64,
    factor: f64,
    turns: [f64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Decay {
    gamma: f64,
    scale_base: f64,
    offset: f64,
}

/// A rotation for heads of one width.
pub(super) struct Pairs {
    /// Each pair's angle at position 1.
    pub angles: Vec<f64>,
    /// A query's pair is multiplied by `2^(decay * (position - offset))`, and a key's divided. Empty without decay.
    pub decays: Vec<f64>,
    pub offset: f64,
}

impl Rotation {
    /// RoPE with this base, which is 10,000 in many models.
    pub fn new(theta: f64) -> Self {
        Self { theta, stretch: None, decay: None }
    }

    /// Stretches a model that was trained on `context` positions, as Llama 3.1 does. A pair that makes fewer than
    /// `turns.0` whole turns in those is slowed by `factor`, one with more than `turns.1` is not, and the rest in part.
    pub fn with_stretch(self, context: usize, factor: f64, turns: (f64, f64)) -> Self {
        Self { stretch: Some(Stretch { context: context as f64, factor, turns: turns.into() }), ..self }
    }

    /// xPos: also multiplies a query's pair `i`, and divides a key's, by
    /// `((2i / width + gamma) / (1 + gamma)) ^ ((position - offset) / scale_base)`.
    pub fn with_decay(self, gamma: f64, scale_base: f64, offset: f64) -> Self {
        Self { decay: Some(Decay { gamma, scale_base, offset }), ..self }
    }

    pub(super) fn pairs(&self, width: usize) -> Result<Pairs> {
        let positive = |name: &str, value: f64| match value.is_normal() && value > 0.0 {
            true => Ok(()),
            false => Err(Error::invalid(name, "finite and above 0", value)),
        };
        positive("theta", self.theta)?;
        let ratio = self.theta.powf(-2.0 / width as f64);
        let angles = std::iter::successors(Some(1.0), |angle| Some(angle * ratio)).take(width / 2);
        let mut pairs = Pairs { angles: angles.collect(), decays: Vec::new(), offset: 0.0 };
        if let Some(Stretch { context, factor, turns: [few, many] }) = self.stretch {
            positive("scaling_factor", factor)?;
            positive("lo_freq_factor", few)?;
            if !(few..f64::INFINITY).contains(&many) {
                return Err(Error::invalid("hi_freq_factor", format_args!("finite and at least {few}"), many));
            }
            for angle in &mut pairs.angles {
                let turns = context * *angle / TAU;
                let kept = if turns >= many { 1.0 } else { ((turns - few) / (many - few)).max(0.0) };
                *angle *= kept + (1.0 - kept) / factor;
            }
        }
        if let Some(Decay { gamma, scale_base, offset }) = self.decay {
            positive("gamma", gamma)?;
            positive("scale_base", scale_base)?;
            if !offset.is_finite() {
                return Err(Error::invalid("exponent_offset", "finite", offset));
            }
            let decay = |pair: usize| (((2 * pair) as f64 / width as f64 + gamma) / (1.0 + gamma)).log2() / scale_base;
            (pairs.decays, pairs.offset) = ((0..width / 2).map(decay).collect(), offset);
        }
        Ok(pairs)
    }
}
