//! The optimizers and their settings. `docs/optimizers.md` has the formulas.

use crate::Slot;
use fbgemm_core::internal::validate;
use fbgemm_core::{DType, Error, Result};
use serde::{Deserialize, Serialize};

/// An optimizer's formula.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[doc(alias = "OptimType")]
pub enum Algorithm {
    /// Plain gradient descent, without momentum or weight decay.
    #[default]
    Sgd,
    /// Adagrad with a sum of squares per element, without weight decay.
    Adagrad,
    /// Adagrad with one sum of squares per row.
    RowwiseAdagrad,
    /// Adam with decoupled weight decay.
    Adam,
    /// Adam with one second moment per row.
    PartialRowwiseAdam,
    /// Adam's step, scaled per row by the ratio of the row's norm to the step's.
    Lamb,
    /// LAMB with one second moment per row.
    PartialRowwiseLamb,
    /// Momentum with a learning rate per row, from the ratio of the row's norm to its gradient's.
    LarsSgd,
    /// RMSprop with one mean square per row, and a decay that grows with the steps since the row's last.
    #[doc(alias = "ROWWISE_RMSPROP_AR")]
    RowwiseRmsprop,
}

/// How row-wise Adagrad applies its weight decay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[serde(rename_all = "snake_case")]
#[repr(u32)]
#[non_exhaustive]
pub enum WeightDecayMode {
    /// Not at all.
    #[default]
    None = 0,
    /// As a part of the gradient.
    L2 = 1,
    /// Apart from the gradient and its sum of squares.
    Decoupled = 2,
    /// Decoupled, with a learning rate that grows with the row's count. It needs a [`Counter`].
    AdagradW = 3,
}

/// How a [`Counter`] changes the learning rate of rows whose count is above its tail threshold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[serde(rename_all = "snake_case")]
#[repr(u32)]
#[non_exhaustive]
#[doc(alias = "LearningRateMode")]
pub enum RateMode {
    /// Not at all.
    #[default]
    Equal = 0,
    /// Rarer rows learn up to ten times faster.
    FavorRare = 1,
    /// Rarer rows learn up to ten times slower.
    FavorFrequent = 2,
    /// The count takes the place of the sum of squares.
    CountOnly = 3,
}

/// Row-wise Adagrad whose decay and learning rate depend on how often each row is updated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[doc(alias = "CounterBasedRegularizationDefinition")]
pub struct Counter {
    /// The steps in which a count halves. At 0 the count is always 1, and below 0 it never falls.
    pub half_life: i64,
    /// Counts have no effect up to and including this step.
    pub adjustment_step: i64,
    /// The exponent, or bound, in the formulas of the learning rate.
    pub adjustment_bound: f32,
    /// How counts change the learning rate.
    pub rate_mode: RateMode,
    /// The count above which the rate mode applies.
    pub tail_threshold: f32,
    /// Whether the threshold is a fraction of the largest count.
    pub tail_is_ratio: bool,
    /// The steps between two searches for the largest count, or 0 for no search.
    pub refresh_interval: u64,
}

impl Default for Counter {
    fn default() -> Self {
        Self {
            half_life: -1,
            adjustment_step: -1,
            adjustment_bound: 1.0,
            rate_mode: RateMode::Equal,
            tail_threshold: 0.0,
            tail_is_ratio: false,
            refresh_interval: 1000,
        }
    }
}

/// Row-wise Adagrad that limits a gradient's norm by the row's norm and its count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CowClip {
    /// As in [`Counter::half_life`].
    pub half_life: i64,
    /// The limit per count, as a multiple of the row's norm.
    pub coefficient: f32,
    /// The least limit per count.
    pub lower_bound: f32,
}

/// Decoupled weight decay that also covers the steps in which a row was not touched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[doc(alias = "GlobalWeightDecayDefinition")]
pub struct GlobalDecay {
    /// The first step at which it applies.
    pub start_step: i64,
    /// The least factor for the missed steps.
    pub lower_bound: f32,
}

