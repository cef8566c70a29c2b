// This crate's kernels.

use fbgemm_codegen::{Catalog, Family, Source, source};

fbgemm_codegen::pack!();

const fn family(source: Source, entries: &'static [&'static str]) -> Family {
    Family { source, entries, constants: &[], hopper_only: false, pack: PACK }
}

pub static NUMBERS: Source = source!("", "numbers.cuh", [fbgemm_gpu::kernels::UNITS]);
pub static ROUTE: Source = source!("bucketize/", "route.cuh", [fbgemm_segments::kernels::CHECKS]);

pub static BUCKETIZE: Family = family(
    source!("bucketize/", "bucketize.cu", [ROUTE, fbgemm_segments::kernels::TILES, fbgemm_gpu::kernels::UNITS]),
    &["count_buckets", "fill_buckets"],
);

pub static PERMUTE: Family = family(
    source!("permute/", "permute.cu", [fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::SCAN]),
    &["total_runs", "invert"],
);

pub static SUMS: Family = family(
    source!("sums/", "sums.cu", [NUMBERS, fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::SCAN]),
    &["sum_singles", "sum_integers", "sum_other_floats", "running_floats"],
);

pub static CATALOG: Catalog = Catalog { module: "sparse", families: &[&BUCKETIZE, &PERMUTE, &SUMS], common: Vec::new };
