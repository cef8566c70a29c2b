//! Launches `combine.cu`.

use super::Job;
use super::batches::{Batch, CLOSED, ListFault, ListKind, WIDE_BAGS, WIDE_INDICES, describe};
use fbgemm_codegen::{DeviceType, Entry, Kernel};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{FaultSink, Stream};
use fbgemm_segments::{Ints, Operator, ScanKind, cumsum};
use std::ptr::null_mut;

const THREADS: usize = 256;
/// The elements of each list that a block takes.
const TILE: usize = 8 * THREADS;
/// The batches of one launch, which fill the 4 KiB that every GPU allows for parameters.
const BATCHES: usize = 82;

#[derive(Kernel)]
#[kernel(file = "combine.cu", constants(THREADS, TILE, WIDE_INDICES, WIDE_BAGS, CLOSED), types(ListFault))]
#[entry(count_used(CombineParams), threads = THREADS)]
#[entry(combine_lists(CombineParams), threads = THREADS)]
struct CombineKernel;

#[repr(C)]
#[derive(DeviceType)]
struct CombineParams {
    faults: FaultSink,
    job: Job,
    /// If padding moves: the indices that each batch uses, and after the prefix sum those before it, and those of all.
    used: *mut i32,
    /// If a batch has lengths for several blocks: for each batch their sum, and the blocks that have added to it.
    sums: *mut u64,
    all_batches: usize,
    /// This launch has `count` batches from this one on, whose bags end at `end_bag` in the result.
    first_batch: usize,
    count: u32,
    end_bag: u32,
    batches: [Batch; BATCHES],
}

impl CombineParams {
    /// Launches `entry` for every few batches, with the blocks that `blocks_for(bags in the result, batch)` gives each.
    ///
    /// # Safety
    /// What the entry uses must have been set up.
    unsafe fn launch(
        &mut self,
        stream: &Stream<'_>,
        entry: Entry<Self>,
        batches: &[Batch],
        blocks_for: impl Fn(usize, &Batch) -> usize,
    ) -> Result<()> {
        let all_bags = self.job.bag_count as u32;
        let end_bag = |number: usize| batches.get(number + 1).map_or(all_bags, |next| next.first_bag);
        for first in (0..batches.len()).step_by(BATCHES) {
            let mut blocks = 0;
            for (number, slot) in (first..batches.len()).zip(&mut self.batches) {
                *slot = Batch { first_block: blocks as u32, ..batches[number] };
                blocks += blocks_for((end_bag(number) - slot.first_bag) as usize, slot);
                self.count = (number + 1 - first) as u32;
                self.end_bag = end_bag(number);
            }
            self.first_batch = first;
            // SAFETY: the caller's promise.
            unsafe { stream.launch(entry, blocks, self)? };
        }
        Ok(())
    }
}

pub(super) fn run(op: &Operator<'_>, batches: &[Batch], job: &Job) -> Result<()> {
    Stream::run(op, |stream| {
        let has_long_sum = job.kind == ListKind::Lengths && batches.iter().any(|batch| batch.bag_count as usize > TILE);
        let sums = has_long_sum.then(|| op.zeros(DType::I64, &[batches.len(), 2])).transpose()?;
        let mut params = CombineParams {
            faults: stream.fault_sink(op.name, describe, true),
            job: *job,
            used: null_mut(),
            sums: sums.as_ref().map_or(null_mut(), Tensor::data),
            all_batches: batches.len(),
            first_batch: 0,
            count: 0,
            end_bag: 0,
            batches: [batches[0]; BATCHES],
        };
        let starts;
        // A closing offset may come after the last tile of the bags.
        let tiles = |bags: usize, batch: &Batch| (bags + 1).max(batch.index_count as usize).div_ceil(TILE);
        // SAFETY: each batch describes its lists, and the results have room for them all. The first kernel writes a count
        // for each batch, which it clamps to the batch's indices.
        unsafe {
            if job.moves_padding == 1 {
                let used = op.uninit(DType::I32, &[batches.len()])?;
                params.used = used.data();
                params.launch(stream, CombineKernel.count_used(), batches, |_, _| 1)?;
                starts = cumsum(op, &Ints::owned(op, "used", used)?, 1, ScanKind::Complete, &[batches.len() + 1])?;
                params.used = starts.data();
            }
            params.launch(stream, CombineKernel.combine_lists(), batches, tiles)
        }
    })
}
