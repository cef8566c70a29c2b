// This crate's kernels.

use fbgemm_codegen::Catalog;

pub static CATALOG: Catalog = Catalog { module: "jagged", families: &[], common: Vec::new };
