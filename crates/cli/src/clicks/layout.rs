//! Works out a text file's delimiter and header from its first lines.

use super::cells::{bare, label, label_value, number};
use super::lines::{DOUBLE_COLON, records};
use super::rows::{Key, find, find_label, position};
use anyhow::{Result, anyhow, bail, ensure};
use std::cmp::Reverse;

const DELIMITERS: [u8; 4] = [b',', b'\t', b';', DOUBLE_COLON];
/// How many rows of titles and notes may come before the header.
const MAX_PREAMBLE: usize = 50;
const CRITEO_COUNTS: usize = 13;
const CRITEO_CATEGORIES: usize = 26;

pub(super) struct Layout {
    pub(super) delimiter: u8,
    /// The records that are not blank before the first row of data.
    pub(super) skip: usize,
    pub(super) names: Vec<String>,
    pub(super) is_numbered: bool,
}

/// One of the file's first rows that are not blank, as one delimiter cuts it.
struct Candidate {
    index: usize,
    delimiter: u8,
    cells: Vec<String>,
}

impl Candidate {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    fn numbers(&self) -> usize {
        self.cells.iter().filter(|cell| is_number(cell)).count()
    }

    /// A data frame without names numbers its columns from 0.
    fn numbers_columns(&self) -> bool {
        self.cells.len() > 2 && self.cells.iter().enumerate().all(|(i, cell)| *cell == i.to_string())
    }

    fn is_lone_text(&self) -> bool {
        self.filled() == 1 && self.numbers() == 0
    }

    /// The names of Criteo's columns, if this looks like a row of its data.
    fn criteo_names(&self) -> Option<Vec<String>> {
        let first = self.cells.first()?;
        match self.cells.len().checked_sub(CRITEO_COUNTS + CRITEO_CATEGORIES)? {
            1 if label(first.as_bytes(), None).is_ok() => Some(criteo_names()),
            // Criteo's rows without their label start with a count or with nothing.
            0 if first.is_empty() || is_number(first) => Some(criteo_names().split_off(1)),
            _ => None,
        }
    }

    /// The layout that has this row as its header.
    fn layout(&self) -> Layout {
        Layout { delimiter: self.delimiter, skip: self.index + 1, names: self.cells.clone(), is_numbered: false }
    }

    /// The cells of a column in the later of `rows` that have this row's delimiter.
    fn below<'a>(&self, rows: &'a [Candidate], column: usize) -> impl Iterator<Item = &'a String> {
        let later = rows.iter().filter(|row| row.delimiter == self.delimiter && row.index > self.index);
        later.filter_map(move |row| row.cells.get(column))
    }
}

pub(super) fn detect(start: &[u8], key: Key<'_>) -> Result<Layout> {
    let mut rows = Vec::new();
    let mut errors = Vec::new();
    for delimiter in DELIMITERS {
        let found = records(start, delimiter, false).into_byte_records();
        let found = found.map_while(|record| record.map_err(|error| errors.push(error)).ok());
        let texts = found.map(|record| record.iter().map(text).collect::<Vec<_>>());
        let filled = texts.filter(|cells| cells.iter().any(|cell| !cell.is_empty())).take(MAX_PREAMBLE);
        rows.extend(filled.enumerate().map(|(index, cells)| Candidate { index, delimiter, cells }));
    }
    rows.sort_by_key(|row| (row.index, Reverse(row.cells.len())));
    // An open quote hides the rows after it, and may be why there is no header.
    choose(&rows, key).map_err(|error| match errors.pop() {
        Some(quote) => anyhow!("{quote}; before it, {error}"),
        None => error,
    })
}

fn choose(rows: &[Candidate], key: Key<'_>) -> Result<Layout> {
    ensure!(!rows.is_empty(), "the file is empty");
    let table = Table::of(rows);
    let width = table.head.cells.len();
    let numbers = || (1..=width).map(|position| position.to_string()).collect();
    match key {
        Key::Label(Some(label)) => match position(label).filter(|&column| column < width && width > 1) {
            Some(column) if table.has_header(Some(column)) => Ok(table.head.layout()),
            Some(column) => {
                let criteo = table.criteo().filter(|layout| column == 0 && layout.names[0] == "label");
                Ok(criteo.unwrap_or_else(|| table.numbered(numbers())))
            }
            // A row of data could have that number, and must not be taken for the header.
            None if position(label).is_some() && !table.head.cells.iter().any(|cell| cell == label.trim()) => {
                bail!("there is no column `{label}`: the rows have {width}")
            }
            None => by_name(rows, Some(label), 2),
        },
        Key::Label(None) => by_name(rows, None, 2),
        Key::Features(names) => by_name(rows, names.first().map(String::as_str), names.len().min(2)),
        Key::AnyLabel { by_position } => by_name(rows, None, 2).or_else(|_| {
            let has_header = table.has_header(None) || (!by_position && table.head.numbers() == 0);
            if has_header {
                return Ok(table.head.layout());
            }
            Ok(table.criteo().unwrap_or_else(|| table.numbered(numbers())))
        }),
        Key::Positions(positions) => {
            let mut layout = table.numbered(positions.names(width));
            if table.has_header(positions.label.checked_sub(1).filter(|_| width >= positions.count)) {
                layout.skip = table.head.index + 1;
            }
            Ok(layout)
        }
    }
}

