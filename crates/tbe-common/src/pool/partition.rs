//! How a pooled lookup is partitioned over a GPU. `partition.cuh` explains the terms.

use crate::Pooling;
use crate::batch::Checked;
use fbgemm_codegen::{DeviceType, header};
use fbgemm_gpu::driver::Info;
use fbgemm_gpu::grid_stride_blocks;
use std::ops::RangeInclusive;

header!("partition.cuh", types(BagPartition), constants(POOL_THREADS));
header!("pooling.cuh");

/// The block size of pooled lookups.
pub const POOL_THREADS: u32 = 128;
/// That of unpooled ones.
pub const GATHER_THREADS: u32 = 128;

/// The lookups plus bags of a group with the mean number of lanes. With less, starting and finishing take most of its
/// time. With more, the last blocks leave the GPU idle for long.
const SHARE: RangeInclusive<usize> = 16..=128;
/// Within that range, the grid fills the GPU this many times, with this many threads on each SM.
const WAVES: usize = 4;
const THREADS_PER_SM: usize = 1024;
/// The work of the last half wave goes to this many times the blocks.
const TAPER: usize = 4;
/// A bag is cut only after a multiple of this many lookups.
const CUT_STEP: u32 = 8;

/// The least lookups plus bags that repay an even variant.
const EVEN_WORK: usize = 1 << 16;
/// Its longest bags, if they fill the GPU.
const EVEN_LENGTH: usize = 64;
/// A group of an even variant takes bags until it has this many lookups, or this many bags.
const EVEN_SHARE: usize = 32;
const EVEN_BAGS: usize = 8;

/// The lanes that the features' rows take. The order of a sum depends on these numbers, so they must not depend on how
/// tables are held or described.
#[derive(Clone, Copy)]
pub struct RowLanes {
    /// About those of all features together.
    pub total: usize,
    /// Those of each, if all have one dim and one type.
    pub common: Option<usize>,
}

/// All zeros, unless an even variant can take the batch.
#[repr(C)]
#[derive(Clone, Copy, Default, DeviceType)]
struct EvenPartition {
    threads: u32,
    lanes: u32,
    groups_per_feature: u32,
    bags_per_group: u32,
}

impl EvenPartition {
    /// `resident` threads fill the GPU.
    fn new(lanes: usize, batch: &Checked<'_>, resident: usize) -> Option<Self> {
        let length = batch.lookups.checked_div(batch.bags)?;
        let longest = if batch.bags * lanes >= resident { EVEN_LENGTH } else { *SHARE.start() };
        let is_even = batch.segments.is_empty() && length * batch.bags == batch.lookups && length <= longest;
        if !is_even || batch.lookups + batch.bags < EVEN_WORK {
            return None;
        }
        let wanted = EVEN_SHARE.div_ceil(length.max(1)).min(EVEN_BAGS);
        let bags_per_group = wanted.min(batch.bags * lanes / (2 * resident)).max(1);
        let groups_per_feature = batch.batch_size.div_ceil(bags_per_group);
        let threads = i32::try_from(batch.plan.feature_count() * groups_per_feature * lanes).ok()?;
        Some(Self {
            threads: threads as u32,
            lanes: lanes as u32,
            groups_per_feature: groups_per_feature as u32,
            bags_per_group: bags_per_group as u32,
        })
    }
}

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub struct BagPartition {
    even: EvenPartition,
    /// A power of two.
    cut_step: u32,
    blocks: u32,
    /// The blocks for 2^32 lookups and bags.
    block_rate: u32,
    /// The least work of a group, even if that leaves blocks without a run.
    min_share: u32,
    /// The work from here on gets blocks at this rate as well.
    late_from: u32,
    late_rate: u32,
}

impl BagPartition {
    pub fn new(lanes: RowLanes, batch: &Checked<'_>, gpu: &Info) -> Self {
        let features = batch.plan.feature_count();
        let total_lanes = lanes.total.max(features);
        let resident = THREADS_PER_SM * gpu.num_sms;
        let work = batch.lookups + batch.bags;
        let share = (work * total_lanes / features / (WAVES * resident)).clamp(*SHARE.start(), *SHARE.end());
        // That leaves a block at least two lookups or bags, so that blocks are counted in 32 bits.
        let max_rate = (1 << 31) / TAPER;
        let block_rate = ((total_lanes << 32) / (features * POOL_THREADS as usize * share)).min(max_rate);
        // Tapering would only add blocks to a grid whose shares are already the smallest.
        let late_work =
            if share > *SHARE.start() { work.min(resident / 2 * share * features / total_lanes) } else { 0 };
        let late_rate = (TAPER - 1) * block_rate;
        let blocks = ((work * block_rate + late_work * late_rate) >> 32) + features * batch.ranks;
        let even = lanes.common.and_then(|lanes| EvenPartition::new(lanes, batch, resident));
        Self {
            even: even.unwrap_or_default(),
            // The other variants must give the bits of an even one.
            cut_step: if even.is_some() { 1 << 31 } else { CUT_STEP },
            blocks: blocks as u32,
            block_rate: block_rate as u32,
            min_share: (share / TAPER * 3 / 4).max(SHARE.start() / 2) as u32,
            late_from: (work - late_work) as u32,
            late_rate: late_rate as u32,
        }
    }

    /// Whether to choose an even variant.
    pub fn is_even(&self) -> bool {
        self.even.threads > 0
    }

    /// The blocks of the pooled or the unpooled kernel, as the plan says.
    pub fn blocks(&self, batch: &Checked<'_>) -> usize {
        if batch.plan.pooling() == Pooling::None {
            return grid_stride_blocks(batch.lookups.max(batch.bags / 4), GATHER_THREADS as usize);
        }
        if self.is_even() {
            return grid_stride_blocks(self.even.threads as usize, POOL_THREADS as usize);
        }
        grid_stride_blocks(self.blocks as usize, 1)
    }
}
