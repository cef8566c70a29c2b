//! Where tables are placed, and the tensors of their cache.

use super::params::{self, Backing, BackingTable, Cache, CacheCounter, Counters, MAX_LINES, WAYS};
use bytemuck::Zeroable;
use fbgemm_codegen::DeviceType;
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, View, ViewMut};
use fbgemm_gpu::{Constants, Stream};
use serde::{Deserialize, Serialize};
use std::fmt::Display;

const MAX_ROW_BYTES: usize = 1 << 30;

/// The counters that every cache has. Each table's misses may follow.
pub const COUNTERS: usize = CacheCounter::ByTable as usize;

/// The size that a user asks of a cache.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sizing {
    /// If this is zero, the next decides.
    pub sets: usize,
    /// The share of the cached tables' rows that fit.
    pub load_factor: f64,
    /// The most bytes that the lines may take under the load factor.
    pub room: Option<usize>,
    pub ways: usize,
    pub policy: Policy,
    /// Whether each table's misses are counted.
    pub by_table: bool,
}

/// The shapes of the tensors of a [`Storage`], as far as they do not follow from the sets and their ways.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Shapes {
    pub sets: usize,
    pub ways: usize,
    pub line_bytes: usize,
    pub scores: usize,
    pub counters: usize,
}

/// The replacement policy: which row of a full set is evicted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[doc(alias = "CacheAlgorithm")]
pub enum Policy {
    /// The one whose last use is longest ago.
    #[default]
    Lru,
    /// The one with the fewest uses, if the new row has more. It takes 8 bytes of the GPU for each row of the tables.
    Lfu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, DeviceType)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    Device,
    /// In host memory, and on the GPU only while a batch needs it.
    Mapped,
    Cached,
}

/// Where a table is. It starts `start` bytes into the buffer of its location.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Placement {
    pub location: Location,
    pub start: usize,
    pub rows: usize,
    pub row_bytes: usize,
}

/// What is fixed for a cache. One way makes it direct-mapped.
#[derive(Clone, Debug)]
pub struct Description {
    pub tables: Vec<Placement>,
    pub sets: usize,
    pub ways: usize,
    pub line_bytes: usize,
    pub policy: Policy,
    pub by_table: bool,
}

impl Description {
    /// A line has room for the longest cached row. Without cached tables there are no lines.
    pub fn new(tables: Vec<Placement>, sizing: Sizing) -> Result<Self> {
        let Sizing { ways, load_factor, by_table, .. } = sizing;
        let cached = || tables.iter().filter(|table| table.location == Location::Cached);
        let Some(max_row_bytes) = cached().map(|table| table.row_bytes).max() else {
            return Ok(Self { tables, sets: 0, ways, line_bytes: 0, policy: Policy::Lru, by_table });
        };
        let is_uniform = cached().all(|table| table.row_bytes == max_row_bytes);
        let line_bytes = if is_uniform {
            max_row_bytes
        } else {
            max_row_bytes.saturating_add(ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT
        };
        let mut sets = sizing.sets;
        if sets == 0 {
            if load_factor.is_nan() || load_factor <= 0.0 {
                return Err(Error::invalid("cache_load_factor", "above 0", load_factor));
            }
            let rows: f64 = cached().map(|table| table.rows as f64).sum();
            let fitting = sizing.room.map_or(usize::MAX, |room| room / ways.saturating_mul(line_bytes).max(1));
            if fitting == 0 {
                let left = sizing.room.unwrap_or(0);
                let sentence =
                    format_args!("`cache_reserved_memory` leaves {left} bytes, too few for one set of the cache");
                return Err(Error::bad_argument("cache_reserved_memory", sentence));
            }
            sets = ((rows * load_factor.min(1.0)) as usize).div_ceil(ways.max(1)).clamp(1, fitting);
        }
        Ok(Self { tables, sets, ways, line_bytes, policy: sizing.policy, by_table })
    }

    /// Checks the description, and says what tensors it needs.
    pub fn shapes(&self) -> Result<Shapes> {
        Layout::new(self.clone()).map(|layout| layout.shapes())
    }
}

/// The tensors that a cache works on. Rows may have any type.
#[derive(Debug)]
pub struct Storage<'a> {
    pub device: ViewMut<'a>,
    pub host: ViewMut<'a>,
    pub lines: ViewMut<'a>,
    /// An I64 for each line, which starts as -1.
    pub tags: ViewMut<'a>,
    /// An I64 for each line, or under LFU for each row. They start as zeros, as do the next two.
    pub scores: ViewMut<'a>,
    /// A U8 for each line.
    pub dirty: ViewMut<'a>,
    /// I64: the clock, the [`COUNTERS`], and each table's misses if those are wanted.
    pub counters: ViewMut<'a>,
}

