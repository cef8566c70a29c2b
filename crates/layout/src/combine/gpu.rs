//! Launches `combine.cu`.

use super::parts::{Part, describe};
use fbgemm_core::Result;
use fbgemm_gpu::{FaultSink, Grid, Stream};
use fbgemm_segments::Operator;

#[repr(C)]
struct Params {
    faults: FaultSink,
    parts: *const Part,
    words: usize,
    count: u32,
}

pub(super) fn run(op: &Operator<'_>, parts: &[Part], words: usize) -> Result<()> {
    Stream::run(op, |stream| {
        let faults = stream.fault_sink(op.name, describe, true);
        let table = stream.upload(parts)?;
        let params = Params { faults, parts: table.data(), words, count: parts.len() as u32 };
        let grid = Grid::covering(words, 512, 256);
        // SAFETY: each part describes a list of `count` elements, and its words of a result.
        unsafe { stream.launch_untyped(crate::kernels::COMBINE.general(), "combine_lists", grid, &params) }
    })
}
