//! Makes the gradient rows, keys and positions of a large batch, by a radix sort of each table's lookups.
//!
//! A batch comes grouped by feature, so only the bits of a row's number in its own table need sorting: one pass for up
//! to 2,048 rows, and two for four million. The first pass reads the indices themselves, and leaves out those that mean
//! no row. In each pass `count.cuh` works out where every tile's digits go, and `scatter.cuh` moves them there. For the
//! largest batches each of those is a launch in which no block waits, so that they can share the GPU with the lookup.

use super::gpu::{HeaderInit, SavedParams};
use crate::batch::{BatchParams, Checked, DeviceBatch};
use crate::plan::TableLayout;
use crate::{BoundsCheck, Plan};
use bytemuck::{Pod, Zeroable};
use fbgemm_codegen::{DeviceType, Kernel, Variant, header};
use fbgemm_core::Result;
use fbgemm_gpu::{Scratch, Stream};

header!("tiles.cuh", types(TableSortParams), constants(THREADS, ITEMS, DIGIT_BITS));
header!("count.cuh");
header!("scatter.cuh");

const THREADS: u32 = DeviceBatch::THREADS;
/// A thread's lookups in a tile.
const ITEMS: u32 = 32;
const TILE: usize = (ITEMS * THREADS) as usize;
const DIGIT_BITS: u32 = 11;
/// A thread takes eight digits at a time.
const MIN_DIGIT_BITS: u32 = 3;
/// A smaller batch is bound by launches, of which the sort of all tables together has fewer.
const MIN_LOOKUPS_PER_SM: usize = 4096;
/// Up to here the tiles run at once, and a slow host needs longer for a step than the GPU. So all passes are one launch.
const ONE_LAUNCH_LOOKUPS_PER_SM: usize = 2 * TILE;
/// No tile has lookups of two features, so with fewer than this its fixed costs would be the limit.
const MIN_LOOKUPS_PER_FEATURE: usize = 1024;

#[derive(Kernel)]
#[kernel(file = "count.cu")]
#[entry(lay_out_tiles(TableSortParams), threads = THREADS)]
#[entry(count_digits(TableSortParams), threads = THREADS)]
struct CountKernel;

#[derive(Kernel)]
#[kernel(file = "scatter.cu")]
#[entry(scatter_tiles(TableSortParams), threads = THREADS)]
struct ScatterKernel;

#[derive(Kernel)]
#[kernel(file = "passes.cu")]
#[entry(run_passes(TableSortParams), threads = THREADS)]
struct PassesKernel;

/// What the first count finds out about a tile.
#[repr(C)]
#[derive(DeviceType)]
struct TileNotes {
    /// Those of its first and its last lookup.
    bags: [u32; 2],
    has_bad_indices: u32,
}

/// How many tiles have been counted, of the group and of the table that start with this one.
#[repr(C)]
#[derive(DeviceType)]
struct Arrivals {
    of_group: u32,
    of_table: u32,
}

/// A feature, in the list of all features in the order of their tables. Such a list's indices are called places.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable, DeviceType)]
struct SortedFeature {
    feature: u32,
    /// The places of its table's features.
    first_place: u32,
    end_place: u32,
    /// The key that is subtracted for the sort.
    first_row: u32,
    passes: u32,
    digit_bits: u32,
}

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
struct TableSortParams {
    batch: BatchParams,
    saved: SavedParams,
    header_init: HeaderInit,
    features: *const SortedFeature,
    /// `[tile][digit]`: the tile's lookups with that digit. Later those of its group's earlier tiles are added, and for
    /// a group's last tile those of all its table's earlier tiles.
    counts: *mut u32,
    /// The pairs between two passes.
    spare_keys: *mut u32,
    spare_positions: *mut u32,
    /// For each place, and after the last: its first tile.
    first_tiles: *mut u32,
    /// Likewise, its lookups that mean a row, and later those of all earlier places.
    starts: *mut u32,
    /// For each tile, its place.
    places: *mut u32,
    notes: *mut TileNotes,
    arrivals: *mut Arrivals,
    /// Those of all tables that have been counted.
    arrived_tiles: *mut u32,
    /// Those that have checked their offsets. It must start as zero.
    arrived_blocks: *mut u32,
    /// Whether the batch's repaired offsets count instead of its own.
    is_repaired: *mut u32,
    /// For `next_task`.
    tasks: *mut u64,
    /// That of a launch which does only one.
    pass: u32,
    /// The most that a table needs.
    passes: u32,
    /// Whether there is a gradient row per lookup instead of one per bag.
    per_lookup: u32,
    fatal: u32,
}

/// Also returns the most passes that a table needs.
fn sort_features(tables: &[TableLayout], feature_tables: &[usize]) -> (Vec<SortedFeature>, u32) {
    let mut order: Vec<_> = (0..feature_tables.len()).collect();
    order.sort_by_key(|&feature| feature_tables[feature]);
    let mut sorted = Vec::new();
    for features in order.chunk_by(|&a, &b| feature_tables[a] == feature_tables[b]) {
        let table = tables[feature_tables[features[0]]];
        let bits = table.rows.next_power_of_two().ilog2().max(MIN_DIGIT_BITS);
        let passes = bits.div_ceil(DIGIT_BITS);
        let first_place = sorted.len() as u32;
        sorted.extend(features.iter().map(|&feature| SortedFeature {
            feature: feature as u32,
            first_place,
            end_place: first_place + features.len() as u32,
            first_row: table.first_row as u32,
            passes,
            digit_bits: bits.div_ceil(passes),
        }));
    }
    let passes = sorted.iter().map(|feature| feature.passes).max().unwrap_or(1);
    (sorted, passes)
}

