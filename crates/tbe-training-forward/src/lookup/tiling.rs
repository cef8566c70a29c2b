//! How rows are tiled over lanes. `partition.cuh` in fbgemm-tbe-common explains the terms.

use bytemuck::{Pod, Zeroable};
use fbgemm_codegen::DeviceType;
use fbgemm_core::DType;
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::TableLayout;
use fbgemm_tbe_common::internal::pool::RowLanes;

/// How one feature's rows are tiled.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable, DeviceType)]
pub(super) struct RowTiling {
    /// Those of a row whose table is well aligned.
    vectors: u32,
    /// How many loads each of those takes here.
    parts: u32,
    /// The columns of such a load.
    vector_width: u32,
}

/// What the host needs to know of a plan's tilings.
pub(super) struct Summary {
    pub(super) lanes: RowLanes,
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

/// Those of the features.
pub(super) fn tile_rows(plan: &Plan) -> (Vec<RowTiling>, Summary) {
    let tile = |table: &TableLayout| {
        let widest = vector_width(plan.table_dtype(), table.dim, 0);
        let vector_width = vector_width(plan.table_dtype(), table.dim, table.start);
        RowTiling { vectors: (table.dim as u32).div_ceil(widest), parts: widest / vector_width, vector_width }
    };
    let tilings: Vec<_> = plan.features().iter().map(|feature| tile(&feature.table)).collect();
    let total = tilings.iter().map(|tiling| tiling.vectors as usize).sum();
    // Tables of one dim all start on a multiple of that.
    let has_one_dim = plan.tables().iter().all(|table| table.dim == plan.max_dim());
    let lanes = RowLanes { total, common: has_one_dim.then_some(tilings[0].vectors as usize) };
    let vector_widths = tilings.iter().fold(0, |widths, tiling| widths | tiling.vector_width);
    (tilings, Summary { lanes, vector_widths })
}
