//! What the CPU's loops and the GPU's kernels on the hash table share. `table.cu` has the GPU's methods.

use crate::hash::keys::{Key, KeyList};
use bytemuck::{Pod, Zeroable};

/// The weights, and the four slots of state that have rows.
pub const MAX_PARTS: usize = 5;
/// What a search leaves for a key is its slot, or one of the next two flags with a number below this.
pub const MAX_SLOTS: usize = 1 << 30;
/// With the key's position among the free slots of its class.
pub const NEW: u32 = 1 << 30;
/// With the key's sightings, this one included.
pub const UNADMITTED: u32 = 1 << 31;
pub const NO_SLOT: u32 = u32::MAX;

/// The flags of an entry. This one says that the slot has a row.
pub const LIVE: u32 = 1;
/// The store lacks the row's last changes.
pub const DIRTY: u32 = 2;
/// The store has the row, if only an older version.
pub const STORED: u32 = 4;
/// A graph made the last update, so its time is not known.
pub const REPLAYED: u32 = 8;
/// From this bit on, the flags count the row's updates since it came here, up to the next number. With more, rows that
/// were once popular would stay too long.
pub const USES_SHIFT: u32 = 4;
pub const MAX_USES: u32 = 4;

/// The cells of the sketch that count each key.
pub const SKETCH_HASHES: u32 = 4;
/// A cell has a count in this many bits, under the epoch in which it was written.
pub const COUNT_BITS: u32 = 10;
/// An epoch lasts for one sighting in this many cells.
pub const CELLS_PER_SIGHTING: u32 = 16;

/// A row's coldness is its age and this many ticks, over its uses, times a chance factor from one to two. Without
/// chance, every row of a cycle that is a little longer than the cache would miss.
pub const AGE_OFFSET: u32 = 16;
/// The grades of coldness, eight to a doubling. Grade zero is for slots that cannot be freed.
pub const GRADES: usize = 256;

/// What a slot holds beside its row. Zeros are a free slot.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct SlotEntry {
    pub id: i64,
    pub table: u32,
    /// The tick of the last call that had the row.
    pub stamp: u32,
    /// These two are its `Usage`.
    pub time: u64,
    pub count: f32,
    pub flags: u32,
}

/// Where a table's rows are, and how they start.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct TableInfo {
    /// Where its class starts, in elements.
    pub class_start: usize,
    /// Where it starts among whole tables of fixed size, in rows and in elements.
    pub first_row: u64,
    pub first_element: u64,
    pub seed: u64,
    pub half_range: f32,
    pub middle: f32,
    pub class_number: u32,
    /// That of its class.
    pub first_slot: u32,
    pub dim: u32,
    pub growing: u32,
}

/// The weights of all slots, or one slot of the optimizer's state.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct PartRows {
    pub data: *mut u8,
    pub element_bytes: u32,
    pub per_element: u32,
    /// The elements after the values of each row.
    pub parameters: u32,
}

/// Counts since the table was made.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct Totals {
    /// The rows that updates have created.
    pub created: u64,
    pub hits: u64,
    /// Those that the store was not asked for.
    pub misses: u64,
    /// The updates that graphs have made.
    pub replays: u64,
}

/// What a search leaves for the kernels after it. It starts as zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct Tally {
    /// A copy of the mailbox's, in a graph.
    pub limits: GraphLimits,
    pub missed: u32,
    /// That of the sketch.
    pub epoch: u32,
    /// Nonzero if the call must change nothing.
    pub refused: u32,
    /// The rows that the last choice of victims has listed.
    pub victims: u32,
}

/// What a graph's kernels must know of the store, since no host looks at their misses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct GraphLimits {
    /// What `Totals::created` may reach before the store is at its limit.
    pub max_created: u64,
    /// The rows that only the store has.
    pub lacking: u64,
}

/// Host memory that the device reaches.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct Mailbox {
    /// How many fewer rows the updates that have ended created than the host allowed for.
    pub unused: u64,
    pub limits: GraphLimits,
}

