//! The training operators that only read rows.

use super::description::{self, Description};
use super::sources::{SOURCES, Source, held, keep, with_stored};
use super::tensors::{List, rows};
use crate::borrows::Borrows;
use crate::tensor::TorchTensor;
use crate::{contexts, gates};
use fbgemm::cache::StoredBags;
use fbgemm::cache::internal::lines::Cached;
use fbgemm::tbe::{Batch, Saved};
use fbgemm::{Context, Device, Result, Tensor, View, ViewMut};
use fbgemm_tbe_training::{Hold, ReadRows, Resident, Step, Upcoming};
use fbgemm_torch_macros::operator;

/// No sizes mean that all features have one batch size.
fn batch<'a>(
    indices: View<'a>,
    offsets: View<'a>,
    per_sample_weights: Option<View<'a>>,
    sizes: Option<&'a [usize]>,
) -> Batch<'a> {
    Batch::from_parts(indices, offsets, per_sample_weights, sizes.filter(|sizes| !sizes.is_empty()))
}

/// A call that reads rows.
trait Read {
    type Output;

    fn run(self, step: Step<'_>, rows: impl ReadRows, upcoming: Option<Upcoming<'_>>) -> Result<Self::Output>;

    /// A store owns its counters, and so runs the step itself.
    fn run_stored(self, context: &Context, bags: &mut StoredBags) -> Result<Self::Output>;
}

/// Runs a call on its source. A store has no device of its own, and works on that of the batch.
fn read<R: Read>(
    borrows: &Borrows,
    step: i64,
    source: Option<i64>,
    tensors: &[TorchTensor],
    batch_device: Device,
    call: R,
) -> Result<R::Output> {
    let description = description::find(step)?;
    let Description { plan, optimizer, placement, .. } = &*description;
    let mut list = List::new("tensors", tensors);
    match source.map(|source| SOURCES.get("source", source)).transpose()?.as_deref() {
        None => {
            let weights = list.weights(&description)?;
            let context = &*contexts::current(weights[0].device("weights")?)?;
            let rows = rows(borrows, weights, placement.as_ref())?;
            let (prev_iter, upcoming) = list.decay(borrows)?.unzip();
            let step = Step { context, optimizer };
            gates::reading(context, weights, || call.run(step, Resident { plan, rows, prev_iter }, upcoming))
        }
        Some(Source::Cached(cache)) => cache.with(borrows, |context, cache, storage| {
            let (prev_iter, upcoming) = list.decay(borrows)?.unzip();
            call.run(Step { context, optimizer }, Cached::reading(cache, storage, plan, prev_iter), upcoming)
        }),
        Some(Source::Stored(bags)) => {
            let context = contexts::current(batch_device)?;
            with_stored(bags, &context, |bags| call.run_stored(&context, bags))
        }
    }
}

struct Lookup<'a> {
    batch: Batch<'a>,
    warning: Option<ViewMut<'a>>,
}

impl Read for Lookup<'_> {
    type Output = Tensor;

    fn run(self, step: Step<'_>, rows: impl ReadRows, upcoming: Option<Upcoming<'_>>) -> Result<Tensor> {
        step.lookup(rows, &self.batch, upcoming, self.warning)
    }

    fn run_stored(self, _: &Context, bags: &mut StoredBags) -> Result<Tensor> {
        bags.lookup(&self.batch)
    }
}

/// Counting what is out of bounds in `warning` makes a call no pure function, so tracing passes none.
#[operator(fbgemm_rs)]
fn tbe_lookup(
    borrows: &Borrows,
    step: i64,
    source: Option<i64>,
    tensors: &[TorchTensor],
    indices: View,
    offsets: View,
    per_sample_weights: Option<View>,
    #[symbolic]
    #[name("batch_sizes")]
    batch_size_per_feature_per_rank: Option<Vec<usize>>,
    warning: Option<ViewMut>,
) -> Result<Tensor> {
    let batch = batch(indices, offsets, per_sample_weights, batch_size_per_feature_per_rank.as_deref());
    read(borrows, step, source, tensors, indices.device(), Lookup { batch, warning })
}

