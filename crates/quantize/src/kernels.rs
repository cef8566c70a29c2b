// This crate's kernels, and the header that inference's kernels include.

use fbgemm_codegen::{Catalog, Constant, Kernel, Source, Template, source};

fbgemm_codegen::pack!();

/// Small floats of any layout.
pub static MINIFLOAT: Source = source!("", "minifloat.cuh", [fbgemm_gpu::kernels::PRELUDE]);
static CODEC: Source = source!("", "codec.cuh", [MINIFLOAT, fbgemm_gpu::kernels::RANDOM]);
static LAYOUT: Source = source!("", "layout.cuh", [CODEC, fbgemm_gpu::kernels::FAULTS, fbgemm_gpu::kernels::VECTORS]);

pub static QUANTIZE: Template = Template {
    source: source!(
        "",
        "quantize.cu",
        [source!("encode/", "encode.cuh", [LAYOUT]), source!("decode/", "decode.cuh", [LAYOUT])]
    ),
    entries: &["quantize_groups", "dequantize_groups", "count_padded"],
    constants: &[
        Constant::new("KIND", &[0, 1, 2, 3, 4, 5, 6, 7, 8]),
        Constant::new("TYPE", &[1]),
        Constant { name: "ALIGNED", values: &[1], general: 0 },
    ],
    hopper_only: false,
    pack: PACK,
};

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog { module: "quantize", families: &[&QUANTIZE], common };

/// F32 values in the row-wise formats.
fn common() -> Vec<Kernel> {
    [0, 1, 2, 4].map(|kind| QUANTIZE.with(&[kind, 0, 1])).into()
}
