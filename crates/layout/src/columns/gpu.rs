//! Launches `columns.cu`.

use super::{Job, Mode, Pieces};
use crate::kernels::COLUMNS;
use fbgemm_core::Result;
use fbgemm_gpu::{FaultSink, Grid, Stream};
use fbgemm_segments::check::gpu::checks;
use fbgemm_segments::{DeviceInts, Operator};

// As in `columns.cu`.
const THREADS: u32 = 256;
const IN_FLIGHT: usize = 4;
const INLINE_MATRICES: usize = 40;

#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
struct Matrix {
    data: usize,
    pitch: usize,
    width: u32,
    first_vector: u32,
}

#[repr(C)]
struct Params {
    inline_matrices: [Matrix; INLINE_MATRICES],
    uploaded_matrices: *const Matrix,
    lists: [DeviceInts; 4],
    checks: Checks,
    rows: usize,
    sources: u32,
    targets: u32,
    pieces: u32,
    features: u32,
    row_vectors: u32,
    row_threads: u32,
    rows_per_thread: u32,
    element_bytes: u32,
    vector_bytes: u32,
    dtype: u32,
    reverse: u32,
    sum: u32,
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let element_bytes = job.dtype.size();
    let vector_bytes = fbgemm_segments::vector_bytes(&[job
        .targets
        .iter()
        .fold(0, |bits, target| bits | (target.width * element_bytes))]);
    // `fill` has checked that widths, their sums and the number of pieces fit in 31 bits.
    let mut matrices = Vec::with_capacity(job.sources.len() + job.targets.len());
    let mut row_vectors = 0;
    for (i, matrix) in job.sources.iter().chain(&job.targets).enumerate() {
        let data = matrix.data.expose_provenance();
        let width = matrix.width as u32;
        matrices.push(Matrix { data, pitch: matrix.pitch, width, first_vector: row_vectors as u32 });
        row_vectors += if i < job.sources.len() { 0 } else { matrix.width * element_bytes / vector_bytes };
    }
    let (lists, features) = match job.pieces {
        Pieces::Table(table) => ([Some(table), None, None, None], 0),
        Pieces::Permutation { offsets, order, permuted_offsets } => {
            ([None, Some(offsets), Some(order), Some(permuted_offsets)], offsets.len() - 1)
        }
    };
    Stream::run(op, |stream| {
        let warp = stream.info().warp;
        let rows = if row_vectors == 0 { 0 } else { job.rows };
        let row_threads =
            if row_vectors < warp { row_vectors.next_power_of_two() } else { row_vectors.next_multiple_of(warp) };
        // More rows for each thread spread the cost of finding its pieces, as long as the threads fill the GPU often.
        let rounds = (rows * row_threads / (IN_FLIGHT * 8192 * stream.info().num_sms)).clamp(1, 8);
        let rows_per_thread = rounds * IN_FLIGHT;
        let uploaded_matrices = (matrices.len() > INLINE_MATRICES).then(|| stream.upload(&matrices)).transpose()?;
        let params = Params {
            inline_matrices: std::array::from_fn(|i| matrices.get(i).copied().unwrap_or_default()),
            uploaded_matrices: uploaded_matrices
                .as_ref()
                .map_or(std::ptr::null_mut(), |uploaded_matrices| uploaded_matrices.data()),
            lists: lists.map(DeviceInts::or_none),
            checks: checks(op, stream),
            rows,
            sources: job.sources.len() as u32,
            targets: job.targets.len() as u32,
            pieces: job.pieces.len() as u32,
            features: features.min(u32::MAX as usize) as u32,
            row_vectors: row_vectors as u32,
            row_threads: row_threads as u32,
            rows_per_thread: rows_per_thread as u32,
            element_bytes: element_bytes as u32,
            vector_bytes: vector_bytes as u32,
            dtype: job.dtype as u32,
            reverse: (job.mode == Mode::Backward).into(),
            sum: (job.mode != Mode::Copy).into(),
        };
        let grid = Grid::covering(rows.div_ceil(rows_per_thread) * row_threads, THREADS as usize, THREADS);
        // SAFETY: a thread writes its own unit of a target, whose rows are aligned for it, and reads only pieces that
        // it has found to lie inside their source. The lists have the lengths that `Pieces` describes.
        unsafe {
            stream.launch_untyped(
                COLUMNS.with(&[element_bytes as u32, vector_bytes as u32]),
                "copy_columns",
                grid,
                &params,
            )
        }
    })
}
