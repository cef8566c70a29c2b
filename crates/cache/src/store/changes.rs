//! Which rows have been written or evicted, for incremental exports.
//!
//! The log is a bounded queue of keys, and a [`Mark`] is a position in it. So it knows nothing of its readers, and any
//! number of them can follow it. An entry says only that a row is not what it was: the reader takes the row as it is
//! then, or finds that it is gone. A key that no reader has reached yet is not queued again.
//!
//! The log lives in RAM, from the first export on. Each start has a new random name, so that no mark outlasts the
//! history that it was made in.

use super::Store;
use fbgemm_core::internal::lists;
use fbgemm_core::internal::random::mix;
use fbgemm_core::{Error, ErrorKind, Result};
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

const DEFAULT_LIMIT: usize = 1 << 22;

/// How far a reader has come in the changes of a trainer's tables. It can be sent elsewhere with serde.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    history: u64,
    /// That of the first entry which the reader lacks.
    position: u64,
    /// During a full export, the row that it goes on from.
    next_row: Option<RowKey>,
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Mark {
    pub fn is_within_full_export(&self) -> bool {
        self.next_row.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct RowKey {
    table: usize,
    id: i64,
}

impl RowKey {
    fn hash(&self) -> u64 {
        mix(self.table as u64, self.id as u64)
    }
}

/// The rows of a table that a full export goes through. Those that come later are in the log.
enum Listing {
    /// All from zero to below this.
    Range(usize),
    /// Ascending.
    Ids(Vec<i64>),
    /// Those in the disk's index.
    OnDisk,
}

impl Listing {
    fn new(store: &mut Store, table: usize, fixed_rows: Option<&[usize]>) -> Result<Self> {
        if let Some(rows) = fixed_rows {
            return Ok(Self::Range(rows[table]));
        }
        if !store.is_durable() {
            return store.ids(table).map(Self::Ids);
        }
        store.write_back(store.ram.list(|slot| slot.dirty && slot.key().table as usize == table))?;
        Ok(Self::OnDisk)
    }

    /// Up to `count` ids from `first` on.
    fn page(&self, store: &mut Store, table: usize, first: i64, count: usize) -> Result<Vec<i64>> {
        match self {
            Self::Range(rows) => lists::collect((first.max(0) as usize..*rows).take(count).map(|id| id as i64)),
            Self::Ids(all) => lists::collect(all[all.partition_point(|&id| id < first)..].iter().copied().take(count)),
            Self::OnDisk => store.disk.as_mut().map_or(Ok(Vec::new()), |disk| disk.ids_from(table, first, count)),
        }
    }
}

/// The rows of one chunk of an export.
pub struct Chunk {
    /// None at the start of a full export.
    pub since: Option<Mark>,
    pub mark: Mark,
    /// Those of each table, ascending and distinct.
    pub ids: Vec<Vec<i64>>,
    pub is_last: bool,
}

struct History {
    name: u64,
    /// A forked child has a history of its own.
    process: u32,
    /// The position of the first of `entries`.
    first: u64,
    entries: VecDeque<RowKey>,
    /// No mark is beyond this position.
    unread: u64,
    /// The entries from `unread` on.
    waiting: HashTable<RowKey>,
    /// For each table, what full exports share. It is never older than the start of any of them.
    listings: Vec<Option<Listing>>,
}

impl History {
    fn new(tables: usize) -> Self {
        let process = std::process::id();
        Self {
            name: RandomState::new().hash_one((process, SystemTime::now())),
            process,
            first: 0,
            entries: VecDeque::new(),
            unread: 0,
            waiting: HashTable::new(),
            listings: (0..tables).map(|_| None).collect(),
        }
    }

    fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    fn serves(&self, mark: &Mark) -> bool {
        mark.history == self.name && (self.first..=self.unread).contains(&mark.position)
    }

    /// Returns whether any mark can still be served.
    fn push(&mut self, key: RowKey, limit: usize) -> bool {
        if self.waiting.find(key.hash(), |other| *other == key).is_some() {
            return true;
        }
        while self.entries.len() >= limit {
            self.entries.pop_front();
            self.first += 1;
        }
        if self.first > self.unread
            || self.entries.try_reserve(1).is_err()
            || self.waiting.try_reserve(1, RowKey::hash).is_err()
        {
            return false;
        }
        self.entries.push_back(key);
        self.waiting.insert_unique(key.hash(), key, RowKey::hash);
        true
    }

    fn start_full_export(&mut self) -> Mark {
        self.unread = self.end();
        self.waiting.clear();
        self.listings.fill_with(|| None);
        Mark { history: self.name, position: self.unread, next_row: Some(RowKey { table: 0, id: i64::MIN }) }
    }

    /// Adds up to `count` entries to `ids`, and moves the mark past them.
    fn read(&mut self, mark: &mut Mark, count: usize, ids: &mut [Vec<i64>]) -> Result<()> {
        let start = (mark.position - self.first) as usize;
        for key in self.entries.range(start..).take(count) {
            lists::reserve(&mut ids[key.table], 1)?;
            ids[key.table].push(key.id);
            if mark.position == self.unread {
                if let Ok(entry) = self.waiting.find_entry(key.hash(), |other| other == key) {
                    entry.remove();
                }
                self.unread += 1;
            }
            mark.position += 1;
        }
        Ok(())
    }
}

pub struct ChangeLog {
    /// The most entries. It is at least 1.
    limit: usize,
    history: Option<History>,
    /// The name of the last history that no reader kept up with.
    overflowed: Option<u64>,
}

impl Default for ChangeLog {
    fn default() -> Self {
        Self { limit: DEFAULT_LIMIT, history: None, overflowed: None }
    }
}

impl ChangeLog {
    pub fn set_limit(&mut self, rows: usize) -> Result<()> {
        if rows == 0 {
            return Err(Error::invalid("max_tracked_changes", "at least 1", 0));
        }
        self.limit = rows;
        Ok(())
    }

    /// Whatever writes or removes a row must call this. It costs nothing until the first export.
    pub fn note(&mut self, table: usize, ids: &[i64]) {
        let Some(history) = &mut self.history else { return };
        if !ids.iter().all(|&id| history.push(RowKey { table, id }, self.limit)) {
            self.overflowed = Some(history.name);
            self.history = None;
        }
    }

    /// Whether [`ChangeLog::note`] does anything.
    pub fn is_kept(&self) -> bool {
        self.history.is_some()
    }

    /// Ends the history, so that every reader's next export is a full one.
    pub fn forget(&mut self) {
        self.history = None;
    }

    /// `store` is this log's, from which it has been taken out.
    fn next_chunk(
        &mut self,
        store: &mut Store,
        marks: &[Mark],
        max_rows: usize,
        fixed_rows: Option<&[usize]>,
    ) -> Result<Chunk> {
        let tables = store.row_counts.len();
        self.history.take_if(|history| history.process != std::process::id());
        let history = self.history.get_or_insert_with(|| History::new(tables));
        let since = marks.iter().copied().find(|mark| history.serves(mark));
        let was_overtaken = |mark: &Mark| mark.history == history.name || Some(mark.history) == self.overflowed;
        // To start such an export again might never end.
        if since.is_none() && marks.iter().any(|mark| mark.is_within_full_export() && was_overtaken(mark)) {
            let message = format_args!(
                "more than {} rows have changed during a full export: raise `max_tracked_changes` or `max_rows`, and \
                 start again without a mark",
                self.limit
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }

        let mut mark = since.unwrap_or_else(|| history.start_full_export());
        let mut ids = vec![Vec::new(); tables];
        let mut room = max_rows;
        while let Some(RowKey { table, id }) = mark.next_row {
            let Some(shared) = history.listings.get_mut(table) else {
                mark.next_row = None;
                break;
            };
            if room == 0 {
                break;
            }
            let listing = shared.take().map_or_else(|| Listing::new(store, table, fixed_rows), Ok)?;
            let mut page = listing.page(store, table, id, room.saturating_add(1))?;
            let next_id = page.get(room).copied();
            page.truncate(room);
            room -= page.len();
            ids[table] = page;
            *shared = next_id.map(|_| listing);
            let next_table = RowKey { table: table + 1, id: i64::MIN };
            mark.next_row = Some(next_id.map_or(next_table, |id| RowKey { table, id }));
        }
        history.read(&mut mark, room, &mut ids)?;
        for of_table in &mut ids {
            of_table.sort_unstable();
            of_table.dedup();
        }
        let is_last = mark.next_row.is_none() && mark.position == history.end();
        Ok(Chunk { since, mark, ids, is_last })
    }
}

impl Store {
    /// The next `max_rows` rows for the reader who has one of `marks`. `fixed_rows` has the sizes of tables that do not
    /// grow, whose full export also has the rows that have never been written.
    pub fn next_chunk(&mut self, marks: &[Mark], max_rows: usize, fixed_rows: Option<&[usize]>) -> Result<Chunk> {
        let mut log = std::mem::take(&mut self.changes);
        let chunk = log.next_chunk(self, marks, max_rows, fixed_rows);
        self.changes = log;
        chunk
    }
}
