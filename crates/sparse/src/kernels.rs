// This crate's kernels.

use fbgemm_codegen::{Catalog, Family, Source, source};

fbgemm_codegen::pack!();

const fn family(source: Source, entries: &'static [&'static str]) -> Family {
    Family { source, entries, constants: &[], hopper_only: false, pack: PACK }
}

pub static NUMBERS: Source = source!("", "numbers.cuh", [fbgemm_gpu::kernels::UNITS]);
pub static ROUTE: Source = source!("bucketize/", "route.cuh", [fbgemm_segments::kernels::CHECKS, NUMBERS]);

pub static ADS: Family =
    family(source!("ads/", "ads.cu", [fbgemm_segments::kernels::CHECKS, NUMBERS]), &["reorder_ads"]);

pub static BUCKETIZE: Family = family(
    source!("bucketize/", "bucketize.cu", [ROUTE, fbgemm_segments::kernels::TILES]),
    &["count_buckets", "fill_buckets"],
);

pub static LINEAR: Family = family(
    source!("linear/", "linear.cu", [fbgemm_gpu::kernels::MATRICES, NUMBERS]),
    &["linear_f32", "linear_f16", "linear_bf16"],
);

pub static PERMUTE: Family = family(
    source!("permute/", "permute.cu", [fbgemm_segments::kernels::CHECKS, NUMBERS, fbgemm_gpu::kernels::SCAN]),
    &["total_runs", "invert"],
);

pub static SAMPLING: Family = family(
    source!("sampling/", "sampling.cu", [fbgemm_segments::kernels::CHECKS, NUMBERS, fbgemm_gpu::kernels::RANDOM]),
    &["draw_zipf", "first_of_rows"],
);

pub static SUMS: Family = family(
    source!("sums/", "sums.cu", [fbgemm_segments::kernels::CHECKS, NUMBERS, fbgemm_gpu::kernels::SCAN]),
    &["sum_singles", "sum_integers", "sum_other_floats", "running_floats"],
);

pub static TRANSPOSE: Family = family(
    source!("transpose/", "transpose.cu", [fbgemm_segments::kernels::CHECKS]),
    &["number_rows", "mark_runs", "list_runs"],
);

pub static UNARY: Family =
    family(source!("unary/", "unary.cu", [fbgemm_segments::kernels::CHECKS, NUMBERS]), &["pool_unary", "locate_unary"]);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog {
    module: "sparse",
    families: &[&ADS, &BUCKETIZE, &LINEAR, &PERMUTE, &SAMPLING, &SUMS, &TRANSPOSE, &UNARY],
    common: Vec::new,
};
