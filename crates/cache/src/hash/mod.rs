//! The top tier of stored tables: a hash table on the device, which is a write-back cache of the store.
//!
//! ```text
//! lookups ── deduplicate ──> keys ── find ──> slots ── place ──> a step's usual kernels ── commit
//!                                      └─ misses: from the store, or else initial values in free slots
//! ```
//!
//! Only a commit, after an update, gives a new id its slot for good. So a lookup creates no row, a call that fails
//! leaves no trace, and no slot is held between a forward call and its update, which searches again if any other call
//! has come between.
//!
//! While the store has no row that the table lacks, every miss is a new id. The host then needs to know only that there is
//! room, and for that it assumes that every lookup in flight makes a row. The device reports to mapped memory how many
//! did not. The host waits, and looks at the misses, only if that bound or the store demands it. A graph cannot wait, so
//! there the kernels check, and refuse a batch that they cannot serve.

mod admission;
mod batches;
mod keys;
mod moves;
mod room;
mod sizing;
mod table;

pub use admission::Admission;
pub use batches::{Earlier, Placed, Purpose};
pub use keys::{KeySpace, Keyed, Order};
pub use table::Slots;

use crate::bags::layout::Layout;
use crate::store::{Statistics, Store};
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, DType, Device, Error, ErrorKind, Result, Tensor};
#[cfg(feature = "gpu")]
use fbgemm_gpu::{Event, Stream};
use keys::Key;
use sizing::Budget;
use table::params::GraphLimits;
use table::{Counters, Table};

/// What the tier is a cache of.
pub struct Backing<'a> {
    pub layout: &'a Layout,
    pub store: &'a mut Store,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub rows: usize,
    /// Whether a framework may have derived that number from the tables' size, without setting memory aside for it.
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    pub may_be_derived: bool,
    /// The most that those may take on the CPU.
    pub host_bytes: usize,
    pub admission: Admission,
}

/// What a new tier takes over from the one on another device, or from a checkpoint.
#[derive(Default)]
pub struct Legacy {
    tick: u64,
    /// Those of admission, on the CPU.
    pub counts: Option<Tensor>,
}

pub struct Tier {
    /// It comes first, because dropping it waits for the GPU.
    table: Table,
    budget: Budget,
    admission: Admission,
    admission_counts: Option<Tensor>,
    /// Counts the searches.
    tick: u64,
    /// The store has none of the ids that a search since this tick has left without a row here.
    complete_since: u64,
    /// The last search that has stamped no row, and so has not kept its rows from an eviction.
    last_unstamped: u64,
    last_prefetch: Option<u64>,
    /// Where each class's next eviction starts.
    hands: Vec<usize>,
    /// The most rows that all updates so far can have created.
    allowed: u64,
    /// Whether a row may be dirty.
    has_changes: bool,
    /// Whether the table is empty, and the store may have changed since it was last looked at.
    is_fresh: bool,
    /// Whether a graph has captured a call. Its replays change the table unseen by the host.
    is_captured: bool,
    /// Whether the current call goes into a graph.
    in_graph: bool,
    /// After the last call, on any stream.
    #[cfg(feature = "gpu")]
    last_call: Option<Event>,
}

fn graph_error(cause: &str) -> Error {
    Error::new(ErrorKind::InvalidArgument, format_args!("stored tables cannot be captured in a graph {cause}"))
}

fn keys_of(table: usize, ids: &[i64]) -> Result<Vec<Key>> {
    lists::collect(ids.iter().map(|&id| Key { id, table: table as u32, tag: 0 }))
}

/// Whether the context's work goes into a graph.
#[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
pub fn is_capturing(context: &Context) -> Result<bool> {
    #[cfg(feature = "gpu")]
    if context.device() != Device::Cpu {
        return Ok(Stream::open(context)?.is_capturing());
    }
    Ok(false)
}

