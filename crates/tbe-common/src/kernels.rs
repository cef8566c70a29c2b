// This crate's kernels, and the headers that the other TBE crates' kernels include.

use fbgemm_codegen::{Catalog, Source, Template, source};

fbgemm_codegen::pack!();

pub static ROWS: Source = source!("", "rows.cuh", [fbgemm_gpu::kernels::PRELUDE]);
pub static BATCH: Source = source!("batch/", "batch.cuh", [ROWS]);
pub static BOUNDS: Source =
    source!("bounds/", "bounds.cuh", [BATCH, fbgemm_gpu::kernels::FAULTS, fbgemm_gpu::kernels::SCAN]);
pub static STREAM: Source = source!("pool/", "stream.cuh", [BOUNDS]);
pub static SAVED: Source = source!("saved/", "saved.cuh", [fbgemm_gpu::kernels::PRELUDE]);

pub static BOUNDS_CHECK: Template = Template::new(
    PACK,
    source!("bounds/", "bounds_check.cu", [BOUNDS]),
    &["inspect_offsets", "check_indices", "store_offsets"],
);

pub static KEYS: Template =
    Template::new(PACK, source!("saved/", "keys.cu", [BOUNDS, SAVED]), &["start_keys", "make_keys", "append_keys"]);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog { module: "tbe-common", families: &[&BOUNDS_CHECK, &KEYS], common: Vec::new };
