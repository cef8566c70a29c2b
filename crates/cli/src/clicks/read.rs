//! Reads a click log from a file.

use super::{ClickLog, Feature, Rows};
use anyhow::{Context, Result, bail, ensure};
use std::path::Path;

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

impl Columns {
    /// For a reader that has no use for the labels, so that any number will do for one.
    pub fn with_any_labels(&self) -> Self {
        Self { label: self.label.clone(), positive_from: Some(0.0), features: self.features.clone() }
    }
}

pub fn read(path: &Path, columns: &Columns) -> Result<ClickLog> {
    let read = || read_rows(Rows::open(path, columns.label.as_deref(), 2)?, columns);
    read().with_context(|| path.display().to_string())
}

fn feature_columns(rows: &Rows, wanted: &[String]) -> Result<Vec<usize>> {
    let layout = &rows.layout;
    if wanted.is_empty() {
        // A column without a name is a spreadsheet's padding or a data frame's row number.
        let mut columns: Vec<_> =
            (0..layout.names.len()).filter(|&i| i != layout.key && !layout.names[i].is_empty()).collect();
        // A table's initial values depend on its index, which must not depend on the order of the file's columns.
        columns.sort_by_key(|&i| layout.names[i].to_lowercase());
        return Ok(columns);
    }
    let mut columns = Vec::new();
    for name in wanted {
        let column = rows.column(name)?;
        ensure!(column != layout.key, "`{name}` is the label, so it cannot be a feature");
        ensure!(!columns.contains(&column), "--features names `{name}` twice");
        columns.push(column);
    }
    Ok(columns)
}

fn read_rows(rows: Rows, options: &Columns) -> Result<ClickLog> {
    let columns = feature_columns(&rows, &options.features)?;
    let label = rows.layout.key;
    let features = columns.iter().map(|&column| Feature::new(&rows.layout.names[column])).collect();
    let mut log = ClickLog { label_name: rows.layout.names[label].clone(), labels: Vec::new(), features };
    rows.for_each(false, |row| {
        let label = parse_label(row.cell(label), options.positive_from);
        log.labels.push(label.with_context(|| format!("line {}, column `{}`", row.line(), log.label_name))?);
        log.features.iter_mut().zip(&columns).for_each(|(feature, &column)| feature.push(row.cell(column)));
        Ok(())
    })?;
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
