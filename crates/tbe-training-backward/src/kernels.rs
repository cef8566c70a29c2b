// This crate's kernels.

use fbgemm_codegen::{Catalog, Constant, FLOAT_TYPES, Kernel, OFF_AND_ON, Source, Template, source};

fbgemm_codegen::pack!();

static GRADIENT: Source = source!("", "gradient.cuh", [fbgemm_gpu::kernels::PRELUDE]);
static ROW: Source = source!(
    "rules/",
    "row.cuh",
    [fbgemm_gpu::kernels::RANDOM, fbgemm_gpu::kernels::VECTORS, fbgemm_tbe_common::internal::ROWS]
);
static ADAGRAD: Source = source!("rules/", "adagrad.cuh", [ROW]);
static RULES: Source = source!(
    "rules/",
    "rules.cuh",
    [ADAGRAD, source!("rules/", "adam.cuh", [ROW]), source!("rules/", "sgd.cuh", [ROW])]
);
static SHARED: Source = source!(
    "update/",
    "update.cuh",
    [GRADIENT, RULES, fbgemm_gpu::kernels::FAULTS, fbgemm_tbe_common::internal::SAVED]
);

pub static ORDER: Template =
    Template::new(PACK, source!("update/", "order.cu", [fbgemm_tbe_common::internal::SAVED]), &["tbe_tile_keys"]);

pub static UPDATE: Template = Template {
    source: source!(
        "update/",
        "update.cu",
        [source!("update/", "walk.cuh", [SHARED]), source!("update/", "join.cuh", [SHARED])]
    ),
    entries: &["tbe_update", "tbe_join"],
    constants: &[
        Constant::new("TABLE", FLOAT_TYPES),
        Constant::new("GRADIENT_TYPE", FLOAT_TYPES),
        Constant::new("RULE", &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]),
        Constant { name: "PLAIN", values: OFF_AND_ON, general: 0 },
        Constant::new("ALIGNED", OFF_AND_ON),
        Constant::new("ADDRESSED", OFF_AND_ON),
        Constant { name: "SHAPES", values: &[1, 2, 1 | 4], general: 4 },
        Constant { name: "WIDTH", values: &[0, 128], general: 0 },
    ],
    hopper_only: false,
    pack: PACK,
};

pub static SAMPLE_WEIGHTS: Template = Template {
    source: source!(
        "sample_weights/",
        "sample_weights.cu",
        [GRADIENT, fbgemm_gpu::kernels::VECTORS, fbgemm_tbe_common::internal::BOUNDS]
    ),
    entries: &["tbe_sample_weights"],
    constants: &[
        Constant::new("TABLE", FLOAT_TYPES),
        Constant::new("GRADIENT_TYPE", FLOAT_TYPES),
        Constant::new("ADDRESSED", OFF_AND_ON),
    ],
    hopper_only: false,
    pack: PACK,
};

pub static CLIP: Template =
    Template::new(PACK, source!("clip/", "clip.cu", [GRADIENT, fbgemm_gpu::kernels::VECTORS]), &["clip_gradient"]);

pub static DISTINCT: Template =
    Template::new(PACK, source!("sparse/", "distinct.cu", [fbgemm_segments::kernels::RUNS]), &["number_rows"]);

pub static SCHEDULE: Template = Template::new(
    PACK,
    source!("schedule/", "schedule.cu", [ADAGRAD, fbgemm_tbe_common::internal::BOUNDS]),
    &["advance_step", "do_due_work", "mark_averaged", "decay_weights"],
);

/// Every kernel of this crate.
pub static CATALOG: Catalog = Catalog {
    module: "tbe-training-backward",
    families: &[&UPDATE, &ORDER, &SAMPLE_WEIGHTS, &CLIP, &DISTINCT, &SCHEDULE],
    common,
};

/// SGD, row-wise Adagrad and Adam on each table type with F32 gradients, for multiples of four up to 512,
/// and for a width of 128.
fn common() -> Vec<Kernel> {
    let mut kernels = Vec::new();
    for &table in FLOAT_TYPES {
        kernels.push(SAMPLE_WEIGHTS.with(&[table, 0, 0]));
        for rule in [1, 4, 6] {
            kernels.extend([0, 128].map(|width| UPDATE.with(&[table, 0, rule, 1, 1, 0, 1, width])));
        }
    }
    kernels
}
