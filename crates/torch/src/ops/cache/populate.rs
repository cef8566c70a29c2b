//! FBGEMM's operators that move rows into and out of a cache. A cache has the type of its tables, so nothing is ever
//! rounded.

use super::lxu::if_enabled;
use crate::arguments::{OperatorName, TensorArgMut};
use fbgemm::cache::internal::lxu::{self, Quantized, Replacement, Tables};
use fbgemm::{Context, Result, View, ViewMut};
use fbgemm_segments::Operator;
use fbgemm_torch_macros::operator;

#[operator(fbgemm, device = linear_cache_indices, fake = ())]
fn lru_cache_populate(
    context: &Context,
    name: OperatorName,
    #[alias(f)] weights: ViewMut,
    hash_size_cumsum: View,
    total_cache_hash_size: usize,
    cache_index_table_map: View,
    weights_offsets: View,
    D_offsets: View,
    linear_cache_indices: View,
    lxu_cache_state: ViewMut,
    lxu_cache_weights: ViewMut,
    time_stamp: i64,
    lru_state: ViewMut,
    _stochastic_rounding: bool,
    #[default(false)] gather_cache_stats: bool,
    #[default(None)] uvm_cache_stats: Option<TensorArgMut>,
    #[default(false)] lock_cache_line: bool,
    #[default(None)] lxu_cache_locking_counter: Option<TensorArgMut>,
) -> Result<()> {
    let tables = Tables {
        weights,
        first_keys: hash_size_cumsum,
        feature_of_key: cache_index_table_map,
        starts: weights_offsets,
        columns: D_offsets,
        quantized: None,
        tags: lxu_cache_state,
        lines: lxu_cache_weights,
    };
    let locks = if_enabled(lock_cache_line, "lxu_cache_locking_counter", lxu_cache_locking_counter)?;
    let stats = if_enabled(gather_cache_stats, "uvm_cache_stats", uvm_cache_stats)?;
    let lru = Replacement::Lru { times: lru_state, now: time_stamp, pins: locks };
    lxu::populate(&Operator { context, name }, tables, total_cache_hash_size, linear_cache_indices, lru, stats)
}

#[operator(fbgemm, device = linear_cache_indices, fake = ())]
fn lru_cache_populate_byte(
    context: &Context,
    name: OperatorName,
    #[unmarked] weights: ViewMut,
    hash_size_cumsum: View,
    total_cache_hash_size: usize,
    cache_index_table_map: View,
    weights_offsets: View,
    weights_tys: View,
    D_offsets: View,
    linear_cache_indices: View,
    lxu_cache_state: ViewMut,
    lxu_cache_weights: ViewMut,
    time_stamp: i64,
    lru_state: ViewMut,
    #[default(16)] row_alignment: usize,
    #[default(false)] gather_cache_stats: bool,
    #[default(None)] uvm_cache_stats: Option<TensorArgMut>,
) -> Result<()> {
    let tables = Tables {
        weights,
        first_keys: hash_size_cumsum,
        feature_of_key: cache_index_table_map,
        starts: weights_offsets,
        columns: D_offsets,
        quantized: Some(Quantized { types: weights_tys, row_alignment }),
        tags: lxu_cache_state,
        lines: lxu_cache_weights,
    };
    let stats = if_enabled(gather_cache_stats, "uvm_cache_stats", uvm_cache_stats)?;
    let lru = Replacement::Lru { times: lru_state, now: time_stamp, pins: None };
    lxu::populate(&Operator { context, name }, tables, total_cache_hash_size, linear_cache_indices, lru, stats)
}

