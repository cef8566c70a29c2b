//! A cache whose shapes are checked, and where its rows lie. `layout.cuh` is the GPU's side.

use crate::cache::Paging;
use crate::{CacheFormat, KvCache};
use fbgemm_core::internal::validate;
use fbgemm_core::{DType, Error, Result};
use fbgemm_segments::{HostInts, Ints, Operator, check};

pub(crate) const MAX_HEAD_DIM: usize = 256;

/// An F16 scale and an F16 shift.
pub(crate) const HEADER_BYTES: usize = 4;

/// An unpaged cache is treated as a paged one in which sequence `b` has page `b`, and no other.
pub(crate) struct Layout<'a> {
    pub format: CacheFormat,
    pub head_dim: usize,
    pub kv_heads: usize,
    /// The quantization groups of a row, each with a header. Zero for a format without headers.
    pub groups: usize,
    /// Whether the scales are tensors of their own.
    pub separate_scales: bool,
    pub row_bytes: usize,
    pub sequences: usize,
    /// The most positions of a sequence.
    pub capacity: usize,
    pub pages: usize,
    pub page_size: usize,
    /// `[sequences, capacity / page_size]`.
    pub block_table: Option<Ints<'a>>,
}

impl CacheFormat {
    fn dtype(self) -> DType {
        match self {
            Self::BF16 => DType::BF16,
            Self::Fp8PerHead => DType::F8E4M3,
            Self::Fp8 | Self::Int4(_) => DType::U8,
        }
    }

    fn bits(self) -> usize {
        match self {
            Self::BF16 => 16,
            Self::Fp8 | Self::Fp8PerHead => 8,
            Self::Int4(_) => 4,
        }
    }
}

impl<'a> Layout<'a> {
    pub(crate) fn new(op: &Operator<'_>, cache: &KvCache<'a>) -> Result<Self> {
        let KvCache { rows: [keys, values], format, scales, paging } = *cache;
        let [sequences, positions, kv_heads, row_len] = validate::axes("cache_K", &keys)?;
        for (name, rows) in [("cache_K", keys), ("cache_V", values)] {
            validate::device(name, &rows, op)?;
            validate::dtype(name, &rows, &[format.dtype()])?;
            validate::shape(name, &rows, keys.shape())?;
        }
        let groups = match format {
            CacheFormat::Int4(groups @ 1..=32) => groups,
            CacheFormat::Int4(groups) => return Err(Error::invalid("num_groups", "from 1 to 32", groups)),
            CacheFormat::Fp8 => 1,
            CacheFormat::BF16 | CacheFormat::Fp8PerHead => 0,
        };
        let separate_scales = scales.is_some();
        let row_bytes = row_len.saturating_mul(keys.dtype().size());
        let header_bytes = if separate_scales { 0 } else { HEADER_BYTES * groups };
        let head_dim = row_bytes.saturating_sub(header_bytes).saturating_mul(8) / format.bits();
        let multiple = 8 * groups.max(1);
        if kv_heads == 0 || !(1..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(multiple) {
            let sentence = format_args!(
                "`cache_K` has shape {:?}, but needs one head or more, and rows with {header_bytes} bytes of headers \
                 and then {}-bit elements: a multiple of {multiple}, up to {MAX_HEAD_DIM}",
                keys.shape(),
                format.bits()
            );
            return Err(Error::bad_argument("cache_K", sentence));
        }
        let mut layout = Self {
            format,
            head_dim,
            kv_heads,
            groups,
            separate_scales,
            row_bytes,
            sequences,
            capacity: positions,
            pages: sequences,
            page_size: positions,
            block_table: None,
        };
        if let Some(paging) = paging {
            layout.split_into_pages(op, paging)?;
        }
        layout.check_index_widths()?;
        layout.check_scales(op, cache)?;
        Ok(layout)
    }

    /// Makes a pool of pages of all positions of an unpaged layout.
    fn split_into_pages(&mut self, op: &Operator<'_>, Paging { block_table, page_size }: Paging<'a>) -> Result<()> {
        let [sequences, pages_per_sequence] = validate::axes("block_tables", &block_table)?;
        let slots = self.pages * self.page_size;
        if !(1..1 << 30).contains(&page_size) || !slots.is_multiple_of(page_size) {
            let expected = format_args!("a divisor of the cache's {slots} positions, below 2^30");
            return Err(Error::invalid("page_size", expected, page_size));
        }
        self.sequences = sequences;
        self.capacity = pages_per_sequence.saturating_mul(page_size);
        self.pages = slots / page_size;
        self.page_size = page_size;
        self.block_table = Some(Ints::new(op, "block_tables", block_table)?);
        Ok(())
    }

    /// The kernels index in 32 bits.
    fn check_index_widths(&self) -> Result<()> {
        let Self { sequences, capacity, pages, kv_heads, .. } = *self;
        if sequences.max(capacity).max(pages).max(kv_heads) < 1 << 30 {
            return Ok(());
        }
        let sentence = format_args!(
            "`cache_K` holds {sequences} sequences of {capacity} positions, in {pages} pages with {kv_heads} heads, \
             but each of these must be below 2^30"
        );
        Err(Error::bad_argument("cache_K", sentence))
    }

    fn check_scales(&self, op: &Operator<'_>, cache: &KvCache<'_>) -> Result<()> {
        let per_head = self.format == CacheFormat::Fp8PerHead;
        let Some([key_scales, value_scales]) = cache.scales else {
            if per_head {
                return Err(Error::bad_argument("qparam_k", "a cache of type f8e4m3 needs its scales in `qparam_k`"));
            }
            return Ok(());
        };
        if self.format == CacheFormat::BF16 {
            return Err(Error::bad_argument("qparam_k", "`qparam_k` is given, but a BF16 cache has no scales"));
        }
        let dtype = if per_head { DType::F32 } else { DType::I32 };
        let per_kv_head = if per_head { self.sequences } else { self.pages * self.page_size * self.groups };
        for (name, scales) in [("qparam_k", key_scales), ("qparam_v", value_scales)] {
            validate::device(name, &scales, op)?;
            validate::dtype(name, &scales, &[dtype])?;
            validate::len(name, &scales, per_kv_head * self.kv_heads)?;
        }
        Ok(())
    }

    /// The bytes of a row before its codes.
    pub(crate) fn codes_offset(&self) -> usize {
        if self.separate_scales { 0 } else { HEADER_BYTES * self.groups }
    }

    /// The block table, if it is on the CPU.
    pub(crate) fn host_block_table(&self) -> Result<Option<HostInts<'_>>> {
        self.block_table.as_ref().map(Ints::host).transpose()
    }

    /// The page that holds a position below the capacity. `block_table` comes from [`Layout::host_block_table`].
    #[inline]
    pub(crate) fn page(&self, block_table: Option<HostInts<'_>>, sequence: usize, position: usize) -> Result<usize> {
        let Some(block_table) = block_table else { return Ok(sequence) };
        let entry = (sequence * self.capacity + position) / self.page_size;
        check::index("block_tables", entry, block_table.get(entry), self.pages)
    }
}
