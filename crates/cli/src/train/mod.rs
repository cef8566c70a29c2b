//! `fbgemm train`.

mod examples;
mod machine;
mod metrics;
mod search;
mod slopes;
mod survey;
mod tables;
mod trend;

use crate::clicks::{self, Columns};
use crate::device::Choice;
use crate::encoding::Encoding;
use anyhow::{Context, Result, ensure};
use clap::value_parser;
use examples::Part;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use machine::{Optimizer, Settings};
use metrics::Metrics;
use search::{LOOKUP_BATCH, Trainer};
use std::path::PathBuf;
use std::time::Instant;

/// By default a log gets up to `MAX_EPOCHS` passes, and a large one only about this many rows in all.
const TARGET_ROWS: usize = 8_000_000;
const MAX_EPOCHS: usize = 40;

#[derive(clap::Args)]
pub struct Options {
    /// A CSV, TSV, Criteo, MovieLens or Parquet file, which may be gzipped, or - for standard input [default: a generated log]
    file: Option<PathBuf>,
    #[command(flatten)]
    columns: Columns,
    /// The most passes over the rows. Training stops earlier once validation rows gain no more [default: 40, fewer for large logs]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    epochs: Option<u32>,
    /// The width of a table's row: one linear weight, and factors for the rest
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=4096))]
    dim: u16,
    /// The optimizer's step size [default: chosen from the optimizer and the count of features]
    #[arg(long, value_name = "X", value_parser = positive, allow_negative_numbers = true)]
    learning_rate: Option<f32>,
    /// How the tables are updated
    #[arg(long, value_enum, ignore_case = true, default_value_t = Optimizer::RowwiseAdagrad)]
    optimizer: Optimizer,
    /// Fixes the split, the order of the rows and the initial factors
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The most categories of all features together, which bounds memory. The rarest are left out
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(i32).range(1..))]
    max_categories: i32,
    /// Where the embedding tables live
    #[arg(long, value_enum, default_value_t = Choice::Auto)]
    device: Choice,
    /// Save the model as a safetensors file
    #[arg(long, value_name = "PATH")]
    save: Option<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

fn positive(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|rate: &f32| rate.is_finite() && *rate > 0.0).ok_or("it must be a number above 0")
}

#[derive(serde::Serialize)]
struct Report<'a> {
    auc: f64,
    log_loss: f64,
    baseline_log_loss: f64,
    validation_log_loss: f64,
    rows: usize,
    held_out_rows: usize,
    epochs: usize,
    factors: bool,
    learning_rate: f32,
    rows_per_second: f64,
    device: &'a str,
    features: &'a [String],
    bucketed: Vec<&'a str>,
    generated: bool,
}

pub fn run(options: &Options) -> Result<String> {
    let context = options.device.open()?;
    if let Some(directory) =
        options.save.as_ref().and_then(|path| path.parent()).filter(|directory| !directory.as_os_str().is_empty())
    {
        ensure!(directory.is_dir(), "cannot save in {}: there is no such directory", directory.display());
    }
    if options.file.is_none() {
        eprintln!("No file was given, so this trains on a generated click log.");
    }
    let style = ProgressStyle::with_template("{msg}: {human_pos} rows")?;
    let progress = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let mut rng = fastrand::Rng::with_seed(options.seed);
    let file = options.file.as_deref();
    let rows = file.map_or_else(clicks::generate, |path| clicks::open(path, options.columns.key()));
    let (mut model, examples) = rows
        .and_then(|rows| options.columns.log(rows))
        .and_then(|log| survey::read(log, options.max_categories as usize, &mut rng, &progress))
        .with_context(|| file.map_or_else(|| "the generated log".to_owned(), clicks::name_of))?;

    let features = &model.schema.features;
    let training_rows = examples.training_rows;
    let held_out_rows = examples.held_out_rows;
    let max_epochs = options.epochs.map_or((TARGET_ROWS / training_rows).clamp(1, MAX_EPOCHS), |most| most as usize);
    let settings = Settings {
        optimizer: options.optimizer,
        learning_rate: options.learning_rate.unwrap_or_else(|| options.optimizer.default_rate(features.len())),
        dim: options.dim.into(),
        has_factors: true,
        seed: options.seed,
    };
    let mut trainer = Trainer { context: &context, model: &model, examples, rng, progress: &progress, max_epochs };
    let best = trainer.search(settings, options.learning_rate.is_none())?;
    let start = Instant::now();
    let mut machine = trainer.fit(best)?;
    let speed = (best.epochs * training_rows) as f64 / start.elapsed().as_secs_f64();
    progress.finish_and_clear();

    let mut held_out = Metrics::default();
    let mut baseline = Metrics::default();
    trainer.examples.batches(
        |part| part == Part::HeldOut,
        LOOKUP_BATCH,
        &mut trainer.rng,
        |batch| {
            for (row, logit) in batch.iter().zip(machine.logits(batch)?) {
                held_out.add(logit, row.label);
                baseline.add(model.bias, row.label);
            }
            Ok(())
        },
    )?;
    ensure!(held_out.log_loss().is_finite(), "training diverged: lower --learning-rate");
    if held_out.log_loss() >= baseline.log_loss() {
        eprintln!("warning: on the held-out rows, this model predicts no better than the click rate does");
    }
    if let Some(path) = &options.save {
        let bias = machine.bias;
        let bags = machine.finish()?;
        model.bias = bias;
        bags.save_with(path, &model.attachments()?)?;
    }

    let device = context.device().to_string();
    let bucketed = model.tables.iter().filter(|table| matches!(table.encoding, Encoding::Buckets(_)));
    let report = Report {
        auc: held_out.auc(),
        log_loss: held_out.log_loss(),
        baseline_log_loss: baseline.log_loss(),
        validation_log_loss: best.loss,
        rows: training_rows + held_out_rows,
        held_out_rows,
        epochs: best.epochs,
        factors: best.settings.has_factors,
        learning_rate: best.settings.learning_rate,
        rows_per_second: speed.round(),
        device: device.split(':').next().unwrap_or_default(),
        features,
        bucketed: bucketed.map(|table| features[table.feature].as_str()).collect(),
        generated: file.is_none(),
    };
    if options.json {
        return Ok(serde_json::to_string(&report)?);
    }
    let saved = options.save.as_ref().map(|path| format!("\nsaved to         {}", path.display()));
    Ok(report.text(&device) + &saved.unwrap_or_default())
}

impl Report<'_> {
    fn text(&self, device: &str) -> String {
        let kind = if self.factors { "factorization machine" } else { "logistic regression, as factors did not help" };
        let lines = [
            ("rows", format!("{}, of which {} held out", self.rows, self.held_out_rows)),
            ("features", self.features.join(", ")),
            ("in buckets", self.bucketed.join(", ")),
            ("device", device.to_owned()),
            ("model", kind.to_owned()),
            ("epochs", self.epochs.to_string()),
            ("held-out AUC", format!("{:.4}", self.auc)),
            (
                "log loss",
                format!("{:.4} (baseline {:.4}, the click rate alone)", self.log_loss, self.baseline_log_loss),
            ),
            ("rows per second", format!("{:.0}", self.rows_per_second)),
        ];
        let filled = lines.iter().filter(|(_, value)| !value.is_empty());
        filled.map(|(name, value)| format!("{name:<17}{value}")).collect::<Vec<_>>().join("\n")
    }
}
