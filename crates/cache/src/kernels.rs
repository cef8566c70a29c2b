// This crate's kernels.

use fbgemm_codegen::{Catalog, Source, Template, source};

fbgemm_codegen::pack!();

static LINES: Source = source!("lines/", "lines.cuh", [fbgemm_gpu::kernels::RANDOM, fbgemm_gpu::kernels::UNITS]);

pub static POPULATE: Template = Template::new(
    PACK,
    source!("lines/", "populate.cu", [source!("lines/", "sweep.cuh", [LINES]), fbgemm_gpu::kernels::SCAN]),
    &["cache_start", "cache_probe", "cache_choose", "cache_list", "cache_sweep"],
);

pub static LEASE: Template = Template::new(
    PACK,
    source!("lines/", "lease.cu", [LINES]),
    &["cache_keys", "cache_addresses", "cache_commit", "cache_refresh", "cache_release", "cache_flush", "cache_clear"],
);

pub static LXU: Template = Template::new(
    PACK,
    source!("lxu/", "lxu.cu", [LINES, fbgemm_segments::kernels::CHECKS, fbgemm_segments::kernels::RUNS]),
    &[
        "lxu_linearize",
        "lxu_lookup",
        "lxu_unlock",
        "lxu_merge",
        "lxu_reset",
        "unique_start",
        "unique_gather",
        "fill_shared",
    ],
);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog { module: "cache", families: &[&POPULATE, &LEASE, &LXU], common: Vec::new };
