//! Rotating new tokens for their positions, and adding their keys and values to a cache.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod rotation;

pub use rotation::Rotation;

use crate::places::{Lists, Place};
use crate::store::Store;
use crate::{CacheFormat, KvCacheMut, Places};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::Operator;

/// Rotates the queries and keys of new tokens, and writes their keys and values into a cache, in its format.
///
/// Queries, keys and values are `[tokens, heads, width]`, all `BF16`, `F16` or `F32`. They may be slices of one tensor.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_genai_attention::{Append, CacheFormat, KvCache, Places, Rotation, dequantize};
///
/// // One sequence of up to four positions, with one head of 8 elements: a header and 8 codes.
/// let context = Context::cpu();
/// let (mut keys, mut values) = (context.zeros(DType::U8, &[1, 4, 1, 12])?, context.zeros(DType::U8, &[1, 4, 1, 12])?);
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
    largest: Option<ViewMut<'a>>,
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

/// One checked call.
struct Job<'a> {
    store: Store<'a>,
    places: Lists<'a>,
    /// The queries, and perhaps the keys and the values. Each head is contiguous.
    inputs: Vec<Dense<'a>>,
    /// For the queries, for the keys or null, and null.
    outputs: [*mut u8; 3],
    pairs: Option<rotation::Pairs>,
    normalize: bool,
    /// Null, or a row of `Job::columns` for each sequence.
    largest: *mut f32,
}

// SAFETY: only `unsafe` functions follow the pointers, and their tasks write apart.
unsafe impl Sync for Job<'_> {}

impl Job<'_> {
    fn query_heads(&self) -> usize {
        self.inputs[0].view().shape()[1]
    }

    fn stores(&self) -> bool {
        self.inputs.len() > 1
    }

    fn columns(&self) -> usize {
        self.query_heads() + 2 * self.store.layout.heads
    }

    /// The heads that a token has in this call.
    fn heads(&self) -> usize {
        if self.stores() { self.columns() } else { self.query_heads() }
    }

    fn can_store(&self, place: &Place) -> bool {
        place.has_scales || self.store.layout.format != CacheFormat::Fp8PerHead
    }
}

impl<'a> Append<'a> {
    /// Until the other methods say more, the queries come back as they are and nothing is stored.
    pub fn new(queries: impl Into<View<'a>>, places: Places<'a>) -> Self {
        let name = "append";
        let queries = queries.into();
        let keys_and_values = None;
        Self {
            name,
            queries,
            keys_and_values,
            places,
            rotation: None,
            normalize: false,
            return_keys: false,
            largest: None,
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
    pub fn normalize(self, normalize: bool) -> Self {
        Self { normalize, ..self }
    }

    /// Also returns the keys as they were before quantizing, for the attention of a prefill.
    pub fn return_keys(self, return_keys: bool) -> Self {
        Self { return_keys, ..self }
    }

    /// Raises each element of `largest` to the largest magnitude in its head, for [`QuantizePerHead`](crate::QuantizePerHead).
    /// It is `F32`, with a row for each sequence: the heads of the queries, the keys and the values. Those that this
    /// call stores are left out.
    pub fn largest(self, largest: impl Into<ViewMut<'a>>) -> Self {
        Self { largest: Some(largest.into()), ..self }
    }

    /// # Errors
    /// If a token's sequence, position or page is outside the cache. The CPU then changes nothing, and a GPU takes that
    /// token for padding.
    pub fn run(mut self, context: &Context, cache: &mut KvCacheMut<'_>) -> Result<Appended> {
        Operator::run(context, self.name, |op| {
            let store = Store::new(op, cache)?;
            let [tokens, query_heads, _] = validate::axes("XQ", &self.queries)?;
            let dtype = self.queries.dtype();
            let heads = store.layout.heads;
            let width = store.layout.width;
            let mut sequences = store.layout.sequences;
            validate::one_of("XQ", dtype, FLOATS)?;
            if query_heads >= 1 << 30 {
                return Err(Error::invalid("XQ", "of fewer than 2^30 heads", query_heads));
            }
            let input = |((name, heads), view): ((&str, usize), View<'a>)| {
                validate::device(name, &view, op)?;
                validate::dtype(name, &view, &[dtype])?;
                validate::shape(name, &view, &[tokens, heads, width])?;
                if view.strides()[2] == 1 { Ok(Dense::Borrowed(view)) } else { Dense::new(op, view) }
            };
            let views = [self.queries].into_iter().chain(self.keys_and_values.into_iter().flatten());
            let inputs = [("XQ", query_heads), ("XK", heads), ("XV", heads)].into_iter().zip(views).map(input);
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            if let Some(largest) = self.largest.as_ref().map(ViewMut::view) {
                let [rows, _] = validate::axes("amax_qkv", &largest)?;
                validate::shape("amax_qkv", &largest, &[rows, query_heads + 2 * heads])?;
                validate::storage("amax_qkv", &largest, DType::F32, largest.len(), op)?;
                sequences = sequences.min(rows);
            }
            let places = Lists::new(op, &self.places, tokens, sequences)?;
            let pairs = self.rotation.map(|rotation| rotation.pairs(width)).transpose()?;

            // SAFETY: both back ends write every head of every token.
            let output = |heads| unsafe { op.uninit(dtype, &[tokens, heads, width]) };
            let keys = (self.return_keys && inputs.len() > 1).then(|| output(heads)).transpose()?;
            let queries = output(query_heads)?;
            let none = std::ptr::null_mut();
            let outputs = [queries.data(), keys.as_ref().map_or(none, Tensor::data), none];
            let largest = self.largest.as_mut().map_or(none, ViewMut::as_mut_ptr).cast();
            let job = Job { store, places, inputs, outputs, pairs, normalize: self.normalize, largest };
            // SAFETY: the job's pointers are those of the tensors that were just checked or made.
            unsafe { on_device!(run(op, &job)) }.map(|()| Appended { queries, keys })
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
