// This crate's kernels, and the headers that all modules' kernels share.

use fbgemm_codegen::{Catalog, Constant, Source, Template, source};

fbgemm_codegen::pack!();

pub static PRELUDE: Source = source!(
    "prelude/",
    "prelude.cuh",
    [source!("prelude/", "platform_cuda.cuh", []), source!("prelude/", "platform_hip.cuh", [])]
);
pub static EARLY: Source = source!("prelude/", "pdl.cuh", [PRELUDE]);
pub static FAULTS: Source = source!("prelude/", "faults.cuh", [PRELUDE]);
static HOPPER: Source = source!("prelude/", "hopper.cuh", [EARLY, VECTORS]);
pub static MMA: Source = source!("prelude/", "mma.cuh", [source!("prelude/", "cp_async.cuh", [VECTORS])]);
pub static RANDOM: Source = source!("prelude/", "random.cuh", [PRELUDE]);
pub static SCAN: Source = source!("prelude/", "scan.cuh", [PRELUDE]);
pub static TMA: Source = source!("prelude/", "tma.cuh", [source!("prelude/", "mbarrier.cuh", [HOPPER])]);
pub static UNITS: Source = source!("prelude/", "units.cuh", [PRELUDE]);
pub static VECTORS: Source = source!("prelude/", "vectors.cuh", [PRELUDE]);
pub static WGMMA: Source = source!("prelude/", "wgmma.cuh", [HOPPER]);

pub static COPY: Template =
    Template::new(PACK, source!("copy/", "copy.cu", [PRELUDE]), &["pack_strided", "write_words"]);

pub static SORT: Template = Template {
    source: source!("sort/", "sort.cu", [SCAN]),
    entries: &["sort_pairs"],
    constants: &[Constant { name: "WIDE_KEYS", values: &[0, 1], general: 1 }],
    hopper_only: false,
    pack: PACK,
};

pub static CATALOG: Catalog = Catalog { module: "gpu", families: &[&COPY, &SORT], common: || vec![SORT.with(&[0])] };
