//! The records on the disk, by table and id: a log, an index of it, and the collection of the log's garbage.

use super::directory::{self, FileName, damage};
use super::index::{ABSENT, Index, id_of, key};
use super::log::{self, Log, Segment};
use super::run::RunHeader;
use fbgemm_core::Context;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

/// The bytes that a pass over a table or a segment reads at a time.
pub(super) const PASS_BYTES: usize = 1 << 19;

/// What a scan does with a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum Verdict {
    Keep,
    /// Its record has been changed.
    Rewrite,
    Remove,
}

/// The files of a checkpoint. The fields' names are part of the stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    /// The bytes of each table's records.
    pub record_bytes: Vec<usize>,
    segments: Vec<Segment>,
    runs: Vec<RunHeader>,
}

impl Manifest {
    pub fn empty(record_bytes: &[usize]) -> Self {
        Self { record_bytes: record_bytes.to_vec(), segments: vec![Segment::new(ABSENT + 1)], runs: Vec::new() }
    }
}

/// A frame that the index points to.
struct LiveFrame<'a> {
    address: u64,
    table: usize,
    id: i64,
    record: &'a [u8],
}

pub(super) struct Rows {
    directory: PathBuf,
    record_bytes: Vec<usize>,
    log: Log,
    index: Index,
    /// The files of the last checkpoint, which must stay until the next.
    checkpointed: HashSet<FileName>,
    /// For the reads that writing needs.
    one_thread: Context,
}

impl Rows {
    /// It changes no file, and reads none. The index keeps up to `memory` bytes of changes in RAM.
    pub fn open(directory: &Path, manifest: Manifest, tail: Vec<u8>, memory: usize) -> io::Result<Self> {
        let mut rows = Self {
            directory: directory.to_owned(),
            record_bytes: manifest.record_bytes,
            log: Log::open(directory, manifest.segments, tail)?,
            index: Index::open(directory, &manifest.runs, memory)?,
            checkpointed: HashSet::new(),
            one_thread: Context::cpu().with_threads(1).map_err(io::Error::other)?,
        };
        rows.check_files()?;
        rows.checkpointed = rows.file_names();
        Ok(rows)
    }

    pub fn record_bytes(&self) -> &[usize] {
        &self.record_bytes
    }

    /// The files in use, each with the bytes that it must have.
    fn files(&self) -> impl Iterator<Item = (FileName, u64)> {
        self.log.files().chain(self.index.headers().map(|run| (FileName::Run(run.number), run.bytes)))
    }

    fn file_names(&self) -> HashSet<FileName> {
        self.files().map(|(name, _)| name).collect()
    }

    fn check_files(&self) -> io::Result<()> {
        for (name, bytes) in self.files() {
            let found = name.open(&self.directory)?.metadata()?.len();
            if found < bytes {
                return Err(damage(format_args!("{name} has only {found} of its {bytes} bytes")));
            }
        }
        Ok(())
    }

    /// Removes the files that neither the rows nor the last checkpoint need.
    pub fn sweep(&self) -> io::Result<()> {
        directory::sweep(&self.directory, &(&self.file_names() | &self.checkpointed))
    }

    /// Makes the files durable, and returns what a checkpoint must hold to find them, and the log's tail.
    pub fn sync(&mut self) -> io::Result<(Manifest, &[u8])> {
        self.index.sync()?;
        self.log.sync()?;
        self.check_files()?;
        if !self.file_names().is_subset(&self.checkpointed) {
            directory::sync(&self.directory)?;
        }
        let segments = self.log.segments().to_vec();
        let runs = self.index.headers().collect();
        Ok((Manifest { record_bytes: self.record_bytes.clone(), segments, runs }, self.log.tail()))
    }

    /// To be called once what `sync` gave is the last checkpoint.
    pub fn committed(&mut self) {
        self.checkpointed = self.file_names();
        // The checkpoint stands whatever becomes of this, and the next sweep tries again.
        _ = self.sweep();
    }

    /// Fills the records of those rows that exist, and returns which do.
    pub fn get(&self, context: &Context, table: usize, ids: &[i64], records: &mut [u8]) -> io::Result<Vec<bool>> {
        let addresses = self.index.locate(context, ids.iter().map(|&id| key(table, id)))?;
        let wanted = addresses.iter().copied().zip(records.chunks_mut(self.record_bytes[table]));
        self.log.read(context, wanted.filter(|&(address, _)| address != ABSENT))?;
        Ok(addresses.iter().map(|&address| address != ABSENT).collect())
    }

    /// Adds or replaces the records of distinct ids.
    pub fn put(&mut self, table: usize, records: &[(i64, &[u8])]) -> io::Result<()> {
        let addresses = self.index.locate(&self.one_thread, records.iter().map(|&(id, _)| key(table, id)))?;
        for (&(id, record), old) in records.iter().zip(addresses) {
            self.replace(table, id, old, Some(record))?;
        }
        self.tidy()
    }

    /// Removes the rows of distinct ids, and returns which existed.
    pub fn remove(&mut self, table: usize, ids: &[i64]) -> io::Result<Vec<bool>> {
        let addresses = self.index.locate(&self.one_thread, ids.iter().map(|&id| key(table, id)))?;
        for (&id, &old) in ids.iter().zip(&addresses).filter(|&(_, &old)| old != ABSENT) {
            self.replace(table, id, old, None)?;
        }
        self.tidy()?;
        Ok(addresses.iter().map(|&address| address != ABSENT).collect())
    }