struct Forward<'a> {
    batch: Batch<'a>,
    warning: Option<ViewMut<'a>>,
    hold: Option<i64>,
}

/// Leaves the hold on the rows under its handle, and the rest in a tensor.
fn save(context: &Context, hold: Option<i64>, saved: Saved<'_>) -> Result<Tensor> {
    keep(hold, saved.hold())?;
    saved.into_tensor(context)
}

impl Read for Forward<'_> {
    type Output = (Tensor, Tensor);

    fn run(self, step: Step<'_>, rows: impl ReadRows, upcoming: Option<Upcoming<'_>>) -> Result<Self::Output> {
        let context = step.context;
        let (output, saved) = step.forward(rows, &self.batch, upcoming, self.warning)?;
        Ok((output, save(context, self.hold, saved)?))
    }

    fn run_stored(self, context: &Context, bags: &mut StoredBags) -> Result<Self::Output> {
        let (output, saved) = bags.forward_saved(&self.batch)?;
        Ok((output, save(context, self.hold, saved)?))
    }
}

/// The second result is what the update needs.
#[operator(fbgemm_rs)]
fn tbe_forward(
    borrows: &Borrows,
    step: i64,
    source: Option<i64>,
    tensors: &[TorchTensor],
    indices: View,
    offsets: View,
    per_sample_weights: Option<View>,
    #[symbolic]
    #[name("batch_sizes")]
    batch_size_per_feature_per_rank: Option<Vec<usize>>,
    warning: Option<ViewMut>,
    hold: Option<i64>,
) -> Result<(Tensor, Tensor)> {
    let batch = batch(indices, offsets, per_sample_weights, batch_size_per_feature_per_rank.as_deref());
    read(borrows, step, source, tensors, indices.device(), Forward { batch, warning, hold })
}

struct WeightsGradient<'a> {
    batch: Batch<'a>,
    hold: Option<Hold>,
    grad_output: View<'a>,
    feature_requires_grad: Option<View<'a>>,
}

impl Read for WeightsGradient<'_> {
    type Output = Tensor;

    fn run(self, step: Step<'_>, rows: impl ReadRows, upcoming: Option<Upcoming<'_>>) -> Result<Tensor> {
        let hold = self.hold.as_ref();
        step.sample_weights_gradient(rows, &self.batch, hold, upcoming, self.grad_output, self.feature_requires_grad)
    }

    fn run_stored(self, _: &Context, bags: &mut StoredBags) -> Result<Tensor> {
        bags.features_weights_gradient(self.hold.as_ref(), self.grad_output, self.feature_requires_grad)
    }
}

#[operator(fbgemm_rs, fake = empty(indices, [indices.shape[0]], float32))]
fn tbe_sample_weights_gradient(
    borrows: &Borrows,
    step: i64,
    source: Option<i64>,
    hold: Option<i64>,
    tensors: &[TorchTensor],
    indices: View,
    offsets: View,
    #[symbolic]
    #[name("batch_sizes")]
    batch_size_per_feature_per_rank: Option<Vec<usize>>,
    grad_output: View,
    feature_requires_grad: Option<View>,
) -> Result<Tensor> {
    let batch = batch(indices, offsets, None, batch_size_per_feature_per_rank.as_deref());
    let call = WeightsGradient { batch, hold: held(hold)?, grad_output, feature_requires_grad };
    read(borrows, step, source, tensors, indices.device(), call)
}

#[operator(fbgemm_rs, fake = ())]
fn tbe_prefetch(
    borrows: &Borrows,
    step: i64,
    source: i64,
    indices: View,
    offsets: View,
    #[symbolic]
    #[name("batch_sizes")]
    batch_size_per_feature_per_rank: Option<Vec<usize>>,
) -> Result<()> {
    let description = description::find(step)?;
    let batch = batch(indices, offsets, None, batch_size_per_feature_per_rank.as_deref());
    match &*SOURCES.get("source", source)? {
        Source::Cached(cache) => {
            cache.with(borrows, |context, cache, storage| cache.prefetch(context, storage, &description.plan, &batch))
        }
        Source::Stored(bags) => {
            let context = contexts::current(indices.device())?;
            with_stored(bags, &context, |bags| bags.prefetch(&batch))
        }
    }
}
