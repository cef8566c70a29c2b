//! The operators under the training modules.

use super::size;
use crate::call::Call;
use crate::plans;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::tbe::ops::{self, Options, Rows, RowsMut, State, WeightsOptions};
use fbgemm::tbe::{Batch, Optimizer, Plan, Saved, Slot};
use fbgemm::{Context, DType, Error, Result, Tensor, View};

/// A batch's arguments. No sizes mean that all features have one batch size.
pub(super) struct Inputs {
    indices: TorchTensor,
    offsets: TorchTensor,
    weights: Option<TorchTensor>,
    sizes: Vec<usize>,
}

impl Inputs {
    pub(super) fn new(
        indices: TorchTensor,
        offsets: TorchTensor,
        weights: Option<TorchTensor>,
        sizes: Vec<i64>,
    ) -> Result<Self> {
        let sizes =
            sizes.into_iter().map(|value| size("batch_size_per_feature_per_rank", value)).collect::<Result<_>>()?;
        Ok(Self { indices, offsets, weights, sizes })
    }

    pub(super) fn batch(&self, call: &Call) -> Result<Batch<'_>> {
        let (indices, offsets) = (call.view("indices", &self.indices)?, call.view("offsets", &self.offsets)?);
        let sizes = (!self.sizes.is_empty()).then_some(&self.sizes[..]);
        Ok(Batch::from_parts(indices, offsets, call.optional("per_sample_weights", &self.weights)?, sizes))
    }
}

pub(super) fn options<'a>(
    call: &Call,
    [read_weights, step, warning]: &'a [Option<TorchTensor>; 3],
) -> Result<Options<'a>> {
    let mut options = Options::new();
    if let Some(weights) = call.optional("read_weights", read_weights)? {
        options = options.with_read_weights(weights);
    }
    if let Some(step) = call.optional("step", step)? {
        options = options.with_step(step);
    }
    if let Some(warning) = warning {
        options = options.with_warning(call.view_mut("warning", warning)?);
    }
    Ok(options)
}

pub(super) fn weights_options<'a>(
    call: &Call,
    features: &'a Option<TorchTensor>,
    limit: Option<f64>,
) -> Result<WeightsOptions<'a>> {
    let options = WeightsOptions::new().with_max_gradient(limit.map(|limit| limit as f32));
    Ok(call.optional("feature_requires_grad", features)?.map_or(options, |features| options.with_features(features)))
}

/// Returns the output and what backward needs, which is empty unless `save`.
pub(super) fn look_up_rows(
    context: &Context,
    plan: &Plan,
    rows: Rows<'_>,
    batch: &Batch<'_>,
    options: Options<'_>,
    save: bool,
) -> Result<(Tensor, Tensor)> {
    if !save {
        return Ok((ops::lookup(context, plan, rows, batch, options)?, context.zeros(DType::I32, &[0])?));
    }
    let (output, saved) = ops::forward(context, plan, rows, batch, options)?;
    Ok((output, saved.into_tensor(context)?))
}

fn look_up(
    plan: i64,
    weights: &TorchTensor,
    inputs: &Inputs,
    more: &[Option<TorchTensor>; 3],
    save: bool,
) -> Result<(Tensor, Tensor)> {
    let (call, plan) = (Call::on("weights", weights)?, plans::plan(plan)?);
    let (options, rows) = (options(&call, more)?, call.view("weights", weights)?);
    look_up_rows(&call.context, &plan, rows.into(), &inputs.batch(&call)?, options, save)
}

/// `slots` has the slots that the optimizer uses, in their order.
pub(super) fn state_of_rows<'a>(
    call: &Call,
    plan: &Plan,
    optimizer: &Optimizer,
    rows: RowsMut<'a>,
    [learning_rate, rounding]: [&'a TorchTensor; 2],
    slots: &'a [TorchTensor],
) -> Result<State<'a>> {
    let state = State::new(rows, call.view("learning_rate", learning_rate)?);
    let state = state.with_rounding(call.view_mut("rounding", rounding)?);
    let used = Slot::ALL.iter().filter(|&&slot| optimizer.slot_len(slot, plan).is_some());
    used.zip(slots)
        .try_fold(state, |state, (&slot, tensor)| Ok(state.with_slot(slot, call.view_mut(slot.name(), tensor)?)))
}

fn state<'a>(
    call: &Call,
    plan: &Plan,
    optimizer: &Optimizer,
    [weights, learning_rate, rounding]: [&'a TorchTensor; 3],
    slots: &'a [TorchTensor],
) -> Result<State<'a>> {
    state_of_rows(call, plan, optimizer, call.view_mut("weights", weights)?.into(), [learning_rate, rounding], slots)
}

