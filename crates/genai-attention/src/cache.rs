//! A key-value cache as a caller describes it.

use fbgemm_core::{View, ViewMut};

/// Indices into the arrays that hold something of the keys and of the values.
pub(crate) const KEYS: usize = 0;
pub(crate) const VALUES: usize = 1;

/// How a cache stores a row: one head's key or value at one position.
///
/// A header is four bytes, an F16 scale and then an F16 shift. Its codes stand for `code * scale + shift`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheFormat {
    /// The elements, in a `BF16` tensor.
    BF16,
    /// A header and then E4M3 codes, in a `U8` tensor.
    Fp8,
    /// E4M3 codes in an `F8E4M3` tensor, with one scale for each sequence and head: see [`KvCache::with_scales`].
    Fp8PerHead,
    /// A header for each of this many equal groups of elements, and then codes from 0 to 15, in a `U8` tensor. Of two
    /// codes the first is in the low half of their byte.
    Int4(usize),
}

/// A borrowed key-value cache.
///
/// Keys and values are `[sequences, positions, heads, row]`, where the [`CacheFormat`] gives the length of a row. The
/// head dim is a multiple of 8, up to 256. The operator that gets the cache checks all this.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct KvCache<'a, V = View<'a>> {
    pub(crate) rows: [V; 2],
    pub(crate) format: CacheFormat,
    pub(crate) scales: Option<[V; 2]>,
    pub(crate) paging: Option<Paging<'a>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Paging<'a> {
    pub block_table: View<'a>,
    pub page_size: usize,
}

/// A cache that can be written.
pub type KvCacheMut<'a> = KvCache<'a, ViewMut<'a>>;

impl<'a> KvCache<'a> {
    /// A cache to read.
    pub fn new(keys: impl Into<View<'a>>, values: impl Into<View<'a>>, format: CacheFormat) -> Self {
        Self { rows: [keys.into(), values.into()], format, scales: None, paging: None }
    }
}

impl<'a> KvCacheMut<'a> {
    /// A cache to write.
    pub fn new_mut(keys: impl Into<ViewMut<'a>>, values: impl Into<ViewMut<'a>>, format: CacheFormat) -> Self {
        Self { rows: [keys.into(), values.into()], format, scales: None, paging: None }
    }

    /// The same cache, to read.
    pub fn view(&self) -> KvCache<'_> {
        KvCache {
            rows: self.rows.each_ref().map(ViewMut::view),
            format: self.format,
            scales: self.scales.as_ref().map(|scales| scales.each_ref().map(ViewMut::view)),
            paging: self.paging,
        }
    }
}

impl<'a, V> KvCache<'a, V> {
    /// Keeps the scales apart from the rows, which then hold only codes.
    ///
    /// For [`CacheFormat::Fp8PerHead`] they are `F32`, one for each sequence and head. For the other quantized formats
    /// they are the headers, as `I32`, in the order of the rows.
    #[doc(alias = "qparam_k", alias = "qparam_v")]
    pub fn with_scales(self, keys: impl Into<V>, values: impl Into<V>) -> Self {
        Self { scales: Some([keys.into(), values.into()]), ..self }
    }

    /// Makes the cache a pool of pages: its first two axes together count positions, `page_size` to a page.
    ///
    /// Position `t` of sequence `b` is in page `table[b][t / page_size]`. Entries past a sequence's end are not read.
    #[doc(alias = "block_tables", alias = "paged_attention")]
    pub fn with_pages(self, table: impl Into<View<'a>>, page_size: usize) -> Self {
        Self { paging: Some(Paging { block_table: table.into(), page_size }), ..self }
    }
}
