//! How a pooled lookup's bags are partitioned over a GPU.
//!
//! A group of lanes takes a few consecutive bags. A feature has a slot for each lane of its groups, and a slot is one
//! warp for each stripe of `warp * min_bags` bags. Only the kernel sees how long each feature's bags are, so it gives a
//! group more of them where they are short: see `pooling.cuh`.

use crate::Pooling;
use crate::batch::Checked;
use fbgemm_codegen::{DeviceType, header};
use fbgemm_core::{Error, Result};
use fbgemm_gpu::driver::Info;
use fbgemm_gpu::grid_stride_blocks;

header!("pooling.cuh", types(BagPartition));

/// The block size of pooled lookups. It is small, since a block stays resident until its longest bags are done.
pub const POOL_THREADS: u32 = 64;
/// That of unpooled ones.
pub const GATHER_THREADS: u32 = 128;

const MAX_BAGS_PER_GROUP: usize = 8;
/// For each group, on average.
const ENOUGH_LOOKUPS: usize = 32;
/// Fewer warps than this per SM leave it idle in the last wave.
const WARPS_PER_SM: usize = 64;

/// A lookup's result does not depend on this.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub struct BagPartition {
    slots: u32,
    stripes: u32,
    min_bags: u32,
    max_bags: u32,
}

impl BagPartition {
    pub fn new(slots: usize, batch: &Checked<'_>, gpu: &Info) -> Result<Self> {
        let warps = slots * (batch.bags / batch.plan.feature_count()) / gpu.warp;
        let max_bags = 1 << (warps / (WARPS_PER_SM * gpu.num_sms)).clamp(1, MAX_BAGS_PER_GROUP).ilog2();
        // One feature's bags may be far longer than the mean, and more of those would outlast the rest of the launch.
        let min_bags: u32 = (max_bags / 2).max(1);
        // Spare groups cost a little, and are of no use where most bags are long enough.
        let is_enough = batch.lookups * min_bags as usize >= ENOUGH_LOOKUPS * batch.bags;
        let max_bags = if is_enough { min_bags } else { max_bags };
        let stripes = batch.batch_size.div_ceil(gpu.warp * min_bags as usize);
        let threads = slots.saturating_mul(batch.ranks).saturating_mul(stripes * gpu.warp);
        // Kernels count warps in 31 bits, and the threads of one feature in 32.
        let feature_threads = batch.plan.max_dim().div_ceil(4) * stripes * gpu.warp;
        let fits = threads / gpu.warp <= i32::MAX as usize && feature_threads <= u32::MAX as usize;
        if !fits && batch.plan.pooling() != Pooling::None {
            let sentence = format_args!(
                "`offsets` give a batch size of {} for {} ranks, which takes \
                 more than 2^31 warps or 2^34 outputs per feature",
                batch.batch_size, batch.ranks
            );
            return Err(Error::bad_argument("offsets", sentence));
        }
        Ok(Self { slots: slots as u32, stripes: stripes as u32, min_bags, max_bags })
    }

    /// The blocks of the pooled or the unpooled kernel, as the plan says.
    pub fn blocks(&self, batch: &Checked<'_>, gpu: &Info) -> usize {
        if batch.plan.pooling() == Pooling::None {
            return grid_stride_blocks(batch.lookups.max(batch.bags / 4), GATHER_THREADS as usize);
        }
        let warps = self.slots as usize * batch.ranks * self.stripes as usize;
        grid_stride_blocks(warps, POOL_THREADS as usize / gpu.warp)
    }
}
