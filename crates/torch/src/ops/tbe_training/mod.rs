//! The operators under the training modules: the step of `fbgemm_tbe_training`, on torch's tensors.
//!
//! `source` is the handle of a cache or a store. Without one, the weights are the first of the operator's tensors.

pub mod description;
pub mod sources;
pub mod tensors;

use crate::call::Call;
use crate::gates;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use description::Description;
use fbgemm::cache::StoredBags;
use fbgemm::cache::internal::lines::Cached;
use fbgemm::tbe::{Batch, Plan, Saved, ops};
use fbgemm::{DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_tbe_training::{Backward, Hold, ReadRows, Resident, ResidentMut, Step, Upcoming};
use sources::{SOURCES, Source, held, keep, with_stored};
use tensors::{Inputs, List, Settings, backward, rows, rows_mut};

/// A call that reads rows.
trait Read {
    type Output;

    fn run(
        self,
        call: &Call,
        step: Step<'_>,
        rows: impl ReadRows,
        upcoming: Option<Upcoming<'_>>,
    ) -> Result<Self::Output>;

    /// A store owns its counters, and so runs the step itself.
    fn run_stored(self, call: &Call, bags: &mut StoredBags) -> Result<Self::Output>;
}

/// Runs a call on its source. A store works on the device of `indices`.
fn read<R: Read>(
    step: i64,
    source: Option<i64>,
    tensors: &[TorchTensor],
    indices: &TorchTensor,
    read: R,
) -> Result<R::Output> {
    let description = description::find(step)?;
    let Description { plan, optimizer, placement, .. } = &*description;
    let mut list = List::new("tensors", tensors);
    match source.map(|source| SOURCES.get("source", source)).transpose()?.as_deref() {
        None => {
            let weights = list.weights(&description)?;
            let call = Call::on("weights", &weights[0])?;
            let rows = rows(&call, weights, placement.as_ref())?;
            let (prev_iter, upcoming) = list.decay(&call)?.unzip();
            let step = Step { context: &call.context, optimizer };
            gates::reading(&call.context, weights, || {
                read.run(&call, step, Resident { plan, rows, prev_iter }, upcoming)
            })
        }
        Some(Source::Cached(cache)) => cache.with(|call, cache, storage| {
            let (prev_iter, upcoming) = list.decay(call)?.unzip();
            let step = Step { context: &call.context, optimizer };
            read.run(call, step, Cached::reading(cache, storage, plan, prev_iter), upcoming)
        }),
        Some(Source::Stored(bags)) => {
            let call = Call::on("indices", indices)?;
            with_stored(bags, &call, |bags| read.run_stored(&call, bags))
        }
    }
}

struct Lookup<'a> {
    inputs: &'a Inputs,
    repairs: &'a Option<TorchTensor>,
}

impl Lookup<'_> {
    fn repairs(&self, call: &Call) -> Result<Option<ViewMut<'_>>> {
        self.repairs.as_ref().map(|count| call.view_mut("warning", count)).transpose()
    }
}

impl Read for Lookup<'_> {
    type Output = Tensor;

    fn run(self, call: &Call, step: Step<'_>, rows: impl ReadRows, upcoming: Option<Upcoming<'_>>) -> Result<Tensor> {
        step.lookup(rows, &self.inputs.batch(call)?, upcoming, self.repairs(call)?)
    }

    fn run_stored(self, call: &Call, bags: &mut StoredBags) -> Result<Tensor> {
        bags.lookup(&self.inputs.batch(call)?)
    }
}

struct Forward<'a> {
    lookup: Lookup<'a>,
    hold: Option<i64>,
}

impl Forward<'_> {
    fn results(&self, call: &Call, (output, saved): (Tensor, Saved<'_>)) -> Result<(Tensor, Tensor)> {
        keep(self.hold, saved.hold())?;
        Ok((output, saved.into_tensor(&call.context)?))
    }
}

