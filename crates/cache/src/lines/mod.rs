//! A set-associative cache on the GPU for the rows of tables in host memory.
//!
//! A batch takes a *lease*, which gives each of its distinct rows one place until the lease ends:
//!
//! ```text
//! a line        of the cache, pinned so that no later batch evicts it
//! a spill row   of the lease's own memory, if the row's set has no line to spare
//! its home      in host memory, if the lease has run out of spill rows, whose number follows recent batches up to a cap
//! ```
//!
//! So a batch of any size is right. Lookups and updates get addresses and know nothing of the cache. After an update,
//! its rows are copied to the other leases that have them, so every lease always sees current values.
//!
//! A missed row crosses the host's link once each way: the next lease writes it home, in order and while it reads its
//! own misses. Only rows that have hit stay dirty, and go home when they are evicted.
//!
//! Whatever changes the cache takes *the turn*: it waits for the last such call, on any stream. A lookup on a lease of
//! its own needs no turn. One on a prefetched lease does, since that may lack some of its rows, which are then read
//! where they are. So that it does not wait for a later batch's prefetch on another stream, that is postponed until
//! the lookup has been queued.

mod hints;
mod layout;
mod leases;
mod owned;
pub(crate) mod params;
mod source;

pub use layout::{COUNTERS, Description, Home, Location, Policy, Shapes, Sizing, Storage};
pub use owned::{GpuCache, GpuCacheStatistics, Owned};
pub use source::Cached;

use crate::kernels::LEASE;
use fbgemm_core::internal::backend::{ALIGNMENT, StreamHandle};
use fbgemm_core::internal::{Operator, validate};
use fbgemm_core::{Context, DType, Error, ErrorKind, Result, Tensor, View};
use fbgemm_gpu::Stream;
use fbgemm_gpu::driver::HostKind;
use fbgemm_tbe_common::internal::batch::{BatchParams, Checked, DeviceBatch};
use fbgemm_tbe_common::{Batch, Plan, Saved};
use fbgemm_tbe_training::{Access, Hold};
use hints::{Fetch, Hints, Signature};
use layout::Layout;
use leases::{Lease, Leases};
use params::{Cache, Keys, Request, Sorted, grid};
use std::ptr::null_mut;
use std::sync::Arc;

/// The most bytes of one lease's spill rows. No planner budgets them, so they stay small beside any GPU.
const SPILL_BYTES: usize = 64 << 20;
/// The leases that may have so many at once: the last update's, the current batch's and a prefetched one.
const SPILLING_LEASES: usize = 3;

/// What the host knows of the cache, which spares work on all its lines. A graph's replays make it void.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Contents {
    Empty,
    /// Every row is as at home.
    Clean,
    Dirty,
}

/// The leases on a cache, and the order of its work. The tensors are the caller's, and start as [`Storage`] says.
pub struct RowCache {
    /// A word of host memory with the spill rows that a recent batch wanted. It is the first field because dropping it
    /// waits for the GPU, so that nothing else is freed while another stream uses it.
    demand: Tensor,
    layout: Layout,
    leases: Leases,
    hints: Hints,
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

#[repr(C)]
struct BatchKeys {
    batch: BatchParams,
    keys: Keys,
}

impl RowCache {
    pub fn new(context: &Context, description: Description) -> Result<Self> {
        let layout = Layout::new(description)?;
        let stream = Stream::open(context)?;
        // SAFETY: the word is in host memory, and is written here before anything reads it.
        let demand = unsafe {
            let demand = stream.in_host_memory(HostKind::Mapped).uninit(DType::I32, &[1])?;
            demand.data::<u32>().write(0);
            demand
        };
        let eager = layout.description.tables.iter().any(|table| table.location == Location::Mapped);
        Ok(Self {
            leases: Leases::new(&stream, layout.lines(), eager)?,
            demand,
            layout,
            hints: Hints::default(),
            lookup_stream: None,
            contents: Contents::Empty,
            fixed_spill: None,
        })
    }

    /// Has every lease ask for this many spill rows. Results do not depend on the number.
    pub fn fix_spill(&mut self, rows: usize) {
        self.fixed_spill = Some(rows);
    }

    /// The GPU memory that rows beside the cache take now.
    pub fn spilled_bytes(&self) -> usize {
        self.leases.spilled_bytes() + self.hints.spilled_bytes()
    }

    /// The size of each table's rows.
    pub fn row_bytes(&self) -> impl Iterator<Item = usize> {
        self.layout.description.tables.iter().map(|table| table.row_bytes)
    }

