//! Writing tables that are somewhere else, such as in PyTorch, as a checkpoint.

use super::Plan;
use super::catalog::Description;
use super::checkpoint::{KIND, entries};
use crate::file::Writer;
use fbgemm_core::{Error, Result};
use std::path::Path;

/// Takes the rows of each table in turn. The file appears once it is finished.
pub struct TableWriter {
    writer: Writer,
    plan: Plan,
    /// The rows of each table so far.
    written: Vec<usize>,
    /// The tables before this one are whole.
    current: usize,
}

impl TableWriter {
    /// `description` has the `plan`, `table_names` and `feature_names` of the file's own.
    pub fn create(path: &Path, description: serde_json::Value) -> Result<Self> {
        let description = serde_json::from_value::<Description>(description);
        let (plan, catalog) = description.map_err(|error| Error::bad_argument("description", error))?.build()?;
        let entries = entries(&plan).map(|(entry, _)| entry).collect();
        let writer = Writer::create(path, &KIND, catalog.describe(&plan)?, entries)?;
        Ok(Self { writer, written: vec![0; plan.tables().len()], plan, current: 0 })
    }

    /// Adds the next rows of a table. They have no padding.
    pub fn write(&mut self, table: usize, rows: &[u8]) -> Result<()> {
        let used = self.plan.used_bytes(table)?;
        let tables = self.plan.tables();
        while self.current < table && self.written[self.current] == tables[self.current].rows {
            self.current += 1;
        }
        if table != self.current {
            return Err(Error::invalid("table", self.current, table));
        }
        let room = tables[table].rows - self.written[table];
        let count = rows.len() / used;
        if !rows.len().is_multiple_of(used) || count > room {
            let expected = format_args!("at most {room} rows of {used} bytes");
            return Err(Error::invalid("rows", expected, format_args!("{} bytes", rows.len())));
        }
        match self.plan.row_bytes(table).filter(|&padded| padded != used) {
            Some(padded) => {
                let mut bytes = vec![0; count * padded];
                for (to, row) in bytes.chunks_mut(padded).zip(rows.chunks(used)) {
                    to[..used].copy_from_slice(row);
                }
                self.writer.write(&bytes)?;
            }
            None => self.writer.write(rows)?,
        }
        self.written[table] += count;
        Ok(())
    }

    /// Replaces the file, if all rows have come.
    pub fn finish(self) -> Result<()> {
        self.writer.finish()
    }
}
