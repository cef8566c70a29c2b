//! The leases that are alive, and the order between the streams that use them.

use super::params::{Cache, Keys, LeaseMemory, LeaseParams, grid};
use crate::kernels::LEASE;
use bytemuck::Zeroable;
use fbgemm_core::internal::backend::StreamHandle;
use fbgemm_core::{DType, Error, ErrorKind, Result, Tensor};
use fbgemm_gpu::{Event, Stream};
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

/// A hold on the rows of one batch. It ends with its update, or soon after its last clone is dropped.
#[derive(Clone, Debug)]
pub struct Lease(Arc<()>);

#[repr(C)]
#[derive(Clone, Copy)]
struct Held {
    cache: Cache,
    lease: LeaseParams,
}

#[repr(C)]
struct Addresses {
    held: Held,
    unwritten: LeaseParams,
    wanted: Keys,
    addresses: *mut u8,
    places: *mut u8,
    pinned: u32,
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
    stream: StreamHandle,
    /// The lease's own last work.
    mark: Option<Event>,
}

impl Entry {
    fn is(&self, lease: &Lease) -> bool {
        self.holder.as_ptr() == Arc::as_ptr(&lease.0)
    }

    fn is_held(&self) -> bool {
        self.holder.strong_count() > 0
    }
}

pub(super) struct Leases {
    /// A count for each line, and then the epoch.
    pins: Tensor,
    live: Vec<Entry>,
    /// The lease of the last update, until its misses have gone home. It keeps its lines until then.
    unwritten: Option<Entry>,
    /// Whether they go at once instead, since someone may read them there.
    eager: bool,
    /// Whether a graph has captured work on the cache. Its replays change the cache unseen by the host. So from then on
    /// misses go home at once, and leases pin nothing: each is current only until the epoch changes.
    captured: bool,
    /// Leases that have ended on another stream than their own.
    ended: Vec<Entry>,
    /// The last work that changed the cache.
    changed: Option<Event>,
}

impl Leases {
    pub fn new(stream: &Stream<'_>, lines: usize, eager: bool) -> Result<Self> {
        Ok(Self {
            pins: stream.context().zeros(DType::I32, &[lines + 1])?,
            live: Vec::new(),
            unwritten: None,
            eager,
            captured: false,
            ended: Vec::new(),
            changed: stream.record_event()?,
        })
    }

    /// Gives a cache its pins and its epoch.
    pub fn complete(&self, cache: &mut Cache) {
        cache.lines.pins = self.pins.data();
        cache.lines.epoch = self.pins.data::<u32>().wrapping_add(self.pins.view().len() - 1).cast();
    }

    pub fn is_captured(&self) -> bool {
        self.captured
    }

    pub fn has(&self, lease: &Lease) -> bool {
        self.live.iter().any(|entry| entry.is(lease))
    }

    /// The size of the spill rows that are in use.
    pub fn spilled_bytes(&self) -> usize {
        let held = self.live.iter().filter(|entry| entry.is_held());
        held.chain(&self.unwritten).map(|entry| entry.memory.spilled_bytes()).sum()
    }

    /// If the stream is capturing, brings the cache to rest outside the graph. Every call on a cache starts with this.
    pub fn notice_capture(&mut self, stream: &Stream<'_>, cache: &Cache) -> Result<()> {
        if !stream.is_capturing() || (self.captured && self.changed.is_none()) {
            return Ok(());
        }
        stream.outside_graph(|now| {
            now.wait_for(&self.changed)?;
            self.write_back(now, cache)?;
            self.end_where(now, cache, |_| true)
        })?;
        self.changed = None;
        self.captured = true;
        Ok(())
    }

    /// Runs work that changes the cache, or that must not see it change, after all such work so far.
    pub fn in_turn<T>(&mut self, stream: &Stream<'_>, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        stream.wait_for(&self.changed)?;
        let result = work(self);
        self.ended.retain(|entry| entry.stream != stream.handle());
        self.changed = stream.record_event()?;
        result
    }

    /// Ends a lease. The caller has the turn, as for the next two.
    fn end(&mut self, stream: &Stream<'_>, cache: &Cache, entry: Entry) -> Result<()> {
        let mut result = stream.wait_for(&entry.mark);
        if result.is_ok() && !self.captured {
            let params = Held { cache: *cache, lease: entry.memory.params() };
            // SAFETY: the places were made for these lines.
            result =
                unsafe { stream.launch_untyped(LEASE.general(), "cache_release", grid(entry.memory.count), &params) };
        }
        if entry.stream != stream.handle() {
            self.ended.push(entry);
        }
        result
    }

    fn end_where(&mut self, stream: &Stream<'_>, cache: &Cache, over: impl Fn(&Entry) -> bool) -> Result<()> {
        while let Some(entry) = self.live.iter().position(&over).map(|at| self.live.remove(at)) {
            self.end(stream, cache, entry)?;
        }
        Ok(())
    }

