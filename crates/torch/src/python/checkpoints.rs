//! Checkpoints of tables. Their rows pass through the operators in `ops/checkpoints.rs`. A path comes as its bytes.

use super::json::Reply;
use super::owners::Kept;
use crate::ops::checkpoints::{CHECKPOINTS, WRITERS, finished};
use fbgemm::inference::Checkpoint;
use fbgemm::internal::TableWriter;
use fbgemm_core::internal::lock;
use serde_json::{Value, json};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;

pub fn create(path: Vec<u8>, description: Value) -> Reply<Kept> {
    let writer = TableWriter::create(Path::new(OsStr::from_bytes(&path)), description)?;
    Ok(Kept::new(WRITERS.add(Mutex::new(Some(writer)))))
}

/// Replaces the file or, unless `keep`, removes what has been written.
pub fn finish(writer: i64, keep: bool) -> Reply<()> {
    let writer = lock(&*WRITERS.get("writer", writer)?).take();
    if keep {
        writer.ok_or_else(finished)?.finish()?;
    }
    Ok(())
}

/// Verifies all of the file.
pub fn open(path: Vec<u8>) -> Reply<Kept> {
    let checkpoint = Checkpoint::open(OsStr::from_bytes(&path))?;
    checkpoint.verify()?;
    Ok(Kept::new(CHECKPOINTS.add(checkpoint)))
}

pub fn describe(checkpoint: i64) -> Reply<Value> {
    let checkpoint = CHECKPOINTS.get("checkpoint", checkpoint)?;
    Ok(json!({"plan": checkpoint.plan().to_builder(), "table_names": checkpoint.table_names()}))
}
