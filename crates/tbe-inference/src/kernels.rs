// This crate's kernels.

use fbgemm_codegen::Catalog;

pub static CATALOG: Catalog = Catalog { module: "tbe-inference", families: &[], common: Vec::new };
