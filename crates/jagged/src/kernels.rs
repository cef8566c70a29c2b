// This crate's kernels.

use fbgemm_codegen::{Catalog, Constant, FLOAT_TYPES, Kernel, OFF_AND_ON, Source, Template, source};

fbgemm_codegen::pack!();

static OFFSETS: Source =
    source!("offsets/", "offsets.cuh", [fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::UNITS]);

pub static PADDING: Template = Template {
    source: source!("padding/", "padding.cu", [OFFSETS]),
    entries: &["jagged_pad", "jagged_unpad"],
    constants: &[
        Constant::new("VECTOR_BYTES", &[16]),
        Constant::new("OPERATION", &[0, 1, 3]),
        Constant::new("TYPE", &[1]),
    ],
    hopper_only: false,
    pack: PACK,
};

pub static SOFTMAX: Template = Template {
    source: source!("softmax/", "softmax.cu", [OFFSETS, fbgemm_gpu::kernels::VECTORS]),
    entries: &["jagged_softmax"],
    constants: &[
        Constant::new("TYPE", &[0, 2]),
        Constant::new("BACKWARD", OFF_AND_ON),
        Constant { name: "VECTORIZED", values: &[1], general: 0 },
    ],
    hopper_only: false,
    pack: PACK,
};

static OPERANDS: Source = source!("bmm/", "operands.cuh", [OFFSETS]);

pub static SMALL_PRODUCTS: Template = Template {
    constants: &[Constant::new("TYPE", FLOAT_TYPES)],
    ..Template::new(PACK, source!("bmm/", "small_bmm.cu", [OPERANDS, fbgemm_gpu::kernels::VECTORS]), &["small_bmm"])
};

pub static PRODUCTS: Template = Template {
    source: source!("bmm/", "tiled_bmm.cu", [fbgemm_gpu::kernels::MMA, OPERANDS]),
    entries: &["tiled_bmm"],
    constants: &[
        Constant::new("TYPE", FLOAT_TYPES),
        Constant::new("A_MN_MAJOR", &[0]),
        Constant::new("B_MN_MAJOR", &[1]),
    ],
    hopper_only: false,
    pack: PACK,
};

pub static LISTS: Template = Template::new(
    PACK,
    source!("lists/", "lists.cu", [fbgemm_segments::kernels::CHECKS]),
    &[
        "indices_for_all_keys",
        "starts_of_ends",
        "slices",
        "flags_of_mask",
        "kept_rows",
        "source_mask",
        "weights_and_ones",
    ],
);

pub static UNIQUE: Template = Template::new(
    PACK,
    source!("unique/", "unique.cu", [fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::SCAN]),
    &["find_id_ranges", "hash_sizes", "make_keys", "scatter_unique"],
);

/// Every kernel of this crate.
pub static CATALOG: Catalog =
    Catalog { module: "jagged", families: &[&PADDING, &SOFTMAX, &PRODUCTS, &SMALL_PRODUCTS, &LISTS, &UNIQUE], common };

/// Padding of wide rows and of ids.
fn common() -> Vec<Kernel> {
    vec![PADDING.with(&[16, 0, 0]), PADDING.with(&[8, 0, 0])]
}
