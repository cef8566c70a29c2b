//! A set-associative cache on the GPU for the rows of tables in host memory.
//!
//! A batch takes a *lease*, which gives each of its distinct rows one place until the lease ends:
//!
//! ```text
//! a line        of the cache, pinned so that no later batch evicts it
//! a spill row   of the lease's own memory, if the row's set has no line to spare
//! its home      in host memory, if the lease has run out of spill rows, whose number follows recent batches
//! ```
//!
//! So a batch of any size is right. Lookups and updates get addresses and know nothing of the cache. After an update,
//! its rows are copied to the other leases that have them, so every lease always sees current values.
//!
//! A missed row crosses the host's link once each way: the next lease writes it home, in order and while it reads its
//! own misses. Only rows that have hit stay dirty, and go home when they are evicted.
//!
//! Whatever changes the cache waits for the last such call, on any stream. A lookup waits only for its own lease, so it
//! overlaps the prefetch of a later batch.

mod layout;
mod leases;
mod owned;
pub(crate) mod params;

pub use layout::{COUNTERS, Description, Home, Location, Policy, Storage};
pub use leases::Lease;
pub use owned::{GpuCache, GpuCacheStatistics, Owned};

use crate::kernels::LEASE;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, ErrorKind, Result, Tensor, View};
use fbgemm_gpu::driver::HostKind;
use fbgemm_gpu::{FaultSink, FaultSite, Queue};
use fbgemm_tbe_common::internal::batch::{BatchParams, Checked, DeviceBatch};
use fbgemm_tbe_common::{Batch, Plan, Rows, RowsMut, Saved};
use layout::Layout;
use leases::{Held, Leases};
use params::{Cache, Counters, Keys, Request, grid};
use std::collections::VecDeque;

/// The most batches that can wait for their lookup.
const MAX_PREFETCHED: usize = 100;

static SITE: FaultSite = FaultSite {
    operator: "tbe_forward",
    describe: |[table, row, ..]| {
        let message = format_args!(
            "batches must be looked up in the order of their prefetch, but row {row} of table {table} is not in the \
             batch that was next. The output is wrong, and this batch updates nothing"
        );
        Error::new(ErrorKind::InvalidArgument, message)
    },
};

/// The leases on a cache, and the order of its work. The tensors are the caller's.
pub struct RowCache {
    /// A word of host memory with the spill rows that a recent batch wanted. It is the first field because dropping it
    /// waits for the GPU, so that nothing else is freed while another stream uses it.
    demand: Tensor,
    layout: Layout,
    leases: Leases,
    /// Each with the lookups and bags of its batch.
    prefetched: VecDeque<(Lease, [usize; 2])>,
    fixed_spill: Option<usize>,
}

/// One call's checked storage.
struct Call<'a> {
    queue: &'a Queue<'a>,
    cache: Cache,
    clock: *mut u8,
    counters: Counters,
}

#[repr(C)]
struct BatchKeys {
    batch: BatchParams,
    keys: Keys,
}

#[repr(C)]
struct Addresses {
    held: Held,
    wanted: Keys,
    addresses: *mut u8,
    refused: *mut u8,
    sink: FaultSink,
}

impl RowCache {
    pub fn new(context: &Context, description: Description) -> Result<Self> {
        let (layout, queue) = (Layout::new(description)?, Queue::open(context)?);
        // SAFETY: the word is in host memory, and is written here before anything reads it.
        let demand = unsafe {
            let demand = queue.in_host_memory(HostKind::Mapped).uninit(DType::I32, &[1])?;
            demand.data::<u32>().write(0);
            demand
        };
        let eager = layout.description.tables.iter().any(|table| table.location == Location::Mapped);
        let leases = Leases::new(&queue, layout.lines(), eager)?;
        Ok(Self { demand, layout, leases, prefetched: VecDeque::new(), fixed_spill: None })
    }

    /// Gives every lease this many spill rows. Results do not depend on the number.
    pub fn fix_spill(&mut self, rows: usize) {
        self.fixed_spill = Some(rows);
    }

    /// The size of each table's rows.
    pub fn row_bytes(&self) -> impl Iterator<Item = usize> {
        self.layout.description.tables.iter().map(|table| table.row_bytes)
    }

