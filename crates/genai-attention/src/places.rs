//! The slot mapping: each token's sequence, position and slot in the cache. `places.cuh` is the GPU's side.

use crate::layout::Layout;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{DType, Result, View};
use fbgemm_segments::check::{index, within};
use fbgemm_segments::{Ints, Operator};
use std::collections::HashSet;

/// Where each token of a call belongs. The lists are `I32` or `I64`, and are read on the device.
///
/// A token at position -1 is padding, and is left out. No two tokens should share a row of the cache: the CPU keeps
/// the later one, and a GPU may mix them.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "slot_mapping", alias = "seqpos")]
#[must_use]
pub struct Places<'a> {
    positions: View<'a>,
    sequences: Option<View<'a>>,
    cache_positions: Option<View<'a>>,
    valid_count: Option<View<'a>>,
    scales_known: Option<View<'a>>,
}

impl<'a> Places<'a> {
    /// Token `i` is at `positions[i]` of sequence `i`, as in decoding.
    pub fn new(positions: impl Into<View<'a>>) -> Self {
        let positions = positions.into();
        Self { positions, sequences: None, cache_positions: None, valid_count: None, scales_known: None }
    }

    /// Gives each token's sequence, so that a sequence can have many, as in prefill.
    pub fn with_sequences(self, sequences: impl Into<View<'a>>) -> Self {
        Self { sequences: Some(sequences.into()), ..self }
    }

    /// Stores tokens at other positions than they are rotated for, as a sliding window does.
    pub fn with_cache_positions(self, positions: impl Into<View<'a>>) -> Self {
        Self { cache_positions: Some(positions.into()), ..self }
    }

    /// Makes the tokens from `count[0]` on padding, so that one captured graph serves smaller batches.
    #[doc(alias = "actual_batch_size")]
    pub fn with_valid_count(self, count: impl Into<View<'a>>) -> Self {
        Self { valid_count: Some(count.into()), ..self }
    }

    /// For a cache with a scale per head: a `Bool` or `U8` for each token, which is zero if its sequence has no scales
    /// yet. [`Append`](crate::Append) leaves the rows of those tokens to [`QuantizePerHead`](crate::QuantizePerHead).
    pub fn with_scales_known(self, flags: impl Into<View<'a>>) -> Self {
        Self { scales_known: Some(flags.into()), ..self }
    }
}

/// [`Places`] with checked shapes.
pub(crate) struct CheckedPlaces<'a> {
    pub positions: Ints<'a>,
    pub sequences: Option<Ints<'a>>,
    pub cache_positions: Option<Ints<'a>>,
    pub valid_count: Option<Ints<'a>>,
    pub scales_known: Option<Dense<'a>>,
    /// The number of sequences that every tensor of the call has room for.
    pub max_sequences: usize,
}

/// A token that is not padding.
#[derive(Clone, Copy)]
pub(crate) struct Token {
    pub position: usize,
    pub sequence: usize,
    /// `page * page_size + position % page_size`, if the token is to be stored.
    pub slot: Option<usize>,
    pub has_scales: bool,
}

impl<'a> CheckedPlaces<'a> {
    pub(crate) fn new(op: &Operator<'_>, places: &Places<'a>, tokens: usize, max_sequences: usize) -> Result<Self> {
        let list = |name, view, len| -> Result<_> {
            let list = Ints::new(op, name, view)?;
            list.require_len(len)?;
            Ok(list)
        };
        let optional = |name, view: Option<View<'a>>, len| view.map(|view| list(name, view, len)).transpose();
        let flags = |view| {
            validate::vector("scales_known", &view, &[DType::Bool, DType::U8], op)?;
            validate::len("scales_known", &view, tokens)?;
            Dense::new(op, view)
        };
        Ok(Self {
            positions: list("seqpos", places.positions, tokens)?,
            sequences: optional("batch", places.sequences, tokens)?,
            cache_positions: optional("cache_seqpos", places.cache_positions, tokens)?,
            valid_count: optional("actual_batch_size", places.valid_count, 1)?,
            scales_known: places.scales_known.map(flags).transpose()?,
            max_sequences,
        })
    }

    pub(crate) fn tokens(&self) -> usize {
        self.positions.len()
    }

    /// Every token, or `None` for padding, on the CPU. No two have the same slot, and without a layout none has one.
    pub(crate) fn resolve(&self, layout: Option<&Layout<'_>>) -> Result<Vec<Option<Token>>> {
        let positions = self.positions.host()?;
        let sequences = self.sequences.as_ref().map(Ints::host).transpose()?;
        let valid_count = self.valid_count.as_ref().map(Ints::host).transpose()?.map_or(i64::MAX, |count| count.get(0));
        let scales_known = self.scales_known.as_ref().map(|flags| flags.view().as_bytes()).transpose()?;
        let resolve_one = |at: usize| {
            if at as i64 >= valid_count || positions.get(at) == -1 {
                return Ok(None);
            }
            let position = within("seqpos", at, positions.get(at), 0, i64::MAX as usize)?;
            let sequence = sequences.map_or(at as i64, |list| list.get(at));
            let sequence = index("batch", at, sequence, self.max_sequences)?;
            let slot = layout.map(|layout| self.slot(layout, at, sequence)).transpose()?;
            let has_scales = scales_known.is_none_or(|flags| flags[at] != 0);
            Ok(Some(Token { position, sequence, slot, has_scales }))
        };
        let mut tokens = (0..self.tokens()).map(resolve_one).collect::<Result<Vec<_>>>()?;
        // Of the tokens that share a slot, the last keeps it.
        let mut taken = HashSet::new();
        for token in tokens.iter_mut().flatten().rev() {
            token.slot = token.slot.filter(|&slot| taken.insert(slot));
        }
        Ok(tokens)
    }

    /// The slot of the token at index `at`, on the CPU.
    fn slot(&self, layout: &Layout<'_>, at: usize, sequence: usize) -> Result<usize> {
        let positions = self.cache_positions.as_ref().unwrap_or(&self.positions);
        let position = index(positions.name(), at, positions.host()?.get(at), layout.capacity)?;
        let page = layout.page(layout.host_block_table()?, sequence, position)?;
        Ok(page * layout.page_size + position % layout.page_size)
    }
}
