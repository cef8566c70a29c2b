//! What a training module keeps in the library.

use super::json::{Float, Reply, runtime_error, value_error};
use super::owners::Kept;
use crate::ops::tbe_training::description::{Description, STEPS, find};
use fbgemm::DType;
use fbgemm::tbe::{Optimizer, Plan, PlanBuilder, Pooling};
use fbgemm_core::internal::random::mix;
use fbgemm_tbe_common::internal::Placement;
use fbgemm_tbe_common::internal::saved::Layout;
use fbgemm_tbe_training::{Extent, Hyper};
use serde::Serialize;

fn parse_plan(description: &str) -> Reply<Plan> {
    serde_json::from_str::<PlanBuilder>(description).map_err(value_error)?.build().map_err(value_error)
}

fn parse_optimizer(description: &str) -> Reply<Optimizer> {
    let optimizer: Optimizer = serde_json::from_str(description).map_err(value_error)?;
    optimizer.check().map(|()| optimizer).map_err(value_error)
}

/// Raises `ValueError` unless the JSON describes a valid set of tables. Returns a hash of it.
pub fn check_plan(description: String) -> Reply<u64> {
    parse_plan(&description).map(|plan| plan.fingerprint())
}

/// What follows from an optimizer's settings.
#[derive(Serialize)]
pub struct OptimizerFacts {
    /// The slots with values for each row, and whether those are one per row and not one per element.
    states: Vec<(&'static str, bool)>,
    /// Whether it has the slot `max_counter`.
    counts: bool,
    uses_step: bool,
    corrects_by_step: bool,
    /// Whether its state gets rounding noise, whatever the tables' type.
    rounds_state: bool,
    /// The contents of the tensor of hyper-parameters.
    hyper_parameters: Vec<Float>,
    warning: Option<String>,
}

/// Raises `ValueError` unless the JSON describes a valid optimizer.
pub fn optimizer_facts(description: String) -> Reply<OptimizerFacts> {
    let optimizer = parse_optimizer(&description)?;
    let of_rows = optimizer.slots().filter(|&(_, extent)| extent != Extent::Whole);
    Ok(OptimizerFacts {
        states: of_rows.map(|(slot, extent)| (slot.name(), extent == Extent::Row)).collect(),
        counts: optimizer.slots().any(|(_, extent)| extent == Extent::Whole),
        uses_step: optimizer.uses_step(),
        corrects_by_step: optimizer.corrects_by_step(),
        rounds_state: optimizer.rounds_stochastically(DType::F32),
        hyper_parameters: Hyper::of(&optimizer).to_array().map(Float).into(),
        warning: optimizer.unused_weight_decay(),
    })
}

/// `in_second` says for each table whether the second buffer has it. It is empty if there is only one.
pub fn new_step(plan: String, optimizer: String, in_second: Vec<bool>, splits_state: bool) -> Reply<Kept> {
    let text = format!("{plan}{optimizer}{in_second:?}{splits_state}");
    let number = (text.bytes().fold(1, |hash, byte| mix(hash, byte.into())) >> 2) as i64;
    let plan = parse_plan(&plan)?;
    let placement = (!in_second.is_empty()).then(|| Placement::new(&plan, &in_second));
    let placement = placement.transpose().map_err(value_error)?;
    let optimizer = parse_optimizer(&optimizer)?;
    let handle = STEPS.share(number, Description { plan, optimizer, placement, splits_state, text: text.clone() });
    if handle.object.text != text {
        return Err(value_error("two different sets of tables have the same hash"));
    }
    Ok(Kept::new(handle))
}

/// What fake kernels need to know of a description.
#[derive(Serialize)]
pub struct StepShapes {
    feature_dims: Vec<usize>,
    pooled: bool,
    elements: usize,
    table_dtype: String,
    output_dtype: String,
    /// The words of what a forward call saves: in any case, for each source of a gradient, and for each lookup.
    saved_words: [usize; 3],
}

pub fn step_shapes(step: i64) -> Reply<StepShapes> {
    let description = find(step).map_err(runtime_error)?;
    let plan = &description.plan;
    Ok(StepShapes {
        feature_dims: plan.features().iter().map(|feature| feature.table.dim).collect(),
        pooled: plan.pooling() != Pooling::None,
        elements: plan.elements(),
        table_dtype: plan.table_dtype().to_string(),
        output_dtype: plan.output_dtype().to_string(),
        saved_words: Layout::words(plan),
    })
}
