//! The module whose tables have a row for any id that has been given one.

use super::ops::{self, Options};
use super::{Batch, Plan};
use fbgemm_cache::internal::distinct::{Distinct, host_context, on_host};
use fbgemm_cache::internal::store::{Limits, Store};
use fbgemm_core::internal::lists::filled;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use std::collections::BTreeMap;

const NAME: &str = "GrowingBags";

/// Quantized tables in RAM that take any 64-bit id as a row, and grow by their updates. A lookup, on any device, copies
/// only its distinct rows there.
///
/// ```
/// use fbgemm::inference::{Batch, GrowingBags, Plan, RowType};
///
/// let context = fbgemm::Context::cpu();
/// let mut bags = GrowingBags::new(Plan::builder().table(1, 1, RowType::F32).build()?, 1 << 20)?;
/// bags.update(&context, 0, &[1 << 60], &2f32.to_ne_bytes(), 0)?;
/// let output = bags.lookup(&context, &Batch::new(&[1i64 << 60, 5, 1 << 60], &[0i64, 3]))?;
/// assert_eq!(context.to_vec::<f32>(&output)?, [4.0]);
/// # Ok::<(), fbgemm::Error>(())
/// ```
#[doc(alias("KVEmbeddingInference", "key-value"))]
pub struct GrowingBags {
    plan: Plan,
    row_bytes: Vec<usize>,
    store: Store,
    /// For each table, the rows that ids without one of their own read.
    fallbacks: Vec<Vec<u8>>,
}

impl GrowingBags {
    /// Empty tables that may take up to `memory` bytes. The plan's numbers of rows mean nothing.
    pub fn new(plan: Plan, memory: usize) -> Result<Self> {
        let row_bytes: Vec<_> = (0..).map_while(|table| plan.row_bytes(table)).collect();
        let limits = Limits { memory, rows: usize::MAX, evict_by: None };
        let store = validate::named(NAME, || Store::in_memory(&row_bytes, limits))?;
        Ok(Self { fallbacks: row_bytes.iter().map(|&bytes| vec![0; bytes]).collect(), plan, row_bytes, store })
    }

    fn row_bytes(&self, table: usize) -> Result<usize> {
        let missing = || Error::invalid("table", format_args!("below {}", self.row_bytes.len()), table).during(NAME);
        self.row_bytes.get(table).copied().ok_or_else(missing)
    }

    /// An id without a row reads as zeros or, after this, as the one of these rows that its remainder picks.
    #[doc(alias = "fallback")]
    pub fn set_stand_ins(&mut self, table: usize, rows: &[u8]) -> Result<()> {
        let size = self.row_bytes(table)?;
        if rows.is_empty() || !rows.len().is_multiple_of(size) {
            let sentence =
                format_args!("`rows` must hold one or more rows of {size} bytes, but has {} bytes", rows.len());
            return Err(Error::bad_argument("rows", sentence).during(NAME));
        }
        self.fallbacks[table] = rows.to_vec();
        Ok(())
    }

    /// Gives these ids the rows in `rows`, which is U8 as from [`ops::quantize_rows`]. Of equal ids the last counts.
    ///
    /// # Errors
    /// If the rows do not fit the table, or as many new ones would not fit the memory. Nothing changes then.
    pub fn update<'a>(
        &mut self,
        context: &Context,
        table: usize,
        ids: &[i64],
        rows: impl Into<View<'a>>,
        time: u64,
    ) -> Result<()> {
        let size = self.row_bytes(table)?;
        let rows = rows.into();
        validate::named(NAME, || {
            validate::dtype("rows", &rows, &[DType::U8])?;
            validate::len("rows", &rows, ids.len().saturating_mul(size))?;
            let host = host_context(context);
            let rows = on_host(context, rows)?;
            let bytes = rows.view().as_bytes()?;
            let last_positions: BTreeMap<i64, usize> = ids.iter().copied().zip(0..).collect();
            let (ids, positions): (Vec<_>, Vec<_>) = last_positions.into_iter().unzip();
            let new_rows = self.store.read(&host, table, &ids, &|_, _, _| {}, |_, _| {})?;
            self.store.check_room(|other| if other == table { new_rows } else { 0 })?;
            self.store.time = time;
            self.store.write(&host, table, &ids, &|_, _, _| {}, |i, row| {
                row.copy_from_slice(&bytes[positions[i] * size..][..size]);
            })
        })
    }

    /// Evicts the rows of all tables whose last update had a time before this.
    pub fn evict_before(&mut self, time: u64) -> Result<()> {
        for table in 0..self.row_bytes.len() {
            self.store.scan(table, |_, usage| (usage.time >= time).then_some(usage))?;
        }
        Ok(())
    }

    /// How many rows a table has.
    pub fn row_count(&self, table: usize) -> Result<u64> {
        self.row_bytes(table)?;
        Ok(self.store.row_count(table))
    }

    /// As [`ops::lookup`], except that every index is an id. It waits for a GPU.
    pub fn lookup(&mut self, context: &Context, batch: &Batch<'_>) -> Result<Tensor> {
        validate::named(NAME, || {
            let distinct = Distinct::new(context, self.plan.shapes(), batch, true)?;
            let host = host_context(context);
            let plan = self.plan.to_builder().with_rows(distinct.ids.iter().map(|ids| ids.len().max(1))).build()?;
            let mut tables = filled(0, plan.bytes())?;
            let fallbacks = &self.fallbacks;
            let fallback = |table: usize, id: i64, row: &mut [u8]| {
                let rows = &fallbacks[table];
                let size = row.len();
                let chosen = id as u64 % (rows.len() / size) as u64;
                row.copy_from_slice(&rows[chosen as usize * size..][..size]);
            };
            for (table, ids) in distinct.ids.iter().enumerate() {
                let bytes = &mut tables[plan.byte_range(table).unwrap_or_default()];
                self.store.read(&host, table, ids, &fallback, |position, row| {
                    bytes[position * row.len()..][..row.len()].copy_from_slice(row);
                })?;
            }
            let weights = batch.weights();
            let sizes = batch.batch_sizes();
            let compact = Batch::from_parts(distinct.indices.view(), distinct.offsets.view(), weights, sizes);
            ops::lookup(context, &plan, &context.copy(&tables)?, &compact, Options::new())
        })
    }
}

impl std::fmt::Debug for GrowingBags {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct(NAME).field("plan", &self.plan).finish_non_exhaustive()
    }
}
