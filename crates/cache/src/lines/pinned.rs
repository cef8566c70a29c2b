//! The batches whose rows are pinned, and the ordering between the streams that use them.

use super::params::{Cache, Keys, Lines, PinnedRows, THREADS, blocks_for};
use super::populate::BatchMemory;
use bytemuck::Zeroable;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::internal::backend::StreamHandle;
use fbgemm_core::{DType, Error, ErrorKind, Result, Tensor};
use fbgemm_gpu::{Event, Stream};
use fbgemm_tbe_common::internal::batch::BatchParams;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

/// Keeps the rows of one batch pinned until its update, or until soon after the last clone is dropped.
#[derive(Clone, Debug)]
pub struct PinnedBatch(Arc<()>);

/// The lookups that a thread of `cache_keys` takes at a time.
pub(super) const KEYS_PER_THREAD: usize = 4;

#[derive(Kernel)]
#[kernel(file = "pinned.cu", constants(KEYS_PER_THREAD))]
#[entry(cache_keys(BatchKeys), threads = THREADS)]
#[entry(cache_addresses(Addresses), threads = THREADS)]
#[entry(cache_commit(CachedBatch), threads = THREADS)]
#[entry(cache_refresh(Refresh), threads = THREADS)]
#[entry(cache_unpin(CachedBatch), threads = THREADS)]
#[entry(cache_flush(Cache), threads = THREADS)]
#[entry(cache_clear(Lines), threads = THREADS)]
pub(super) struct PinnedKernel;

#[repr(C)]
#[derive(DeviceType)]
pub(super) struct BatchKeys {
    pub batch: BatchParams,
    pub keys: Keys,
}

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
struct CachedBatch {
    cache: Cache,
    pinned: PinnedRows,
}

#[repr(C)]
#[derive(DeviceType)]
struct Addresses {
    batch: CachedBatch,
    /// The batch whose write-back is pending. It may have no keys.
    pending: PinnedRows,
    wanted: Keys,
    addresses: *mut u64,
    /// For an update, whose keys are sorted and before which no write-back is pending. Otherwise null.
    slots: *mut u32,
    holds_pins: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct Refresh {
    updated: CachedBatch,
    other: PinnedRows,
}

impl Cache {
    /// Writes the dirty lines back.
    ///
    /// # Safety
    /// The cache must point to memory of the sizes that it states.
    pub unsafe fn flush(&self, stream: &Stream<'_>) -> Result<()> {
        let lines = self.lines.sets as usize * self.lines.ways as usize;
        // SAFETY: the caller's promise.
        unsafe { stream.launch(PinnedKernel.cache_flush(), blocks_for(lines), self) }
    }
}

struct Entry {
    holder: Weak<()>,
    memory: BatchMemory,
    /// The stream that the memory was allocated on, in whose order it is freed.
    stream: StreamHandle,
    /// After the batch's own last work.
    last_use: Option<Event>,
}

impl Entry {
    fn is(&self, batch: &PinnedBatch) -> bool {
        self.holder.as_ptr() == Arc::as_ptr(&batch.0)
    }

    fn is_held(&self) -> bool {
        self.holder.strong_count() > 0
    }
}

pub(super) struct PinnedBatches {
    /// A pin count for each line, and then the epoch.
    pins: Tensor,
    live: Vec<Entry>,
    /// The batch of the last update, until its misses have been written back. It keeps its lines pinned until then.
    pending: Option<Entry>,
    /// Whether they are written back at once instead, since someone may read the tables directly.
    write_through: bool,
    /// Whether a graph has captured work on the cache. Its replays change the cache unseen by the host. So from then on
    /// misses are written back at once, and batches set no pins: their slots hold only until the epoch changes.
    captured: bool,
    /// Batches that were unpinned on another stream than their own, whose memory cannot be freed yet.
    retired: Vec<Entry>,
    /// After the last work that changed the cache.
    last_change: Option<Event>,
}

impl PinnedBatches {
    pub fn new(stream: &Stream<'_>, lines: usize, write_through: bool) -> Result<Self> {
        Ok(Self {
            pins: stream.context().zeros(DType::I32, &[lines + 1])?,
            live: Vec::new(),
            pending: None,
            write_through,
            captured: false,
            retired: Vec::new(),
            last_change: stream.record_event()?,
        })
    }

