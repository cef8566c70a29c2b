//! The batches that have been prefetched, and the guess which of them a lookup is.
//!
//! The host never reads a batch, so it guesses by address and size. A wrong guess costs time and changes no result.

use super::PinnedBatch;
use super::populate::Sorted;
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
    Done(PinnedBatch),
    /// Its keys are sorted on this context's stream, where the rest follows after the next lookup.
    Postponed {
        context: Context,
        sorted: Box<Sorted>,
    },
}

struct Prefetch {
    signature: Signature,
    /// None if fetching has failed.
    fetch: Option<Fetch>,
    /// The lookups of other batches since.
    passed: usize,
}

/// Oldest first. Dropping one unpins its rows.
#[derive(Default)]
pub(super) struct Prefetches {
    waiting: VecDeque<Prefetch>,
}

impl Prefetches {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn clear(&mut self) {
        self.waiting.clear();
    }

    pub fn push(&mut self, signature: Signature, fetch: Fetch) {
        if self.waiting.len() == MAX_WAITING {
            self.waiting.pop_front();
        }
        self.waiting.push_back(Prefetch { signature, fetch: Some(fetch), passed: 0 });
    }

    /// The newest prefetch at the batch's address, or else the oldest of its size. Older ones count as abandoned.
    pub fn take(&mut self, signature: Signature) -> Option<Fetch> {
        let same = self.waiting.iter().rposition(|prefetch| prefetch.signature == signature);
        let similar = || self.waiting.iter().position(|prefetch| prefetch.signature.has_size_of(&signature));
        let Some(index) = same.or_else(similar) else {
            for prefetch in &mut self.waiting {
                prefetch.passed += 1;
            }
            self.waiting.retain(|prefetch| prefetch.passed < MAX_WAITING);
            return None;
        };
        self.waiting.drain(..=index).next_back()?.fetch
    }

    /// Every prefetch's fetch, to be finished.
    pub fn fetches(&mut self) -> impl Iterator<Item = &mut Option<Fetch>> {
        self.waiting.iter_mut().map(|prefetch| &mut prefetch.fetch)
    }

    /// The size of the spill rows of those that are not pinned yet.
    pub fn spilled_bytes(&self) -> usize {
        let bytes = |prefetch: &Prefetch| match &prefetch.fetch {
            Some(Fetch::Postponed { sorted, .. }) => sorted.memory.spilled_bytes(),
            _ => 0,
        };
        self.waiting.iter().map(bytes).sum()
    }
}
