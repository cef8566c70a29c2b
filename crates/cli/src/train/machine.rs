//! A factorization machine whose parameters are embedding rows.
//!
//! Each feature has a table. A row is one linear weight followed by factors, and a bag is the mean of its rows. The
//! logit is a fixed bias, plus the linear weights, plus the dot product of the factors of every pair of features.
//! Lookups and updates run on the chosen device; this small head runs on the host.

use crate::clicks::ClickLog;
use fbgemm::tbe::{Algorithm, Attachments, Batch, EmbeddingBags, Optimizer, Plan, Pooling};
use fbgemm::{Context, Result, Tensor, View};
use std::path::Path;

const DIM: usize = 16;
const LEARNING_RATE: f32 = 0.2;
const INIT_RANGE: f32 = 0.02;
/// The L2 penalty on a row's factors, for each sample that uses it.
const PENALTY: f32 = 0.01;

pub struct Machine {
    bags: EmbeddingBags,
    bias: f32,
}

/// Fails if the device cannot run kernels, as when its compiler is missing.
pub fn probe(context: &Context) -> Result<()> {
    let bags = EmbeddingBags::builder(Plan::builder().table(1, DIM).build()?).build(context)?;
    bags.lookup(&Batch::new(&context.copy(&[0i32])?, &context.copy(&[0i32, 1])?)).and_then(|_| context.check())
}

impl Machine {
    /// `base_rate` is the share of positive labels.
    pub fn new(context: &Context, log: &ClickLog, base_rate: f32) -> Result<Self> {
        let plan = log.features.iter().fold(Plan::builder(), |plan, feature| plan.table(feature.category_count(), DIM));
        let mut optimizer = Optimizer::new(Algorithm::RowwiseAdagrad);
        // A large eps keeps a rare category's first few gradients from moving it a whole step.
        optimizer.eps = 0.1;
        let builder = EmbeddingBags::builder(plan.pooling(Pooling::Mean).build()?).optimizer(optimizer);
        let bags = builder.learning_rate(LEARNING_RATE).init_range(INIT_RANGE).build(context)?;
        Ok(Self { bags, bias: (base_rate / (1.0 - base_rate)).ln() })
    }

    fn inputs(&self, log: &ClickLog, rows: &[usize]) -> Result<(Tensor, Tensor)> {
        let (mut indices, mut offsets) = (Vec::new(), vec![0]);
        for bag in log.features.iter().flat_map(|feature| rows.iter().map(|&row| feature.bag(row))) {
            indices.extend_from_slice(bag);
            offsets.push(indices.len() as i64);
        }
        Ok((self.bags.context().copy(&indices)?, self.bags.context().copy(&offsets)?))
    }

    /// One sample's logit, and the sum of its pooled rows.
    fn logit(&self, sample: &[f32]) -> (f32, [f32; DIM]) {
        let (mut sum, mut squares) = ([0.0; DIM], 0.0);
        for row in sample.chunks(DIM) {
            sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
            squares += row[1..].iter().map(|factor| factor * factor).sum::<f32>();
        }
        (self.bias + sum[0] + (sum[1..].iter().map(|factor| factor * factor).sum::<f32>() - squares) / 2.0, sum)
    }

    pub fn logits(&self, log: &ClickLog, rows: &[usize]) -> Result<Vec<f32>> {
        let (indices, offsets) = self.inputs(log, rows)?;
        let pooled = self.bags.context().to_vec::<f32>(&self.bags.lookup(&Batch::new(&indices, &offsets))?)?;
        Ok(pooled.chunks(self.bags.plan().output_width()).map(|sample| self.logit(sample).0).collect())
    }

    /// One step on the summed log loss of these rows.
    pub fn train(&mut self, log: &ClickLog, rows: &[usize]) -> Result<()> {
        let (indices, offsets) = self.inputs(log, rows)?;
        let (output, saved) = self.bags.forward(&Batch::new(&indices, &offsets))?;
        // Each pooled value is replaced by its gradient.
        let mut values = self.bags.context().to_vec::<f32>(&output)?;
        for (sample, &row) in values.chunks_mut(self.bags.plan().output_width()).zip(rows) {
            let (logit, sum) = self.logit(sample);
            let error = 1.0 / (1.0 + (-logit).exp()) - f32::from(log.labels[row]);
            for pooled in sample.chunks_mut(DIM) {
                pooled[0] = error;
                pooled
                    .iter_mut()
                    .zip(sum)
                    .skip(1)
                    .for_each(|(factor, sum)| *factor = error * (sum - *factor) + PENALTY * *factor);
            }
        }
        let gradient = self.bags.context().copy(View::from(&values).reshape(output.shape())?)?;
        self.bags.backward(&saved, &gradient)
    }

    /// Saves the tables with all that scoring needs. `docs/checkpoints.md` describes the attachments.
    pub fn save(&self, path: &Path, log: &ClickLog, positive_from: Option<f64>) -> Result<()> {
        let features: Vec<_> = log.features.iter().map(|feature| &feature.name).collect();
        let model = serde_json::json!({
            "kind": "factorization_machine", "version": 1, "bias": self.bias,
            "features": features, "label": log.label_name, "positive_from": positive_from,
        });
        let mut attachments = Attachments::from([("model".to_owned(), model.to_string().into_bytes())]);
        attachments.extend(
            log.features.iter().enumerate().map(|(t, feature)| (format!("vocabulary.{t}"), feature.vocabulary())),
        );
        self.bags.save_with(path, &attachments)
    }
}
