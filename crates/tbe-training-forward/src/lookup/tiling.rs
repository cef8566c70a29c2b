//! How rows are tiled over lanes. `pool.cuh` explains the terms.

use bytemuck::{Pod, Zeroable};
use fbgemm_codegen::DeviceType;
use fbgemm_tbe_common::Plan;

/// How one feature's rows are tiled.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable, DeviceType)]
pub(super) struct RowTiling {
    first_slot: u32,
    lanes_log2: u32,
    tiles: u32,
    vector_width: u32,
}

/// What the host needs to know of a plan's tilings.
pub(super) struct Summary {
    pub(super) slots: usize,
    /// Those that occur, or-ed together.
    pub(super) vector_widths: u32,
}

/// The words of a [`RowTiling`] for each feature, followed by the feature of each slot.
pub(super) fn tile_rows(plan: &Plan) -> (Vec<u32>, Summary) {
    let mut tilings = Vec::new();
    let mut slot_features = Vec::new();
    let mut vector_widths = 0;
    for (index, feature) in plan.features().iter().enumerate() {
        let dim = feature.table.dim;
        let start = feature.table.start;
        // A vector is one 16-byte load where the table allows that.
        let vector_width = if plan.table_dtype().size() == 2 && (dim | start).is_multiple_of(8) { 8 } else { 4 };
        let vectors = dim.div_ceil(vector_width as usize);
        let lanes = vectors.next_power_of_two().min(32);
        tilings.push(RowTiling {
            first_slot: slot_features.len() as u32,
            lanes_log2: lanes.ilog2(),
            tiles: vectors.div_ceil(lanes) as u32,
            vector_width,
        });
        slot_features.extend(std::iter::repeat_n(index as u32, vectors.next_multiple_of(lanes)));
        vector_widths |= vector_width;
    }
    let words = [bytemuck::cast_slice(&tilings), &slot_features[..]].concat();
    (words, Summary { slots: slot_features.len(), vector_widths })
}
