//! HSTU and softmax attention over ragged sequences.

mod backward;
mod check;
mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "gpu")]
mod hopper;
mod mask;
#[cfg(feature = "gpu")]
mod portable;
mod problem;
#[cfg(feature = "gpu")]
mod reductions;
mod sequences;
#[cfg(feature = "gpu")]
mod work;

pub use backward::{Gradients, SoftmaxResults};
pub use mask::Mask;

use crate::rows::{Copies, Rows};
use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_segments::Operator;
use problem::{Problem, Score};
use sequences::Batch;

/// Attention within each of many sequences that are packed end to end. For one sequence and one head:
///
/// ```text
/// output = scale * f(alpha * (queries * keys^T + bias)) * values
/// ```
///
/// `f` is SiLU, as in HSTU, or a softmax over the keys. It is zero where the [`Mask`] hides a key. Sums are in `F32`,
/// and a device gives the same bits on every run. Rows that no sequence uses are zero in every result.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_hstu::{Attention, Mask};
///
/// // Sequences of two tokens and of one, with one head of one element. Equal scores make a softmax the mean.
/// let zeros = View::from(&[0.0f32; 3]).reshape(&[3, 1, 1])?;
/// let values = View::from(&[2.0f32, 4.0, 7.0]).reshape(&[3, 1, 1])?;
/// let attention = Attention::new(zeros, zeros, values, &[0, 2, 3]).mask(Mask::causal()).softmax();
///
/// let context = Context::cpu();
/// let attended = attention.run(&context)?;
/// assert_eq!(context.to_vec::<f32>(&attended.output)?, [2.0, 3.0, 7.0]);
///
/// let ones = View::from(&[1.0f32; 3]).reshape(&[3, 1, 1])?;
/// let gradients = attention.backward(&context, &attended, ones)?;
/// assert_eq!(context.to_vec::<f32>(&gradients.values)?[2], 1.0);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "hstu_attn_varlen_func", alias = "hstu_varlen_fwd_80", alias = "hstu_varlen_fwd_90", alias = "hstu_mha")]
#[must_use]
pub struct Attention<'a> {
    queries: View<'a>,
    keys: View<'a>,
    values: View<'a>,
    query_offsets: View<'a>,
    key_offsets: View<'a>,
    used_queries: Option<View<'a>>,
    used_keys: Option<View<'a>>,
    mask: Mask<'a>,
    bias: Option<View<'a>>,
    learns_bias: bool,
    pages: Option<Pages<'a>>,
    query_scales: Option<View<'a>>,
    alpha: Option<f32>,
    scale: f32,
    score: Score,
    names: Names,
    is_portable: bool,
}

/// A paged cache of keys and values.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "kv_cache")]
pub struct Pages<'a> {
    cache: View<'a>,
    offsets: View<'a>,
    ids: View<'a>,
    last_lengths: View<'a>,
}

impl<'a> Pages<'a> {
    /// `cache` is `[pages, 2, page size, heads, dim]`, with the keys first. Sequence `b` owns the pages
    /// `ids[offsets[b]..offsets[b + 1]]`, of which the last holds `last_lengths[b]` tokens.
    pub fn new(
        cache: impl Into<View<'a>>,
        offsets: impl Into<View<'a>>,
        ids: impl Into<View<'a>>,
        last_lengths: impl Into<View<'a>>,
    ) -> Self {
        Self { cache: cache.into(), offsets: offsets.into(), ids: ids.into(), last_lengths: last_lengths.into() }
    }
}

/// The results of a forward pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct Attended {
    /// `[queries, heads, value dim]`, in the inputs' type.
    pub output: Tensor,
    /// Of a softmax: `F32`, `[heads, queries]`, the logarithm of each query's sum of exponentials.
    pub log_sums: Option<Tensor>,
}

/// What errors call the operator, and the arguments on which interfaces differ.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Names {
    pub operator: &'static str,
    pub query_offsets: &'static str,
    pub key_offsets: &'static str,
    pub bias: &'static str,
    /// The inverse of the scale.
    pub divisor: &'static str,
}

#[doc(hidden)]
impl Names {
    pub const FBGEMM: Self = Self {
        operator: "hstu_attn_varlen_func",
        query_offsets: "cu_seqlens_q",
        key_offsets: "cu_seqlens_k",
        bias: "rab",
        divisor: "scaling_seqlen",
    };
}

/// One checked call. The problem's addresses last as long as it does.
struct Job<'a> {
    problem: Problem,
    batch: Batch<'a>,
    copies: Copies,
    /// Whether to take the portable kernel even where a GPU has a faster one.
    #[cfg(feature = "gpu")]
    is_portable: bool,
}

// SAFETY: the addresses stand for shared borrows of plain numbers, and for results whose rows the threads divide.
unsafe impl Sync for Job<'_> {}