/// The hash table.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct TableParams {
    pub tables: *const TableInfo,
    pub entries: *mut SlotEntry,
    /// Open addressing over one more than the slots. It is at most half full, and never has a removed row.
    pub index: *mut u32,
    /// For each class a permutation of its slots, in which the free ones start at position `used`. A slot's number in
    /// its class is stored XOR its position, so that zeros are the identity.
    pub free: *mut u32,
    /// What each slot's rounding noise depends on. Null if rows and state are all F32.
    pub row_ids: *mut u64,
    pub parts: [PartRows; MAX_PARTS],
    pub totals: *mut Totals,
    pub tally: *mut Tally,
    /// For each class: its slots, those with rows, and the free ones that the last search has taken.
    pub capacities: *const u64,
    pub used: *mut u64,
    pub placed: *mut u64,
    /// For each table, its rows that the store has never had.
    pub unstored: *mut u64,
    pub index_len: u32,
    pub slots: u32,
    pub part_count: u32,
    pub class_count: u32,
    pub dtype: fbgemm_core::DType,
}

/// A count-min sketch of the ids that have no row yet. It forgets a count that two epochs have not raised.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct Sketch {
    pub sightings: *mut u64,
    pub cells: *mut u32,
    pub len: u32,
    /// Zero if every id is admitted at once. All else is null then.
    pub threshold: u32,
}

/// A batch's search, the placing of its misses, and the commit of its update.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct BatchJob {
    pub table: TableParams,
    pub distinct: KeyList,
    pub sketch: Sketch,
    /// For each key: see [`MAX_SLOTS`]. Placing a lookup leaves the targets of its update here.
    pub found: *mut u32,
    /// For a lookup each key's slot in its class, by tag. For an update its slot among all, by rank. -1 is none.
    pub targets: *mut i32,
    /// Room for the keys that miss, or null. Their tag says whether they need a row.
    pub missed: *mut Key,
    /// Once the keys are placed, it is nonzero if their update must change nothing.
    pub refused: *const u32,
    pub mailbox: *mut Mailbox,
    /// The rows that all updates up to this one may have created.
    pub allowed: u64,
    pub time: u64,
    pub count_per_update: f32,
    pub tick: u32,
    pub is_update: u32,
    /// Whether the search gives the rows that it finds the tick.
    pub stamps: u32,
    pub in_graph: u32,
    /// Whether the call counts in the statistics, and whether the store has counted its misses.
    pub is_counted: u32,
    pub has_asked_store: u32,
    /// The keys that have just come from the store, and so are no hits.
    pub fetched: u32,
}

// SAFETY: holding addresses is harmless on any thread; using them takes an `unsafe` block.
unsafe impl Sync for TableParams {}
// SAFETY: as above.
unsafe impl Sync for BatchJob {}
// SAFETY: as above.
unsafe impl Send for BatchJob {}
// SAFETY: as above.
unsafe impl Sync for TransferJob {}
// SAFETY: as above.
unsafe impl Sync for VictimJob {}

/// Chooses the coldest rows in a window of slots.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct VictimJob {
    pub entries: *const SlotEntry,
    pub tally: *mut Tally,
    /// Room for `wanted` slots.
    pub victims: *mut u32,
    /// The window's slots of each grade, and then two counters for listing them. All start as zeros.
    pub histogram: *mut u32,
    pub wanted: u32,
    /// The slots are a ring of `len` from `first`, and the window is `size` of those from `start`.
    pub first: u32,
    pub len: u32,
    pub start: u32,
    pub size: u32,
    /// Rows that a call has had in the last `min_age` ticks stay.
    pub tick: u32,
    pub min_age: u32,
}

/// What is done with the rows in some slots, or else with the staged rows that have flags.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub enum TransferKind {
    /// Stages the slots' entries, and the bytes of the dirty ones.
    Export = 0,
    /// Notes that the store has the slots' rows as they are.
    Settle,
    /// As `Settle`, and frees the slots.
    Free,
    /// Adds staged rows that are not in the table, as far as it has room.
    Insert,
    /// Replaces the staged rows that are in the table, and clears their flags.
    Replace,
    /// Adds the counts of the staged rows that are in the table, and clears their flags.
    AddCount,
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct TransferJob {
    pub table: TableParams,
    pub slots: *const u32,
    pub staged: *mut SlotEntry,
    /// Those of the staged rows, as the store has them, with `stride` for each.
    pub bytes: *mut u8,
    pub stride: usize,
    /// Instead of those, on a GPU: the address of each row's record in the store, or zero. Settling and freeing write
    /// the records, and inserting reads them.
    pub records: *const usize,
    /// What settling gives a row whose time is not known.
    pub time: u64,
    pub count: u32,
    pub kind: TransferKind,
}
