// This crate's kernels.

use fbgemm_codegen::{Catalog, Constant, Source, Template, source};

fbgemm_codegen::pack!();

/// Conversions to and from the narrow number formats.
pub static FORMATS: Source =
    source!("", "formats.cuh", [fbgemm_quantize::internal::MINIFLOAT, fbgemm_gpu::kernels::VECTORS]);
static JOB: Source = source!("product/", "product.cuh", [fbgemm_segments::kernels::CHECKS, FORMATS]);
static PIPELINE: Source =
    source!("product/", "pipeline.cuh", [JOB, fbgemm_gpu::kernels::TMA, fbgemm_gpu::kernels::WGMMA]);

static SUMS: Source = source!(
    "product/",
    "sums.cuh",
    [source!("product/", "loads.cuh", [PIPELINE]), source!("product/", "unpack.cuh", [PIPELINE])]
);

pub static PRODUCT: Template = Template {
    source: source!("product/", "product.cu", [JOB, fbgemm_gpu::kernels::MMA]),
    entries: &["multiply"],
    constants: &[Constant::new("X_TYPE", &[2]), Constant::new("W_TYPE", &[16])],
    hopper_only: false,
    pack: PACK,
};

/// No variant serves for another: where the wanted one is missing, the portable kernel runs.
pub static PRODUCT_HOPPER: Template = Template {
    source: source!("product/", "product_hopper.cu", [SUMS]),
    entries: &["multiply_on_hopper"],
    constants: &[
        Constant { name: "FORM", values: &[18, 58, 82, 106], general: 10 },
        Constant { name: "TOKENS", values: &[16], general: 256 },
        Constant { name: "CLUSTER", values: &[2], general: 2 },
        Constant { name: "SPLIT", values: &[1], general: 0 },
        Constant { name: "SCALE_TYPE", values: &[2], general: 2 },
    ],
    hopper_only: true,
    pack: PACK,
};

pub static QUANTIZE: Template = Template {
    source: source!(
        "quantize/",
        "quantize.cu",
        [
            fbgemm_gpu::kernels::RANDOM,
            source!("quantize/", "rule.cuh", [FORMATS]),
            source!("quantize/", "source.cuh", [fbgemm_segments::kernels::CHECKS, FORMATS])
        ]
    ),
    entries: &["quantize_stretches"],
    constants: &[
        Constant::new("STEP", &[0, 1]),
        Constant::new("TYPE", &[2]),
        Constant::new("RULE", &[1]),
        Constant::new("CODE_TYPE", &[10]),
        Constant::new("STORED_TYPE", &[10]),
        Constant::new("RANDOM", &[0]),
        Constant { name: "ALIGNED", values: &[1], general: 0 },
        Constant { name: "QUICK", values: &[1], general: 0 },
    ],
    hopper_only: false,
    pack: PACK,
};

pub static RESCALE: Template = Template {
    source: source!("rescale/", "rescale.cu", [FORMATS]),
    entries: &["rescale"],
    constants: &[Constant::new("TYPE", &[10])],
    hopper_only: false,
    pack: PACK,
};

pub static SHUFFLE: Template = Template::new(PACK, source!("shuffle/", "shuffle.cu", [FORMATS]), &["rearrange"]);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog {
    module: "genai-quantize",
    families: &[&PRODUCT, &PRODUCT_HOPPER, &QUANTIZE, &RESCALE, &SHUFFLE],
    common: Vec::new,
};
