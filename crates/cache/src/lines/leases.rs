//! The leases that are alive, and the order between the streams that use them.

use super::params::{Cache, LeaseMemory, LeaseParams, grid};
use crate::kernels::LEASE;
use fbgemm_core::internal::backend::Stream;
use fbgemm_core::{DType, Error, Result, Tensor};
use fbgemm_gpu::{Mark, Queue};
use std::sync::{Arc, Weak};

/// A hold on the rows of one batch. It ends with its update, or soon after its last clone is dropped.
#[derive(Clone, Debug)]
pub struct Lease(Arc<()>);

#[repr(C)]
pub(super) struct Held {
    cache: Cache,
    lease: LeaseParams,
}

#[repr(C)]
struct Refresh {
    updated: Held,
    other: LeaseParams,
}

struct Entry {
    holder: Weak<()>,
    memory: LeaseMemory,
    /// The stream that the memory was allocated on, in whose order it is freed.
    stream: Stream,
    /// The lease's own last work.
    mark: Option<Mark>,
}

impl Entry {
    fn is(&self, lease: &Lease) -> bool {
        self.holder.as_ptr() == Arc::as_ptr(&lease.0)
    }
}

pub(super) struct Leases {
    pins: Tensor,
    live: Vec<Entry>,
    /// The lease of the last update, until its misses have gone home. It keeps its lines until then.
    unwritten: Option<Entry>,
    /// Whether they go at once instead: someone may read them there, or a graph's replay may come next.
    eager: bool,
    /// Leases that have ended on another stream than their own.
    ended: Vec<Entry>,
    /// The last work that changed the cache.
    changed: Option<Mark>,
}

impl Leases {
    pub fn new(queue: &Queue<'_>, lines: usize, eager: bool) -> Result<Self> {
        let pins = queue.context().zeros(DType::I32, &[lines])?;
        Ok(Self { pins, live: Vec::new(), unwritten: None, eager, ended: Vec::new(), changed: queue.mark()? })
    }

    pub fn pins(&self) -> *mut u8 {
        self.pins.data()
    }

    pub fn has(&self, lease: &Lease) -> bool {
        self.live.iter().any(|entry| entry.is(lease))
    }

    /// Runs work that changes the cache, after all such work so far.
    pub fn in_turn<T>(
        &mut self,
        queue: &Queue<'_>,
        cache: &Cache,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if queue.is_capturing() {
            self.eager = true;
            queue.outside_graph(|now| now.wait_for(&self.changed).and_then(|()| self.write_back(now, cache)))?;
            return work(self);
        }
        queue.wait_for(&self.changed)?;
        let result = work(self);
        self.ended.retain(|entry| entry.stream != queue.stream());
        self.changed = queue.mark()?;
        result
    }

    /// Ends a lease. The caller has the turn, as for the next two.
    fn end(&mut self, queue: &Queue<'_>, cache: &Cache, entry: Entry) -> Result<()> {
        let (params, grid) = (Held { cache: *cache, lease: entry.memory.params() }, grid(entry.memory.count));
        let waited = queue.wait_for(&entry.mark);
        // SAFETY: the places were made for these lines.
        let result = waited.and_then(|()| unsafe { queue.launch(LEASE.general(), "cache_release", grid, &params) });
        self.ended.extend((entry.stream != queue.stream()).then_some(entry));
        result
    }

    fn end_where(&mut self, queue: &Queue<'_>, cache: &Cache, over: impl Fn(&Entry) -> bool) -> Result<()> {
        while let Some(entry) = self.live.iter().position(&over).map(|at| self.live.remove(at)) {
            self.end(queue, cache, entry)?;
        }
        Ok(())
    }

    /// Writes the last update's misses home, if no sweep has yet.
    pub fn write_back(&mut self, queue: &Queue<'_>, cache: &Cache) -> Result<()> {
        let Some(entry) = &self.unwritten else { return Ok(()) };
        // SAFETY: the lease was made for these lines.
        unsafe { cache.sweep(queue, None, Some(&entry.memory))? };
        self.unwritten.take().map_or(Ok(()), |entry| self.end(queue, cache, entry))
    }

    /// `populate` gets the lease whose misses it must write home.
    pub fn add(
        &mut self,
        queue: &Queue<'_>,
        cache: &Cache,
        populate: impl FnOnce(Option<&LeaseMemory>) -> Result<LeaseMemory>,
    ) -> Result<Lease> {
        self.in_turn(queue, cache, |leases| {
            // A graph would end them again at each replay.
            if !queue.is_capturing() {
                leases.end_where(queue, cache, |entry| entry.holder.strong_count() == 0)?;
            }
            let (memory, lease) =
                (populate(leases.unwritten.as_ref().map(|entry| &entry.memory))?, Lease(Arc::new(())));
            leases.live.push(Entry {
                holder: Arc::downgrade(&lease.0),
                memory,
                stream: queue.stream(),
                mark: queue.mark()?,
            });
            leases.unwritten.take().map_or(Ok(()), |entry| leases.end(queue, cache, entry)).map(|()| lease)
        })
    }

    /// Makes the queue wait until the lease's rows are there.
    pub fn held(&self, queue: &Queue<'_>, cache: &Cache, lease: &Lease) -> Result<Held> {
        let entry = self.live.iter().find(|entry| entry.is(lease));
        let entry = entry.ok_or_else(|| Error::invalid("lease", "alive", "over"))?;
        queue.wait_for(&entry.mark)?;
        Ok(Held { cache: *cache, lease: entry.memory.params() })
    }

    /// Notes that the lease must outlast the queue's work so far.
    pub fn used(&mut self, queue: &Queue<'_>, lease: &Lease) -> Result<()> {
        let mark = queue.mark()?;
        if let Some(entry) = self.live.iter_mut().find(|entry| entry.is(lease)) {
            entry.mark = mark;
        }
        Ok(())
    }

    pub fn release(&mut self, queue: &Queue<'_>, cache: &Cache, lease: &Lease) -> Result<()> {
        self.in_turn(queue, cache, |leases| leases.end_where(queue, cache, |entry| entry.is(lease)))
    }

    /// Ends all leases, and writes nothing home. The caller has the turn.
    pub fn abandon(&mut self, queue: &Queue<'_>, cache: &Cache) -> Result<()> {
        self.live.extend(self.unwritten.take());
        self.end_where(queue, cache, |_| true)
    }

    /// Runs an update of a lease's rows, makes it known everywhere, and ends the lease.
    pub fn update(
        &mut self,
        queue: &Queue<'_>,
        cache: &Cache,
        lease: &Lease,
        update: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.in_turn(queue, cache, |leases| {
            leases.write_back(queue, cache)?;
            // An error can come after the rows have changed, so they are committed either way.
            let result = update();
            let (held, launch) = (|| leases.held(queue, cache, lease), LEASE.general());
            let others = leases.live.iter().filter(|entry| !entry.is(lease) && entry.holder.strong_count() > 0);
            let count = leases.live.iter().find(|entry| entry.is(lease)).map_or(0, |entry| entry.memory.count);
            // SAFETY: every lease's places were made for these lines and its own spill rows.
            unsafe {
                queue.launch(launch, "cache_commit", grid(count), &held()?)?;
                for other in others {
                    let params = Refresh { updated: held()?, other: other.memory.params() };
                    queue.launch(launch, "cache_refresh", grid(other.memory.count), &params)?;
                }
            }
            leases.unwritten = leases.live.iter().position(|entry| entry.is(lease)).map(|at| leases.live.remove(at));
            if leases.eager {
                leases.write_back(queue, cache)?;
            }
            result
        })
    }
}