    /// Writes the last update's misses home, if no sweep has yet.
    pub fn write_back(&mut self, stream: &Stream<'_>, cache: &Cache) -> Result<()> {
        let Some(entry) = &self.unwritten else { return Ok(()) };
        // SAFETY: the lease was made for these lines.
        unsafe { cache.sweep(stream, None, Some(&entry.memory))? };
        self.unwritten.take().map_or(Ok(()), |entry| self.end(stream, cache, entry))
    }

    /// `populate` gets the cache, with pins if the lease is to set them, and the lease whose misses it must write home.
    pub fn add(
        &mut self,
        stream: &Stream<'_>,
        cache: &Cache,
        populate: impl FnOnce(&Cache, Option<&LeaseMemory>) -> Result<LeaseMemory>,
    ) -> Result<Lease> {
        self.in_turn(stream, |leases| {
            leases.end_where(stream, cache, |entry| !entry.is_held())?;
            let mut populated = *cache;
            if leases.captured {
                populated.lines.pins = null_mut();
            }
            let memory = populate(&populated, leases.unwritten.as_ref().map(|entry| &entry.memory))?;
            let lease = Lease(Arc::new(()));
            let holder = Arc::downgrade(&lease.0);
            leases.live.push(Entry { holder, memory, stream: stream.handle(), mark: stream.record_event()? });
            if let Some(written) = leases.unwritten.take() {
                leases.end(stream, cache, written)?;
            }
            Ok(lease)
        })
    }

    fn index(&self, lease: &Lease) -> Result<usize> {
        let ended = || Error::new(ErrorKind::InvalidArgument, "the batch's hold on its rows has ended");
        self.live.iter().position(|entry| entry.is(lease)).ok_or_else(ended)
    }

    /// The address of each wanted row. Unless the lease was made for these keys and is pinned, the caller has the turn
    /// for as long as it uses them. `places` is null, or has room for a place per key.
    pub fn addresses(
        &self,
        stream: &Stream<'_>,
        cache: &Cache,
        lease: &Lease,
        wanted: Keys,
        places: *mut u8,
    ) -> Result<Tensor> {
        let entry = &self.live[self.index(lease)?];
        stream.wait_for(&entry.mark)?;
        // SAFETY: the kernel writes an address for each key, from places that it made itself.
        unsafe {
            let addresses = stream.context().uninit(DType::I64, &[wanted.count as usize])?;
            let params = Addresses {
                held: Held { cache: *cache, lease: entry.memory.params() },
                unwritten: self.unwritten.as_ref().map_or(Zeroable::zeroed(), |entry| entry.memory.params()),
                wanted,
                addresses: addresses.data(),
                places,
                pinned: (!self.captured).into(),
            };
            stream.launch_untyped(LEASE.general(), "cache_addresses", grid(wanted.count as usize), &params)?;
            Ok(addresses)
        }
    }

    /// Notes that the lease must outlast the stream's work so far.
    pub fn used(&mut self, stream: &Stream<'_>, lease: &Lease) -> Result<()> {
        let index = self.index(lease)?;
        self.live[index].mark = stream.record_event()?;
        Ok(())
    }

    pub fn release(&mut self, stream: &Stream<'_>, cache: &Cache, lease: &Lease) -> Result<()> {
        self.in_turn(stream, |leases| leases.end_where(stream, cache, |entry| entry.is(lease)))
    }

    /// Ends all leases. The caller has the turn.
    pub fn end_all(&mut self, stream: &Stream<'_>, cache: &Cache) -> Result<()> {
        self.end_where(stream, cache, |_| true)
    }

    /// Runs an update on the addresses of the sorted `keys`, makes it known everywhere, and ends the lease.
    pub fn update(
        &mut self,
        stream: &Stream<'_>,
        cache: &Cache,
        lease: &Lease,
        keys: Keys,
        update: impl FnOnce(&Tensor) -> Result<()>,
    ) -> Result<()> {
        self.in_turn(stream, |leases| {
            leases.write_back(stream, cache)?;
            // A lookup on another stream must not see half of the update.
            leases.live.iter().try_for_each(|entry| stream.wait_for(&entry.mark))?;
            // SAFETY: only kernels see the places.
            let places = unsafe { stream.scratch(4 * keys.count as usize)? };
            let addresses = leases.addresses(stream, cache, lease, keys, places.data())?;
            // An error can come after the rows have changed, so they are committed either way.
            let result = update(&addresses);

            let entry = leases.live.remove(leases.index(lease)?);
            let mut updated = Held { cache: *cache, lease: entry.memory.params() };
            updated.lease.keys = keys;
            updated.lease.places = places.data();
            leases.unwritten = Some(entry);
            // SAFETY: every lease's places were made for these lines and its own spill rows, as were `places`.
            unsafe {
                stream.launch_untyped(LEASE.general(), "cache_commit", grid(keys.count as usize), &updated)?;
                for other in leases.live.iter().filter(|entry| entry.is_held() && !leases.captured) {
                    let params = Refresh { updated, other: other.memory.params() };
                    stream.launch_untyped(LEASE.general(), "cache_refresh", grid(other.memory.count), &params)?;
                }
            }
            if leases.eager || leases.captured {
                leases.write_back(stream, cache)?;
            }
            result
        })
    }
}
