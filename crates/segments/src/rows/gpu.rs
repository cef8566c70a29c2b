//! Launches `rows.cu`.

use super::Lookup;
use crate::check::gpu::{Checks, checks};
use crate::{DeviceInts, Operator, vector_bytes};
use fbgemm_codegen::{DeviceType, Entry, Kernel};
use fbgemm_core::{DType, Error, Result};
use fbgemm_gpu::{Pairs, Sort, Stream, grid_stride_blocks};
use std::ptr::null_mut;

const THREADS: usize = 256;
/// The vectors that a thread gathers.
const ITEMS: usize = 4;
const TILE: usize = THREADS * ITEMS;
/// The tables of one launch.
const JOBS: usize = 32;
/// The sorted indices that are summed ahead if they are all equal.
const CHUNK: usize = 64;

#[derive(Kernel)]
#[kernel(file = "rows.cu", constants(THREADS, ITEMS, TILE, CHUNK))]
#[entry(gather_rows(RowsParams), threads = THREADS)]
#[entry(make_keys(RowsParams), threads = THREADS)]
#[entry(find_row_starts(RowsParams), threads = THREADS)]
#[entry(sum_chunks(RowsParams), threads = THREADS)]
#[entry(sum_rows(RowsParams), threads = THREADS)]
struct RowsKernel;

/// A [`Lookup`], and where its part of each list starts.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
struct Job {
    indices: DeviceInts,
    table: *mut u8,
    gathered: *mut u8,
    first: usize,
    count: usize,
    rows: usize,
    /// This and the stride are in vectors when gathering, and in elements when adding.
    width: usize,
    stride: usize,
    first_tile: usize,
    first_row: usize,
    /// In bytes.
    first_partial: usize,
    first_pair: u32,
    /// Only for gathering.
    vector_bytes: u32,
    dtype: DType,
}

#[repr(C)]
#[derive(DeviceType)]
struct RowsParams {
    checks: Checks,
    keys: *mut u8,
    /// Within a job.
    positions: *mut u32,
    /// Of each row in its job's part of the sorted keys.
    starts: *mut u32,
    partials: *mut u8,
    tiles: usize,
    count: u32,
    wide_keys: u32,
    jobs: [Job; JOBS],
}

impl RowsParams {
    fn new(checks: Checks, lookups: &[Lookup<'_>]) -> Self {
        // SAFETY: a job has only numbers, raw pointers and a type, the first of which is 0.
        let mut jobs: [Job; JOBS] = unsafe { std::mem::zeroed() };
        for (job, lookup) in jobs.iter_mut().zip(lookups) {
            let &Lookup { indices, first, count, dtype, table, rows, width, gathered, stride } = lookup;
            let indices = indices.device();
            *job = Job { indices, table, gathered, first, count, rows, width, stride, dtype, ..*job };
        }
        Self {
            checks,
            keys: null_mut(),
            positions: null_mut(),
            starts: null_mut(),
            partials: null_mut(),
            tiles: 0,
            count: lookups.len() as u32,
            wide_keys: 0,
            jobs,
        }
    }

    fn jobs(&mut self) -> &mut [Job] {
        &mut self.jobs[..self.count as usize]
    }

    fn set_pairs(&mut self, pairs: Pairs) {
        self.keys = pairs.keys;
        self.positions = pairs.values;
    }

    /// Gives each job the tiles that `work` of it needs, and launches a block for each.
    ///
    /// # Safety
    /// What the entry uses must have been set up.
    unsafe fn launch(
        &mut self,
        stream: &Stream<'_>,
        entry: Entry<Self>,
        tile: usize,
        work: impl Fn(&Job) -> usize,
    ) -> Result<()> {
        let mut tiles = 0;
        for job in self.jobs() {
            job.first_tile = tiles;
            tiles += work(job).div_ceil(tile);
        }
        self.tiles = tiles;
        // SAFETY: the caller's promise.
        unsafe { stream.launch(entry, grid_stride_blocks(tiles, 1).min(tiles), self) }
    }
}

/// # Safety
/// As for `gather_all`.
pub(super) unsafe fn gather(op: &Operator<'_>, lookups: &[Lookup<'_>]) -> Result<()> {
    Stream::run(op, |stream| {
        for lookups in lookups.chunks(JOBS) {
            let mut params = RowsParams::new(checks(op, stream), lookups);
            for (job, lookup) in params.jobs().iter_mut().zip(lookups) {
                let row_bytes = job.width * lookup.dtype.size();
                let stride_bytes = job.stride * lookup.dtype.size();
                let vector = vector_bytes(&[row_bytes, stride_bytes, job.table.addr(), job.gathered.addr()]);
                job.width = row_bytes / vector;
                job.stride = stride_bytes / vector;
                job.vector_bytes = vector as u32;
            }
            // SAFETY: the caller's promise. The kernel checks each index, and rows are aligned for their vector.
            unsafe { params.launch(stream, RowsKernel.gather_rows(), TILE, |job| job.count * job.width.max(1))? };
        }
        Ok(())
    })
}

