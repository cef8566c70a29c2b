//! The files of a store's directory: their names, the lock, the description, and the errors that they give.

use fbgemm_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};
use std::collections::HashSet;
use std::fmt::{self, Display};
use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

const KIND: &str = "fbgemm-rs store";
pub(super) const VERSION: u64 = 2;
pub(super) const DESCRIPTION: &str = "store.json";
pub(super) const DATABASE: &str = "rows.redb";
/// The first database of this version, until the description says that it counts.
pub(super) const NEW_DATABASE: &str = "rows.redb.new";
const LOCK: &str = "lock";

pub(super) fn failure(kind: ErrorKind, directory: &Path, what: impl Display) -> Error {
    Error::new(kind, format_args!("the store in {} {what}", directory.display()))
}

pub(super) fn damage(why: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}

/// Runs a call that uses the files. The database can panic on a damaged one.
pub(super) fn guarded<T>(directory: &Path, call: impl FnOnce() -> Result<T, redb::Error>) -> Result<T> {
    use io::ErrorKind::{InvalidData, UnexpectedEof};
    let damaged = |why: &dyn Display| failure(ErrorKind::Format, directory, format_args!("is damaged: {why}"));
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(result)) => Ok(result),
        Ok(Err(redb::Error::Io(error))) if matches!(error.kind(), InvalidData | UnexpectedEof) => Err(damaged(&error)),
        Ok(Err(redb::Error::Io(error))) => {
            Err(failure(ErrorKind::Io, directory, format_args!("has failed, and keeps its last checkpoint: {error}")))
        }
        Ok(Err(error)) => Err(damaged(&error)),
        Err(_) => Err(failure(ErrorKind::Format, directory, "is damaged")),
    }
}

/// A seed for the checksums of a new file, so that no other file passes for it.
pub(super) fn new_salt() -> u64 {
    RandomState::new().hash_one(())
}

/// A file of the log or of the index.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum FileName {
    Segment(u64),
    Run(u64),
}

impl Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(start) => write!(f, "{start:016x}.rows"),
            Self::Run(number) => write!(f, "{number:016x}.index"),
        }
    }
}

impl FileName {
    fn parse(name: &str) -> Option<Self> {
        let number = u64::from_str_radix(name.get(..16)?, 16).ok()?;
        [Self::Segment(number), Self::Run(number)].into_iter().find(|own| own.to_string() == name)
    }

    pub fn path(self, directory: &Path) -> PathBuf {
        directory.join(self.to_string())
    }

    /// Opens it for reading.
    pub fn open(self, directory: &Path) -> io::Result<File> {
        File::open(self.path(directory)).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => damage(format_args!("it has lost {self}")),
            _ => error,
        })
    }
}

/// The files of the log and the index, in use or not. The directory may hold others, which are not the store's.
fn list(directory: &Path) -> io::Result<Vec<FileName>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(directory)? {
        names.extend(entry?.file_name().to_str().and_then(FileName::parse));
    }
    Ok(names)
}

/// Removes the files of the log and the index but these.
pub(super) fn sweep(directory: &Path, kept: &HashSet<FileName>) -> io::Result<()> {
    let mut unused = list(directory)?.into_iter().filter(|name| !kept.contains(name));
    unused.try_for_each(|name| fs::remove_file(name.path(directory)))
}

/// The size of all the store's files.
pub(super) fn bytes(directory: &Path) -> io::Result<u64> {
    let mut paths: Vec<_> = list(directory)?.into_iter().map(|name| name.path(directory)).collect();
    paths.extend([DESCRIPTION, DATABASE, NEW_DATABASE].map(|name| directory.join(name)));
    paths.iter().filter(|path| path.exists()).map(|path| Ok(path.metadata()?.len())).sum()
}

