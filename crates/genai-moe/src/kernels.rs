// This crate's kernels.

use fbgemm_codegen::{Catalog, Source, Template, source};

fbgemm_codegen::pack!();

static ROWS: Source = source!("", "paired.cuh", [fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::VECTORS]);

pub static BULK: Template = Template {
    hopper_only: true,
    ..Template::new(PACK, source!("", "bulk.cu", [fbgemm_gpu::kernels::TMA, ROWS]), &["move_rows"])
};

pub static REGROUP: Template = Template::new(
    PACK,
    source!(
        "regroup/",
        "regroup.cu",
        [fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::SCAN, fbgemm_gpu::kernels::UNITS]
    ),
    &["find_starts", "regroup_rows"],
);

pub static ROUTE: Template = Template::new(
    PACK,
    source!("route/", "route.cu", [ROWS, fbgemm_gpu::kernels::SCAN]),
    &["pick_experts", "list_picks"],
);

pub static SCATTER: Template = Template::new(
    PACK,
    source!("scatter/", "scatter.cu", [ROWS]),
    &["add_by_search", "key_indices", "add_sorted", "find_padded_sources"],
);

/// Every kernel of this crate.
pub static CATALOG: Catalog =
    Catalog { module: "genai-moe", families: &[&BULK, &REGROUP, &ROUTE, &SCATTER], common: Vec::new };
