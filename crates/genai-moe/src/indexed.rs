//! The rows that a gather or a scatter pairs by index.

use fbgemm_core::{DType, Result, View};
use fbgemm_segments::{Ints, Operator};

/// A tensor of one number that says how many rows matter, if there is such a tensor.
pub(crate) struct ValidCount<'a> {
    pub list: Option<Ints<'a>>,
}

impl<'a> ValidCount<'a> {
    pub fn new(op: &Operator<'_>, view: Option<View<'a>>) -> Result<Self> {
        let Some(view) = view else { return Ok(Self { list: None }) };
        let list = Ints::new(op, "valid_token_count", view)?;
        list.require_len(1)?;
        Ok(Self { list: Some(list) })
    }

    /// How many of `count` rows matter. The tensor must be on the CPU.
    pub fn among(&self, count: usize) -> Result<usize> {
        let Some(list) = &self.list else { return Ok(count) };
        Ok(list.host()?.get(0).clamp(0, count as i64) as usize)
    }
}

/// `table[indices[i]]` goes with `gathered[sources[i]]`, or with `gathered[i]`. Both have contiguous rows of floats.
pub(crate) struct IndexedRows<'a> {
    pub indices: &'a Ints<'a>,
    pub valid: &'a ValidCount<'a>,
    /// They are in range, as far as they are valid.
    pub sources: Option<&'a Ints<'a>>,
    pub table: *mut u8,
    pub gathered: *mut u8,
    pub table_rows: usize,
    pub width: usize,
    pub dtype: DType,
}

// SAFETY: only `unsafe` functions follow the pointers, and their tasks write apart.
unsafe impl Sync for IndexedRows<'_> {}

impl IndexedRows<'_> {
    pub fn row_bytes(&self) -> usize {
        self.width * self.dtype.size()
    }
}

#[cfg(feature = "gpu")]
pub(crate) mod gpu {
    use super::IndexedRows;
    use fbgemm_codegen::{DeviceType, header};
    use fbgemm_core::DType;
    use fbgemm_gpu::Stream;
    use fbgemm_segments::check::gpu::{Checks, checks};
    use fbgemm_segments::{DeviceInts, Operator};

    header!("indexed.cuh", types(DeviceIndexedRows));

    #[repr(C)]
    #[derive(Clone, Copy, DeviceType)]
    pub(crate) struct DeviceIndexedRows {
        checks: Checks,
        indices: DeviceInts,
        valid: DeviceInts,
        sources: DeviceInts,
        table: *mut u8,
        gathered: *mut u8,
        table_rows: usize,
        width: usize,
        dtype: DType,
    }

    impl IndexedRows<'_> {
        pub fn device(&self, op: &Operator<'_>, stream: &Stream<'_>) -> DeviceIndexedRows {
            DeviceIndexedRows {
                checks: checks(op, stream),
                indices: self.indices.device(),
                valid: DeviceInts::or_none(self.valid.list.as_ref()),
                sources: DeviceInts::or_none(self.sources),
                table: self.table,
                gathered: self.gathered,
                table_rows: self.table_rows,
                width: self.width,
                dtype: self.dtype,
            }
        }
    }
}
