// This crate's kernels.

use fbgemm_codegen::{Catalog, Source, Template, source};

fbgemm_codegen::pack!();

static REALS: Source = source!("", "reals.cuh", [fbgemm_segments::kernels::CHECKS, fbgemm_gpu::kernels::UNITS]);

pub static AUC: Template = Template::new(PACK, source!("auc/", "auc.cu", [REALS]), &["auc_partial", "auc_reduce"]);
pub static CALIBRATION: Template =
    Template::new(PACK, source!("calibration/", "calibration.cu", [REALS]), &["calibrate"]);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog { module: "metrics", families: &[&AUC, &CALIBRATION], common: Vec::new };
