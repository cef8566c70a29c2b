//! Row caches, and the plans and growing tables of inference.

use super::json::{Reply, runtime_error, value_error};
use super::owners::{Kept, keep};
use crate::ops::cache::serving::MODULES;
use crate::ops::tbe_training::sources::{BoundCache, SOURCES, Source};
use crate::plans::KnownPlan;
use crate::{contexts, shim};
use fbgemm::cache::Mark;
use fbgemm::cache::internal::lines::{Description, RowCache};
use fbgemm::inference::GrowingBags;
use fbgemm_core::internal::lock;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;

/// `tables` is a list of `Placement` and `sizing` a `Sizing`, both as JSON.
fn describe(tables: &str, sizing: &str) -> Reply<Description> {
    let tables = serde_json::from_str(tables).map_err(value_error)?;
    Description::new(tables, serde_json::from_str(sizing).map_err(value_error)?).map_err(value_error)
}

/// The `Shapes` of a cache's tensors, as JSON.
pub fn shapes(tables: String, sizing: String) -> Reply<String> {
    serde_json::to_string(&describe(&tables, &sizing)?.shapes().map_err(value_error)?).map_err(value_error)
}

/// `cache_bind` gives the cache its tensors.
pub fn new_row_cache(ordinal: u32, tables: String, sizing: String) -> Reply<Kept> {
    let description = describe(&tables, &sizing)?;
    let context = contexts::current(shim::gpu(ordinal)).map_err(runtime_error)?;
    let cache = RowCache::new(&context, description).map_err(runtime_error)?;
    let bound = BoundCache { cache: Mutex::new(cache), tensors: Mutex::new(None) };
    Ok(Kept::new(SOURCES.add(Source::Cached(Box::new(bound)))))
}

/// Returns the plan's owner. Raises `ValueError` unless the JSON describes a valid set of inference tables.
pub fn new_inference_plan(description: String) -> Reply<i64> {
    KnownPlan::of_module(&description).map(keep).map_err(value_error)
}

/// `fallbacks` has, for each table, the rows that stand for missing ones. `disk` is the bytes of a directory's path,
/// and the size of its cache.
pub fn new_growing_bags(plan: String, fallbacks: Vec<Vec<u8>>, disk: Option<(Vec<u8>, usize)>) -> Reply<Kept> {
    let plan = KnownPlan::of_module(&plan)?.to_builder().build()?;
    let mut bags = match disk {
        Some((path, memory)) => GrowingBags::open(plan, memory, OsStr::from_bytes(&path))?,
        None => GrowingBags::new(plan, usize::MAX)?,
    };
    for (table, rows) in fallbacks.iter().enumerate() {
        bags.set_stand_ins(table, rows)?;
    }
    Ok(Kept::new(MODULES.add(Mutex::new(bags))))
}

pub fn evict_before(module: i64, time: u64) -> Reply<()> {
    Ok(lock(&*MODULES.get("module", module)?).evict_before(time)?)
}

pub fn row_count(module: i64, table: usize) -> Reply<u64> {
    Ok(lock(&*MODULES.get("module", module)?).row_count(table)?)
}

pub fn checkpoint(module: i64) -> Reply<()> {
    Ok(lock(&*MODULES.get("module", module)?).checkpoint()?)
}

pub fn marks(module: i64) -> Reply<Vec<Mark>> {
    Ok(lock(&*MODULES.get("module", module)?).marks())
}

pub fn feeds(module: i64) -> Reply<String> {
    Ok(lock(&*MODULES.get("module", module)?).feeds())
}

pub fn set_feeds(module: i64, feeds: String) -> Reply<()> {
    Ok(lock(&*MODULES.get("module", module)?).set_feeds(feeds.as_bytes())?)
}
