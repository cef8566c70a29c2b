//! How the pooled lookup is spread over the GPU. `pool.cuh` explains the terms.

use fbgemm_gpu::driver::Info;
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::batch::Checked;

/// A group that has about this many lookups spends little of its time on starting and finishing.
const LOOKUPS_PER_GROUP: usize = 64;
/// One feature's bags may be far longer than the mean, and more of those would outlast the rest of the launch.
const MAX_BAGS_PER_GROUP: usize = 4;
/// Fewer warps than this per multiprocessor leave it idle at the end.
const WARPS_PER_PROCESSOR: usize = 128;

/// What the host needs to know of a plan's table of splits.
pub(super) struct Splits {
    pub(super) slots: usize,
    pub(super) run_lengths: u32,
    /// The table has a `Split` of four words per feature, and from here on the feature of each slot.
    pub(super) slot_features_at: usize,
}

impl Splits {
    pub(super) fn new(plan: &Plan) -> (Vec<u32>, Self) {
        let (mut table, mut slot_features, mut run_lengths) = (Vec::new(), Vec::new(), 0);
        for (f, feature) in plan.features().iter().enumerate() {
            let (dim, start) = (feature.table.dim, feature.table.start);
            // A run is one 16-byte load where the table allows that.
            let run_length = if plan.table_dtype().size() == 2 && (dim | start).is_multiple_of(8) { 8 } else { 4 };
            let runs = dim.div_ceil(run_length);
            let lanes = runs.next_power_of_two().min(32);
            table.extend(
                [slot_features.len(), lanes.ilog2() as usize, runs.div_ceil(lanes), run_length].map(|n| n as u32),
            );
            slot_features.extend(std::iter::repeat_n(f as u32, runs.next_multiple_of(lanes)));
            run_lengths |= run_length as u32;
        }
        let splits = Self { slots: slot_features.len(), run_lengths, slot_features_at: table.len() };
        table.extend(slot_features);
        (table, splits)
    }

    /// The result does not depend on this, since a bag is always summed by one group.
    pub(super) fn bags_per_group(&self, batch: &Checked<'_>, gpu: &Info) -> usize {
        let for_length = (LOOKUPS_PER_GROUP * batch.bags).div_ceil(batch.lookups.max(1));
        let warps = self.slots * (batch.bags / batch.plan.feature_count()) / gpu.warp;
        let for_parallelism = warps / (WARPS_PER_PROCESSOR * gpu.processors);
        1 << for_length.min(for_parallelism).clamp(1, MAX_BAGS_PER_GROUP).ilog2()
    }
}
