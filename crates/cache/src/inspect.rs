//! Describing and verifying the directory of stored tables.

use crate::store::survey;
use fbgemm_core::{DType, Error, ErrorKind, Result};
use fbgemm_tbe_training_backward::Algorithm;
use serde::Deserialize;
use serde_json::Value;
use std::path::Path;

/// What the last checkpoint in a directory of stored tables holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreReport {
    /// The version of the directory's format.
    pub version: u64,
    /// The tables, in the order of their plan.
    pub tables: Vec<TableReport>,
    /// The type of the weights.
    pub dtype: DType,
    /// That of the optimizer.
    pub algorithm: Algorithm,
    /// The names of the optimizer's slots that each row has.
    pub slots: Vec<String>,
    /// The number of the last update.
    pub step: i64,
    /// The length of the checkpoint's attachment.
    pub attachment_bytes: u64,
    /// The size of the directory's files.
    pub bytes: u64,
}

/// One table of a [`StoreReport`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct TableReport {
    /// Its number of rows. A growing table has none.
    pub rows: Option<u64>,
    /// Its embedding dim.
    pub dim: usize,
    /// How many rows have been updated or written, and not evicted.
    #[serde(skip)]
    pub row_count: u64,
}

/// What `Layout::describe` gives.
#[derive(Deserialize)]
struct Layout {
    tables: Vec<TableReport>,
    dtype: DType,
    algorithm: Algorithm,
    slots: Vec<String>,
}

#[derive(Default, Deserialize)]
struct Progress {
    step: i64,
}

/// Describes the directory of a [`StoredBags`](crate::StoredBags), of any release so far. It reads and verifies all of
/// the last checkpoint, and changes nothing.
///
/// # Errors
/// [`ErrorKind::Io`] if the directory cannot be read, or a module has it open. [`ErrorKind::Format`] if it is no store,
/// is damaged, or is from a newer release.
pub fn inspect_store(directory: impl AsRef<Path>) -> Result<StoreReport> {
    let directory = directory.as_ref();
    let damaged = |error: serde_json::Error| {
        Error::new(ErrorKind::Format, format_args!("the store in {} is damaged: {error}", directory.display()))
    };
    let layout = |contents: &Value| {
        if contents.get("serving").is_some() {
            let message = format_args!("{} holds quantized tables for serving, not a trainer's", directory.display());
            return Err(Error::new(ErrorKind::Format, message));
        }
        Layout::deserialize(&contents["layout"]).map_err(damaged)
    };
    let found = survey(directory, |contents| Ok(layout(contents)?.tables.len()))?;
    let Layout { tables, dtype, algorithm, slots } = layout(&found.contents)?;
    let tables = tables.into_iter().zip(found.row_counts).map(|(table, row_count)| TableReport { row_count, ..table });
    let progress = found.state.get("progress").map(|json| serde_json::from_slice::<Progress>(json));
    Ok(StoreReport {
        version: found.version,
        tables: tables.collect(),
        dtype,
        algorithm,
        slots,
        step: progress.transpose().map_err(damaged)?.unwrap_or_default().step,
        attachment_bytes: found.state.get("attachment").map_or(0, |bytes| bytes.len() as u64),
        bytes: found.bytes,
    })
}