/// The header is the first row with the key's column and at least `fewest` in all, under the delimiter that gives it
/// the most. The default key is the label.
fn by_name(rows: &[Candidate], key: Option<&str>, fewest: usize) -> Result<Layout> {
    let table = Table::of(rows);
    let column_in = |names: &[String]| key.map_or_else(|| find_label(names), |key| find(names, key));
    for row in rows.iter().filter(|row| row.filled() >= fewest) {
        let Some(column) = column_in(&row.cells)? else { continue };
        // In a log of events, `click` is also a value.
        let may_be_data = key.is_none() && (row.index > table.head.index || row.numbers() > 0);
        if !may_be_data || row.below(rows, column).any(|cell| label_value(cell.as_bytes()).is_some()) {
            return Ok(row.layout());
        }
    }
    if let Some(layout) = table.criteo()
        && column_in(&layout.names)?.is_some()
    {
        return Ok(layout);
    }
    let likeliest = &table.head.cells;
    let shown: String = likeliest.join(", ").chars().filter(|c| !c.is_control()).take(300).collect();
    match key {
        _ if likeliest.len() < fewest => {
            bail!("no row has two columns separated by commas, tabs, semicolons or `::`; the first is: {shown}")
        }
        Some(key) => bail!("no column is named `{key}`; the header seems to be: {shown}"),
        None => {
            bail!("no column is named `label`, so give its name or position with --label; the first row is: {shown}")
        }
    }
}

/// The rows under the delimiter that gives most of them one width.
struct Table<'a> {
    rows: Vec<&'a Candidate>,
    /// The first row of that width, which may be a header.
    head: &'a Candidate,
}

impl<'a> Table<'a> {
    /// There must be a row.
    fn of(all: &'a [Candidate]) -> Self {
        let alike = |row: &Candidate| {
            all.iter().filter(|other| other.delimiter == row.delimiter && other.cells.len() == row.cells.len()).count()
        };
        let split = all.iter().filter(|row| row.filled() > 1);
        // Cells often hold commas, and hardly ever tabs.
        let rank = |row: &&Candidate| (alike(row), row.delimiter == b'\t', row.cells.len(), Reverse(row.index));
        let head = split.max_by_key(rank).unwrap_or(&all[0]);
        Self { rows: all.iter().filter(|row| row.delimiter == head.delimiter).collect(), head }
    }

    /// Whether the first row names the columns. The label's cell shows that best.
    fn has_header(&self, label: Option<usize>) -> bool {
        let head = &self.head.cells;
        if self.head.numbers_columns() {
            return true;
        }
        let later = &self.rows[self.head.index + 1..];
        if let Some(column) = label.filter(|&column| column < head.len()) {
            let cell = &head[column];
            // A file to score may have one placeholder for all its labels.
            let is_placeholder = later.first().is_some_and(|row| row.cells.get(column) == Some(cell));
            return !cell.is_empty()
                && !is_placeholder
                && label_value(cell.as_bytes()).is_none()
                && 2 * self.head.numbers() < head.len();
        }
        let has_numbers = |column: usize| later.iter().all(|row| row.cells.get(column).is_some_and(|c| is_number(c)));
        !later.is_empty() && self.head.numbers() == 0 && (0..head.len()).any(|i| !head[i].is_empty() && has_numbers(i))
    }

    /// Criteo's layout, if the very first row of data has it.
    fn criteo(&self) -> Option<Layout> {
        let first = self.rows.iter().find(|row| !row.is_lone_text() && !row.numbers_columns())?;
        Some(Layout { delimiter: first.delimiter, skip: first.index, names: first.criteo_names()?, is_numbered: false })
    }

    /// The layout without a header. Only a lone cell of text is taken for a title: all else above is data.
    fn numbered(&self, names: Vec<String>) -> Layout {
        let is_title = |row: &&&Candidate| row.is_lone_text() && row.cells.len() < names.len();
        let skip = self.rows.iter().take_while(is_title).count();
        Layout { delimiter: self.head.delimiter, skip, names, is_numbered: true }
    }
}

fn is_number(cell: &str) -> bool {
    number(cell.as_bytes(), true).is_some()
}

fn text(cell: &[u8]) -> String {
    String::from_utf8_lossy(bare(cell)).trim().to_owned()
}

fn criteo_names() -> Vec<String> {
    let numbered = |letter: char, count: usize| (1..=count).map(move |i| format!("{letter}{i}"));
    ["label".to_owned()]
        .into_iter()
        .chain(numbered('I', CRITEO_COUNTS))
        .chain(numbered('C', CRITEO_CATEGORIES))
        .collect()
}
