//! The types that all of the cache's kernels share. `lines.cuh` has their methods.

use super::Location;
use bytemuck::{Pod, Zeroable};
use fbgemm_codegen::{DeviceType, header};
use fbgemm_gpu::grid_stride_blocks;

header!("lines.cuh", types(Cache, PinnedRows, Counters, CacheCounter, Location), constants(THREADS));

pub(crate) const THREADS: u32 = 256;
/// The most ways of a set, since a lane takes one.
pub(crate) const WAYS: usize = 32;
/// The most lines, and the most spill rows, that a slot can index.
pub(crate) const MAX_LINES: usize = (1 << 31) - 4;

/// For a thread per item.
pub(crate) fn blocks_for(items: usize) -> usize {
    grid_stride_blocks(items, THREADS as usize)
}

#[repr(u32)]
#[derive(Clone, Copy, Zeroable, DeviceType)]
pub(crate) enum KeyType {
    U32 = 0,
    /// Also for I64, whose negative values are then invalid.
    U64,
    I32,
}

/// A list of keys. A key is a row's linear index among the rows of all tables.
#[repr(C)]
#[derive(Clone, Copy, Zeroable, DeviceType)]
pub(crate) struct Keys {
    pub data: *mut u8,
    /// The number of rows. Any key that is not below it reads as it, and so sorts last.
    pub invalid: usize,
    pub count: u32,
    pub kind: KeyType,
}

impl Keys {
    /// Unsigned keys, as narrow as `total_rows` allows.
    pub fn new(data: *mut u8, count: usize, total_rows: usize) -> Self {
        let kind = if Self::size(total_rows) == 8 { KeyType::U64 } else { KeyType::U32 };
        Self { data, invalid: total_rows, count: count as u32, kind }
    }

    pub fn size(total_rows: usize) -> usize {
        if Self::bits(total_rows) > 32 { 8 } else { 4 }
    }

    pub fn bits(total_rows: usize) -> u32 {
        total_rows.max(1).ilog2() + 1
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable, DeviceType)]
pub(crate) struct BackingTable {
    pub first_key: usize,
    /// In bytes, within the buffer of its location.
    pub start: usize,
    pub row_bytes: u32,
    /// A [`Location`].
    pub location: u32,
}

/// FBGEMM's description of tables, which is on the device and may hold anything.
#[repr(C)]
#[derive(Clone, Copy, Zeroable, DeviceType)]
pub(crate) struct FbgemmTables {
    pub first_keys: *const i64,
    pub starts: *const i64,
    pub table_of_key: *const i32,
    pub dim_offsets: *const i32,
    /// Each table's `SparseType`. Null for tables of one floating-point type.
    pub types: *const u8,
    pub host_bytes: usize,
    pub element_bytes: u32,
    pub row_alignment: u32,
}

/// The tables behind a cache.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub(crate) struct Backing {
    /// Null if `fbgemm` describes them.
    pub tables: *const BackingTable,
    pub device: *mut u8,
    pub host: *mut u8,
    pub fbgemm: FbgemmTables,
    pub total_rows: usize,
    pub table_count: u32,
    pub line_bytes: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable, DeviceType)]
pub(crate) struct Lines {
    pub rows: *mut u8,
    /// The key of each line, or -1.
    pub tags: *mut i64,
    /// Each line's last use or, with `lfu`, each key's number of uses.
    pub scores: *mut i64,
    /// How many batches have pinned each line. May be null.
    pub pins: *mut u32,
    /// If this is null, `always_dirty` stands for every line.
    pub dirty: *mut u8,
    /// Counts the changes to which rows are where, and to their values. May be null.
    pub epoch: *mut u32,
    pub sets: u32,
    pub ways: u32,
    pub line_bytes: u32,
    pub lfu: u32,
    pub always_dirty: u32,
}

/// Checked tables and lines.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub(crate) struct Cache {
    pub backing: Backing,
    pub lines: Lines,
}

/// A row that was not in the cache.
#[repr(C, align(16))]
#[derive(DeviceType)]
pub(crate) struct Miss {
    backing: *mut u8,
    slot: u32,
    bytes: u32,
}

#[repr(C)]
#[derive(DeviceType)]
pub(crate) struct PinnedCounts {
    misses: u32,
    /// The rounds that warps have claimed in the transfer that fetches the misses.
    fetch_rounds: u32,
    /// The same for a transfer that only writes them back.
    write_back_rounds: u32,
    /// The cache's, when the rows were pinned.
    epoch: u32,
}

/// The rows of one batch.
#[repr(C)]
#[derive(Clone, Copy, Zeroable, DeviceType)]
pub(crate) struct PinnedRows {
    /// Sorted.
    pub keys: Keys,
    /// Only the first position of each key has one.
    pub slots: *mut u32,
    pub counts: *mut PinnedCounts,
    /// In the order of their keys.
    pub misses: *mut Miss,
    pub spill: *mut u8,
    pub spill_rows: u32,
    pub spill_row_bytes: u32,
}

/// The indices of [`Counters`]: those of FBGEMM's `UVMCacheStatsIndex`, and then ours.
#[derive(Clone, Copy, DeviceType)]
pub(crate) enum CacheCounter {
    Calls,
    Lookups,
    DistinctRows,
    MissedRows,
    UncachedRows,
    UncachedLookups,
    CallsWithMisses,
    /// The first table's misses. Those of the others follow.
    ByTable,
}

/// There may be none.
#[repr(C)]
#[derive(Clone, Copy, Zeroable, DeviceType)]
pub(crate) struct Counters {
    pub data: *mut u8,
    pub count: u32,
    /// Whether they have 64 bits instead of 32.
    pub wide: u32,
}
