//! How rows are spread over lanes. `pool.cuh` explains the terms.

use fbgemm_tbe_common::Plan;

/// What the host needs to know of a plan's table of splits.
pub(super) struct Splits {
    pub(super) slots: usize,
    pub(super) run_lengths: u32,
    /// The table has a `Split` of four words per feature, and from here on the feature of each slot.
    pub(super) slot_features_at: usize,
}

impl Splits {
    pub(super) fn new(plan: &Plan) -> (Vec<u32>, Self) {
        let mut table = Vec::new();
        let mut slot_features = Vec::new();
        let mut run_lengths = 0;
        for (f, feature) in plan.features().iter().enumerate() {
            let dim = feature.table.dim;
            let start = feature.table.start;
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
}
