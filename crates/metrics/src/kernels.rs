// This crate's kernels.

use fbgemm_codegen::{Catalog, Family, Source, source};

fbgemm_codegen::pack!();

const fn family(source: Source, entries: &'static [&'static str]) -> Family {
    Family { source, entries, constants: &[], hopper_only: false, pack: PACK }
}

static REALS: Source = source!("", "reals.cuh", [fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::UNITS]);

pub static AUC: Family = family(source!("auc/", "auc.cu", [REALS]), &["trace_curves", "join_curves"]);
pub static CALIBRATION: Family = family(source!("calibration/", "calibration.cu", [REALS]), &["calibrate"]);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog { module: "metrics", families: &[&AUC, &CALIBRATION], common: Vec::new };
