//! The hash table on its device, and its operations. What to keep in it, and when to wait, is the tier's choice.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "gpu")]
mod in_place;
pub mod params;
mod slots;
mod staging;

pub use slots::Slots;
pub use staging::Staged;

use super::keys::{Key, Keyed};
use super::sizing::Budget;
use crate::bags::layout::Layout;
use crate::bags::next_version;
use bytemuck::Zeroable;
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_tbe_common::internal::table_types::parameter_bytes;
use params::{BatchJob, GraphLimits, Mailbox, PartRows, Sketch, TableParams, Tally, Totals, VictimJob};
use staging::Staging;
use std::sync::Arc;

const TOTALS_WORDS: usize = size_of::<Totals>() / 8;
const TALLY_WORDS: usize = size_of::<Tally>() / 8;

/// A copy of the device's counters: see [`TableParams`].
#[derive(Debug)]
pub struct Counters {
    pub totals: Totals,
    pub unstored: Vec<usize>,
    pub used: Vec<usize>,
    pub tally: Tally,
    pub placed: Vec<usize>,
}

impl Counters {
    /// The words are in the order of the fields.
    fn parse(words: &[i64], tables: usize, classes: usize) -> Self {
        let counts = |words: &[i64]| words.iter().map(|&count| count as usize).collect();
        let (totals, rest) = words.split_at(TOTALS_WORDS);
        let (unstored, rest) = rest.split_at(tables);
        let (used, rest) = rest.split_at(classes);
        let (tally, placed) = rest.split_at(TALLY_WORDS);
        Self {
            totals: bytemuck::cast_slice(totals)[0],
            unstored: counts(unstored),
            used: counts(used),
            tally: bytemuck::cast_slice(tally)[0],
            placed: counts(placed),
        }
    }
}

/// What a search is for.
#[derive(Clone, Copy)]
pub struct Request {
    pub tick: u32,
    pub is_update: bool,
    pub stamps: bool,
    pub in_graph: bool,
    pub sketch: Option<Sketch>,
}

/// Where to look for rows to evict: see [`VictimJob`].
pub struct Window {
    pub class: usize,
    pub start: usize,
    pub size: usize,
}

/// A search, with what the work after it needs.
pub struct Search {
    pub job: BatchJob,
    keys: usize,
    lists: Arc<Tensor>,
    missed: Option<Tensor>,
    /// The table's when it was made.
    version: u64,
}

impl Search {
    /// Frees the list of misses, for a search that is kept.
    pub fn without_misses(self) -> Self {
        Self { job: BatchJob { missed: std::ptr::null_mut(), ..self.job }, missed: None, ..self }
    }
}

/// The keys that a search has missed, on the host.
#[derive(Default)]
pub struct Misses {
    /// The table takes it back only once this has been dropped.
    list: Option<Arc<Tensor>>,
    len: usize,
}

impl Misses {
    pub fn keys(&mut self) -> &mut [Key] {
        // SAFETY: the list is aligned host memory with so many keys, which nothing else reads or writes.
        self.list.as_ref().map_or(&mut [], |list| unsafe { std::slice::from_raw_parts_mut(list.data(), self.len) })
    }
}

pub struct Table {
    /// It is the first field because dropping it waits for the GPU, so that nothing is freed while a stream uses it.
    mailbox: Tensor,
    /// It is made by the first transfer.
    staging: Option<Staging>,
    /// Likewise, for rows that a GPU moves in place.
    #[cfg(feature = "gpu")]
    address_lists: Option<Tensor>,
    /// The host memory of the last list of misses, for the next.
    miss_list: Option<Arc<Tensor>>,
    /// The bytes that a staged row takes.
    stride: usize,
    /// That of the last call. All work is in the order of its stream.
    pub context: Context,
    pub slots: Slots,
    counters: Tensor,
    /// As of the last wait.
    pub known: Counters,
    /// For each class, the slots that have ever been used are below this.
    pub high_water: Vec<usize>,
    /// Changes with every search, and whenever a row comes, goes or moves, unless a graph does that.
    version: u64,
}

