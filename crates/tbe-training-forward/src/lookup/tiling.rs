//! How rows are tiled over lanes. `pool.cuh` explains the terms.

use bytemuck::{Pod, Zeroable};
use fbgemm_codegen::DeviceType;
use fbgemm_core::DType;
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

/// A vector is one load of as many bytes as the table allows, up to 16. The parameters of U8 put its rows on multiples
/// of eight.
fn vector_width(dtype: DType, dim: usize, start: usize) -> u32 {
    let allows = |width| (dim | start).is_multiple_of(width);
    match dtype {
        // A narrower row would be left with too few lanes for their stores to coalesce.
        DType::F8E4M3 if allows(16) && dim >= 64 => 16,
        _ if dtype != DType::F32 && allows(8) => 8,
        _ => 4,
    }
}

/// The words of a [`RowTiling`] for each feature, followed by the feature of each slot.
pub(super) fn tile_rows(plan: &Plan) -> (Vec<u32>, Summary) {
    let mut tilings = Vec::new();
    let mut slot_features = Vec::new();
    let mut vector_widths = 0;
    for (index, feature) in plan.features().iter().enumerate() {
        let dim = feature.table.dim;
        let vector_width = vector_width(plan.table_dtype(), dim, feature.table.start);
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
