//! The launchers of `keys.cu`.

use super::{Key, KeyList, KeySpace, Keyed, Lookups, Order};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_tbe_common::internal::batch::{BatchParams, Checked, DeviceBatch, MAX_LOOKUPS};
use fbgemm_tbe_common::internal::saved::{PendingSave, SavedHeader};
use fbgemm_tbe_common::internal::{BoundsReport, Feature, TableLayout};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Saved};
use fbgemm_tbe_training::Backward;
use std::ptr::{null, null_mut};
use std::sync::Arc;

header!("keys.cuh", types(KeyList), constants(THREADS));

const THREADS: u32 = DeviceBatch::THREADS;
const KEYS_PER_THREAD: usize = 4;
/// The samples that a block ranks at a time.
const SAMPLES_PER_BLOCK: usize = 16;
/// Those of a bucket. It divides `THREADS`.
const BINS: usize = 64;
/// Below this many lookups the host is the limit, and a second stream only adds calls.
const OVERLAP_FROM: usize = 1 << 18;

#[derive(Kernel)]
#[kernel(file = "keys.cu", constants(KEYS_PER_THREAD, SAMPLES_PER_BLOCK, BINS))]
#[entry(keys_start(BatchKeysParams), threads = THREADS)]
#[entry(keys_of_batch(BatchKeysParams), threads = THREADS)]
#[entry(keys_append(AppendKeysParams), threads = THREADS)]
#[entry(keys_deduplicate(Deduplication), threads = THREADS)]
#[entry(keys_sort_samples(Ranking), threads = THREADS)]
#[entry(keys_count_buckets(Ranking), threads = THREADS)]
#[entry(keys_scan_bins(Ranking), threads = THREADS)]
#[entry(keys_fill_bins(Ranking), threads = THREADS)]
#[entry(keys_rank(Ranking), threads = THREADS)]
#[entry(keys_renumber(Renumbering), threads = THREADS)]
struct KeysKernel;

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
struct Deduplication {
    /// Keys with repeats. A position without one has a table of `u32::MAX`.
    all: *mut Key,
    /// A hash set of one more than their positions. It starts as zeros.
    cells: *mut u32,
    /// For each position the tag of its key, which is one of the positions that have the key, or -1.
    tags: *mut i32,
    distinct: KeyList,
    len: u32,
    cell_count: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct BatchKeysParams {
    batch: BatchParams,
    report: BoundsReport,
    feature_tables: *const u32,
    /// For the offsets, in order.
    offsets: *mut u32,
    target: Deduplication,
    any_id: u32,
    fatal: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct AppendKeysParams {
    part: KeyList,
    target: Deduplication,
    first: u32,
    capacity: u32,
    is_first: u32,
}

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
struct Ranking {
    distinct: KeyList,
    splitters: *mut Key,
    /// The size of each bin, and later where it starts in its chunk of `THREADS`. There are two more buckets than
    /// splitters.
    starts: *mut u32,
    chunk_starts: *mut u64,
    finished_blocks: *mut u32,
    /// For each key, its bin in the high half and its position there in the low one.
    places: *mut u64,
    /// The keys by bin, and the bin of each.
    grouped: *mut Key,
    bins: *mut u32,
    /// By tag.
    ranks: *mut i32,
    max_splitters: u32,
}

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
struct Renumbering {
    from: *const u32,
    map: *const i32,
    to: *mut i32,
    /// That of new keys for a `Saved`, and the word that says whether it is refused. Both may be null.
    header: *mut SavedHeader,
    refused: *const u32,
    len: u32,
    map_len: u32,
}

fn blocks(stream: &Stream<'_>, items: usize) -> usize {
    grid_stride_blocks(items, THREADS as usize).min(8 * stream.info().num_sms)
}

/// One allocation of working memory in parts of these sizes.
///
/// # Safety
/// As for `Stream::scratch`.
unsafe fn carve<const N: usize>(stream: &Stream<'_>, sizes: [usize; N]) -> Result<(Tensor, [*mut u8; N])> {
    let mut end = 0;
    let starts = sizes.map(|bytes| {
        let start = end;
        end += bytes.next_multiple_of(ALIGNMENT);
        start
    });
    // SAFETY: the caller's promise.
    let memory = unsafe { stream.scratch(end)? };
    let parts = starts.map(|start| memory.data::<u8>().wrapping_add(start));
    Ok((memory, parts))
}

impl KeySpace {
    /// Tables with at least this many rows in all. The first has them, and features reach them by `ranked_features`.
    fn rank_plan(&mut self, keys: usize) -> Result<Arc<Plan>> {
        let rows = (keys + 1).next_power_of_two() - 1;
        if let Some(plan) = self.rank_plans.iter().find(|plan| plan.rows() == rows) {
            return Ok(plan.clone());
        }
        let rows = std::iter::once(rows).chain(std::iter::repeat(0));
        let plan = Arc::new(self.plan.with_rows(rows).bounds_check(BoundsCheck::None).build()?);
        self.rank_plans.push(plan.clone());
        Ok(plan)
    }
}

/// The plan's features, where every index is a linear index.
fn ranked_features(plan: &Plan) -> Vec<Feature> {
    let of_all_rows = |feature: &Feature| Feature {
        table: TableLayout { first_row: 0, rows: plan.rows(), ..feature.table },
        ..*feature
    };
    plan.features().iter().map(of_all_rows).collect()
}

/// The memory for deduplicating a list of keys, and for ranking them.
struct PendingKeys {
    params: Deduplication,
    ranking: Option<Ranking>,
    keyed: Keyed,
    tags: Tensor,
    _scratch: Tensor,
}

impl PendingKeys {
    /// # Safety
    /// The results must not be used before the header and the keys have been written and [`PendingKeys::finish`] has
    /// succeeded.
    unsafe fn new(stream: &Stream<'_>, space: &mut KeySpace, len: usize, order: Order) -> Result<Self> {
        let cell_count = len + len / 2 + 1;
        // The comparisons among the splitters stay few, and so do those inside a bucket whose keys share one bin.
        let max_splitters = ((len as f64).cbrt().powi(2) as usize / 6).max(1);
        let bin_count = (max_splitters + 2) * BINS;
        let key = size_of::<Key>();
        let mut sizes = [
            len * key,
            4 * cell_count,
            max_splitters * key,
            4 * bin_count,
            8 * bin_count.div_ceil(THREADS as usize),
            4,
            8 * len,
            4 * len,
        ];
        if order == Order::Any {
            sizes[2..].fill(0);
        }
        // SAFETY: only kernels see these, and the caller has promised that they write them first.
        let ((scratch, parts), list, tags) = unsafe {
            (carve(stream, sizes)?, stream.scratch(KeyList::bytes(len))?, stream.context().uninit(DType::I32, &[len])?)
        };
        let [all, cells, splitters, starts, chunk_starts, finished_blocks, places, bins] = parts;
        let keyed = Keyed { list, capacity: len, plan: space.rank_plan(len)?, lookups: None };
        let params = Deduplication {
            all: all.cast(),
            cells: cells.cast(),
            tags: tags.data(),
            distinct: keyed.list(),
            len: len as u32,
            cell_count: cell_count as u32,
        };
        // Scattered writes are fastest to memory that is still in L2.
        let ranking = (order == Order::ByRank).then(|| Ranking {
            distinct: keyed.list(),
            splitters: splitters.cast(),
            starts: starts.cast(),
            chunk_starts: chunk_starts.cast(),
            finished_blocks: finished_blocks.cast(),
            places: places.cast(),
            grouped: all.cast(),
            bins: bins.cast(),
            ranks: cells.cast(),
            max_splitters: max_splitters as u32,
        });
        Ok(Self { params, ranking, keyed, tags, _scratch: scratch })
    }

    /// The distinct keys, and the tag of each position.
    ///
    /// # Safety
    /// All keys must have been written, and the header's count and the cells cleared, in the stream's order.
    unsafe fn finish(self, stream: &Stream<'_>) -> Result<(Keyed, Tensor)> {
        let len = self.keyed.capacity;
        let for_tiles = grid_stride_blocks(len, KEYS_PER_THREAD * THREADS as usize);
        // SAFETY: the caller's promise, and there are more cells than keys.
        unsafe { stream.launch(KeysKernel.keys_deduplicate(), for_tiles, &self.params)? };
        if let Some(params) = &self.ranking {
            let for_keys = blocks(stream, len);
            let for_samples = grid_stride_blocks(params.max_splitters as usize, SAMPLES_PER_BLOCK);
            let for_bins = blocks(stream, (params.max_splitters as usize + 2) * BINS);
            // SAFETY: every list has room for all keys or all splitters, and distinct keys get distinct ranks.
            unsafe {
                stream.launch(KeysKernel.keys_sort_samples(), for_samples, params)?;
                stream.launch(KeysKernel.keys_count_buckets(), for_keys, params)?;
                stream.launch(KeysKernel.keys_scan_bins(), for_bins, params)?;
                stream.launch(KeysKernel.keys_fill_bins(), for_keys, params)?;
                stream.launch(KeysKernel.keys_rank(), for_keys, params)?;
                Renumbering::of_tags(&self.tags, params.ranks, &self.tags).launch(stream)?;
            }
        }
        Ok((self.keyed, self.tags))
    }
}

impl Renumbering {
    fn of_tags(tags: &Tensor, by_tag: *const i32, to: &Tensor) -> Self {
        let len = tags.view().len() as u32;
        Self { from: tags.data(), map: by_tag, to: to.data(), header: null_mut(), refused: null(), len, map_len: len }
    }

    /// # Safety
    /// The lists must have their lengths.
    unsafe fn launch(&self, stream: &Stream<'_>) -> Result<()> {
        let blocks = grid_stride_blocks(self.len as usize, KEYS_PER_THREAD * THREADS as usize);
        // SAFETY: the caller's promise, and the kernel checks each number against the map's length.
        unsafe { stream.launch(KeysKernel.keys_renumber(), blocks, self) }
    }
}

pub(super) fn deduplicate(context: &Context, space: &mut KeySpace, batch: &Batch<'_>, order: Order) -> Result<Keyed> {
    Stream::run(context, |stream| {
        let lookups = Checked::new(context, &space.plan, batch)?.lookups;
        // SAFETY: the keys are written and finished below.
        let pending = unsafe { PendingKeys::new(stream, space, lookups, order)? };
        let plan = &space.plan;
        let checked = Checked::new(context, plan, batch)?;
        let device = DeviceBatch::new(stream, &checked)?;
        let tables = || (plan.feature_tables().into_iter().map(|table| table as u32).collect(), ());
        let (feature_tables, _) = plan.constants().get(stream, "feature tables", tables)?;
        // SAFETY: the kernel writes every offset.
        let offsets = unsafe { context.uninit(DType::I32, &[checked.bags + 1])? };
        let params = BatchKeysParams {
            batch: device.params,
            report: BoundsReport::new(stream, "tbe_forward", plan.bounds_check(), None),
            feature_tables,
            offsets: offsets.data(),
            target: pending.params,
            any_id: space.any_id.into(),
            fatal: (plan.bounds_check() == BoundsCheck::Fatal).into(),
        };
        // SAFETY: the kernels clamp every offset and index, write a key for each lookup, and clear the header and the
        // cells.
        let (mut keyed, indices) = unsafe {
            stream.launch(KeysKernel.keys_start(), device.offset_blocks(stream), &params)?;
            stream.launch(KeysKernel.keys_of_batch(), device.lookup_blocks(stream, KEYS_PER_THREAD), &params)?;
            pending.finish(stream)?
        };
        keyed.lookups = Some(Lookups { indices, offsets, sizes: batch.batch_sizes().map(<[usize]>::to_vec) });
        Ok(keyed)
    })
}

pub(super) fn merge(
    context: &Context,
    space: &mut KeySpace,
    calls: &[&Keyed],
    batches: &[Backward<'_>],
) -> Result<(Keyed, Saved<'static>, Tensor)> {
    let len = calls.iter().map(|call| call.capacity).sum();
    if len > MAX_LOOKUPS {
        let sentence = format_args!("`batches` have {len} indices in all, and the limit is {MAX_LOOKUPS}");
        return Err(Error::bad_argument("batches", sentence));
    }
    let stream = &Stream::open(context)?;
    let mut renumbered = Vec::new();
    // SAFETY: the calls' capacities tile the list, and each kernel writes the whole of its share. A call's keys are in
    // the order of their ranks, so its share of the tags has the new rank for each old one.
    let merged = unsafe {
        let pending = PendingKeys::new(stream, space, len, Order::ByRank)?;
        stream.zero(pending.params.cells.cast(), 4 * pending.params.cell_count as usize)?;
        let mut first = 0;
        for (number, call) in calls.iter().enumerate() {
            let params = AppendKeysParams {
                part: call.list(),
                target: pending.params,
                first,
                capacity: call.capacity as u32,
                is_first: (number == 0).into(),
            };
            stream.launch(KeysKernel.keys_append(), blocks(stream, call.capacity), &params)?;
            first += params.capacity;
        }
        let (merged, tags) = pending.finish(stream)?;
        let mut by_rank = tags.data::<i32>();
        for (call, (saved, _)) in calls.iter().zip(batches) {
            renumbered.push(renumber(context, call, saved, &merged.plan, by_rank, call.list().refused())?);
            by_rank = by_rank.wrapping_add(call.capacity);
        }
        merged
    };
    let batches: Vec<_> = renumbered.iter().zip(batches).map(|(saved, (_, gradient))| (saved, *gradient)).collect();
    let (saved, gradient) = Saved::merge(context, &merged.plan, &batches)?;
    Ok((merged, saved, gradient))
}

/// # Safety
/// As for [`Keyed::indices`].
pub(super) unsafe fn indices(context: &Context, keyed: &Keyed, by_tag: *const i32) -> Result<Tensor> {
    // SAFETY: the kernel writes every index, and the rest is the caller's promise.
    unsafe {
        let indices = context.uninit(DType::I32, &[keyed.capacity])?;
        Renumbering::of_tags(&keyed.lookups()?.indices, by_tag, &indices).launch(&Stream::open(context)?)?;
        Ok(indices)
    }
}

pub(super) fn save<T>(
    context: &Context,
    keyed: &Keyed,
    weights: Option<View<'_>>,
    look_up: impl FnOnce() -> Result<T>,
) -> Result<(T, Saved<'static>)> {
    let stream = &Stream::open(context)?;
    let plan = &keyed.plan;
    let checked = Checked::new(context, plan, &keyed.batch(weights)?)?;
    let (features, _) = plan.constants().get(stream, "ranked features", || (ranked_features(plan), ()))?;
    let device = DeviceBatch::with_features(stream, &checked, features)?;
    let pending = PendingSave::new(stream, &checked, &device, None)?;
    // SAFETY: all that this reads is still borrowed, and `look_up` writes none of it.
    let sort = |stream: &Stream<'_>| unsafe { pending.launch(stream) };
    let result = if checked.lookups >= OVERLAP_FROM {
        stream.overlap(pending.side_blocks_per_sm(), sort, look_up)?
    } else {
        sort(stream)?;
        look_up()?
    };
    // SAFETY: the launch has succeeded, and `overlap` has joined its streams.
    Ok((result, unsafe { pending.finish() }))
}

/// # Safety
/// As for [`Keyed::renumber`].
pub(super) unsafe fn renumber<'a>(
    context: &Context,
    keyed: &Keyed,
    saved: &'a Saved<'_>,
    plan: &Plan,
    by_rank: *const i32,
    refused: *const u32,
) -> Result<Saved<'a>> {
    // SAFETY: the kernel writes the header and every key, and the rest is the caller's promise.
    unsafe {
        let (renumbered, header) = saved.with_new_keys(context, plan)?;
        let params = Renumbering {
            from: saved.on_device().keys.cast(),
            map: by_rank,
            to: renumbered.on_device().keys.cast(),
            header,
            refused,
            len: saved.layout().lookups as u32,
            map_len: keyed.capacity as u32,
        };
        params.launch(&Stream::open(context)?)?;
        Ok(renumbered)
    }
}
