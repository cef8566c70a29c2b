// This crate's kernels.

use fbgemm_codegen::{Catalog, Constant, FLOAT_TYPES, Kernel, OFF_AND_ON, Source, Template, source};

fbgemm_codegen::pack!();

static LOOKUP: Source = source!(
    "lookup/",
    "lookup.cuh",
    [fbgemm_tbe_common::internal::STREAM, fbgemm_tbe_common::internal::SAVED, fbgemm_gpu::kernels::VECTORS]
);
static POOL_BAGS: Source = source!("lookup/", "pool.cuh", [LOOKUP]);
static GATHER_ROWS: Source = source!("lookup/", "gather.cuh", [LOOKUP]);

/// The first five are those of `lookup.cuh`, and the rest are for pooling alone.
const CONSTANTS: &[Constant] = &[
    Constant::new("TABLE", FLOAT_TYPES),
    Constant::new("OUTPUT", FLOAT_TYPES),
    Constant::new("ALIGNED", OFF_AND_ON),
    Constant::new("ADDRESSED", OFF_AND_ON),
    Constant::new("WEIGHTED", OFF_AND_ON),
    Constant::new("WIDE_INDICES", OFF_AND_ON),
    Constant { name: "RUN_LENGTHS", values: &[4, 8, 4 | 8], general: 4 | 8 },
];

pub static POOL: Template = Template {
    source: source!("lookup/", "pool.cu", [POOL_BAGS]),
    entries: &["tbe_pool"],
    constants: CONSTANTS,
    hopper_only: false,
    pack: PACK,
};

pub static GATHER: Template = Template {
    source: source!("lookup/", "gather.cu", [GATHER_ROWS]),
    entries: &["tbe_gather"],
    constants: CONSTANTS.split_at(5).0,
    hopper_only: false,
    pack: PACK,
};

pub static RECHECK: Template =
    Template::new(PACK, source!("lookup/", "recheck.cu", [POOL_BAGS, GATHER_ROWS]), &["tbe_recheck"]);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog { module: "tbe-training-forward", families: &[&POOL, &GATHER, &RECHECK], common };

/// F32 output from each table type, for widths that are multiples of eight.
fn common() -> Vec<Kernel> {
    let mut kernels = Vec::new();
    for &table in FLOAT_TYPES {
        kernels.push(GATHER.with(&[table, 0, 1, 0, 0]));
        for (weighted, wide_indices) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            kernels.push(POOL.with(&[table, 0, 1, 0, weighted, wide_indices, if table == 0 { 4 } else { 8 }]));
        }
    }
    kernels
}
