// This crate's kernels, and the headers that other crates' kernels include.

use fbgemm_codegen::{Catalog, Source, Template, source};

fbgemm_codegen::pack!();

pub static CHECKS: Source = source!("check/", "checks.cuh", [fbgemm_gpu::kernels::FAULTS]);
pub static TILES: Source = source!("copy/", "tiles.cuh", [CHECKS]);

pub static CHECK: Template = Template::new(PACK, source!("check/", "check.cu", [CHECKS]), &["check_list"]);

static PREFIX_SUM: Source = source!("scan/", "prefix_sum.cuh", [CHECKS, fbgemm_gpu::kernels::SCAN]);
pub static RUNS: Source = source!("runs/", "runs.cuh", [fbgemm_gpu::kernels::PRELUDE]);

pub static SCAN: Template = Template::new(PACK, source!("scan/", "scan.cu", [PREFIX_SUM]), &["scan_lists"]);

pub static RANK_RUNS: Template = Template::new(PACK, source!("runs/", "runs.cu", [PREFIX_SUM, RUNS]), &["rank_runs"]);

pub static SEGMENTS: Template = Template::new(
    PACK,
    source!("copy/", "segments.cu", [TILES, fbgemm_gpu::kernels::VECTORS]),
    &["copy_segments_16", "copy_segments_8", "copy_segments_4", "copy_segments_narrow", "number_segments"],
);

pub static ROWS: Template = Template::new(
    PACK,
    source!("rows/", "rows.cu", [CHECKS, fbgemm_gpu::kernels::VECTORS]),
    &["gather_rows", "key_rows", "find_rows", "sum_chunks", "sum_rows"],
);

pub static CATALOG: Catalog =
    Catalog { module: "segments", families: &[&CHECK, &SCAN, &RANK_RUNS, &SEGMENTS, &ROWS], common: Vec::new };
