// This crate's kernels.

use fbgemm_codegen::{Catalog, Constant, OFF_AND_ON, Source, Template, source};

fbgemm_codegen::pack!();

static LAYOUT: Source = source!("", "layout.cuh", [fbgemm_segments::kernels::CHECKS]);

static TILES: Source =
    source!("attend/", "tiles.cuh", [LAYOUT, source!("attend/", "half2.cuh", [fbgemm_gpu::kernels::MMA])]);

pub static ATTEND: Template = Template {
    source: source!(
        "attend/",
        "attend.cu",
        [
            fbgemm_gpu::kernels::EARLY,
            fbgemm_gpu::kernels::SCAN,
            source!("attend/", "softmax.cuh", [source!("attend/", "merge.cuh", [TILES])])
        ]
    ),
    entries: &["attend"],
    constants: &[
        Constant { name: "HEAD_TILES", values: &[1], general: 2 },
        Constant::new("FORMAT", &[0, 1, 2]),
        Constant::new("HEAD_DIM", &[128]),
        Constant::new("GROUPS", &[1]),
        Constant::new("SEPARATE_SCALES", OFF_AND_ON),
        Constant::new("PAGED", OFF_AND_ON),
    ],
    hopper_only: false,
    pack: PACK,
};

static STORE: Source =
    source!("", "writer.cuh", [fbgemm_genai_quantize::internal::FORMATS, source!("", "places.cuh", [LAYOUT])]);

pub static APPEND: Template = Template::new(PACK, source!("append/", "append.cu", [STORE]), &["append_tokens"]);

pub static DEQUANTIZE: Template = Template::new(
    PACK,
    source!("dequantize/", "dequantize.cu", [fbgemm_genai_quantize::internal::FORMATS, LAYOUT]),
    &["dequantize_cache"],
);

pub static PER_HEAD: Template =
    Template::new(PACK, source!("per_head/", "per_head.cu", [STORE]), &["find_scales", "encode_heads"]);

/// This crate's families.
pub static CATALOG: Catalog = Catalog {
    module: "genai-attention",
    families: &[&APPEND, &ATTEND, &DEQUANTIZE, &PER_HEAD],
    common: || [[0, 0], [1, 1], [2, 1]].map(|[format, groups]| ATTEND.with(&[1, format, 128, groups, 0, 0])).into(),
};
