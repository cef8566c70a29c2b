//! Rotating new tokens for their positions, and adding their keys and values to a cache.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod rotation;

pub use rotation::Rotation;

use crate::layout::Layout;
use crate::places::{CheckedPlaces, Token};
use crate::writer::CacheWriter;
use crate::{CacheFormat, KvCacheMut, Places};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::Operator;
use rotation::RopeTable;
use std::ptr::null_mut;

/// Rotates the queries and keys of new tokens, and writes their keys and values into a cache, in its format.
///
/// Queries, keys and values are `[tokens, heads, head_dim]`, all `BF16`, `F16` or `F32`. They may be slices of one
/// tensor.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_genai_attention::{Append, CacheFormat, KvCache, Places, Rotation, dequantize};
///
/// // One sequence of up to four positions, with one head of 8 elements: a header and 8 codes.
/// let context = Context::cpu();
/// let mut keys = context.zeros(DType::U8, &[1, 4, 1, 12])?;
/// let mut values = context.zeros(DType::U8, &[1, 4, 1, 12])?;
/// let mut cache = KvCache::new_mut(&mut keys, &mut values, CacheFormat::Fp8);
///
/// let head = View::from(&[1.0f32, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0]).reshape(&[1, 1, 8])?;
/// let append = Append::new(head, Places::new(&[2i32])).keys_and_values(head, head).rotation(Rotation::new(10_000.0));
/// let queries = append.run(&context, &mut cache)?.queries;
/// assert_eq!(context.to_vec::<f32>(&queries)?[..2], [2f32.cos(), 2f32.sin()]);
///
/// let stored = dequantize(&context, &cache.view(), &[3i32])?.values;
/// assert_eq!(context.to_vec::<fbgemm_core::bf16>(&stored)?[2 * 8].to_f32(), 1.0);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
#[doc(alias("rope_qkv_decoding", "nope_qkv_decoding", "xpos_qkv_decoding"))]
#[doc(alias("rope_qkv_varseq_prefill", "nope_qkv_varseq_prefill", "xpos_qkv_varseq_prefill"))]
pub struct Append<'a> {
    name: &'static str,
    queries: View<'a>,
    keys_and_values: Option<[View<'a>; 2]>,
    places: Places<'a>,
    rotation: Option<Rotation>,
    normalize: bool,
    return_keys: bool,
    amax: Option<ViewMut<'a>>,
}

/// The heads of new tokens after [`Append`], in the type that they came in. Those of padding are as they were.
#[derive(Debug)]
#[non_exhaustive]
pub struct Appended {
    /// What attention takes.
    pub queries: Tensor,
    /// If [`Append::return_keys`] asked for them.
    pub keys: Option<Tensor>,
}

/// Indices into a job's inputs and outputs. The values follow the keys.
const Q: usize = 0;
const K: usize = 1;

/// One checked call.
struct Job<'a> {
    writer: CacheWriter<'a>,
    places: CheckedPlaces<'a>,
    /// The queries, and perhaps the keys and the values. Each head is contiguous.
    inputs: Vec<Dense<'a>>,
    /// Null for the values, and for the keys unless they are returned.
    outputs: [Shared<u8>; 3],
    rope: Option<RopeTable>,
    normalize: bool,
    /// Null, or a row of `Job::qkv_heads` for each sequence.
    amax: Shared<f32>,
}

impl Job<'_> {
    fn query_heads(&self) -> usize {
        self.inputs[Q].view().shape()[1]
    }

    fn has_kv(&self) -> bool {
        self.inputs.len() > K
    }

    fn qkv_heads(&self) -> usize {
        self.query_heads() + 2 * self.writer.layout.kv_heads
    }

    /// The heads that a token has in this call.
    fn heads(&self) -> usize {
        if self.has_kv() { self.qkv_heads() } else { self.query_heads() }
    }

    fn can_store(&self, token: &Token) -> bool {
        token.has_scales || self.writer.layout.format != CacheFormat::Fp8PerHead
    }
}

impl<'a> Append<'a> {
    /// Until the other methods say more, the queries come back as they are and nothing is stored.
    pub fn new(queries: impl Into<View<'a>>, places: Places<'a>) -> Self {
        Self {
            name: "append",
            queries: queries.into(),
            keys_and_values: None,
            places,
            rotation: None,
            normalize: false,
            return_keys: false,
            amax: None,
        }
    }