    /// Gives a cache its pins and its epoch.
    pub fn attach_pins(&self, cache: &mut Cache) {
        cache.lines.pins = self.pins.data();
        cache.lines.epoch = self.pins.data::<u32>().wrapping_add(self.pins.view().len() - 1);
    }

    pub fn is_captured(&self) -> bool {
        self.captured
    }

    pub fn has(&self, batch: &PinnedBatch) -> bool {
        self.live.iter().any(|entry| entry.is(batch))
    }

    /// The size of the spill rows that are in use.
    pub fn spilled_bytes(&self) -> usize {
        let held = self.live.iter().filter(|entry| entry.is_held());
        held.chain(&self.pending).map(|entry| entry.memory.spilled_bytes()).sum()
    }

    /// If the stream is capturing, writes back and unpins everything outside the graph. Every call on a cache starts
    /// with this.
    pub fn notice_capture(&mut self, stream: &Stream<'_>, cache: &Cache) -> Result<()> {
        if !stream.is_capturing() || (self.captured && self.last_change.is_none()) {
            return Ok(());
        }
        stream.outside_graph(|outside| {
            outside.wait_for(&self.last_change)?;
            self.write_back(outside, cache)?;
            self.unpin_where(outside, cache, |_| true)
        })?;
        self.last_change = None;
        self.captured = true;
        Ok(())
    }

    /// Runs work that changes the cache, or that must not see it change, after all such work so far on any stream.
    pub fn stream_ordered<T>(&mut self, stream: &Stream<'_>, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        stream.wait_for(&self.last_change)?;
        let result = work(self);
        self.retired.retain(|entry| entry.stream != stream.handle());
        self.last_change = stream.record_event()?;
        result
    }

    /// The caller is inside [`Self::stream_ordered`], as for the next two.
    fn unpin_entry(&mut self, stream: &Stream<'_>, cache: &Cache, entry: Entry) -> Result<()> {
        let mut result = stream.wait_for(&entry.last_use);
        if result.is_ok() && !self.captured {
            let params = CachedBatch { cache: *cache, pinned: entry.memory.params() };
            // SAFETY: the slots were made for these lines.
            result = unsafe { stream.launch(PinnedKernel.cache_unpin(), blocks_for(entry.memory.count), &params) };
        }
        if entry.stream != stream.handle() {
            self.retired.push(entry);
        }
        result
    }

    fn unpin_where(&mut self, stream: &Stream<'_>, cache: &Cache, is_done: impl Fn(&Entry) -> bool) -> Result<()> {
        while let Some(index) = self.live.iter().position(&is_done) {
            let entry = self.live.remove(index);
            self.unpin_entry(stream, cache, entry)?;
        }
        Ok(())
    }

    /// Writes the last update's misses back, if that is still pending.
    pub fn write_back(&mut self, stream: &Stream<'_>, cache: &Cache) -> Result<()> {
        let Some(entry) = &self.pending else { return Ok(()) };
        // SAFETY: the batch was pinned in these lines.
        unsafe { cache.transfer(stream, None, Some(&entry.memory))? };
        self.unpin_pending(stream, cache)
    }

    fn unpin_pending(&mut self, stream: &Stream<'_>, cache: &Cache) -> Result<()> {
        match self.pending.take() {
            Some(entry) => self.unpin_entry(stream, cache, entry),
            None => Ok(()),
        }
    }

    /// Pins a new batch. `populate` gets the cache, with pins if it is to set them, and the batch whose misses it must
    /// write back.
    pub fn add(
        &mut self,
        stream: &Stream<'_>,
        cache: &Cache,
        populate: impl FnOnce(&Cache, Option<&BatchMemory>) -> Result<BatchMemory>,
    ) -> Result<PinnedBatch> {
        self.stream_ordered(stream, |batches| {
            batches.unpin_where(stream, cache, |entry| !entry.is_held())?;
            let mut populated = *cache;
            if batches.captured {
                populated.lines.pins = null_mut();
            }
            let memory = populate(&populated, batches.pending.as_ref().map(|entry| &entry.memory))?;
            let batch = PinnedBatch(Arc::new(()));
            let holder = Arc::downgrade(&batch.0);
            batches.live.push(Entry { holder, memory, stream: stream.handle(), last_use: stream.record_event()? });
            batches.unpin_pending(stream, cache)?;
            Ok(batch)
        })
    }

