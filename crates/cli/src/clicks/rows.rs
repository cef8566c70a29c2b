//! The rows of a CSV or TSV file, or of Criteo's headerless layout.

use super::layout::{self, Layout, bare, find};
use anyhow::{Context, Result, bail, ensure};
use csv::ByteRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;

/// The bytes in which the header must lie.
const START: u64 = 1 << 20;

/// What a spreadsheet calls its row of sums.
const TOTALS: [&str; 4] = ["total", "totals", "grand total", "sum"];

/// A file whose header has been found.
pub struct Rows {
    pub(super) layout: Layout,
    input: Box<dyn Read>,
}

/// One row of data, with a cell for each column that has a name.
pub struct Row<'a> {
    record: &'a ByteRecord,
    /// The line after the row's last.
    next_line: u64,
}

impl Row<'_> {
    pub fn cell(&self, column: usize) -> &[u8] {
        bare(&self.record[column])
    }

    fn breaks(&self) -> u64 {
        self.record.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64
    }

    pub fn line(&self) -> u64 {
        self.next_line.saturating_sub(1 + self.breaks())
    }
}

impl Rows {
    /// The header has the column `key`, by default a label, and at least `fewest` columns.
    pub fn open(path: &Path, key: Option<&str>, fewest: usize) -> Result<Self> {
        // This decodes UTF-16 that has its mark, and passes all else through, since categories are only compared.
        let mut input = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(File::open(path)?);
        let mut start = Vec::new();
        input.by_ref().take(START).read_to_end(&mut start)?;
        ensure!(!start.contains(&0), "this is not a text file: unpack it, or save it as CSV in UTF-8");
        let layout = layout::detect(&start, key, fewest)?;
        Ok(Self { layout, input: Box::new(Lines { inner: Cursor::new(start).chain(input), after_return: false }) })
    }

    pub fn column(&self, name: &str) -> Result<usize> {
        let missing = || format!("no column is named `{name}`; the columns are: {}", self.layout.names.join(", "));
        find(&self.layout.names, name)?.with_context(missing)
    }

    /// Rows whose cells are all empty are skipped, unless `keep_empty` and they have all their cells.
    pub fn for_each(self, keep_empty: bool, mut visit: impl FnMut(&Row<'_>) -> Result<()>) -> Result<()> {
        let Layout { delimiter, mut skip, names, .. } = self.layout;
        let width = 1 + names.iter().rposition(|name| !name.is_empty()).unwrap_or(0);
        // A last line break makes every record end in one, so that its line can be counted back from there.
        let mut reader = layout::records(self.input.chain(&b"\n"[..]), delimiter);
        let mut record = ByteRecord::new();
        let mut totals = None;
        while reader.read_byte_record(&mut record)? {
            let filled = record.iter().rposition(|cell| !bare(cell).is_empty()).map_or(0, |last| last + 1);
            if skip > 0 || (filled == 0 && !(keep_empty && record.len() >= width)) {
                skip = skip.saturating_sub(1);
                continue;
            }
            let row = Row { record: &record, next_line: reader.position().line() };
            if record.len() < width || filled > names.len() {
                let hint = if row.breaks() > 0 { "; is a quote left open?" } else { "" };
                bail!("line {} has {} columns, where the header has {width}{hint}", row.line(), record.len());
            }
            totals = TOTALS.iter().any(|word| row.cell(0).eq_ignore_ascii_case(word.as_bytes())).then(|| row.line());
            visit(&row)?;
        }
        if let Some(line) = totals {
            bail!("line {line}, the last, looks like a row of totals: remove it, or move it up if it is data");
        }
        Ok(())
    }
}

/// Turns CRLF and CR into LF, which alone the `csv` crate counts lines by.
struct Lines<R> {
    inner: R,
    after_return: bool,
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        loop {
            let count = self.inner.read(buffer)?;
            let mut kept = 0;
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
