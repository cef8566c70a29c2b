//! A store's directory, which `docs/large-tables.md` describes.
//!
//! All writes since the last checkpoint are one open transaction of a copy-on-write B-tree, whose pages go to the file
//! as its cache fills. A checkpoint commits it. Whatever else ends the process leaves the last commit as it was.
//!
//! The database trusts the pages that it reads, so opening verifies the checksums of all of them.

use fbgemm_core::{Error, ErrorKind, Result};
use redb::backends::FileBackend;
use redb::{Database, ReadableTable, Table, TableDefinition, WriteTransaction};
use serde_json::{Value, json};
use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

const KIND: &str = "fbgemm-rs store";
const VERSION: u64 = 1;
const DESCRIPTION: &str = "store.json";
const ROWS: &str = "rows.redb";
const STATE: TableDefinition<'_, &str, &[u8]> = TableDefinition::new("state");

pub(super) type Rows<'a> = Table<'a, i64, &'static [u8]>;

/// The transaction comes first, since it must be dropped before its database.
struct Open {
    transaction: WriteTransaction,
    database: Database,
}

pub(super) struct Disk {
    directory: PathBuf,
    /// None after a failure.
    open: Option<Open>,
    /// The id of the process that opened it.
    process: u32,
    lock: File,
}

fn failure(kind: ErrorKind, directory: &Path, what: impl Display) -> Error {
    Error::new(kind, format_args!("the store in {} {what}", directory.display()))
}

/// Runs a call of the database, which can panic on a damaged file.
fn guarded<T>(directory: &Path, call: impl FnOnce() -> Result<T, redb::Error>) -> Result<T> {
    use std::io::ErrorKind::{InvalidData, UnexpectedEof};
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(result)) => Ok(result),
        Ok(Err(redb::Error::Io(error))) if !matches!(error.kind(), InvalidData | UnexpectedEof) => {
            Err(failure(ErrorKind::Io, directory, format_args!("has failed, and keeps its last checkpoint: {error}")))
        }
        Ok(Err(error)) => Err(failure(ErrorKind::Format, directory, format_args!("is damaged: {error}"))),
        Err(_) => Err(failure(ErrorKind::Format, directory, "is damaged")),
    }
}

fn temporary_path(directory: &Path, name: &str) -> PathBuf {
    directory.join(format!("{name}.new"))
}

/// Writes a file atomically: under a temporary name, which is renamed once the file is complete and synced.
fn publish(directory: &Path, name: &str, make: impl FnOnce(File) -> Result<(), redb::Error>) -> Result<()> {
    guarded(directory, || {
        let temporary = temporary_path(directory, name);
        make(File::options().read(true).write(true).create(true).truncate(true).open(&temporary)?)?;
        File::open(&temporary)?.sync_all()?;
        fs::rename(temporary, directory.join(name))?;
        Ok(File::open(directory)?.sync_all()?)
    })
}

/// What the directory says that it holds. A new directory gets `description`.
fn describe(directory: &Path, description: Value) -> Result<Value> {
    let bad = |what: &dyn Display| failure(ErrorKind::Format, directory, what);
    let text = match fs::read(directory.join(DESCRIPTION)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound && !directory.join(ROWS).exists() => {
            let text = json!({"kind": KIND, "version": VERSION, "contents": description});
            // This tells a directory whose creation was interrupted from one that has lost its rows.
            guarded(directory, || Ok(File::create(temporary_path(directory, ROWS))?))?;
            publish(directory, DESCRIPTION, |mut file| Ok(writeln!(file, "{text:#}")?))?;
            return Ok(description);
        }
        read => read.map_err(|error| bad(&format_args!("has no readable {DESCRIPTION}: {error}")))?,
    };
    // An editor may have added a byte order mark.
    let found = serde_json::from_slice::<Value>(text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&text));
    let found = found.map_err(|error| bad(&format_args!("has a damaged {DESCRIPTION}: {error}")))?;
    if found["kind"] != KIND {
        return Err(bad(&format_args!("has a {DESCRIPTION} that is not of fbgemm-rs")));
    }
    let version = &found["version"];
    if version != VERSION {
        return Err(bad(&format_args!("has format version {version}, and this release reads only {VERSION}")));
    }
    Ok(found["contents"].clone())
}

