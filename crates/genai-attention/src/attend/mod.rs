//! Attention of each sequence's newest token over its cache.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod rows;

use crate::layout::{HEADER_BYTES, Layout};
use crate::{CacheFormat, KvCache};
use fbgemm_core::internal::{on_device, validate};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};
use rows::Rows;

/// Decode attention: for each sequence and query head, the mean of the cached values, weighted by the softmax of the
/// query's dot products with the cached keys.
///
/// Neighbouring query heads share a KV head (GQA or MQA). An empty sequence gives zeros.
///
/// ```
/// use fbgemm_core::{Context, View, bf16};
/// use fbgemm_genai_attention::{Attention, CacheFormat, KvCache};
///
/// // One sequence with room for three positions, of which two are in use. Its one head has 8 elements.
/// let rows = |values: [f32; 3]| values.map(|value| [bf16::from_f32(value); 8]).concat();
/// let keys = rows([1.0, 1.0, 9.0]);
/// let values = rows([2.0, 4.0, 9.0]);
/// let shape = [1, 3, 1, 8];
/// let keys = View::from(&keys).reshape(&shape)?;
/// let values = View::from(&values).reshape(&shape)?;
/// let cache = KvCache::new(keys, values, CacheFormat::BF16);
///
/// let context = Context::cpu();
/// let queries = View::from(&[bf16::ONE; 8]).reshape(&[1, 1, 8])?;
/// let output = Attention::new(queries, cache, &[1]).run(&context)?;
/// assert_eq!(context.to_vec::<bf16>(&output)?, [bf16::from_f32(3.0); 8]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "gqa_attn_splitk", alias = "mqa_attn")]
#[must_use]
pub struct Attention<'a> {
    queries: View<'a>,
    cache: KvCache<'a>,
    positions: View<'a>,
    scale: Option<f32>,
    name: &'static str,
}

/// The output of attention, and split-K partials that merge to it. All splits but the first are empty.
#[derive(Debug)]
pub struct Splits {
    /// As from [`Attention::run`].
    pub output: Tensor,
    /// `[sequences, splits, heads, head_dim]`: the unnormalized outputs, with weights of `exp(score - max)`.
    pub sums: Tensor,
    /// `[sequences, 2, splits, heads]`: the maximum scores, and the sums of those weights.
    pub statistics: Tensor,
}

/// One checked call. Its addresses are of dense elements, and last as long as it does.
struct Job<'a> {
    layout: Layout<'a>,
    positions: Ints<'a>,
    rows: Rows,
    headers: Rows,
    /// Of keys, and of values.
    head_scales: [*const f32; 2],
    queries: *const u8,
    heads_per_kv: usize,
    scale: f32,
    _copies: Vec<Tensor>,
}

// SAFETY: the addresses stand for shared borrows of plain numbers.
unsafe impl Sync for Job<'_> {}

impl<'a> Attention<'a> {
    /// `queries` is `BF16`, `[sequences, heads, head_dim]` or `[sequences, 1, heads, head_dim]`. `positions` has each
    /// sequence's last position that is in use, or -1 if none is. It is read on the device.
    pub fn new(queries: impl Into<View<'a>>, cache: KvCache<'a>, positions: impl Into<View<'a>>) -> Self {
        Self { queries: queries.into(), cache, positions: positions.into(), scale: None, name: "attention" }
    }

    /// Multiplies the scores by this. The default is `1 / sqrt(head_dim)`.
    #[doc(alias = "qk_scale", alias = "softmax_scale")]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Gives a tensor like the queries.
    ///
    /// # Errors
    /// If a type, shape or device does not suit the cache, or a position or one of its pages is outside it.
    pub fn run(&self, context: &Context) -> Result<Tensor> {
        Operator::run(context, self.name, |op| {
            let job = self.check(op)?;
            // SAFETY: both back ends write every element.
            let output = unsafe { op.uninit(DType::BF16, self.queries.shape())? };
            on_device!(run(op, &job, &output, None))?;
            Ok(output)
        })
    }