/// Keeps a moving average of the first half of each row in its second half.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[doc(alias = "ema")]
pub struct MovingAverage {
    /// The steps between two moves.
    pub interval: u64,
    /// The first step at which it can move.
    pub start_step: i64,
    /// The fraction of the way that the second half moves.
    pub coefficient: f32,
}

impl Default for MovingAverage {
    fn default() -> Self {
        Self { interval: 10, start_step: 0, coefficient: 0.6 }
    }
}

/// Keeps a moving average of the tables in [`Slot::Momentum2`], and now and then replaces the tables with it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[doc(alias = "EnsembleModeDefinition")]
pub struct Ensemble {
    /// The steps between two moves of the average.
    pub average_interval: u64,
    /// The steps between two replacements.
    pub swap_interval: u64,
    /// Up to and including this step, a move makes the average equal to the tables.
    pub start_step: i64,
    /// The share of the average that a move keeps.
    pub coefficient: f32,
    /// Whether the average is zeroed at the end of each step that moves it. A replacement then scales the tables.
    pub resets: bool,
}

impl Default for Ensemble {
    fn default() -> Self {
        Self { average_interval: 10_000, swap_interval: 10_000, start_step: 0, coefficient: 0.6, resets: false }
    }
}

/// The settings of [`Algorithm::RowwiseRmsprop`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rmsprop {
    /// The decay of the mean square. The default is 0.99.
    #[doc(alias = "ema_beta")]
    pub beta: f32,
    /// An update shrinks a row by this times the learning rate, for each step since its last. The default is 0.
    #[doc(alias = "ar_alpha")]
    pub alpha: f32,
    /// The least factor that this multiplies a row by. The default is 0.1.
    pub min_shrinkage: f32,
}

impl Default for Rmsprop {
    fn default() -> Self {
        Self { beta: 0.99, alpha: 0.0, min_shrinkage: 0.1 }
    }
}

fn is_f32(dtype: &DType) -> bool {
    *dtype == DType::F32
}

/// An algorithm and its settings. Start from [`Optimizer::new`] and set fields.
///
/// The learning rate is not here: it lives on the device, in [`State`](crate::State), so that a captured graph sees it
/// change. A setting that the algorithm does not have is an error unless it is at its default, apart from the plain
/// numbers from `eps` to `weight_decay`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Optimizer {
    /// The formula.
    pub algorithm: Algorithm,
    /// Added to the square root in the denominator. The default is 1e-8.
    pub eps: f32,
    /// The decay of Adam's and LAMB's first moment. The default is 0.9.
    pub beta1: f32,
    /// The decay of their second moment. The default is 0.999.
    pub beta2: f32,
    /// LARS's momentum. The default is 0.9.
    pub momentum: f32,
    /// LARS's trust coefficient. The default is 0.001.
    pub eta: f32,
    /// The default is 0.
    pub weight_decay: f32,
    /// For row-wise Adagrad.
    pub weight_decay_mode: WeightDecayMode,
    /// For row-wise Adagrad: scales an updated row down to this norm.
    pub max_norm: Option<f32>,
    /// For row-wise Adagrad.
    pub counter: Option<Counter>,
    /// For row-wise Adagrad.
    pub cow_clip: Option<CowClip>,
    /// For row-wise Adagrad with decoupled weight decay.
    pub global_decay: Option<GlobalDecay>,
    /// For row-wise Adagrad.
    pub moving_average: Option<MovingAverage>,
    /// For row-wise Adagrad without a moving average.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ensemble: Option<Ensemble>,
    /// For row-wise RMSprop, which without it has the defaults.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rmsprop: Option<Rmsprop>,
    /// The type of [`Slot::Momentum1`]: F32 (the default) or BF16.
    #[serde(skip_serializing_if = "is_f32")]
    #[doc(alias = "optimizer_state_dtypes")]
    pub momentum1_dtype: DType,
    /// The same for [`Slot::Momentum2`]. An ensemble's may also be F16.
    #[serde(skip_serializing_if = "is_f32")]
    pub momentum2_dtype: DType,
    /// For Adam: corrects the moments by the row's own number of updates instead of the step number.
    pub rowwise_bias_correction: bool,
    /// Clamps each finite element of the output's gradient to plus or minus this.
    pub max_gradient: Option<f32>,
    /// Whether rows and state that are not F32 are rounded at random, so that small updates survive on average. The
    /// default is true.
    pub stochastic_rounding: bool,
}

