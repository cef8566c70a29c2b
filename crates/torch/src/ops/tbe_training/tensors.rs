//! The lists of tensors that the training operators take, in the order that `_tbe/storage.py` has them.

use super::description::Description;
use crate::call::Call;
use crate::ops::size;
use crate::tensor::TorchTensor;
use fbgemm::tbe::ops::{Rows, RowsMut};
use fbgemm::tbe::{Batch, Plan, Saved};
use fbgemm::{Error, Result, View};
use fbgemm_tbe_common::internal::Placement;
use fbgemm_tbe_training::{Carried, Extent, Progress, Slots, Upcoming};

/// A batch's arguments. No sizes mean that all features have one batch size.
pub struct Inputs {
    pub indices: TorchTensor,
    offsets: TorchTensor,
    weights: Option<TorchTensor>,
    sizes: Vec<usize>,
}

impl Inputs {
    pub fn new(
        indices: TorchTensor,
        offsets: TorchTensor,
        weights: Option<TorchTensor>,
        sizes: Option<Vec<i64>>,
    ) -> Result<Self> {
        let sizes = sizes
            .into_iter()
            .flatten()
            .map(|value| size("batch_size_per_feature_per_rank", value))
            .collect::<Result<_>>()?;
        Ok(Self { indices, offsets, weights, sizes })
    }

    pub fn batch(&self, call: &Call) -> Result<Batch<'_>> {
        let indices = call.view("indices", &self.indices)?;
        let offsets = call.view("offsets", &self.offsets)?;
        let sizes = (!self.sizes.is_empty()).then_some(&self.sizes[..]);
        Ok(Batch::from_parts(indices, offsets, call.optional("per_sample_weights", &self.weights)?, sizes))
    }
}

/// The learning rate and the hyper-parameters. A store has its own.
pub type Settings<'a> = [&'a Option<TorchTensor>; 2];

/// Hands out the tensors of a list argument, from the first on.
pub struct List<'a> {
    name: &'static str,
    rest: &'a [TorchTensor],
    len: usize,
}

impl<'a> List<'a> {
    pub fn new(name: &'static str, tensors: &'a [TorchTensor]) -> Self {
        Self { name, rest: tensors, len: tensors.len() }
    }

    pub fn take(&mut self, count: usize) -> Result<&'a [TorchTensor]> {
        let too_short = || Error::invalid(self.name, "longer for this module", format_args!("{} long", self.len));
        self.rest.split_off(..count).ok_or_else(too_short)
    }

    fn next(&mut self) -> Result<&'a TorchTensor> {
        self.take(1).map(|tensors| &tensors[0])
    }

    fn finish(self) -> Result<()> {
        if self.rest.is_empty() {
            return Ok(());
        }
        let expected = format_args!("{} long", self.len - self.rest.len());
        Err(Error::invalid(self.name, expected, format_args!("{} long", self.len)))
    }

    /// The buffers of the weights, which are first in a list unless a source has them.
    pub fn weights(&mut self, description: &Description) -> Result<&'a [TorchTensor]> {
        self.take(1 + usize::from(description.placement.is_some()))
    }

    /// The rest of a forward call's list: nothing, or what global decay needs.
    pub fn decay(mut self, call: &Call) -> Result<Option<(View<'a>, Upcoming<'a>)>> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let prev_iter = call.view("prev_iter", self.next()?)?;
        let upcoming = Upcoming {
            step: call.view("step", self.next()?)?,
            learning_rate: call.view("learning_rate", self.next()?)?,
            hyper: Some(call.view("hyper_parameters", self.next()?)?),
        };
        self.finish().map(|()| Some((prev_iter, upcoming)))
    }

    /// The rest of an update's list: the slots in their order, and the counters.
    pub fn state(
        mut self,
        call: &Call,
        description: &'a Description,
        [rate, hyper]: Settings<'a>,
    ) -> Result<(Slots<'a>, Carried<'a>)> {
        let mut slots = Slots::default();
        for (slot, extent) in description.optimizer.slots() {
            let placement =
                description.placement.as_ref().filter(|_| extent == Extent::Element && description.splits_state);
            let buffers = self.take(1 + usize::from(placement.is_some()))?;
            slots.set(slot, rows_mut(call, slot.name(), buffers, placement)?);
        }
        let missing = || Error::invalid("learning_rate", "a tensor", "None");
        let learning_rate = call.optional("learning_rate", rate)?.ok_or_else(missing)?;
        let progress = Progress {
            step: call.view_mut("step", self.next()?)?,
            counter: call.view_mut("rounding", self.next()?)?,
            skipped: call.view_mut("skipped", self.next()?)?,
            seed: None,
            hyper: call.optional("hyper_parameters", hyper)?,
        };
        self.finish().map(|()| (slots, Carried { learning_rate, progress }))
    }
}

/// `buffers` are one, or two with a placement.
pub fn rows<'a>(call: &Call, buffers: &'a [TorchTensor], placement: Option<&'a Placement>) -> Result<Rows<'a>> {
    let first = call.view("weights", &buffers[0])?;
    let Some(placement) = placement else { return Ok(first.into()) };
    Ok(Rows::split([first, call.view("weights", &buffers[1])?], placement))
}

/// As [`rows`], for writing.
pub fn rows_mut<'a>(
    call: &Call,
    name: &'static str,
    buffers: &'a [TorchTensor],
    placement: Option<&'a Placement>,
) -> Result<RowsMut<'a>> {
    let first = call.view_mut(name, &buffers[0])?;
    let Some(placement) = placement else { return Ok(first.into()) };
    Ok(RowsMut::split([first, call.view_mut(name, &buffers[1])?], placement))
}

/// One forward call's saved lookups, and the gradient of its output.
pub fn backward<'a>(
    call: &Call,
    plan: &Plan,
    saved: &'a TorchTensor,
    lookups: i64,
    gradient: &'a TorchTensor,
) -> Result<(Saved<'a>, View<'a>)> {
    let saved = call.view("saved", saved)?;
    let gradient = call.view("grad_output", gradient)?;
    Ok((Saved::from_view(&call.context, plan, saved, size("lookups", lookups)?, gradient.shape())?, gradient))
}