/// One forward call's saved lookups, and the gradient of its output.
pub(super) fn pending<'a>(
    call: &Call,
    plan: &Plan,
    saved: &'a TorchTensor,
    lookups: i64,
    gradient: &'a TorchTensor,
) -> Result<(Saved<'a>, View<'a>)> {
    let (saved, gradient) = (call.view("saved", saved)?, call.view("grad_output", gradient)?);
    Ok((Saved::from_view(&call.context, plan, saved, size("lookups", lookups)?, gradient.shape())?, gradient))
}

operators! {
    fbgemm_rs "(int plan, Tensor weights, Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt[] batch_sizes, \
        Tensor? read_weights, Tensor? step, bool save) -> (Tensor, Tensor)"
    fn tbe_forward(
        plan: i64, weights: TorchTensor, indices: TorchTensor, offsets: TorchTensor, sample_weights: Option<TorchTensor>,
        sizes: Vec<i64>, read_weights: Option<TorchTensor>, step: Option<TorchTensor>, save: bool,
    ) -> Result<(Tensor, Tensor)> {
        look_up(plan, &weights, &Inputs::new(indices, offsets, sample_weights, sizes)?, &[read_weights, step, None], save)
    }

    // Also counts the repairs, which makes it no function of its arguments, so tracing uses the one above.
    fbgemm_rs "(int plan, Tensor weights, Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt[] batch_sizes, \
        Tensor? read_weights, Tensor? step, bool save, Tensor(a!) warning) -> (Tensor, Tensor)"
    fn tbe_forward_counting(
        plan: i64, weights: TorchTensor, indices: TorchTensor, offsets: TorchTensor, sample_weights: Option<TorchTensor>,
        sizes: Vec<i64>, read_weights: Option<TorchTensor>, step: Option<TorchTensor>, save: bool, warning: TorchTensor,
    ) -> Result<(Tensor, Tensor)> {
        look_up(plan, &weights, &Inputs::new(indices, offsets, sample_weights, sizes)?, &[read_weights, step, Some(warning)], save)
    }

    // The result is the empty gradient of a placeholder, which keeps the call alive in a compiled backward graph.
    fbgemm_rs "(int plan, str optimizer, Tensor(a!) weights, Tensor(b!)[] slots, Tensor learning_rate, Tensor(c!) rounding, \
        Tensor[] saved, SymInt[] lookups, Tensor[] grad_outputs) -> Tensor"
    fn tbe_backward(
        plan: i64, optimizer: String, weights: TorchTensor, slots: Vec<TorchTensor>, rate: TorchTensor, rounding: TorchTensor,
        saved: Vec<TorchTensor>, lookups: Vec<i64>, gradients: Vec<TorchTensor>,
    ) -> Result<Tensor> {
        let (call, plan, optimizer) = (Call::on("weights", &weights)?, plans::plan(plan)?, plans::optimizer(&optimizer)?);
        if [lookups.len(), gradients.len()] != [saved.len(); 2] {
            let found = format_args!("{} and {} long", lookups.len(), gradients.len());
            return Err(Error::invalid("lookups, grad_outputs", format_args!("{} long", saved.len()), found));
        }
        let state = state(&call, &plan, &optimizer, [&weights, &rate, &rounding], &slots)?;
        let batches = (0..saved.len()).map(|i| pending(&call, &plan, &saved[i], lookups[i], &gradients[i])).collect::<Result<Vec<_>>>()?;
        match &batches.iter().map(|(saved, gradient)| (saved, *gradient)).collect::<Vec<_>>()[..] {
            [(saved, gradient)] => ops::backward(&call.context, &plan, &optimizer, state, saved, *gradient)?,
            batches => ops::backward_accumulated(&call.context, &plan, &optimizer, state, batches)?,
        }
        call.context.zeros(DType::F32, &[0])
    }

    // The same for one batch outside tracing, where the lists and the result would only cost time.
    fbgemm_rs "(int plan, str optimizer, Tensor(a!) weights, Tensor(b!)[] slots, Tensor learning_rate, Tensor(c!) rounding, \
        Tensor saved, SymInt lookups, Tensor grad_output) -> ()"
    fn tbe_update(
        plan: i64, optimizer: String, weights: TorchTensor, slots: Vec<TorchTensor>, rate: TorchTensor, rounding: TorchTensor,
        saved: TorchTensor, lookups: i64, gradient: TorchTensor,
    ) -> Result<()> {
        let (call, plan, optimizer) = (Call::on("weights", &weights)?, plans::plan(plan)?, plans::optimizer(&optimizer)?);
        let state = state(&call, &plan, &optimizer, [&weights, &rate, &rounding], &slots)?;
        let (saved, gradient) = pending(&call, &plan, &saved, lookups, &gradient)?;
        ops::backward(&call.context, &plan, &optimizer, state, &saved, gradient)
    }

    fbgemm_rs "(int plan, Tensor(a!) step) -> ()"
    fn tbe_advance_step(plan: i64, step: TorchTensor) -> Result<()> {
        let call = Call::on("step", &step)?;
        fbgemm::internal::advance_step(&call.context, &*plans::plan(plan)?, call.view_mut("step", &step)?)
    }

    fbgemm_rs "(int plan, str optimizer, Tensor(a!) weights, Tensor(b!)[] slots, Tensor learning_rate, Tensor(c!) rounding, \
        Tensor(d!) step, bool training) -> ()"
    fn tbe_advance(
        plan: i64, optimizer: String, weights: TorchTensor, slots: Vec<TorchTensor>, rate: TorchTensor, rounding: TorchTensor,
        step: TorchTensor, training: bool,
    ) -> Result<()> {
        let (call, plan, optimizer) = (Call::on("weights", &weights)?, plans::plan(plan)?, plans::optimizer(&optimizer)?);
        let state = state(&call, &plan, &optimizer, [&weights, &rate, &rounding], &slots)?;
        ops::advance(&call.context, &plan, &optimizer, state, call.view_mut("step", &step)?, training)
    }

    fbgemm_rs "(int plan, str optimizer, Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt[] batch_sizes, \
        Tensor prev_iter, Tensor learning_rate, Tensor step) -> Tensor"
    fn tbe_decayed_weights(
        plan: i64, optimizer: String, indices: TorchTensor, offsets: TorchTensor, sample_weights: Option<TorchTensor>,
        sizes: Vec<i64>, prev_iter: TorchTensor, rate: TorchTensor, step: TorchTensor,
    ) -> Result<Tensor> {
        let (call, plan, optimizer) = (Call::on("prev_iter", &prev_iter)?, plans::plan(plan)?, plans::optimizer(&optimizer)?);
        let inputs = Inputs::new(indices, offsets, sample_weights, sizes)?;
        let (prev_iter, rate, step) = (call.view("prev_iter", &prev_iter)?, call.view("learning_rate", &rate)?, call.view("step", &step)?);
        ops::decayed_weights(&call.context, &plan, &optimizer, &inputs.batch(&call)?, prev_iter, rate, step)
    }

    fbgemm_rs "(int plan, Tensor weights, Tensor indices, Tensor offsets, SymInt[] batch_sizes, Tensor grad_output, \
        Tensor? feature_requires_grad, float? max_gradient) -> Tensor"
    fn tbe_sample_weights_gradient(
        plan: i64, weights: TorchTensor, indices: TorchTensor, offsets: TorchTensor, sizes: Vec<i64>, gradient: TorchTensor,
        features: Option<TorchTensor>, limit: Option<f64>,
    ) -> Result<Tensor> {
        let (call, plan, inputs) = (Call::on("weights", &weights)?, plans::plan(plan)?, Inputs::new(indices, offsets, None, sizes)?);
        let options = weights_options(&call, &features, limit)?;
        let (rows, gradient) = (call.view("weights", &weights)?, call.view("grad_output", &gradient)?);
        ops::sample_weights_gradient(&call.context, &plan, rows, &inputs.batch(&call)?, gradient, options)
    }

    fbgemm_rs "(int plan, Tensor saved, SymInt lookups, Tensor grad_output) -> Tensor"
    fn tbe_dense_gradient(plan: i64, saved: TorchTensor, lookups: i64, gradient: TorchTensor) -> Result<Tensor> {
        let (call, plan) = (Call::on("saved", &saved)?, plans::plan(plan)?);
        let (saved, gradient) = pending(&call, &plan, &saved, lookups, &gradient)?;
        ops::dense_gradient(&call.context, &plan, &saved, gradient)
    }

    fbgemm_rs "(int plan, Tensor saved, SymInt lookups, Tensor grad_output, float? max_gradient) -> (Tensor, Tensor)"
    fn tbe_sparse_gradient(plan: i64, saved: TorchTensor, lookups: i64, gradient: TorchTensor, limit: Option<f64>) -> Result<(Tensor, Tensor)> {
        let (call, plan) = (Call::on("saved", &saved)?, plans::plan(plan)?);
        let (saved, gradient) = pending(&call, &plan, &saved, lookups, &gradient)?;
        let found = ops::sparse_gradient(&call.context, &plan, &saved, gradient, limit.map(|limit| limit as f32))?;
        Ok((found.rows, found.values))
    }
}
