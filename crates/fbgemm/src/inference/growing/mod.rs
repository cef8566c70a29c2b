//! The module whose tables have a row for any id that has been given one.

mod changes;

use super::ops::{self, Options};
use super::{Batch, Plan, Table};
use changes::Feed;
use fbgemm_cache::Usage;
use fbgemm_cache::internal::distinct::{Distinct, host_context, on_host};
use fbgemm_cache::internal::store::{Limits, Store};
use fbgemm_core::internal::lists::filled;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, ErrorKind, Result, Tensor, View};
use serde_json::json;
use std::collections::BTreeMap;
use std::path::Path;

const NAME: &str = "GrowingBags";

/// Quantized tables, in RAM or in a directory, that take any 64-bit id as a row and grow by their updates. A lookup, on
/// any device, copies only its distinct rows there. [`GrowingBags::apply`] has them follow a trainer.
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
#[doc(alias("KVEmbeddingInference", "SSDIntNBitTableBatchedEmbeddingBags", "key-value"))]
pub struct GrowingBags {
    plan: Plan,
    row_bytes: Vec<usize>,
    store: Store,
    /// For each table, the rows that ids without one of their own read.
    fallbacks: Vec<Vec<u8>>,
    feeds: Vec<Feed>,
}

impl GrowingBags {
    /// Empty tables that may take up to `memory` bytes. The plan's numbers of rows mean nothing.
    pub fn new(plan: Plan, memory: usize) -> Result<Self> {
        Self::build(plan, memory, Store::in_memory)
    }

    /// The tables of the last [`GrowingBags::checkpoint`] in a directory, or empty ones, behind `memory` bytes of RAM.
    ///
    /// # Errors
    /// [`ErrorKind::Io`] if another module has the directory open. [`ErrorKind::Format`] if it holds other tables, is
    /// damaged, or is from a newer release.
    pub fn open(plan: Plan, memory: usize, directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        let describe = |(number, table): (usize, &Table)| json!({"dim": table.dim, "row_type": table.row_type, "row_bytes": plan.row_bytes(number)});
        let tables: Vec<_> = plan.tables().iter().enumerate().map(describe).collect();
        let description = json!({"serving": tables, "fp8": json!(plan.to_builder())["fp8"]});
        Self::build(plan, memory, |row_bytes, limits| {
            Store::open(directory, row_bytes, limits, description.clone(), |found| {
                if found == description {
                    return Ok(());
                }
                let message = format_args!("{} holds other tables: {found}, not {description}", directory.display());
                Err(Error::new(ErrorKind::Format, message))
            })
        })
    }

    fn build(plan: Plan, memory: usize, store: impl FnOnce(&[usize], Limits) -> Result<Store>) -> Result<Self> {
        validate::named(NAME, || {
            let row_bytes: Vec<_> = (0..).map_while(|table| plan.row_bytes(table)).collect();
            let store = store(&row_bytes, Limits { memory, rows: usize::MAX, evict_by: None })?;
            let fallbacks = row_bytes.iter().map(|&bytes| vec![0; bytes]).collect();
            let mut bags = Self { plan, row_bytes, store, fallbacks, feeds: Vec::new() };
            if let Some(feeds) = bags.store.state("feeds")? {
                bags.set_feeds(&feeds)?;
            }
            Ok(bags)
        })
    }

    /// Makes the rows in a directory and their marks durable, atomically.
    pub fn checkpoint(&mut self) -> Result<()> {
        let feeds = self.feeds();
        validate::named(NAME, || self.store.checkpoint(&[("feeds", feeds.as_bytes())]))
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

    /// What lookups read for these ids, as U8 `[ids, row bytes]` on the CPU.
    pub fn read(&mut self, context: &Context, table: usize, ids: &[i64]) -> Result<Tensor> {
        let size = self.row_bytes(table)?;
        validate::named(NAME, || {
            let host = host_context(context);
            let distinct = ascending(ids);
            let mut found = filled(0, distinct.len().saturating_mul(size))?;
            self.gather(&host, table, &distinct, &mut found)?;
            let mut rows = host.zeros(DType::U8, &[ids.len(), size])?;
            let bytes = rows.view_mut().into_bytes()?;
            for (position, id) in ids.iter().enumerate() {
                let source = distinct.partition_point(|other| other < id);
                bytes[position * size..][..size].copy_from_slice(&found[source * size..][..size]);
            }
            Ok(rows)
        })
    }

    /// Copies the rows of distinct ids, or their stand-ins, to `bytes`.
    fn gather(&mut self, host: &Context, table: usize, ids: &[i64], bytes: &mut [u8]) -> Result<()> {
        let stand_ins = &self.fallbacks[table];
        let fallback = |_, id: i64, row: &mut [u8]| {
            let size = row.len();
            let chosen = id as u64 % (stand_ins.len() / size) as u64;
            row.copy_from_slice(&stand_ins[chosen as usize * size..][..size]);
        };
        self.store.read(host, table, ids, &fallback, |position, row| {
            bytes[position * row.len()..][..row.len()].copy_from_slice(row);
        })?;
        Ok(())
    }

    /// Removes the rows of those of these ids that have one.
    pub fn remove(&mut self, table: usize, ids: &[i64]) -> Result<()> {
        self.row_bytes(table)?;
        validate::named(NAME, || self.store.remove(table, &ascending(ids)))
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

    /// Those rows, by ascending id.
    pub fn rows(&mut self, table: usize) -> Result<Vec<(i64, Usage)>> {
        self.row_bytes(table)?;
        validate::named(NAME, || self.store.list(table))
    }

    /// As [`ops::lookup`], except that every index is an id. It waits for a GPU.
    pub fn lookup(&mut self, context: &Context, batch: &Batch<'_>) -> Result<Tensor> {
        validate::named(NAME, || {
            let distinct = Distinct::new(context, self.plan.shapes(), batch, true)?;
            let host = host_context(context);
            let plan = self.plan.to_builder().with_rows(distinct.ids.iter().map(|ids| ids.len().max(1))).build()?;
            let mut tables = filled(0, plan.bytes())?;
            for (table, ids) in distinct.ids.iter().enumerate() {
                self.gather(&host, table, ids, &mut tables[plan.byte_range(table).unwrap_or_default()])?;
            }
            let weights = batch.weights();
            let sizes = batch.batch_sizes();
            let compact = Batch::from_parts(distinct.indices.view(), distinct.offsets.view(), weights, sizes);
            ops::lookup(context, &plan, &context.copy(&tables)?, &compact, Options::new())
        })
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl GrowingBags {
    /// The trainers that the tables follow, as JSON.
    pub fn feeds(&self) -> String {
        json!(self.feeds).to_string()
    }

    pub fn set_feeds(&mut self, feeds: &[u8]) -> Result<()> {
        let unreadable = |error| Error::new(ErrorKind::Format, format_args!("the marks are unreadable: {error}"));
        self.feeds = serde_json::from_slice(feeds).map_err(unreadable)?;
        Ok(())
    }

    /// Gives these rows of a table their usage, and drops the others.
    pub fn retain(&mut self, table: usize, rows: Vec<(i64, Usage)>) -> Result<()> {
        self.row_bytes(table)?;
        validate::named(NAME, || self.store.retain(table, rows))
    }
}

/// Without repeats.
fn ascending(ids: &[i64]) -> Vec<i64> {
    let mut distinct = ids.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    distinct
}

impl std::fmt::Debug for GrowingBags {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct(NAME).field("plan", &self.plan).finish_non_exhaustive()
    }
}
