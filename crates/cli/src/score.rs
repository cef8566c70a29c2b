//! `fbgemm score`.

use crate::clicks::{Rows, categories};
use crate::model::{self, Saved};
use anyhow::{Context as _, Result};
use fbgemm::Context;
use fbgemm::inference::{Batch, EmbeddingBags};
use std::io::{BufWriter, Write};
use std::path::PathBuf;

const BATCH: usize = 4096;

#[derive(clap::Args)]
pub struct Options {
    /// What `fbgemm train --save` or `fbgemm quantize` has written
    model: PathBuf,
    /// A CSV, TSV or Criteo file with the model's features. It needs no label
    file: PathBuf,
}

/// One feature's bags in the rows that have not been scored yet.
#[derive(Clone, Default)]
struct Pending {
    indices: Vec<i64>,
    ends: Vec<usize>,
}

/// How many categories a feature has had, and how many of those the model does not know.
#[derive(Clone, Copy, Default)]
struct Tally {
    seen: usize,
    unknown: usize,
}

/// Scores the pending rows, and forgets them.
fn flush(bags: &EmbeddingBags, bias: f32, pending: &mut [Pending], output: &mut impl Write) -> Result<()> {
    let mut indices = Vec::new();
    let mut offsets = vec![0];
    for feature in pending {
        offsets.extend(feature.ends.drain(..).map(|end| (indices.len() + end) as i64));
        indices.append(&mut feature.indices);
    }
    let pooled = bags.lookup(&Batch::new(&indices, &offsets))?;
    for sample in pooled.view().as_slice::<f32>()?.chunks(bags.plan().output_width()) {
        writeln!(output, "{}", model::probability(model::predict(bias, sample).logit))?;
    }
    Ok(output.flush()?)
}

pub fn run(options: &Options, output: impl Write) -> Result<()> {
    let (bags, attachments) = crate::model_file::open(&Context::cpu(), &options.model)?;
    let saved = Saved::read(&attachments, bags.plan()).with_context(|| options.model.display().to_string())?;
    score(&bags, &saved, options, &mut BufWriter::new(output)).with_context(|| options.file.display().to_string())
}

fn score(bags: &EmbeddingBags, saved: &Saved<'_>, options: &Options, output: &mut impl Write) -> Result<()> {
    let rows = Rows::open(&options.file, Some(&saved.features[0]), saved.features.len().min(2))?;
    let columns = saved.features.iter().map(|name| rows.column(name)).collect::<Result<Vec<_>>>()?;
    let mut pending = vec![Pending::default(); columns.len()];
    let mut tallies = vec![Tally::default(); columns.len()];
    // Where rows have labels, one with no cell filled is no data.
    let keep_empty = rows.column(&saved.label).is_err();
    let mut all_unknown = 0;
    let mut first_all_unknown = None;
    rows.for_each(keep_empty, |row| {
        let mut has_known = false;
        for (f, (feature, tally)) in pending.iter_mut().zip(&mut tallies).enumerate() {
            for known in categories(row.cell(columns[f])).map(|category| saved.rows[f].get(category)) {
                tally.seen += 1;
                match known {
                    Some(&index) => {
                        feature.indices.push(index);
                        has_known = true;
                    }
                    None => tally.unknown += 1,
                }
            }
            feature.ends.push(feature.indices.len());
        }
        if !has_known {
            all_unknown += 1;
            first_all_unknown.get_or_insert_with(|| row.line());
        }
        if pending[0].ends.len() == BATCH { flush(bags, saved.bias, &mut pending, output) } else { Ok(()) }
    })?;
    flush(bags, saved.bias, &mut pending, output)?;
    for (name, Tally { seen, unknown }) in saved.features.iter().zip(tallies).filter(|(_, tally)| tally.unknown > 0) {
        eprintln!("warning: {unknown} of the {seen} values of `{name}` are new to the model, and were left out");
    }
    if let Some(line) = first_all_unknown {
        eprintln!(
            "warning: {all_unknown} rows, from line {line}, have no value that the model knows, and got its base rate"
        );
    }
    Ok(())
}
