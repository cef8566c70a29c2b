//! Where tables live, and the tensors of their cache.

use super::params::{self, Cache, Counters, HomeTable, Homes, MAX_LINES, WAYS};
use bytemuck::Zeroable;
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, View, ViewMut};
use fbgemm_gpu::{Constants, Stream};
use serde::{Deserialize, Serialize};

/// The counters that every cache has: `lines.cuh` lists them. Each table's misses may follow.
pub const COUNTERS: usize = 7;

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

/// Which row of a full set makes room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Policy {
    /// The one whose last use is longest ago.
    #[default]
    Lru,
    /// The one with the fewest uses, if the new row has more. It takes 8 bytes of the GPU for each row of the tables.
    Lfu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    Device,
    /// In host memory, and on the GPU only while a batch needs it.
    Mapped,
    Cached,
}

/// One table, which starts `start` bytes into the buffer of its location.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Home {
    pub location: Location,
    pub start: usize,
    pub rows: usize,
    pub row_bytes: usize,
}

/// What is fixed for a cache. One way makes it direct-mapped.
#[derive(Clone, Debug)]
pub struct Description {
    pub tables: Vec<Home>,
    pub sets: usize,
    pub ways: usize,
    pub line_bytes: usize,
    pub policy: Policy,
    pub by_table: bool,
}

