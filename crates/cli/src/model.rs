//! A factorization machine whose parameters are embedding rows, and how a checkpoint holds it.
//!
//! A row is one linear weight followed by factors, and a bag is the mean of its rows. The logit is a bias, plus
//! the linear weights, plus the dot product of the factors of every pair of tables. `docs/checkpoints.md` describes the
//! attachments.

use crate::clicks::Schema;
use crate::encoding::{Buckets, Encoding, Table, Vocabulary};
use anyhow::{Context, Result, ensure};
use fbgemm::DType;
use fbgemm::inference::{Attachments, Plan, Pooling};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const KIND: &str = "factorization_machine";
const VERSION: u64 = 2;

/// The logit of a sample's pooled rows. `sum` is as long as a row, and gets their sum.
pub fn logit(bias: f32, sample: &[f32], sum: &mut [f32]) -> f32 {
    sum.fill(0.0);
    let mut squares = 0.0;
    for row in sample.chunks(sum.len()) {
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        squares += row[1..].iter().map(|factor| factor * factor).sum::<f32>();
    }
    let interactions = (sum[1..].iter().map(|factor| factor * factor).sum::<f32>() - squares) / 2.0;
    bias + sum[0] + interactions
}

pub fn probability(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// All that scoring needs beside the weights.
pub struct Model {
    pub bias: f32,
    pub schema: Schema,
    pub tables: Vec<Table>,
}

/// The attachment `model`.
#[derive(Serialize, Deserialize)]
struct Description {
    kind: String,
    version: u64,
    bias: f32,
    #[serde(flatten)]
    schema: Schema,
    /// Version 1 has a table of categories for each feature.
    tables: Option<Vec<TableDescription>>,
}

#[derive(Serialize, Deserialize)]
struct TableDescription {
    feature: usize,
    buckets: Option<Buckets>,
}

impl Model {
    pub fn attachments(&self) -> Result<Attachments> {
        let mut attachments = Attachments::new();
        let mut tables = Vec::new();
        for (t, Table { feature, encoding }) in self.tables.iter().enumerate() {
            let buckets = match encoding {
                Encoding::Buckets(buckets) => Some(buckets.clone()),
                Encoding::Categories(vocabulary) => {
                    attachments.insert(format!("vocabulary.{t}"), vocabulary.to_bytes());
                    None
                }
            };
            tables.push(TableDescription { feature: *feature, buckets });
        }
        let description = Description {
            kind: KIND.to_owned(),
            version: VERSION,
            bias: self.bias,
            schema: self.schema.clone(),
            tables: Some(tables),
        };
        attachments.insert("model".to_owned(), serde_json::to_vec(&description)?);
        Ok(attachments)
    }

    pub fn read(attachments: &Attachments, plan: &Plan) -> Result<Self> {
        let model = attachments.get("model").and_then(|text| serde_json::from_slice::<Value>(text).ok());
        let model =
            model.filter(|model| model["kind"] == KIND).context("this checkpoint is not a model of `fbgemm train`")?;
        let version = &model["version"];
        ensure!(
            (1..=VERSION).any(|known| version == known),
            "the model has version {version}, and this release reads up to {VERSION}: upgrade fbgemm-rs"
        );
        ensure!(
            plan.pooling() == Pooling::Mean,
            "the model was trained on the means of its bags: quantize it without --pooling"
        );
        Self::checked(model, attachments, plan).context("the model is damaged: its description does not fit its tables")
    }

    fn checked(model: Value, attachments: &Attachments, plan: &Plan) -> Option<Self> {
        let Description { version, bias, schema, tables, .. } = serde_json::from_value(model).ok()?;
        let described = match version {
            1 => (0..schema.features.len()).map(|feature| TableDescription { feature, buckets: None }).collect(),
            _ => tables?,
        };
        let mut tables = Vec::new();
        for (t, TableDescription { feature, buckets }) in described.into_iter().enumerate() {
            let encoding = match buckets {
                Some(buckets) => Encoding::Buckets(buckets),
                None => {
                    let mut vocabulary = Vocabulary::from_bytes(attachments.get(&format!("vocabulary.{t}"))?)?;
                    vocabulary.is_canonical = version > 1;
                    Encoding::Categories(vocabulary)
                }
            };
            tables.push(Table { feature, encoding });
        }
        let dim = plan.tables().first().map(|table| table.dim).filter(|&dim| dim > 0)?;
        let fits = tables.iter().map(|table| (table.rows(), dim)).eq(plan.tables().iter().map(|t| (t.rows, t.dim)))
            && tables.iter().all(|table| table.feature < schema.features.len())
            && plan.feature_count() == tables.len()
            && plan.output_dtype() == DType::F32;
        fits.then_some(Self { bias, schema, tables })
    }
}
