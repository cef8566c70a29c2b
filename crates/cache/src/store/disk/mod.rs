//! A store's directory, which `docs/large-tables.md` describes.
//!
//! Records are appended to a log, and an index says where each row's latest is. No byte of either is ever overwritten,
//! and each has a checksum that every read verifies. A checkpoint syncs their files, and then commits the list of them
//! to a small database. Those files stay until the next checkpoint, so whatever ends the process leaves the last whole.

mod block;
mod database;
mod directory;
mod index;
mod log;
mod migrate;
mod overlay;
mod reads;
mod rows;
mod run;
mod survey;

pub(super) use rows::Verdict;
pub(crate) use survey::survey;

use directory::{DATABASE, Description, Lock, NEW_DATABASE, VERSION, damage, failure, guarded};
use fbgemm_core::{Context, Error, ErrorKind, Result};
use redb::Database;
use rows::Rows;
use serde_json::Value;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

struct Open {
    database: Database,
    contents: Value,
    rows: Rows,
}

pub(super) struct Disk {
    directory: PathBuf,
    /// None after a failure.
    open: Option<Open>,
    lock: Lock,
}

impl Disk {
    /// Opens or makes a store. `accept` gets the description that the directory has, before anything in it changes.
    /// The index takes up to `memory` bytes.
    pub fn open(
        directory: &Path,
        record_bytes: &[usize],
        memory: usize,
        description: Value,
        accept: impl FnOnce(Value) -> Result<()>,
    ) -> Result<Self> {
        // Files are opened later too, when the process may be in another directory.
        let directory = &std::path::absolute(Path::new(".").join(directory))
            .map_err(|error| directory::cannot_open(directory, error))?;
        let lock = Lock::for_writing(directory)?;
        let make_current = |contents: &Value, old: Option<&Path>| {
            guarded(directory, || migrate::make_current(directory, contents, old, record_bytes, memory))
        };
        if Description::is_due(directory) {
            make_current(&description, None)?;
        }
        let found = Description::read(directory)?;
        accept(found.contents.clone())?;
        let database = found.database(directory)?;
        if found.version < VERSION {
            make_current(&found.contents, database.as_deref())?;
        }
        let open = guarded(directory, || {
            if directory.join(NEW_DATABASE).exists() {
                // The description must not be lost once the old database is. Its writer may have died before its sync.
                directory::sync(directory)?;
                std::fs::rename(directory.join(NEW_DATABASE), directory.join(DATABASE))?;
                directory::sync(directory)?;
            }
            let database = database::builder().open(directory.join(DATABASE))?;
            let rows = database::open_rows(directory, &database, &found.contents, memory)?;
            if rows.record_bytes() != record_bytes {
                return Err(damage("its rows have the wrong lengths").into());
            }
            rows.sweep()?;
            Ok(Open { database, contents: found.contents, rows })
        })?;
        Ok(Self { directory: directory.to_owned(), open: Some(open), lock })
    }

    /// Whether the store can be used.
    pub fn check(&self) -> Result<()> {
        if !self.lock.is_ours() {
            return Err(failure(ErrorKind::Io, &self.directory, "is another process's"));
        }
        if self.open.is_none() {
            let what = "has failed before. Open it again for its last checkpoint";
            return Err(failure(ErrorKind::Io, &self.directory, what));
        }
        Ok(())
    }

    /// A failure closes the store, since it may hold half of a change.
    fn with<T>(&mut self, call: impl FnOnce(&mut Open) -> Result<T, redb::Error>) -> Result<T> {
        self.check()?;
        let open = self.open.as_mut();
        guarded(&self.directory, || call(open.ok_or(redb::Error::DatabaseClosed)?)).inspect_err(|_| self.close())
    }

    fn close(&mut self) {
        let open = self.open.take();
        _ = catch_unwind(AssertUnwindSafe(|| drop(open)));
    }

    /// Fills the records of those rows that exist, and returns which do.
    pub fn get(&mut self, context: &Context, table: usize, ids: &[i64], records: &mut [u8]) -> Result<Vec<bool>> {
        self.with(|open| Ok(open.rows.get(context, table, ids, records)?))
    }

    /// Adds or replaces the records of distinct ids. It is fastest if they ascend.
    pub fn put(&mut self, table: usize, records: &[(i64, &[u8])]) -> Result<()> {
        self.with(|open| Ok(open.rows.put(table, records)?))
    }

    /// Removes the rows of distinct ids, and returns which existed.
    pub fn remove(&mut self, table: usize, ids: &[i64]) -> Result<Vec<bool>> {
        self.with(|open| Ok(open.rows.remove(table, ids)?))
    }

    /// Up to `count` of a table's ids, ascending from `first`.
    pub fn ids_from(&mut self, table: usize, first: i64, count: usize) -> Result<Vec<i64>> {
        self.with(|open| Ok(open.rows.ids_from(table, first, count)?))
    }

    /// Calls `judge` with the id and the record of every row of a table, by ascending id.
    pub fn scan(&mut self, table: usize, judge: impl FnMut(i64, &mut [u8]) -> Verdict) -> Result<()> {
        self.with(|open| Ok(open.rows.scan(table, judge)?))
    }

    /// What the last checkpoint stored under this name.
    pub fn state(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        self.with(|open| database::state(&open.database, name))
    }

    pub fn commit(&mut self, state: &[(&str, &[u8])]) -> Result<()> {
        self.with(|Open { database, contents, rows }| {
            database::commit(database, contents, rows, state)?;
            rows.committed();
            Ok(())
        })
    }

    pub fn damaged(&self, why: impl Display) -> Error {
        failure(ErrorKind::Format, &self.directory, format_args!("is damaged: {why}"))
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // Closing writes to the database, which a forked child must leave to its parent.
        if !self.lock.is_ours() {
            std::mem::forget(self.open.take());
        }
        self.close();
    }
}
