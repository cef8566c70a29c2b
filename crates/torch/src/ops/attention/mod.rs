//! Attention over ragged sequences: the operators behind our Python functions, and FBGEMM's.

mod general;
mod pool;
mod varlen;

use crate::arguments::TensorArgMut;
use crate::tensor::{byte_range, overlap};
use fbgemm::hstu::internal::Names;
use fbgemm::hstu::{Attention, Mask, Pages};
use fbgemm::{Context, Error, Result, Tensor, View};

/// What every interface comes down to. A negative side of the window is unlimited.
struct Call<'a> {
    names: Names,
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    query_offsets: View<'a>,
    key_offsets: View<'a>,
    seqused_q: Option<View<'a>>,
    seqused_k: Option<View<'a>>,
    alpha: f64,
    divisor: i64,
    softmax: bool,
    window: [i64; 2],
    num_contexts: Option<View<'a>>,
    contextual_seq_len: usize,
    num_targets: Option<View<'a>>,
    target_group_size: usize,
    min_full_attn_seq_len: usize,
    func: Option<View<'a>>,
    bias: Option<View<'a>>,
    attn_scale: Option<View<'a>>,
}

impl<'a> Call<'a> {
    fn mask(&self) -> Mask<'a> {
        let [left, right] = self.window.map(|side| usize::try_from(side).ok());
        let mut mask = Mask::window(left, right)
            .with_context_count(self.contextual_seq_len)
            .with_target_group_size(self.target_group_size)
            .with_full_attention_for_last(self.min_full_attn_seq_len);
        if let Some(counts) = self.num_contexts {
            mask = mask.with_contexts(counts);
        }
        if let Some(counts) = self.num_targets {
            mask = mask.with_targets(counts);
        }
        if let Some(bounds) = self.func {
            mask = mask.with_intervals(bounds);
        }
        mask
    }

    fn attention(&self, learns_bias: bool) -> Result<Attention<'a>> {
        // A batch of empty sequences has a longest length of 0, and nothing to divide.
        if self.divisor < 0 || (self.divisor == 0 && !self.q.is_empty()) {
            return Err(Error::invalid(self.names.divisor, "at least 1", self.divisor).during(self.names.operator));
        }
        let mut attention = Attention::new(self.q, self.k, self.v, self.key_offsets)
            .query_offsets(self.query_offsets)
            .mask(self.mask())
            .alpha(self.alpha as f32)
            .scale((self.divisor.max(1) as f32).recip())
            .named(self.names);
        if self.softmax {
            attention = attention.softmax();
        }
        if let Some(counts) = self.seqused_q {
            attention = attention.used_queries(counts);
        }
        if let Some(counts) = self.seqused_k {
            attention = attention.used_keys(counts);
        }
        if let Some(bias) = self.bias {
            attention = if learns_bias { attention.learned_bias(bias) } else { attention.bias(bias) };
        }
        if let Some(scales) = self.attn_scale {
            attention = attention.query_scales(scales);
        }
        Ok(attention)
    }

    /// `paging` is the cache, the offsets of the pages, their ids and the last ones' lengths: all or none.
    fn paged_attention(&self, paging: [Option<View<'a>>; 4]) -> Result<Attention<'a>> {
        let attention = self.attention(false)?;
        if let [Some(cache), Some(offsets), Some(ids), Some(last_lengths)] = paging {
            return Ok(attention.pages(Pages::new(cache, offsets, ids, last_lengths)));
        }
        let names = ["kv_cache", "page_offsets", "page_ids", "last_page_lens"];
        match (paging.iter().position(Option::is_some), paging.iter().position(Option::is_none)) {
            (Some(given), Some(missing)) => {
                let expected = format_args!("given with `{}`", names[given]);
                Err(Error::invalid(names[missing], expected, "None").during(self.names.operator))
            }
            _ => Ok(attention),
        }
    }

    /// Writes the gradients of SiLU attention into tensors with any strides, and returns that of a learned bias.
    fn backward_into(
        &self,
        context: &Context,
        learns_bias: bool,
        dout: View<'_>,
        destinations: [TensorArgMut<'_>; 3],
    ) -> Result<Option<Tensor>> {
        // SAFETY: these views are only written through.
        let [dq, dk, dv] = destinations.map(|destination| unsafe { destination.tensor.view(destination.name) });
        let views = [dq?, dk?, dv?];
        let lists = [Some(self.query_offsets), Some(self.key_offsets), self.seqused_q, self.seqused_k];
        let others = [self.num_contexts, self.num_targets, self.func, self.bias, self.attn_scale];
        for input in lists.iter().chain(&others).flatten() {
            if let Some(at) = views.iter().position(|view| overlap(&byte_range(view), &byte_range(input))) {
                let name = destinations[at].name;
                return Err(Error::bad_argument(
                    name,
                    format_args!("`{name}` is written, but overlaps an input in memory"),
                ));
            }
        }
        // SAFETY: the tensors are the operator's to write, and are apart from the inputs that the call does not check.
        unsafe { self.attention(learns_bias)?.backward_through(context, None, dout, views) }
    }
}
