//! The lists of tensors that the training operators take, in the order that `_tbe/storage.py` has them.

use super::description::Description;
use crate::borrows::Borrows;
use crate::ops::check_len;
use crate::tensor::TorchTensor;
use fbgemm::tbe::ops::{Rows, RowsMut};
use fbgemm::{Error, Result, View};
use fbgemm_tbe_common::internal::Placement;
use fbgemm_tbe_training::{Carried, Extent, Progress, Slots, Upcoming};

/// A store has its own, and gets neither.
pub struct Settings<'a> {
    pub learning_rate: Option<View<'a>>,
    pub hyper_parameters: Option<View<'a>>,
}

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
        let too_short = || {
            Error::bad_argument(
                self.name,
                format_args!("`{}` has {} tensors, too few for this module", self.name, self.len),
            )
        };
        self.rest.split_off(..count).ok_or_else(too_short)
    }

    fn next(&mut self) -> Result<&'a TorchTensor> {
        self.take(1).map(|tensors| &tensors[0])
    }

    fn finish(self) -> Result<()> {
        check_len(self.name, self.len, self.len - self.rest.len())
    }

    /// The buffers of the weights, which are first in a list unless a source has them.
    pub fn weights(&mut self, description: &Description) -> Result<&'a [TorchTensor]> {
        self.take(1 + usize::from(description.placement.is_some()))
    }

    /// The rest of a forward call's list: nothing, or what global decay needs.
    pub fn decay(mut self, borrows: &Borrows) -> Result<Option<(View<'a>, Upcoming<'a>)>> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let prev_iter = borrows.view("prev_iter", self.next()?)?;
        let upcoming = Upcoming {
            step: borrows.view("step", self.next()?)?,
            learning_rate: borrows.view("learning_rate", self.next()?)?,
            hyper: Some(borrows.view("hyper_parameters", self.next()?)?),
        };
        self.finish()?;
        Ok(Some((prev_iter, upcoming)))
    }

    /// The rest of an update's list: the slots in their order, and the counters.
    pub fn state(
        mut self,
        borrows: &Borrows,
        description: &'a Description,
        settings: Settings<'a>,
    ) -> Result<(Slots<'a>, Carried<'a>)> {
        let mut slots = Slots::default();
        for (slot, extent) in description.optimizer.slots() {
            let placement =
                description.placement.as_ref().filter(|_| extent == Extent::Element && description.splits_state);
            let buffers = self.take(1 + usize::from(placement.is_some()))?;
            slots.set(slot, rows_mut(borrows, slot.name(), buffers, placement)?);
        }
        let missing = || Error::invalid("learning_rate", "a tensor", "None");
        let learning_rate = settings.learning_rate.ok_or_else(missing)?;
        let progress = Progress {
            step: borrows.view_mut("step", self.next()?)?,
            counter: borrows.view_mut("rounding", self.next()?)?,
            skipped: borrows.view_mut("skipped", self.next()?)?,
            seed: None,
            hyper: settings.hyper_parameters,
        };
        self.finish()?;
        Ok((slots, Carried { learning_rate, progress }))
    }
}

/// `buffers` are one, or two with a placement.
pub fn rows<'a>(borrows: &Borrows, buffers: &'a [TorchTensor], placement: Option<&'a Placement>) -> Result<Rows<'a>> {
    let first = borrows.view("weights", &buffers[0])?;
    let Some(placement) = placement else { return Ok(first.into()) };
    Ok(Rows::split([first, borrows.view("weights", &buffers[1])?], placement))
}

/// As [`rows`], for writing.
pub fn rows_mut<'a>(
    borrows: &Borrows,
    name: &'static str,
    buffers: &'a [TorchTensor],
    placement: Option<&'a Placement>,
) -> Result<RowsMut<'a>> {
    let first = borrows.view_mut(name, &buffers[0])?;
    let Some(placement) = placement else { return Ok(first.into()) };
    Ok(RowsMut::split([first, borrows.view_mut(name, &buffers[1])?], placement))
}
