//! Launches `padding.cu`.

use super::{Job, MAX_LEVELS, Operation};
use crate::offsets::DeviceOffsets;
use fbgemm_codegen::{DeviceType, Entry, Kernel};
use fbgemm_core::{DType, Result, View};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{Operator, vector_bytes};

const THREADS: u32 = 256;

#[derive(Kernel)]
#[kernel(file = "padding.cu", constants(THREADS, IN_FLIGHT = in_flight(self.vector_bytes)), common = common)]
#[entry(jagged_pad(PaddingParams), threads = THREADS)]
#[entry(jagged_unpad(PaddingParams), threads = THREADS)]
struct PaddingKernel {
    /// The bytes of one access. Only a variant without this takes nested offsets.
    #[constant(tested = [16])]
    vector_bytes: Option<u32>,
    #[constant(tested = [Operation::Copy, Operation::Add, Operation::Multiply])]
    operation: Option<Operation>,
    #[constant(tested = [DType::F16])]
    dtype: Option<DType>,
}

impl PaddingKernel {
    /// A copy does not depend on the type, so one variant serves all.
    fn copy(vector_bytes: u32) -> Self {
        Self { vector_bytes: Some(vector_bytes), operation: Some(Operation::Copy), dtype: Some(DType::F32) }
    }

    fn choose(job: &Job<'_>, vector_bytes: u32) -> Self {
        match (job.levels.len(), job.operation, vector_bytes) {
            (1, Operation::Copy, 4..) => Self::copy(vector_bytes),
            (1, operation, 16) => {
                Self { vector_bytes: Some(16), operation: Some(operation), dtype: Some(job.result.dtype()) }
            }
            _ => Self { vector_bytes: None, operation: None, dtype: None },
        }
    }
}

/// Padding of wide rows and of ids.
fn common() -> Vec<PaddingKernel> {
    vec![PaddingKernel::copy(16), PaddingKernel::copy(8)]
}

/// The vectors that a thread loads before it stores any.
fn in_flight(vector_bytes: Option<u32>) -> usize {
    if matches!(vector_bytes, Some(4 | 8)) { 8 } else { 4 }
}

#[repr(C)]
#[derive(DeviceType)]
struct PaddingParams {
    checks: Checks,
    levels: [DeviceOffsets; MAX_LEVELS],
    max_lengths: [usize; MAX_LEVELS],
    /// Padding without values writes ones, as bytes.
    values: *const u8,
    dense: [*const u8; 2],
    result: *mut u8,
    filler: u64,
    /// The vectors of the result.
    count: usize,
    row_vectors: usize,
    slot_vectors: usize,
    /// The levels in use.
    depth: u32,
    vector_bytes: u32,
    operation: Operation,
    dtype: DType,
}

pub(super) fn pad(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    launch(op, job, PaddingKernel::jagged_pad)
}

pub(super) fn unpad(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    launch(op, job, PaddingKernel::jagged_unpad)
}

fn launch(op: &Operator<'_>, job: &Job<'_>, entry: fn(&PaddingKernel) -> Entry<PaddingParams>) -> Result<()> {
    let address = |view: Option<&View<'_>>| view.map_or(std::ptr::null(), View::as_ptr);
    let values = address(job.values.as_ref());
    let dense = [address(job.dense.first()), address(job.dense.get(1))];
    let vector_bytes = vector_bytes(&[job.row_bytes, values.addr(), dense[0].addr(), dense[1].addr()]);
    let row_vectors = job.row_bytes / vector_bytes;
    let depth = job.levels.len();
    let dtype = job.result.dtype();
    let first = job.levels[0].device();
    let count = job.result.view().len() * dtype.size() / vector_bytes;
    let kernel = PaddingKernel::choose(job, vector_bytes as u32);
    Stream::run(op, |stream| {
        let params = PaddingParams {
            checks: checks(op, stream),
            levels: std::array::from_fn(|at| {
                job.levels.get(at).filter(|_| at > 0).map_or(first, |level| level.device())
            }),
            max_lengths: std::array::from_fn(|at| job.max_lengths.get(at).copied().unwrap_or(1)),
            values,
            dense,
            result: job.result.data(),
            filler: job.filler,
            count,
            row_vectors,
            slot_vectors: job.max_lengths[depth - 1] * row_vectors,
            depth: depth as u32,
            vector_bytes: vector_bytes as u32,
            operation: job.operation,
            dtype,
        };
        let blocks = grid_stride_blocks(count, THREADS as usize * in_flight(Some(params.vector_bytes)));
        // SAFETY: the operands' shapes fit the levels, and all are aligned for the vectors. The kernel writes `count`
        // vectors, and reads only rows that clamped offsets give it.
        unsafe { stream.launch(entry(&kernel), blocks, &params) }
    })
}
