//! A cache whose shapes are checked, and where its rows lie. `layout.cuh` is the GPU's side.

use crate::{CacheFormat, KvCache};
use fbgemm_core::internal::validate;
use fbgemm_core::{DType, Error, Result};
use fbgemm_segments::{HostInts, Ints, Operator, check};

/// The most elements of a head.
pub(crate) const MAX_WIDTH: usize = 256;

/// The bytes of a scale and a shift.
pub(crate) const HEADER: usize = 4;

/// A plain cache is taken for a paged one in which sequence `b` has page `b`, and no other.
pub(crate) struct Layout<'a> {
    pub format: CacheFormat,
    /// The elements of a head.
    pub width: usize,
    pub heads: usize,
    /// The headers that a row has, in it or apart.
    pub groups: usize,
    /// Whether the scales are tensors of their own.
    pub apart: bool,
    pub row_bytes: usize,
    pub sequences: usize,
    /// The most positions of a sequence.
    pub capacity: usize,
    pub pages: usize,
    pub page_size: usize,
    /// `[sequences, capacity / page_size]`.
    pub table: Option<Ints<'a>>,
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

    /// As in `layout.cuh`.
    #[cfg(feature = "gpu")]
    pub(crate) fn number(self) -> u32 {
        match self {
            Self::BF16 => 0,
            Self::Fp8 => 1,
            Self::Int4(_) => 2,
            Self::Fp8PerHead => 3,
        }
    }
}

impl<'a> Layout<'a> {
    pub(crate) fn new(op: &Operator<'_>, cache: &KvCache<'a>) -> Result<Self> {
        let KvCache { rows: [keys, values], format, scales, pages: paging } = *cache;
        let [outer, positions, heads, row] = validate::axes("cache_K", &keys)?;
        for (name, rows) in [("cache_K", keys), ("cache_V", values)] {
            validate::device(name, &rows, op)?;
            validate::dtype(name, &rows, &[format.dtype()])?;
            validate::shape(name, &rows, keys.shape())?;
        }
        let groups = match format {
            CacheFormat::Int4(groups @ 1..=32) => groups,
            CacheFormat::Int4(groups) => return Err(Error::invalid("num_groups", "from 1 to 32", groups)),
            _ => usize::from(format == CacheFormat::Fp8),
        };
        let apart = scales.is_some();
        let row_bytes = row.saturating_mul(keys.dtype().size());
        let inside = if apart { 0 } else { HEADER * groups };
        let step = 8 * groups.max(1);
        let width = row_bytes.saturating_sub(inside).saturating_mul(8) / format.bits();
        if heads == 0 || !(1..=MAX_WIDTH).contains(&width) || !width.is_multiple_of(step) {
            let expected = format_args!(
                "of one head or more, in rows of {inside} bytes of headers and up to {MAX_WIDTH} elements of {} bits, \
                 a multiple of {step}",
                format.bits()
            );
            return Err(Error::invalid("cache_K", expected, format_args!("of shape {:?}", keys.shape())));
        }
        let mut sequences = outer;
        let mut capacity = positions;
        let mut pages = outer;
        let mut page_size = positions;
        let mut table = None;
        if let Some((entries, size)) = paging {
            let [count, each] = validate::axes("block_tables", &entries)?;
            let pool = outer * positions;
            if !(1..1 << 30).contains(&size) || !pool.is_multiple_of(size) {
                let expected = format_args!("a divisor of the cache's {pool} positions, below 2^30");
                return Err(Error::invalid("page_size", expected, size));
            }
            (sequences, capacity, pages, page_size) = (count, each.saturating_mul(size), pool / size, size);
            table = Some(Ints::new(op, "block_tables", entries)?);
        }
        if capacity.max(sequences).max(pages).max(heads) >= 1 << 30 {
            return Err(Error::invalid(
                "cache_K",
                "for fewer than 2^30 sequences, positions, pages and heads",
                format_args!("for {sequences}, {capacity}, {pages} and {heads}"),
            ));
        }
        let layout =
            Self { format, width, heads, groups, apart, row_bytes, sequences, capacity, pages, page_size, table };
        layout.check_scales(op, cache).map(|()| layout)
    }

    fn check_scales(&self, op: &Operator<'_>, cache: &KvCache<'_>) -> Result<()> {
        let (dtype, count) = match (self.format, self.apart) {
            (CacheFormat::BF16, true) => return Err(Error::invalid("qparam_k", "absent for a BF16 cache", "given")),
            (CacheFormat::Fp8PerHead, false) => {
                return Err(Error::invalid("qparam_k", "given for a cache of type f8e4m3", "absent"));
            }
            (CacheFormat::Fp8PerHead, true) => (DType::F32, self.sequences * self.heads),
            _ => (DType::I32, self.pages * self.page_size * self.heads * self.groups),
        };
        ["qparam_k", "qparam_v"].into_iter().zip(cache.scales.iter().flatten()).try_for_each(|(name, scales)| {
            validate::device(name, scales, op)?;
            validate::dtype(name, scales, &[dtype])?;
            validate::len(name, scales, count)
        })
    }

    /// The bytes of a row before its codes.
    pub(crate) fn codes_at(&self) -> usize {
        if self.apart { 0 } else { HEADER * self.groups }
    }

    /// The table, if it is on the CPU.
    pub(crate) fn host_table(&self) -> Result<Option<HostInts<'_>>> {
        self.table.as_ref().map(Ints::host).transpose()
    }

    /// The page that holds a position below the capacity. `table` comes from [`Layout::host_table`].
    #[inline]
    pub(crate) fn page(&self, table: Option<HostInts<'_>>, sequence: usize, position: usize) -> Result<usize> {
        let Some(table) = table else { return Ok(sequence) };
        let at = (sequence * self.capacity + position) / self.page_size;
        check::index("block_tables", at, table.get(at), self.pages)
    }

    #[cfg(feature = "gpu")]
    pub(crate) fn device(&self) -> DeviceLayout {
        DeviceLayout {
            table: fbgemm_segments::DeviceInts::or_none(self.table.as_ref()),
            format: self.format.number(),
            width: self.width as u32,
            heads: self.heads as u32,
            groups: self.groups as u32,
            apart: self.apart.into(),
            row_bytes: self.row_bytes as u32,
            sequences: self.sequences as u32,
            capacity: self.capacity as u32,
            pages: self.pages as u32,
            page_size: self.page_size as u32,
        }
    }
}

/// `Layout` of `layout.cuh`.
#[cfg(feature = "gpu")]
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct DeviceLayout {
    table: fbgemm_segments::DeviceInts,
    format: u32,
    width: u32,
    heads: u32,
    groups: u32,
    apart: u32,
    row_bytes: u32,
    sequences: u32,
    capacity: u32,
    pages: u32,
    page_size: u32,
}