impl Storage<'_> {
    /// The same tensors, for a shorter time.
    pub(super) fn reborrow(&mut self) -> Storage<'_> {
        Storage {
            device: self.device.reborrow(),
            host: self.host.reborrow(),
            lines: self.lines.reborrow(),
            tags: self.tags.reborrow(),
            scores: self.scores.reborrow(),
            dirty: self.dirty.reborrow(),
            counters: self.counters.reborrow(),
        }
    }
}

/// A [`Storage`] as the kernels take it.
pub(super) struct CheckedStorage {
    pub cache: Cache,
    pub clock: *mut u64,
    pub counters: Counters,
}

/// A checked description.
#[derive(Debug)]
pub(super) struct Layout {
    pub description: Description,
    pub rows: usize,
    /// The bytes of the longest row in host memory.
    pub max_row_bytes: usize,
    /// The bytes that the tables need of the device's buffer.
    device_bytes: usize,
    host_bytes: usize,
    constants: Constants,
}

impl Layout {
    pub fn new(description: Description) -> Result<Self> {
        let Description { ref tables, sets, ways, line_bytes, .. } = description;
        let has_cache = tables.iter().any(|table| table.location == Location::Cached);
        if !(1..=WAYS).contains(&ways) || !(usize::from(has_cache)..=MAX_LINES / ways).contains(&sets) {
            let sentence = format_args!(
                "`cache_sets` gives {sets} sets of {ways} lines, but a cache has 1 to {MAX_LINES} lines in sets of up to {WAYS}"
            );
            return Err(Error::bad_argument("cache_sets", sentence));
        }
        if line_bytes > MAX_ROW_BYTES {
            let sentence = format_args!("`tables` need cache lines of {line_bytes} bytes, but the limit is 2^30");
            return Err(Error::bad_argument("tables", sentence));
        }
        if tables.is_empty() {
            return Err(Error::bad_argument("tables", "`tables` is empty"));
        }
        let mut rows = 0usize;
        let mut max_row_bytes = 0;
        let mut device_bytes = 0;
        let mut host_bytes = 0;
        for (t, table) in tables.iter().enumerate() {
            let refuse = |what: &dyn Display| {
                Error::bad_argument(format_args!("tables[{t}]"), format_args!("`tables[{t}]` {what}"))
            };
            let limit = if table.location == Location::Cached { line_bytes } else { MAX_ROW_BYTES };
            if !(1..=limit).contains(&table.row_bytes) {
                return Err(refuse(&format_args!(
                    "has rows of {} bytes, but they must have 1 to {limit}",
                    table.row_bytes
                )));
            }
            let end = table.rows.saturating_mul(table.row_bytes).saturating_add(table.start);
            if end >= 1 << 62 {
                return Err(refuse(&format_args!("has {} rows, which end beyond 2^62 bytes", table.rows)));
            }
            if table.location == Location::Device {
                device_bytes = device_bytes.max(end);
            } else {
                host_bytes = host_bytes.max(end);
                max_row_bytes = max_row_bytes.max(table.row_bytes);
            }
            rows = rows.saturating_add(table.rows);
        }
        if rows >= 1 << 62 {
            return Err(Error::bad_argument(
                "tables",
                format_args!("`tables` have {rows} rows, but the limit is 2^62"),
            ));
        }
        Ok(Self { description, rows, max_row_bytes, device_bytes, host_bytes, constants: Constants::default() })
    }

