// This crate's kernels.

use fbgemm_codegen::{Catalog, Source, Template, source};

fbgemm_codegen::pack!();

static BIAS: Source = source!("", "bias.cuh", [fbgemm_gpu::kernels::VECTORS]);

// Neither has variants, so that a group can load them before its ranks start to wait for each other.
pub static ADD_BIAS: Template = Template::new(PACK, source!("nccl/", "add_bias.cu", [BIAS]), &["add_bias"]);

pub static REDUCE: Template = Template {
    source: source!("peers/", "reduce.cu", [BIAS, source!("peers/", "channel.cuh", [fbgemm_gpu::kernels::FAULTS])]),
    entries: &["reduce_over_peers"],
    ..ADD_BIAS
};

/// Every family of this crate.
pub static CATALOG: Catalog = Catalog { module: "genai-comm", families: &[&ADD_BIAS, &REDUCE], common: Vec::new };
