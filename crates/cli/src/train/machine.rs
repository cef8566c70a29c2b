//! Trains the [model](crate::model). Lookups and updates run on the chosen device; its small head runs on the host.
//!
//! The optimizer has one learning rate, and the parts of the model need several. So the head multiplies each pooled
//! value by a scale, which [`Machine::finish`] moves into the tables.

use super::examples::Example;
use super::slopes::Slope;
use crate::encoding::{Bags, Encoding};
use crate::model::{self, Model};
use fbgemm::tbe::{self, Algorithm, Batch, EmbeddingBags, Plan, Pooling};
use fbgemm::{Context, Result, Tensor, View};

/// Factors start within this range, over the root of the count of features.
const INIT_RANGE: f32 = 0.03;
/// The L2 penalty on factors for each sample that uses them, times the root of the count of other features.
const PENALTY: f32 = 0.01;
/// How much faster buckets learn than categories. They are few, so they overfit late.
const BUCKET_SCALE: f32 = 4.0;
/// How much faster factors learn than linear weights, unless the optimizer evens that out. They start near a saddle.
const FACTOR_SCALE: f32 = 2.5;
/// Adagrad's `eps` for a whole row. A large one keeps a rare category's first gradients from moving it a whole step.
const LINEAR_EPS: f32 = 4.0;
const FACTOR_EPS: f32 = 1.0;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Optimizer {
    #[value(alias = "rowwise_adagrad", alias = "exact_row_wise_adagrad")]
    RowwiseAdagrad,
    #[value(alias = "exact_adagrad")]
    Adagrad,
    Adam,
    #[value(alias = "exact_sgd")]
    Sgd,
}

impl Optimizer {
    /// Every feature moves a sample's logit, so more of them need smaller steps.
    pub fn default_rate(self, features: usize) -> f32 {
        let root = (features as f32).sqrt();
        match self {
            Self::RowwiseAdagrad | Self::Adagrad => 0.4 / root,
            Self::Adam => 0.02 / root,
            Self::Sgd => 0.05 / root,
        }
    }

    /// A batch's gradients are summed, and plain SGD does not scale that sum down.
    pub fn batch_size(self, rows: usize) -> usize {
        (rows / 256).clamp(16, if self == Self::Sgd { 32 } else { 4096 })
    }
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub optimizer: Optimizer,
    pub learning_rate: f32,
    pub dim: usize,
    /// Otherwise the factors are zero, and the model is logistic regression.
    pub has_factors: bool,
    pub seed: u64,
}

pub struct Machine<'a> {
    model: &'a Model,
    /// It starts as the model's, and no step changes it.
    pub bias: f32,
    bags: EmbeddingBags,
    dim: usize,
    penalty: f32,
    /// One for each pooled value of a sample.
    scales: Vec<f32>,
    pending: Bags,
    /// One for each table. Only those of buckets leave zero.
    slopes: Vec<Slope>,
    /// The slopes' inputs for each sample of the last batch.
    trends: Vec<f32>,
}

impl<'a> Machine<'a> {
    pub fn new(context: &Context, model: &'a Model, settings: Settings) -> Result<Self> {
        let Settings { dim, has_factors, .. } = settings;
        // Row-wise Adagrad divides by a row's mean square. This makes that the sum, so that `dim` changes no step.
        let (algorithm, unit, factor_scale) = match settings.optimizer {
            Optimizer::RowwiseAdagrad => (Algorithm::RowwiseAdagrad, (dim as f32).sqrt().recip(), FACTOR_SCALE),
            Optimizer::Adagrad => (Algorithm::Adagrad, 1.0, 1.0),
            Optimizer::Adam => (Algorithm::Adam, 1.0, 1.0),
            Optimizer::Sgd => (Algorithm::Sgd, 1.0, FACTOR_SCALE),
        };
        let mut optimizer = tbe::Optimizer::new(algorithm);
        if algorithm != Algorithm::Adam {
            optimizer.eps = unit * if has_factors { FACTOR_EPS } else { LINEAR_EPS };
        }
        let mut scales = Vec::new();
        for table in &model.tables {
            let is_scaled = matches!(table.encoding, Encoding::Buckets(_)) && algorithm != Algorithm::Sgd;
            scales.push(if is_scaled { unit * BUCKET_SCALE } else { unit });
            scales.extend(std::iter::repeat_n(unit * factor_scale, dim - 1));
        }
        let features = model.schema.features.len() as f32;
        let range = if has_factors { INIT_RANGE / features.sqrt() / (unit * factor_scale) } else { 0.0 };
        let plan = model.tables.iter().fold(Plan::builder(), |plan, table| plan.table(table.rows(), dim));
        let bags = EmbeddingBags::builder(plan.pooling(Pooling::Mean).build()?)
            .optimizer(optimizer)
            .learning_rate(settings.learning_rate)
            .init_uniform(-range, range)
            .seed(settings.seed)
            .build(context)?;
        let penalty = PENALTY * (features - 1.0).max(1.0).sqrt();
        // Slopes learn by Adagrad under any optimizer.
        let to_adagrad = Optimizer::Adagrad.default_rate(1) / settings.optimizer.default_rate(1);
        let slope_rate = to_adagrad * settings.learning_rate;
        let slopes = model.tables.iter().map(|_| Slope::new(slope_rate)).collect();
        let pending = Bags::new(model.tables.len());
        Ok(Self { model, bias: model.bias, bags, dim, penalty, scales, pending, slopes, trends: Vec::new() })
    }