/// Makes the names in a directory durable.
pub(super) fn sync(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Makes the directory, and those above it, so that a power loss does not take them back.
fn create(directory: &Path) -> io::Result<()> {
    let missing = directory.ancestors().take_while(|path| !path.exists()).count();
    fs::create_dir_all(directory)?;
    directory.ancestors().skip(1).take(missing).try_for_each(sync)
}

pub(super) fn cannot_open(directory: &Path, error: io::Error) -> Error {
    failure(ErrorKind::Io, directory, format_args!("cannot be opened: {error}"))
}

/// A lock on a directory.
pub(super) struct Lock {
    file: File,
    /// The id of the process that took it.
    process: u32,
}

impl Lock {
    /// It makes the directory if need be.
    pub fn for_writing(directory: &Path) -> Result<Self> {
        let file = create(directory).and_then(|()| File::create(directory.join(LOCK)));
        Self::take(directory, file, File::try_lock)
    }

    /// A directory without the lock's file has no writer.
    pub fn for_reading(directory: &Path) -> Result<Option<Self>> {
        let path = directory.join(LOCK);
        path.exists().then(|| Self::take(directory, File::open(path), File::try_lock_shared)).transpose()
    }

    fn take(directory: &Path, file: io::Result<File>, lock: fn(&File) -> Result<(), TryLockError>) -> Result<Self> {
        let file = file.map_err(|error| cannot_open(directory, error))?;
        lock(&file).map_err(|error| match error {
            TryLockError::WouldBlock if file.try_lock_shared().is_ok() => {
                failure(ErrorKind::Io, directory, "is being inspected")
            }
            TryLockError::WouldBlock => failure(ErrorKind::Io, directory, "has a writer already"),
            TryLockError::Error(error) => cannot_open(directory, error),
        })?;
        Ok(Self { file, process: std::process::id() })
    }

    /// False in a forked child.
    pub fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Forked children share the lock, so closing its file would not end it.
        if self.is_ours() {
            _ = self.file.unlock();
        }
    }
}

/// What a directory says that it holds.
pub(super) struct Description {
    pub version: u64,
    pub contents: Value,
}

impl Description {
    /// Whether the directory has none, and no rows that would need one.
    pub fn is_due(directory: &Path) -> bool {
        let has = |name| directory.join(name).exists();
        !has(DESCRIPTION) && !has(DATABASE) && list(directory).is_ok_and(|names| names.is_empty())
    }

    pub fn read(directory: &Path) -> Result<Self> {
        let bad = |what: &dyn Display| failure(ErrorKind::Format, directory, what);
        let text = fs::read(directory.join(DESCRIPTION));
        let text = text.map_err(|error| bad(&format_args!("has no readable {DESCRIPTION}: {error}")))?;
        // An editor may have added a byte order mark.
        let found = serde_json::from_slice::<Value>(text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&text));
        let found = found.map_err(|error| bad(&format_args!("has a damaged {DESCRIPTION}: {error}")))?;
        if found["kind"] != KIND {
            return Err(bad(&format_args!("has a {DESCRIPTION} that is not of fbgemm-rs")));
        }
        let version = &found["version"];
        match version.as_u64() {
            Some(version @ 1..=VERSION) => Ok(Self { version, contents: found["contents"].clone() }),
            _ => Err(bad(&format_args!("has format version {version}, and this release reads only 1 to {VERSION}"))),
        }
    }

    /// Writes one of this version, atomically and durably.
    pub fn publish(directory: &Path, contents: &Value) -> io::Result<()> {
        let temporary = directory.join(format!("{DESCRIPTION}.new"));
        let mut file = File::create(&temporary)?;
        let text = json!({"kind": KIND, "version": VERSION, "contents": contents});
        file.write_all(format!("{text:#}\n").as_bytes())?;
        file.sync_all()?;
        fs::rename(temporary, directory.join(DESCRIPTION))?;
        sync(directory)
    }

    /// The database's file. None in a directory of version 1 whose creation was interrupted.
    pub fn database(&self, directory: &Path) -> Result<Option<PathBuf>> {
        let [old, new] = [DATABASE, NEW_DATABASE].map(|name| directory.join(name));
        match (old.exists(), new.exists()) {
            (_, true) if self.version == VERSION => Ok(Some(new)),
            (true, _) => Ok(Some(old)),
            (false, true) => Ok(None),
            (false, false) => {
                let what = format_args!("has no {DATABASE}: restore it, or empty the directory to start anew");
                Err(failure(ErrorKind::Format, directory, what))
            }
        }
    }
}
