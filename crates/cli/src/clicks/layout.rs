//! Works out a file's delimiter and header from its first lines.

use anyhow::{Result, bail};
use csv::{ByteRecord, Reader, ReaderBuilder};
use std::io::Read;

const DELIMITERS: [u8; 3] = [b',', b'\t', b';'];
/// How many rows of titles and notes may come before the header.
const MAX_PREAMBLE: usize = 50;
/// The label columns that are found without `--label`.
const LABELS: [&str; 3] = ["label", "click", "clicked"];
const CRITEO_COUNTS: usize = 13;
const CRITEO_CATEGORIES: usize = 26;

pub(super) struct Layout {
    pub(super) delimiter: u8,
    /// The records before the first row of data.
    pub(super) skip: usize,
    pub(super) names: Vec<String>,
    /// The column that the header was found by.
    pub(super) key: usize,
}

pub(super) fn records<R: Read>(input: R, delimiter: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(input)
}

/// A cell as text, without the spaces, and the quotes after spaces, that people leave around it.
pub(super) fn bare(cell: &[u8]) -> &[u8] {
    let cell = cell.trim_ascii();
    cell.strip_prefix(b"\"").and_then(|cell| cell.strip_suffix(b"\"")).unwrap_or(cell)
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

/// One of the file's first rows, as one delimiter cuts it.
struct Candidate {
    index: usize,
    delimiter: u8,
    cells: Vec<String>,
}

impl Candidate {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// The names of Criteo's columns, if this looks like a row of its data.
    fn criteo_names(&self) -> Option<Vec<String>> {
        let first = self.cells.first()?;
        match self.cells.len().checked_sub(CRITEO_COUNTS + CRITEO_CATEGORIES)? {
            1 if first == "0" || first == "1" => Some(criteo_names()),
            // Criteo's rows without their label start with a count or with nothing.
            0 if self.delimiter == b'\t' && first.bytes().all(|byte| byte.is_ascii_digit()) => {
                Some(criteo_names().split_off(1))
            }
            _ => None,
        }
    }
}

/// The header is the first row with the key's column and at least `fewest` in all, under the delimiter that gives it
/// the most. The default key is the label.
pub(super) fn detect(start: &[u8], key: Option<&str>, fewest: usize) -> Result<Layout> {
    let mut rows = Vec::new();
    for delimiter in DELIMITERS {
        let found = records(start, delimiter).into_byte_records().take(MAX_PREAMBLE).map_while(Result::ok);
        rows.extend(found.enumerate().map(|(index, record)| Candidate { index, delimiter, cells: texts(&record) }));
    }
    rows.retain(|row| row.filled() > 0);
    rows.sort_by_key(|row| (row.index, std::cmp::Reverse(row.cells.len())));

    let key_in = |names: &[String]| {
        let wanted = key.as_ref().map_or(&LABELS[..], std::slice::from_ref);
        wanted.iter().find_map(|wanted| find(names, wanted).transpose()).transpose()
    };
    for row in rows.iter().filter(|row| row.filled() >= fewest) {
        let criteo = row.criteo_names();
        let skip = if criteo.is_some() { row.index } else { row.index + 1 };
        let names = criteo.unwrap_or_else(|| row.cells.clone());
        if let Some(key) = key_in(&names)? {
            return Ok(Layout { delimiter: row.delimiter, skip, names, key });
        }
    }

    let Some(Candidate { cells: likeliest, .. }) = rows.iter().rev().max_by_key(|row| row.filled()) else {
        bail!("the file is empty")
    };
    let shown: String = likeliest.join(", ").chars().filter(|c| !c.is_control()).take(300).collect();
    match key {
        _ if likeliest.len() < fewest => {
            bail!("no row has two columns separated by commas, tabs or semicolons; the first is: {shown}")
        }
        Some(key) => bail!("no column is named `{key}`; the header seems to be: {shown}"),
        None => bail!("no column is named `label`, so name one with --label; the header seems to be: {shown}"),
    }
}

fn texts(record: &ByteRecord) -> Vec<String> {
    record.iter().map(|cell| String::from_utf8_lossy(bare(cell)).trim().to_owned()).collect()
}

fn criteo_names() -> Vec<String> {
    let numbered = |letter: char, count: usize| (1..=count).map(move |i| format!("{letter}{i}"));
    ["label".to_owned()]
        .into_iter()
        .chain(numbered('I', CRITEO_COUNTS))
        .chain(numbered('C', CRITEO_CATEGORIES))
        .collect()
}
