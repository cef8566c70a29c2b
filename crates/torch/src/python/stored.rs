//! A module's tables in a store. It owns no tensor, so it takes the device of each call.

use super::json::{Float, Reply};
use super::owners::Kept;
use crate::ops::tbe_training::description;
use crate::ops::tbe_training::sources::{SOURCES, Source, between_replays};
use fbgemm::cache::{EvictBy, StoredBags};
use fbgemm::{Context, Result};
use fbgemm_core::internal::lock;
use serde::Deserialize;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;

#[derive(Deserialize)]
pub struct Options {
    /// The bytes of its path. Without one, all rows stay in memory.
    directory: Option<Vec<u8>>,
    memory: usize,
    cache_rows: usize,
    cache_may_be_derived: bool,
    /// The most bytes that those take on the CPU.
    host_cache_bytes: usize,
    admit_after: u32,
    admission_memory: usize,
    /// That of the rows' first values.
    seed: u64,
    rounding_counter: u32,
    /// The range of the rows' first values.
    range: [Float; 2],
    growing: bool,
    /// Lets the limit on memory evict rows: by count, or else by age.
    by_count: Option<bool>,
}

pub fn open(step: i64, options: Options) -> Reply<Kept> {
    let description = description::find(step)?;
    // Python has warned of a decay without effect.
    let mut optimizer = description.optimizer;
    if optimizer.unused_weight_decay().is_some() {
        optimizer.weight_decay = 0.0;
    }
    let [low, high] = options.range;
    let mut builder = StoredBags::builder(description.plan.to_builder().build()?)
        .memory(options.memory)
        .cache_rows(options.cache_rows)
        .cache_may_be_derived(options.cache_may_be_derived)
        .host_cache_bytes(options.host_cache_bytes)
        .admit_after(options.admit_after)
        .admission_memory(options.admission_memory)
        .optimizer(optimizer)
        .seed(options.seed)
        .rounding_counter(options.rounding_counter)
        .init_uniform(low.0, high.0);
    if options.growing {
        builder = builder.growing();
    }
    if let Some(by_count) = options.by_count {
        builder = builder.evict_by(if by_count { EvictBy::Count } else { EvictBy::Age });
    }
    let bags = match options.directory {
        Some(path) => builder.open(&Context::cpu(), Path::new(OsStr::from_bytes(&path)))?,
        None => builder.in_memory(&Context::cpu())?,
    };
    Ok(Kept::new(SOURCES.add(Source::Stored(Box::new(Mutex::new(bags))))))
}

pub(super) fn with<T>(module: i64, call: impl FnOnce(&mut StoredBags) -> Result<T>) -> Reply<T> {
    let source = SOURCES.get("module", module)?;
    Ok(between_replays(&mut lock(source.stored("module")?), call)?)
}

/// Without an attachment, the last one stays if it still belongs to the rows.
pub fn checkpoint(module: i64, attachment: Option<Vec<u8>>) -> Reply<()> {
    with(module, |bags| {
        let attachment = attachment.map_or_else(|| bags.current_attachment().map(<[u8]>::to_vec), Ok)?;
        bags.checkpoint(&attachment)
    })
}

pub fn current_attachment(module: i64) -> Reply<Vec<u8>> {
    with(module, |bags| Ok(bags.current_attachment()?.to_vec()))
}

pub fn attach(module: i64, attachment: Vec<u8>) -> Reply<()> {
    with(module, |bags| bags.attach(&attachment))
}

pub fn attachment(module: i64) -> Reply<Vec<u8>> {
    with(module, |bags| Ok(bags.attachment().to_vec()))
}

pub fn layout(module: i64) -> Reply<String> {
    with(module, |bags| Ok(bags.layout()))
}

pub fn progress(module: i64) -> Reply<String> {
    with(module, |bags| bags.progress())
}

pub fn sightings(module: i64) -> Reply<Vec<u8>> {
    with(module, |bags| bags.sightings())
}

pub fn set_sightings(module: i64, sightings: Vec<u8>) -> Reply<()> {
    with(module, |bags| bags.set_sightings(&sightings))
}

pub fn set_progress(module: i64, progress: String) -> Reply<()> {
    with(module, |bags| bags.set_progress(progress.as_bytes()))
}

pub fn max_rows(module: i64, rows: Vec<usize>) -> Reply<usize> {
    with(module, |bags| Ok(bags.max_rows(&rows)))
}

pub fn set_learning_rate(module: i64, lr: Float) -> Reply<()> {
    with(module, |bags| bags.set_learning_rate(lr.0))
}

pub fn step(module: i64) -> Reply<i64> {
    with(module, |bags| bags.step())
}

pub fn expected_step(module: i64) -> Reply<i64> {
    with(module, |bags| Ok(bags.expected_step()))
}

pub fn set_step(module: i64, step: i64) -> Reply<()> {
    with(module, |bags| bags.set_step(step))
}

pub fn set_time(module: i64, time: u64) -> Reply<()> {
    with(module, |bags| {
        bags.set_time(time);
        Ok(())
    })
}

pub fn skipped_rows(module: i64) -> Reply<u64> {
    with(module, |bags| Ok(bags.skipped_rows()))
}

pub fn row_count(module: i64, table: usize) -> Reply<u64> {
    with(module, |bags| bags.row_count(table))
}

/// The hits, the misses, and the rows that were written and that were evicted.
pub fn statistics(module: i64) -> Reply<[u64; 4]> {
    let counted = with(module, |bags| Ok(bags.statistics()))?;
    Ok([counted.hits, counted.misses, counted.written, counted.evicted])
}
