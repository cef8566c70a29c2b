//! Quantizing queries, keys and values to FP8 with a scale for each sequence and head.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::places::Lists;
use crate::store::Store;
use crate::{CacheFormat, KvCacheMut, Places};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::Operator;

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
/// let (heads, largest) = (View::from(&[56.0f32; 24]).reshape(&[1, 3, 8])?, View::from(&[56.0f32; 3]).reshape(&[1, 3])?);
/// let mut codes = context.zeros(DType::F8E4M3, &[1, 1, 8])?;
/// let scales = QuantizePerHead::new(heads, largest, Places::new(&[0i32])).run_into(&context, &mut codes)?;
/// assert_eq!(context.to_vec::<f32>(&scales)?, [0.125]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
#[doc(alias = "quantize_qkv_per_head")]
pub struct QuantizePerHead<'a> {
    heads: View<'a>,
    largest: View<'a>,
    places: Places<'a>,
    sequences: Option<usize>,
    cache: Option<KvCacheMut<'a>>,
}

/// One checked call.
struct Job<'a> {
    store: Option<Store<'a>>,
    places: Lists<'a>,
    /// Both are contiguous.
    heads: View<'a>,
    largest: View<'a>,
    /// The heads of the queries and of the keys, and their width.
    shape: [usize; 3],
    codes: *mut u8,
    scales: *mut f32,
}

// SAFETY: only `unsafe` functions follow the pointers, and their tasks write apart.
unsafe impl Sync for Job<'_> {}

impl<'a> QuantizePerHead<'a> {
    /// `heads` is `[tokens, heads, width]`, with each token's queries, keys and values in turn. `largest` is `F32`, and
    /// `[sequences, heads]`.
    pub fn new(heads: impl Into<View<'a>>, largest: impl Into<View<'a>>, places: Places<'a>) -> Self {
        Self { heads: heads.into(), largest: largest.into(), places, sequences: None, cache: None }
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

    /// Writes the queries' codes, which are `[tokens, query heads, width]` and zero for padding. Returns their scales as
    /// `[sequences, key heads]`, with zeros for a sequence that has no token.
    ///
    /// # Errors
    /// As for [`Append::run`](crate::Append::run).
    pub fn run_into<'b>(mut self, context: &Context, codes: impl Into<ViewMut<'b>>) -> Result<Tensor> {
        let mut codes = codes.into();
        Operator::run(context, "quantize_qkv_per_head", |op| {
            let [tokens, query_heads, width] = validate::axes("XQ_O", &codes.view())?;
            let [rows, columns] = validate::axes("amax", &self.largest)?;
            let heads = columns.saturating_sub(query_heads) / 2;
            if heads == 0 || columns != query_heads + 2 * heads || columns >= 1 << 30 {
                let expected =
                    format_args!("of a column for each of {query_heads} queries, and for each key and value");
                return Err(Error::invalid("amax", expected, format_args!("of shape {:?}", self.largest.shape())));
            }
            if !(1..=crate::layout::MAX_WIDTH).contains(&width) || !width.is_multiple_of(8) {
                return Err(Error::invalid("XQ_O", "of heads of 8 to 256 elements, in eights", width));
            }
            for (name, view, types) in [
                ("XQKV", self.heads, FLOATS),
                ("amax", self.largest, &[DType::F32]),
                ("XQ_O", codes.view(), &[DType::F8E4M3]),
            ] {
                validate::device(name, &view, op)?;
                validate::dtype(name, &view, types)?;
            }
            validate::shape("XQKV", &self.heads, &[tokens, columns, width])?;
            let store = self.cache.as_mut().map(|cache| Store::new(op, cache)).transpose()?;
            let layout = store.as_ref().map(|store| &store.layout);
            if let Some(found) = layout.map(|layout| (layout.format, layout.heads, layout.width))
                && found != (CacheFormat::Fp8PerHead, heads, width)
            {
                let expected = format_args!("Fp8PerHead, with {heads} heads of {width}");
                let found = format_args!("{:?}, with {} of {}", found.0, found.1, found.2);
                return Err(Error::invalid("cache_K", expected, found));
            }

            let sequences = self.sequences.unwrap_or(rows);
            let limit = sequences.min(rows).min(layout.map_or(1 << 30, |layout| layout.sequences));
            let places = Lists::new(op, &self.places, tokens, limit)?;
            let scales = op.zeros(DType::F32, &[sequences, heads])?;
            let values = Dense::new(op, self.heads)?;
            let largest = Dense::new(op, self.largest)?;
            let shape = [query_heads, heads, width];
            let codes = codes.as_mut_ptr();
            let job = Job {
                store,
                places,
                heads: values.view(),
                largest: largest.view(),
                shape,
                codes,
                scales: scales.data(),
            };
            // SAFETY: the job's pointers are those of the tensors that were just checked or made.
            unsafe { on_device!(run(op, &job)) }.map(|()| scales)
        })
    }
}