impl Table {
    pub fn new(context: &Context, layout: &Layout, budget: &Budget, capacities: &[usize]) -> Result<Self> {
        let tables = layout.plan.tables().len();
        let classes = capacities.len();
        let words = vec![0; TOTALS_WORDS + tables + 2 * classes + TALLY_WORDS];
        Ok(Self {
            slots: Slots::new(context, layout, budget, capacities)?,
            mailbox: host_zeros(context, size_of::<Mailbox>())?,
            staging: None,
            #[cfg(feature = "gpu")]
            address_lists: None,
            miss_list: None,
            stride: layout.row_bytes().into_iter().max().unwrap_or(1).next_multiple_of(ALIGNMENT),
            context: context.clone(),
            counters: context.copy(&words)?,
            known: Counters::parse(&words, tables, classes),
            high_water: vec![0; classes],
            version: next_version(),
        })
    }

    /// The slots of each class.
    pub fn capacities(&self) -> Vec<usize> {
        self.slots.plan.tables().iter().map(|class| class.rows).collect()
    }

    /// The free slots of a class, as far as is known.
    pub fn room(&self, class: usize) -> usize {
        self.slots.plan.tables()[class].rows - self.known.used[class]
    }

    fn params(&self) -> TableParams {
        let slots = &self.slots;
        let mut parts = [PartRows::zeroed(); params::MAX_PARTS];
        for (part, values) in parts.iter_mut().zip(&slots.parts) {
            // Where the two lengths are equal, so are the two layouts.
            let per_element = values.view().len() != slots.plan.rows();
            let element_bytes = values.dtype().size() as u32;
            let parameters = parameter_bytes(values.dtype()) as u32;
            *part = PartRows { data: values.data(), element_bytes, per_element: per_element.into(), parameters };
        }
        let classes = self.known.used.len();
        let unstored = self.counters.data::<u64>().wrapping_add(TOTALS_WORDS);
        let used = unstored.wrapping_add(self.known.unstored.len());
        TableParams {
            tables: slots.tables.data(),
            entries: slots.entries.data(),
            index: slots.index.data(),
            free: slots.free.data(),
            row_ids: slots.row_ids.as_ref().map_or(std::ptr::null_mut(), Tensor::data),
            parts,
            totals: self.counters.data(),
            tally: used.wrapping_add(classes).cast(),
            capacities: slots.capacities.data(),
            used,
            placed: used.wrapping_add(classes + TALLY_WORDS),
            unstored,
            index_len: slots.index.view().len() as u32,
            slots: slots.plan.rows() as u32,
            part_count: slots.parts.len() as u32,
            class_count: classes as u32,
            dtype: slots.plan.table_dtype(),
        }
    }

    /// The counters after all work so far, which this waits for.
    pub fn read_counters(&self) -> Result<Counters> {
        let words = self.context.to_vec(&self.counters)?;
        Ok(Counters::parse(&words, self.known.unstored.len(), self.known.used.len()))
    }

    /// Waits for all work so far, and learns the counters.
    pub fn wait(&mut self) -> Result<()> {
        self.known = self.read_counters()?;
        for (highest, &used) in self.high_water.iter_mut().zip(&self.known.used) {
            *highest = used.max(*highest);
        }
        Ok(())
    }

    /// See [`Mailbox::unused`]. It does not wait.
    pub fn unused(&self) -> u64 {
        // SAFETY: the word is aligned host memory, which kernels write whole.
        unsafe { (&raw const (*self.mailbox.data::<Mailbox>()).unused).read_volatile() }
    }

    pub fn set_graph_limits(&mut self, limits: GraphLimits) {
        // SAFETY: the words are host memory, which kernels only read.
        unsafe { (&raw mut (*self.mailbox.data::<Mailbox>()).limits).write_volatile(limits) };
    }

    /// Writes a tensor of one F32 on this device without waiting.
    pub fn set_float(&self, target: &mut Tensor, value: f32) -> Result<()> {
        fbgemm_core::internal::validate::storage("target", &target.view(), DType::F32, 1, &self.context)?;
        // SAFETY: the tensor has just been checked.
        unsafe { on_device!(set_float(&self.context, target.data(), value)) }
    }