impl Tier {
    pub fn new(context: &Context, layout: &Layout, settings: &Settings, legacy: Option<&Legacy>) -> Result<Self> {
        if is_capturing(context)? {
            return Err(graph_error("before their first step on its device"));
        }
        let (budget, is_at_once) = Budget::on(context, layout, settings)?;
        let none = vec![0; budget.classes.len()];
        let counts = legacy.and_then(|legacy| legacy.counts.as_ref());
        let admission_counts = settings.admission.counts(context, counts)?;
        let table = match is_at_once.then(|| Table::new(context, layout, &budget, &budget.shares())) {
            Some(Ok(table)) => table,
            Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
            _ => Table::new(context, layout, &budget, &none)?,
        };
        let tick = legacy.map_or(0, |legacy| legacy.tick);
        Ok(Self {
            table,
            budget,
            admission: settings.admission,
            admission_counts,
            tick,
            complete_since: tick + 1,
            last_unstamped: 0,
            last_prefetch: None,
            hands: none,
            allowed: 0,
            has_changes: false,
            is_fresh: true,
            is_captured: false,
            in_graph: false,
            #[cfg(feature = "gpu")]
            last_call: None,
        })
    }

    /// Gives the store all that it lacks, before the tier is dropped for one on another device.
    pub fn retire(&mut self, backing: &mut Backing<'_>) -> Result<Legacy> {
        if self.is_captured {
            let device = self.table.context.device();
            return Err(Error::bad_argument("indices", format_args!("a graph has captured these tables on {device}")));
        }
        self.write_back(backing)?;
        let counts = self.admission_counts()?;
        self.add_statistics(&mut backing.store.statistics);
        backing.store.unpin();
        Ok(Legacy { tick: self.tick, counts })
    }

    /// A copy on the CPU, after all calls so far.
    pub fn admission_counts(&self) -> Result<Option<Tensor>> {
        let Some(own) = &self.admission_counts else { return Ok(None) };
        self.check_can_wait()?;
        let mut copy = Context::cpu().zeros(DType::I32, own.shape())?;
        self.table.context.copy_into(own, &mut copy)?;
        Ok(Some(copy))
    }

    /// Graphs have their address, so they change in place.
    pub fn set_admission_counts(&mut self, counts: &Tensor) -> Result<()> {
        self.check_can_wait()?;
        self.admission_counts.as_mut().map_or(Ok(()), |own| self.table.context.copy_into(counts, own))
    }

    /// That of the last call.
    pub fn context(&self) -> &Context {
        &self.table.context
    }

    pub fn slots(&mut self) -> &mut Slots {
        &mut self.table.slots
    }

    pub fn tick(&self) -> u64 {
        self.tick
    }

    pub fn is_captured(&self) -> bool {
        self.is_captured
    }

    /// Goes on with this context of the tier's device, after all earlier calls on any stream.
    pub fn enter(&mut self, context: &Context, in_graph: bool) -> Result<()> {
        #[cfg(feature = "gpu")]
        if context.device() != Device::Cpu {
            let stream = Stream::open(context)?;
            if in_graph && self.last_call.is_some() {
                stream.outside_graph(|outside| outside.wait_for(&self.last_call))?;
                self.last_call = None;
            }
            stream.wait_for(&self.last_call)?;
        }
        self.table.context = context.clone();
        self.in_graph = in_graph;
        Ok(())
    }

    /// Ends any call that has left work on the stream.
    pub fn leave(&mut self) -> Result<()> {
        self.in_graph = false;
        #[cfg(feature = "gpu")]
        if self.table.context.device() != Device::Cpu {
            self.last_call = Stream::open(&self.table.context)?.record_event()?;
        }
        Ok(())
    }

    /// Writes a tensor of one F32 on the tier's device, in the order of its calls and without waiting.
    pub fn set_float(&mut self, target: &mut Tensor, value: f32) -> Result<()> {
        self.table.set_float(target, value)?;
        self.leave()
    }

    /// An error if the host cannot wait for the device now.
    pub fn check_can_wait(&self) -> Result<()> {
        if self.in_graph || (self.is_captured && is_capturing(&self.table.context)?) {
            return Err(graph_error(
                "with a call that waits for the GPU, such as one that reads, counts or evicts rows",
            ));
        }
        Ok(())
    }

    /// The counters after all calls so far.
    pub fn counters(&self) -> Result<Counters> {
        self.check_can_wait()?;
        self.table.read_counters()
    }

    /// The rows of a table that the store has never had.
    pub fn unstored(&self, table: usize) -> Result<u64> {
        Ok(if self.has_changes || self.is_captured { self.counters()?.unstored[table] as u64 } else { 0 })
    }

    /// The updates that graphs have made.
    pub fn replays(&self) -> Result<u64> {
        Ok(if self.is_captured { self.counters()?.totals.replays } else { 0 })
    }

