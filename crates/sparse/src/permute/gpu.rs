//! Launches `permute.cu`.

use super::Groups;
use crate::launch::{THREADS, launch};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::Stream;
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{Counters, DeviceInts, Ints, Operator};
use std::ptr::null_mut;

/// The elements that a thread has in flight.
const ITEMS: usize = 8;
const INVERT_ITEMS: usize = 4;
/// An inversion has fewer blocks than this, so that they can be counted in the low bits of its checksum.
const INVERT_BLOCKS: usize = 1 << 12;

#[derive(Kernel)]
#[kernel(file = "permute.cu", constants(THREADS, ITEMS, INVERT_ITEMS, INVERT_BLOCKS))]
#[entry(sum_groups(GroupParams), threads = THREADS)]
#[entry(invert(InvertParams), threads = THREADS)]
struct PermuteKernel;

#[repr(C)]
#[derive(DeviceType)]
struct GroupParams {
    checks: Checks,
    lengths: DeviceInts,
    order: DeviceInts,
    totals: *mut i64,
    gathered: *mut u8,
    count: usize,
    group_len: usize,
    rows: usize,
    /// These many of the `blocks` sum groups, and the others gather them.
    total_blocks: usize,
    blocks: usize,
    /// The threads that sum a group.
    lanes: u32,
}

pub(super) fn sum_groups(op: &Operator<'_>, groups: &Groups<'_>) -> Result<()> {
    let &Groups { count, group_len, rows, .. } = groups;
    let lanes = if group_len > 512 { THREADS } else { (group_len / 4).next_power_of_two().min(32) };
    let total_blocks = count.div_ceil(THREADS / lanes);
    let blocks = total_blocks + (groups.order.len() * group_len).div_ceil(ITEMS * THREADS);
    let params = |checks| GroupParams {
        checks,
        lengths: groups.lengths.device(),
        order: groups.order.device(),
        totals: groups.totals.data(),
        gathered: groups.gathered.data(),
        count,
        group_len,
        rows,
        total_blocks,
        blocks,
        lanes: lanes as u32,
    };
    // SAFETY: the tensors have the sizes that `Groups` gives, and the kernel checks `order` before it follows it.
    unsafe { launch(op, PermuteKernel.sum_groups(), blocks, params) }
}

#[repr(C)]
#[derive(DeviceType)]
struct InvertParams {
    checks: Checks,
    order: DeviceInts,
    inverse: *mut u8,
    /// Zero before and after a launch. One block needs none.
    checksum: *mut u64,
}

pub(super) fn invert(op: &Operator<'_>, order: &Ints<'_>, inverse: &Tensor) -> Result<()> {
    Stream::run(op, |stream| {
        // A block ends by waiting for its stores, so there is one wave of them.
        let most_blocks = (3 * stream.info().num_sms).min(INVERT_BLOCKS - 1);
        let blocks = order.len().div_ceil(INVERT_ITEMS * THREADS).clamp(1, most_blocks);
        let counters = (blocks > 1).then(|| Counters::new(stream, "invert", size_of::<u64>())).transpose()?;
        let checksum = counters.as_ref().map_or(null_mut(), Counters::data);
        let params =
            InvertParams { checks: checks(op, stream), order: order.device(), inverse: inverse.data(), checksum };
        // SAFETY: the tensors are alike, and the kernel checks each element before it follows it. It first waits
        // for the one before it.
        unsafe { stream.launch_pdl(PermuteKernel.invert(), blocks, 0, &params) }
    })
}