impl Read for Forward<'_> {
    type Output = (Tensor, Tensor);

    fn run(
        self,
        call: &Call,
        step: Step<'_>,
        rows: impl ReadRows,
        upcoming: Option<Upcoming<'_>>,
    ) -> Result<Self::Output> {
        let batch = self.lookup.inputs.batch(call)?;
        self.results(call, step.forward(rows, &batch, upcoming, self.lookup.repairs(call)?)?)
    }

    fn run_stored(self, call: &Call, bags: &mut StoredBags) -> Result<Self::Output> {
        self.results(call, bags.forward_saved(&self.lookup.inputs.batch(call)?)?)
    }
}

struct WeightsGradient<'a> {
    inputs: &'a Inputs,
    hold: Option<Hold>,
    gradient: &'a TorchTensor,
    features: &'a Option<TorchTensor>,
}

impl WeightsGradient<'_> {
    fn views(&self, call: &Call) -> Result<(Batch<'_>, View<'_>, Option<View<'_>>)> {
        let gradient = call.view("grad_output", self.gradient)?;
        Ok((self.inputs.batch(call)?, gradient, call.optional("feature_requires_grad", self.features)?))
    }
}

impl Read for WeightsGradient<'_> {
    type Output = Tensor;

    fn run(self, call: &Call, step: Step<'_>, rows: impl ReadRows, upcoming: Option<Upcoming<'_>>) -> Result<Tensor> {
        let (batch, gradient, features) = self.views(call)?;
        step.sample_weights_gradient(rows, &batch, self.hold.as_ref(), upcoming, gradient, features)
    }

    fn run_stored(self, call: &Call, bags: &mut StoredBags) -> Result<Tensor> {
        let (_, gradient, features) = self.views(call)?;
        bags.features_weights_gradient(self.hold.as_ref(), gradient, features)
    }
}

/// The forward calls of an update. `holds` may be empty.
struct Batches<'a> {
    holds: &'a [i64],
    saved: &'a [TorchTensor],
    lookups: &'a [i64],
    gradients: &'a [TorchTensor],
}

impl Batches<'_> {
    fn check(&self) -> Result<()> {
        let count = self.saved.len();
        let holds = if self.holds.is_empty() { count } else { self.holds.len() };
        for (name, len) in [("lookups", self.lookups.len()), ("grad_outputs", self.gradients.len()), ("holds", holds)] {
            if len != count {
                return Err(Error::invalid(
                    name,
                    format_args!("as long as `saved`, {count}"),
                    format_args!("{len} long"),
                ));
            }
        }
        if count == 0 { Err(Error::invalid("saved", "one or more tensors", "empty")) } else { Ok(()) }
    }

    /// Calls `update` with them. Without a plan, each hold has its own.
    fn apply(
        &self,
        call: &Call,
        plan: Option<&Plan>,
        update: impl FnOnce(&[Backward<'_>]) -> Result<()>,
    ) -> Result<()> {
        let mut batches = Vec::with_capacity(self.saved.len());
        for (i, saved) in self.saved.iter().enumerate() {
            let hold = held(self.holds.get(i).copied())?;
            let plan = plan.map_or_else(|| StoredBags::plan_of(hold.as_ref()), Ok)?;
            let (saved, gradient) = backward(call, plan, saved, self.lookups[i], &self.gradients[i])?;
            batches.push((saved.with_hold(hold), gradient));
        }
        update(&batches.iter().map(|(saved, gradient)| (saved, *gradient)).collect::<Vec<_>>())
    }
}

fn update(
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
            let call = Call::on("weights", &weights[0])?;
            let rows = rows_mut(&call, "weights", weights, placement.as_ref())?;
            let (slots, carried) = list.state(&call, &description, settings)?;
            let step = Step { context: &call.context, optimizer };
            batches.apply(&call, Some(plan), |batches| {
                gates::writing(&call.context, weights, || {
                    step.update(ResidentMut { plan, rows, slots }, carried, batches)
                })
            })
        }
        Some(Source::Cached(cache)) => cache.with(|call, cache, storage| {
            let (slots, carried) = list.state(call, &description, settings)?;
            let step = Step { context: &call.context, optimizer };
            batches.apply(call, Some(plan), |batches| {
                step.update(Cached::writing(cache, storage, plan, slots), carried, batches)
            })
        }),
        Some(Source::Stored(bags)) => {
            let call = Call::on("grad_output", &batches.gradients[0])?;
            with_stored(bags, &call, |bags| batches.apply(&call, None, |batches| bags.update(batches)))
        }
    }
}

