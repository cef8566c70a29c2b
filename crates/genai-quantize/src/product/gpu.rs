//! Launches `product.cu`, unless Hopper's kernel takes the product.

use super::layout::{Layout, Scaling};
use super::{W, Work, X, hopper};
use crate::kernels::PRODUCT;
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Operator};

// As in `product.cu`.
const THREADS: u32 = 128;
const SIDE: usize = 64;

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub layout: Layout,
    checks: Checks,
    sizes: DeviceInts,
    scale_rows: DeviceInts,
}

/// # Safety
/// The layout must describe live memory on the operator's GPU, and a result that nothing else uses.
pub(super) unsafe fn run(op: &Operator<'_>, work: &mut Work<'_>) -> Result<()> {
    for (operand, names) in [(&mut work.layout.x, X), (&mut work.layout.w, W)] {
        if operand.scaling == Scaling::Micro {
            operand.name = name_id(names[2]);
        }
    }
    Stream::run(op, |stream| {
        let [sizes, scale_rows] = [&work.sizes, &work.scale_rows].map(|list| DeviceInts::or_none(list.as_ref()));
        let p = &work.layout;
        let job = Job { layout: work.layout, checks: checks(op, stream), sizes, scale_rows };
        let processors = work.processors.min(stream.info().num_sms);
        // SAFETY: the caller's promise. Both kernels clamp the groups' sizes, and this one checks each micro scale.
        unsafe {
            if hopper::run(stream, job, work.fast, processors)? {
                return Ok(());
            }
            let tiles = (p.matrices() * p.x.lines.div_ceil(SIDE) + p.groups - p.matrices().min(p.groups))
                * p.w.lines.div_ceil(SIDE);
            let grid = Grid::covering(tiles, 1, THREADS).at_most(8 * processors);
            stream.launch_untyped(PRODUCT.with(&[p.x.codes.kind as u32, p.w.codes.kind as u32]), "multiply", grid, &job)
        }
    })
}
