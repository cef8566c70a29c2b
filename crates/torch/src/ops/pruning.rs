//! Zero-collision hashing, and pruning.

use super::check_len;
use crate::arguments::{TensorArgMut, size};
use fbgemm::pruning::{self, Eviction, Feature, Keep, Probing, Slots};
use fbgemm::{Context, DType, Result, Tensor, View, ViewMut};
use fbgemm_segments::Ints;
use fbgemm_torch_macros::operator;

fn probing<'a>(max_probe: usize, reserved: usize, wraps: bool, fallback: bool, by_remainder: bool) -> Probing<'a> {
    let mut probing = Probing::new(max_probe).with_reserved(reserved).by_remainder(by_remainder);
    if !wraps {
        probing = probing.without_wrapping();
    }
    if !fallback {
        probing = probing.without_fallback();
    }
    probing
}

/// The sizes in a tensor on the CPU.
fn read_sizes(name: &'static str, sizes: View<'_>) -> Result<Vec<usize>> {
    let op = fbgemm_segments::Operator { context: &Context::cpu(), name };
    Ints::vector(&op, name, sizes)?.to_vec(&op)?.into_iter().map(|value| size(name, value)).collect()
}

/// `zero_collision_hash` under `readonly`.
#[operator(fbgemm_rs, fake = like(input, int64))]
pub(super) fn zch_find(
    context: &Context,
    input: View,
    identities: View,
    max_probe: usize,
    #[name("reserved")] num_reserved_slots: usize,
    wraps: bool,
    fallback: bool,
    by_remainder: bool,
    offsets: Option<View>,
    local_sizes: Option<View>,
) -> Result<Tensor> {
    let probing =
        probing(max_probe, num_reserved_slots, wraps, fallback, by_remainder).with_parts(offsets, local_sizes);
    pruning::find_slots(context, identities, input, probing)
}

/// `zero_collision_hash` otherwise.
#[operator(fbgemm_rs)]
pub(super) fn zch_take(
    context: &Context,
    input: View,
    identities: ViewMut,
    max_probe: usize,
    #[name("reserved")] num_reserved_slots: usize,
    wraps: bool,
    fallback: bool,
    by_remainder: bool,
    offsets: Option<View>,
    local_sizes: Option<View>,
    metadata: Option<TensorArgMut>,
    input_metadata: Option<View>,
    #[name("threshold")] eviction_threshold: i32,
    oldest: bool,
    #[name("draws")] opt_in_rands: Option<View>,
    bound: i64,
    #[name("counts")] runtime_meta: Option<ViewMut>,
) -> Result<(Tensor, Tensor)> {
    let mut slots = Slots::new(identities);
    if let Some(metadata) = metadata
        && let Some(input_metadata) = input_metadata
    {
        let eviction = if oldest { Eviction::Oldest } else { Eviction::FirstExpired };
        slots = slots.with_expiry(metadata.view_mut()?, input_metadata, eviction_threshold, eviction);
    }
    if let Some(opt_in_rands) = opt_in_rands {
        slots = slots.with_admission(opt_in_rands, bound);
    }
    if let Some(runtime_meta) = runtime_meta {
        slots = slots.with_counts(runtime_meta);
    }
    let probing =
        probing(max_probe, num_reserved_slots, wraps, fallback, by_remainder).with_parts(offsets, local_sizes);
    let taken = pruning::take_slots(context, slots, input, probing)?;
    Ok((taken.slots, taken.evicted))
}

/// As in FBGEMM, one id gives a scalar.
#[operator(fbgemm)]
fn murmur_hash3(context: &Context, input: View, y: i64, seed: i64) -> Result<Tensor> {
    let ids = if input.len() == 1 { input.reshape(&[])? } else { input };
    pruning::murmur_hash3(context, ids, y as u64, seed as u64)
}

#[operator(fbgemm, fake = ())]
fn init_address_lookup(
    context: &Context,
    address_lookups: ViewMut,
    buffer_offsets: View,
    emb_sizes: View,
) -> Result<()> {
    pruning::init_addresses(context, address_lookups, buffer_offsets, emb_sizes)
}

