//! Launches `columns.cu`.

use super::{Job, Matrix, Mode, Pieces, TABLE_COLUMNS};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Operator};

const THREADS: u32 = 256;
/// The rows that a thread loads before it stores any.
const IN_FLIGHT: usize = 4;
/// The vectors that a thread takes of an aligned whole input.
const WHOLE_ITEMS: usize = 2;
/// The most matrices that are passed in the kernel's parameter.
const INLINE_MATRICES: usize = 40;

#[derive(Kernel)]
#[kernel(file = "columns.cu", constants(THREADS, IN_FLIGHT, WHOLE_ITEMS, TABLE_COLUMNS), common = common)]
#[entry(copy_columns(ColumnsParams), threads = THREADS)]
#[entry(join_whole(ColumnsParams), threads = THREADS)]
#[entry(sum_whole(ColumnsParams), threads = THREADS)]
struct ColumnsKernel {
    #[constant(tested = [2, 4])]
    element_bytes: Option<u32>,
    /// The bytes of a row that a thread owns.
    #[constant(tested = [16])]
    vector_bytes: Option<u32>,
}

fn common() -> Vec<ColumnsKernel> {
    [2, 4].map(|element_bytes| ColumnsKernel { element_bytes: Some(element_bytes), vector_bytes: Some(16) }).into()
}

#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable, DeviceType)]
struct DeviceMatrix {
    #[device(as = "u8*")]
    data: usize,
    pitch: usize,
    width: u32,
    /// For a source, the columns of all earlier sources. For a target, the vectors in a row of all earlier targets.
    start: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct ColumnsParams {
    /// The sources, and then the targets.
    inline_matrices: [DeviceMatrix; INLINE_MATRICES],
    /// The same if they are too many for that, and else null.
    uploaded_matrices: *const DeviceMatrix,
    /// [`Pieces`] has this, or the next three, or none.
    table: DeviceInts,
    offsets: DeviceInts,
    order: DeviceInts,
    permuted_offsets: DeviceInts,
    checks: Checks,
    rows: usize,
    sources: u32,
    targets: u32,
    pieces: u32,
    features: u32,
    /// The vectors in a row of all targets.
    row_vectors: u32,
    /// The threads for those: a power of two, or a multiple of the warp.
    row_threads: u32,
    rows_per_thread: u32,
    element_bytes: u32,
    vector_bytes: u32,
    dtype: DType,
    /// Whether pieces go from their outputs to their inputs.
    reverse: u32,
    /// Whether pieces that overlap are added.
    sum: u32,
    /// Whether whole inputs lie side by side.
    is_side_by_side: u32,
}

/// Whether all matrices have columns, in rows of aligned vectors of 16 bytes whose bytes a `u32` can count.
fn has_aligned_rows(job: &Job<'_>) -> bool {
    job.sources.iter().chain(&job.targets).all(|matrix| {
        let row_bytes = matrix.width * job.dtype.size();
        (1..1 << 31).contains(&row_bytes) && (matrix.data.addr() | matrix.pitch | row_bytes).is_multiple_of(16)
    })
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let element_bytes = job.dtype.size();
    let vector_bytes = fbgemm_segments::vector_bytes(&[job
        .targets
        .iter()
        .fold(0, |bits, target| bits | (target.width * element_bytes))]);
    // `fill` has checked that widths, their sums and the number of pieces fit in 31 bits.
    let mut matrices = Vec::with_capacity(job.sources.len() + job.targets.len());
    let mut add_all = |list: &[Matrix], size_of_row: &dyn Fn(usize) -> usize| {
        list.iter().fold(0, |start, matrix| {
            let data = matrix.data.expose_provenance();
            matrices.push(DeviceMatrix { data, pitch: matrix.pitch, width: matrix.width as u32, start: start as u32 });
            start + size_of_row(matrix.width)
        })
    };
    add_all(&job.sources, &|width| width);
    let row_vectors = add_all(&job.targets, &|width| width * element_bytes / vector_bytes);
    let mut table = DeviceInts::NONE;
    let mut offsets = DeviceInts::NONE;
    let mut order = DeviceInts::NONE;
    let mut permuted_offsets = DeviceInts::NONE;
    let mut features = 0;
    match job.pieces {
        Pieces::Table(list) => table = list.device(),
        Pieces::Permutation { offsets: from, order: chosen, permuted_offsets: to } => {
            offsets = from.device();
            order = chosen.device();
            permuted_offsets = to.device();
            features = from.len() - 1;
        }
        Pieces::Whole { .. } => {}
    }
    Stream::run(op, |stream| {
        let warp = stream.info().warp;
        let rows = if row_vectors == 0 { 0 } else { job.rows };
        let row_threads =
            if row_vectors < warp { row_vectors.next_power_of_two() } else { row_vectors.next_multiple_of(warp) };
        // More rows for each thread spread the cost of finding its pieces, as long as the threads fill the GPU often.
        let rounds = (rows * row_threads / (IN_FLIGHT * 4096 * stream.info().num_sms)).clamp(1, 8);
        let rows_per_thread = rounds * IN_FLIGHT;
        let uploaded_matrices = (matrices.len() > INLINE_MATRICES).then(|| stream.upload(&matrices)).transpose()?;
        let params = ColumnsParams {
            inline_matrices: std::array::from_fn(|i| matrices.get(i).copied().unwrap_or_default()),
            uploaded_matrices: uploaded_matrices
                .as_ref()
                .map_or(std::ptr::null_mut(), |uploaded_matrices| uploaded_matrices.data()),
            table,
            offsets,
            order,
            permuted_offsets,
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
            dtype: job.dtype,
            reverse: (job.mode == Mode::Backward).into(),
            sum: (job.mode != Mode::Copy).into(),
            is_side_by_side: matches!(job.pieces, Pieces::Whole { is_side_by_side: true, .. }).into(),
        };
        let kernel =
            ColumnsKernel { element_bytes: Some(params.element_bytes), vector_bytes: Some(params.vector_bytes) };
        let tiles = (rows * row_vectors).div_ceil(WHOLE_ITEMS * THREADS as usize);
        let (entry, blocks) = match job.pieces {
            // With several rounds, `copy_columns` is the faster, since it writes whole rows.
            Pieces::Whole { inputs, is_side_by_side: true } if rounds == 1 && has_aligned_rows(job) => {
                (kernel.join_whole(), tiles + inputs)
            }
            Pieces::Whole { is_side_by_side: false, .. } if has_aligned_rows(job) => (kernel.sum_whole(), tiles),
            _ => {
                let threads = rows.div_ceil(rows_per_thread) * row_threads;
                (kernel.copy_columns(), grid_stride_blocks(threads, THREADS as usize))
            }
        };
        // SAFETY: a thread writes its own vectors of a target, whose rows are aligned for them, and reads only pieces that
        // it has found to lie inside their source, or whole inputs that are as wide as their place. The lists have the
        // lengths that `Pieces` describes. Each kernel first waits for the one before it.
        unsafe { stream.launch_pdl(entry, blocks, 0, &params) }
    })
}
