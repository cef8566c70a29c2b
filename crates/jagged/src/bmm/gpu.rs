//! Launches `tiled_bmm.cu` or `small_bmm.cu`.

use super::{Bmm, Major, Operand};
use crate::offsets::DeviceOffsets;
use fbgemm_codegen::{DeviceType, FLOATS, Kernel, header};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{Operator, vector_bytes};

pub(crate) const THREADS: u32 = 128;
/// The side of a tile of C in `tiled_bmm.cu`.
pub(crate) const TILE: usize = 64;
/// The most lanes of a group in `small_bmm.cu`.
const LANES: usize = 32;
/// The steps of a group of `small_bmm.cu`, each one k for all its lanes, that take as long as a tile of `tiled_bmm.cu`.
const STEPS_OF_A_TILE: usize = 192;
/// The most steps that a group may need for the longest segment. More would hold up the whole launch.
const MOST_STEPS: usize = 1024;

header!("operands.cuh", types(BmmParams));
header!("gemm_tile.cuh");

#[derive(Kernel)]
#[kernel(file = "tiled_bmm.cu", constants(THREADS, TILE))]
#[entry(tiled_bmm(BmmParams), threads = THREADS)]
struct TiledBmmKernel {
    #[constant(tested = FLOATS)]
    dtype: Option<DType>,
    #[constant(tested = [false])]
    a_mn_major: Option<bool>,
    #[constant(tested = [true])]
    b_mn_major: Option<bool>,
}

#[derive(Kernel)]
#[kernel(file = "small_bmm.cu", constants(THREADS))]
#[entry(small_bmm(BmmParams), threads = THREADS)]
struct SmallBmmKernel {
    #[constant(tested = FLOATS)]
    dtype: Option<DType>,
}

/// An [`Operand`] with its distances in bytes.
#[repr(C)]
#[derive(DeviceType)]
struct DeviceOperand {
    data: *mut u8,
    pitch: usize,
    per_segment: usize,
    per_head: usize,
    /// Whether a segment's matrix begins at its first row.
    jagged: u32,
    mn_major: u32,
    /// Whether all rows start on multiples of 16 bytes.
    aligned: u32,
}

impl DeviceOperand {
    fn new(operand: Operand, dtype: DType) -> Self {
        let bytes = |elements: usize| elements.wrapping_mul(dtype.size());
        let pitch = bytes(operand.pitch);
        let per_segment = bytes(operand.per_segment.unwrap_or(0));
        let per_head = bytes(operand.per_head);
        Self {
            data: operand.data,
            pitch,
            per_segment,
            per_head,
            jagged: operand.per_segment.is_none().into(),
            mn_major: (operand.major == Major::Mn).into(),
            aligned: (vector_bytes(&[operand.data.addr(), pitch, per_segment, per_head]) == 16).into(),
        }
    }
}

/// A [`Bmm`], and how its work is divided.
#[repr(C)]
#[derive(DeviceType)]
struct BmmParams {
    a: DeviceOperand,
    b: DeviceOperand,
    c: DeviceOperand,
    offsets: DeviceOffsets,
    checks: Checks,
    m: usize,
    n: usize,
    k: usize,
    heads: usize,
    /// The blocks or groups that take turns at a segment's C.
    splits: usize,
    jagged_k: u32,
    dtype: DType,
    /// Only `small_bmm.cu` reads these two, which [`SmallConfig`] describes.
    lanes: u32,
    k_lanes: u32,
}

/// How `small_bmm.cu` divides the work.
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
    Stream::run(op, |stream| {
        let mut params = BmmParams {
            a: DeviceOperand::new(bmm.a, bmm.dtype),
            b: DeviceOperand::new(bmm.b, bmm.dtype),
            c: DeviceOperand::new(bmm.c, bmm.dtype),
            offsets: bmm.offsets.device(),
            checks: checks(op, stream),
            m: bmm.m,
            n: bmm.n,
            k: bmm.k,
            heads: bmm.heads,
            splits: 1,
            jagged_k: bmm.jagged_k.into(),
            dtype: bmm.dtype,
            lanes: 0,
            k_lanes: 0,
        };
        let matrices = bmm.offsets.segments() * bmm.heads;
        let num_sms = stream.info().num_sms;
        let dtype = Some(bmm.dtype);
        let blocks;
        let entry = if let Some(config) = small_config(bmm, num_sms) {
            params.splits = config.splits;
            params.lanes = config.lanes as u32;
            params.k_lanes = config.k_lanes as u32;
            blocks = grid_stride_blocks(matrices * config.splits, THREADS as usize / config.lanes);
            SmallBmmKernel { dtype }.small_bmm()
        } else {
            let strips = matrices * bmm.n.div_ceil(TILE);
            params.splits = tiled_splits(bmm, strips, num_sms);
            blocks = grid_stride_blocks(strips * params.splits, 1);
            let a_mn_major = Some(bmm.a.major == Major::Mn);
            let b_mn_major = Some(bmm.b.major == Major::Mn);
            TiledBmmKernel { dtype, a_mn_major, b_mn_major }.tiled_bmm()
        };
        // SAFETY: the operands have room for the GEMM's extents, and the kernel stays inside those and inside
        // clamped segments. It vectorizes accesses only on operands that are aligned for them.
        unsafe { stream.launch(entry, blocks, &params) }
    })
}