    fn zero(&self, tensor: &Tensor) -> Result<()> {
        let bytes = tensor.view().len() * tensor.dtype().size();
        // SAFETY: the callers pass this table's own tensors.
        unsafe { on_device!(zero(&self.context, tensor.data(), bytes)) }
    }

    /// Makes the index anew, after slots have been freed or moved.
    pub fn reindex(&mut self) -> Result<()> {
        self.zero(&self.slots.index)?;
        // SAFETY: the index has just been cleared.
        unsafe { on_device!(reindex(&self.context, &self.params())) }
    }

    /// Frees all slots, whatever they hold.
    pub fn clear(&mut self) -> Result<()> {
        self.version = next_version();
        for tensor in [&self.slots.entries, &self.slots.index, &self.slots.free] {
            self.zero(tensor)?;
        }
        let words = self.known.unstored.len() + self.known.used.len();
        // SAFETY: those two lists of counters are neighbours.
        unsafe { on_device!(zero(&self.context, self.params().unstored.cast(), 8 * words))? };
        self.high_water.fill(0);
        self.wait()
    }

    pub fn describe_tables(&mut self, layout: &Layout, budget: &Budget) -> Result<()> {
        self.slots.describe_tables(&self.context, layout, budget)
    }

    /// Moves to new memory with at least as many slots, whose numbers change. The counters must be current. If it fails,
    /// the table is as it was.
    pub fn grow(&mut self, layout: &Layout, budget: &Budget, capacities: &[usize]) -> Result<()> {
        self.version = next_version();
        let mut slots = Slots::new(&self.context, layout, budget, capacities)?;
        slots.copy_from(&self.context, layout, &self.slots, &self.high_water)?;
        let old = std::mem::replace(&mut self.slots, slots);
        // The old memory may be another stream's, and so is freed only after the copies.
        let result = self.reindex().and_then(|()| self.wait());
        if result.is_err() {
            self.slots = old;
        }
        result
    }

    /// Up to `wanted` distinct slots with rows that no call has had for `min_age` ticks, and their number. This waits.
    pub fn choose_victims(
        &mut self,
        window: &Window,
        wanted: usize,
        tick: u32,
        min_age: u32,
    ) -> Result<(Tensor, usize)> {
        let len = self.high_water[window.class];
        let counters = params::GRADES + 2;
        // SAFETY: only the slots that are counted below are read.
        let victims = unsafe { self.context.uninit(DType::I32, &[wanted + counters])? };
        let job = VictimJob {
            entries: self.slots.entries.data(),
            tally: self.params().tally,
            victims: victims.data(),
            histogram: victims.data::<u32>().wrapping_add(wanted),
            wanted: wanted as u32,
            first: self.slots.plan.table_layouts()[window.class].first_row as u32,
            len: len as u32,
            start: (window.start % len) as u32,
            size: window.size.min(len) as u32,
            tick,
            min_age,
        };
        // SAFETY: the counters follow the victims, and the window goes round the class's used slots at most once.
        unsafe {
            on_device!(zero(&self.context, job.histogram.cast(), 4 * counters))?;
            on_device!(choose_victims(&self.context, &job))?;
        }
        self.wait()?;
        Ok((victims, self.known.tally.victims as usize))
    }

