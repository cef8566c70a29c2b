//! Turning a whole cache into BF16.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::KvCache;
use crate::cache::{KEYS, VALUES};
use crate::layout::Layout;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::{Context, DType, Device, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

/// A cache in `BF16`, with the shape and the pages of the one that it was made from.
#[derive(Debug)]
#[non_exhaustive]
pub struct Dequantized {
    /// `[sequences, positions, heads, head_dim]`.
    pub keys: Tensor,
    /// As the keys.
    pub values: Tensor,
}

/// The keys or the values.
struct Operand<'a> {
    rows: Dense<'a>,
    scales: Option<Dense<'a>>,
    result: Tensor,
}

/// The first `lengths[b]` positions of each sequence `b` in `BF16`, and zeros for all others.
///
/// ```
/// use fbgemm_core::{Context, View, bf16};
/// use fbgemm_genai_attention::{CacheFormat, KvCache, dequantize};
///
/// // A scale of 0.5 and a shift of 1, and then the codes from 0 to 7.
/// let row = View::from(&[0x00u8, 0x38, 0x00, 0x3C, 0x10, 0x32, 0x54, 0x76]).reshape(&[1, 1, 1, 8])?;
/// let context = Context::cpu();
/// let keys = dequantize(&context, &KvCache::new(row, row, CacheFormat::Int4(1)), &[1i32])?.keys;
/// assert_eq!(context.to_vec::<bf16>(&keys)?, [1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5].map(bf16::from_f32));
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
///
/// # Errors
/// If a length or a page is outside the cache. A GPU then clamps the length, and leaves the page out.
#[doc(alias("dequantize_fp8_cache", "dequantize_int4_cache"))]
pub fn dequantize<'a>(context: &Context, cache: &KvCache<'_>, lengths: impl Into<View<'a>>) -> Result<Dequantized> {
    dequantize_as("dequantize", context, cache, lengths.into())
}

/// [`dequantize`], with the name that errors get.
pub fn dequantize_as(
    name: &'static str,
    context: &Context,
    cache: &KvCache<'_>,
    lengths: View<'_>,
) -> Result<Dequantized> {
    Operator::run(context, name, |op| {
        let layout = Layout::new(op, cache)?;
        let lengths = Ints::vector(op, "kv_seqlen", lengths)?;
        if lengths.len() > layout.sequences {
            let sentence = format_args!(
                "`kv_seqlen` has {} lengths, but the cache has only {} sequences",
                lengths.len(),
                layout.sequences
            );
            return Err(Error::bad_argument("kv_seqlen", sentence));
        }
        let operand = |kv: usize| -> Result<_> {
            let rows = cache.rows[kv];
            let shape = [rows.shape()[0], rows.shape()[1], layout.kv_heads, layout.head_dim];
            let result = if op.device() == Device::Cpu || layout.block_table.is_some() {
                op.zeros(DType::BF16, &shape)?
            } else {
                // SAFETY: without pages the GPU's kernel writes every element, and an error drops the tensor.
                unsafe { op.uninit(DType::BF16, &shape)? }
            };
            let scales = cache.scales.map(|scales| Dense::new(op, scales[kv])).transpose()?;
            Ok(Operand { rows: Dense::new(op, rows)?, scales, result })
        };
        let operands = [operand(KEYS)?, operand(VALUES)?];
        on_device!(run(op, &layout, &lengths, &operands))?;
        let [keys, values] = operands.map(|operand| operand.result);
        Ok(Dequantized { keys, values })
    })
}