/// For features that may reach any of the plan's rows.
fn sort_as_one_table(plan: &Plan) -> (Vec<SortedFeature>, u32) {
    let table = TableLayout { rows: plan.rows(), ..plan.table_layouts()[0] };
    sort_features(&[table], &vec![0; plan.feature_count()])
}

/// A sort whose memory is ready, so that it can run on a side stream.
pub(super) struct TableSort {
    params: TableSortParams,
    offset_blocks: usize,
    max_tiles: usize,
    is_one_launch: bool,
    _scratch: Scratch,
}

impl TableSort {
    /// Whether this sort takes the batch's keys, and is the faster. Both sorts give the same result.
    pub(super) fn suits(stream: &Stream<'_>, checked: &Checked<'_>) -> bool {
        let plan = checked.plan;
        u32::try_from(plan.rows()).is_ok()
            && checked.lookups >= MIN_LOOKUPS_PER_SM * stream.info().num_sms
            && checked.lookups >= MIN_LOOKUPS_PER_FEATURE * plan.feature_count()
    }

    pub(super) fn new(
        stream: &Stream<'_>,
        checked: &Checked<'_>,
        batch: &DeviceBatch,
        saved: SavedParams,
        header_init: HeaderInit,
    ) -> Result<Self> {
        let plan = checked.plan;
        let (features, passes) = if batch.has_plans_features {
            let sort = || sort_features(plan.table_layouts(), &plan.feature_tables());
            plan.constants().get(stream, "sorted features", sort)?
        } else {
            plan.constants().get(stream, "features of one table", || sort_as_one_table(plan))?
        };
        let places = plan.feature_count();
        let max_tiles = checked.lookups / TILE + places;
        let spare = if *passes > 1 { checked.lookups } else { 0 };
        let words = [
            max_tiles << DIGIT_BITS,
            2 * size_of::<u64>() / 4,
            spare,
            spare,
            places + 1,
            places + 1,
            max_tiles,
            max_tiles * size_of::<TileNotes>() / 4,
            max_tiles * size_of::<Arrivals>() / 4,
            3,
        ];
        let scratch = Scratch::new(stream, 4 * words.iter().sum::<usize>())?;
        let mut next = scratch.data::<u32>();
        let [counts, tasks, spare_keys, spare_positions, first_tiles, starts, places, notes, arrivals, single_words] =
            words.map(|len| {
                let part = next;
                next = next.wrapping_add(len);
                part
            });
        let params = TableSortParams {
            batch: batch.side_stream_params(),
            saved,
            header_init,
            features,
            counts,
            spare_keys,
            spare_positions,
            first_tiles,
            starts,
            places,
            notes: notes.cast(),
            arrivals: arrivals.cast(),
            arrived_tiles: single_words,
            arrived_blocks: single_words.wrapping_add(1),
            is_repaired: single_words.wrapping_add(2),
            tasks: tasks.cast(),
            pass: 0,
            passes: *passes,
            per_lookup: super::has_row_per_lookup(checked).into(),
            fatal: (plan.bounds_check() == BoundsCheck::Fatal).into(),
        };
        let is_one_launch = checked.lookups <= ONE_LAUNCH_LOOKUPS_PER_SM * stream.info().num_sms;
        Ok(Self { params, offset_blocks: batch.offset_blocks(stream), max_tiles, is_one_launch, _scratch: scratch })
    }

    pub(super) fn variants(&self) -> [Variant; 2] {
        let scatter = if self.is_one_launch { PassesKernel.run_passes() } else { ScatterKernel.scatter_tiles() };
        [CountKernel.count_digits().variant, scatter.variant]
    }

    /// # Safety
    /// The batch and the header's step must still be borrowed.
    pub(super) unsafe fn launch(&self, stream: &Stream<'_>) -> Result<()> {
        let kept = stream.persistent_workspace("tile layout", size_of::<u32>())?;
        let arrived_blocks = kept.map_or(self.params.arrived_blocks, <*mut u8>::cast);
        // SAFETY: the first kernel leaves its count at zero. The offsets are sorted or get repaired, so the features'
        // lookups are disjoint, and their tiles are at most `max_tiles`. Each pass permutes a table's pairs within its
        // share of the lists.
        unsafe {
            if kept.is_none() {
                stream.zero(arrived_blocks.cast(), size_of::<u32>())?;
            }
            let params = TableSortParams { arrived_blocks, ..self.params };
            stream.launch(CountKernel.lay_out_tiles(), self.offset_blocks, &params)?;
            if self.is_one_launch {
                return stream.launch(PassesKernel.run_passes(), self.max_tiles, &self.params);
            }
            for pass in 0..self.params.passes {
                let params = TableSortParams { pass, ..self.params };
                stream.launch(CountKernel.count_digits(), self.max_tiles, &params)?;
                stream.launch(ScatterKernel.scatter_tiles(), self.max_tiles, &params)?;
            }
        }
        Ok(())
    }
}
