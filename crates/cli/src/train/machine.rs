//! Trains the [model](crate::model). Lookups and updates run on the chosen device; its small head runs on the host.

use crate::clicks::ClickLog;
use crate::model::{self, DIM, Prediction};
use fbgemm::tbe::{Algorithm, Batch, EmbeddingBags, Optimizer, Plan, Pooling};
use fbgemm::{Context, Result, Tensor, View};
use std::path::Path;

const LEARNING_RATE: f32 = 0.2;
const INIT_RANGE: f32 = 0.02;
/// The L2 penalty on a row's factors, for each sample that uses it.
const PENALTY: f32 = 0.01;

pub struct Machine {
    bags: EmbeddingBags,
    bias: f32,
}

impl Machine {
    /// `base_rate` is the share of positive labels.
    pub fn new(context: &Context, log: &ClickLog, base_rate: f32) -> Result<Self> {
        let plan = log.features.iter().fold(Plan::builder(), |plan, feature| plan.table(feature.category_count(), DIM));
        let mut optimizer = Optimizer::new(Algorithm::RowwiseAdagrad);
        // A large eps keeps a rare category's first few gradients from moving it a whole step.
        optimizer.eps = 0.1;
        let builder = EmbeddingBags::builder(plan.pooling(Pooling::Mean).build()?).optimizer(optimizer);
        let bags = builder.learning_rate(LEARNING_RATE).init_uniform(-INIT_RANGE, INIT_RANGE).build(context)?;
        Ok(Self { bags, bias: (base_rate / (1.0 - base_rate)).ln() })
    }

    fn inputs(&self, log: &ClickLog, rows: &[usize]) -> Result<(Tensor, Tensor)> {
        let mut indices = Vec::new();
        let mut offsets = vec![0];
        for bag in log.features.iter().flat_map(|feature| rows.iter().map(|&row| feature.bag(row))) {
            indices.extend_from_slice(bag);
            offsets.push(indices.len() as i64);
        }
        Ok((self.bags.context().copy(&indices)?, self.bags.context().copy(&offsets)?))
    }

    pub fn logits(&self, log: &ClickLog, rows: &[usize]) -> Result<Vec<f32>> {
        let (indices, offsets) = self.inputs(log, rows)?;
        let pooled = self.bags.context().to_vec::<f32>(&self.bags.lookup(&Batch::new(&indices, &offsets))?)?;
        Ok(pooled
            .chunks(self.bags.plan().output_width())
            .map(|sample| model::predict(self.bias, sample).logit)
            .collect())
    }

    /// One step on the summed log loss of these rows.
    pub fn train(&mut self, log: &ClickLog, rows: &[usize]) -> Result<()> {
        let (indices, offsets) = self.inputs(log, rows)?;
        let (output, saved) = self.bags.forward(&Batch::new(&indices, &offsets))?;
        // Each pooled value is replaced by its gradient.
        let mut values = self.bags.context().to_vec::<f32>(&output)?;
        for (sample, &row) in values.chunks_mut(self.bags.plan().output_width()).zip(rows) {
            let Prediction { logit, sum } = model::predict(self.bias, sample);
            let error = model::probability(logit) - f32::from(log.labels[row]);
            for pooled in sample.chunks_mut(DIM) {
                pooled[0] = error;
                for (factor, sum) in pooled.iter_mut().zip(sum).skip(1) {
                    *factor = error * (sum - *factor) + PENALTY * *factor;
                }
            }
        }
        let gradient = self.bags.context().copy(View::from(&values).reshape(output.shape())?)?;
        self.bags.backward(&saved, &gradient)
    }

    /// Saves the tables with all that scoring needs.
    pub fn save(&self, path: &Path, log: &ClickLog, positive_from: Option<f64>) -> Result<()> {
        self.bags.save_with(path, &model::attachments(self.bias, log, positive_from))
    }
}
