//! `fbgemm train`.

mod machine;
mod metrics;

use crate::clicks::{self, ClickLog, Columns};
use crate::device::Choice;
use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use machine::Machine;
use std::path::PathBuf;
use std::time::Instant;

/// One row in this many is held out.
const HELD_OUT: usize = 5;
/// Small logs get several passes, up to about this many rows in all.
const TARGET_ROWS: usize = 500_000;
const MAX_EPOCHS: usize = 5;

#[derive(clap::Args)]
pub struct Options {
    /// A CSV, TSV or Criteo file. Values are categories, and `|` separates several in a cell [default: a generated log]
    file: Option<PathBuf>,
    #[command(flatten)]
    columns: Columns,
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

pub fn run(options: &Options) -> Result<String> {
    let context = options.device.open()?;
    if let Some(directory) =
        options.save.as_ref().and_then(|path| path.parent()).filter(|directory| !directory.as_os_str().is_empty())
    {
        ensure!(directory.is_dir(), "cannot save in {}: there is no such directory", directory.display());
    }
    let log = match &options.file {
        Some(path) => clicks::read(path, &options.columns)?,
        None => {
            eprintln!("No file was given, so this trains on a generated click log.");
            clicks::generate()
        }
    };
    let mut rng = fastrand::Rng::with_seed(0);
    let (mut training, held_out) = split(&log, &mut rng)?;
    let positives = training.iter().filter(|&&row| log.labels[row]).count();
    let mut machine = Machine::new(&context, &log, positives as f32 / training.len() as f32)?;

    let epochs = (TARGET_ROWS / training.len()).clamp(1, MAX_EPOCHS);
    let batch = (training.len() / 256).clamp(16, 4096);
    let style = ProgressStyle::with_template("training {wide_bar} {percent:>3}%, {eta} left")?;
    let progress = ProgressBar::new((epochs * training.len()) as u64).with_style(style);
    let start = Instant::now();
    for _ in 0..epochs {
        rng.shuffle(&mut training);
        for rows in training.chunks(batch) {
            machine.train(&log, rows)?;
            progress.inc(rows.len() as u64);
        }
    }
    context.check()?;
    let speed = (epochs * training.len()) as f64 / start.elapsed().as_secs_f64();
    progress.finish_and_clear();

    let mut scored = Vec::new();
    for rows in held_out.chunks(4096) {
        scored.extend(machine.logits(&log, rows)?.into_iter().zip(rows.iter().map(|&row| log.labels[row])));
    }
    let log_loss = metrics::log_loss(&scored);
    let auc = metrics::auc(&mut scored);
    if let Some(path) = &options.save {
        machine.save(path, &log, options.columns.positive_from)?;
    }

    let rows = log.labels.len();
    let held = held_out.len();
    let device = context.device().to_string();
    let kind = device.split(':').next().unwrap_or_default();
    let features: Vec<_> = log.features.iter().map(|feature| feature.name.as_str()).collect();
    if options.json {
        let report = serde_json::json!({
            "auc": auc, "log_loss": log_loss, "rows": rows, "held_out_rows": held, "epochs": epochs,
            "rows_per_second": speed.round(), "device": kind, "features": features, "generated": options.file.is_none(),
        });
        return Ok(report.to_string());
    }
    let saved = options.save.as_ref().map(|path| format!("\nsaved to         {}", path.display())).unwrap_or_default();
    Ok(format!(
        "rows             {rows}, of which {held} held out\nfeatures         {}\ndevice           {device}\n\
         held-out AUC     {auc:.4}\nlog loss         {log_loss:.4}\nrows per second  {speed:.0}{saved}",
        features.join(", ")
    ))
}

/// The rows to train on and to hold out. Both have each label in the same proportion.
fn split(log: &ClickLog, rng: &mut fastrand::Rng) -> Result<(Vec<usize>, Vec<usize>)> {
    let mut training = Vec::new();
    let mut held_out = Vec::new();
    ensure!(!log.labels.is_empty(), "the file has a header but no rows");
    for (label, name) in [(true, "positive"), (false, "negative")] {
        let mut rows: Vec<_> = (0..log.labels.len()).filter(|&row| log.labels[row] == label).collect();
        let count = rows.len();
        let total = log.labels.len();
        let column = &log.label_name;
        ensure!(
            count >= 2,
            "{count} of the {total} rows have a {name} `{column}`, and training needs two: check --label and --positive-from"
        );
        rng.shuffle(&mut rows);
        training.extend(rows.split_off(count.div_ceil(HELD_OUT)));
        held_out.extend(rows);
    }
    Ok((training, held_out))
}
