//! A file as named columns and a stream of rows, whatever its format.

use super::cells::bare;
use anyhow::{Context, Result, bail};
use csv::ByteRecord;
use serde::{Deserialize, Serialize};

/// The label columns that are found without `--label`.
const LABELS: [&str; 3] = ["label", "click", "clicked"];

/// What a reader knows of the columns, by which their header is found.
#[derive(Clone, Copy)]
pub enum Key<'a> {
    /// The label's name or position. By default it has one of the usual names.
    Label(Option<&'a str>),
    /// There may be no label. `by_position` says that the features were asked for by their positions.
    AnyLabel { by_position: bool },
    /// The names of a model's features.
    Features(&'a [String]),
    /// The columns are those of a file without a header, with its label or without.
    Positions(Positions),
}

/// The columns of a file without a header.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Positions {
    pub count: usize,
    /// Counted from 1.
    pub label: usize,
}

impl Positions {
    /// The names of a file's columns. If it has one too few, the label is the one left out.
    pub(super) fn names(self, width: usize) -> Vec<String> {
        let is_left_out = |position: usize| width + 1 == self.count && position == self.label;
        (1..).filter(|&position| !is_left_out(position)).take(width).map(|position| position.to_string()).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A row of empty cells is padding, and a last row of totals is an error.
    Learning,
    /// Every row counts, so that the output lines up with the file.
    Scoring,
}

pub(super) type Visit<'a> = &'a mut dyn FnMut(&Row<'_>) -> Result<()>;

/// The rows of one format.
pub(super) trait Source {
    fn read(self: Box<Self>, columns: &[usize], purpose: Purpose, visit: Visit<'_>) -> Result<()>;
}

/// A file whose columns have been found.
pub struct Rows {
    /// A column without a name is a spreadsheet's padding or a data frame's row number.
    pub(super) names: Vec<String>,
    /// The file has no header, so the names are the positions.
    pub(super) is_numbered: bool,
    /// Semicolons separate the columns, as they do where a comma marks decimals.
    pub decimal_comma: bool,
    pub(super) source: Box<dyn Source>,
}

impl Rows {
    pub fn column(&self, name: &str) -> Result<usize> {
        let missing = || format!("no column is named `{name}`; the columns are: {}", self.names.join(", "));
        find(&self.names, name)?.with_context(missing)
    }

    /// The column with this name, or else at this position.
    pub(super) fn column_or_position(&self, wanted: &str) -> Result<usize> {
        match (find(&self.names, wanted)?, position(wanted)) {
            (None, Some(column)) if column < self.names.len() => Ok(column),
            _ => self.column(wanted),
        }
    }

    /// Each row has the cells of `columns`, in that order.
    pub fn for_each(
        self,
        columns: &[usize],
        purpose: Purpose,
        mut visit: impl FnMut(&Row<'_>) -> Result<()>,
    ) -> Result<()> {
        self.source.read(columns, purpose, &mut visit)
    }
}

pub(super) enum Place {
    /// The line after the row's last.
    BeforeLine(u64),
    Row(u64),
}

pub struct Row<'a> {
    pub(super) record: &'a ByteRecord,
    /// Where the record has each cell that was asked for.
    pub(super) columns: &'a [usize],
    pub(super) place: Place,
}

impl Row<'_> {
    pub fn cell(&self, index: usize) -> &[u8] {
        bare(&self.record[self.columns[index]])
    }

    /// The row's line, or in Parquet its number, for a message.
    pub fn place(&self) -> String {
        match self.place {
            Place::BeforeLine(next) => {
                let breaks = self.record.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
                format!("line {}", next.saturating_sub(1 + breaks))
            }
            Place::Row(number) => format!("row {number}"),
        }
    }
}

/// The index of the column that a position from 1 stands for.
pub(super) fn position(text: &str) -> Option<usize> {
    text.trim().parse::<usize>().ok()?.checked_sub(1)
}

/// The column with this name: the exact spelling if that is there, else any letter case.
pub(super) fn find(names: &[String], wanted: &str) -> Result<Option<usize>> {
    let matching = |same: &dyn Fn(&str) -> bool| (0..names.len()).filter(|&i| same(&names[i])).collect::<Vec<_>>();
    let wanted = wanted.trim();
    let mut columns = matching(&|name| name == wanted);
    if columns.is_empty() {
        columns = matching(&|name| name.to_lowercase() == wanted.to_lowercase());
    }
    match columns[..] {
        [] => Ok(None),
        [column] => Ok(Some(column)),
        [first, second, ..] => bail!("columns {} and {} are both named `{wanted}`: rename one", first + 1, second + 1),
    }
}

/// The column with one of the usual names of a label.
pub(super) fn find_label(names: &[String]) -> Result<Option<usize>> {
    LABELS.iter().find_map(|label| find(names, label).transpose()).transpose()
}
