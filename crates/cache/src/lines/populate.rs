//! Bringing a batch's rows to the GPU: the launches of `populate.cu`, which FBGEMM's cache operators use too.

use super::params::{
    Backing, Cache, Counters, Keys, Lines, MAX_LINES, Miss, PinnedCounts, PinnedRows, THREADS, blocks_for,
};
use bytemuck::Zeroable;
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Pairs, Sort, Stream};

/// The rows in flight that keep PCIe busy. More only spread the accesses over more pages.
const TRANSFER_ROWS: usize = 256;

header!("transfer.cuh");

#[derive(Kernel)]
#[kernel(file = "populate.cu")]
#[entry(cache_start(Start), threads = THREADS)]
#[entry(cache_probe(Populate), threads = THREADS)]
#[entry(cache_replace(Populate), threads = THREADS)]
#[entry(cache_list(Populate), threads = THREADS)]
#[entry(cache_transfer(Transfer), threads = THREADS)]
struct PopulateKernel;

#[repr(C)]
#[derive(DeviceType)]
struct Start {
    given: Keys,
    unsorted: Keys,
    zeros: *mut u64,
    zero_words: usize,
    sort_zeros: *mut u64,
    sort_words: usize,
}

#[repr(C)]
#[derive(DeviceType)]
struct Progress {
    sets_with_misses: u32,
    spilled: u32,
    any_miss: u32,
    finished_blocks: u32,
}

/// A linked list of a set's misses. A link is a position among the keys plus one, and zero ends the list.
#[repr(C)]
#[derive(DeviceType)]
struct SetMisses {
    length: u32,
    head: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct Populate {
    pinned: PinnedRows,
    /// The batch whose write-back is pending. It may have no keys.
    pending: PinnedRows,
    backing: Backing,
    lines: Lines,
    /// This and the next three are as in [`Request`].
    counters: Counters,
    clock: *mut u64,
    spill_demand: *mut u32,
    now: i64,
    /// This and the next start as zeros.
    progress: *mut Progress,
    set_misses: *mut SetMisses,
    missed_sets: *mut u32,
    next_miss: *mut u32,
    /// How often the batch has each key.
    uses: *mut u32,
    block_misses: *mut u32,
    /// For each key, `HIT`, or else the key to write back first or -1.
    evicted: *mut i64,
}

#[repr(C)]
#[derive(DeviceType)]
struct Transfer {
    lines: Lines,
    fetched: PinnedRows,
    written: PinnedRows,
}

/// The GPU memory of a batch's [`PinnedRows`]: its spill rows, its counts, its misses, its keys and their slots.
pub(crate) struct BatchMemory {
    memory: Tensor,
    pub count: usize,
    total_rows: usize,
    spill_rows: usize,
    spill_row_bytes: usize,
}

impl BatchMemory {
    fn new(stream: &Stream<'_>, keys: Keys, spill_rows: usize, max_row_bytes: usize) -> Result<Self> {
        let count = keys.count as usize;
        let total_rows = keys.invalid;
        let spill_rows = spill_rows.min(count).min(MAX_LINES);
        let spill_row_bytes = max_row_bytes.next_multiple_of(ALIGNMENT);
        let bytes_per_key = size_of::<Miss>() + Keys::size(total_rows) + size_of::<u32>();
        let bytes = spill_rows * spill_row_bytes + size_of::<PinnedCounts>() + count * bytes_per_key;
        // SAFETY: only kernels see this memory.
        let memory = unsafe { stream.scratch(bytes)? };
        Ok(Self { memory, count, total_rows, spill_rows, spill_row_bytes })
    }

    /// The size of all spill rows.
    pub fn spilled_bytes(&self) -> usize {
        self.spill_rows * self.spill_row_bytes
    }

