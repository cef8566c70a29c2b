//! FBGEMM's cache operators, apart from those that move rows into and out of the cache.

use crate::arguments::{OperatorName, TensorArg, TensorArgMut};
use fbgemm::cache::internal::lxu::{self, Features, Reset, ResetCache, Split, Wanted};
use fbgemm::{Context, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::Operator;
use fbgemm_torch_macros::operator;

/// An optional output that a flag turns on.
pub(super) fn if_enabled<'a>(
    enabled: bool,
    name: &str,
    tensor: Option<TensorArgMut<'a>>,
) -> Result<Option<ViewMut<'a>>> {
    match tensor {
        _ if !enabled => Ok(None),
        Some(tensor) => tensor.view_mut().map(Some),
        None => Err(Error::bad_argument(name, format_args!("`{name}` is None, but the flag that writes it is set"))),
    }
}

#[operator(fbgemm, fake = (
    like(linear_indices),
    empty(linear_indices, [1], int32),
    if compute_count { like(linear_indices, int32) },
))]
fn get_unique_indices(
    context: &Context,
    name: OperatorName,
    linear_indices: View,
    max_indices: usize,
    compute_count: bool,
) -> Result<(Tensor, Tensor, Option<Tensor>)> {
    let wanted = Wanted { counts: compute_count, order: false };
    let unique = lxu::unique(&Operator { context, name }, linear_indices, max_indices, wanted)?;
    Ok((unique.keys, unique.length, unique.counts))
}

#[operator(fbgemm, fake = (
    like(linear_indices),
    empty(linear_indices, [1], int32),
    if compute_count { like(linear_indices, int32) },
    if compute_inverse_indices { like(linear_indices, int32) },
))]
fn get_unique_indices_with_inverse(
    context: &Context,
    name: OperatorName,
    linear_indices: View,
    max_indices: usize,
    compute_count: bool,
    #[default(false)] compute_inverse_indices: bool,
) -> Result<(Tensor, Tensor, Option<Tensor>, Option<Tensor>)> {
    let wanted = Wanted { counts: compute_count, order: compute_inverse_indices };
    let unique = lxu::unique(&Operator { context, name }, linear_indices, max_indices, wanted)?;
    Ok((unique.keys, unique.length, unique.counts, unique.order))
}

#[operator(fbgemm, device = indices, fake = like(indices, int64))]
fn linearize_cache_indices(
    context: &Context,
    name: OperatorName,
    cache_hash_size_cumsum: View,
    indices: View,
    offsets: View,
    #[default(None)] B_offsets: Option<View>,
    #[default(-1)] _max_B: i64,
    #[default(0)] indices_base_offset: i64,
) -> Result<Tensor> {
    let features = Features::Bags { offsets, first_bags: B_offsets, base: indices_base_offset };
    lxu::linearize(&Operator { context, name }, cache_hash_size_cumsum, indices, features)
}

#[operator(fbgemm, device = update_row_indices, fake = like(update_row_indices))]
fn linearize_cache_indices_from_row_idx(
    context: &Context,
    name: OperatorName,
    cache_hash_size_cumsum: View,
    update_table_indices: View,
    update_row_indices: View,
) -> Result<Tensor> {
    let features = Features::Listed(update_table_indices);
    lxu::linearize(&Operator { context, name }, cache_hash_size_cumsum, update_row_indices, features)
}

/// The public operator of this name also returns its output.
#[operator(fbgemm_rs, fake = ())]
fn lxu_cache_lookup(
    context: &Context,
    name: OperatorName,
    #[name("keys")] linear_cache_indices: View,
    #[name("state")] lxu_cache_state: View,
    invalid: i64,
    gather: bool,
    #[name("stats")] uvm_cache_stats: Option<TensorArgMut>,
    #[name("count")] num_uniq_cache_indices: Option<View>,
    #[name("output")] lxu_cache_locations_output: ViewMut,
) -> Result<()> {
    let stats = if_enabled(gather, "uvm_cache_stats", uvm_cache_stats)?;
    let op = Operator { context, name };
    let output = lxu_cache_locations_output;
    lxu::lookup(&op, linear_cache_indices, num_uniq_cache_indices, lxu_cache_state, invalid, stats, output)
}

#[operator(fbgemm, fake = ())]
fn lxu_cache_locking_counter_decrement(
    context: &Context,
    name: OperatorName,
    lxu_cache_locking_counter: ViewMut,
    lxu_cache_locations: View,
) -> Result<()> {
    lxu::unlock(&Operator { context, name }, lxu_cache_locking_counter, lxu_cache_locations)
}

#[operator(fbgemm, fake = ())]
fn lxu_cache_locations_update(
    context: &Context,
    name: OperatorName,
    lxu_cache_locations: ViewMut,
    lxu_cache_locations_new: View,
    #[default(None)] num_uniq_cache_indices: Option<View>,
) -> Result<()> {
    let op = Operator { context, name };
    lxu::merge_locations(&op, lxu_cache_locations, lxu_cache_locations_new, num_uniq_cache_indices)
}

#[operator(fbgemm, device = D_offsets, fake = ())]
fn reset_weight_momentum(
    context: &Context,
    name: OperatorName,
    dev_weights: ViewMut,
    uvm_weights: ViewMut,
    lxu_cache_weights: TensorArgMut,
    weights_placements: View,
    weights_offsets: View,
    momentum1_dev: ViewMut,
    momentum1_uvm: ViewMut,
    momentum1_placements: View,
    momentum1_offsets: View,
    D_offsets: View,
    pruned_indices: View,
    pruned_indices_offsets: View,
    logical_table_ids: View,
    buffer_ids: View,
    cache_hash_size_cumsum: TensorArg,
    lxu_cache_state: TensorArg,
    total_cache_hash_size: i64,
) -> Result<()> {
    let cache = if total_cache_hash_size > 0 {
        Some(ResetCache {
            tags: lxu_cache_state.view()?,
            lines: lxu_cache_weights.view_mut()?,
            first_keys: cache_hash_size_cumsum.view()?,
        })
    } else {
        None
    };
    let reset = Reset {
        weights: Split {
            device: dev_weights,
            host: uvm_weights,
            placements: weights_placements,
            starts: weights_offsets,
        },
        momentum: Split {
            device: momentum1_dev,
            host: momentum1_uvm,
            placements: momentum1_placements,
            starts: momentum1_offsets,
        },
        columns: D_offsets,
        rows: pruned_indices,
        row_offsets: pruned_indices_offsets,
        features: logical_table_ids,
        buffers: buffer_ids,
        cache,
    };
    lxu::reset_rows(&Operator { context, name }, reset)
}

#[operator(fbgemm, fake = ())]
fn copy_to_shared(context: &Context, name: OperatorName, t: View) -> Result<()> {
    lxu::fill_shared_memory(&Operator { context, name }, t)
}
