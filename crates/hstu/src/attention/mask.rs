//! Which keys each query sees. `mask.cuh` has the same rules for kernels.

use super::sequences::Sequence;
use crate::rows::MAX_TOKENS;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, View};
use std::ops::Range;

/// A side of a window that has no limit.
pub(crate) const UNLIMITED: i32 = 1 << 30;
/// The query tokens that share an [`IntervalSummary`].
#[cfg(feature = "gpu")]
pub(crate) const SUMMARY_TOKENS: usize = 32;

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("mask.cuh", types(Sequence, MaskRule), constants(UNLIMITED, SUMMARY_TOKENS));

/// Which keys each query sees.
///
/// A sequence is its contexts, then its history, then its targets. If it has fewer queries than keys, the queries are
/// its last positions. This is a causal mask with two contexts, and three targets in groups of one:
///
/// ```text
///           keys
/// context   x x x x . . .
/// context   x x x x . . .
/// history   x x x . . . .
/// history   x x x x . . .
/// target    x x x x x . .
/// target    x x x x . x .
/// target    x x x x . . x
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Mask<'a> {
    left: Option<usize>,
    right: Option<usize>,
    pub(super) contexts: Option<View<'a>>,
    pub(super) context_count: usize,
    pub(super) targets: Option<View<'a>>,
    group: usize,
    full: usize,
    intervals: Option<View<'a>>,
}

impl<'a> Mask<'a> {
    /// Every query sees every key of its sequence.
    pub fn none() -> Self {
        Self::window(None, None)
    }

    /// A query sees its own position and the earlier ones.
    pub fn causal() -> Self {
        Self::window(None, Some(0))
    }

    /// A query at position `i` sees the keys from `i - left` to `i + right`. `None` is no limit.
    ///
    /// Contexts and targets need a `right` of 0. For the window, all contexts then count as one position, and so do all
    /// targets.
    #[doc(alias = "window_size", alias = "max_attn_len")]
    pub fn window(left: Option<usize>, right: Option<usize>) -> Self {
        Self { left, right, contexts: None, context_count: 0, targets: None, group: 1, full: 0, intervals: None }
    }

    /// How many of each sequence's first positions are contexts, which see all that is not a target.
    #[doc(alias = "num_contexts")]
    pub fn with_contexts(self, counts: impl Into<View<'a>>) -> Self {
        Self { contexts: Some(counts.into()), context_count: 0, ..self }
    }

    /// As [`Mask::with_contexts`], with one count for all sequences that are long enough.
    #[doc(alias = "contextual_seq_len")]
    pub fn with_context_count(self, count: usize) -> Self {
        Self { contexts: None, context_count: count, ..self }
    }

    /// How many of each sequence's last positions are targets. Of the targets, one sees only its group up to itself.
    #[doc(alias = "num_targets")]
    pub fn with_targets(self, counts: impl Into<View<'a>>) -> Self {
        Self { targets: Some(counts.into()), ..self }
    }

    /// How many consecutive targets make a group. The default is 1.
    pub fn with_target_group_size(self, size: usize) -> Self {
        Self { group: size, ..self }
    }

    /// Unless `count` is 0, the window's left side limits neither the last `count` positions of the history nor the
    /// targets.
    #[doc(alias = "min_full_attn_seq_len")]
    pub fn with_full_attention_for_last(self, count: usize) -> Self {
        Self { full: count, ..self }
    }

    /// Narrows each query's keys to `0..f[0]`, `f[1]..f[2]`, `f[3]..f[4]` and so on, where `f` is its column of `bounds`.
    /// That is `I32`, of shape `[heads or 1, an odd number, query tokens or more]`.
    #[doc(alias = "func")]
    pub fn with_intervals(self, bounds: impl Into<View<'a>>) -> Self {
        Self { intervals: Some(bounds.into()), ..self }
    }