/// A set of one way is all that makes a cache direct-mapped.
#[operator(fbgemm, device = linear_cache_indices, fake = ())]
fn direct_mapped_lru_cache_populate_byte(
    context: &Context,
    name: OperatorName,
    #[unmarked] weights: ViewMut,
    hash_size_cumsum: View,
    total_cache_hash_size: usize,
    cache_index_table_map: View,
    weights_offsets: View,
    weights_tys: View,
    D_offsets: View,
    linear_cache_indices: View,
    lxu_cache_state: ViewMut,
    lxu_cache_weights: ViewMut,
    time_stamp: i64,
    lru_state: ViewMut,
    _lxu_cache_miss_timestamp: TensorArgMut,
    #[default(16)] row_alignment: usize,
    #[default(false)] gather_cache_stats: bool,
    #[default(None)] uvm_cache_stats: Option<TensorArgMut>,
) -> Result<()> {
    lru_cache_populate_byte(
        context,
        name,
        weights,
        hash_size_cumsum,
        total_cache_hash_size,
        cache_index_table_map,
        weights_offsets,
        weights_tys,
        D_offsets,
        linear_cache_indices,
        lxu_cache_state,
        lxu_cache_weights,
        time_stamp,
        lru_state,
        row_alignment,
        gather_cache_stats,
        uvm_cache_stats,
    )
}

#[operator(fbgemm, device = linear_cache_indices, fake = ())]
fn lfu_cache_populate(
    context: &Context,
    name: OperatorName,
    #[alias(d)] weights: ViewMut,
    cache_hash_size_cumsum: View,
    total_cache_hash_size: usize,
    cache_index_table_map: View,
    weights_offsets: View,
    D_offsets: View,
    linear_cache_indices: View,
    lxu_cache_state: ViewMut,
    lxu_cache_weights: ViewMut,
    lfu_state: ViewMut,
    _stochastic_rounding: bool,
) -> Result<()> {
    let tables = Tables {
        weights,
        first_keys: cache_hash_size_cumsum,
        feature_of_key: cache_index_table_map,
        starts: weights_offsets,
        columns: D_offsets,
        quantized: None,
        tags: lxu_cache_state,
        lines: lxu_cache_weights,
    };
    let lfu = Replacement::Lfu(lfu_state);
    lxu::populate(&Operator { context, name }, tables, total_cache_hash_size, linear_cache_indices, lfu, None)
}

#[operator(fbgemm, device = linear_cache_indices, fake = ())]
fn lfu_cache_populate_byte(
    context: &Context,
    name: OperatorName,
    #[unmarked] weights: ViewMut,
    cache_hash_size_cumsum: View,
    total_cache_hash_size: usize,
    cache_index_table_map: View,
    weights_offsets: View,
    weights_tys: View,
    D_offsets: View,
    linear_cache_indices: View,
    lxu_cache_state: ViewMut,
    lxu_cache_weights: ViewMut,
    lfu_state: ViewMut,
    #[default(16)] row_alignment: usize,
) -> Result<()> {
    let tables = Tables {
        weights,
        first_keys: cache_hash_size_cumsum,
        feature_of_key: cache_index_table_map,
        starts: weights_offsets,
        columns: D_offsets,
        quantized: Some(Quantized { types: weights_tys, row_alignment }),
        tags: lxu_cache_state,
        lines: lxu_cache_weights,
    };
    let lfu = Replacement::Lfu(lfu_state);
    lxu::populate(&Operator { context, name }, tables, total_cache_hash_size, linear_cache_indices, lfu, None)
}

#[operator(fbgemm, device = lxu_cache_state, fake = ())]
fn lxu_cache_flush(
    context: &Context,
    name: OperatorName,
    uvm_weights: ViewMut,
    cache_hash_size_cumsum: View,
    cache_index_table_map: View,
    weights_offsets: View,
    D_offsets: View,
    _total_D: i64,
    lxu_cache_state: ViewMut,
    lxu_cache_weights: ViewMut,
    _stochastic_rounding: bool,
) -> Result<()> {
    let tables = Tables {
        weights: uvm_weights,
        first_keys: cache_hash_size_cumsum,
        feature_of_key: cache_index_table_map,
        starts: weights_offsets,
        columns: D_offsets,
        quantized: None,
        tags: lxu_cache_state,
        lines: lxu_cache_weights,
    };
    lxu::flush(&Operator { context, name }, tables)
}