    fn index(&self, batch: &PinnedBatch) -> Result<usize> {
        let unpinned = || Error::new(ErrorKind::InvalidArgument, "the batch's rows are no longer pinned in the cache");
        self.live.iter().position(|entry| entry.is(batch)).ok_or_else(unpinned)
    }

    /// The address of each wanted row. Unless the batch has exactly these keys and holds pins, the caller must stay
    /// inside [`Self::stream_ordered`] for as long as it uses them. `slots` is null, or has room for a slot per key.
    pub fn addresses(
        &self,
        stream: &Stream<'_>,
        cache: &Cache,
        batch: &PinnedBatch,
        wanted: Keys,
        slots: *mut u32,
    ) -> Result<Tensor> {
        let entry = &self.live[self.index(batch)?];
        stream.wait_for(&entry.last_use)?;
        // SAFETY: the kernel writes an address for each key, from slots that it made itself.
        unsafe {
            let addresses = stream.context().uninit(DType::I64, &[wanted.count as usize])?;
            let params = Addresses {
                batch: CachedBatch { cache: *cache, pinned: entry.memory.params() },
                pending: self.pending.as_ref().map_or(Zeroable::zeroed(), |entry| entry.memory.params()),
                wanted,
                addresses: addresses.data(),
                slots,
                holds_pins: (!self.captured).into(),
            };
            stream.launch(PinnedKernel.cache_addresses(), blocks_for(wanted.count as usize), &params)?;
            Ok(addresses)
        }
    }

    /// Notes that the batch's pins must outlast the stream's work so far.
    pub fn record_use(&mut self, stream: &Stream<'_>, batch: &PinnedBatch) -> Result<()> {
        let index = self.index(batch)?;
        self.live[index].last_use = stream.record_event()?;
        Ok(())
    }

    pub fn unpin(&mut self, stream: &Stream<'_>, cache: &Cache, batch: &PinnedBatch) -> Result<()> {
        self.stream_ordered(stream, |batches| batches.unpin_where(stream, cache, |entry| entry.is(batch)))
    }

    /// The caller is inside [`Self::stream_ordered`].
    pub fn unpin_all(&mut self, stream: &Stream<'_>, cache: &Cache) -> Result<()> {
        self.unpin_where(stream, cache, |_| true)
    }

    /// Comes before work that changes rows, inside [`Self::stream_ordered`].
    pub fn settle(&mut self, stream: &Stream<'_>, cache: &Cache) -> Result<()> {
        self.write_back(stream, cache)?;
        // A lookup on another stream must not see half of the change.
        self.live.iter().try_for_each(|entry| stream.wait_for(&entry.last_use))
    }

    /// The batches whose spill rows must follow a change. Under a graph, a new epoch voids them instead.
    pub fn with_current_copies(&self) -> impl Iterator<Item = &BatchMemory> {
        self.live.iter().filter(|entry| entry.is_held() && !self.captured).map(|entry| &entry.memory)
    }

    /// Runs an update on the addresses of the sorted `keys`, propagates it to all copies of the rows, and unpins them.
    pub fn update(
        &mut self,
        stream: &Stream<'_>,
        cache: &Cache,
        batch: &PinnedBatch,
        keys: Keys,
        update: impl FnOnce(&Tensor) -> Result<()>,
    ) -> Result<()> {
        self.stream_ordered(stream, |batches| {
            batches.settle(stream, cache)?;
            // SAFETY: only kernels see the slots.
            let slots = unsafe { stream.scratch(4 * keys.count as usize)? };
            let addresses = batches.addresses(stream, cache, batch, keys, slots.data())?;
            // An error can come after the rows have changed, so they are committed either way.
            let result = update(&addresses);

            let entry = batches.live.remove(batches.index(batch)?);
            let mut updated = CachedBatch { cache: *cache, pinned: entry.memory.params() };
            updated.pinned.keys = keys;
            updated.pinned.slots = slots.data();
            batches.pending = Some(entry);
            // SAFETY: every batch's slots were made for these lines and its own spill rows, as were `slots`.
            unsafe {
                stream.launch(PinnedKernel.cache_commit(), blocks_for(keys.count as usize), &updated)?;
                for other in batches.with_current_copies() {
                    let params = Refresh { updated, other: other.params() };
                    stream.launch(PinnedKernel.cache_refresh(), blocks_for(other.count), &params)?;
                }
            }
            if batches.write_through || batches.captured {
                batches.write_back(stream, cache)?;
            }
            result
        })
    }
}