impl<'a> Attention<'a> {
    /// `queries` and `keys` are `[tokens, heads, dim]`, and `values` is `[tokens, heads, value dim]`. They are all
    /// `BF16`, `F16` or `F32`, with dims of at most 256, and may be slices of a wider matrix. Sequence `b` has the tokens
    /// from `offsets[b]` to `offsets[b + 1]`. Offsets and counts are read on the device.
    pub fn new(
        queries: impl Into<View<'a>>,
        keys: impl Into<View<'a>>,
        values: impl Into<View<'a>>,
        offsets: impl Into<View<'a>>,
    ) -> Self {
        let offsets = offsets.into();
        Self {
            queries: queries.into(),
            keys: keys.into(),
            values: values.into(),
            query_offsets: offsets,
            key_offsets: offsets,
            used_queries: None,
            used_keys: None,
            mask: Mask::none(),
            bias: None,
            learns_bias: false,
            pages: None,
            query_scales: None,
            alpha: None,
            scale: 1.0,
            score: Score::Silu,
            names: Names::FBGEMM,
            is_portable: false,
        }
    }

    /// The queries' own offsets, if they are not the keys'.
    #[doc(alias = "cu_seqlens_q")]
    pub fn query_offsets(mut self, offsets: impl Into<View<'a>>) -> Self {
        self.query_offsets = offsets.into();
        self
    }

    /// How many of the first queries between each two offsets are in use. The default is all.
    #[doc(alias = "seqused_q")]
    pub fn used_queries(mut self, counts: impl Into<View<'a>>) -> Self {
        self.used_queries = Some(counts.into());
        self
    }

    /// How many of the first keys between each two offsets are in use. The default is all.
    #[doc(alias = "seqused_k")]
    pub fn used_keys(mut self, counts: impl Into<View<'a>>) -> Self {
        self.used_keys = Some(counts.into());
        self
    }

    /// The default is [`Mask::none`].
    pub fn mask(mut self, mask: Mask<'a>) -> Self {
        self.mask = mask;
        self
    }

    /// Multiplies the scores. The default is `1 / sqrt(dim)`.
    pub fn alpha(mut self, alpha: f32) -> Self {
        self.alpha = Some(alpha);
        self
    }

    /// Multiplies the output. The default is 1, and HSTU takes one over the longest length that the model allows.
    #[doc(alias = "scaling_seqlen")]
    pub fn scale(mut self, scale: f32) -> Self {
        self.scale = scale;
        self
    }

    /// Multiplies the output further, by one `F32` for each query or one for all. It is not for a softmax.
    #[doc(alias = "attn_scale")]
    pub fn query_scales(mut self, scales: impl Into<View<'a>>) -> Self {
        self.query_scales = Some(scales.into());
        self
    }

    /// Takes a softmax in place of SiLU. A query that sees no key gives zeros.
    pub fn softmax(mut self) -> Self {
        self.score = Score::Softmax;
        self
    }

    /// Adds `bias[sequence, head, the query's position, key]` to the scores. Its type is the queries', one head may serve
    /// for all, and no sequence may be longer than its last two axes.
    #[doc(alias = "rab")]
    pub fn bias(mut self, bias: impl Into<View<'a>>) -> Self {
        self.bias = Some(bias.into());
        self.learns_bias = false;
        self
    }

    /// As [`Attention::bias`], for one that gets a gradient.
    #[doc(alias = "has_drab")]
    pub fn learned_bias(mut self, bias: impl Into<View<'a>>) -> Self {
        self.bias = Some(bias.into());
        self.learns_bias = true;
        self
    }

    /// Reads all keys and values but the targets' from a cache, for a forward pass. The offsets count both kinds. `keys`
    /// and `values` then have a row for each query, and only the targets' rows are read.
    pub fn pages(mut self, pages: Pages<'a>) -> Self {
        self.pages = Some(pages);
        self
    }

    /// The forward pass.
    ///
    /// # Errors
    /// If a type, shape or device does not suit the others, or an offset, a count or a page is out of its range.
    pub fn run(&self, context: &Context) -> Result<Attended> {
        Operator::run(context, self.names.operator, |op| {
            let mut job = self.check(op)?;
            let shape = self.output_shape();
            // SAFETY: both back ends write every element.
            let (output, log_sums) = unsafe {
                let log_sums = (self.score == Score::Softmax).then(|| op.uninit(DType::F32, &[shape[1], shape[0]]));
                (op.uninit(job.problem.dtype, &shape)?, log_sums.transpose()?)
            };
            job.problem.output = Rows::of(&output.view());
            job.problem.log_sums = log_sums.as_ref().map_or(std::ptr::null_mut(), Tensor::data);
            on_device!(run(op, &job))?;
            Ok(Attended { output, log_sums })
        })
    }

    /// Only after `check`.
    fn output_shape(&self) -> [usize; 3] {
        [self.queries.shape()[0], self.queries.shape()[1], self.values.shape()[2]]
    }
}

#[doc(hidden)]
impl Attention<'_> {
    pub fn named(mut self, names: Names) -> Self {
        self.names = names;
        self
    }

    /// For tests: whether to take the portable kernel even where a GPU has a faster one.
    pub fn portable(mut self, is_portable: bool) -> Self {
        self.is_portable = is_portable;
        self
    }
}
