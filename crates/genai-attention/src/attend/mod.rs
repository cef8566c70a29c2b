//! Attention of each sequence's newest token over its cache.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod rows;

use crate::layout::{HEADER, Layout};
use crate::{CacheFormat, KvCache};
use fbgemm_core::internal::{on_device, validate};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};
use rows::Rows;

/// Decode attention: for each sequence and query head, the mean of the cached values, weighted by the softmax of the
/// query's products with the cached keys.
///
/// Neighbouring query heads share a key head. An empty sequence gives zeros.
///
/// ```
/// use fbgemm_core::{Context, View, bf16};
/// use fbgemm_genai_attention::{Attention, CacheFormat, KvCache};
///
/// // One sequence with room for three positions, of which two are in use. Its one head has 8 elements.
/// let rows = |values: [f32; 3]| values.map(|value| [bf16::from_f32(value); 8]).concat();
/// let (keys, values) = (rows([1.0, 1.0, 9.0]), rows([2.0, 4.0, 9.0]));
/// let shape = [1, 3, 1, 8];
/// let cache = KvCache::new(View::from(&keys).reshape(&shape)?, View::from(&values).reshape(&shape)?, CacheFormat::BF16);
///
/// let (context, queries) = (Context::cpu(), View::from(&[bf16::ONE; 8]).reshape(&[1, 1, 8])?);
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

/// The output of attention, and the terms of a sum that gives it. The first split has it all, and the others add nothing.
#[derive(Debug)]
pub struct Splits {
    /// As from [`Attention::run`].
    pub output: Tensor,
    /// `[sequences, splits, heads, width]`: the weighted values, if the highest score has weight one.
    pub sums: Tensor,
    /// `[sequences, 2, splits, heads]`: the highest scores, and the sums of those weights.
    pub statistics: Tensor,
}

/// An attention whose arguments are checked. Its addresses are of dense elements, and last as long as it does.
struct Work<'a> {
    layout: Layout<'a>,
    positions: Ints<'a>,
    rows: Rows,
    headers: Rows,
    /// Of keys, and of values.
    head_scales: [*const f32; 2],
    queries: *const u8,
    /// The query heads of each key head.
    sharing: usize,
    scale: f32,
    _copies: Vec<Tensor>,
}

// SAFETY: the addresses stand for shared borrows of plain numbers.
unsafe impl Sync for Work<'_> {}

impl<'a> Attention<'a> {
    /// `queries` is `BF16`, `[sequences, heads, width]` or `[sequences, 1, heads, width]`. `positions` has each
    /// sequence's last position that is in use, or -1 if none is. It is read on the device.
    pub fn new(queries: impl Into<View<'a>>, cache: KvCache<'a>, positions: impl Into<View<'a>>) -> Self {
        Self { queries: queries.into(), cache, positions: positions.into(), scale: None, name: "attention" }
    }

    /// Multiplies the products by this. The default is one over the root of a head's width.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Gives a tensor like the queries.
    ///
    /// # Errors
    /// If a type, shape or device does not suit the cache, or a position or one of its pages is outside it.
    pub fn run(&self, context: &Context) -> Result<Tensor> {
        Operator::run(context, self.name, |op| {
            let work = self.check(op)?;
            // SAFETY: both back ends write every element.
            let output = unsafe { op.uninit(DType::BF16, self.queries.shape())? };
            on_device!(run(op, &work, &output, None)).map(|()| output)
        })
    }

    fn check(&self, op: &Operator<'_>) -> Result<Work<'a>> {
        let Self { queries, ref cache, .. } = *self;
        let layout = Layout::new(op, cache)?;
        let Layout { sequences, heads: key_heads, width, .. } = layout;
        validate::device("XQ", &queries, op)?;
        validate::dtype("XQ", &queries, &[DType::BF16])?;
        let heads = match *queries.shape() {
            [b, heads, d] | [b, 1, heads, d] if (b, d) == (sequences, width) && heads % key_heads == 0 => heads,
            ref shape => {
                let expected = format_args!("of shape [{sequences}, 1, a multiple of {key_heads}, {width}]");
                return Err(Error::invalid("XQ", expected, format_args!("of shape {shape:?}")));
            }
        };
        if heads.max(key_heads) >= 1 << 16 || sequences * heads >= 1 << 24 {
            let found = format_args!("of shape {:?}, for {key_heads} key heads", queries.shape());
            return Err(Error::invalid("XQ", "of fewer than 2^16 heads, and 2^24 in all sequences", found));
        }
        if sequences * (layout.capacity.div_ceil(layout.page_size.clamp(1, 8)) + 8) >= 1 << 31 {
            let found = format_args!("for {sequences} sequences of {} positions", layout.capacity);
            return Err(Error::invalid("cache_K", "for fewer than 2^31 runs of 8 positions, or of a page", found));
        }
        let scale = self.scale.unwrap_or((width as f32).sqrt().recip());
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
            Some(scales) => headers = Rows::dense(op, &layout, scales, HEADER * layout.groups, &mut copies)?,
            None => {}
        }
        let queries = rows::dense(op, queries, 16, &mut copies)?;
        let sharing = heads / key_heads;
        Ok(Work { layout, positions, rows, headers, head_scales, queries, sharing, scale, _copies: copies })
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
            let work = self.check(op)?;
            let Layout { sequences, width, .. } = &work.layout;
            let heads = work.heads();
            if sequences * heads * splits >= 1 << 31 {
                return Err(Error::invalid(
                    "num_split_ks",
                    format_args!("below {}", (1 << 31) / (sequences * heads)),
                    splits,
                ));
            }
            // SAFETY: both back ends write every element.
            let splits = unsafe {
                Splits {
                    output: op.uninit(DType::BF16, self.queries.shape())?,
                    sums: op.uninit(DType::F32, &[*sequences, splits, heads, *width])?,
                    statistics: op.uninit(DType::F32, &[*sequences, 2, splits, heads])?,
                }
            };
            on_device!(run(op, &work, &splits.output, Some(&splits))).map(|()| splits)
        })
    }
}

impl Work<'_> {
    fn heads(&self) -> usize {
        self.sharing * self.layout.heads
    }
}
