//! Quantizing queries, keys and values to FP8 with a scale for each sequence and head.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::layout::MAX_HEAD_DIM;
use crate::places::CheckedPlaces;
use crate::writer::CacheWriter;
use crate::{CacheFormat, KvCacheMut, Places};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::Operator;

/// A head's scale leaves room for this many times its amax.
const HEADROOM: f32 = 64.0;
/// The largest magnitude that any scale covers.
const MAX_AMAX: f32 = 12_000.0;

/// Quantizes tokens to E4M3 by the largest magnitudes that [`Append::largest`](crate::Append::largest) has found.
///
/// A sequence's queries share one scale, which takes their largest magnitude to 448. The scale of a head of keys or
/// values must serve later tokens too, so it leaves room for 64 times the largest. No scale reaches beyond 12,000.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_genai_attention::{Places, QuantizePerHead};
///
/// // One token, with a query, a key and a value of 8 elements.
/// let context = Context::cpu();
/// let heads = View::from(&[56.0f32; 24]).reshape(&[1, 3, 8])?;
/// let largest = View::from(&[56.0f32; 3]).reshape(&[1, 3])?;
/// let mut codes = context.zeros(DType::F8E4M3, &[1, 1, 8])?;
/// let scales = QuantizePerHead::new(heads, largest, Places::new(&[0i32])).run_into(&context, &mut codes)?;
/// assert_eq!(context.to_vec::<f32>(&scales)?, [0.125]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
#[doc(alias = "quantize_qkv_per_head")]
pub struct QuantizePerHead<'a> {
    qkv: View<'a>,
    amax: View<'a>,
    places: Places<'a>,
    sequences: Option<usize>,
    cache: Option<KvCacheMut<'a>>,
}

/// One checked call.
struct Job<'a> {
    writer: Option<CacheWriter<'a>>,
    places: CheckedPlaces<'a>,
    /// Both are contiguous.
    qkv: View<'a>,
    amax: View<'a>,
    query_heads: usize,
    kv_heads: usize,
    head_dim: usize,
    query_codes: Shared<u8>,
    query_scales: Shared<f32>,
}

impl<'a> QuantizePerHead<'a> {
    /// `heads` is `[tokens, heads, head_dim]`, with each token's queries, keys and values in turn. `largest` is
    /// `F32`, and `[sequences, heads]`.
    pub fn new(heads: impl Into<View<'a>>, largest: impl Into<View<'a>>, places: Places<'a>) -> Self {
        Self { qkv: heads.into(), amax: largest.into(), places, sequences: None, cache: None }
    }

    /// The rows of the result. The default is those of `largest`.
    pub fn sequences(self, count: usize) -> Self {
        Self { sequences: Some(count), ..self }
    }

    /// A cache of [`CacheFormat::Fp8PerHead`], which gets the scales, keys and values of the tokens for which
    /// [`Places::with_scales_known`] has a zero.
    pub fn cache(self, cache: KvCacheMut<'a>) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// Writes the queries' codes, which are `[tokens, query heads, head_dim]` and zero for padding. Returns their
    /// scales as `[sequences, KV heads]`, with zeros for a sequence that has no token.
    ///
    /// # Errors
    /// As for [`Append::run`](crate::Append::run).
    pub fn run_into<'b>(mut self, context: &Context, codes: impl Into<ViewMut<'b>>) -> Result<Tensor> {
        let mut codes = codes.into();
        Operator::run(context, "quantize_qkv_per_head", |op| {
            let [tokens, query_heads, head_dim] = validate::axes("XQ_O", &codes.view())?;
            let [amax_rows, qkv_heads] = validate::axes("amax", &self.amax)?;
            let kv_heads = qkv_heads.saturating_sub(query_heads) / 2;
            if kv_heads == 0 || qkv_heads != query_heads + 2 * kv_heads || qkv_heads >= 1 << 30 {
                let sentence = format_args!(
                    "`amax` has shape {:?}, but needs a column for each of the {query_heads} query heads and two for \
                     each KV head, fewer than 2^30 in all",
                    self.amax.shape()
                );
                return Err(Error::bad_argument("amax", sentence));
            }
            if !(1..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(8) {
                let sentence =
                    format_args!("`XQ_O` has a head dim of {head_dim}, but needs a multiple of 8 up to {MAX_HEAD_DIM}");
                return Err(Error::bad_argument("XQ_O", sentence));
            }
            let check = |name: &str, view: View<'_>, dtypes: &[DType]| {
                validate::device(name, &view, op)?;
                validate::dtype(name, &view, dtypes)
            };
            check("XQKV", self.qkv, FLOATS)?;
            check("amax", self.amax, &[DType::F32])?;
            check("XQ_O", codes.view(), &[DType::F8E4M3])?;
            validate::shape("XQKV", &self.qkv, &[tokens, qkv_heads, head_dim])?;
            let writer = self.cache.as_mut().map(|cache| CacheWriter::new(op, cache)).transpose()?;
            let layout = writer.as_ref().map(|writer| &writer.layout);
            if let Some(layout) = layout
                && (layout.format != CacheFormat::Fp8PerHead
                    || layout.kv_heads != kv_heads
                    || layout.head_dim != head_dim)
            {
                let expected = format_args!("Fp8PerHead, with {kv_heads} heads of {head_dim}");
                let found = format_args!("{:?}, with {} of {}", layout.format, layout.kv_heads, layout.head_dim);
                return Err(Error::invalid("cache_K", expected, found));
            }

            let sequences = self.sequences.unwrap_or(amax_rows);
            let max_sequences = sequences.min(amax_rows).min(layout.map_or(1 << 30, |layout| layout.sequences));
            let places = CheckedPlaces::new(op, &self.places, tokens, max_sequences)?;
            let scales = op.zeros(DType::F32, &[sequences, kv_heads])?;
            let qkv = Dense::new(op, self.qkv)?;
            let amax = Dense::new(op, self.amax)?;
            let job = Job {
                writer,
                places,
                qkv: qkv.view(),
                amax: amax.view(),
                query_heads,
                kv_heads,
                head_dim,
                query_codes: Shared(codes.as_mut_ptr()),
                query_scales: Shared(scales.data()),
            };
            // SAFETY: the job's pointers are those of the tensors that were just checked or made.
            unsafe { on_device!(run(op, &job)) }?;
            Ok(scales)
        })
    }
}
