//! The rows of delimited text.

use super::cells::bare;
use super::layout::{self, Layout};
use super::lines::records;
use super::rows::{Key, Place, Purpose, Row, Rows, Source, Visit};
use anyhow::{Result, bail, ensure};
use csv::ByteRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::io::{Cursor, Read};

/// The bytes in which the header must lie.
const START: u64 = 1 << 20;

/// What a spreadsheet calls its row of sums.
const TOTALS: [&str; 4] = ["total", "totals", "grand total", "sum"];

pub fn open(input: impl Read + 'static, key: Key<'_>) -> Result<Rows> {
    // This decodes UTF-16 that has its mark, and passes all else through, since categories are only compared.
    let mut input = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    let mut start = Vec::new();
    input.by_ref().take(START).read_to_end(&mut start)?;
    ensure!(!start.contains(&0), "this is not a text file, gzip or Parquet: unpack it, or save it as CSV in UTF-8");
    let layout = layout::detect(&start, key)?;
    Ok(Rows {
        names: layout.names.clone(),
        is_numbered: layout.is_numbered,
        decimal_comma: layout.delimiter == b';',
        source: Box::new(Text { layout, input: Box::new(Cursor::new(start).chain(input)) }),
    })
}

struct Text {
    layout: Layout,
    input: Box<dyn Read>,
}

impl Source for Text {
    fn read(self: Box<Self>, columns: &[usize], purpose: Purpose, visit: Visit<'_>) -> Result<()> {
        let Layout { delimiter, mut skip, names, .. } = self.layout;
        let named = names.iter().rposition(|name| !name.is_empty());
        let width = 1 + columns.iter().copied().chain(named).max().unwrap_or(0);
        let mut reader = records(self.input, delimiter, width == 1);
        let mut record = ByteRecord::new();
        let mut totals = None;
        while reader.read_byte_record(&mut record)? {
            let filled = record.iter().rposition(|cell| !bare(cell).is_empty()).map_or(0, |last| last + 1);
            if skip > 0 {
                skip -= usize::from(filled > 0);
                continue;
            }
            if filled == 0 && (purpose == Purpose::Learning || record.len() < width) {
                continue;
            }
            let row = Row { record: &record, columns, place: Place::BeforeLine(reader.position().line()) };
            if record.len() < width || filled > names.len() {
                let hint = if record.as_slice().contains(&b'\n') { "; is a quote left open?" } else { "" };
                let others = if self.layout.is_numbered { "most have" } else { "the header has" };
                bail!("{} has {} columns, where {others} {width}{hint}", row.place(), record.len());
            }
            let is_totals = TOTALS.iter().any(|word| bare(&record[0]).eq_ignore_ascii_case(word.as_bytes()));
            totals = (is_totals && purpose == Purpose::Learning).then(|| row.place());
            visit(&row)?;
        }
        if let Some(place) = totals {
            bail!("{place}, the last, looks like a row of totals: remove it, or move it up if it is data");
        }
        Ok(())
    }
}
