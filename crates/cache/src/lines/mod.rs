//! A set-associative cache on the GPU for the rows of tables in host memory.
//!
//! A row's *key* is its linear index among the rows of all tables, and its *backing row* is its copy in the table.
//! Before a lookup, a batch *pins* its distinct rows: each gets one *slot* until the batch's update.
//!
//! ```text
//! a line           of the cache, which no later batch may evict
//! a spill row      of the batch's own GPU memory, if the row's set has no line to spare (a conflict miss)
//! its backing row  if the batch has run out of spill rows, whose number follows recent batches up to a cap
//! ```
//!
//! So a batch of any size is right. Lookups and updates get addresses and know nothing of the cache. After an update,
//! its rows are copied to the other pinned batches that have them, so every batch always sees current values.
//!
//! A missed row crosses PCIe once each way. Its write-back is *pending* until the next batch, which does it in address
//! order while it fetches its own misses. Only rows that have hit stay dirty, and are written back when they are
//! evicted.
//!
//! Whatever changes the cache is *stream-ordered*: it waits for an event after the last such call, on any stream. A
//! lookup that has pinned its own rows needs no such order. One on prefetched rows does, since those may lack some of
//! its rows, which are then read where they are. So that it does not wait for a later batch's prefetch on another
//! stream, that prefetch is postponed until the lookup has been enqueued.

mod layout;
mod owned;
pub(crate) mod params;
mod pinned;
pub(crate) mod populate;
mod prefetches;
mod rewrite;
mod source;

pub use layout::{COUNTERS, Description, Location, Placement, Policy, Shapes, Sizing, Storage};
pub use owned::{GpuCache, GpuCacheStatistics, Owned};
pub use source::Cached;

use fbgemm_core::internal::backend::{ALIGNMENT, StreamHandle};
use fbgemm_core::internal::{Operator, validate};
use fbgemm_core::{Context, DType, Error, ErrorKind, Result, Tensor, View};
use fbgemm_gpu::Stream;
use fbgemm_gpu::driver::HostKind;
use fbgemm_tbe_common::internal::batch::{Checked, DeviceBatch};
use fbgemm_tbe_common::internal::table_types::row_len;
use fbgemm_tbe_common::{Batch, Plan, Saved};
use fbgemm_tbe_training::{Access, Hold};
use layout::{CheckedStorage, Layout};
use params::{Cache, Keys, blocks_for};
use pinned::{BatchKeys, KEYS_PER_THREAD, PinnedBatch, PinnedBatches, PinnedKernel};
use populate::{Request, Sorted};
use prefetches::{Fetch, Prefetches, Signature};
use std::ptr::null_mut;
use std::sync::Arc;

/// The most bytes of one batch's spill rows. No planner budgets them, so they stay small beside any GPU.
const SPILL_BYTES: usize = 64 << 20;
/// The batches that may have so many at once: the last update's, the current batch's and a prefetched one.
const SPILLING_BATCHES: usize = 3;

/// What the host knows of the cache, which spares work on all its lines. A graph's replays make it void.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Contents {
    Empty,
    /// Every line equals its backing row.
    Clean,
    Dirty,
}

/// A cache's pinned batches, and the ordering of its work. The tensors are the caller's, and start as [`Storage`] says.
pub struct RowCache {
    /// A word of host memory with the spill rows that a recent batch wanted. It is the first field because dropping it
    /// waits for the GPU, so that nothing else is freed while another stream uses it.
    spill_demand: Tensor,
    layout: Layout,
    batches: PinnedBatches,
    prefetches: Prefetches,
    /// The stream of the last lookup.
    lookup_stream: Option<StreamHandle>,
    contents: Contents,
    fixed_spill: Option<usize>,
}

/// One call's checked storage.
struct Call {
    cache: Cache,
    request: Request,
}

