//! The checks of a call's types and shapes.

use super::problem::{Bias, PageTable, Problem, Score};
use super::sequences::{Batch, PageLists, Slots};
use super::{Attention, Job, Pages};
use crate::rows::{self, Copies, MAX_TOKENS, Rows};
use fbgemm_core::internal::validate;
use fbgemm_core::{DType, Error, Result, View};
use fbgemm_segments::{Ints, Operator};
use std::ptr::{null, null_mut};

/// A list with an entry for each sequence.
fn counts<'a>(op: &Operator<'_>, name: &'static str, list: View<'a>, sequences: usize) -> Result<Ints<'a>> {
    let list = Ints::vector(op, name, list)?;
    list.require_len(sequences)?;
    Ok(list)
}

impl<'a> Attention<'a> {
    pub(super) fn check(&self, op: &Operator<'_>) -> Result<Job<'a>> {
        let dtype = self.queries.dtype();
        let [query_tokens, heads, dim] = rows::extents(op, "q", &self.queries)?;
        let [key_tokens, ..] = rows::extents(op, "k", &self.keys)?;
        let [.., value_dim] = rows::extents(op, "v", &self.values)?;
        let key_tokens = if self.pages.is_some() { query_tokens } else { key_tokens };
        rows::require(op, "k", &self.keys, dtype, &[key_tokens, heads, dim])?;
        rows::require(op, "v", &self.values, dtype, &[key_tokens, heads, value_dim])?;
        let alpha = rows::alpha(self.alpha, dim)?;
        if !self.scale.is_normal() {
            return Err(Error::invalid("scale", "finite and not zero", self.scale));
        }

        let mut batch = self.batch(op)?;
        let mut copies = Copies::default();
        let mut problem = Problem {
            queries: copies.rows(op, self.queries)?,
            keys: copies.rows(op, self.keys)?,
            values: copies.rows(op, self.values)?,
            output: Rows::NONE,
            output_gradient: Rows::NONE,
            query_gradient: Rows::NONE,
            key_gradient: Rows::NONE,
            value_gradient: Rows::NONE,
            log_sums: null_mut(),
            log_sum_gradient: null(),
            deltas: null_mut(),
            bias: Bias::NONE,
            bias_gradient: Bias::NONE,
            pages: PageTable::NONE,
            rule: self.mask.rule(op, query_tokens, heads)?,
            query_scales: null(),
            query_scale_stride: 0,
            alpha,
            scale: self.scale,
            heads: heads as u32,
            dtype,
            score: self.score,
        };
        if let Some(bias) = self.bias {
            batch.longest = self.check_bias(op, &bias, batch.len())?;
            problem.bias = Bias::of(&copies.with_contiguous_rows(op, bias)?);
        }
        if let Some(scales) = &self.query_scales {
            problem.query_scale_stride = self.check_query_scales(op, scales)?;
            problem.query_scales = scales.as_ptr().cast();
        }
        if let (Some(pages), Some(lists)) = (&self.pages, &batch.pages) {
            problem.pages = self.page_table(op, pages, &lists.ids)?;
        }
        Ok(Job {
            problem,
            batch,
            copies,
            #[cfg(feature = "gpu")]
            is_portable: self.is_portable,
        })
    }

    fn batch(&self, op: &Operator<'_>) -> Result<Batch<'a>> {
        let key_offsets = Ints::offsets(op, self.names.key_offsets, self.key_offsets)?;
        let sequences = key_offsets.len() - 1;
        if sequences > MAX_TOKENS {
            return Err(Error::invalid(
                key_offsets.name(),
                format_args!("of at most {MAX_TOKENS} sequences"),
                sequences,
            ));
        }
        let optional = |name, list: Option<View<'a>>| list.map(|list| counts(op, name, list, sequences)).transpose();
        let page_lists = |pages: &Pages<'a>| {
            let ids = Ints::vector(op, "page_ids", pages.ids)?;
            if ids.len() > MAX_TOKENS {
                return Err(Error::invalid("page_ids", format_args!("at most {MAX_TOKENS} long"), ids.len()));
            }
            let offsets = counts(op, "page_offsets", pages.offsets, sequences + 1)?;
            Ok(PageLists { offsets, ids, last_lengths: counts(op, "last_page_lens", pages.last_lengths, sequences)? })
        };
        Ok(Batch {
            queries: Slots {
                offsets: counts(op, self.names.query_offsets, self.query_offsets, sequences + 1)?,
                used: optional("seqused_q", self.used_queries)?,
            },
            keys: Slots { offsets: key_offsets, used: optional("seqused_k", self.used_keys)? },
            contexts: optional("num_contexts", self.mask.contexts)?,
            context_count: self.mask.context_count.min(MAX_TOKENS),
            targets: optional("num_targets", self.mask.targets)?,
            pages: self.pages.as_ref().map(page_lists).transpose()?,
            longest: MAX_TOKENS,
        })
    }

    /// Returns the length of the longest sequence that it covers.
    fn check_bias(&self, op: &Operator<'_>, bias: &View<'_>, sequences: usize) -> Result<usize> {
        let name = self.names.bias;
        let heads = self.queries.shape()[1];
        validate::device(name, bias, op)?;
        validate::dtype(name, bias, &[self.queries.dtype()])?;
        match *bias.shape() {
            [count, own_heads, rows, columns] if count == sequences && [1, heads].contains(&own_heads) => {
                Ok(rows.min(columns).min(MAX_TOKENS))
            }
            ref shape => {
                let expected = format_args!("of shape [{sequences}, {heads} or 1, the longest length, the same]");
                Err(Error::invalid(name, expected, format_args!("of shape {shape:?}")))
            }
        }
    }

    /// Returns their stride.
    fn check_query_scales(&self, op: &Operator<'_>, scales: &View<'_>) -> Result<usize> {
        if self.score == Score::Softmax {
            return Err(Error::bad_argument("attn_scale", "`attn_scale` is given, but a softmax takes none"));
        }
        validate::device("attn_scale", scales, op)?;
        validate::dtype("attn_scale", scales, &[DType::F32])?;
        if scales.len() == 1 {
            return Ok(0);
        }
        validate::shape("attn_scale", scales, &self.queries.shape()[..1])?;
        Ok(scales.strides()[0])
    }

    fn page_table(&self, op: &Operator<'_>, pages: &Pages<'_>, ids: &Ints<'_>) -> Result<PageTable> {
        let cache = &pages.cache;
        let dtype = self.queries.dtype();
        let [count, _, page_size, ..] = validate::axes::<5>("kv_cache", cache)?;
        let [_, heads, dim] = validate::axes("k", &self.keys)?;
        validate::shape("v", &self.values, self.keys.shape())?;
        rows::require(op, "kv_cache", cache, dtype, &[count, 2, page_size, heads, dim])?;
        if !(1..=MAX_TOKENS).contains(&page_size) {
            let expected = format_args!("in pages of 1 to {MAX_TOKENS} tokens");
            return Err(Error::invalid("kv_cache", expected, format_args!("of shape {:?}", cache.shape())));
        }
        if !rows::has_contiguous_rows(cache) {
            let found = format_args!("strided by {:?}", cache.strides());
            return Err(Error::invalid("kv_cache", "contiguous along its last axis", found));
        }
        Ok(PageTable {
            keys: Rows::of(cache),
            values: Rows::of(&cache.narrow(1, 1, 1)?),
            page_pitch: cache.strides()[0].wrapping_mul(dtype.size()),
            pages: count,
            ids: ids.view().as_ptr(),
            wide_ids: ids.dtype() == DType::I64,
        })
    }
}
