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
/// Lengths are not known here. A block without a band costs little, so there are enough for segments of twice the mean
/// length, and more while the grid is small, in case a few segments hold most of the rows.
fn shares(product: &Product<'_>, teams: usize, processors: usize) -> usize {
    let mean = product.offsets.rows / product.offsets.segments().max(1);
    let wanted = if product.result.per_segment.is_some() {
        usize::MAX
    } else {
        (2 * mean).div_ceil(SIDE).max(64 * processors / teams.max(1))
    };
    if let Ok(v) = std::env::var("JG_SHARES") {
        return v.parse().unwrap();
    }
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
    let kernel = PRODUCTS.with(&[
        std::env::var("JG_PRES").map_or(4, |v| v.parse().unwrap()),
        product.dtype as u32,
        operands[0].across,
        operands[1].across,
    ]);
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