operators! {
    // Counting the repairs in `warning` makes a call no function of its arguments, so tracing passes none.
    fbgemm_rs "(int step, int? source, Tensor[] tensors, Tensor indices, Tensor offsets, Tensor? per_sample_weights, \
        SymInt[]? batch_sizes, Tensor(a!)? warning) -> Tensor"
    fn tbe_lookup(
        step: i64, source: Option<i64>, tensors: Vec<TorchTensor>, indices: TorchTensor, offsets: TorchTensor,
        sample_weights: Option<TorchTensor>, sizes: Option<Vec<i64>>, warning: Option<TorchTensor>,
    ) -> Result<Tensor> {
        let inputs = Inputs::new(indices, offsets, sample_weights, sizes)?;
        read(step, source, &tensors, &inputs.indices, Lookup { inputs: &inputs, repairs: &warning })
    }

    // The second result is what the update needs.
    fbgemm_rs "(int step, int? source, Tensor[] tensors, Tensor indices, Tensor offsets, Tensor? per_sample_weights, \
        SymInt[]? batch_sizes, Tensor(a!)? warning, int? hold) -> (Tensor, Tensor)"
    fn tbe_forward(
        step: i64, source: Option<i64>, tensors: Vec<TorchTensor>, indices: TorchTensor, offsets: TorchTensor,
        sample_weights: Option<TorchTensor>, sizes: Option<Vec<i64>>, warning: Option<TorchTensor>, hold: Option<i64>,
    ) -> Result<(Tensor, Tensor)> {
        let inputs = Inputs::new(indices, offsets, sample_weights, sizes)?;
        let lookup = Lookup { inputs: &inputs, repairs: &warning };
        read(step, source, &tensors, &inputs.indices, Forward { lookup, hold })
    }

    fbgemm_rs "(int step, int? source, int? hold, Tensor[] tensors, Tensor indices, Tensor offsets, SymInt[]? batch_sizes, \
        Tensor grad_output, Tensor? feature_requires_grad) -> Tensor"
    fn tbe_sample_weights_gradient(
        step: i64, source: Option<i64>, hold: Option<i64>, tensors: Vec<TorchTensor>, indices: TorchTensor, offsets: TorchTensor,
        sizes: Option<Vec<i64>>, gradient: TorchTensor, features: Option<TorchTensor>,
    ) -> Result<Tensor> {
        let inputs = Inputs::new(indices, offsets, None, sizes)?;
        let call = WeightsGradient { inputs: &inputs, hold: held(hold)?, gradient: &gradient, features: &features };
        read(step, source, &tensors, &inputs.indices, call)
    }

    // A small step is bound by the host, where each list costs a microsecond. So one batch has an operator of its own.
    fbgemm_rs "(int step, int? source, Tensor(a!)[] state, Tensor? learning_rate, Tensor? hyper_parameters, int? hold, Tensor saved, \
        SymInt lookups, Tensor grad_output) -> ()"
    fn tbe_update(
        step: i64, source: Option<i64>, state: Vec<TorchTensor>, rate: Option<TorchTensor>, hyper: Option<TorchTensor>,
        hold: Option<i64>, saved: TorchTensor, lookups: i64, gradient: TorchTensor,
    ) -> Result<()> {
        let batches = Batches { holds: hold.as_slice(), saved: &[saved], lookups: &[lookups], gradients: &[gradient] };
        update(step, source, &state, [&rate, &hyper], &batches)
    }

    // The result is the empty gradient of a placeholder, which keeps the call alive in a compiled backward graph.
    fbgemm_rs "(int step, int? source, Tensor(a!)[] state, Tensor? learning_rate, Tensor? hyper_parameters, int[] holds, Tensor[] saved, \
        SymInt[] lookups, Tensor[] grad_outputs) -> Tensor"
    fn tbe_update_accumulated(
        step: i64, source: Option<i64>, state: Vec<TorchTensor>, rate: Option<TorchTensor>, hyper: Option<TorchTensor>,
        holds: Vec<i64>, saved: Vec<TorchTensor>, lookups: Vec<i64>, gradients: Vec<TorchTensor>,
    ) -> Result<Tensor> {
        let batches = Batches { holds: &holds, saved: &saved, lookups: &lookups, gradients: &gradients };
        update(step, source, &state, [&rate, &hyper], &batches)?;
        Call::on("saved", &saved[0])?.context.zeros(DType::F32, &[0])
    }

    fbgemm_rs "(int step, Tensor(a!)[] state, Tensor? learning_rate, Tensor? hyper_parameters) -> ()"
    fn tbe_average(step: i64, state: Vec<TorchTensor>, rate: Option<TorchTensor>, hyper: Option<TorchTensor>) -> Result<()> {
        let description = description::find(step)?;
        let Description { plan, optimizer, placement, .. } = &*description;
        let mut list = List::new("state", &state);
        let weights = list.weights(&description)?;
        let call = Call::on("weights", &weights[0])?;
        let rows = rows_mut(&call, "weights", weights, placement.as_ref())?;
        let (slots, carried) = list.state(&call, &description, [&rate, &hyper])?;
        let step = Step { context: &call.context, optimizer };
        gates::writing(&call.context, weights, || step.average(ResidentMut { plan, rows, slots }, carried))
    }

    fbgemm_rs "(int step, int source, Tensor indices, Tensor offsets, SymInt[]? batch_sizes) -> ()"
    fn tbe_prefetch(step: i64, source: i64, indices: TorchTensor, offsets: TorchTensor, sizes: Option<Vec<i64>>) -> Result<()> {
        let description = description::find(step)?;
        let inputs = Inputs::new(indices, offsets, None, sizes)?;
        match &*SOURCES.get("source", source)? {
            Source::Cached(cache) => {
                cache.with(|call, cache, storage| cache.prefetch(&call.context, storage, &description.plan, &inputs.batch(call)?))
            }
            Source::Stored(bags) => {
                let call = Call::on("indices", &inputs.indices)?;
                with_stored(bags, &call, |bags| bags.prefetch(&inputs.batch(&call)?))
            }
        }
    }

    fbgemm_rs "(int step, Tensor saved, SymInt lookups, Tensor grad_output) -> Tensor"
    fn tbe_dense_gradient(step: i64, saved: TorchTensor, lookups: i64, gradient: TorchTensor) -> Result<Tensor> {
        let description = description::find(step)?;
        let call = Call::on("saved", &saved)?;
        let (saved, gradient) = backward(&call, &description.plan, &saved, lookups, &gradient)?;
        ops::dense_gradient(&call.context, &description.plan, &saved, gradient)
    }

    fbgemm_rs "(int step, Tensor saved, SymInt lookups, Tensor grad_output) -> (Tensor, Tensor)"
    fn tbe_sparse_gradient(step: i64, saved: TorchTensor, lookups: i64, gradient: TorchTensor) -> Result<(Tensor, Tensor)> {
        let description = description::find(step)?;
        let Description { plan, optimizer, .. } = &*description;
        let call = Call::on("saved", &saved)?;
        let (saved, gradient) = backward(&call, plan, &saved, lookups, &gradient)?;
        let found = ops::sparse_gradient(&call.context, plan, &saved, gradient, optimizer.max_gradient)?;
        Ok((found.rows, found.values))
    }
}
