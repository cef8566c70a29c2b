//! Launches `combine.cu`.

use super::parts::{ListFault, ListKind, Part, describe};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::Result;
use fbgemm_gpu::{FaultSink, Stream, grid_stride_blocks};
use fbgemm_segments::Operator;

const THREADS: u32 = 256;

#[derive(Kernel)]
#[kernel(file = "combine.cu", constants(THREADS), types(ListKind, ListFault))]
#[entry(combine_lists(CombineParams), threads = THREADS)]
struct CombineKernel;

#[repr(C)]
#[derive(DeviceType)]
struct CombineParams {
    faults: FaultSink,
    parts: *const Part,
    words: usize,
    count: u32,
}

pub(super) fn run(op: &Operator<'_>, parts: &[Part], words: usize) -> Result<()> {
    Stream::run(op, |stream| {
        let faults = stream.fault_sink(op.name, describe, true);
        let table = stream.upload(parts)?;
        let params = CombineParams { faults, parts: table.data(), words, count: parts.len() as u32 };
        let blocks = grid_stride_blocks(words, 2 * THREADS as usize);
        // SAFETY: each part describes a list of `count` elements, and its words of a result.
        unsafe { stream.launch(CombineKernel.combine_lists(), blocks, &params) }
    })
}
