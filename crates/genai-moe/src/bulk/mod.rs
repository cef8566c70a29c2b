//! Launches `bulk.cu`, which gathers or scatter-adds rows with Hopper's TMA.

use crate::indexed::IndexedRows;
use crate::indexed::gpu::DeviceIndexedRows;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::Result;
use fbgemm_gpu::Stream;
use fbgemm_gpu::hopper::ClusterGrid;
use fbgemm_segments::Operator;

const THREADS: usize = 32;
/// The most bytes of one copy, and of all copies of a block.
const MAX_CHUNK_BYTES: usize = 1024;
const MAX_BLOCK_BYTES: usize = 8192;
const MBARRIER_BYTES: usize = 8;

#[derive(Kernel)]
#[kernel(file = "bulk.cu", hopper_only, constants(THREADS))]
#[entry(move_rows(BulkParams), threads = THREADS)]
struct BulkKernel;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Gather,
    ScatterAdd,
}

#[repr(C)]
#[derive(DeviceType)]
struct BulkParams {
    rows: DeviceIndexedRows,
    chunk_bytes: u32,
    /// The lanes of a block that copy a chunk.
    active_lanes: u32,
    /// Whether it scatter-adds. Otherwise it gathers.
    adds: u32,
}

/// Whether TMA can move these rows on this GPU.
pub(crate) fn can_move(stream: &Stream<'_>, rows: &IndexedRows<'_>) -> bool {
    let aligned = (rows.row_bytes() | rows.table.addr() | rows.gathered.addr()).is_multiple_of(16);
    aligned && (1..1 << 40).contains(&(rows.indices.len() * rows.row_bytes())) && stream.can_run(BulkKernel.variant())
}

/// # Safety
/// [`can_move`] must hold. The rows must be live on this GPU, and nothing else may use those that are written.
pub(crate) unsafe fn run(
    op: &Operator<'_>,
    stream: &Stream<'_>,
    rows: &IndexedRows<'_>,
    direction: Direction,
) -> Result<()> {
    let row_bytes = rows.row_bytes();
    let chunk_bytes = row_bytes.div_ceil(row_bytes.div_ceil(MAX_CHUNK_BYTES)).next_multiple_of(128).min(row_bytes);
    let active_lanes = (MAX_BLOCK_BYTES / chunk_bytes).clamp(1, THREADS);
    let grid = ClusterGrid {
        clusters: (rows.indices.len().div_ceil(active_lanes) * row_bytes.div_ceil(chunk_bytes)) as u32,
        blocks_per_cluster: 1,
        shared_bytes: (active_lanes * chunk_bytes + MBARRIER_BYTES) as u32,
        pdl: true,
    };
    let params = BulkParams {
        rows: rows.device(op, stream),
        chunk_bytes: chunk_bytes as u32,
        active_lanes: active_lanes as u32,
        adds: (direction == Direction::ScatterAdd).into(),
    };
    // SAFETY: the caller's promise, and the kernel checks each index.
    unsafe { stream.launch_clusters(BulkKernel.move_rows(), grid, &params) }
}
