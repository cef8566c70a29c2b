//! Making a directory of this version, from nothing or from one of version 1.
//!
//! Version 1 has each table's records in the database itself, by id. They are copied to a log and an index, with a new
//! database beside the old one, which is only read. Then the new description replaces the old, atomically. Until then the
//! directory is whole as version 1, and from then on as this version, whose opening puts the new database in its place.

use super::database::{self, MANIFEST, State};
use super::directory::{self, Description, NEW_DATABASE, damage};
use super::rows::{Manifest, PASS_BYTES, Rows};
use redb::backends::FileBackend;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, ReadableTableMetadata};
use redb::{TableDefinition, TableError};
use serde_json::Value;
use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;

/// A database of version 1, verified.
pub(super) struct Version1 {
    database: Database,
    pub state: State,
}

impl Version1 {
    pub fn open(path: &Path) -> Result<Self, redb::Error> {
        let database = database::open_untouched(path)?;
        let state = database::whole_state(&database)?;
        if state.contains_key(MANIFEST) {
            return Err(damage("its description is of version 1, but its rows are not").into());
        }
        Ok(Self { database, state })
    }

    fn table(&self, table: usize) -> Result<Option<ReadOnlyTable<i64, &'static [u8]>>, redb::Error> {
        match self.database.begin_read()?.open_table(TableDefinition::new(&format!("rows.{table}"))) {
            Err(TableError::TableDoesNotExist(_)) => Ok(None),
            rows => Ok(Some(rows?)),
        }
    }

    pub fn row_count(&self, table: usize) -> Result<u64, redb::Error> {
        Ok(self.table(table)?.map_or(Ok(0), |rows| rows.len())?)
    }

    fn copy_table(&self, table: usize, rows: &mut Rows) -> Result<(), redb::Error> {
        let Some(old) = self.table(table)? else { return Ok(()) };
        let record_bytes = rows.record_bytes()[table];
        let mut entries = old.iter()?;
        loop {
            let chunk = entries.by_ref().take(PASS_BYTES.div_ceil(record_bytes)).collect::<Result<Vec<_>, _>>()?;
            let records: Vec<_> = chunk.iter().map(|(id, record)| (id.value(), record.value())).collect();
            if records.is_empty() {
                return Ok(());
            }
            if let Some((id, _)) = records.iter().find(|(_, record)| record.len() != record_bytes) {
                return Err(damage(format_args!("row {id} of table {table} has the wrong length")).into());
            }
            rows.put(table, &records)?;
        }
    }
}

/// Gives a directory the files and the description of this version, with the contents of the database `old`, if any.
pub(super) fn make_current(
    directory: &Path,
    contents: &Value,
    old: Option<&Path>,
    record_bytes: &[usize],
    memory: usize,
) -> Result<(), redb::Error> {
    let old = old.map(Version1::open).transpose()?;
    // An earlier attempt may have left files.
    let discard = || directory::sweep(directory, &HashSet::new());
    discard()?;
    if let Err(error) = write_files(directory, contents, old.as_ref(), record_bytes, memory) {
        // They may be what has filled the disk.
        _ = discard();
        if old.is_some() {
            _ = fs::remove_file(directory.join(NEW_DATABASE));
        }
        return Err(error);
    }
    Ok(Description::publish(directory, contents)?)
}

fn write_files(
    directory: &Path,
    contents: &Value,
    old: Option<&Version1>,
    record_bytes: &[usize],
    memory: usize,
) -> Result<(), redb::Error> {
    let mut rows = Rows::open(directory, Manifest::empty(record_bytes), Vec::new(), memory)?;
    let mut state = Vec::new();
    if let Some(old) = old {
        (0..record_bytes.len()).try_for_each(|table| old.copy_table(table, &mut rows))?;
        state.extend(old.state.iter().map(|(name, value)| (&name[..], &value[..])));
    }
    let file = File::options().read(true).write(true).create(true).truncate(true).open(directory.join(NEW_DATABASE))?;
    let database = database::builder().create_with_backend(FileBackend::new(file))?;
    database::commit(&database, contents, &mut rows, &state)?;
    database.close()?;
    Ok(directory::sync(directory)?)
}