    /// Gives the row that is at the address `old` a new record, or none.
    fn replace(&mut self, table: usize, id: i64, old: u64, record: Option<&[u8]>) -> io::Result<()> {
        if old != ABSENT {
            self.log.release(old, self.record_bytes[table])?;
        }
        let address = record.map_or(Ok(ABSENT), |record| self.log.append(table, id, record))?;
        self.index.set(key(table, id), address);
        Ok(())
    }

    /// Up to `count` of a table's ids, ascending from `first`. It reads only the index.
    pub fn ids_from(&self, table: usize, first: i64, count: usize) -> io::Result<Vec<i64>> {
        let end = key(table, i64::MAX);
        let entries = self.index.entries_from(key(table, first));
        let of_table = entries.take_while(|entry| !matches!(entry, Ok((k, _)) if *k > end));
        of_table.take(count).map(|entry| entry.map(|(key, _)| id_of(key))).collect()
    }

    /// Calls `judge` on every row of a table, by ascending id.
    pub fn scan(&mut self, table: usize, mut judge: impl FnMut(i64, &mut [u8]) -> Verdict) -> io::Result<()> {
        let record_bytes = self.record_bytes[table];
        let end = key(table, i64::MAX);
        let mut start = key(table, i64::MIN);
        let mut records = Vec::new();
        loop {
            let of_table = self.index.entries_from(start).take_while(|entry| !matches!(entry, Ok((k, _)) if *k > end));
            let entries = of_table.take(PASS_BYTES.div_ceil(record_bytes)).collect::<io::Result<Vec<_>>>()?;
            let Some(&(last, _)) = entries.last() else { return Ok(()) };
            start = last + 1;
            records.resize(entries.len() * record_bytes, 0);
            let addresses = entries.iter().map(|&(_, address)| address);
            self.log.read(&self.one_thread, addresses.zip(records.chunks_mut(record_bytes)))?;
            for ((key, address), record) in entries.into_iter().zip(records.chunks_mut(record_bytes)) {
                let id = id_of(key);
                match judge(id, record) {
                    Verdict::Keep => {}
                    Verdict::Rewrite => self.replace(table, id, address, Some(record))?,
                    Verdict::Remove => self.replace(table, id, address, None)?,
                }
            }
            self.tidy()?;
        }
    }

    /// Brings the index's RAM and the log's garbage back within their bounds. It may move any row.
    fn tidy(&mut self) -> io::Result<()> {
        self.flush_index_if_full()?;
        self.log.seal_if_full()?;
        loop {
            if self.log.drop_empty() {
                self.sweep()?;
            }
            let Some(victim) = self.log.victim() else { return Ok(()) };
            self.collect(victim)?;
        }
    }

    fn flush_index_if_full(&mut self) -> io::Result<()> {
        if self.index.is_full() {
            self.index.flush()?;
            self.sweep()?;
        }
        Ok(())
    }

    /// Moves a segment's rows to the head of the log.
    fn collect(&mut self, segment: Segment) -> io::Result<()> {
        self.walk(segment, |rows, frames| {
            for frame in frames {
                rows.replace(frame.table, frame.id, frame.address, Some(frame.record))?;
            }
            rows.flush_index_if_full()
        })
    }

    /// Verifies every frame of a segment, and calls `each` with some of the live ones at a time.
    fn walk(
        &mut self,
        segment: Segment,
        mut each: impl FnMut(&mut Self, &[LiveFrame<'_>]) -> io::Result<()>,
    ) -> io::Result<()> {
        let longest = log::HEADER + self.record_bytes.iter().max().unwrap_or(&0);
        let mut buffer = Vec::new();
        let mut address = segment.start;
        let mut live = 0;
        while address < segment.end() {
            buffer.resize((segment.end() - address).min(PASS_BYTES.max(longest) as u64) as usize, 0);
            self.log.read_raw(&segment, address, &mut buffer)?;
            let mut frames = Vec::new();
            let mut rest = &buffer[..];
            while let Some((table, id)) = log::table_and_id(rest) {
                let len = self.record_bytes.get(table).map(|bytes| log::HEADER + bytes);
                let Some((frame, after)) = len.and_then(|len| rest.split_at_checked(len)) else { break };
                frames.push(LiveFrame { address, table, id, record: segment.verify(address, frame)? });
                address += frame.len() as u64;
                rest = after;
            }
            // The buffer has room for any frame that is intact.
            if frames.is_empty() {
                return Err(segment.damaged_at(address));
            }
            let keys = frames.iter().map(|frame| key(frame.table, frame.id));
            let mut current = self.index.locate(&self.one_thread, keys)?.into_iter();
            frames.retain(|frame| current.next() == Some(frame.address));
            live += frames.iter().map(|frame| (log::HEADER + frame.record.len()) as u64).sum::<u64>();
            each(self, &frames)?;
        }
        if live != segment.live {
            return Err(damage(format_args!("{} does not match the index", FileName::Segment(segment.start))));
        }
        Ok(())
    }

    /// Reads and verifies all files, and returns the number of rows in each table.
    pub fn verify(&mut self) -> io::Result<Vec<u64>> {
        let mut counts = vec![0; self.record_bytes.len()];
        for segment in self.log.segments().to_vec() {
            self.walk(segment, |_, frames| {
                frames.iter().for_each(|frame| counts[frame.table] += 1);
                Ok(())
            })?;
        }
        let entries = self.index.entries_from(0).try_fold(0, |count, entry| entry.map(|_| count + 1))?;
        if counts.iter().sum::<u64>() != entries {
            return Err(damage("its index has more rows than its log"));
        }
        Ok(counts)
    }
}
