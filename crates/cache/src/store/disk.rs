//! The folder of a store, which `docs/large-tables.md` describes.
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

pub(super) struct Disk {
    folder: PathBuf,
    /// None after a failure. The transaction must be dropped before its database.
    open: Option<(WriteTransaction, Database)>,
    process: u32,
    lock: File,
}

fn failure(kind: ErrorKind, folder: &Path, what: impl Display) -> Error {
    Error::new(kind, format_args!("the store in {} {what}", folder.display()))
}

/// Runs a call of the database, which can panic on a damaged file.
fn guarded<T>(folder: &Path, call: impl FnOnce() -> Result<T, redb::Error>) -> Result<T> {
    use std::io::ErrorKind::{InvalidData, UnexpectedEof};
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(result)) => Ok(result),
        Ok(Err(redb::Error::Io(error))) if !matches!(error.kind(), InvalidData | UnexpectedEof) => {
            Err(failure(ErrorKind::Io, folder, format_args!("has failed, and keeps its last checkpoint: {error}")))
        }
        Ok(Err(error)) => Err(failure(ErrorKind::Format, folder, format_args!("is damaged: {error}"))),
        Err(_) => Err(failure(ErrorKind::Format, folder, "is damaged")),
    }
}

fn draft_of(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.new"))
}

/// Makes a file under another name, and gives it its own once it is whole and on the disk.
fn publish(folder: &Path, name: &str, make: impl FnOnce(File) -> Result<(), redb::Error>) -> Result<()> {
    guarded(folder, || {
        let draft = draft_of(folder, name);
        make(File::options().read(true).write(true).create(true).truncate(true).open(&draft)?)?;
        File::open(&draft)?.sync_all()?;
        fs::rename(draft, folder.join(name))?;
        Ok(File::open(folder)?.sync_all()?)
    })
}

/// What the folder says that it holds. A new folder gets `own`.
fn describe(folder: &Path, own: Value) -> Result<Value> {
    let bad = |what: &dyn Display| failure(ErrorKind::Format, folder, what);
    let text = match fs::read(folder.join(DESCRIPTION)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound && !folder.join(ROWS).exists() => {
            let text = json!({"kind": KIND, "version": VERSION, "contents": own});
            // This tells a folder whose making was cut short from one that has lost its rows.
            guarded(folder, || Ok(File::create(draft_of(folder, ROWS))?))?;
            return publish(folder, DESCRIPTION, |mut file| Ok(writeln!(file, "{text:#}")?)).map(|()| own);
        }
        read => read.map_err(|error| bad(&format_args!("has no readable {DESCRIPTION}: {error}")))?,
    };
    let found = serde_json::from_slice::<Value>(text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&text));
    let found = found.map_err(|error| bad(&format_args!("has a damaged {DESCRIPTION}: {error}")))?;
    match (&found["kind"], &found["version"]) {
        (kind, _) if kind != KIND => Err(bad(&format_args!("has a {DESCRIPTION} that is not of fbgemm-rs"))),
        (_, version) if version != VERSION => {
            Err(bad(&format_args!("has format version {version}, and this release reads only {VERSION}")))
        }
        _ => Ok(found["contents"].clone()),
    }
}

impl Disk {
    /// Opens or makes a store. `accept` gets the description that the folder has, before anything in it changes.
    pub fn open(folder: &Path, cache: usize, own: Value, accept: impl FnOnce(Value) -> Result<()>) -> Result<Self> {
        let unusable = |error| failure(ErrorKind::Io, folder, format_args!("cannot be opened: {error}"));
        let lock = fs::create_dir_all(folder).and_then(|()| File::create(folder.join("lock"))).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => failure(ErrorKind::Io, folder, "has a writer already"),
            TryLockError::Error(error) => unusable(error),
        })?;
        accept(describe(folder, own)?)?;
        if !folder.join(ROWS).exists() {
            if !draft_of(folder, ROWS).exists() {
                let what = format_args!("has no {ROWS}: restore it, or remove {DESCRIPTION} to start anew");
                return Err(failure(ErrorKind::Format, folder, what));
            }
            publish(folder, ROWS, |file| {
                Ok(Database::builder().set_cache_size(0).create_with_backend(FileBackend::new(file)).map(drop)?)
            })?;
        }
        let open = guarded(folder, || {
            let database =
                Database::builder().set_cache_size(cache).set_check_integrity_on_open(true).open(folder.join(ROWS))?;
            Ok((database.begin_write()?, database))
        })?;
        Ok(Self { folder: folder.to_owned(), open: Some(open), process: std::process::id(), lock })
    }

    /// Whether the store can be used.
    pub fn check(&self) -> Result<()> {
        match self.open {
            _ if self.process != std::process::id() => {
                Err(failure(ErrorKind::Io, &self.folder, "is another process's"))
            }
            None => {
                Err(failure(ErrorKind::Io, &self.folder, "has failed before. Open it again for its last checkpoint"))
            }
            Some(_) => Ok(()),
        }
    }

    /// A failure closes the store, since the transaction may hold half of a change.
    fn with<T>(
        &mut self,
        call: impl FnOnce(&mut Option<(WriteTransaction, Database)>) -> Result<T, redb::Error>,
    ) -> Result<T> {
        self.check()?;
        guarded(&self.folder, || call(&mut self.open)).inspect_err(|_| self.close())
    }

    fn close(&mut self) {
        let open = self.open.take();
        _ = catch_unwind(AssertUnwindSafe(|| drop(open)));
    }

    pub fn rows<T>(&mut self, table: u32, call: impl FnOnce(&mut Rows<'_>) -> Result<T, redb::Error>) -> Result<T> {
        self.with(|open| {
            let (transaction, _) = open.as_ref().ok_or(redb::Error::DatabaseClosed)?;
            call(&mut transaction.open_table(TableDefinition::new(&format!("rows.{table}")))?)
        })
    }

    /// What the last checkpoint stored under this name.
    pub fn state(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        self.with(|open| {
            let (transaction, _) = open.as_ref().ok_or(redb::Error::DatabaseClosed)?;
            Ok(transaction.open_table(STATE)?.get(name)?.map(|value| value.value().to_vec()))
        })
    }

    pub fn commit(&mut self, state: &[(&str, &[u8])]) -> Result<()> {
        self.with(|open| {
            let (mut transaction, database) = open.take().ok_or(redb::Error::DatabaseClosed)?;
            let stored = state.iter().try_for_each(|(name, value)| -> Result<(), redb::Error> {
                Ok(transaction.open_table(STATE)?.insert(name, value).map(drop)?)
            });
            // This commits in two phases, so that a damaged checkpoint is an error and not a return to the one before.
            transaction.set_quick_repair(true);
            stored.and_then(|()| Ok(transaction.commit()?))?;
            *open = Some((database.begin_write()?, database));
            Ok(())
        })
    }

    pub fn damaged(&self, why: impl Display) -> Error {
        failure(ErrorKind::Format, &self.folder, format_args!("is damaged: {why}"))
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
