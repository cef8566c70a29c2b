//! The operators that fill, search and write back a cache.

use crate::lines::params::{
    Backing, Cache, CacheCounter, Counters, FbgemmTables, KeyType, Keys, Lines, MAX_LINES, WAYS, blocks_for,
};
use crate::lines::populate::{Request, Sorted};
use crate::lxu::LxuKernel;
use bytemuck::Zeroable;
use fbgemm_codegen::DeviceType;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{DType, Error, Result, View, ViewMut};
use fbgemm_gpu::{Sort, Stream};
use fbgemm_segments::{DeviceInts, Ints, Operator};
use std::ptr::{null, null_mut};

/// Those of `UVMCacheStatsIndex`.
const FBGEMM_COUNTERS: usize = CacheCounter::CallsWithMisses as usize;

/// Tables in host memory, and their cache.
pub struct Tables<'a> {
    pub weights: ViewMut<'a>,
    /// The key of each feature's first row, and the feature of each key.
    pub first_keys: View<'a>,
    pub feature_of_key: View<'a>,
    /// Where each feature's table starts in `weights`, and its column in a row of output.
    pub starts: View<'a>,
    pub columns: View<'a>,
    pub quantized: Option<Quantized<'a>>,
    pub tags: ViewMut<'a>,
    pub lines: ViewMut<'a>,
}

/// The format of quantized rows.
#[derive(Clone, Copy)]
pub struct Quantized<'a> {
    /// Each feature's `SparseType`.
    pub types: View<'a>,
    pub row_alignment: usize,
}

/// The replacement policy, with its state.
pub enum Replacement<'a> {
    /// `times` has the last use of each line, and `pins` how many batches have pinned it.
    Lru { times: ViewMut<'a>, now: i64, pins: Option<ViewMut<'a>> },
    /// The uses of each key.
    Lfu(ViewMut<'a>),
}

/// The lines of `lxu_cache_state`, without their rows.
pub(super) fn tags_only(op: &Operator<'_>, tags: View<'_>) -> Result<Lines> {
    let [sets, ways] = validate::axes("lxu_cache_state", &tags)?;
    validate::storage("lxu_cache_state", &tags, DType::I64, tags.len(), op)?;
    if !(1..=WAYS).contains(&ways) || !(1..=MAX_LINES).contains(&tags.len()) {
        let limits = format_args!("1 to {MAX_LINES} lines in sets of up to {WAYS}");
        let sentence = format_args!("`lxu_cache_state` has {sets} sets of {ways} lines, but a cache has {limits}");
        return Err(Error::bad_argument("lxu_cache_state", sentence));
    }
    Ok(Lines { tags: tags.as_ptr().cast_mut().cast(), sets: sets as u32, ways: ways as u32, ..Zeroable::zeroed() })
}

/// As [`tags_only`], with their rows, which have the type of the tables.
pub(super) fn with_rows(op: &Operator<'_>, tags: View<'_>, rows: &mut ViewMut<'_>, dtype: DType) -> Result<Lines> {
    let lines = tags_only(op, tags)?;
    let [_, width] = validate::axes("lxu_cache_weights", &rows.view())?;
    validate::storage("lxu_cache_weights", &rows.view(), dtype, tags.len().saturating_mul(width), op)?;
    let line_bytes = width * dtype.size();
    if line_bytes >= 1 << 31 {
        let sentence = format_args!("`lxu_cache_weights` has rows of {line_bytes} bytes, but they must be below 2^31");
        return Err(Error::bad_argument("lxu_cache_weights", sentence));
    }
    Ok(Lines { rows: rows.as_mut_ptr(), line_bytes: line_bytes as u32, ..lines })
}

fn counters(op: &Operator<'_>, counters: Option<ViewMut<'_>>) -> Result<Counters> {
    let Some(mut counters) = counters else { return Ok(Counters::zeroed()) };
    validate::storage("uvm_cache_stats", &counters.view(), DType::I32, FBGEMM_COUNTERS, op)?;
    Ok(Counters { data: counters.as_mut_ptr(), count: FBGEMM_COUNTERS as u32, wide: 0 })
}

