//! Launches `quantize.cu`.

use super::layout::{Layout, Pass};
use super::source::{Input, Rows};
use crate::kernels::QUANTIZE;
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};

// As in `quantize.cu`.
const THREADS: usize = 256;

#[repr(C)]
struct Params {
    rows: Rows,
    checks: Checks,
    /// The valid counts, the tokens and the experts.
    lists: [DeviceInts; 3],
    layout: Layout,
    sizes: DeviceInts,
    lanes: u32,
}

/// # Safety
/// The input and the layout must describe live memory on the operator's GPU, and results that nothing else uses.
pub(super) unsafe fn run(
    op: &Operator<'_>,
    input: &Input<'_>,
    layout: &Layout,
    sizes: Option<&Ints<'_>>,
) -> Result<()> {
    let rows = input.rows;
    let pick = |at: usize| input.picks.as_ref().map(|picks| &picks[at]);
    let gate = if rows.step == super::source::GATED { [rows.other.addr() / 2, rows.other_strides[0]] } else { [0; 2] };
    let counts = [rows.values.addr() / 2, rows.pitch, rows.width, layout.length, layout.codes.addr() / 2];
    let aligned = counts.iter().chain(&gate).all(|count| count.is_multiple_of(8));
    let per_lane = if rows.step == super::source::PLAIN { 128 / rows.kind.size() } else { 32 };
    // Two lanes' loads fill a sector.
    let lanes = layout.length.div_ceil(per_lane).next_power_of_two().clamp(1 + usize::from(layout.length > 8), THREADS);
    let code = layout.code_kind as u32;
    let stored = layout.stored_kind as u32;
    let random = !layout.seed.is_null();
    let each = THREADS / lanes;
    let all = rows.rows * layout.stretches;
    let grid = Grid::covering(all, each, THREADS as u32);
    let quick = layout.pass == Pass::Whole && layout.length <= lanes * per_lane && grid.blocks * each >= all;
    let kernel = QUANTIZE.with(&[
        rows.step,
        rows.kind as u32,
        layout.rule as u32,
        code,
        stored,
        random.into(),
        aligned.into(),
        quick.into(),
    ]);
    Stream::run(op, |stream| {
        let lists = [input.valid.as_ref(), pick(0), pick(1)].map(DeviceInts::or_none);
        let sizes = DeviceInts::or_none(sizes);
        let params = Params { rows, checks: checks(op, stream), lists, layout: *layout, sizes, lanes: lanes as u32 };
        // SAFETY: the caller's promise, and the kernel checks the lists.
        unsafe { stream.launch_untyped(kernel, "quantize_stretches", grid, &params) }
    })
}