impl RowCache {
    pub fn new(context: &Context, description: Description) -> Result<Self> {
        let layout = Layout::new(description)?;
        let stream = Stream::open(context)?;
        // SAFETY: the word is in host memory, and is written here before anything reads it.
        let spill_demand = unsafe {
            let spill_demand = stream.in_host_memory(HostKind::Mapped).uninit(DType::I32, &[1])?;
            spill_demand.data::<u32>().write(0);
            spill_demand
        };
        let write_through = layout.description.tables.iter().any(|table| table.location == Location::Mapped);
        Ok(Self {
            batches: PinnedBatches::new(&stream, layout.lines(), write_through)?,
            spill_demand,
            layout,
            prefetches: Prefetches::default(),
            lookup_stream: None,
            contents: Contents::Empty,
            fixed_spill: None,
        })
    }

    /// Has every batch ask for this many spill rows. Results do not depend on the number.
    pub fn fix_spill(&mut self, rows: usize) {
        self.fixed_spill = Some(rows);
    }

    /// The GPU memory that rows beside the cache take now.
    pub fn spilled_bytes(&self) -> usize {
        self.batches.spilled_bytes() + self.prefetches.spilled_bytes()
    }

    /// The size of each table's rows.
    pub fn row_bytes(&self) -> impl Iterator<Item = usize> {
        self.layout.description.tables.iter().map(|table| table.row_bytes)
    }

    fn call(&mut self, stream: &Stream<'_>, storage: &mut Storage<'_>) -> Result<Call> {
        validate::device("cache", &self.spill_demand.view(), stream.context())?;
        let CheckedStorage { mut cache, clock, counters } = self.layout.check(stream, storage)?;
        self.batches.attach_pins(&mut cache);
        self.batches.notice_capture(stream, &cache)?;
        if self.batches.is_captured() {
            self.prefetches.clear();
            self.contents = Contents::Dirty;
        }
        Ok(Call { cache, request: Request { counters, clock, now: 0, spill_demand: self.spill_demand.data() } })
    }

    /// The plan must number its rows as the cache does and, if `typed`, give them the same bytes.
    fn check_plan(&self, plan: &Plan, typed: bool) -> Result<()> {
        let placements = &self.layout.description.tables;
        let dtype = plan.table_dtype();
        let same = |(placement, table): (&Placement, &fbgemm_tbe_common::Table)| {
            placement.rows == table.rows && (!typed || placement.row_bytes == row_len(dtype, table.dim) * dtype.size())
        };
        if placements.len() == plan.tables().len() && placements.iter().zip(plan.tables()).all(same) {
            return Ok(());
        }
        Err(Error::bad_argument("plan", "`plan` has tables of other shapes than those that the cache was made for"))
    }

    /// The key of each lookup, and the memory that they are in.
    fn keys(&self, stream: &Stream<'_>, batch: &Checked<'_>) -> Result<(Keys, Tensor)> {
        let device = DeviceBatch::new(stream, batch)?;
        device.inspect(stream)?;
        // SAFETY: the kernel clamps every offset and index, and writes a key per lookup, which only kernels see.
        unsafe {
            let memory = stream.scratch(batch.lookups * Keys::size(self.layout.rows))?;
            let params =
                BatchKeys { batch: device.params, keys: Keys::new(memory.data(), batch.lookups, self.layout.rows) };
            stream.launch(PinnedKernel.cache_keys(), device.lookup_blocks(stream, KEYS_PER_THREAD), &params)?;
            Ok((params.keys, memory))
        }
    }

    /// As many as recent batches have wanted, within the cap.
    fn spill_rows(&self) -> usize {
        // SAFETY: the word is aligned host memory, which kernels write whole. Any value will do.
        let wanted = unsafe { self.spill_demand.data::<u32>().read_volatile() } as usize;
        // Sizes that repeat let the allocator use its blocks again.
        let rounded = (wanted + wanted / 8).next_multiple_of(wanted.next_power_of_two().div_ceil(8));
        let room = (SPILLING_BATCHES * SPILL_BYTES).saturating_sub(self.spilled_bytes()).min(SPILL_BYTES);
        self.fixed_spill.unwrap_or(rounded).min(room / self.layout.max_row_bytes.max(1).next_multiple_of(ALIGNMENT))
    }

