//! The rows of a Parquet file, with each value as the text that CSV would have.

use super::rows::{Key, Place, Purpose, Row, Rows, Source, Visit};
use anyhow::{Context, Result, anyhow, bail};
use csv::ByteRecord;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;
use std::fs::File;
use std::io::Write;
use std::panic::{self, AssertUnwindSafe};

/// How pandas names its row numbers.
const INDEX: &str = "__index_level_";

pub(super) fn open(file: File, key: Key<'_>) -> Result<Rows> {
    let reader = without_panic(|| Ok(SerializedFileReader::new(file)?))?;
    let fields = reader.metadata().file_metadata().schema().get_fields();
    let name = |name: &str| if name.starts_with(INDEX) { String::new() } else { name.trim().to_owned() };
    let names = match key {
        Key::Positions(positions) => positions.names(fields.len()),
        _ => fields.iter().map(|field| name(field.name())).collect(),
    };
    Ok(Rows { names, is_numbered: false, decimal_comma: false, source: Box::new(reader) })
}

/// The library panics at some damaged pages, and at types that it does not know.
fn without_panic<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let result = panic::catch_unwind(AssertUnwindSafe(read));
    panic::set_hook(hook);
    result.unwrap_or_else(|payload| {
        let cause = payload.downcast_ref::<String>().map_or("", String::as_str);
        Err(anyhow!("this Parquet file is damaged, or has a type that cannot be read. {cause}"))
    })
}

impl Source for SerializedFileReader<File> {
    fn read(self: Box<Self>, columns: &[usize], _: Purpose, visit: Visit<'_>) -> Result<()> {
        let schema = self.metadata().file_metadata().schema();
        let fields = columns.iter().map(|&column| schema.get_fields()[column].clone()).collect();
        let projection = Type::group_type_builder(schema.name()).with_fields(fields).build()?;
        let mut rows = without_panic(|| Ok(self.get_row_iter(Some(projection))?))?;
        let in_order: Vec<_> = (0..columns.len()).collect();
        let mut record = ByteRecord::new();
        let mut cell = Vec::new();
        let mut number = 0;
        while let Some(row) = without_panic(|| Ok(rows.next().transpose()?))? {
            number += 1;
            record.clear();
            for (name, field) in row.get_column_iter() {
                cell.clear();
                write(&mut cell, field).with_context(|| format!("row {number}, column `{name}`"))?;
                record.push_field(&cell);
            }
            visit(&Row { record: &record, columns: &in_order, place: Place::Row(number) })?;
        }
        Ok(())
    }
}

fn write(cell: &mut Vec<u8>, field: &Field) -> Result<()> {
    match field {
        Field::Null => {}
        Field::Str(text) => cell.extend(text.as_bytes()),
        Field::Bytes(bytes) => cell.extend(bytes.data()),
        Field::Float(value) if value.is_nan() => {}
        Field::Double(value) if value.is_nan() => {}
        Field::Float(value) => write!(cell, "{value}")?,
        Field::Double(value) => write!(cell, "{value}")?,
        // The library ends a decimal without places in a point.
        Field::Decimal(_) => cell.extend(field.to_string().trim_end_matches('.').as_bytes()),
        Field::TimestampMillis(time) | Field::TimestampMicros(time) => write!(cell, "{time}")?,
        Field::ListInternal(list) => {
            for (i, element) in list.elements().iter().enumerate() {
                if i > 0 {
                    cell.push(b'|');
                }
                write(cell, element)?;
            }
        }
        Field::Group(_) | Field::MapInternal(_) => {
            bail!("a struct or a map cannot be a feature: name the others with --features")
        }
        other => write!(cell, "{other}")?,
    }
    Ok(())
}
