//! Evicting the rows of stored tables, and the settings for that and for their exports.

use super::json::{Float, Reply};
use super::stored::with;
use fbgemm::cache::Expiry;
use serde::Deserialize;

/// Those of an [`Expiry`].
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    max_age: Option<u64>,
    min_count: Option<Float>,
    min_norm: Option<Float>,
    kept_rows: Option<u64>,
    decay: Option<Float>,
}

pub fn evict(module: i64, table: usize, rules: Rules) -> Reply<u64> {
    let mut expiry = Expiry::new();
    if let Some(age) = rules.max_age {
        expiry = expiry.with_max_age(age);
    }
    if let Some(count) = rules.min_count {
        expiry = expiry.with_min_count(count.0);
    }
    if let Some(norm) = rules.min_norm {
        expiry = expiry.with_min_norm(norm.0);
    }
    if let Some(rows) = rules.kept_rows {
        expiry = expiry.with_kept_rows(rows);
    }
    if let Some(factor) = rules.decay {
        expiry = expiry.with_decay(factor.0);
    }
    with(module, |bags| bags.evict(table, expiry))
}

pub fn count_updates(module: i64, counts: bool) -> Reply<()> {
    with(module, |bags| bags.count_updates(counts))
}

pub fn protect(module: i64, table: usize) -> Reply<()> {
    with(module, |bags| bags.protect(table))
}

pub fn set_max_tracked_changes(module: i64, rows: usize) -> Reply<()> {
    with(module, |bags| bags.set_max_tracked_changes(rows))
}
