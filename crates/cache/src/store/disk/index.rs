//! The address in the log of each row: the latest changes in RAM, over sorted runs on the disk.
//!
//! A B-tree would rewrite a page for each random id. Here a run is merged only with newer ones of a like size, so an
//! entry of about ten bytes is rewritten a logarithmic number of times, and there is a logarithmic number of runs.

use super::block::Entry;
use super::run::{Probe, Run, RunHeader};
use fbgemm_core::Context;
use std::collections::BTreeMap;
use std::io;
use std::iter::Peekable;
use std::path::{Path, PathBuf};

/// The address of a row that does not exist. In a run it hides the entries of older runs.
pub(super) const ABSENT: u64 = 0;
/// What a change costs in RAM, in a half-full node of the map.
const CHANGE_BYTES: usize = 64;
const MIN_CHANGES: usize = 16;
/// A run joins a merge unless it is this many times the size of all that is newer.
const MERGE_RATIO: u64 = 2;

/// Keys sort by table, and then by id.
pub(super) fn key(table: usize, id: i64) -> u128 {
    (table as u128) << 64 | u128::from((id ^ i64::MIN) as u64)
}

pub(super) fn id_of(key: u128) -> i64 {
    key as i64 ^ i64::MIN
}

pub(super) struct Index {
    directory: PathBuf,
    changes: BTreeMap<u128, u64>,
    max_changes: usize,
    /// The oldest comes first.
    runs: Vec<Run>,
    next_number: u64,
}

impl Index {
    pub fn open(directory: &Path, headers: &[RunHeader], memory: usize) -> io::Result<Self> {
        Ok(Self {
            directory: directory.to_owned(),
            changes: BTreeMap::new(),
            max_changes: (memory / CHANGE_BYTES).max(MIN_CHANGES),
            runs: headers.iter().map(|&header| Run::open(directory, header)).collect::<io::Result<_>>()?,
            next_number: headers.last().map_or(0, |newest| newest.number + 1),
        })
    }

    pub fn headers(&self) -> impl Iterator<Item = RunHeader> {
        self.runs.iter().map(|run| run.header)
    }

    pub fn set(&mut self, key: u128, address: u64) {
        self.changes.insert(key, address);
    }

    /// The address of each key.
    pub fn locate(&self, context: &Context, keys: impl ExactSizeIterator<Item = u128>) -> io::Result<Vec<u64>> {
        let mut addresses = vec![ABSENT; keys.len()];
        let mut keep_unknown = |probe: &Probe| probe.value.map(|value| addresses[probe.position] = value).is_none();
        let probe = |(position, key)| Probe { key, value: self.changes.get(&key).copied(), position };
        let mut unknown: Vec<_> = keys.enumerate().map(probe).filter(&mut keep_unknown).collect();
        unknown.sort_unstable_by_key(|probe| probe.key);
        for run in self.runs.iter().rev() {
            run.find(context, &mut unknown)?;
            unknown.retain(&mut keep_unknown);
        }
        Ok(addresses)
    }

    /// The rows that exist from a key on, ascending.
    pub fn entries_from(&self, start: u128) -> impl Iterator<Item = io::Result<Entry>> {
        self.merged(0, start).filter(|entry| !matches!(entry, Ok((_, ABSENT))))
    }

    /// The newest entry of each key from `start` on, in the changes and in the runs from `oldest` on.
    fn merged(&self, oldest: usize, start: u128) -> Merge<'_> {
        let changes: Source<'_> = Box::new(self.changes.range(start..).map(|(&key, &address)| Ok((key, address))));
        let runs = self.runs[oldest..].iter().rev().map(|run| Box::new(run.entries_from(start)) as Source<'_>);
        Merge { sources: std::iter::once(changes).chain(runs).map(Iterator::peekable).collect() }
    }

    pub fn is_full(&self) -> bool {
        self.changes.len() >= self.max_changes
    }

    /// Moves the changes to a run.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.changes.is_empty() {
            return Ok(());
        }
        let mut entries = self.changes.len() as u64;
        let mut oldest = self.runs.len();
        while oldest > 0 && self.runs[oldest - 1].header.entries <= MERGE_RATIO * entries {
            oldest -= 1;
            entries += self.runs[oldest].header.entries;
        }
        let run = match oldest {
            0 => Run::write(&self.directory, self.next_number, self.entries_from(0))?,
            _ => Run::write(&self.directory, self.next_number, self.merged(oldest, 0))?,
        };
        self.next_number += 1;
        self.runs.truncate(oldest);
        self.runs.extend(run);
        self.changes.clear();
        Ok(())
    }

    /// Makes the whole index durable, but for the names of its files.
    pub fn sync(&mut self) -> io::Result<()> {
        self.flush()?;
        self.runs.iter_mut().try_for_each(Run::sync)
    }
}

type Source<'a> = Box<dyn Iterator<Item = io::Result<Entry>> + 'a>;

/// Of equal keys, that of the first source counts.
struct Merge<'a> {
    sources: Vec<Peekable<Source<'a>>>,
}

impl Iterator for Merge<'_> {
    type Item = io::Result<Entry>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut least: Option<Entry> = None;
        for source in &mut self.sources {
            match source.peek() {
                Some(Err(_)) => return source.next(),
                Some(&Ok((key, value))) if least.is_none_or(|(least, _)| key < least) => least = Some((key, value)),
                _ => {}
            }
        }
        let (least, value) = least?;
        for source in &mut self.sources {
            source.next_if(|entry| matches!(entry, Ok((key, _)) if *key == least));
        }
        Some(Ok((least, value)))
    }
}
