// This crate's kernels.

use fbgemm_codegen::{AT_RUN_TIME, Catalog, Constant, Kernel, Source, Template, source};

fbgemm_codegen::pack!();

static ROW_TYPE: Source = source!("", "row_type.cuh", [fbgemm_gpu::kernels::PRELUDE]);
static LOOKUP: Source = source!(
    "lookup/",
    "lookup.cuh",
    [
        fbgemm_tbe_common::internal::STREAM,
        ROW_TYPE,
        fbgemm_gpu::kernels::EARLY,
        fbgemm_gpu::kernels::VECTORS,
        fbgemm_quantize::internal::MINIFLOAT
    ]
);
static POOL_BAGS: Source = source!("lookup/", "pool.cuh", [LOOKUP]);
static GATHER_ROWS: Source = source!("lookup/", "gather.cuh", [LOOKUP]);

/// The first five are those of `lookup.cuh`, and the rest are for pooling alone.
const CONSTANTS: &[Constant] = &[
    Constant::new("TYPE", &[0, 1, 2, 3, 4, 5, 6]),
    Constant::new("OUTPUT", &[1]),
    Constant::new("ALIGNED", &[3]),
    Constant::new("ADDRESSED", &[0]),
    Constant::new("WEIGHTED", &[1]),
    Constant::new("WIDE_INDICES", &[0]),
    Constant { name: "SHARING", values: &[0, 1], general: 1 },
];

pub static POOL: Template = Template {
    constants: CONSTANTS,
    ..Template::new(PACK, source!("lookup/", "pool.cu", [POOL_BAGS]), &["quantized_pool"])
};
pub static GATHER: Template = Template {
    constants: CONSTANTS.split_at(5).0,
    ..Template::new(PACK, source!("lookup/", "gather.cu", [GATHER_ROWS]), &["quantized_gather"])
};
pub static RECHECK: Template =
    Template::new(PACK, source!("lookup/", "recheck.cu", [POOL_BAGS, GATHER_ROWS]), &["quantized_recheck"]);
pub static REMAP: Template = Template::new(
    PACK,
    source!(
        "remap/",
        "remap.cu",
        [fbgemm_tbe_common::internal::BOUNDS, fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::RANDOM]
    ),
    &["remap_lookups", "remap_rows"],
);
pub static UPDATE: Template = Template::new(
    PACK,
    source!("update/", "update.cu", [ROW_TYPE, fbgemm_segments::kernels::CHECKS]),
    &["place_rows", "update_described"],
);

/// Every kernel of this crate.
pub static CATALOG: Catalog =
    Catalog { module: "tbe-inference", families: &[&POOL, &GATHER, &RECHECK, &REMAP, &UPDATE], common };

/// Aligned rows of 8 and 4 bits, with any output, weights and indices.
fn common() -> Vec<Kernel> {
    [4, 5].map(|row_type| POOL.with(&[row_type, AT_RUN_TIME, 3, 0, AT_RUN_TIME, AT_RUN_TIME, 1])).into()
}