    pub(super) fn rule(&self, context: &Context, query_tokens: usize, heads: usize) -> Result<MaskRule> {
        let needs_causal = [
            ("num_contexts", self.contexts.is_some() || self.context_count > 0),
            ("num_targets", self.targets.is_some()),
        ];
        if let Some((name, _)) = needs_causal.iter().find(|(_, given)| *given && self.right != Some(0)) {
            let right = self.right.map_or("unlimited".to_owned(), |right| right.to_string());
            let sentence = format_args!("`{name}` needs a causal mask, but the window's right side is {right}");
            return Err(Error::bad_argument(name, sentence));
        }
        if self.group == 0 {
            return Err(Error::invalid("target_group_size", "at least 1", 0));
        }
        let side = |side: Option<usize>| side.map_or(UNLIMITED, |side| side.min(UNLIMITED as usize) as i32);
        let mut rule = MaskRule {
            left: side(self.left),
            right: side(self.right),
            group: self.group.min(MAX_TOKENS) as i32,
            full: self.full.min(MAX_TOKENS) as i32,
            bounds: std::ptr::null(),
            strides: [0; 3],
            summaries: std::ptr::null_mut(),
            summaries_per_head: 0,
            intervals: 0,
        };
        let Some(bounds) = &self.intervals else { return Ok(rule) };
        validate::device("func", bounds, context)?;
        validate::dtype("func", bounds, &[DType::I32])?;
        let [own_heads, count, tokens] = validate::axes("func", bounds)?;
        if ![1, heads].contains(&own_heads) || count % 2 == 0 || count >= 1 << 16 || tokens < query_tokens {
            let expected = format_args!("of shape [{heads} or 1, an odd number below 65536, {query_tokens} or more]");
            return Err(Error::invalid("func", expected, format_args!("of shape {:?}", bounds.shape())));
        }
        let strides = bounds.strides();
        rule.bounds = bounds.as_ptr().cast();
        rule.strides = [if own_heads == 1 { 0 } else { strides[0] }, strides[1], strides[2]];
        rule.intervals = count.div_ceil(2) as u32;
        Ok(rule)
    }
}

/// What one of the caller's intervals is for any, and for all, of some consecutive query tokens.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct IntervalSummary {
    any_begin: i32,
    any_end: i32,
    all_begin: i32,
    all_end: i32,
}

/// The part of a checked [`Mask`] that all sequences share.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct MaskRule {
    pub left: i32,
    pub right: i32,
    pub group: i32,
    pub full: i32,
    /// Those of the caller's intervals, or null.
    pub bounds: *const i32,
    /// In elements: of a head, a bound and a token.
    pub strides: [usize; 3],
    /// On a GPU: `[heads, chunks of tokens, intervals]`.
    pub summaries: *mut IntervalSummary,
    /// It is 0 if the heads share their intervals.
    pub summaries_per_head: usize,
    pub intervals: u32,
}

impl MaskRule {
    /// Calls `visit` with ranges of keys, which may overlap, that together are those which a query sees.
    ///
    /// # Safety
    /// The bounds must be on the CPU, and the head and the query's token must be among theirs.
    pub unsafe fn each_visible(
        &self,
        sequence: &Sequence,
        head: usize,
        query: usize,
        mut visit: impl FnMut(Range<usize>),
    ) {
        let mut emit = |begin: i32, end: i32| {
            if begin < end {
                visit(begin as usize..end as usize);
            }
        };
        for keys in self.keys_of(sequence, query) {
            if self.bounds.is_null() {
                emit(keys.start, keys.end);
                continue;
            }
            let column = head * self.strides[0] + (sequence.query_start as usize + query) * self.strides[2];
            // SAFETY: the caller's promise, and there are `2 * intervals - 1` bounds.
            let bound = |number: usize| unsafe { self.bounds.add(column + number * self.strides[1]).read() };
            for number in 0..self.intervals as usize {
                let begin = if number == 0 { 0 } else { bound(2 * number - 1) };
                emit(begin.max(keys.start), bound(2 * number).min(keys.end));
            }
        }
    }

    /// Before the caller's intervals: the keys that a query sees of the history, and of the targets.
    fn keys_of(&self, sequence: &Sequence, query: usize) -> [Range<i32>; 2] {
        let Sequence { contexts, history, .. } = *sequence;
        let at = query as i32 + sequence.shift();
        let window_begin = at.min(history) - self.left;
        let sees_all_before = window_begin < contexts.max(1) || (self.full > 0 && at >= history - self.full);
        let begin = if sees_all_before { 0 } else { window_begin };
        let end = if at.max(0) < contexts { history } else { history.min(at + self.right + 1) };
        let targets = if at >= history { at - (at - history) % self.group..at + 1 } else { 0..0 };
        [begin..end, targets]
    }
}