    pub fn lines(&self) -> usize {
        self.description.sets * self.description.ways
    }

    fn shapes(&self) -> Shapes {
        let Description { ref tables, sets, ways, line_bytes, policy, by_table } = self.description;
        let scores = if policy == Policy::Lfu { self.rows } else { self.lines() };
        let table_counters = if by_table { tables.len() } else { 0 };
        Shapes { sets, ways, line_bytes, scores, counters: 1 + COUNTERS + table_counters }
    }

    /// Whether every row, wherever it is, starts on a multiple of the largest power of two up to 16 in its length.
    pub fn is_aligned(&self, cache: &Cache) -> bool {
        self.description.tables.iter().all(|table| {
            let first = match table.location {
                Location::Device => cache.backing.device.addr(),
                Location::Mapped => cache.backing.host.addr(),
                Location::Cached => cache.backing.host.addr() | cache.lines.rows.addr() | self.description.line_bytes,
            };
            (first | table.start).trailing_zeros() >= (table.row_bytes | ALIGNMENT).trailing_zeros()
        })
    }

    /// The results may be written through while `storage` is borrowed. The lines have no pins and no epoch yet.
    pub fn check(&self, stream: &Stream<'_>, storage: &mut Storage<'_>) -> Result<CheckedStorage> {
        let context = stream.context();
        let lines = self.lines();
        let description = &self.description;
        check_bytes(context, "weights_dev", storage.device.view(), self.device_bytes)?;
        check_bytes(context, "weights_uvm", storage.host.view(), self.host_bytes)?;
        check_bytes(context, "lxu_cache_weights", storage.lines.view(), lines * description.line_bytes)?;
        let shapes = self.shapes();
        validate::storage("lxu_cache_state", &storage.tags.view(), DType::I64, lines, context)?;
        validate::storage("lxu_state", &storage.scores.view(), DType::I64, shapes.scores, context)?;
        validate::storage("dirty", &storage.dirty.view(), DType::U8, lines, context)?;
        validate::storage("counters", &storage.counters.view(), DType::I64, shapes.counters, context)?;
        let tables = || {
            let mut tables = Vec::new();
            let mut first_key = 0;
            for table in &description.tables {
                let row_bytes = table.row_bytes as u32;
                tables.push(BackingTable { first_key, start: table.start, row_bytes, location: table.location as u32 });
                first_key += table.rows;
            }
            (tables, ())
        };
        let backing = Backing {
            tables: self.constants.get(stream, "backing", tables)?.0,
            device: storage.device.as_mut_ptr(),
            host: storage.host.as_mut_ptr(),
            fbgemm: Zeroable::zeroed(),
            total_rows: self.rows,
            table_count: description.tables.len() as u32,
            line_bytes: description.line_bytes as u32,
        };
        let lines = params::Lines {
            rows: storage.lines.as_mut_ptr(),
            tags: storage.tags.as_mut_ptr().cast(),
            scores: storage.scores.as_mut_ptr().cast(),
            dirty: storage.dirty.as_mut_ptr(),
            sets: description.sets as u32,
            ways: description.ways as u32,
            line_bytes: backing.line_bytes,
            lfu: (description.policy == Policy::Lfu).into(),
            ..Zeroable::zeroed()
        };
        let clock = storage.counters.as_mut_ptr().cast::<u64>();
        let count = (storage.counters.view().len() - 1).min(1 << 30) as u32;
        let counters = Counters { data: clock.wrapping_add(1).cast(), count, wide: 1 };
        Ok(CheckedStorage { cache: Cache { backing, lines }, clock, counters })
    }
}

fn check_bytes(context: &Context, name: &str, view: View<'_>, bytes: usize) -> Result<()> {
    validate::device(name, &view, context)?;
    let found = view.len() * view.dtype().size();
    if found < bytes {
        return Err(Error::bad_argument(name, format_args!("`{name}` has {found} bytes, but needs at least {bytes}")));
    }
    Ok(())
}