    /// Spill rows only save time, so a GPU without room for them does without.
    fn sort(&self, stream: &Stream<'_>, keys: Keys) -> Result<Sorted> {
        let sets = self.layout.description.sets;
        let max_row_bytes = self.layout.max_row_bytes;
        // SAFETY: the keys are a batch's or a `Saved`'s.
        let sort = |spill_rows| unsafe { Sorted::new(stream, keys, sets, spill_rows, max_row_bytes) };
        let spill_rows = self.spill_rows();
        match sort(spill_rows) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && spill_rows > 0 => sort(0),
            result => result,
        }
    }

    fn pin(&mut self, stream: &Stream<'_>, call: &Call, keys: Keys) -> Result<PinnedBatch> {
        let sorted = self.sort(stream, keys)?;
        self.contents = self.contents.max(Contents::Clean);
        call.populate(&mut self.batches, stream, sorted)
    }

    /// Starts to bring a batch's rows to the GPU. It is only a hint, which a cache that a graph has captured ignores.
    pub fn prefetch(
        &mut self,
        context: &Context,
        mut storage: Storage<'_>,
        plan: &Plan,
        batch: &Batch<'_>,
    ) -> Result<()> {
        Operator::run(context, "prefetch", |_| {
            self.check_plan(plan, false)?;
            let batch = Checked::new(context, plan, batch)?;
            let stream = Stream::open(context)?;
            let call = self.call(&stream, &mut storage)?;
            if self.batches.is_captured() {
                return Ok(());
            }
            let sorted = match self.keys(&stream, &batch).and_then(|(keys, _memory)| self.sort(&stream, keys)) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(()),
                result => result?,
            };
            self.contents = self.contents.max(Contents::Clean);
            let is_beside_lookups = self.lookup_stream.is_some_and(|lookups| lookups != stream.handle());
            let fetch = if is_beside_lookups && !self.prefetches.is_empty() {
                Fetch::Postponed { context: context.clone(), sorted: Box::new(sorted) }
            } else {
                Fetch::Done(call.populate(&mut self.batches, &stream, sorted)?)
            };
            self.prefetches.push(Signature::of(&batch), fetch);
            Ok(())
        })
    }

    /// Calls `read` with the address of each lookup's row, and whether those are aligned as `Rows::addressed` says.
    pub fn read<T>(
        &mut self,
        context: &Context,
        mut storage: Storage<'_>,
        plan: &Plan,
        batch: &Batch<'_>,
        access: Access<'_>,
        read: impl FnOnce(View<'_>, bool) -> Result<T>,
    ) -> Result<(T, Option<Hold>)> {
        self.check_plan(plan, false)?;
        let batch = Checked::new(context, plan, batch)?;
        let stream = Stream::open(context)?;
        let call = self.call(&stream, &mut storage)?;
        let (keys, _memory) = self.keys(&stream, &batch)?;
        let known = match access {
            Access::Again(hold) => self.batch_of(hold),
            Access::Lookup | Access::Forward => {
                self.lookup_stream = Some(stream.handle());
                let fetch = self.prefetches.take(Signature::of(&batch));
                fetch.map(|fetch| call.finish(&mut self.batches, fetch)).transpose()?
            }
        };
        let pins_here = known.is_none();
        let pinned = match known {
            Some(pinned) => pinned,
            None => self.pin(&stream, &call, keys)?,
        };

        let aligned = self.layout.is_aligned(&call.cache);
        let look_up = |batches: &mut PinnedBatches| {
            let addresses = batches.addresses(&stream, &call.cache, &pinned, keys, null_mut())?;
            let result = read(addresses.view(), aligned);
            batches.record_use(&stream, &pinned).and(result)
        };
        let needs_order = !pins_here || self.batches.is_captured();
        let result =
            if needs_order { self.batches.stream_ordered(&stream, look_up) } else { look_up(&mut self.batches) }?;

        let hold = match access {
            Access::Forward => Some(Arc::new(pinned) as Hold),
            Access::Again(_) if !pins_here => None,
            Access::Again(_) | Access::Lookup => {
                self.batches.unpin(&stream, &call.cache, &pinned)?;
                None
            }
        };
        for fetch in self.prefetches.fetches() {
            if let Some(started) = fetch.take() {
                *fetch = Some(Fetch::Done(call.finish(&mut self.batches, started)?));
            }
        }
        Ok((result, hold))
    }

    /// The batch in a forward call's hold, unless it has been unpinned.
    fn batch_of(&self, hold: Option<&Hold>) -> Option<PinnedBatch> {
        hold?.downcast_ref::<PinnedBatch>().filter(|pinned| self.batches.has(pinned)).cloned()
    }

    /// Calls `update` as [`RowCache::read`] does, for the lookups of `saved` in sorted order, and unpins their rows.
    fn update(
        &mut self,
        context: &Context,
        mut storage: Storage<'_>,
        plan: &Plan,
        saved: &Saved<'_>,
        update: impl FnOnce(View<'_>, bool) -> Result<()>,
    ) -> Result<()> {
        self.check_plan(plan, true)?;
        saved.check_origin(context, plan)?;
        let stream = Stream::open(context)?;
        let call = self.call(&stream, &mut storage)?;
        let keys = Keys::new(saved.on_device().keys, saved.layout().lookups, self.layout.rows);
        let pinned = match self.batch_of(saved.hold()) {
            Some(pinned) => pinned,
            None => self.pin(&stream, &call, keys)?,
        };
        let aligned = self.layout.is_aligned(&call.cache);
        self.contents = Contents::Dirty;
        self.batches.update(&stream, &call.cache, &pinned, keys, |addresses| update(addresses.view(), aligned))
    }

    /// Makes the tables in host memory current for later work on the context's stream.
    pub fn flush(&mut self, context: &Context, mut storage: Storage<'_>) -> Result<()> {
        self.bring_to(context, &mut storage, Contents::Clean)
    }

    /// As [`RowCache::flush`], and also unpins all batches and empties the cache, so that the tables can be written.
    /// Call it again after that, for other streams to wait for the writes.
    pub fn clear(&mut self, context: &Context, mut storage: Storage<'_>) -> Result<()> {
        self.bring_to(context, &mut storage, Contents::Empty)
    }

    fn bring_to(&mut self, context: &Context, storage: &mut Storage<'_>, goal: Contents) -> Result<()> {
        let stream = Stream::open(context)?;
        let Call { cache, .. } = self.call(&stream, storage)?;
        let contents = self.contents;
        self.batches.stream_ordered(&stream, |batches| {
            if contents == Contents::Dirty {
                batches.write_back(&stream, &cache)?;
                // SAFETY: `call` has checked the storage.
                unsafe { cache.flush(&stream)? };
            }
            if goal == Contents::Empty && contents != Contents::Empty {
                self.prefetches.clear();
                batches.unpin_all(&stream, &cache)?;
                // SAFETY: as above, and the kernel writes a tag and a flag for each line.
                unsafe {
                    stream.zero(cache.lines.scores.cast(), 8 * storage.scores.view().len())?;
                    stream.launch(PinnedKernel.cache_clear(), blocks_for(self.layout.lines()), &cache.lines)?;
                }
            }
            Ok(())
        })?;
        self.contents = contents.min(goal);
        Ok(())
    }
}

impl Call {
    /// Pins the rows of sorted keys, on the stream that has sorted them.
    fn populate(&self, batches: &mut PinnedBatches, stream: &Stream<'_>, sorted: Sorted) -> Result<PinnedBatch> {
        batches.add(stream, &self.cache, |cache, pending| {
            // SAFETY: the storage has been checked, and `RowCache::sort` has made `sorted` for it.
            unsafe { cache.populate(stream, sorted, &self.request, pending) }
        })
    }

    fn finish(&self, batches: &mut PinnedBatches, fetch: Fetch) -> Result<PinnedBatch> {
        match fetch {
            Fetch::Done(pinned) => Ok(pinned),
            Fetch::Postponed { context, sorted } => self.populate(batches, &Stream::open(&context)?, *sorted),
        }
    }
}

impl std::fmt::Debug for RowCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RowCache({} lines)", self.layout.lines())
    }
}