impl Tables<'_> {
    /// Checks everything, and calls `launch` while the result can be used. Keys from `total` on mean no row.
    fn run(
        mut self,
        op: &Operator<'_>,
        total: usize,
        launch: impl FnOnce(&Stream<'_>, Cache) -> Result<()>,
    ) -> Result<()> {
        let dtype = self.weights.view().dtype();
        let features = self.starts.len();
        validate::one_of("weights", dtype, if self.quantized.is_some() { &[DType::U8] } else { FLOATS })?;
        validate::device("weights", &self.weights.view(), op)?;
        let list = |name, view, dtype, len: usize| {
            validate::vector(name, &view, &[dtype], op)?;
            validate::len(name, &view, len.max(view.len()))?;
            Dense::new(op, view)
        };
        let first_keys = list("cache_hash_size_cumsum", self.first_keys, DType::I64, features)?;
        let starts = list("weights_offsets", self.starts, DType::I64, features)?;
        let feature_of_key = list("cache_index_table_map", self.feature_of_key, DType::I32, total)?;
        let columns = list("D_offsets", self.columns, DType::I32, features + 1)?;
        let types = self.quantized.map(|rows| list("weights_tys", rows.types, DType::U8, features)).transpose()?;
        let alignment = self.quantized.map_or(1, |rows| rows.row_alignment);
        if !(1..1 << 30).contains(&alignment) {
            return Err(Error::invalid("row_alignment", "from 1 to 2^30", alignment));
        }
        let fbgemm = FbgemmTables {
            first_keys: first_keys.view().as_ptr().cast(),
            starts: starts.view().as_ptr().cast(),
            table_of_key: feature_of_key.view().as_ptr().cast(),
            dim_offsets: columns.view().as_ptr().cast(),
            types: types.as_ref().map_or(null(), |types| types.view().as_ptr()),
            host_bytes: self.weights.view().len() * dtype.size(),
            element_bytes: dtype.size() as u32,
            row_alignment: alignment as u32,
        };
        let lines = with_rows(op, self.tags.view(), &mut self.lines, dtype)?;
        let backing = Backing {
            tables: null(),
            device: null_mut(),
            host: self.weights.as_mut_ptr(),
            fbgemm,
            total_rows: total,
            table_count: features.min(u32::MAX as usize) as u32,
            line_bytes: lines.line_bytes,
        };
        let lines = Lines { always_dirty: self.quantized.is_none().into(), ..lines };
        Stream::run(op, |stream| launch(stream, Cache { backing, lines }))
    }
}

/// Puts the rows with these keys in the cache, as far as their sets have room. Rows for training are written back.
pub fn populate(
    op: &Operator<'_>,
    tables: Tables<'_>,
    total: usize,
    keys: View<'_>,
    mut replacement: Replacement<'_>,
    stats: Option<ViewMut<'_>>,
) -> Result<()> {
    let keys = Ints::new(op, "linear_cache_indices", keys)?;
    let counters = counters(op, stats)?;
    let count = tables.tags.view().len();
    validate::len(keys.name(), &keys.view(), keys.len().min(Sort::MAX_COUNT))?;
    tables.run(op, total, |stream, mut cache| {
        let mut now = 0;
        match &mut replacement {
            Replacement::Lru { times, now: time, pins } => {
                validate::storage("lru_state", &times.view(), DType::I64, count, op)?;
                cache.lines.scores = times.as_mut_ptr().cast();
                now = *time;
                if let Some(pins) = pins {
                    validate::storage("lxu_cache_locking_counter", &pins.view(), DType::I32, count, op)?;
                    cache.lines.pins = pins.as_mut_ptr().cast();
                }
            }
            Replacement::Lfu(uses) => {
                validate::storage("lfu_state", &uses.view(), DType::I64, uses.view().len().max(total), op)?;
                cache.lines.scores = uses.as_mut_ptr().cast();
                cache.lines.lfu = 1;
            }
        }
        let kind = if keys.dtype() == DType::I64 { KeyType::U64 } else { KeyType::I32 };
        let given = Keys { data: keys.view().as_ptr().cast_mut(), invalid: total, count: keys.len() as u32, kind };
        // The lookup that follows counts the lookups that miss.
        let counters = Counters { count: counters.count.min(CacheCounter::UncachedLookups as u32), ..counters };
        let request = Request { counters, clock: null_mut(), now, spill_demand: null_mut() };
        // SAFETY: every size has been checked, and the kernels check what the tables' description holds.
        unsafe {
            let sorted = Sorted::new(stream, given, cache.lines.sets as usize, 0, cache.lines.line_bytes as usize)?;
            cache.populate(stream, sorted, &request, None).map(drop)
        }
    })
}

/// Writes every row of the cache back.
pub fn flush(op: &Operator<'_>, tables: Tables<'_>) -> Result<()> {
    let total = tables.feature_of_key.len();
    // SAFETY: as in `populate`.
    tables.run(op, total, |stream, cache| unsafe { cache.flush(stream) })
}

#[repr(C)]
#[derive(DeviceType)]
pub(super) struct Lookup {
    lines: Lines,
    keys: DeviceInts,
    count: DeviceInts,
    counters: Counters,
    locations: *mut i32,
    invalid: i64,
}

/// Writes the line of each of the first `count` keys, or -1.
pub fn lookup(
    op: &Operator<'_>,
    keys: View<'_>,
    count: Option<View<'_>>,
    tags: View<'_>,
    invalid: i64,
    stats: Option<ViewMut<'_>>,
    mut output: ViewMut<'_>,
) -> Result<()> {
    let keys = Ints::new(op, "linear_cache_indices", keys)?;
    let count = super::lists::count(op, count)?;
    validate::storage("lxu_cache_locations_output", &output.view(), DType::I32, keys.len(), op)?;
    let locations = output.as_mut_ptr().cast();
    let lines = tags_only(op, tags)?;
    let counters = counters(op, stats)?;
    let params =
        Lookup { lines, keys: keys.device(), count: DeviceInts::or_none(count.as_ref()), counters, locations, invalid };
    // SAFETY: the kernel reads whole sets of tags, and writes at most a location per key.
    Stream::run(op, |stream| unsafe { stream.launch(LxuKernel.lxu_lookup(), blocks_for(keys.len()), &params) })
}