    fn call(&mut self, stream: &Stream<'_>, storage: &mut Storage<'_>) -> Result<Call> {
        validate::device("cache", &self.demand.view(), stream.context())?;
        let (mut cache, clock, counters) = self.layout.check(stream, storage)?;
        self.leases.complete(&mut cache);
        self.leases.notice_capture(stream, &cache)?;
        if self.leases.is_captured() {
            self.hints.clear();
            self.contents = Contents::Dirty;
        }
        Ok(Call { cache, request: Request { counters, clock, now: 0, demand: self.demand.data() } })
    }

    /// The plan must number its rows as the cache does and, if `typed`, give them the same bytes.
    fn check_plan(&self, plan: &Plan, typed: bool) -> Result<()> {
        let homes = &self.layout.description.tables;
        let size = plan.table_dtype().size();
        let same = |(home, table): (&Home, &fbgemm_tbe_common::Table)| {
            home.rows == table.rows && (!typed || home.row_bytes == table.dim * size)
        };
        if homes.len() == plan.tables().len() && homes.iter().zip(plan.tables()).all(same) {
            return Ok(());
        }
        Err(Error::invalid("plan", "for the tables that the cache was made for", "for tables of other shapes"))
    }

    /// The key of each lookup, and the memory that they are in.
    fn keys(&self, stream: &Stream<'_>, batch: &Checked<'_>) -> Result<(Keys, Tensor)> {
        let device = DeviceBatch::new(stream, batch)?;
        device.inspect(stream)?;
        // SAFETY: the kernel clamps every offset and index, and writes a key per lookup, which only kernels see.
        unsafe {
            let memory = stream.scratch(batch.lookups * Keys::size(self.layout.rows))?;
            let params =
                BatchKeys { batch: device.params, keys: Keys::at(memory.data(), batch.lookups, self.layout.rows) };
            let grid = fbgemm_gpu::Grid { blocks: device.lookup_blocks(stream, 4), threads: DeviceBatch::THREADS };
            stream.launch_untyped(LEASE.general(), "cache_keys", grid, &params)?;
            Ok((params.keys, memory))
        }
    }

    /// As many as recent batches have wanted, within the cap.
    fn spill_rows(&self) -> usize {
        // SAFETY: the word is aligned host memory, which kernels write whole. Any value will do.
        let wanted = unsafe { self.demand.data::<u32>().read_volatile() } as usize;
        // Sizes that repeat let the allocator use its blocks again.
        let rounded = (wanted + wanted / 8).next_multiple_of(wanted.next_power_of_two().div_ceil(8));
        let room = (SPILLING_LEASES * SPILL_BYTES).saturating_sub(self.spilled_bytes()).min(SPILL_BYTES);
        self.fixed_spill.unwrap_or(rounded).min(room / self.layout.widest.max(1).next_multiple_of(ALIGNMENT))
    }

    /// Spill rows only save time, so a GPU without room for them does without.
    fn sort(&self, stream: &Stream<'_>, keys: Keys) -> Result<Sorted> {
        let sets = self.layout.description.sets;
        let widest = self.layout.widest;
        // SAFETY: the keys are a batch's or a `Saved`'s.
        let sort = |spill_rows| unsafe { Sorted::new(stream, keys, sets, spill_rows, widest) };
        let spill_rows = self.spill_rows();
        match sort(spill_rows) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && spill_rows > 0 => sort(0),
            result => result,
        }
    }

