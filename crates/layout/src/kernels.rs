// This crate's kernels.

use fbgemm_codegen::{Catalog, Constant, Template, source};

fbgemm_codegen::pack!();

pub static COLUMNS: Template = Template {
    source: source!("columns/", "columns.cu", [fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::UNITS]),
    entries: &["copy_columns"],
    constants: &[Constant::new("ELEMENT_BYTES", &[2, 4]), Constant::new("VECTOR_BYTES", &[16])],
    hopper_only: false,
    pack: PACK,
};

pub static RECAT: Template = Template::new(
    PACK,
    source!("recat/", "recat.cu", [fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::UNITS]),
    &["recat_columns"],
);

pub static COMBINE: Template = Template::new(
    PACK,
    source!("combine/", "combine.cu", [fbgemm_gpu::kernels::FAULTS, fbgemm_gpu::kernels::SCAN]),
    &["combine_lists"],
);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog {
    module: "layout",
    families: &[&COLUMNS, &RECAT, &COMBINE],
    common: || vec![COLUMNS.with(&[2, 16]), COLUMNS.with(&[4, 16])],
};