    fn check(&self, op: &Operator<'_>) -> Result<Job<'a>> {
        let Self { queries, ref cache, .. } = *self;
        let layout = Layout::new(op, cache)?;
        let Layout { sequences, kv_heads, head_dim, .. } = layout;
        validate::device("XQ", &queries, op)?;
        validate::dtype("XQ", &queries, &[DType::BF16])?;
        let heads = match *queries.shape() {
            [b, heads, d] | [b, 1, heads, d] if b == sequences && d == head_dim && heads % kv_heads == 0 => heads,
            ref shape => {
                let expected = format_args!("of shape [{sequences}, 1, a multiple of {kv_heads}, {head_dim}]");
                return Err(Error::invalid("XQ", expected, format_args!("of shape {shape:?}")));
            }
        };
        if heads.max(kv_heads) >= 1 << 16 || sequences * heads >= 1 << 24 {
            let sentence = format_args!(
                "`XQ` has shape {:?}, for {kv_heads} KV heads, but a call takes fewer than 2^16 heads, and 2^24 in all \
                 its sequences",
                queries.shape()
            );
            return Err(Error::bad_argument("XQ", sentence));
        }
        // The GPU counts the tiles of all sequences in 32 bits.
        if sequences * (layout.capacity.div_ceil(layout.page_size.clamp(1, 8)) + 8) >= 1 << 31 {
            let sentence = format_args!(
                "`cache_K` holds {sequences} sequences of {} positions, but a call takes fewer than 2^34 positions in \
                 all, and 2^31 pages",
                layout.capacity
            );
            return Err(Error::bad_argument("cache_K", sentence));
        }
        let scale = self.scale.unwrap_or((head_dim as f32).sqrt().recip());
        if !scale.is_finite() {
            return Err(Error::invalid("qk_scale", "finite", scale));
        }
        let positions = Ints::vector(op, "seq_positions", self.positions)?;
        positions.require_len(sequences)?;

        let mut headers = Rows::NONE;
        let mut head_scales = [std::ptr::null(); 2];
        let mut copies = Vec::new();
        let rows = Rows::new(op, &layout, cache.rows, &mut copies)?;
        match cache.scales {
            Some([keys, values]) if layout.format == CacheFormat::Fp8PerHead => {
                head_scales =
                    [rows::dense(op, keys, 4, &mut copies)?.cast(), rows::dense(op, values, 4, &mut copies)?.cast()];
            }
            Some(scales) => headers = Rows::dense(op, &layout, scales, HEADER_BYTES * layout.groups, &mut copies)?,
            None => {}
        }
        let queries = rows::dense(op, queries, 16, &mut copies)?;
        let heads_per_kv = heads / kv_heads;
        Ok(Job { layout, positions, rows, headers, head_scales, queries, heads_per_kv, scale, _copies: copies })
    }
}

#[doc(hidden)]
impl Attention<'_> {
    /// The operator that errors name.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub fn run_in_splits(&self, context: &Context, splits: usize) -> Result<Splits> {
        Operator::run(context, self.name, |op| {
            if !(1..=1 << 16).contains(&splits) {
                return Err(Error::invalid("num_split_ks", "from 1 to 65536", splits));
            }
            let job = self.check(op)?;
            let Layout { sequences, head_dim, .. } = job.layout;
            let heads = job.heads();
            if sequences * heads * splits >= 1 << 31 {
                let limit = (1 << 31) / (sequences * heads);
                return Err(Error::invalid("num_split_ks", format_args!("below {limit}"), splits));
            }
            // SAFETY: both back ends write every element.
            let splits = unsafe {
                Splits {
                    output: op.uninit(DType::BF16, self.queries.shape())?,
                    sums: op.uninit(DType::F32, &[sequences, splits, heads, head_dim])?,
                    statistics: op.uninit(DType::F32, &[sequences, 2, splits, heads])?,
                }
            };
            on_device!(run(op, &job, &splits.output, Some(&splits)))?;
            Ok(splits)
        })
    }
}

impl Job<'_> {
    fn heads(&self) -> usize {
        self.heads_per_kv * self.layout.kv_heads
    }
}
