//! Rotary position embeddings.

use fbgemm_core::{Error, Result};
use std::f64::consts::TAU;

/// How queries and keys are rotated for their position.
///
/// Elements `2i` and `2i + 1` of a head are a pair, which is rotated by `position * theta^(-2i / head_dim)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(alias = "RoPE", alias = "rotary")]
#[must_use]
pub struct Rotation {
    theta: f64,
    scaling: Option<RopeScaling>,
    xpos: Option<Xpos>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct RopeScaling {
    context_len: f64,
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Xpos {
    gamma: f64,
    scale_base: f64,
    offset: f64,
}

/// A rotation for one head dim, with an entry for each pair of elements.
pub(super) struct RopeTable {
    /// In radians per position.
    pub frequencies: Vec<f64>,
    /// A query's pair is multiplied by `2^(decay * (position - offset))`, and a key's divided. Empty without xPos.
    pub decays: Vec<f64>,
    pub offset: f64,
}

impl Rotation {
    /// RoPE with this base, which is 10,000 in many models.
    pub fn new(theta: f64) -> Self {
        Self { theta, scaling: None, xpos: None }
    }

    /// RoPE scaling as in Llama 3.1, for a model that was trained on `context` positions. A pair that makes fewer than
    /// `turns.0` whole turns in those is slowed by `factor`, one with more than `turns.1` is not, and the rest in part.
    /// Llama calls the two `low_freq_factor` and `high_freq_factor`.
    #[doc(alias = "rope_scaling")]
    pub fn with_stretch(self, context: usize, factor: f64, turns: (f64, f64)) -> Self {
        let (low_freq_factor, high_freq_factor) = turns;
        let scaling = RopeScaling { context_len: context as f64, factor, low_freq_factor, high_freq_factor };
        Self { scaling: Some(scaling), ..self }
    }

    /// xPos: also multiplies a query's pair `i`, and divides a key's, by
    /// `((2i / head_dim + gamma) / (1 + gamma)) ^ ((position - offset) / scale_base)`.
    #[doc(alias = "xpos")]
    pub fn with_decay(self, gamma: f64, scale_base: f64, offset: f64) -> Self {
        Self { xpos: Some(Xpos { gamma, scale_base, offset }), ..self }
    }

    pub(super) fn table(&self, head_dim: usize) -> Result<RopeTable> {
        check_positive("theta", self.theta)?;
        let ratio = self.theta.powf(-2.0 / head_dim as f64);
        let frequencies = std::iter::successors(Some(1.0), |frequency| Some(frequency * ratio)).take(head_dim / 2);
        let mut table = RopeTable { frequencies: frequencies.collect(), decays: Vec::new(), offset: 0.0 };
        if let Some(scaling) = self.scaling {
            scaling.apply(&mut table.frequencies)?;
        }
        if let Some(xpos) = self.xpos {
            table.decays = xpos.decays(head_dim)?;
            table.offset = xpos.offset;
        }
        Ok(table)
    }
}

impl RopeScaling {
    fn apply(self, frequencies: &mut [f64]) -> Result<()> {
        let Self { context_len, factor, low_freq_factor: low, high_freq_factor: high } = self;
        check_positive("scaling_factor", factor)?;
        check_positive("lo_freq_factor", low)?;
        if !(low..f64::INFINITY).contains(&high) {
            return Err(Error::invalid("hi_freq_factor", format_args!("finite and at least {low}"), high));
        }
        for frequency in frequencies {
            let turns = context_len * *frequency / TAU;
            let unscaled = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
            *frequency *= unscaled + (1.0 - unscaled) / factor;
        }
        Ok(())
    }
}

impl Xpos {
    fn decays(self, head_dim: usize) -> Result<Vec<f64>> {
        let Self { gamma, scale_base, offset } = self;
        check_positive("gamma", gamma)?;
        check_positive("scale_base", scale_base)?;
        if !offset.is_finite() {
            return Err(Error::invalid("exponent_offset", "finite", offset));
        }
        let decay = |pair: usize| (((2 * pair) as f64 / head_dim as f64 + gamma) / (1.0 + gamma)).log2() / scale_base;
        Ok((0..head_dim / 2).map(decay).collect())
    }
}

fn check_positive(name: &str, value: f64) -> Result<()> {
    if value.is_normal() && value > 0.0 { Ok(()) } else { Err(Error::invalid(name, "finite and above 0", value)) }
}
