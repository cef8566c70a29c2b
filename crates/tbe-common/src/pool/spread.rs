//! How a lookup is spread over a GPU.
//!
//! A group of lanes takes a few consecutive bags. A feature has a slot for each lane of its groups, and a slot is one
//! warp for each stripe of `warp * fewest_bags` bags. Only the kernel sees how long each feature's bags are, so it
//! gives a group more of them where they are short: see `stream.cuh`.

use crate::Pooling;
use crate::batch::Checked;
use fbgemm_core::{Error, Result};
use fbgemm_gpu::Grid;
use fbgemm_gpu::driver::Info;

const POOL_THREADS: u32 = 64;
const GATHER_THREADS: u32 = 128;
const MAX_BAGS_PER_GROUP: usize = 8;
/// For each group, on average.
const ENOUGH_LOOKUPS: usize = 32;
/// Fewer warps than this per multiprocessor leave it idle at the end.
const WARPS_PER_PROCESSOR: usize = 64;

/// The result does not depend on this.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Spread {
    slots: u32,
    stripes: u32,
    fewest_bags: u32,
    most_bags: u32,
}

impl Spread {
    pub fn new(slots: usize, batch: &Checked<'_>, gpu: &Info) -> Result<Self> {
        let warps = slots * (batch.bags / batch.plan.feature_count()) / gpu.warp;
        let most_bags = 1 << (warps / (WARPS_PER_PROCESSOR * gpu.num_sms)).clamp(1, MAX_BAGS_PER_GROUP).ilog2();
        // One feature's bags may be far longer than the mean, and more of those would outlast the rest of the launch.
        let fewest_bags: u32 = (most_bags / 2).max(1);
        // Spare groups cost a little, and are of no use where most bags are long enough.
        let is_enough = batch.lookups * fewest_bags as usize >= ENOUGH_LOOKUPS * batch.bags;
        let most_bags = if is_enough { fewest_bags } else { most_bags };
        let stripes = batch.batch_size.div_ceil(gpu.warp * fewest_bags as usize);
        let threads = slots.saturating_mul(batch.ranks).saturating_mul(stripes * gpu.warp);
        // Kernels count warps in 31 bits, and the threads of one feature in 32.
        let of_feature = batch.plan.max_dim().div_ceil(4) * stripes * gpu.warp;
        if batch.plan.pooling() != Pooling::None
            && (threads / gpu.warp > i32::MAX as usize || of_feature > u32::MAX as usize)
        {
            let found = format_args!("{} for {} ranks", batch.batch_size, batch.ranks);
            return Err(Error::invalid(
                "batch size",
                "small enough for 2^31 warps, and 2^34 outputs per feature",
                found,
            ));
        }
        Ok(Self { slots: slots as u32, stripes: stripes as u32, fewest_bags, most_bags })
    }

    /// The grid of the pooled or the unpooled kernel, as the plan says.
    pub fn grid(&self, batch: &Checked<'_>, gpu: &Info) -> Grid {
        if batch.plan.pooling() == Pooling::None {
            return Grid::covering(batch.lookups.max(batch.bags / 4), GATHER_THREADS as usize, GATHER_THREADS);
        }
        let warps = self.slots as usize * batch.ranks * self.stripes as usize;
        Grid::covering(warps, POOL_THREADS as usize / gpu.warp, POOL_THREADS)
    }
}