    /// Searches for the keys, which are on this device.
    pub fn find(&mut self, keyed: &Keyed, request: Request, lists_misses: bool) -> Result<Search> {
        keyed.check_device(&self.context)?;
        self.version = next_version();
        let context = &self.context;
        let keys = keyed.capacity;
        // SAFETY: the loops write an item of each list before they read it, and safe code sees only the written misses.
        let (lists, missed) = unsafe {
            let missed = lists_misses.then(|| context.uninit(DType::U8, &[keys * size_of::<Key>()]));
            (context.uninit(DType::I32, &[2 * keys])?, missed.transpose()?)
        };
        let table = self.params();
        let job = BatchJob {
            table,
            distinct: keyed.list(),
            sketch: request.sketch.unwrap_or_else(Sketch::zeroed),
            found: lists.data(),
            targets: lists.data::<i32>().wrapping_add(keys),
            missed: missed.as_ref().map_or(std::ptr::null_mut(), Tensor::data),
            refused: table.tally.wrapping_byte_add(std::mem::offset_of!(Tally, refused)).cast(),
            mailbox: self.mailbox.data(),
            allowed: 0,
            time: 0,
            count_per_update: 0.0,
            tick: request.tick,
            is_update: request.is_update.into(),
            stamps: request.stamps.into(),
            in_graph: request.in_graph.into(),
            is_counted: 0,
            has_asked_store: 0,
            fetched: 0,
        };
        // SAFETY: the tally and the counts of placed slots are neighbours, and the lists have room for all keys.
        unsafe {
            on_device!(zero(context, job.table.tally.cast(), 8 * (TALLY_WORDS + self.known.placed.len())))?;
            on_device!(find(context, &job, keys))?;
        }
        Ok(Search { job, keys, lists: Arc::new(lists), missed, version: self.version })
    }

    /// Whether the table is as this search has left it, unless a graph has changed it.
    pub fn is_unchanged_since(&self, search: &Search) -> bool {
        search.version == self.version
    }

    /// The search of an update that takes over the slots of its lookup. It counts as placed if the lookup was, with its
    /// keys in the order of their ranks, and the table is unchanged since.
    pub fn take_over(&mut self, lookup: &Search, tick: u32) -> Search {
        // Even an update that fails may have changed the new rows.
        self.version = next_version();
        let BatchJob { distinct, found, .. } = lookup.job;
        let job = BatchJob { targets: found.cast(), refused: distinct.refused(), tick, is_update: 1, ..lookup.job };
        Search { job, keys: lookup.keys, lists: lookup.lists.clone(), missed: None, version: self.version }
    }

    /// The keys that the last search has listed, in any order. The counters must be current.
    pub fn missed(&mut self, search: &Search) -> Result<Misses> {
        let bytes = self.known.tally.missed as usize * size_of::<Key>();
        let Some(missed) = search.missed.as_ref().filter(|_| bytes > 0) else { return Ok(Misses::default()) };
        let kept = self.miss_list.take().and_then(Arc::into_inner).filter(|list| list.view().len() >= bytes);
        let mut list = kept.map_or_else(|| host_zeros(&self.context, bytes.next_power_of_two()), Ok)?;
        self.context.copy_into(missed.view().narrow(0, 0, bytes)?, list.view_mut().slice(0, bytes)?)?;
        self.wait()?;
        let list = self.miss_list.insert(Arc::new(list)).clone();
        Ok(Misses { list: Some(list), len: bytes / size_of::<Key>() })
    }

    /// Gives each key its target, and each miss its initial values in a free slot.
    ///
    /// # Safety
    /// The search must be the last, and its keys still there. Since then the table must not have grown, nor have freed a
    /// slot that was found.
    pub unsafe fn place(&mut self, search: &Search) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { on_device!(place(&self.context, &search.job, search.keys)) }
    }

    /// Notes an update of the rows, of which the new ones exist from then on.
    ///
    /// # Safety
    /// The search must be for an update and have been placed. Since then only the rows' values may have changed.
    pub unsafe fn commit(&mut self, search: &Search) -> Result<()> {
        self.version = next_version();
        // SAFETY: the caller's promise.
        unsafe { on_device!(commit(&self.context, &search.job, search.keys)) }
    }
}

/// Zeros in host memory that the context's device reaches.
fn host_zeros(context: &Context, bytes: usize) -> Result<Tensor> {
    let host: Context = on_device!(host_memory(context))?;
    // SAFETY: the memory is the host's, and is written here.
    unsafe {
        let tensor = host.uninit(DType::U8, &[bytes])?;
        tensor.data::<u8>().write_bytes(0, bytes);
        Ok(tensor)
    }
}