impl Description {
    /// A line has room for the longest cached row. Without cached tables there are no lines.
    pub fn new(tables: Vec<Home>, sizing: Sizing) -> Result<Self> {
        let Sizing { ways, load_factor, by_table, .. } = sizing;
        let cached = || tables.iter().filter(|table| table.location == Location::Cached);
        let Some(widest) = cached().map(|table| table.row_bytes).max() else {
            return Ok(Self { tables, sets: 0, ways, line_bytes: 0, policy: Policy::Lru, by_table });
        };
        let is_uniform = cached().all(|table| table.row_bytes == widest);
        let line_bytes = if is_uniform { widest } else { widest.saturating_add(ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT };
        let mut sets = sizing.sets;
        if sets == 0 {
            if load_factor.is_nan() || load_factor <= 0.0 {
                return Err(Error::invalid("cache_load_factor", "above 0", load_factor));
            }
            let rows: f64 = cached().map(|table| table.rows as f64).sum();
            let fitting = sizing.room.map_or(usize::MAX, |room| room / ways.saturating_mul(line_bytes).max(1));
            if fitting == 0 {
                let found = format_args!("so large that {} bytes are left", sizing.room.unwrap_or(0));
                return Err(Error::invalid("cache_reserved_memory", "small enough to leave room for a cache", found));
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

/// A checked description.
#[derive(Debug)]
pub(super) struct Layout {
    pub description: Description,
    pub rows: usize,
    /// The bytes of the longest row in host memory.
    pub widest: usize,
    /// The bytes that the tables need of the device's buffer and of the host's.
    ends: [usize; 2],
    constants: Constants,
}

impl Layout {
    pub fn new(description: Description) -> Result<Self> {
        let Description { ref tables, sets, ways, line_bytes, .. } = description;
        let has_cache = tables.iter().any(|table| table.location == Location::Cached);
        if !(1..=WAYS).contains(&ways) || !(usize::from(has_cache)..=MAX_LINES / ways).contains(&sets) {
            let expected = format_args!("from 1 to {MAX_LINES} rows in all, in sets of up to {WAYS}");
            return Err(Error::invalid("cache_sets", expected, format_args!("{sets} sets of {ways}")));
        }
        let mut rows = 0usize;
        let mut widest = 0;
        let mut ends = [0; 2];
        for (t, table) in tables.iter().enumerate() {
            let room = if table.location == Location::Cached { line_bytes } else { usize::MAX }.min(1 << 30);
            let end = table.rows.checked_mul(table.row_bytes).and_then(|bytes| bytes.checked_add(table.start));
            let Some(end) = end.filter(|&end| end < 1 << 62 && (1..=room).contains(&table.row_bytes)) else {
                let expected = format_args!("within 2^62 bytes, in rows of 1 to {room}");
                return Err(Error::invalid(format_args!("tables[{t}]"), expected, format_args!("{table:?}")));
            };
            let in_host = table.location != Location::Device;
            ends[usize::from(in_host)] = ends[usize::from(in_host)].max(end);
            widest = widest.max(if in_host { table.row_bytes } else { 0 });
            rows = rows.saturating_add(table.rows);
        }
        if tables.is_empty() || rows >= 1 << 62 || line_bytes > 1 << 30 {
            let found = format_args!("{} with {rows} rows and lines of {line_bytes} bytes", tables.len());
            return Err(Error::invalid("tables", "one or more, with fewer than 2^62 rows and lines of 2^30", found));
        }
        Ok(Self { description, rows, widest, ends, constants: Constants::default() })
    }

    pub fn lines(&self) -> usize {
        self.description.sets * self.description.ways
    }

    fn shapes(&self) -> Shapes {
        let Description { ref tables, sets, ways, line_bytes, policy, by_table } = self.description;
        let scores = if policy == Policy::Lfu { self.rows } else { self.lines() };
        Shapes { sets, ways, line_bytes, scores, counters: 1 + COUNTERS + if by_table { tables.len() } else { 0 } }
    }

    /// Whether every row, wherever it is, starts on a multiple of the largest power of two up to 16 in its length.
    pub fn is_aligned(&self, cache: &Cache) -> bool {
        self.description.tables.iter().all(|table| {
            let first = match table.location {
                Location::Device => cache.homes.device.addr(),
                Location::Mapped => cache.homes.host.addr(),
                Location::Cached => cache.homes.host.addr() | cache.lines.rows.addr() | self.description.line_bytes,
            };
            (first | table.start).trailing_zeros() >= (table.row_bytes | ALIGNMENT).trailing_zeros()
        })
    }

    /// The results may be written through while `storage` is borrowed. The lines have no pins and no epoch yet.
    pub fn check(&self, stream: &Stream<'_>, storage: &mut Storage<'_>) -> Result<(Cache, *mut u8, Counters)> {
        let context = stream.context();
        let lines = self.lines();
        let description = &self.description;
        at_least(context, "weights_dev", storage.device.view(), self.ends[0])?;
        at_least(context, "weights_uvm", storage.host.view(), self.ends[1])?;
        at_least(context, "lxu_cache_weights", storage.lines.view(), lines * description.line_bytes)?;
        let shapes = self.shapes();
        for (name, view, dtype, len) in [
            ("lxu_cache_state", storage.tags.view(), DType::I64, lines),
            ("lxu_state", storage.scores.view(), DType::I64, shapes.scores),
            ("dirty", storage.dirty.view(), DType::U8, lines),
            ("counters", storage.counters.view(), DType::I64, shapes.counters),
        ] {
            validate::storage(name, &view, dtype, len, context)?;
        }
        let tables = || {
            let numbered = description.tables.iter().scan(0, |rows, table| {
                let first_key = std::mem::replace(rows, *rows + table.rows);
                let row_bytes = table.row_bytes as u32;
                Some(HomeTable { first_key, start: table.start, row_bytes, location: table.location as u32 })
            });
            (numbered.collect(), ())
        };
        let homes = Homes {
            tables: self.constants.get(stream, "homes", tables)?.0,
            device: storage.device.as_mut_ptr(),
            host: storage.host.as_mut_ptr(),
            foreign: Zeroable::zeroed(),
            no_row: self.rows,
            count: description.tables.len() as u32,
            line_bytes: description.line_bytes as u32,
        };
        let lines = params::Lines {
            rows: storage.lines.as_mut_ptr(),
            tags: storage.tags.as_mut_ptr(),
            scores: storage.scores.as_mut_ptr(),
            dirty: storage.dirty.as_mut_ptr(),
            sets: description.sets as u32,
            ways: description.ways as u32,
            line_bytes: homes.line_bytes,
            by_count: (description.policy == Policy::Lfu).into(),
            ..Zeroable::zeroed()
        };
        let clock = storage.counters.as_mut_ptr();
        let count = (storage.counters.view().len() - 1).min(1 << 30) as u32;
        Ok((Cache { homes, lines }, clock, Counters { data: clock.wrapping_add(8), count, wide: 1 }))
    }
}

fn at_least(context: &Context, name: &str, view: View<'_>, bytes: usize) -> Result<()> {
    validate::device(name, &view, context)?;
    match view.len() * view.dtype().size() {
        found if found < bytes => {
            Err(Error::invalid(name, format_args!("at least {bytes} bytes long"), format_args!("{found} bytes long")))
        }
        _ => Ok(()),
    }
}
