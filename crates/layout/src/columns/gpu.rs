//! Launches `columns.cu`.

use super::{Job, Pieces, Way};
use crate::kernels::COLUMNS;
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Operator, vector_bytes};

// As in `columns.cu`.
const THREADS: u32 = 256;
const IN_FLIGHT: usize = 4;
const NEAR: usize = 40;

#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
struct Matrix {
    data: usize,
    pitch: usize,
    width: u32,
    first_unit: u32,
}

#[repr(C)]
struct Params {
    near: [Matrix; NEAR],
    far: *const Matrix,
    lists: [DeviceInts; 4],
    checks: Checks,
    rows: usize,
    sources: u32,
    targets: u32,
    pieces: u32,
    features: u32,
    units: u32,
    across: u32,
    rows_each: u32,
    size: u32,
    unit: u32,
    dtype: u32,
    reverse: u32,
    sum: u32,
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let size = job.dtype.size();
    let unit = vector_bytes(&[job.targets.iter().fold(0, |bits, target| bits | (target.width * size))]);
    // `fill` has checked that widths, their sums and the number of pieces fit in 31 bits.
    let mut matrices = Vec::with_capacity(job.sources.len() + job.targets.len());
    let mut units = 0;
    for (i, matrix) in job.sources.iter().chain(&job.targets).enumerate() {
        let data = matrix.data.expose_provenance();
        let width = matrix.width as u32;
        matrices.push(Matrix { data, pitch: matrix.pitch, width, first_unit: units as u32 });
        units += if i < job.sources.len() { 0 } else { matrix.width * size / unit };
    }
    let (lists, features) = match job.pieces {
        Pieces::Table(table) => ([Some(table), None, None, None], 0),
        Pieces::Permutation { offsets, order, permuted_offsets } => {
            ([None, Some(offsets), Some(order), Some(permuted_offsets)], offsets.len() - 1)
        }
    };
    Stream::run(op, |stream| {
        let warp = stream.info().warp;
        let rows = if units == 0 { 0 } else { job.rows };
        let across = if units < warp { units.next_power_of_two() } else { units.next_multiple_of(warp) };
        // More rows for each thread spread the cost of finding its pieces, as long as the threads fill the GPU often.
        let rounds = (rows * across / (IN_FLIGHT * 8192 * stream.info().num_sms)).clamp(1, 8);
        let rows_each = rounds * IN_FLIGHT;
        let far = (matrices.len() > NEAR).then(|| stream.upload(&matrices)).transpose()?;
        let params = Params {
            near: std::array::from_fn(|i| matrices.get(i).copied().unwrap_or_default()),
            far: far.as_ref().map_or(std::ptr::null_mut(), |far| far.data()),
            lists: lists.map(DeviceInts::or_none),
            checks: checks(op, stream),
            rows,
            sources: job.sources.len() as u32,
            targets: job.targets.len() as u32,
            pieces: job.pieces.len() as u32,
            features: features.min(u32::MAX as usize) as u32,
            units: units as u32,
            across: across as u32,
            rows_each: rows_each as u32,
            size: size as u32,
            unit: unit as u32,
            dtype: job.dtype as u32,
            reverse: (job.way == Way::Back).into(),
            sum: (job.way != Way::Copy).into(),
        };
        let grid = Grid::covering(rows.div_ceil(rows_each) * across, THREADS as usize, THREADS);
        // SAFETY: a thread writes its own unit of a target, whose rows are aligned for it, and reads only pieces that
        // it has found to lie inside their source. The lists have the lengths that `Pieces` describes.
        unsafe { stream.launch_untyped(COLUMNS.with(&[size as u32, unit as u32]), "copy_columns", grid, &params) }
    })
}