impl Default for Optimizer {
    fn default() -> Self {
        Self::new(Algorithm::default())
    }
}

impl From<Algorithm> for Optimizer {
    fn from(algorithm: Algorithm) -> Self {
        Self::new(algorithm)
    }
}

impl Optimizer {
    /// An algorithm with default settings.
    pub fn new(algorithm: Algorithm) -> Self {
        Self {
            algorithm,
            eps: 1e-8,
            beta1: 0.9,
            beta2: 0.999,
            momentum: 0.9,
            eta: 0.001,
            weight_decay: 0.0,
            weight_decay_mode: WeightDecayMode::None,
            max_norm: None,
            counter: None,
            cow_clip: None,
            global_decay: None,
            moving_average: None,
            ensemble: None,
            rmsprop: None,
            momentum1_dtype: DType::F32,
            momentum2_dtype: DType::F32,
            rowwise_bias_correction: false,
            max_gradient: None,
            stochastic_rounding: true,
        }
    }

    /// Checks that the settings are in range and go together. Every operator that takes an optimizer does this.
    pub fn check(&self) -> Result<()> {
        self.check_numbers()?;
        let state_types = [DType::F32, DType::BF16];
        validate::one_of("momentum1_dtype", self.momentum1_dtype, &state_types)?;
        let average_types = if self.ensemble.is_some() { validate::FLOATS } else { &state_types };
        validate::one_of("momentum2_dtype", self.momentum2_dtype, average_types)?;
        let rowwise = self.algorithm == Algorithm::RowwiseAdagrad;
        let mode = self.weight_decay_mode;
        let counter = self.counter.is_some();
        let cow_clip = self.cow_clip.is_some();
        let global = self.global_decay.is_some();
        let counts = counter || cow_clip;
        let require = |setting: &str, holds: bool, need: &str| {
            if holds {
                return Ok(());
            }
            let algorithm = self.algorithm;
            let sentence = format_args!(
                "`{setting}` needs {need}, but the optimizer is {algorithm:?} with weight decay mode {mode:?}"
            );
            Err(Error::bad_argument(setting, sentence))
        };
        require("weight_decay_mode", mode == WeightDecayMode::None || rowwise, "row-wise Adagrad")?;
        require("weight_decay_mode", mode != WeightDecayMode::AdagradW || counter, "a counter")?;
        require("max_norm", self.max_norm.is_none() || (rowwise && !counts), "row-wise Adagrad without counts")?;
        require("counter", !counter || rowwise, "row-wise Adagrad")?;
        require("cow_clip", !cow_clip || (rowwise && !counter), "row-wise Adagrad without a counter")?;
        let decoupled = mode == WeightDecayMode::Decoupled;
        require("global_decay", !global || (decoupled && !counts), "decoupled decay without counts")?;
        require("moving_average", self.moving_average.is_none() || rowwise, "row-wise Adagrad")?;
        let plain_rowwise = rowwise && self.moving_average.is_none();
        require("ensemble", self.ensemble.is_none() || plain_rowwise, "row-wise Adagrad without a moving average")?;
        require("rmsprop", self.rmsprop.is_none() || self.algorithm == Algorithm::RowwiseRmsprop, "row-wise RMSprop")?;
        for (setting, slot) in [("momentum1_dtype", Slot::Momentum1), ("momentum2_dtype", Slot::Momentum2)] {
            require(setting, self.slot_dtype(slot) == DType::F32 || self.extent(slot).is_some(), "that slot")?;
        }
        require("rowwise_bias_correction", !self.rowwise_bias_correction || self.algorithm == Algorithm::Adam, "Adam")
    }