    /// Adds the tier's hits and misses.
    pub fn add_statistics(&self, statistics: &mut Statistics) {
        // A device that has failed keeps its counts, and the next call reports the failure.
        let totals = self.counters().map_or(self.table.known.totals, |counters| counters.totals);
        statistics.hits += totals.hits;
        statistics.misses += totals.misses;
    }

    fn wait(&mut self) -> Result<()> {
        self.check_can_wait()?;
        self.table.wait()
    }

    /// The store's rows that are not here. No step changes their number.
    fn lacking(&self, store: &Store) -> u64 {
        let Counters { unstored, used, .. } = &self.table.known;
        let all = unstored.iter().enumerate().map(|(table, &new)| store.row_count(table) + new as u64).sum::<u64>();
        all.saturating_sub(used.iter().sum::<usize>() as u64)
    }

    /// How many rows may surely be created beside those that are known, before the store is at its limit.
    fn spare_rows(&self, backing: &Backing<'_>) -> u64 {
        let tables = backing.layout.plan.tables();
        let store = &*backing.store;
        let unwritten = |table: usize| (tables[table].rows as u64).saturating_sub(store.row_count(table));
        if !backing.layout.growing && store.spare_rows(unwritten).is_some() {
            return u64::MAX;
        }
        store.spare_rows(|table| self.table.known.unstored[table] as u64).unwrap_or(0)
    }

    /// Tells the kernels of graphs what the store has now.
    fn publish(&mut self, backing: &Backing<'_>) {
        if self.is_captured {
            let max_created = self.table.known.totals.created.saturating_add(self.spare_rows(backing));
            self.table.set_graph_limits(GraphLimits { max_created, lacking: self.lacking(backing.store) });
        }
    }

    /// Makes the store current.
    pub fn write_back(&mut self, backing: &mut Backing<'_>) -> Result<()> {
        backing.store.check_process()?;
        self.flush(backing, false)
    }

    /// Drops all rows, of which none may be dirty, because the store is about to change or has.
    pub fn forget(&mut self) -> Result<()> {
        if !self.is_fresh {
            self.table.set_graph_limits(GraphLimits { max_created: 0, lacking: 1 });
            self.table.clear()?;
        }
        self.is_fresh = true;
        self.complete_since = self.tick + 1;
        Ok(())
    }

    /// Takes over these distinct rows of a table, which have just been written to the store. None may be dirty.
    pub fn reload(&mut self, backing: &mut Backing<'_>, table: usize, ids: &[i64]) -> Result<()> {
        self.complete_since = self.tick + 1;
        if self.is_fresh {
            return Ok(());
        }
        if keys_of(table, ids).and_then(|keys| self.fetch_uncounted(backing, &keys, true)).is_err() {
            self.forget()?;
        }
        Ok(())
    }

    /// Only batches count as hits and misses.
    fn fetch_uncounted(&mut self, backing: &mut Backing<'_>, keys: &[Key], replaces: bool) -> Result<()> {
        let before = backing.store.statistics;
        let result = self.wait().and_then(|()| self.fetch(backing, keys, replaces));
        backing.store.statistics.hits = before.hits;
        backing.store.statistics.misses = before.misses;
        self.publish(backing);
        result.map(drop)
    }

    /// After the store has changed: a GPU takes all its rows if they fit, so that steps need not ask for them.
    pub fn refill(&mut self, backing: &mut Backing<'_>) -> Result<()> {
        if !self.is_fresh {
            return Ok(());
        }
        self.wait()?;
        self.table.describe_tables(backing.layout, &self.budget)?;
        let rows = self.budget.by_class(|table| backing.store.row_count(table) as usize);
        let fits = |tier: &Self| tier.excess(&rows).iter().all(|&excess| excess == 0);
        let mut keys = Vec::new();
        if self.table.context.device() != Device::Cpu && fits(self) {
            self.grow_within_budget(backing, &rows)?;
            lists::reserve(&mut keys, rows.iter().sum())?;
            for table in 0..self.budget.table_classes.len() {
                if backing.store.row_count(table) > 0 {
                    keys.extend(keys_of(table, &backing.store.ids(table)?)?);
                }
            }
        }
        self.is_fresh = false;
        self.fetch_uncounted(backing, &keys, false)
    }
}