    pub fn params(&self) -> PinnedRows {
        let spill = self.memory.data::<u8>();
        let counts = spill.wrapping_add(self.spilled_bytes()).cast::<PinnedCounts>();
        let misses = counts.wrapping_add(1).cast::<Miss>();
        let keys = misses.wrapping_add(self.count).cast::<u8>();
        PinnedRows {
            keys: Keys::new(keys, self.count, self.total_rows),
            slots: keys.wrapping_add(self.count * Keys::size(self.total_rows)).cast(),
            counts,
            misses,
            spill,
            spill_rows: self.spill_rows as u32,
            spill_row_bytes: self.spill_row_bytes as u32,
        }
    }
}

/// A batch's keys in order, with the memory for pinning their rows. Making this touches no cache, so it needs no
/// ordering with other streams.
pub(crate) struct Sorted {
    pub memory: BatchMemory,
    /// The lists of [`Populate`]: first those that start as zeros, then those per key, then that per block.
    scratch: Tensor,
}

fn resident_blocks(stream: &Stream<'_>) -> usize {
    8 * stream.info().num_sms
}

impl Sorted {
    /// For a cache with this many sets. `max_row_bytes` is the size of the longest row in host memory.
    ///
    /// # Safety
    /// The keys must point to as many as they state.
    pub unsafe fn new(
        stream: &Stream<'_>,
        keys: Keys,
        sets: usize,
        spill_rows: usize,
        max_row_bytes: usize,
    ) -> Result<Self> {
        let count = keys.count as usize;
        let memory = BatchMemory::new(stream, keys, spill_rows, max_row_bytes)?;
        let zeroed_bytes = size_of::<Progress>() + sets * size_of::<SetMisses>();
        let bytes_per_key = size_of::<i64>() + 3 * size_of::<u32>();
        let block_bytes = resident_blocks(stream) * size_of::<u32>();
        // SAFETY: only kernels see this memory.
        let scratch = unsafe { stream.scratch(zeroed_bytes + count * bytes_per_key + block_bytes)? };
        // The sort's values are not needed, and the slots are written after it.
        let pinned = memory.params();
        let pairs = Pairs { keys: pinned.keys.data, values: pinned.slots };
        let sort = Sort::new(stream, pairs, count, Keys::bits(keys.invalid))?;
        let (sort_zeros, sort_bytes) = sort.zeros();
        let params = Start {
            given: keys,
            unsorted: Keys::new(sort.input().keys, count, keys.invalid),
            zeros: scratch.data(),
            zero_words: zeroed_bytes / size_of::<u64>(),
            sort_zeros: sort_zeros.cast(),
            sort_words: sort_bytes / size_of::<u64>(),
        };
        let blocks = blocks_for(count.max(sets)).min(resident_blocks(stream));
        // SAFETY: the caller's promise, and the kernel fills the sort's input and clears what that needs.
        unsafe {
            stream.launch(PopulateKernel.cache_start(), blocks, &params)?;
            sort.run_zeroed(stream)?;
        }
        Ok(Self { memory, scratch })
    }
}

/// What differs between the callers of [`Cache::populate`].
pub(crate) struct Request {
    pub counters: Counters,
    /// The count of calls on the device. If it is null, `now` is the time.
    pub clock: *mut u64,
    pub now: i64,
    /// In host memory, for the most spill rows that recent calls wanted. May be null.
    pub spill_demand: *mut u32,
}

impl Cache {
    /// Gives each distinct key a slot and fetches its row, while it writes the misses of `pending` back.
    ///
    /// # Safety
    /// The cache and the request must point to memory of the sizes that they state. `sorted` must have been made on
    /// this stream, for this cache's sets and rows.
    pub unsafe fn populate(
        &self,
        stream: &Stream<'_>,
        sorted: Sorted,
        request: &Request,
        pending: Option<&BatchMemory>,
    ) -> Result<BatchMemory> {
        let Sorted { memory, scratch } = sorted;
        let count = memory.count;
        let sets = self.lines.sets as usize;
        let progress = scratch.data::<Progress>();
        let set_misses = progress.wrapping_add(1).cast::<SetMisses>();
        let evicted = set_misses.wrapping_add(sets).cast::<i64>();
        let missed_sets = evicted.wrapping_add(count).cast::<u32>();
        let next_miss = missed_sets.wrapping_add(count);
        let uses = next_miss.wrapping_add(count);
        let params = Populate {
            pinned: memory.params(),
            pending: pending.map_or(Zeroable::zeroed(), BatchMemory::params),
            backing: self.backing,
            lines: self.lines,
            counters: request.counters,
            clock: request.clock,
            spill_demand: request.spill_demand,
            now: request.now,
            progress,
            set_misses,
            missed_sets,
            next_miss,
            uses,
            block_misses: uses.wrapping_add(count),
            evicted,
        };
        let key_blocks = blocks_for(count).min(resident_blocks(stream));
        let set_blocks = blocks_for(count.min(sets) * stream.info().warp).min(resident_blocks(stream));
        // SAFETY: the caller's promise, and `Sorted::new` has sized the scratch memory for these lists.
        unsafe {
            stream.launch(PopulateKernel.cache_probe(), key_blocks, &params)?;
            stream.launch(PopulateKernel.cache_replace(), set_blocks, &params)?;
            stream.launch(PopulateKernel.cache_list(), key_blocks, &params)?;
            self.transfer(stream, Some(&memory), pending)?;
        }
        Ok(memory)
    }

    /// Fetches one batch's misses, and writes another's back.
    ///
    /// # Safety
    /// As for [`Cache::populate`], which must have pinned both batches.
    pub unsafe fn transfer(
        &self,
        stream: &Stream<'_>,
        fetched: Option<&BatchMemory>,
        written: Option<&BatchMemory>,
    ) -> Result<()> {
        let fetched = fetched.map_or(Zeroable::zeroed(), BatchMemory::params);
        let written = written.map_or(Zeroable::zeroed(), BatchMemory::params);
        let max_row_bytes = fetched.spill_row_bytes.max(written.spill_row_bytes) as usize;
        let lanes_per_row = (max_row_bytes / 16).next_power_of_two().min(32);
        let blocks = blocks_for(TRANSFER_ROWS * lanes_per_row).min(2 * stream.info().num_sms);
        let params = Transfer { lines: self.lines, fetched, written };
        // SAFETY: the caller's promise.
        unsafe { stream.launch(PopulateKernel.cache_transfer(), blocks, &params) }
    }
}
