//! The batches that have been prefetched, and the guess which of them a lookup is.
//!
//! The host never reads a batch, so it guesses by address and size. A wrong guess costs time and changes no result.

use super::Lease;
use super::params::Sorted;
use fbgemm_core::Context;
use fbgemm_tbe_common::internal::batch::Checked;
use std::collections::VecDeque;

/// The most batches that wait for their lookup, and the most lookups of other batches that one waits through.
const MAX_WAITING: usize = 8;

/// What the host knows of a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Signature {
    indices: usize,
    lookups: usize,
    bags: usize,
}

impl Signature {
    pub fn of(batch: &Checked<'_>) -> Self {
        Self { indices: batch.indices.view().as_ptr().addr(), lookups: batch.lookups, bags: batch.bags }
    }

    fn has_size_of(&self, other: &Self) -> bool {
        self.lookups == other.lookups && self.bags == other.bags
    }
}

pub(super) enum Fetch {
    Done(Lease),
    /// Its keys are sorted on this context's stream, where the rest follows after the next lookup.
    Postponed(Context, Box<Sorted>),
}

struct Hint {
    signature: Signature,
    /// None if fetching has failed.
    fetch: Option<Fetch>,
    /// The lookups of other batches since.
    passed: usize,
}

/// Oldest first. Dropping a hint ends its lease.
#[derive(Default)]
pub(super) struct Hints(VecDeque<Hint>);

impl Hints {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn push(&mut self, signature: Signature, fetch: Fetch) {
        if self.0.len() == MAX_WAITING {
            self.0.pop_front();
        }
        self.0.push_back(Hint { signature, fetch: Some(fetch), passed: 0 });
    }

    /// The newest hint at the batch's address, or else the oldest of its size. Older ones were dropped, and go.
    pub fn take(&mut self, signature: Signature) -> Option<Fetch> {
        let same = self.0.iter().rposition(|hint| hint.signature == signature);
        let Some(index) = same.or_else(|| self.0.iter().position(|hint| hint.signature.has_size_of(&signature))) else {
            self.0.iter_mut().for_each(|hint| hint.passed += 1);
            self.0.retain(|hint| hint.passed < MAX_WAITING);
            return None;
        };
        self.0.drain(..=index).next_back()?.fetch
    }

    /// Every hint's fetch, to be finished.
    pub fn fetches(&mut self) -> impl Iterator<Item = &mut Option<Fetch>> {
        self.0.iter_mut().map(|hint| &mut hint.fetch)
    }

    /// The size of the spill rows of those that have no lease yet.
    pub fn spilled_bytes(&self) -> usize {
        let bytes = |hint: &Hint| match &hint.fetch {
            Some(Fetch::Postponed(_, sorted)) => sorted.memory.spilled_bytes(),
            _ => 0,
        };
        self.0.iter().map(bytes).sum()
    }
}
