//! The module that owns its tables.

use super::catalog::Catalog;
use super::ops::{self, Options};
use super::{Batch, Plan, Pooling};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use std::ops::Range;
use std::sync::{OnceLock, PoisonError, RwLock, RwLockReadGuard};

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
    pub(super) catalog: Catalog,
    /// The plan of each table alone, from its first lookup.
    alone: Vec<OnceLock<Plan>>,
    /// On a GPU the lock only orders the calls, and the context's one stream then orders their kernels.
    storage: RwLock<Storage>,
}

impl EmbeddingBags {
    pub(super) fn new(context: &Context, plan: Plan, catalog: Catalog, storage: Storage) -> Self {
        let alone = plan.tables().iter().map(|_| OnceLock::new()).collect();
        Self { context: context.clone(), plan, catalog, alone, storage: RwLock::new(storage) }
    }

    /// Tables whose values are all zero.
    pub fn zeros(context: &Context, plan: Plan) -> Result<Self> {
        let plan = plan.to_builder().placed(None).build()?;
        let tables = validate::named("EmbeddingBags", || context.zeros(DType::U8, &[plan.bytes()]))?;
        Ok(Self::new(context, plan, Catalog::default(), Storage::Owned(tables)))
    }

    /// Gives each table a name, which checkpoints keep.
    ///
    /// # Errors
    /// Unless there is one for each table, and no two are equal.
    pub fn with_table_names(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let names = names.into_iter().map(Into::into).collect();
        validate::named("EmbeddingBags", || self.catalog.name_tables(names, &self.plan))?;
        Ok(self)
    }

    pub(super) fn storage(&self) -> RwLockReadGuard<'_, Storage> {
        self.storage.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Looks up and pools a batch: see [`ops::lookup`].
    ///
    /// # Errors
    /// Also if the tables [pool differently](EmbeddingBags::pooling), as those of a TorchRec model may.
    pub fn lookup(&self, batch: &Batch<'_>) -> Result<Tensor> {
        ops::lookup(&self.context, self.plan_of_all()?, self.storage().view(), batch, Options::new())
    }

    /// Looks up a batch of one feature in the table with this name, and pools it as that table does.
    pub fn lookup_table(&self, name: &str, batch: &Batch<'_>) -> Result<Tensor> {
        ops::lookup(&self.context, self.plan_of(name)?, self.storage().view(), batch, Options::new())
    }

    /// As [`EmbeddingBags::lookup`], in another context of the same device: on its stream, or with its threads.
    ///
    /// It comes after the updates so far, and waits for its own end, so that no later one overtakes it.
    pub fn lookup_in(&self, context: &Context, batch: &Batch<'_>) -> Result<Tensor> {
        self.lookup_elsewhere(context, self.plan_of_all()?, batch)
    }

    /// As [`EmbeddingBags::lookup_table`], [in another context](EmbeddingBags::lookup_in).
    pub fn lookup_table_in(&self, context: &Context, name: &str, batch: &Batch<'_>) -> Result<Tensor> {
        self.lookup_elsewhere(context, self.plan_of(name)?, batch)
    }

    fn lookup_elsewhere(&self, context: &Context, plan: &Plan, batch: &Batch<'_>) -> Result<Tensor> {
        if context.device() != self.context.device() {
            let expected = format_args!("on {}, as the tables are", self.context.device());
            return Err(Error::invalid("context", expected, context.device()).during("lookup"));
        }
        let storage = self.storage();
        #[cfg(feature = "gpu")]
        crate::Stream::order(&self.context, context)?;
        let output = ops::lookup(context, plan, storage.view(), batch, Options::new());
        let ended = context.check();
        output.and_then(|output| ended.map(|()| output))
    }

    fn plan_of_all(&self) -> Result<&Plan> {
        if self.catalog.pools_differently() {
            let sentence = "the tables pool differently, so no `batch` can have all: call `lookup_table` for each";
            return Err(Error::bad_argument("batch", sentence).during("lookup"));
        }
        Ok(&self.plan)
    }

    fn plan_of(&self, name: &str) -> Result<&Plan> {
        let table = self.table_index(name)?;
        if let Some(plan) = self.alone[table].get() {
            return Ok(plan);
        }
        let plan = self.plan.only(table)?.pooling(self.catalog.pooling(&self.plan, table)).build()?;
        Ok(self.alone[table].get_or_init(|| plan))
    }

    /// The number of the table with this name, as [`EmbeddingBags::update`] and [`EmbeddingBags::read`] take it.
    pub fn table_index(&self, name: &str) -> Result<usize> {
        self.catalog.find(name)
    }

    /// The name of each table, or none.
    pub fn table_names(&self) -> &[String] {
        self.catalog.table_names()
    }

    /// The name of each feature, in the order of a batch, or none. Features of different tables may share one.
    pub fn feature_names(&self) -> &[String] {
        self.catalog.feature_names()
    }

    /// How a table pools, if there is such a table. That is the plan's pooling unless a checkpoint gives each its own.
    pub fn pooling(&self, table: usize) -> Option<Pooling> {
        (table < self.plan.tables().len()).then(|| self.catalog.pooling(&self.plan, table))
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