    fn inputs(&mut self, examples: &[Example<'_>]) -> Result<(Tensor, Tensor)> {
        self.trends.clear();
        for example in examples {
            let mut words = example.bags.iter().copied();
            for (t, table) in self.model.tables.iter().enumerate() {
                let first = words.next().unwrap_or_default();
                self.trends.push(match &table.encoding {
                    Encoding::Buckets(buckets) if first != buckets.missing() => buckets.standardized(first as f32),
                    _ => 0.0,
                });
                self.pending.push(t, |bag| match &table.encoding {
                    Encoding::Buckets(buckets) => bag.extend(buckets.bag(first)),
                    Encoding::Categories(_) => bag.extend(words.by_ref().take(first as usize)),
                });
            }
        }
        let (indices, offsets) = self.pending.take();
        Ok((self.bags.context().copy(&indices)?, self.bags.context().copy(&offsets)?))
    }

    fn scaled(&self, pooled: View<'_>, scales: &[f32]) -> Result<Vec<f32>> {
        let mut values = self.bags.context().to_vec::<f32>(pooled)?;
        for row in values.chunks_mut(scales.len()) {
            row.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale);
        }
        Ok(values)
    }

    /// The pooled values of the last batch, with the slopes' parts in the linear weights.
    fn pooled(&self, output: View<'_>) -> Result<Vec<f32>> {
        let mut values = self.scaled(output, &self.scales)?;
        for ((row, &input), slope) in values.chunks_mut(self.dim).zip(&self.trends).zip(self.slopes.iter().cycle()) {
            row[0] += slope.logit(input);
        }
        Ok(values)
    }

    pub fn logits(&mut self, examples: &[Example<'_>]) -> Result<Vec<f32>> {
        let (indices, offsets) = self.inputs(examples)?;
        let values = self.pooled(self.bags.lookup(&Batch::new(&indices, &offsets))?.view())?;
        let mut sum = vec![0.0; self.dim];
        Ok(values.chunks(self.scales.len()).map(|sample| model::logit(self.bias, sample, &mut sum)).collect())
    }

    /// One step on the summed log loss of these rows.
    pub fn train(&mut self, examples: &[Example<'_>]) -> Result<()> {
        let (indices, offsets) = self.inputs(examples)?;
        let (output, saved) = self.bags.forward(&Batch::new(&indices, &offsets))?;
        // Each pooled value is replaced by its gradient.
        let mut values = self.pooled(output.view())?;
        let mut sum = vec![0.0; self.dim];
        let trends = self.trends.chunks(self.slopes.len());
        for ((sample, example), trends) in values.chunks_mut(self.scales.len()).zip(examples).zip(trends) {
            let logit = model::logit(self.bias, sample, &mut sum);
            let error = model::probability(logit) - f32::from(example.label);
            self.slopes.iter_mut().zip(trends).for_each(|(slope, &input)| slope.accumulate(input, error));
            for (pooled, table) in sample.chunks_mut(self.dim).zip(&self.model.tables) {
                // The mean would give each row of a window only its share of the gradient.
                let rows = match &table.encoding {
                    Encoding::Buckets(buckets) if self.bags.optimizer().algorithm != Algorithm::Sgd => {
                        f32::from(buckets.window)
                    }
                    _ => 1.0,
                };
                pooled[0] = rows * error;
                for (factor, sum) in pooled[1..].iter_mut().zip(&sum[1..]) {
                    *factor = rows * (error * (sum - *factor) + self.penalty * *factor);
                }
            }
        }
        self.slopes.iter_mut().for_each(Slope::step);
        let gradient = self.bags.context().copy(View::from(&values).reshape(output.shape())?)?;
        self.bags.backward(&saved, &gradient)
    }

    /// Moves the scales and the slopes into the tables, which are then the model's.
    pub fn finish(mut self) -> Result<EmbeddingBags> {
        let context = self.bags.context().clone();
        for (t, scales) in self.scales.chunks(self.dim).enumerate() {
            let mut values = self.scaled(self.bags.table(t)?, scales)?;
            if let Encoding::Buckets(buckets) = &self.model.tables[t].encoding {
                self.slopes[t].add_to(buckets, &mut values, self.dim);
            }
            let table = self.bags.table_mut(t)?;
            context.copy_into(View::from(&values).reshape(&[values.len() / self.dim, self.dim])?, table)?;
        }
        Ok(self.bags)
    }
}
