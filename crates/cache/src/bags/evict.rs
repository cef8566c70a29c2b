//! Evicting rows, and the feature scores that it can go by.

use super::tables::read_weights;
use super::{NAME, StoredBags};
use crate::distinct::host_context;
use crate::store::Expiry;
use fbgemm_core::internal::{lists, validate};
use fbgemm_core::{Error, Result};

/// The weights that are read at a time to find their norms.
const CHUNK_ELEMENTS: usize = 1 << 20;

impl StoredBags {
    /// Evicts rows of a table and returns their number. It goes over the whole table. An evicted row starts anew.
    pub fn evict(&mut self, table: usize, expiry: Expiry) -> Result<u64> {
        self.check_table(table)?;
        validate::named(NAME, || {
            expiry.check()?;
            let faint = match expiry.min_norm() {
                Some(norm) => self.ids_below_norm(table, norm)?,
                None => Vec::new(),
            };
            let (_, store) = self.store_to_change()?;
            store.expire(table, expiry, &faint)
        })
    }

    /// Ascending.
    fn ids_below_norm(&mut self, table: usize, norm: f32) -> Result<Vec<i64>> {
        let host = host_context(&self.context);
        let (layout, store) = self.current_store()?;
        let dim = layout.plan.tables()[table].dim;
        let mut faint = Vec::new();
        for ids in store.ids(table)?.chunks(CHUNK_ELEMENTS.div_ceil(dim.max(1))) {
            let weights = read_weights(&host, layout, store, table, ids)?;
            lists::reserve(&mut faint, ids.len())?;
            for (position, &id) in ids.iter().enumerate() {
                let row = &weights.values[position * dim..][..dim];
                let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
                if squares.sqrt() < f64::from(norm) {
                    faint.push(id);
                }
            }
        }
        Ok(faint)
    }

    /// Adds each score to the count of its id's row, which eviction then goes by. Ids without a row are passed over, so
    /// call it after the batch's update.
    #[doc(alias = "feature score")]
    pub fn add_scores(&mut self, table: usize, ids: &[i64], scores: &[f32]) -> Result<()> {
        self.check_table(table)?;
        validate::named(NAME, || {
            if scores.len() != ids.len() {
                return Err(Error::invalid("scores", format_args!("{} long, as `ids` is", ids.len()), scores.len()));
            }
            if let Some(bad) = scores.iter().find(|score| !score.is_finite()) {
                return Err(Error::invalid("scores", "finite", bad));
            }
            let mut pairs = lists::collect(ids.iter().copied().zip(scores.iter().copied()))?;
            pairs.sort_by_key(|&(id, _)| id);
            let total = |equal: &[(i64, f32)]| equal.iter().map(|&(_, score)| f64::from(score)).sum::<f64>() as f32;
            let rows = pairs.chunk_by(|a, b| a.0 == b.0);
            let (mut ids, mut sums): (Vec<_>, Vec<_>) = rows.map(|equal| (equal[0].0, total(equal))).unzip();
            let host = host_context(&self.context);
            self.rows.touch();
            // The store is current for the rows that the cache lacks.
            if let Some(uncached) = self.rows.if_cached(|tier, _| tier.add_to_counts(table, &ids, &sums))? {
                (ids, sums) = uncached.into_iter().map(|position| (ids[position], sums[position])).unzip();
            }
            self.rows.store.add_to_counts(&host, table, &ids, &sums)
        })
    }

    /// Whether each update of a row adds 1 to its count, as it does by default. Without that, counts are the sums of
    /// [`StoredBags::add_scores`] alone. It is no part of a checkpoint.
    pub fn count_updates(&mut self, counts: bool) -> Result<()> {
        let (_, store) = self.store_to_change()?;
        store.count_per_update = f32::from(counts);
        Ok(())
    }

    /// Keeps a table's rows from being displaced at the limit on rows or memory. An update fails if it might find no
    /// room beside such rows. It is no part of a checkpoint.
    pub fn protect(&mut self, table: usize) -> Result<()> {
        self.check_table(table)?;
        let (_, store) = self.current_store()?;
        store.protected[table] = true;
        Ok(())
    }
}
