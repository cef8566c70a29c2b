//! The training operators of the backward pass: the optimizer's update, and the gradients of tables that have none.

use super::description::{self, Description};
use super::sources::{SOURCES, Source, held, with_stored};
use super::tensors::{List, Settings, rows_mut};
use crate::borrows::Borrows;
use crate::ops::check_len;
use crate::tensor::TorchTensor;
use crate::{contexts, gates};
use fbgemm::cache::StoredBags;
use fbgemm::cache::internal::lines::Cached;
use fbgemm::tbe::{Plan, Saved, ops};
use fbgemm::{Context, DType, Error, Result, Tensor, View};
use fbgemm_tbe_training::{Backward, ResidentMut, Step};
use fbgemm_torch_macros::operator;

/// The forward calls of an update: one or more, with one item each in every list. `holds` may also be empty.
struct Batches<'a> {
    holds: &'a [i64],
    saved: &'a [View<'a>],
    lookups: &'a [usize],
    grad_outputs: &'a [View<'a>],
}

impl Batches<'_> {
    fn check(&self) -> Result<()> {
        let count = self.saved.len();
        if count == 0 {
            return Err(Error::invalid("saved", "at least one tensor", "empty"));
        }
        if !self.holds.is_empty() {
            check_len("holds", self.holds.len(), count)?;
        }
        check_len("lookups", self.lookups.len(), count)?;
        check_len("grad_outputs", self.grad_outputs.len(), count)
    }

    /// Calls `update` with them. Without a plan, each hold has its own.
    fn apply(
        &self,
        context: &Context,
        plan: Option<&Plan>,
        update: impl FnOnce(&[Backward<'_>]) -> Result<()>,
    ) -> Result<()> {
        let mut all_saved = Vec::with_capacity(self.saved.len());
        for (i, &saved) in self.saved.iter().enumerate() {
            let hold = held(self.holds.get(i).copied())?;
            let plan = plan.map_or_else(|| StoredBags::plan_of(hold.as_ref()), Ok)?;
            let saved = Saved::from_view(context, plan, saved, self.lookups[i], self.grad_outputs[i].shape())?;
            all_saved.push(saved.with_hold(hold));
        }
        update(&all_saved.iter().zip(self.grad_outputs.iter().copied()).collect::<Vec<_>>())
    }
}

fn update(
    borrows: &Borrows,
    step: i64,
    source: Option<i64>,
    state: &[TorchTensor],
    settings: Settings<'_>,
    batches: &Batches<'_>,
) -> Result<()> {
    batches.check()?;
    let description = description::find(step)?;
    let Description { plan, optimizer, placement, .. } = &*description;
    let mut list = List::new("state", state);
    match source.map(|source| SOURCES.get("source", source)).transpose()?.as_deref() {
        None => {
            let weights = list.weights(&description)?;
            let context = &*contexts::current(weights[0].device("weights")?)?;
            let rows = rows_mut(borrows, "weights", weights, placement.as_ref())?;
            let (slots, carried) = list.state(borrows, &description, settings)?;
            let step = Step { context, optimizer };
            batches.apply(context, Some(plan), |batches| {
                gates::writing(context, weights, || step.update(ResidentMut { plan, rows, slots }, carried, batches))
            })
        }
        Some(Source::Cached(cache)) => cache.with(borrows, |context, cache, storage| {
            let (slots, carried) = list.state(borrows, &description, settings)?;
            let step = Step { context, optimizer };
            batches.apply(context, Some(plan), |batches| {
                let rows = Cached::writing(cache, storage, plan, slots).with_placement(placement.as_ref());
                step.update(rows, carried, batches)
            })
        }),
        Some(Source::Stored(bags)) => {
            let context = contexts::current(batches.grad_outputs[0].device())?;
            with_stored(bags, &context, |bags| batches.apply(&context, None, |batches| bags.update(batches)))
        }
    }
}

/// A small step is bound by the host, where each list costs a microsecond. So one batch has an operator of its own.
#[operator(fbgemm_rs, fake = ())]
fn tbe_update(
    borrows: &Borrows,
    step: i64,
    source: Option<i64>,
    #[written] state: &[TorchTensor],
    learning_rate: Option<View>,
    hyper_parameters: Option<View>,
    hold: Option<i64>,
    saved: View,
    #[symbolic] lookups: usize,
    grad_output: View,
) -> Result<()> {
    let batches =
        Batches { holds: hold.as_slice(), saved: &[saved], lookups: &[lookups], grad_outputs: &[grad_output] };
    update(borrows, step, source, state, Settings { learning_rate, hyper_parameters }, &batches)
}

/// The result is the empty gradient of a placeholder, which keeps the call alive in a compiled backward graph.
#[operator(fbgemm_rs, device = saved, fake = empty(state[0], [0], float32))]
fn tbe_update_accumulated(
    context: &Context,
    borrows: &Borrows,
    step: i64,
    source: Option<i64>,
    #[written] state: &[TorchTensor],
    learning_rate: Option<View>,
    hyper_parameters: Option<View>,
    holds: Vec<i64>,
    saved: Vec<View>,
    #[symbolic] lookups: Vec<usize>,
    grad_outputs: Vec<View>,
) -> Result<Tensor> {
    let batches = Batches { holds: &holds, saved: &saved, lookups: &lookups, grad_outputs: &grad_outputs };
    update(borrows, step, source, state, Settings { learning_rate, hyper_parameters }, &batches)?;
    context.zeros(DType::F32, &[0])
}

#[operator(fbgemm_rs, fake = ())]
fn tbe_average(
    context: &Context,
    borrows: &Borrows,
    step: i64,
    #[written] state: &[TorchTensor],
    learning_rate: Option<View>,
    hyper_parameters: Option<View>,
    #[default(None)] source: Option<i64>,
) -> Result<()> {
    let description = description::find(step)?;
    let Description { plan, optimizer, placement, .. } = &*description;
    let settings = Settings { learning_rate, hyper_parameters };
    let mut list = List::new("state", state);
    if let Some(source) = source {
        return SOURCES.get("source", source)?.cached("source")?.with(borrows, |context, cache, storage| {
            let (slots, carried) = list.state(borrows, &description, settings)?;
            let rows = Cached::writing(cache, storage, plan, slots).with_placement(placement.as_ref());
            Step { context, optimizer }.average(rows, carried)
        });
    }
    let weights = list.weights(&description)?;
    let rows = rows_mut(borrows, "weights", weights, placement.as_ref())?;
    let (slots, carried) = list.state(borrows, &description, settings)?;
    let step = Step { context, optimizer };
    gates::writing(context, weights, || step.average(ResidentMut { plan, rows, slots }, carried))
}

#[operator(fbgemm_rs)]
fn tbe_dense_gradient(
    context: &Context,
    step: i64,
    saved: View,
    #[symbolic] lookups: usize,
    grad_output: View,
) -> Result<Tensor> {
    let description = description::find(step)?;
    let saved = Saved::from_view(context, &description.plan, saved, lookups, grad_output.shape())?;
    ops::dense_gradient(context, &description.plan, &saved, grad_output)
}

#[operator(fbgemm_rs)]
fn tbe_sparse_gradient(
    context: &Context,
    step: i64,
    saved: View,
    #[symbolic] lookups: usize,
    grad_output: View,
) -> Result<(Tensor, Tensor)> {
    let description = description::find(step)?;
    let Description { plan, optimizer, .. } = &*description;
    let saved = Saved::from_view(context, plan, saved, lookups, grad_output.shape())?;
    let gradient = ops::sparse_gradient(context, plan, &saved, grad_output, optimizer.max_gradient)?;
    Ok((gradient.rows, gradient.values))
}
