//! What a module holds beside its rows' values, for checkpoints in its directory and for those that a framework keeps.

use super::layout::Init;
use super::{NAME, StoredBags};
use crate::hash::Tier;
use crate::store::Usage;
use fbgemm_core::internal::validate;
use fbgemm_core::{Error, ErrorKind, Result};
use fbgemm_tbe_training::Counts;
use serde::{Deserialize, Serialize};

/// The fields' names are part of the stored format.
#[derive(Serialize, Deserialize)]
struct Progress {
    step: i64,
    /// The rounding counter.
    updates: i64,
    /// Without it, that of the directory's description holds.
    start: Option<Init>,
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl StoredBags {
    /// All that must be the same for rows to fit, as JSON.
    pub fn layout(&self) -> String {
        self.rows.layout.describe(self.optimizer.algorithm).to_string()
    }

    /// The counters, and how rows are initialised, as JSON.
    pub fn progress(&self) -> Result<String> {
        let Counts { step, rounding: [_, updates], .. } = self.counts()?;
        Ok(serde_json::json!(Progress { step, updates, start: Some(self.rows.layout.init) }).to_string())
    }

    pub fn set_progress(&mut self, progress: &[u8]) -> Result<()> {
        let unreadable = |error| Error::new(ErrorKind::Format, format_args!("the progress is unreadable: {error}"));
        let Progress { step, updates, start } = serde_json::from_slice(progress).map_err(unreadable)?;
        let (_, store) = self.store_to_change()?;
        // The initial values of a table's unwritten rows may change.
        store.changes.forget();
        if let Some(init) = start {
            self.rows.layout.init = init;
        }
        let rounding = [self.rows.layout.init.rounding as i64, updates];
        self.change_counts(|counts| counts.rounding = rounding)?;
        self.set_step(step)
    }

    /// The counts of the ids that wait for admission.
    pub fn sightings(&self) -> Result<Vec<u8>> {
        validate::named(NAME, || self.rows.sightings())
    }

    pub fn set_sightings(&mut self, sightings: &[u8]) -> Result<()> {
        validate::named(NAME, || self.rows.set_sightings(sightings))
    }

    /// It changes whenever a row does.
    fn version(&self) -> Result<(u64, u64)> {
        Ok((self.rows.version, self.rows.tier.as_ref().map_or(Ok(0), Tier::replays)?))
    }

    /// Makes this the attachment of the rows as they are.
    pub fn attach(&mut self, attachment: &[u8]) -> Result<()> {
        self.attached_to = self.version()?;
        self.attachment = attachment.to_vec();
        Ok(())
    }

    /// The attachment, or nothing if rows have changed since it was made.
    pub fn current_attachment(&self) -> Result<&[u8]> {
        Ok(if self.attached_to == self.version()? { &self.attachment } else { &[] })
    }

    /// The most rows of all tables together, if the tables' numbers of rows are in this proportion.
    pub fn max_rows(&self, rows: &[usize]) -> usize {
        self.rows.store.max_rows(|table| rows.get(table).map_or(0, |&rows| rows as u64)) as usize
    }

    /// Gives these rows of a table their usage, and drops the others.
    pub fn retain(&mut self, table: usize, rows: Vec<(i64, Usage)>) -> Result<()> {
        self.check_table(table)?;
        validate::named(NAME, || {
            let (_, store) = self.store_to_change()?;
            store.retain(table, rows)
        })
    }
}
