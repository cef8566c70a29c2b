//! Launches `tiled_bmm.cu` or `small_bmm.cu`.

use super::{Bmm, Major};
use crate::kernels::{PRODUCTS, SMALL_PRODUCTS};
use crate::offsets::DeviceOffsets;
use fbgemm_core::Result;
use fbgemm_gpu::{FaultSink, Grid, Stream};
use fbgemm_segments::check::gpu::checks;
use fbgemm_segments::{Operator, vector_bytes};

// As in the kernels.
const THREADS: u32 = 128;
const TILE: usize = 64;
const LANES: usize = 32;
/// The steps of a group of `small_bmm.cu`, each one k for all its lanes, that take as long as a tile of `tiled_bmm.cu`.
const STEPS_OF_A_TILE: usize = 192;
/// The most steps that a group may need for the longest segment. More would hold up the whole launch.
const MOST_STEPS: usize = 1024;

#[repr(C)]
struct Operand {
    data: *mut u8,
    pitch: usize,
    per_segment: usize,
    per_head: usize,
    jagged: u32,
    mn_major: u32,
    aligned: u32,
}

#[repr(C)]
struct Params {
    operands: [Operand; 3],
    offsets: DeviceOffsets,
    checks: FaultSink,
    rows: usize,
    columns: usize,
    terms: usize,
    heads: usize,
    splits: usize,
    jagged_k: u32,
    dtype: u32,
    lanes: u32,
    k_lanes: u32,
}

/// How `small_bmm.cu` divides the work.
#[derive(Clone, Copy, Default)]
struct SmallConfig {
    /// The groups for each segment and head.
    splits: usize,
    /// The lanes of a group.
    lanes: usize,
    /// The lanes that split K for the same elements of C.
    k_lanes: usize,
}

/// `None` if `tiled_bmm.cu` is the faster.
fn small_config(bmm: &Bmm<'_>, num_sms: usize) -> Option<SmallConfig> {
    let &Bmm { m, n, k, .. } = bmm;
    if m.max(n).max(k) > 1 << 20 {
        return None;
    }
    let segments = bmm.offsets.segments().max(1);
    let mean_length = bmm.offsets.rows.div_ceil(segments);
    let usual_m = if bmm.jagged_k { m } else { m.min(mean_length) };
    let usual_k = if bmm.jagged_k { k.min(mean_length) } else { k };
    let row_vectors = n.div_ceil(4);
    let output_lanes = (usual_m * row_vectors).next_power_of_two().min(LANES);
    let k_lanes = (usual_k / 4).next_power_of_two().min(LANES / output_lanes);
    let passes = |m: usize| (m * row_vectors).div_ceil(output_lanes);
    let splits = passes(usual_m).min(128 * num_sms / (segments * bmm.heads)).max(1);
    let tiles = [usual_m, n, usual_k].map(|extent| extent.div_ceil(TILE).max(1));
    // A pass costs about four steps beside its loop over K.
    let steps = |passes: usize, k: usize| passes * (4 + k.div_ceil(k_lanes));
    let is_faster = steps(passes(usual_m), usual_k) <= STEPS_OF_A_TILE * tiles.iter().product::<usize>();
    let is_bounded = steps(passes(m).div_ceil(splits), k) <= MOST_STEPS;
    (is_faster && is_bounded).then_some(SmallConfig { splits, lanes: output_lanes * k_lanes, k_lanes })
}

/// The blocks of `tiled_bmm.cu` that take turns at the M-tiles of a strip, which is one N-tile of a segment and head.
///
/// Lengths are not known here. Blocks without a tile are not free, so each gets about two tiles of a segment of the mean
/// length. There are more while the grid is small or segments may be long, in case a few hold most of the rows.
fn tiled_splits(bmm: &Bmm<'_>, strips: usize, num_sms: usize) -> usize {
    let mean_length = bmm.offsets.rows / bmm.offsets.segments().max(1);
    let wanted = if bmm.c.per_segment.is_some() {
        usize::MAX
    } else {
        mean_length.div_ceil(2 * TILE).max(64 * num_sms / strips.max(1)).max((bmm.m / (16 * TILE)).min(4))
    };
    bmm.m.div_ceil(TILE).min(wanted).max(1)
}

pub(super) fn run(op: &Operator<'_>, bmm: &Bmm<'_>) -> Result<()> {
    let size = bmm.dtype.size();
    let operands = [bmm.a, bmm.b, bmm.c].map(|operand| {
        let [pitch, per_segment, per_head] =
            [operand.pitch, operand.per_segment.unwrap_or(0), operand.per_head].map(|step| step.wrapping_mul(size));
        let data = operand.data;
        let jagged = operand.per_segment.is_none().into();
        let mn_major = (operand.major == Major::Mn).into();
        let aligned = (vector_bytes(&[data.addr(), pitch, per_segment, per_head]) == 16).into();
        Operand { data, pitch, per_segment, per_head, jagged, mn_major, aligned }
    });
    Stream::run(op, |stream| {
        let matrices = bmm.offsets.segments() * bmm.heads;
        let processors = stream.info().num_sms;
        let (kernel, [splits, lanes, k_lanes], grid) =
            if let Some(SmallConfig { splits, lanes, k_lanes }) = small_config(bmm, processors) {
                let grid = Grid::covering(matrices * splits, THREADS as usize / lanes, THREADS);
                (SMALL_PRODUCTS.with(&[bmm.dtype as u32]), [splits, lanes, k_lanes], grid)
            } else {
                let teams = matrices * bmm.n.div_ceil(TILE);
                let splits = tiled_splits(bmm, teams, processors);
                let mn_major = operands.each_ref().map(|it| it.mn_major);
                let kernel = PRODUCTS.with(&[bmm.dtype as u32, mn_major[0], mn_major[1]]);
                (kernel, [splits, 0, 0], Grid::covering(teams * splits, 1, THREADS))
            };
        let params = Params {
            operands,
            offsets: bmm.offsets.device(),
            checks: checks(op, stream),
            rows: bmm.m,
            columns: bmm.n,
            terms: bmm.k,
            heads: bmm.heads,
            splits,
            jagged_k: bmm.jagged_k.into(),
            dtype: bmm.dtype as u32,
            lanes: lanes as u32,
            k_lanes: k_lanes as u32,
        };
        // SAFETY: the operands have room for the product's extents, and the kernel stays inside those and inside
        // clamped segments. It uses wide accesses only on operands that are aligned for them.
        unsafe { stream.launch_untyped(kernel, kernel.template.entries[0], grid, &params) }
    })
}
