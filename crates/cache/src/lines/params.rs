//! The kernels' parameters, as `lines.cuh` has them, and the launches that every kind of cache shares.

use crate::kernels::{LEASE, POPULATE};
use bytemuck::{Pod, Zeroable};
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Grid, Pairs, Sort, Stream};

pub(crate) const THREADS: u32 = 256;
/// The most ways of a set, since a lane takes one.
pub(crate) const WAYS: usize = 32;
/// The most lines, and the most spill rows, that a place can number.
pub(crate) const MAX_LINES: usize = (1 << 31) - 4;
/// The rows in flight that keep the host's link busy. More only spread the accesses over more pages.
const SWEEP_ROWS: usize = 256;
/// The size of `Miss`.
const MISS_BYTES: usize = 16;

pub(crate) fn grid(work: usize) -> Grid {
    Grid::covering(work, THREADS as usize, THREADS)
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct Keys {
    pub data: *mut u8,
    pub no_row: usize,
    pub count: u32,
    pub kind: u32,
}

impl Keys {
    /// The `kind` of a list of I32.
    pub const SIGNED: u32 = 2;

    /// Unsigned keys, as narrow as `no_row` allows.
    pub fn at(data: *mut u8, count: usize, no_row: usize) -> Self {
        Self { data, no_row, count: count as u32, kind: (Self::size(no_row) == 8).into() }
    }

    pub fn size(no_row: usize) -> usize {
        if Self::bits(no_row) > 32 { 8 } else { 4 }
    }

    pub fn bits(no_row: usize) -> u32 {
        no_row.max(1).ilog2() + 1
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct HomeTable {
    pub first_key: usize,
    pub start: usize,
    pub row_bytes: u32,
    pub location: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct Foreign {
    pub first_keys: *const u8,
    pub starts: *const u8,
    pub table_of_key: *const u8,
    pub columns: *const u8,
    pub types: *const u8,
    pub host_bytes: usize,
    pub element: u32,
    pub alignment: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Homes {
    pub tables: *const HomeTable,
    pub device: *mut u8,
    pub host: *mut u8,
    pub foreign: Foreign,
    pub no_row: usize,
    pub count: u32,
    pub line_bytes: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct Lines {
    pub rows: *mut u8,
    pub tags: *mut u8,
    pub scores: *mut u8,
    pub pins: *mut u8,
    pub dirty: *mut u8,
    pub epoch: *mut u8,
    pub sets: u32,
    pub ways: u32,
    pub line_bytes: u32,
    pub by_count: u32,
    pub always_dirty: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct LeaseParams {
    pub keys: Keys,
    pub places: *mut u8,
    counts: *mut u8,
    misses: *mut u8,
    spill: *mut u8,
    spill_rows: u32,
    spill_bytes: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct Counters {
    pub data: *mut u8,
    pub count: u32,
    pub wide: u32,
}

/// Checked tables and lines.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Cache {
    pub homes: Homes,
    pub lines: Lines,
}

/// The memory of a lease: its spill rows, the number of its misses, their list, its keys and their places.
pub(crate) struct LeaseMemory {
    memory: Tensor,
    pub count: usize,
    no_row: usize,
    spill_rows: usize,
    spill_bytes: usize,
}

impl LeaseMemory {
    /// The size of all spill rows.
    pub fn spilled_bytes(&self) -> usize {
        self.spill_rows * self.spill_bytes
    }

    pub fn params(&self) -> LeaseParams {
        let spill = self.memory.data::<u8>();
        let counts = spill.wrapping_add(self.spill_rows * self.spill_bytes);
        let keys = counts.wrapping_add(MISS_BYTES * (1 + self.count));
        LeaseParams {
            keys: Keys::at(keys, self.count, self.no_row),
            places: keys.wrapping_add(self.count * Keys::size(self.no_row)),
            counts,
            misses: counts.wrapping_add(MISS_BYTES),
            spill,
            spill_rows: self.spill_rows as u32,
            spill_bytes: self.spill_bytes as u32,
        }
    }
}

/// A batch's keys in order, with the memory of their lease. Making this touches no cache, so it needs no turn.
pub(crate) struct Sorted {
    pub memory: LeaseMemory,
    /// Zeros for the progress and a chain per set, and then the lists of `Populate`.
    scratch: Tensor,
    zeroed: usize,
}

#[repr(C)]
struct Start {
    given: Keys,
    unsorted: Keys,
    zeros: *mut u8,
    zero_words: usize,
    sort_zeros: *mut u8,
    sort_words: usize,
}

fn resident_blocks(stream: &Stream<'_>) -> usize {
    8 * stream.info().num_sms
}

impl Sorted {
    /// For a cache with this many sets. `widest` is the size of the longest row in host memory.
    ///
    /// # Safety
    /// The keys must point to as many as they state.
    pub unsafe fn new(stream: &Stream<'_>, keys: Keys, sets: usize, spill_rows: usize, widest: usize) -> Result<Self> {
        let count = keys.count as usize;
        let no_row = keys.no_row;
        let spill_bytes = widest.next_multiple_of(ALIGNMENT);
        let spill_rows = spill_rows.min(count).min(MAX_LINES);
        let zeroed = ALIGNMENT + 8 * sets;
        let bytes = spill_rows * spill_bytes + MISS_BYTES + count * (MISS_BYTES + Keys::size(no_row) + 4);
        // SAFETY: only kernels see this memory.
        let memory = LeaseMemory { memory: unsafe { stream.scratch(bytes)? }, count, no_row, spill_rows, spill_bytes };
        // SAFETY: as above.
        let scratch = unsafe { stream.scratch(zeroed + 20 * count + 4 * resident_blocks(stream))? };
        // The sort's values are not needed, and the places are written after it.
        let lease = memory.params();
        let sort =
            Sort::new(stream, Pairs { keys: lease.keys.data, values: lease.places.cast() }, count, Keys::bits(no_row))?;
        let (sort_zeros, sort_bytes) = sort.zeros();
        let params = Start {
            given: keys,
            unsorted: Keys::at(sort.input().keys, count, no_row),
            zeros: scratch.data(),
            zero_words: zeroed / 8,
            sort_zeros,
            sort_words: sort_bytes / 8,
        };
        let grid = grid(count.max(sets)).at_most(resident_blocks(stream));
        // SAFETY: the caller's promise, and the kernel fills the sort's input and clears what that needs.
        unsafe {
            stream.launch_untyped(POPULATE.general(), "cache_start", grid, &params)?;
            sort.run_zeroed(stream)?;
        }
        Ok(Self { memory, scratch, zeroed })
    }
}

/// What differs between the callers of [`Cache::populate`].
pub(crate) struct Request {
    pub counters: Counters,
    /// The count of calls on the device. If it is null, `now` is the time.
    pub clock: *mut u8,
    pub now: i64,
    pub demand: *mut u8,
}

#[repr(C)]
struct Populate {
    lease: LeaseParams,
    unwritten: LeaseParams,
    cache: Cache,
    counters: Counters,
    clock: *mut u8,
    demand: *mut u8,
    now: i64,
    progress: *mut u8,
    chains: *mut u8,
    busy: *mut u8,
    before: *mut u8,
    uses: *mut u8,
    block_misses: *mut u8,
    evicted: *mut u8,
}

#[repr(C)]
struct Sweep {
    lines: Lines,
    leases: [LeaseParams; 2],
}

impl Cache {
    /// Gives each distinct key a place and brings its row there, while it writes the misses of `unwritten` home.
    ///
    /// # Safety
    /// The cache and the request must point to memory of the sizes that they state. `sorted` must have been made on
    /// this stream's stream, for this cache's sets and rows.
    pub unsafe fn populate(
        &self,
        stream: &Stream<'_>,
        sorted: Sorted,
        request: &Request,
        unwritten: Option<&LeaseMemory>,
    ) -> Result<LeaseMemory> {
        let Sorted { memory, scratch, zeroed } = sorted;
        let count = memory.count;
        let sets = self.lines.sets as usize;
        let resident = resident_blocks(stream);
        let part = |start: usize| scratch.data::<u8>().wrapping_add(start);
        let params = Populate {
            lease: memory.params(),
            unwritten: unwritten.map_or(Zeroable::zeroed(), LeaseMemory::params),
            cache: *self,
            counters: request.counters,
            clock: request.clock,
            demand: request.demand,
            now: request.now,
            progress: part(0),
            chains: part(ALIGNMENT),
            evicted: part(zeroed),
            busy: part(zeroed + 8 * count),
            before: part(zeroed + 12 * count),
            uses: part(zeroed + 16 * count),
            block_misses: part(zeroed + 20 * count),
        };
        let kernel = POPULATE.general();
        // SAFETY: the caller's promise, and the scratch memory has a chain per set and the other lists per key.
        unsafe {
            stream.launch_untyped(kernel, "cache_probe", grid(count).at_most(resident), &params)?;
            stream.launch_untyped(
                kernel,
                "cache_choose",
                grid(count.min(sets) * stream.info().warp).at_most(resident),
                &params,
            )?;
            stream.launch_untyped(kernel, "cache_list", grid(count).at_most(resident), &params)?;
            self.sweep(stream, Some(&memory), unwritten)?;
        }
        Ok(memory)
    }

    /// Reads one lease's misses from their homes, and writes another's there.
    ///
    /// # Safety
    /// As for [`Cache::populate`], which must have made the leases.
    pub unsafe fn sweep(
        &self,
        stream: &Stream<'_>,
        read: Option<&LeaseMemory>,
        written: Option<&LeaseMemory>,
    ) -> Result<()> {
        let leases = [read, written].map(|lease| lease.map_or(Zeroable::zeroed(), LeaseMemory::params));
        let lanes = (leases[0].spill_bytes.max(leases[1].spill_bytes) as usize / 16).next_power_of_two().min(32);
        let blocks = (SWEEP_ROWS * lanes).div_ceil(THREADS as usize);
        let grid = Grid { blocks: blocks.min(2 * stream.info().num_sms), threads: THREADS };
        // SAFETY: the caller's promise.
        unsafe { stream.launch_untyped(POPULATE.general(), "cache_sweep", grid, &Sweep { lines: self.lines, leases }) }
    }

    /// Writes the dirty lines home.
    ///
    /// # Safety
    /// As for [`Cache::populate`].
    pub unsafe fn flush(&self, stream: &Stream<'_>) -> Result<()> {
        let lines = self.lines.sets as usize * self.lines.ways as usize;
        // SAFETY: the caller's promise.
        unsafe { stream.launch_untyped(LEASE.general(), "cache_flush", grid(lines), self) }
    }
}
