// This crate's kernels.

use fbgemm_codegen::{Catalog, Source, Template, source};

fbgemm_codegen::pack!();

pub static NUMBERS: Source = source!("", "numbers.cuh", [fbgemm_gpu::kernels::UNITS]);
pub static ROUTE: Source = source!("bucketize/", "route.cuh", [fbgemm_segments::kernels::CHECKS, NUMBERS]);

pub static ADS: Template =
    Template::new(PACK, source!("ads/", "ads.cu", [fbgemm_segments::kernels::CHECKS, NUMBERS]), &["reorder_ads"]);

pub static BUCKETIZE: Template = Template::new(
    PACK,
    source!("bucketize/", "bucketize.cu", [ROUTE, fbgemm_segments::kernels::TILES]),
    &["count_buckets", "fill_buckets"],
);

pub static LINEAR: Template = Template::new(
    PACK,
    source!("linear/", "linear.cu", [fbgemm_gpu::kernels::MMA, NUMBERS]),
    &["linear_f32", "linear_f16", "linear_bf16"],
);

pub static PERMUTE: Template = Template::new(
    PACK,
    source!("permute/", "permute.cu", [fbgemm_segments::kernels::CHECKS, NUMBERS, fbgemm_gpu::kernels::SCAN]),
    &["total_runs", "invert"],
);

pub static SAMPLING: Template = Template::new(
    PACK,
    source!("sampling/", "sampling.cu", [fbgemm_segments::kernels::CHECKS, NUMBERS, fbgemm_gpu::kernels::RANDOM]),
    &["draw_zipf", "first_of_rows"],
);

pub static SUMS: Template = Template::new(
    PACK,
    source!("sums/", "sums.cu", [fbgemm_segments::kernels::CHECKS, NUMBERS, fbgemm_gpu::kernels::SCAN]),
    &["sum_singles", "sum_integers", "sum_other_floats", "running_floats"],
);

pub static TRANSPOSE: Template = Template::new(
    PACK,
    source!("transpose/", "transpose.cu", [fbgemm_segments::kernels::CHECKS]),
    &["linearize", "write_results"],
);

pub static UNARY: Template = Template::new(
    PACK,
    source!("unary/", "unary.cu", [fbgemm_segments::kernels::CHECKS, NUMBERS]),
    &["pool_unary", "locate_unary"],
);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog {
    module: "sparse",
    families: &[&ADS, &BUCKETIZE, &LINEAR, &PERMUTE, &SAMPLING, &SUMS, &TRANSPOSE, &UNARY],
    common: Vec::new,
};
