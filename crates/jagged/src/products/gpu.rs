//! Launches `products.cu` or `small.cu`.

use super::Product;
use crate::kernels::{PRODUCTS, SMALL_PRODUCTS};
use crate::offsets::DeviceOffsets;
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{Operator, vector_bytes};

// As in the kernels.
const THREADS: u32 = 128;
const SIDE: usize = 64;
const LANES: usize = 32;
/// The steps of a group of `small.cu`, each a term for all its lanes, that take as long as a tile of `products.cu`.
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
    across: u32,
    aligned: u32,
}

#[repr(C)]
struct Params {
    operands: [Operand; 3],
    offsets: DeviceOffsets,
    checks: Checks,
    rows: usize,
    columns: usize,
    terms: usize,
    heads: usize,
    shares: usize,
    jagged_terms: u32,
    dtype: u32,
    lanes: u32,
    ways: u32,
}

/// The groups for each segment and head, the lanes of each, and those for each sum, if `small.cu` is the faster.
fn small(product: &Product<'_>, processors: usize) -> Option<[usize; 3]> {
    let &Product { rows, columns, terms, .. } = product;
    if rows.max(columns).max(terms) > 1 << 20 {
        return None;
    }
    let segments = product.offsets.segments().max(1);
    let mean = product.offsets.rows.div_ceil(segments);
    let each = columns.div_ceil(4);
    let (usual_rows, usual_terms) =
        if product.jagged_terms { (rows, terms.min(mean)) } else { (rows.min(mean), terms) };
    let span = (usual_rows * each).next_power_of_two().min(LANES);
    let ways = (usual_terms / 4).next_power_of_two().min(LANES / span);
    let passes = |rows: usize| (rows * each).div_ceil(span);
    let shares = passes(usual_rows).min(128 * processors / (segments * product.heads)).max(1);
    let tiles = [usual_rows, columns, usual_terms].map(|extent| extent.div_ceil(SIDE).max(1));
    // A pass costs about four steps beside its terms.
    let steps = |passes: usize, terms: usize| passes * (4 + terms.div_ceil(ways));
    let is_faster = steps(passes(usual_rows), usual_terms) <= STEPS_OF_A_TILE * tiles.iter().product::<usize>();
    (is_faster && steps(passes(rows).div_ceil(shares), terms) <= MOST_STEPS).then_some([shares, span * ways, ways])
}

/// The blocks that take turns at a segment's bands, where `teams` such sets of blocks are launched.
///
/// Lengths are not known here. Blocks without a band are not free, so each gets about two bands of a segment of the mean
/// length. There are more while the grid is small or segments may be long, in case a few hold most of the rows.
fn shares(product: &Product<'_>, teams: usize, processors: usize) -> usize {
    let mean = product.offsets.rows / product.offsets.segments().max(1);
    let wanted = if product.result.per_segment.is_some() {
        usize::MAX
    } else {
        mean.div_ceil(2 * SIDE).max(64 * processors / teams.max(1)).max((product.rows / (16 * SIDE)).min(4))
    };
    product.rows.div_ceil(SIDE).min(wanted).max(1)
}

pub(super) fn run(op: &Operator<'_>, product: &Product<'_>) -> Result<()> {
    let size = product.dtype.size();
    let operands = [product.left, product.right, product.result].map(|operand| {
        let [pitch, per_segment, per_head] =
            [operand.pitch, operand.per_segment.unwrap_or(0), operand.per_head].map(|step| step.wrapping_mul(size));
        let data = operand.data;
        let jagged = operand.per_segment.is_none().into();
        let across = operand.across.into();
        let aligned = (vector_bytes(&[data.addr(), pitch, per_segment, per_head]) == 16).into();
        Operand { data, pitch, per_segment, per_head, jagged, across, aligned }
    });
    Stream::run(op, |stream| {
        let matrices = product.offsets.segments() * product.heads;
        let processors = stream.info().num_sms;
        let (kernel, [shares, lanes, ways], grid) = if let Some(teams @ [shares, lanes, _]) = small(product, processors)
        {
            let grid = Grid::covering(matrices * shares, THREADS as usize / lanes, THREADS);
            (SMALL_PRODUCTS.with(&[product.dtype as u32]), teams, grid)
        } else {
            let teams = matrices * product.columns.div_ceil(SIDE);
            let shares = shares(product, teams, processors);
            let across = operands.each_ref().map(|it| it.across);
            let kernel = PRODUCTS.with(&[product.dtype as u32, across[0], across[1]]);
            (kernel, [shares, 0, 0], Grid::covering(teams * shares, 1, THREADS))
        };
        let params = Params {
            operands,
            offsets: product.offsets.device(),
            checks: checks(op, stream),
            rows: product.rows,
            columns: product.columns,
            terms: product.terms,
            heads: product.heads,
            shares,
            jagged_terms: product.jagged_terms.into(),
            dtype: product.dtype as u32,
            lanes: lanes as u32,
            ways: ways as u32,
        };
        // SAFETY: the operands have room for the product's extents, and the kernel stays inside those and inside
        // clamped segments. It uses wide accesses only on operands that are aligned for them.
        unsafe { stream.launch_untyped(kernel, kernel.template.entries[0], grid, &params) }
    })
}
