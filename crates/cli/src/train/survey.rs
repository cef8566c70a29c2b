//! Reads a log once: splits its rows, counts their values, and keeps their cells in a temporary file.

use super::examples::{self, Examples, FOLDS, Part, TEMPORARY};
use super::tables::Column;
use crate::clicks::{Log, cells};
use crate::encoding::{Encoding, Table};
use crate::model::Model;
use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use indicatif::ProgressBar;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use tempfile::SpooledTempFile;

/// One row in this many is held out.
const HELD_OUT: u64 = 5;

/// Holds out one of every five rows of a label, so that both parts have the labels in the same proportion.
#[derive(Default)]
struct Split {
    rows: u64,
    held_out: u64,
    /// Which of the current five is held out. Of the first five it is the first, so even two rows fill both parts.
    chosen: u64,
}

impl Split {
    fn holds_out_next(&mut self, rng: &mut Rng) -> bool {
        let is_held_out = self.rows % HELD_OUT == self.chosen;
        self.rows += 1;
        self.held_out += u64::from(is_held_out);
        if self.rows.is_multiple_of(HELD_OUT) {
            self.chosen = rng.u64(..HELD_OUT);
        }
        is_held_out
    }
}

/// The model's description, with the log's rows in its terms.
pub fn read(log: Log, max_categories: usize, rng: &mut Rng, progress: &ProgressBar) -> Result<(Model, Examples)> {
    let schema = log.schema.clone();
    let decimal_comma = log.rows.decimal_comma;
    let mut columns: Vec<_> = schema.features.iter().map(|_| Column::default()).collect();
    let mut splits = [Split::default(), Split::default()];
    let mut spool = BufWriter::new(examples::temporary_file());
    let mut record = Vec::new();
    progress.set_message("reading");
    log.for_each(|label, row| {
        let is_held_out = splits[usize::from(label)].holds_out_next(rng);
        record.clear();
        record.extend([u8::from(label), u8::from(is_held_out)]);
        for (feature, column) in columns.iter_mut().enumerate() {
            let cell = row.cell(feature);
            column.add(cell, (!is_held_out).then_some(label), decimal_comma);
            put_cell(&mut record, cell)?;
        }
        while columns.iter().map(Column::categories).sum::<usize>() > max_categories {
            columns.iter_mut().max_by_key(|column| column.categories()).into_iter().for_each(Column::forget);
        }
        progress.inc(1);
        spool.write_all(&record).context(TEMPORARY)
    })?;

    let rows = splits[0].rows + splits[1].rows;
    ensure!(rows > 0, "the file has a header but no rows");
    for (Split { rows: count, .. }, name) in splits.iter().zip(["negative", "positive"]).rev() {
        ensure!(
            *count >= 2,
            "{count} of the {rows} rows have a {name} `{}`, and training needs two: check --label and --positive-from",
            schema.label
        );
    }
    let [negatives, positives] = splits.map(|split| (split.rows - split.held_out) as f64);
    let lookups: u64 = columns.iter().map(|column| column.total).sum();
    let mut tables = Vec::new();
    for (feature, column) in columns.into_iter().enumerate() {
        let name = &schema.features[feature];
        if let Some(doubt) = column.doubt() {
            progress.suspend(|| eprintln!("warning: `{name}` {doubt}"));
        }
        let lost_repeats = column.lost_repeats;
        let encodings = column.encodings(positives / (positives + negatives), decimal_comma);
        if lost_repeats && matches!(encodings[0], Encoding::Categories(_)) {
            progress.suspend(|| eprintln!("warning: the rarer values of `{name}` are left out: see --max-categories"));
        }
        tables.extend(encodings.into_iter().map(|encoding| Table { feature, encoding }));
    }
    let model = Model { bias: (positives / negatives).ln() as f32, schema, tables };

    progress.set_message("shuffling");
    let spool = spool.into_inner().map_err(std::io::IntoInnerError::into_error).context(TEMPORARY)?;
    let writer = examples::Writer::new(2 * lookups);
    let examples = encode(spool, rows, &model, decimal_comma, writer, rng).context(TEMPORARY)?;
    Ok((model, examples))
}

fn encode(
    mut spool: SpooledTempFile,
    rows: u64,
    model: &Model,
    decimal_comma: bool,
    mut writer: examples::Writer,
    rng: &mut Rng,
) -> Result<Examples> {
    spool.rewind()?;
    let mut spool = BufReader::new(spool);
    let mut cells = vec![Vec::new(); model.schema.features.len()];
    let mut bags = Vec::new();
    for _ in 0..rows {
        let [label, is_held_out] = take(&mut spool)?.map(|byte| byte != 0);
        cells.iter_mut().try_for_each(|cell| take_cell(&mut spool, cell))?;
        bags.clear();
        for table in &model.tables {
            let cell = &cells[table.feature];
            match &table.encoding {
                Encoding::Buckets(buckets) => bags.push(buckets.first_row(cells::number(cell, decimal_comma))),
                Encoding::Categories(vocabulary) => {
                    let start = bags.len();
                    bags.push(0);
                    vocabulary.encode(cell, &mut bags);
                    bags[start] = (bags.len() - start - 1) as u32;
                }
            }
        }
        let part = if is_held_out { Part::HeldOut } else { Part::Fold(rng.u32(..FOLDS)) };
        writer.push(label, part, &bags, rng)?;
    }
    writer.finish()
}

/// Writes a cell's length in one byte, or after that byte's highest value in four, and then the cell.
fn put_cell(record: &mut Vec<u8>, cell: &[u8]) -> Result<()> {
    let short = cell.len().min(u8::MAX.into()) as u8;
    record.push(short);
    if short == u8::MAX {
        record.extend(u32::try_from(cell.len())?.to_le_bytes());
    }
    record.extend(cell);
    Ok(())
}

fn take_cell(spool: &mut impl Read, cell: &mut Vec<u8>) -> std::io::Result<()> {
    let length = match take(spool)? {
        [u8::MAX] => u32::from_le_bytes(take(spool)?),
        [short] => short.into(),
    };
    cell.resize(length as usize, 0);
    spool.read_exact(cell)
}

fn take<const N: usize>(spool: &mut impl Read) -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    spool.read_exact(&mut bytes)?;
    Ok(bytes)
}
