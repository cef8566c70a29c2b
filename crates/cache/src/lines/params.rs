//! The kernels' parameters, as `lines.cuh` has them, and the launches that every kind of cache shares.

use crate::kernels::{LEASE, POPULATE};
use bytemuck::{Pod, Zeroable};
use fbgemm_core::internal::backend::{ALIGNMENT, Shared};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Grid, Pairs, Queue, Sort};
use std::ptr::null_mut;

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
    pub sets: u32,
    pub ways: u32,
    pub line_bytes: u32,
    pub by_count: u32,
    pub always_dirty: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct LeaseParams {
    keys: Keys,
    places: *mut u8,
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

/// What differs between the callers of [`Cache::populate`].
pub(crate) struct Request {
    pub keys: Keys,
    pub counters: Counters,
    /// The count of calls on the device, or else the time.
    pub time: Result<Shared<u8>, i64>,
    pub demand: *mut u8,
    pub spill_rows: usize,
    /// The bytes of the longest row in host memory.
    pub widest: usize,
}

#[repr(C)]
struct Populate {
    given: Keys,
    unsorted: Keys,
    lease: LeaseParams,
    unwritten: LeaseParams,
    cache: Cache,
    counters: Counters,
    clock: *mut u8,
    demand: *mut u8,
    now: i64,
    own_zeros: *mut u8,
    zero_words: usize,
    sort_zeros: *mut u8,
    sort_words: usize,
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
    /// The cache and the request must point to memory of the sizes that they state.
    pub unsafe fn populate(
        &self,
        queue: &Queue<'_>,
        request: &Request,
        unwritten: Option<&LeaseMemory>,
    ) -> Result<LeaseMemory> {
        let (count, no_row, sets) = (request.keys.count as usize, self.homes.no_row, self.lines.sets as usize);
        let spill_bytes = request.widest.next_multiple_of(ALIGNMENT);
        let spill_rows = request.spill_rows.min(count).min(MAX_LINES);
        let (zeroed, resident) = (ALIGNMENT + 8 * sets, 8 * queue.info().processors);
        let bytes = spill_rows * spill_bytes + MISS_BYTES + count * (MISS_BYTES + Keys::size(no_row) + 4);
        // SAFETY: only kernels see this memory.
        let (memory, scratch) = unsafe { (queue.scratch(bytes)?, queue.scratch(zeroed + 20 * count + 4 * resident)?) };
        let memory = LeaseMemory { memory, count, no_row, spill_rows, spill_bytes };
        let (lease, part) = (memory.params(), |start: usize| scratch.data::<u8>().wrapping_add(start));
        // The sort's values are not needed, and the places are written after it.
        let sorted = Pairs { keys: lease.keys.data, values: lease.places.cast() };
        let sort = Sort::new(queue, sorted, count, Keys::bits(no_row))?;
        let params = Populate {
            given: request.keys,
            unsorted: Keys::at(sort.input().keys, count, no_row),
            lease,
            unwritten: unwritten.map_or(Zeroable::zeroed(), LeaseMemory::params),
            cache: *self,
            counters: request.counters,
            clock: request.time.as_ref().map_or(null_mut(), |clock| clock.0),
            demand: request.demand,
            now: request.time.as_ref().err().copied().unwrap_or(0),
            own_zeros: part(0),
            zero_words: zeroed / 8,
            sort_zeros: sort.zeros().0,
            sort_words: sort.zeros().1 / 8,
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
            queue.launch(kernel, "cache_start", grid(count.max(sets)).at_most(resident), &params)?;
            sort.run_zeroed(queue)?;
            queue.launch(kernel, "cache_probe", grid(count).at_most(resident), &params)?;
            queue.launch(
                kernel,
                "cache_choose",
                grid(count.min(sets) * queue.info().warp).at_most(resident),
                &params,
            )?;
            queue.launch(kernel, "cache_list", grid(count).at_most(resident), &params)?;
            self.sweep(queue, Some(&memory), unwritten)?;
        }
        Ok(memory)
    }

    /// Reads one lease's misses from their homes, and writes another's there.
    ///
    /// # Safety
    /// As for [`Cache::populate`], which must have made the leases.
    pub unsafe fn sweep(
        &self,
        queue: &Queue<'_>,
        read: Option<&LeaseMemory>,
        written: Option<&LeaseMemory>,
    ) -> Result<()> {
        let leases = [read, written].map(|lease| lease.map_or(Zeroable::zeroed(), LeaseMemory::params));
        let lanes = (leases[0].spill_bytes.max(leases[1].spill_bytes) as usize / 16).next_power_of_two().min(32);
        let blocks = (SWEEP_ROWS * lanes).div_ceil(THREADS as usize);
        let grid = Grid { blocks: blocks.min(2 * queue.info().processors), threads: THREADS };
        // SAFETY: the caller's promise.
        unsafe { queue.launch(POPULATE.general(), "cache_sweep", grid, &Sweep { lines: self.lines, leases }) }
    }

    /// Writes the dirty lines home.
    ///
    /// # Safety
    /// As for [`Cache::populate`].
    pub unsafe fn flush(&self, queue: &Queue<'_>) -> Result<()> {
        let lines = self.lines.sets as usize * self.lines.ways as usize;
        // SAFETY: the caller's promise.
        unsafe { queue.launch(LEASE.general(), "cache_flush", grid(lines), self) }
    }
}
