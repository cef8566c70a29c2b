//! The module that owns its tables.

use super::ops::{self, Options};
use super::{Batch, Plan};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use std::ops::Range;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

#[derive(Debug)]
pub(super) enum Storage {
    Owned(Tensor),
    /// A whole file. Updates stay in this process.
    Mapped(memmap2::MmapMut),
}

impl Storage {
    pub(super) fn view(&self) -> View<'_> {
        match self {
            Self::Owned(tensor) => tensor.view(),
            Self::Mapped(file) => file[..].into(),
        }
    }

    fn view_mut(&mut self) -> ViewMut<'_> {
        match self {
            Self::Owned(tensor) => tensor.view_mut(),
            Self::Mapped(file) => (&mut file[..]).into(),
        }
    }
}

/// Where a table is in the storage.
struct TableExtent {
    start: usize,
    rows: usize,
    row_bytes: usize,
}

/// Embedding tables for serving, on one device. The [module](super) has an example.
///
/// Share it between threads: lookups run concurrently, and each sees all of an [update](EmbeddingBags::update) or none.
#[derive(Debug)]
#[doc(alias("TBE", "IntNBitTableBatchedEmbeddingBagsCodegen"))]
pub struct EmbeddingBags {
    context: Context,
    plan: Plan,
    /// On a GPU the lock only orders the calls, and the context's one stream then orders their kernels.
    storage: RwLock<Storage>,
}

impl EmbeddingBags {
    pub(super) fn new(context: &Context, plan: Plan, storage: Storage) -> Self {
        Self { context: context.clone(), plan, storage: RwLock::new(storage) }
    }

    /// Tables whose values are all zero.
    pub fn zeros(context: &Context, plan: Plan) -> Result<Self> {
        let plan = plan.to_builder().placed(None).build()?;
        let tables = validate::named("EmbeddingBags", || context.zeros(DType::U8, &[plan.bytes()]))?;
        Ok(Self::new(context, plan, Storage::Owned(tables)))
    }

    pub(super) fn storage(&self) -> RwLockReadGuard<'_, Storage> {
        self.storage.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Looks up and pools a batch: see [`ops::lookup`].
    pub fn lookup(&self, batch: &Batch<'_>) -> Result<Tensor> {
        ops::lookup(&self.context, &self.plan, self.storage().view(), batch, Options::new())
    }

    /// Replaces distinct rows of one table by `[rows, dim]` values, which [`ops::quantize_rows`] encodes.
    ///
    /// Lookups wait only while the encoded rows are copied. A mapped file does not change.
    ///
    /// # Errors
    /// If a row is outside the table or comes twice, or the values do not fit. Nothing changes then.
    pub fn update<'a>(&self, table: usize, rows: &[usize], values: impl Into<View<'a>>) -> Result<()> {
        let values = values.into();
        validate::named("update", || {
            let count = self.table(table)?.rows;
            let mut sorted = rows.to_vec();
            sorted.sort_unstable();
            if let Some(last) = sorted.last().filter(|&&last| last >= count) {
                return Err(Error::invalid("rows", format_args!("below {count}"), last));
            }
            if let Some([twice, _]) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
                return Err(Error::bad_argument(
                    "rows",
                    format_args!("`rows` must be distinct, but has {twice} twice"),
                ));
            }
            validate::shape("values", &values, &[rows.len(), self.plan.tables()[table].dim])?;
            let encoded = ops::quantize_rows(&self.context, &self.plan, table, values)?;
            let indices = self.context.copy(&rows.iter().map(|&row| row as i64).collect::<Vec<_>>())?;
            // A GPU reports values that do not fit only now.
            self.context.check()?;
            let mut storage = self.storage.write().unwrap_or_else(PoisonError::into_inner);
            ops::update_rows(&self.context, &self.plan, storage.view_mut(), table, &indices, &encoded)
        })
    }

    /// The values of some rows of one table: see [`ops::dequantize_rows`].
    pub fn read(&self, table: usize, rows: Range<usize>) -> Result<Tensor> {
        validate::named("read", || {
            let TableExtent { start, rows: count, row_bytes } = self.table(table)?;
            let storage = self.storage();
            if rows.start > rows.end || rows.end > count {
                return Err(Error::invalid("rows", format_args!("within 0..{count}"), format_args!("{rows:?}")));
            }
            let bytes = storage.view().narrow(0, start + rows.start * row_bytes, rows.len() * row_bytes)?;
            ops::dequantize_rows(&self.context, &self.plan, table, bytes.reshape(&[rows.len(), row_bytes])?)
        })
    }

    fn table(&self, table: usize) -> Result<TableExtent> {
        let missing = || Error::invalid("table", format_args!("below {}", self.plan.tables().len()), table);
        let start = self.plan.byte_range(table).ok_or_else(missing)?.start;
        let row_bytes = self.plan.row_bytes(table).ok_or_else(missing)?;
        Ok(TableExtent { start, rows: self.plan.tables()[table].rows, row_bytes })
    }

    /// The tables' shapes, types and modes.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The context that the module runs in.
    pub fn context(&self) -> &Context {
        &self.context
    }
}
