//! Launches `work.cu`, which checks a batch and lists its tiles.

use super::Job;
use super::sequences::{Sequence, Slots};
use crate::rows::Rows;
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{DType, Error, Result};
use fbgemm_gpu::{Scratch, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Operator};

const WORK_THREADS: usize = 1024;
const WORK_COUNTERS: usize = 7;
/// The count and the counters.
const HEADER_BYTES: usize = (1 + WORK_COUNTERS) * size_of::<u32>();

header!("work.cuh", types(WorkList));

#[derive(Kernel)]
#[kernel(file = "work.cu", constants(WORK_THREADS, WORK_COUNTERS))]
#[entry(list_work(WorkParams), threads = WORK_THREADS)]
struct WorkKernel;

#[repr(C, align(8))]
#[derive(DeviceType)]
struct WorkTile {
    sequence: u32,
    first_row: i32,
}

/// The tiles of all queries, or of all keys, roughly the heaviest first. It is empty if the batch has bad data.
///
/// A kernel writes each tile's rows that are inside its sequence, even those that see nothing. All others are zeroed.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub(super) struct WorkList {
    count: *mut u32,
    /// [`WORK_COUNTERS`] zeros, from which persistent kernels may draw items.
    counters: *mut u32,
    sequences: *mut Sequence,
    tiles: *mut WorkTile,
    pub tile_rows: u32,
    heads: u32,
    /// A bound on the tiles times the heads. It is below 2^31.
    pub max_items: u32,
}

/// The queries, or the keys.
#[repr(C)]
#[derive(DeviceType)]
struct Side {
    offsets: DeviceInts,
    used: DeviceInts,
    list: WorkList,
    results: [Rows; 2],
    result_types: [DType; 2],
    tokens: i32,
}

#[repr(C)]
#[derive(DeviceType)]
struct WorkParams {
    checks: Checks,
    sides: [Side; 2],
    contexts: DeviceInts,
    targets: DeviceInts,
    page_offsets: DeviceInts,
    page_ids: DeviceInts,
    last_page_lengths: DeviceInts,
    pages: usize,
    page_size: i32,
    context_count: i32,
    longest: i32,
    sequences: u32,
    heads: u32,
    lists: u32,
}

/// The rows of a tile in each list.
#[derive(Clone, Copy)]
pub(super) struct TileRows {
    pub queries: usize,
    pub keys: usize,
}

/// The lists of one call. They are ready once the launch that [`Work::launch`] has made ends.
pub(super) struct Work {
    pub of_queries: WorkList,
    /// Only in a backward pass.
    pub of_keys: WorkList,
    _memory: Scratch,
}

impl Work {
    /// The next launch may be a programmatic dependent one.
    pub fn launch(op: &Operator<'_>, stream: &Stream<'_>, job: &Job<'_>, tile_rows: TileRows) -> Result<Self> {
        let Job { problem, batch, .. } = job;
        let sequences = batch.len();
        let heads = problem.heads as usize;
        let capacity = |rows: &Rows, tile_rows: usize| {
            let tokens = rows.tokens as usize;
            tokens.min(tokens / tile_rows + sequences)
        };
        let query_tiles = capacity(&problem.queries, tile_rows.queries);
        let key_tiles = if problem.is_backward() { capacity(&problem.keys, tile_rows.keys) } else { 0 };
        if query_tiles.max(key_tiles) * heads >= 1 << 28 {
            let sentence =
                format_args!("`q` has {sequences} sequences of {heads} heads, which make 2^28 tiles or more");
            return Err(Error::bad_argument("q", sentence));
        }
        let sequence_bytes = sequences * size_of::<Sequence>();
        let bytes = |tiles: usize| (HEADER_BYTES + sequence_bytes + tiles * size_of::<WorkTile>()).next_multiple_of(16);
        let memory = Scratch::new(stream, bytes(query_tiles) + bytes(key_tiles))?;
        let list = |start: usize, tiles: usize, tile_rows: usize| {
            let at = |byte: usize| memory.data::<u8>().wrapping_add(start + byte);
            WorkList {
                count: at(0).cast(),
                counters: at(size_of::<u32>()).cast(),
                sequences: at(HEADER_BYTES).cast(),
                tiles: at(HEADER_BYTES + sequence_bytes).cast(),
                tile_rows: tile_rows as u32,
                heads: problem.heads,
                max_items: (tiles * heads) as u32,
            }
        };
        let of_queries = list(0, query_tiles, tile_rows.queries);
        let of_keys = list(bytes(query_tiles), key_tiles, tile_rows.keys);
        let params = WorkParams::new(checks(op, stream), job, of_queries, of_keys);
        let tokens = problem.queries.tokens.max(problem.keys.tokens) as usize;
        let has_slack = batch.queries.used.is_some() || batch.keys.used.is_some();
        let zeroing_blocks = (tokens / 1024).clamp(1, if has_slack { stream.info().num_sms } else { 16 });
        // SAFETY: the kernel waits first, and clamps what it reads. It writes tiles only for sequences that do not overlap, and those have
        // no more than the capacity.
        unsafe { stream.launch_pdl(WorkKernel.list_work(), params.lists as usize + zeroing_blocks, 0, &params)? };
        Ok(Self { of_queries, of_keys, _memory: memory })
    }
}

impl WorkParams {
    fn new(checks: Checks, job: &Job<'_>, of_queries: WorkList, of_keys: WorkList) -> Self {
        let Job { problem, batch, .. } = job;
        let side = |slots: &Slots<'_>, tokens: usize, list, results, second_type| Side {
            offsets: slots.offsets.device(),
            used: DeviceInts::or_none(slots.used.as_ref()),
            list,
            results,
            result_types: [problem.dtype, second_type],
            tokens: tokens as i32,
        };
        let tokens = problem.queries.tokens;
        let log_sums = problem.log_sum_rows();
        let query_results =
            if problem.is_backward() { [problem.query_gradient, Rows::NONE] } else { [problem.output, log_sums] };
        let key_results = [problem.key_gradient, problem.value_gradient];
        let pages = batch.pages.as_ref();
        Self {
            checks,
            sides: [
                side(&batch.queries, tokens as usize, of_queries, query_results, DType::F32),
                side(&batch.keys, batch.key_tokens(problem), of_keys, key_results, problem.dtype),
            ],
            contexts: DeviceInts::or_none(batch.contexts.as_ref()),
            targets: DeviceInts::or_none(batch.targets.as_ref()),
            page_offsets: DeviceInts::or_none(pages.map(|pages| &pages.offsets)),
            page_ids: DeviceInts::or_none(pages.map(|pages| &pages.ids)),
            last_page_lengths: DeviceInts::or_none(pages.map(|pages| &pages.last_lengths)),
            pages: problem.pages.pages,
            page_size: problem.pages.page_size() as i32,
            context_count: batch.context_count as i32,
            longest: batch.longest as i32,
            sequences: batch.len() as u32,
            heads: problem.heads,
            lists: if problem.is_backward() { 2 } else { 1 },
        }
    }
}
