// This crate's kernels.

use fbgemm_codegen::{Catalog, Source, source};

fbgemm_codegen::pack!();

static LAYOUT: Source = source!("", "layout.cuh", [fbgemm_segments::kernels::CHECKS]);

pub static CATALOG: Catalog = Catalog { module: "genai-attention", families: &[], common: Vec::new };