    /// What is stored. They have as many heads as the cache.
    pub fn keys_and_values(self, keys: impl Into<View<'a>>, values: impl Into<View<'a>>) -> Self {
        Self { keys_and_values: Some([keys.into(), values.into()]), ..self }
    }

    /// Rotates the queries and the keys.
    pub fn rotation(self, rotation: Rotation) -> Self {
        Self { rotation: Some(rotation), ..self }
    }

    /// Then divides each query and key by its root mean square. One of zeros stays so.
    #[doc(alias = "k_norm", alias = "qk_norm", alias = "rms_norm")]
    pub fn normalize(self, normalize: bool) -> Self {
        Self { normalize, ..self }
    }

    /// Also returns the keys as they were before quantizing, for the attention of a prefill.
    pub fn return_keys(self, return_keys: bool) -> Self {
        Self { return_keys, ..self }
    }

    /// Raises each element of `largest` to the largest magnitude (amax) in its head, for
    /// [`QuantizePerHead`](crate::QuantizePerHead). It is `F32`, with a row for each sequence: the heads of the
    /// queries, the keys and the values. Those that this call stores are left out.
    #[doc(alias = "amax", alias = "amax_qkv")]
    pub fn largest(self, largest: impl Into<ViewMut<'a>>) -> Self {
        Self { amax: Some(largest.into()), ..self }
    }

    /// # Errors
    /// If a token's sequence, position or page is outside the cache. The CPU then changes nothing, and a GPU treats
    /// that token as padding.
    pub fn run(mut self, context: &Context, cache: &mut KvCacheMut<'_>) -> Result<Appended> {
        Operator::run(context, self.name, |op| {
            let writer = CacheWriter::new(op, cache)?;
            let Layout { kv_heads, head_dim, .. } = writer.layout;
            let [tokens, query_heads, _] = validate::axes("XQ", &self.queries)?;
            let dtype = self.queries.dtype();
            validate::one_of("XQ", dtype, FLOATS)?;
            if query_heads >= 1 << 30 {
                let sentence = format_args!("`XQ` has {query_heads} heads, but must have fewer than 2^30");
                return Err(Error::bad_argument("XQ", sentence));
            }
            let input = |name: &str, view: View<'a>, heads: usize| {
                validate::device(name, &view, op)?;
                validate::dtype(name, &view, &[dtype])?;
                validate::shape(name, &view, &[tokens, heads, head_dim])?;
                if view.strides()[2] == 1 { Ok(Dense::Borrowed(view)) } else { Dense::new(op, view) }
            };
            let mut inputs = Vec::with_capacity(3);
            inputs.push(input("XQ", self.queries, query_heads)?);
            if let Some([keys, values]) = self.keys_and_values {
                inputs.push(input("XK", keys, kv_heads)?);
                inputs.push(input("XV", values, kv_heads)?);
            }
            let mut max_sequences = writer.layout.sequences;
            if let Some(amax) = self.amax.as_ref().map(ViewMut::view) {
                let [rows, _] = validate::axes("amax_qkv", &amax)?;
                validate::shape("amax_qkv", &amax, &[rows, query_heads + 2 * kv_heads])?;
                validate::storage("amax_qkv", &amax, DType::F32, amax.len(), op)?;
                max_sequences = max_sequences.min(rows);
            }
            let places = CheckedPlaces::new(op, &self.places, tokens, max_sequences)?;
            let rope = self.rotation.map(|rotation| rotation.table(head_dim)).transpose()?;

            // SAFETY: both back ends write every head of every token.
            let output = |heads| unsafe { op.uninit(dtype, &[tokens, heads, head_dim]) };
            let keys = (self.return_keys && self.keys_and_values.is_some()).then(|| output(kv_heads)).transpose()?;
            let queries = output(query_heads)?;
            let outputs = [queries.data(), keys.as_ref().map_or(null_mut(), Tensor::data), null_mut()].map(Shared);
            let amax = Shared(self.amax.as_mut().map_or(null_mut(), ViewMut::as_mut_ptr).cast());
            let job = Job { writer, places, inputs, outputs, rope, normalize: self.normalize, amax };
            // SAFETY: the job's pointers are those of the tensors that were just checked or made.
            unsafe { on_device!(run(op, &job)) }?;
            Ok(Appended { queries, keys })
        })
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Append<'_> {
    /// The name that errors get.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }
}