    fn call<'a>(&self, queue: &'a Queue<'a>, storage: &mut Storage<'_>) -> Result<Call<'a>> {
        validate::device("cache", &self.demand.view(), queue.context())?;
        let (mut cache, clock, counters) = self.layout.check(queue, storage)?;
        cache.lines.pins = self.leases.pins();
        Ok(Call { queue, cache, clock, counters })
    }

    /// The plan must number its rows as the cache does and, if `typed`, give them the same bytes.
    fn check_plan(&self, plan: &Plan, typed: bool) -> Result<()> {
        let (homes, size) = (&self.layout.description.tables, plan.table_dtype().size());
        let same = |(home, table): (&Home, &fbgemm_tbe_common::Table)| {
            home.rows == table.rows && (!typed || home.row_bytes == table.dim * size)
        };
        if homes.len() == plan.tables().len() && homes.iter().zip(plan.tables()).all(same) {
            return Ok(());
        }
        Err(Error::invalid("plan", "that of the cache's tables", "that of others"))
    }

    /// The key of each lookup, and the memory that they are in.
    fn keys(&self, queue: &Queue<'_>, batch: &Checked<'_>) -> Result<(Keys, Tensor)> {
        let device = DeviceBatch::new(queue, batch)?;
        device.inspect(queue)?;
        // SAFETY: the kernel clamps every offset and index, and writes a key per lookup, which only kernels see.
        unsafe {
            let memory = queue.scratch(batch.lookups * Keys::size(self.layout.rows))?;
            let params =
                BatchKeys { batch: device.params, keys: Keys::at(memory.data(), batch.lookups, self.layout.rows) };
            queue.launch(LEASE.general(), "cache_keys", device.lookups_grid(queue, 4), &params)?;
            Ok((params.keys, memory))
        }
    }

    fn acquire(&mut self, call: &Call<'_>, keys: Keys) -> Result<Lease> {
        // SAFETY: the word is aligned host memory, which kernels write whole. Any value will do.
        let wanted = unsafe { self.demand.data::<u32>().read_volatile() } as usize;
        // Sizes that repeat let the allocator use its blocks again.
        let rounded = (wanted + wanted / 8).next_multiple_of(wanted.next_power_of_two().div_ceil(8));
        let request = Request {
            keys,
            counters: call.counters,
            time: Ok(Shared(call.clock)),
            demand: self.demand.data(),
            spill_rows: self.fixed_spill.unwrap_or(rounded),
            widest: self.layout.widest,
        };
        // SAFETY: `call` has checked the storage, and the keys are a batch's or a `Saved`'s.
        self.leases
            .add(call.queue, &call.cache, |unwritten| unsafe { call.cache.populate(call.queue, &request, unwritten) })
    }

    fn addresses(&self, call: &Call<'_>, lease: &Lease, wanted: Keys, refused: *mut u8) -> Result<Tensor> {
        let (held, count) = (self.leases.held(call.queue, &call.cache, lease)?, wanted.count as usize);
        // SAFETY: the kernel writes an address for each key, from places that it made itself.
        unsafe {
            let addresses = call.queue.context().uninit(DType::I64, &[count])?;
            let sink = call.queue.fault_sink(&SITE, true);
            let params = Addresses { held, wanted, addresses: addresses.data(), refused, sink };
            call.queue.launch(LEASE.general(), "cache_addresses", grid(count), &params)?;
            Ok(addresses)
        }
    }

    /// Brings a batch's rows to the GPU, and holds them for the next lookup of a batch of its size.
    pub fn prefetch(
        &mut self,
        context: &Context,
        mut storage: Storage<'_>,
        plan: &Plan,
        batch: &Batch<'_>,
    ) -> Result<()> {
        validate::operator("prefetch", || {
            self.check_plan(plan, false)?;
            if self.prefetched.len() == MAX_PREFETCHED {
                let expected = format_args!("looked up before {MAX_PREFETCHED} more are prefetched");
                return Err(Error::invalid("batch", expected, "still waiting"));
            }
            let (batch, queue) = (Checked::new(context, plan, batch)?, Queue::open(context)?);
            let (call, (keys, _memory)) = (self.call(&queue, &mut storage)?, self.keys(&queue, &batch)?);
            let lease = self.acquire(&call, keys)?;
            self.prefetched.push_back((lease, [batch.lookups, batch.bags]));
            Ok(())
        })
    }

    /// Calls `read` with the address of each lookup's row, and whether those are aligned as `Rows::addressed` says.
    ///
    /// The rows are those of `lease`, or else of the prefetched batch that is next, or else are fetched now.
    pub fn read_bytes<T>(
        &mut self,
        context: &Context,
        mut storage: Storage<'_>,
        (plan, batch): (&Plan, &Batch<'_>),
        lease: Option<Lease>,
        read: impl FnOnce(View<'_>, bool) -> Result<T>,
    ) -> Result<(T, Lease)> {
        self.check_plan(plan, false)?;
        let (batch, queue) = (Checked::new(context, plan, batch)?, Queue::open(context)?);
        let (call, (keys, _memory)) = (self.call(&queue, &mut storage)?, self.keys(&queue, &batch)?);
        let next = || {
            let at = self.prefetched.iter().position(|(_, size)| *size == [batch.lookups, batch.bags])?;
            self.prefetched.remove(at).map(|(lease, _)| lease)
        };
        let lease = lease.or_else(next).filter(|lease| self.leases.has(lease));
        let lease = lease.map_or_else(|| self.acquire(&call, keys), Ok)?;
        let addresses = self.addresses(&call, &lease, keys, std::ptr::null_mut())?;
        let result = read(addresses.view(), self.layout.is_aligned(&call.cache));
        self.leases.used(&queue, &lease)?;
        Ok((result?, lease))
    }

    /// As [`RowCache::read_bytes`], for the training operators.
    ///
    /// # Safety
    /// `read` may use the rows only with this plan and this batch.
    pub unsafe fn read<T>(
        &mut self,
        context: &Context,
        storage: Storage<'_>,
        (plan, batch): (&Plan, &Batch<'_>),
        lease: Option<Lease>,
        read: impl FnOnce(Rows<'_>) -> Result<T>,
    ) -> Result<(T, Lease)> {
        self.check_plan(plan, true)?;
        // SAFETY: the addresses follow the bounds rules, and are of rows that the lease holds or of their homes.
        let read = |addresses: View<'_>, aligned| read(unsafe { Rows::addressed(addresses, aligned) });
        self.read_bytes(context, storage, (plan, batch), lease, read)
    }

    /// Calls `update` with the rows of `saved`, and ends their lease. Without one that holds, they are fetched now.
    ///
    /// # Safety
    /// `update` may use the rows only with this plan and `saved`.
    pub unsafe fn update(
        &mut self,
        context: &Context,
        mut storage: Storage<'_>,
        (plan, saved): (&Plan, &Saved<'_>),
        lease: Option<Lease>,
        update: impl FnOnce(RowsMut<'_>) -> Result<()>,
    ) -> Result<()> {
        self.check_plan(plan, true)?;
        saved.check_origin(context, plan)?;
        let (queue, parts) = (Queue::open(context)?, saved.on_device());
        let call = self.call(&queue, &mut storage)?;
        let keys = Keys::at(parts.pairs.keys, saved.layout().lookups, self.layout.rows);
        let lease = lease.filter(|lease| self.leases.has(lease)).map_or_else(|| self.acquire(&call, keys), Ok)?;
        let refused =
            parts.header.wrapping_add(std::mem::offset_of!(fbgemm_tbe_common::internal::saved::Header, refused));
        let addresses = self.addresses(&call, &lease, keys, refused)?;
        // SAFETY: as in `read`, in sorted order. Rows with different keys have different places.
        let rows = unsafe { RowsMut::addressed(addresses.view(), self.layout.is_aligned(&call.cache)) };
        self.leases.update(&queue, &call.cache, &lease, || update(rows))
    }

    /// Ends a lease now. One that is dropped ends when the next begins.
    pub fn release(&mut self, context: &Context, mut storage: Storage<'_>, lease: &Lease) -> Result<()> {
        let queue = Queue::open(context)?;
        let call = self.call(&queue, &mut storage)?;
        self.leases.release(&queue, &call.cache, lease)
    }

    /// Writes every changed row home.
    pub fn flush(&mut self, context: &Context, mut storage: Storage<'_>) -> Result<()> {
        let queue = Queue::open(context)?;
        let call = self.call(&queue, &mut storage)?;
        self.leases.in_turn(&queue, &call.cache, |leases| {
            leases.write_back(&queue, &call.cache)?;
            // SAFETY: `call` has checked the storage.
            unsafe { call.cache.flush(&queue) }
        })
    }

    /// Ends all leases and empties the cache. Nothing is written home.
    pub fn clear(&mut self, context: &Context, mut storage: Storage<'_>) -> Result<()> {
        let queue = Queue::open(context)?;
        let Call { cache, .. } = self.call(&queue, &mut storage)?;
        let (lines, scores) = (self.layout.lines(), storage.scores.view().len());
        // SAFETY: `call` has checked the storage, and the kernel writes one tag for each line.
        self.leases.in_turn(&queue, &cache, |leases| unsafe {
            leases.abandon(&queue, &cache)?;
            queue.zero(cache.lines.scores, 8 * scores)?;
            queue.zero(cache.lines.dirty, lines)?;
            queue.launch(LEASE.general(), "cache_clear", grid(lines), &[cache.lines.tags.expose_provenance(), lines])
        })
    }
}

impl std::fmt::Debug for RowCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RowCache({} lines)", self.layout.lines())
    }
}