impl Disk {
    /// Opens or makes a store. `accept` gets the description that the directory has, before anything in it changes.
    pub fn open(
        directory: &Path,
        page_cache: usize,
        description: Value,
        accept: impl FnOnce(Value) -> Result<()>,
    ) -> Result<Self> {
        let unusable = |error| failure(ErrorKind::Io, directory, format_args!("cannot be opened: {error}"));
        let lock =
            fs::create_dir_all(directory).and_then(|()| File::create(directory.join("lock"))).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => failure(ErrorKind::Io, directory, "has a writer already"),
            TryLockError::Error(error) => unusable(error),
        })?;
        accept(describe(directory, description)?)?;
        if !directory.join(ROWS).exists() {
            if !temporary_path(directory, ROWS).exists() {
                let what = format_args!("has no {ROWS}: restore it, or remove {DESCRIPTION} to start anew");
                return Err(failure(ErrorKind::Format, directory, what));
            }
            publish(directory, ROWS, |file| {
                Database::builder().set_cache_size(0).create_with_backend(FileBackend::new(file))?;
                Ok(())
            })?;
        }
        let open = guarded(directory, || {
            let database = Database::builder()
                .set_cache_size(page_cache)
                .set_check_integrity_on_open(true)
                .open(directory.join(ROWS))?;
            Ok(Open { transaction: database.begin_write()?, database })
        })?;
        Ok(Self { directory: directory.to_owned(), open: Some(open), process: std::process::id(), lock })
    }

    /// Whether the store can be used.
    pub fn check(&self) -> Result<()> {
        if self.process != std::process::id() {
            return Err(failure(ErrorKind::Io, &self.directory, "is another process's"));
        }
        if self.open.is_none() {
            let what = "has failed before. Open it again for its last checkpoint";
            return Err(failure(ErrorKind::Io, &self.directory, what));
        }
        Ok(())
    }

    /// A failure closes the store, since the transaction may hold half of a change.
    fn with<T>(&mut self, call: impl FnOnce(&mut Option<Open>) -> Result<T, redb::Error>) -> Result<T> {
        self.check()?;
        guarded(&self.directory, || call(&mut self.open)).inspect_err(|_| self.close())
    }

    fn close(&mut self) {
        let open = self.open.take();
        _ = catch_unwind(AssertUnwindSafe(|| drop(open)));
    }

    pub fn rows<T>(&mut self, table: u32, call: impl FnOnce(&mut Rows<'_>) -> Result<T, redb::Error>) -> Result<T> {
        self.with(|open| {
            let Open { transaction, .. } = open.as_ref().ok_or(redb::Error::DatabaseClosed)?;
            call(&mut transaction.open_table(TableDefinition::new(&format!("rows.{table}")))?)
        })
    }

    /// What the last checkpoint stored under this name.
    pub fn state(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        self.with(|open| {
            let Open { transaction, .. } = open.as_ref().ok_or(redb::Error::DatabaseClosed)?;
            Ok(transaction.open_table(STATE)?.get(name)?.map(|value| value.value().to_vec()))
        })
    }

    pub fn commit(&mut self, state: &[(&str, &[u8])]) -> Result<()> {
        self.with(|open| {
            let mut current = open.take().ok_or(redb::Error::DatabaseClosed)?;
            for (name, value) in state {
                current.transaction.open_table(STATE)?.insert(name, value)?;
            }
            // This commits in two phases, so that a damaged checkpoint is an error and not a return to the one before.
            current.transaction.set_quick_repair(true);
            let Open { transaction, database } = current;
            transaction.commit()?;
            *open = Some(Open { transaction: database.begin_write()?, database });
            Ok(())
        })
    }

    pub fn damaged(&self, why: impl Display) -> Error {
        failure(ErrorKind::Format, &self.directory, format_args!("is damaged: {why}"))
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // Closing writes to the file, which a forked child must leave to its parent.
        if self.process != std::process::id() {
            std::mem::forget(self.open.take());
            return;
        }
        self.close();
        // Forked children share the lock, so closing its file would not end it.
        _ = self.lock.unlock();
    }
}
