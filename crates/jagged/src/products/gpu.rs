//! Launches `products.cu`.

use super::Product;
use crate::kernels::PRODUCTS;
use crate::offsets::DeviceOffsets;
use fbgemm_core::Result;
use fbgemm_gpu::{FaultSink, Grid, Queue};
use fbgemm_segments::check::gpu::checks;
use fbgemm_segments::{Operator, unit_of};

// As in `products.cu`.
const THREADS: u32 = 128;
const SIDE: usize = 64;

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
    checks: FaultSink,
    rows: usize,
    columns: usize,
    terms: usize,
    heads: usize,
    shares: usize,
    jagged_terms: u32,
    dtype: u32,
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
        let (data, jagged, across) = (operand.data, operand.per_segment.is_none().into(), operand.across.into());
        let aligned = (unit_of(&[data.addr(), pitch, per_segment, per_head]) == 16).into();
        Operand { data, pitch, per_segment, per_head, jagged, across, aligned }
    });
    let kernel = PRODUCTS.with(&[product.dtype as u32, operands[0].across, operands[1].across]);
    Queue::run(op, |queue| {
        let teams = product.offsets.segments() * product.heads * product.columns.div_ceil(SIDE);
        let shares = shares(product, teams, queue.info().processors);
        let params = Params {
            operands,
            offsets: product.offsets.device(),
            checks: checks(op, queue),
            rows: product.rows,
            columns: product.columns,
            terms: product.terms,
            heads: product.heads,
            shares,
            jagged_terms: product.jagged_terms.into(),
            dtype: product.dtype as u32,
        };
        // SAFETY: the operands have room for the product's extents, and the kernel stays inside those and inside
        // clamped segments. It uses wide accesses only on operands that are aligned for them.
        unsafe { queue.launch(kernel, "jagged_product", Grid::covering(teams * shares, 1, THREADS), &params) }
    })
}