/// # Safety
/// As for `scatter_add_all`.
pub(super) unsafe fn scatter_add(op: &Operator<'_>, lookups: &[Lookup<'_>]) -> Result<()> {
    // SAFETY: the caller's promise.
    Stream::run(op, |stream| lookups.chunks(JOBS).try_for_each(|lookups| unsafe { add_jobs(op, stream, lookups) }))
}

/// # Safety
/// As for `scatter_add_all`, with at most [`JOBS`] lookups.
unsafe fn add_jobs(op: &Operator<'_>, stream: &Stream<'_>, lookups: &[Lookup<'_>]) -> Result<()> {
    // A thread sums four columns.
    let row_vectors = |job: &Job| job.width.div_ceil(4);
    let partials = |job: &Job| job.count / CHUNK * row_vectors(job);
    let mut params = RowsParams::new(checks(op, stream), lookups);
    let mut pairs = 0;
    let mut keys = 0;
    let mut partial_bytes = 0;
    for (job, lookup) in params.jobs().iter_mut().zip(lookups) {
        if pairs + job.count > Sort::MAX_COUNT {
            let expected = format_args!("at most {} elements long", Sort::MAX_COUNT);
            return Err(Error::invalid(lookup.indices.name(), expected, pairs + job.count));
        }
        job.first_pair = pairs as u32;
        job.first_row = keys;
        job.first_partial = partial_bytes;
        pairs += job.count;
        // Each job has a key more than its rows, for bad indices.
        keys += if job.width == 0 { 1 } else { job.rows + 1 };
        partial_bytes += partials(job) * if lookup.dtype == DType::F64 { 32 } else { 16 };
    }
    let bits = keys.next_power_of_two().trailing_zeros().max(1);
    let key_bytes = pairs * if bits > 32 { 8 } else { 4 };
    params.wide_keys = u32::from(bits > 32);
    // SAFETY: the scratch memory holds the partial sums, the sorted keys, their positions and the rows' starts. Each
    // kernel reads only what an earlier one wrote, and the caller vouches for the lookups.
    unsafe {
        let scratch = stream.scratch(partial_bytes + key_bytes + 4 * (pairs + keys))?;
        let sorted_keys = scratch.data::<u8>().add(partial_bytes);
        let sorted = Pairs { keys: sorted_keys, values: sorted_keys.add(key_bytes).cast() };
        let sort = Sort::new(stream, sorted, pairs, bits)?;
        params.set_pairs(sort.input());
        params.launch(stream, RowsKernel.make_keys(), THREADS, |job| job.count)?;
        sort.run(stream)?;
        params.set_pairs(sorted);
        params.starts = sorted.values.add(pairs);
        params.partials = scratch.data();
        let starts = |job: &Job| if job.width == 0 { 0 } else { job.rows + 1 };
        params.launch(stream, RowsKernel.find_row_starts(), THREADS, starts)?;
        params.launch(stream, RowsKernel.sum_chunks(), THREADS, partials)?;
        params.launch(stream, RowsKernel.sum_rows(), THREADS, |job| job.rows * row_vectors(job))
    }
}
