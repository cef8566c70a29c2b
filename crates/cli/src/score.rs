//! `fbgemm score`.

use crate::clicks::{self, Key, Purpose, cells};
use crate::encoding::{Bags, Encoding, Tally};
use crate::model::{self, Model};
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
    /// A file with the model's features, as `fbgemm train` reads them, or - for standard input. It needs no label
    file: PathBuf,
}

/// Scores the pending rows, and forgets them.
fn flush(bags: &EmbeddingBags, bias: f32, pending: &mut Bags, output: &mut impl Write) -> Result<()> {
    let (indices, offsets) = pending.take();
    let pooled = bags.lookup(&Batch::new(&indices, &offsets))?;
    let mut sum = vec![0.0; bags.plan().tables()[0].dim];
    for sample in pooled.view().as_slice::<f32>()?.chunks(bags.plan().output_width()) {
        writeln!(output, "{}", model::probability(model::logit(bias, sample, &mut sum)))?;
    }
    Ok(output.flush()?)
}

pub fn run(options: &Options, output: impl Write) -> Result<()> {
    let (bags, attachments) = crate::model_file::open(&Context::cpu(), &options.model)?;
    let saved = Model::read(&attachments, bags.plan()).with_context(|| options.model.display().to_string())?;
    score(&bags, &saved, options, &mut BufWriter::new(output)).with_context(|| clicks::name_of(&options.file))
}

fn score(bags: &EmbeddingBags, saved: &Model, options: &Options, output: &mut impl Write) -> Result<()> {
    let features = &saved.schema.features;
    let rows = clicks::open(&options.file, saved.schema.positions.map_or(Key::Features(features), Key::Positions))?;
    let columns = features.iter().map(|name| rows.column(name)).collect::<Result<Vec<_>>>()?;
    let decimal_comma = rows.decimal_comma;
    let mut pending = Bags::new(saved.tables.len());
    let mut tallies = vec![Tally::default(); features.len()];
    let mut all_unknown = 0;
    let mut first_all_unknown = None;
    rows.for_each(&columns, Purpose::Scoring, |row| {
        let mut has_known = false;
        for (t, table) in saved.tables.iter().enumerate() {
            let cell = row.cell(table.feature);
            let found = pending.push(t, |bag| match &table.encoding {
                Encoding::Categories(vocabulary) => vocabulary.encode(cell, bag),
                Encoding::Buckets(buckets) => {
                    let number = cells::number(cell, decimal_comma);
                    bag.extend(buckets.bag(buckets.first_row(number)));
                    let unknown = usize::from(number.is_none() && !cells::is_gap(cell));
                    Tally { seen: usize::from(number.is_some()) + unknown, unknown }
                }
            });
            has_known |= found.unknown < found.seen;
            // A feature's categories come before its buckets, and are what is counted if it has both.
            if t == 0 || saved.tables[t - 1].feature != table.feature {
                tallies[table.feature].seen += found.seen;
                tallies[table.feature].unknown += found.unknown;
            }
        }
        if !has_known {
            all_unknown += 1;
            first_all_unknown.get_or_insert_with(|| row.place());
        }
        if pending.samples() == BATCH { flush(bags, saved.bias, &mut pending, output) } else { Ok(()) }
    })?;
    flush(bags, saved.bias, &mut pending, output)?;
    for (name, Tally { seen, unknown }) in features.iter().zip(tallies).filter(|(_, tally)| tally.unknown > 0) {
        eprintln!("warning: {unknown} of the {seen} values of `{name}` are new to the model, and were left out");
    }
    if let Some(place) = first_all_unknown {
        eprintln!("warning: {all_unknown} rows, from {place}, have no value that the model knows");
    }
    Ok(())
}