    fn check_numbers(&self) -> Result<()> {
        let counter = self.counter.unwrap_or_default();
        let cow_clip = self.cow_clip.unwrap_or_default();
        let average = self.moving_average.unwrap_or_default();
        let ensemble = self.ensemble.unwrap_or_default();
        let rmsprop = self.rmsprop.unwrap_or_default();
        let not_negative = [
            ("eps", self.eps),
            ("momentum", self.momentum),
            ("eta", self.eta),
            ("weight_decay", self.weight_decay),
            ("max_norm", self.max_norm.unwrap_or(0.0)),
            ("max_gradient", self.max_gradient.unwrap_or(0.0)),
            ("counter.adjustment_bound", counter.adjustment_bound),
            ("counter.tail_threshold", counter.tail_threshold),
            ("cow_clip.coefficient", cow_clip.coefficient),
            ("cow_clip.lower_bound", cow_clip.lower_bound),
            ("global_decay.lower_bound", self.global_decay.unwrap_or_default().lower_bound),
            ("moving_average.coefficient", average.coefficient),
            ("ensemble.coefficient", ensemble.coefficient),
            ("rmsprop.alpha", rmsprop.alpha),
            ("rmsprop.min_shrinkage", rmsprop.min_shrinkage),
        ];
        if let Some((name, value)) = not_negative.into_iter().find(|(_, value)| !(0.0..f32::INFINITY).contains(value)) {
            return Err(Error::invalid(name, "finite and not negative", value));
        }
        let betas = [("beta1", self.beta1), ("beta2", self.beta2), ("rmsprop.beta", rmsprop.beta)];
        if let Some((name, beta)) = betas.into_iter().find(|(_, beta)| !(0.0..1.0).contains(beta)) {
            return Err(Error::invalid(name, "at least 0 and below 1", beta));
        }
        let intervals = [
            ("moving_average.interval", average.interval),
            ("ensemble.average_interval", ensemble.average_interval),
            ("ensemble.swap_interval", ensemble.swap_interval),
        ];
        if let Some((name, interval)) = intervals.into_iter().find(|&(_, interval)| interval == 0) {
            return Err(Error::invalid(name, "positive", interval));
        }
        Ok(())
    }

    /// Whether updates depend on the step number, which callers of [`backward`](crate::backward) count with
    /// [`advance`](crate::advance).
    pub fn uses_step(&self) -> bool {
        use Algorithm::*;
        matches!(self.algorithm, Adam | PartialRowwiseAdam | Lamb | PartialRowwiseLamb)
            || self.extent(Slot::PrevIter).is_some()
            || self.averages()
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Optimizer {
    /// Whether it has periodic work on all rows: a moving average or an ensemble.
    pub fn averages(&self) -> bool {
        self.moving_average.is_some() || self.ensemble.is_some()
    }

    /// Whether its updates of tables with this type need rounding noise.
    pub fn rounds_stochastically(&self, table_dtype: DType) -> bool {
        self.stochastic_rounding && (table_dtype != DType::F32 || self.updated_dtypes() != [DType::F32; 2])
    }

    /// The warning that is due if there is a weight decay which the algorithm's formula leaves out.
    pub fn unused_weight_decay(&self) -> Option<String> {
        let advice = match self.algorithm {
            Algorithm::Sgd | Algorithm::Adagrad | Algorithm::RowwiseRmsprop => "has none, as in FBGEMM",
            Algorithm::RowwiseAdagrad if self.weight_decay_mode == WeightDecayMode::None => {
                "applies it only with a `weight_decay_mode`, as in FBGEMM"
            }
            _ => return None,
        };
        let Self { weight_decay, algorithm, .. } = self;
        (*weight_decay != 0.0)
            .then(|| format!("`weight_decay` is {weight_decay} and has no effect: {algorithm:?} {advice}"))
    }

    /// Whether an update's size depends on the step number through the correction of its moments.
    pub fn corrects_by_step(&self) -> bool {
        use Algorithm::*;
        matches!(self.algorithm, Adam | PartialRowwiseAdam | Lamb | PartialRowwiseLamb) && !self.rowwise_bias_correction
    }
}