/// As in FBGEMM, the utilities decay once the first interval is over, and no rows come as one zero.
#[operator(fbgemm)]
fn prune_embedding_tables(
    context: &Context,
    iter: usize,
    pruning_interval: i64,
    address_lookups: ViewMut,
    row_utils: ViewMut,
    buffer_offsets: View,
    emb_sizes: View,
) -> Result<(Tensor, Tensor, i64)> {
    let decay = if iter as i64 > pruning_interval { 0.98 } else { 1.0 };
    let reassigned =
        pruning::reassign_rows(context, address_lookups, row_utils, buffer_offsets, emb_sizes, iter as u64, decay)?;
    let count = reassigned.rows.view().len();
    let rows = if count == 0 { context.zeros(DType::I64, &[1])? } else { reassigned.rows };
    Ok((rows, reassigned.offsets, count as i64))
}

/// FBGEMM's schedule, which counts often at first.
fn counts_uses_at(iter: i64) -> bool {
    iter < 10 || (iter < 100 && iter % 19 == 18) || iter % 39 == 38
}

#[operator(fbgemm, device = values, fake = like(values))]
fn remap_indices_update_utils(
    context: &Context,
    iter: i64,
    buffer_idx: View,
    feature_lengths: View,
    feature_offsets: View,
    values: View,
    address_lookup: View,
    mut row_util: ViewMut,
    buffer_offsets: View,
    #[default(None)] full_values_list: Option<Vec<View>>,
    #[default(None)] update_util: Option<bool>,
) -> Result<Tensor> {
    let tables = read_sizes("buffer_idx", buffer_idx)?;
    let lengths = read_sizes("feature_lengths", feature_lengths)?;
    let starts = read_sizes("feature_offsets", feature_offsets)?;
    check_len("feature_lengths", lengths.len(), tables.len())?;
    check_len("feature_offsets", starts.len(), tables.len())?;
    if let Some(full_values_list) = &full_values_list {
        check_len("full_values_list", full_values_list.len(), tables.len())?;
    }
    let feature = |f: usize| Feature::new(tables[f], starts[f]..starts[f] + lengths[f]);
    let features: Vec<_> = (0..tables.len()).map(feature).collect();
    let rows = pruning::remap_indices(context, values, &features, address_lookup, buffer_offsets)?;
    if !update_util.unwrap_or(counts_uses_at(iter)) {
        return Ok(rows);
    }
    if let Some(full_values_list) = full_values_list {
        for (values, table) in full_values_list.into_iter().zip(tables) {
            let feature = Feature::new(table, 0..values.len());
            pruning::count_uses(context, values, &[feature], row_util.reborrow(), buffer_offsets)?;
        }
    } else {
        pruning::count_uses(context, values, &features, row_util, buffer_offsets)?;
    }
    Ok(rows)
}

/// As in FBGEMM, a table stays whole, with the remapping `[0]`, unless `min_num_rows` rows and a remapping would be
/// smaller than `min_save_ratio` of it. That counts all elements as equally large, and not the rows that are kept.
#[operator(fbgemm, fake = (
    empty(weight, [dynamic(), *weight.shape[1..]]),
    empty(weight, [dynamic()], compressed_indices_dtype),
))]
fn embedding_bag_rowwise_prune(
    context: &Context,
    weight: View,
    indicator: View,
    threshold: f64,
    compressed_indices_dtype: DType,
    #[default(true)] abs: bool,
    #[symbolic]
    #[default(0)]
    min_num_rows: usize,
    #[default(1.0)] min_save_ratio: Option<f64>,
) -> Result<(Tensor, Tensor)> {
    let keep = if abs { Keep::magnitude_above(threshold as f32) } else { Keep::above(threshold as f32) };
    let pruned =
        pruning::prune_rows(context, weight, indicator, keep.with_min_rows(min_num_rows), compressed_indices_dtype)?;
    let rows = pruned.places.view().len();
    let width = weight.len() / rows.max(1);
    let least_elements = min_num_rows.saturating_mul(width).saturating_add(rows);
    if min_save_ratio.is_some_and(|ratio| least_elements as f64 >= weight.len() as f64 * ratio) {
        return Ok((context.copy(weight)?, context.zeros(compressed_indices_dtype, &[1])?));
    }
    Ok((pruned.rows, pruned.places))
}
