// This crate's kernels.

use fbgemm_codegen::{Catalog, Template, source};

fbgemm_codegen::pack!();

pub static HASHING: Template = Template::new(
    PACK,
    source!("hashing/", "hashing.cu", [fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::RANDOM]),
    &["hash_ids", "zch_find", "zch_bid", "zch_settle", "zch_last_rounds", "zch_finish"],
);

pub static PRUNING: Template = Template::new(
    PACK,
    source!("in_training/", "pruning.cu", [fbgemm_segments::kernels::CHECKS, fbgemm_segments::kernels::RUNS]),
    &[
        "init_addresses",
        "remap_feature",
        "count_runs",
        "sample_utilities",
        "mark_rows",
        "free_rows",
        "give_rows",
        "mark_kept",
        "number_kept",
    ],
);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog { module: "pruning", families: &[&HASHING, &PRUNING], common: Vec::new };