    fn acquire(&mut self, stream: &Stream<'_>, call: &Call, keys: Keys) -> Result<Lease> {
        let sorted = self.sort(stream, keys)?;
        self.contents = self.contents.max(Contents::Clean);
        call.populate(&mut self.leases, stream, sorted)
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
            if self.leases.is_captured() {
                return Ok(());
            }
            let sorted = match self.keys(&stream, &batch).and_then(|(keys, _memory)| self.sort(&stream, keys)) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(()),
                result => result?,
            };
            self.contents = self.contents.max(Contents::Clean);
            let is_beside_lookups = self.lookup_stream.is_some_and(|lookups| lookups != stream.handle());
            let fetch = if is_beside_lookups && !self.hints.is_empty() {
                Fetch::Postponed(context.clone(), Box::new(sorted))
            } else {
                Fetch::Done(call.populate(&mut self.leases, &stream, sorted)?)
            };
            self.hints.push(Signature::of(&batch), fetch);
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
            Access::Again(hold) => self.lease_of(hold),
            Access::Lookup | Access::Forward => {
                self.lookup_stream = Some(stream.handle());
                let fetch = self.hints.take(Signature::of(&batch));
                fetch.map(|fetch| call.finish(&mut self.leases, fetch)).transpose()?
            }
        };
        let is_own = known.is_none();
        let lease = known.map_or_else(|| self.acquire(&stream, &call, keys), Ok)?;

        let aligned = self.layout.is_aligned(&call.cache);
        let look_up = |leases: &mut Leases| {
            let addresses = leases.addresses(&stream, &call.cache, &lease, keys, null_mut())?;
            let result = read(addresses.view(), aligned);
            leases.used(&stream, &lease).and(result)
        };
        let needs_turn = !is_own || self.leases.is_captured();
        let result = if needs_turn { self.leases.in_turn(&stream, look_up) } else { look_up(&mut self.leases) }?;

        let hold = match access {
            Access::Forward => Some(Arc::new(lease) as Hold),
            Access::Again(_) if !is_own => None,
            Access::Again(_) | Access::Lookup => self.leases.release(&stream, &call.cache, &lease).map(|()| None)?,
        };
        for slot in self.hints.fetches() {
            let lease = slot.take().map(|fetch| call.finish(&mut self.leases, fetch)).transpose()?;
            *slot = lease.map(Fetch::Done);
        }
        Ok((result, hold))
    }

    /// The lease in a forward call's hold, unless it has ended.
    fn lease_of(&self, hold: Option<&Hold>) -> Option<Lease> {
        hold?.downcast_ref::<Lease>().filter(|lease| self.leases.has(lease)).cloned()
    }

    /// Calls `update` as [`RowCache::read`] does, for the lookups of `saved` in sorted order, and ends their lease.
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
        let keys = Keys::at(saved.on_device().keys, saved.layout().lookups, self.layout.rows);
        let lease = self.lease_of(saved.hold()).map_or_else(|| self.acquire(&stream, &call, keys), Ok)?;
        let aligned = self.layout.is_aligned(&call.cache);
        self.contents = Contents::Dirty;
        self.leases.update(&stream, &call.cache, &lease, keys, |addresses| update(addresses.view(), aligned))
    }

    /// Makes the tables in host memory current for later work on the context's stream.
    pub fn flush(&mut self, context: &Context, mut storage: Storage<'_>) -> Result<()> {
        self.settle(context, &mut storage, Contents::Clean)
    }

    /// As [`RowCache::flush`], and also ends all leases and empties the cache, so that the tables can be written. Call
    /// it again after that, for other streams to wait for the writes.
    pub fn clear(&mut self, context: &Context, mut storage: Storage<'_>) -> Result<()> {
        self.settle(context, &mut storage, Contents::Empty)
    }

    fn settle(&mut self, context: &Context, storage: &mut Storage<'_>, goal: Contents) -> Result<()> {
        let stream = Stream::open(context)?;
        let Call { cache, .. } = self.call(&stream, storage)?;
        let contents = self.contents;
        self.leases.in_turn(&stream, |leases| {
            if contents == Contents::Dirty {
                leases.write_back(&stream, &cache)?;
                // SAFETY: `call` has checked the storage.
                unsafe { cache.flush(&stream)? };
            }
            if goal == Contents::Empty && contents != Contents::Empty {
                self.hints.clear();
                leases.end_all(&stream, &cache)?;
                // SAFETY: as above, and the kernel writes a tag and a flag for each line.
                unsafe {
                    stream.zero(cache.lines.scores, 8 * storage.scores.view().len())?;
                    stream.launch_untyped(LEASE.general(), "cache_clear", grid(self.layout.lines()), &cache.lines)?;
                }
            }
            Ok(())
        })?;
        self.contents = contents.min(goal);
        Ok(())
    }
}

impl Call {
    /// Gives sorted keys their lease, on the stream that has sorted them.
    fn populate(&self, leases: &mut Leases, stream: &Stream<'_>, sorted: Sorted) -> Result<Lease> {
        leases.add(stream, &self.cache, |cache, unwritten| {
            // SAFETY: the storage has been checked, and `RowCache::sort` has made `sorted` for it.
            unsafe { cache.populate(stream, sorted, &self.request, unwritten) }
        })
    }

    fn finish(&self, leases: &mut Leases, fetch: Fetch) -> Result<Lease> {
        match fetch {
            Fetch::Done(lease) => Ok(lease),
            Fetch::Postponed(context, sorted) => self.populate(leases, &Stream::open(&context)?, *sorted),
        }
    }
}

impl std::fmt::Debug for RowCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RowCache({} lines)", self.layout.lines())
    }
}
