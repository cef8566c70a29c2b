//! `fbgemm bench fit`.

use crate::clicks::{self, Columns, Purpose, cells};
use anyhow::{Context, Result};
use fbgemm_tbe_common::internal::workload::{Fit, fit};
use serde_json::json;
use std::collections::HashMap;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// A click log, as `fbgemm train` reads them. It needs no label
    file: PathBuf,
    #[command(flatten)]
    columns: Columns,
    /// Print a file for --tbe-config instead, in which each feature has its traffic distribution
    #[arg(long)]
    json: bool,
}

struct Traffic {
    mean: f64,
    deviation: f64,
    popularity: Fit,
}

/// What one column has had so far.
#[derive(Clone, Default)]
struct Counts {
    categories: HashMap<Box<[u8]>, usize>,
    bags: usize,
    lookups: usize,
    squared_lengths: f64,
}

impl Counts {
    fn add(&mut self, cell: &[u8]) {
        let mut length = 0;
        for category in cells::categories(cell).map(cells::canonical) {
            match self.categories.get_mut(category) {
                Some(count) => *count += 1,
                None => _ = self.categories.insert(category.into(), 1),
            }
            length += 1;
        }
        self.bags += 1;
        self.lookups += length;
        self.squared_lengths += (length as f64).powi(2);
    }

    /// `None` for a column with only empty cells.
    fn traffic(self) -> Option<Traffic> {
        let indices = self.categories.into_values().zip(0..).flat_map(|(count, id)| std::iter::repeat_n(id, count));
        let popularity = fit(indices.collect()).ok()?;
        let mean = self.lookups as f64 / self.bags as f64;
        let variance = self.squared_lengths / self.bags as f64 - mean * mean;
        Some(Traffic { mean, deviation: variance.max(0.0).sqrt(), popularity })
    }
}

/// The name and traffic of each feature that has any.
fn read(options: &Options) -> Result<(Vec<String>, Vec<Traffic>)> {
    let rows = clicks::open(&options.file, options.columns.key_of_any_label())?;
    let (columns, names) = options.columns.features(&rows)?;
    let mut counts = vec![Counts::default(); columns.len()];
    rows.for_each(&columns, Purpose::Learning, |row| {
        counts.iter_mut().enumerate().for_each(|(feature, counts)| counts.add(row.cell(feature)));
        Ok(())
    })?;
    Ok(names.into_iter().zip(counts).filter_map(|(name, counts)| Some((name, counts.traffic()?))).unzip())
}

/// Four significant digits, rounded down so that shares never add up to more than one.
fn round_down(value: f64) -> f64 {
    let scale = 10f64.powi(3 - value.max(1e-12).log10().floor() as i32);
    (value * scale + 1e-6).floor() / scale
}

fn list(values: impl Iterator<Item = f64>) -> String {
    values.map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}

pub fn run(options: &Options) -> Result<String> {
    let file = clicks::name_of(&options.file);
    let (names, all) = read(options).context(file.clone())?;
    let largest = (0..all.len()).max_by_key(|&i| all[i].popularity.rows);
    let largest = largest.with_context(|| format!("{file} has no category in any row"))?;
    let rows = all.iter().map(|traffic| traffic.popularity.rows);
    let means = all.iter().map(|traffic| round_down(traffic.mean));
    // There is one deviation for all features, and a large one would lengthen the short bags.
    let deviation = Some(all.iter().map(|traffic| traffic.deviation).fold(f64::MAX, f64::min).round() as u64)
        .filter(|&least| least > 0);
    let rounded = |traffic: &Traffic| {
        let Fit { hitters, q, s, .. } = &traffic.popularity;
        (hitters.iter().map(|&share| round_down(share)).collect::<Vec<_>>(), round_down(*q), round_down(*s))
    };
    if options.json {
        let distributions = all.iter().map(rounded).map(|(hitters, q, s)| {
            json!({"heavy_hitters": hitters, "zipf_q": q, "zipf_s": s, "index_dtype": "torch.int64", "offset_dtype": "torch.int64"})
        });
        let distributions = distributions.collect::<Vec<_>>();
        let count = all.len();
        let config = json!({
            "T": count, "E": rows.clone().sum::<usize>() / count, "Es": rows.collect::<Vec<_>>(), "D": 128,
            "mixed_dim": false, "weighted": false, "batch_params": {"B": 512},
            "pooling_params": {"L": (means.clone().sum::<f64>() / count as f64).ceil() as u64, "Ls": means.collect::<Vec<_>>(), "sigma_L": deviation},
            "indices_params": distributions[largest], "indices_params_list": distributions,
        });
        return Ok(serde_json::to_string_pretty(&config)?);
    }
    eprintln!(
        "The tables are {}. Flags give all of them the distribution of {}; --json gives each its traffic.",
        names.join(", "),
        names[largest]
    );
    let (hitters, q, s) = rounded(&all[largest]);
    Ok(format!(
        "--tbe-num-tables {} --tbe-num-embeddings-list {} --pooling-list {}{} --tbe-indices-zipf {q} {s} --tbe-indices-hitters {}",
        all.len(),
        list(rows.map(|rows| rows as f64)),
        list(means),
        deviation.map(|deviation| format!(" --tbe-pooling-vl-sigma {deviation}")).unwrap_or_default(),
        list(hitters.into_iter()),
    ))
}
