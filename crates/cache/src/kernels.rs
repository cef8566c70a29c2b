// This crate's kernels.

use fbgemm_codegen::{Catalog, Family, Source, source};

fbgemm_codegen::pack!();

static LINES: Source = source!("lines/", "lines.cuh", [fbgemm_gpu::kernels::RANDOM, fbgemm_gpu::kernels::UNITS]);

pub static POPULATE: Family = Family {
    source: source!("lines/", "populate.cu", [source!("lines/", "sweep.cuh", [LINES]), fbgemm_gpu::kernels::SCAN]),
    entries: &["cache_start", "cache_probe", "cache_choose", "cache_list", "cache_sweep"],
    constants: &[],
    hopper_only: false,
    pack: PACK,
};

pub static LEASE: Family = Family {
    source: source!("lines/", "lease.cu", [LINES, fbgemm_tbe_common::internal::BOUNDS]),
    entries: &[
        "cache_keys",
        "cache_addresses",
        "cache_commit",
        "cache_refresh",
        "cache_release",
        "cache_flush",
        "cache_clear",
    ],
    constants: &[],
    hopper_only: false,
    pack: PACK,
};

pub static LXU: Family = Family {
    source: source!("lxu/", "lxu.cu", [LINES, fbgemm_segments::kernels::CHECKS]),
    entries: &[
        "lxu_linearize",
        "lxu_lookup",
        "lxu_unlock",
        "lxu_merge",
        "lxu_reset",
        "unique_start",
        "unique_mark",
        "unique_gather",
        "fill_shared",
    ],
    constants: &[],
    hopper_only: false,
    pack: PACK,
};

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog { module: "cache", families: &[&POPULATE, &LEASE, &LXU], common: Vec::new };
