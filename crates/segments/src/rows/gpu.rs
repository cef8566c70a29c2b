//! Launches `rows.cu`.

use super::Lookup;
use crate::check::gpu::checks;
use crate::copy::gpu::vector_bytes;
use crate::kernels::ROWS;
use crate::{DeviceInts, Operator};
use fbgemm_core::{DType, Error, Result};
use fbgemm_gpu::{FaultSink, Grid, Pairs, Sort, Stream};

// As in `rows.cu`.
const THREADS: u32 = 256;
const TILE: usize = 1024;
const JOBS: usize = 32;
const CHUNK: usize = 64;

#[repr(C)]
#[derive(Clone, Copy)]
struct Job {
    indices: DeviceInts,
    table: *mut u8,
    chosen: *mut u8,
    first: usize,
    count: usize,
    rows: usize,
    /// In units when gathering, and in elements when adding.
    width: usize,
    stride: usize,
    first_tile: usize,
    first_row: usize,
    first_partial: usize,
    first_pair: u32,
    /// The bytes of a unit when gathering, and the type when adding.
    kind: u32,
}

#[repr(C)]
struct Params {
    checks: FaultSink,
    pairs: Pairs,
    starts: *mut u32,
    partials: *mut u8,
    tiles: usize,
    count: u32,
    wide_keys: u32,
    jobs: [Job; JOBS],
}

impl Params {
    fn new(checks: FaultSink, lookups: &[Lookup<'_>]) -> Self {
        // SAFETY: a job has only numbers and raw pointers.
        let mut jobs: [Job; JOBS] = unsafe { std::mem::zeroed() };
        for (job, &Lookup { indices, first, count, dtype, table, rows, width, chosen, stride }) in
            jobs.iter_mut().zip(lookups)
        {
            *job = Job {
                indices: indices.device(),
                table,
                chosen,
                first,
                count,
                rows,
                width,
                stride,
                kind: dtype as u32,
                ..*job
            };
        }
        let pairs = Pairs { keys: std::ptr::null_mut(), values: std::ptr::null_mut() };
        Self {
            checks,
            pairs,
            starts: pairs.values,
            partials: pairs.keys,
            tiles: 0,
            count: lookups.len() as u32,
            wide_keys: 0,
            jobs,
        }
    }

    fn jobs(&mut self) -> &mut [Job] {
        &mut self.jobs[..self.count as usize]
    }

    /// Gives each job the tiles that `work` of it needs, and launches a block for each.
    unsafe fn launch(
        &mut self,
        stream: &Stream<'_>,
        entry: &str,
        tile: usize,
        work: impl Fn(&Job) -> usize,
    ) -> Result<()> {
        let mut tiles = 0;
        for job in self.jobs() {
            job.first_tile = tiles;
            tiles += work(job).div_ceil(tile);
        }
        self.tiles = tiles;
        // SAFETY: callers have set up what the entry uses.
        unsafe { stream.launch_untyped(ROWS.general(), entry, Grid::covering(tiles, 1, THREADS).at_most(tiles), self) }
    }
}

/// # Safety
/// As for `gather_all`.
pub(super) unsafe fn gather(op: &Operator<'_>, lookups: &[Lookup<'_>]) -> Result<()> {
    Stream::run(op, |stream| {
        lookups.chunks(JOBS).try_for_each(|lookups| {
            let mut params = Params::new(checks(op, stream), lookups);
            for (job, lookup) in params.jobs().iter_mut().zip(lookups) {
                let width = job.width * lookup.dtype.size();
                let stride = job.stride * lookup.dtype.size();
                let unit = vector_bytes(&[width, stride, job.table.addr(), job.chosen.addr()]);
                (job.width, job.stride, job.kind) = (width / unit, stride / unit, unit as u32);
            }
            // SAFETY: the caller's promise. The kernel checks each index, and rows are aligned for their unit.
            unsafe { params.launch(stream, "gather_rows", TILE, |job| job.count * job.width.max(1)) }
        })
    })
}

/// # Safety
/// As for `scatter_add_all`.
pub(super) unsafe fn scatter_add(op: &Operator<'_>, lookups: &[Lookup<'_>]) -> Result<()> {
    Stream::run(op, |stream| {
        lookups.chunks(JOBS).try_for_each(|lookups| {
            let mut params = Params::new(checks(op, stream), lookups);
            // Each job has a key more than its rows, for bad indices.
            let mut pairs = 0;
            let mut keys = 0;
            let mut partial_bytes = 0;
            for (job, lookup) in params.jobs().iter_mut().zip(lookups) {
                if pairs + job.count > Sort::MAX_COUNT {
                    let expected = format_args!("at most {} elements long", Sort::MAX_COUNT);
                    return Err(Error::invalid(lookup.indices.name(), expected, pairs + job.count));
                }
                (job.first_pair, job.first_row, job.first_partial) = (pairs as u32, keys, partial_bytes);
                pairs += job.count;
                keys += if job.width == 0 { 1 } else { job.rows + 1 };
                partial_bytes +=
                    job.count / CHUNK * job.width.div_ceil(4) * if lookup.dtype == DType::F64 { 32 } else { 16 };
            }
            let bits = keys.next_power_of_two().trailing_zeros().max(1);
            let key_bytes = pairs * if bits > 32 { 8 } else { 4 };
            // SAFETY: the scratch memory holds the partial sums, the sorted keys, their positions and the rows' starts.
            // Each kernel reads only what an earlier one wrote, and the caller vouches for the lookups.
            unsafe {
                let scratch = stream.scratch(partial_bytes + key_bytes + 4 * (pairs + keys))?;
                let sorted_keys = scratch.data::<u8>().add(partial_bytes);
                let sorted = Pairs { keys: sorted_keys, values: sorted_keys.add(key_bytes).cast() };
                let sort = Sort::new(stream, sorted, pairs, bits)?;
                (params.pairs, params.wide_keys) = (sort.input(), u32::from(bits > 32));
                params.launch(stream, "key_rows", THREADS as usize, |job| job.count)?;
                sort.run(stream)?;
                (params.pairs, params.starts, params.partials) = (sorted, sorted.values.add(pairs), scratch.data());
                let threads = THREADS as usize;
                params.launch(stream, "find_rows", threads, |job| if job.width == 0 { 0 } else { job.rows + 1 })?;
                params.launch(stream, "sum_chunks", threads, |job| job.count / CHUNK * job.width.div_ceil(4))?;
                params.launch(stream, "sum_rows", threads, |job| job.rows * job.width.div_ceil(4))
            }
        })
    })
}
