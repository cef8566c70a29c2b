//! Launches `permute.cu`.

use super::Groups;
use crate::launch::{THREADS, launch};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Result, Tensor};
use fbgemm_segments::check::gpu::Checks;
use fbgemm_segments::{DeviceInts, Ints, Operator};

/// The elements that a thread has in flight.
const ITEMS: usize = 8;

#[derive(Kernel)]
#[kernel(file = "permute.cu", constants(THREADS, ITEMS))]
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
    write: u32,
    verify: u32,
}

pub(super) fn invert(op: &Operator<'_>, order: &Ints<'_>, inverse: &Tensor) -> Result<()> {
    let both = |checks| InvertParams { checks, order: order.device(), inverse: inverse.data(), write: 1, verify: 1 };
    let blocks = order.len().div_ceil(THREADS);
    // SAFETY: the tensors are alike, and the kernel checks each element before it follows it.
    unsafe {
        if blocks <= ITEMS {
            return launch(op, PermuteKernel.invert(), 1, both);
        }
        launch(op, PermuteKernel.invert(), blocks, |checks| InvertParams { verify: 0, ..both(checks) })?;
        launch(op, PermuteKernel.invert(), blocks, |checks| InvertParams { write: 0, ..both(checks) })
    }
}
