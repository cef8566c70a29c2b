//! Reads a click log from CSV, TSV or Criteo's headerless layout.

use super::layout::{self, Layout, bare, find};
use super::{ClickLog, Feature};
use anyhow::{Context, Result, bail, ensure};
use csv::ByteRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The bytes in which the header must lie.
const START: u64 = 1 << 20;

/// What a spreadsheet calls its row of sums.
const TOTALS: [&str; 4] = ["total", "totals", "grand total", "sum"];

/// Which columns to read, and how.
#[derive(clap::Args)]
pub struct Columns {
    /// The column to predict [default: the one named label, click or clicked]
    #[arg(long, value_name = "COL", requires = "file")]
    label: Option<String>,
    /// Count a label as positive if it is at least this [default: labels are 0 and 1]
    #[arg(long, value_name = "X", requires = "file", allow_negative_numbers = true)]
    pub positive_from: Option<f64>,
    /// The columns to predict from [default: all others]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', requires = "file")]
    features: Vec<String>,
}

pub fn read(path: &Path, columns: &Columns) -> Result<ClickLog> {
    let read = || {
        // This decodes UTF-16 that has its mark, and passes all else through, since categories are only compared.
        let mut input = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(File::open(path)?);
        let mut start = Vec::new();
        input.by_ref().take(START).read_to_end(&mut start)?;
        ensure!(!start.contains(&0), "this is not a text file: unpack it, or save it as CSV in UTF-8");
        let layout = layout::detect(&start, columns.label.as_deref())?;
        read_rows(Lines { inner: start.chain(input), after_return: false }, &layout, columns)
    };
    read().with_context(|| path.display().to_string())
}

/// Turns CRLF and CR into LF, which alone the `csv` crate counts lines by.
struct Lines<R> {
    inner: R,
    after_return: bool,
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        loop {
            let (count, mut kept) = (self.inner.read(buffer)?, 0);
            for at in 0..count {
                let byte = buffer[at];
                if !(std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}

fn feature_columns(layout: &Layout, wanted: &[String]) -> Result<Vec<usize>> {
    if wanted.is_empty() {
        // A column without a name is a spreadsheet's padding or a data frame's row number.
        let mut columns: Vec<_> =
            (0..layout.names.len()).filter(|&i| i != layout.label && !layout.names[i].is_empty()).collect();
        // A table's first values depend on its place, which must not depend on the order of the file's columns.
        columns.sort_by_key(|&i| layout.names[i].to_lowercase());
        return Ok(columns);
    }
    let mut columns = Vec::new();
    for name in wanted {
        let missing = || format!("no column is named `{name}`; the columns are: {}", layout.names.join(", "));
        let column = find(&layout.names, name)?.with_context(missing)?;
        ensure!(column != layout.label, "`{name}` is the label, so it cannot be a feature");
        ensure!(!columns.contains(&column), "--features names `{name}` twice");
        columns.push(column);
    }
    Ok(columns)
}

fn read_rows(input: impl Read, layout: &Layout, options: &Columns) -> Result<ClickLog> {
    let (columns, label_name) = (feature_columns(layout, &options.features)?, &layout.names[layout.label]);
    let features = columns.iter().map(|&column| Feature::new(&layout.names[column])).collect();
    let mut log = ClickLog { label_name: label_name.clone(), labels: Vec::new(), features };
    let width = 1 + layout.names.iter().rposition(|name| !name.is_empty()).unwrap_or(0);

    // A last line break makes every record end in one, so that its line can be counted back from there.
    let (mut reader, mut record, mut skip) =
        (layout::records(input.chain(&b"\n"[..]), layout.delimiter), ByteRecord::new(), layout.skip);
    let mut totals = None;
    while reader.read_byte_record(&mut record)? {
        let filled = record.iter().rposition(|cell| !bare(cell).is_empty()).map_or(0, |last| last + 1);
        if skip > 0 || filled == 0 {
            skip = skip.saturating_sub(1);
            continue;
        }
        let breaks = || record.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        let line = || reader.position().line().saturating_sub(1 + breaks());
        if record.len() < width || filled > layout.names.len() {
            let hint = if breaks() > 0 { "; is a quote left open?" } else { "" };
            bail!("line {} has {} columns, where the header has {width}{hint}", line(), record.len());
        }
        totals = TOTALS.iter().any(|word| bare(&record[0]).eq_ignore_ascii_case(word.as_bytes())).then(line);
        let label = parse_label(bare(&record[layout.label]), options.positive_from);
        log.labels.push(label.with_context(|| format!("line {}, column `{label_name}`", line()))?);
        log.features.iter_mut().zip(&columns).for_each(|(feature, &column)| feature.push(bare(&record[column])));
    }
    if let Some(line) = totals {
        bail!("line {line}, the last, looks like a row of totals: remove it, or move it up if it is data");
    }
    Ok(log)
}

fn parse_label(cell: &[u8], positive_from: Option<f64>) -> Result<bool> {
    let text = String::from_utf8_lossy(cell);
    let number = text.parse::<f64>().ok().or_else(|| match text.trim().to_lowercase().as_str() {
        "true" | "yes" => Some(1.0),
        "false" | "no" => Some(0.0),
        // A decimal comma, unless it could as well separate thousands.
        other => {
            other.split_once(',').filter(|(_, decimals)| decimals.len() != 3).and(other.replace(',', ".").parse().ok())
        }
    });
    match (number.filter(|number| number.is_finite()), positive_from) {
        (None, _) if text.is_empty() => bail!("the label is empty"),
        (None, _) => bail!("the label `{}` is not a plain number", text.chars().take(60).collect::<String>()),
        (Some(number), Some(threshold)) => Ok(number >= threshold),
        (Some(1.0), None) => Ok(true),
        (Some(0.0 | -1.0), None) => Ok(false),
        (Some(_), None) => {
            bail!("the label `{text}` is neither 0 nor 1: say which labels are positive with --positive-from")
        }
    }
}
