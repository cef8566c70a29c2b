//! A factorization machine whose parameters are embedding rows, and how a checkpoint holds it.
//!
//! Each feature has a table. A row is one linear weight followed by factors, and a bag is the mean of its rows. The
//! logit is a fixed bias, plus the linear weights, plus the dot product of the factors of every pair of features.
//! `docs/checkpoints.md` describes the attachments.

use crate::clicks::{ClickLog, categories};
use anyhow::{Context, Result, ensure};
use fbgemm::DType;
use fbgemm::inference::{Attachments, Plan, Pooling};
use serde_json::Value;
use std::collections::HashMap;

pub const DIM: usize = 16;
const KIND: &str = "factorization_machine";
const VERSION: u64 = 1;

/// The model's result for one sample.
pub struct Prediction {
    pub logit: f32,
    /// The sum of the sample's pooled rows.
    pub sum: [f32; DIM],
}

pub fn predict(bias: f32, sample: &[f32]) -> Prediction {
    let mut sum = [0.0; DIM];
    let mut squares = 0.0;
    for row in sample.chunks(DIM) {
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        squares += row[1..].iter().map(|factor| factor * factor).sum::<f32>();
    }
    let interactions = (sum[1..].iter().map(|factor| factor * factor).sum::<f32>() - squares) / 2.0;
    Prediction { logit: bias + sum[0] + interactions, sum }
}

pub fn probability(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// All that scoring needs beside the tables.
pub fn attachments(bias: f32, log: &ClickLog, positive_from: Option<f64>) -> Attachments {
    let features: Vec<_> = log.features.iter().map(|feature| &feature.name).collect();
    let model = serde_json::json!({
        "kind": KIND, "version": VERSION, "bias": bias,
        "features": features, "label": log.label_name, "positive_from": positive_from,
    });
    let vocabularies =
        log.features.iter().enumerate().map(|(t, feature)| (format!("vocabulary.{t}"), feature.vocabulary()));
    vocabularies.chain([("model".to_owned(), model.to_string().into_bytes())]).collect()
}

/// What those attachments say.
pub struct Saved<'a> {
    pub bias: f32,
    pub label: String,
    pub features: Vec<String>,
    /// The row of each category, by feature.
    pub rows: Vec<HashMap<&'a [u8], i64>>,
}

impl<'a> Saved<'a> {
    pub fn read(attachments: &'a Attachments, plan: &Plan) -> Result<Self> {
        let model = attachments.get("model").and_then(|text| serde_json::from_slice::<Value>(text).ok());
        let model =
            model.filter(|model| model["kind"] == KIND).context("this checkpoint is not a model of `fbgemm train`")?;
        let version = &model["version"];
        ensure!(
            version == VERSION,
            "the model has version {version}, and this release reads {VERSION}: upgrade fbgemm-rs"
        );
        Self::checked(&model, attachments, plan)
            .context("the model is damaged: its description does not fit its tables")
    }

    fn checked(model: &Value, attachments: &'a Attachments, plan: &Plan) -> Option<Self> {
        let features: Vec<String> = serde_json::from_value(model["features"].clone()).ok()?;
        let vocabulary = |(t, table): (usize, &fbgemm::inference::Table)| {
            let rows: HashMap<_, _> = categories(attachments.get(&format!("vocabulary.{t}"))?).zip(0..).collect();
            (rows.len() == table.rows && table.dim == DIM).then_some(rows)
        };
        let rows: Vec<_> = plan.tables().iter().enumerate().map(vocabulary).collect::<Option<_>>()?;
        let fits = rows.len() == features.len()
            && plan.feature_count() == features.len()
            && plan.pooling() == Pooling::Mean
            && plan.output_dtype() == DType::F32;
        fits.then_some(Self {
            bias: model["bias"].as_f64()? as f32,
            label: model["label"].as_str()?.to_owned(),
            features,
            rows,
        })
    }
}
