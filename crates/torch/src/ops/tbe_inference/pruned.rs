//! The operators on the indices of pruned tables.

use crate::arguments::TensorArgMut;
use crate::plans;
use fbgemm::inference::Batch;
use fbgemm::inference::ops::{self, Remapping};
use fbgemm::{Context, Result, Tensor, View};
use fbgemm_torch_macros::operator;

#[operator(fbgemm, fake = like(indices))]
fn pruned_array_lookup(
    context: &Context,
    indices: View,
    offsets: View,
    index_remappings: View,
    index_remappings_offsets: View,
) -> Result<Tensor> {
    ops::remap(context, &Remapping::array(index_remappings, index_remappings_offsets), &Batch::new(indices, offsets))
}

#[operator(fbgemm, fake = like(indices))]
fn pruned_hashmap_lookup(
    context: &Context,
    indices: View,
    offsets: View,
    hash_table: View,
    hash_table_offsets: View,
) -> Result<Tensor> {
    ops::remap(context, &Remapping::hash_map(hash_table, hash_table_offsets), &Batch::new(indices, offsets))
}

#[operator(fbgemm, device = hash_table, fake = ())]
fn pruned_hashmap_insert(
    context: &Context,
    indices: View,
    dense_indices: View,
    offsets: View,
    hash_table: TensorArgMut,
    hash_table_offsets: View,
) -> Result<()> {
    let batch = Batch::new(indices, offsets);
    hash_table.change(context, |table| ops::hash_map_insert(context, table, hash_table_offsets, &batch, dense_indices))
}

#[operator(fbgemm, fake = like(update_row_indices))]
fn pruned_array_lookup_from_row_idx(
    context: &Context,
    update_row_indices: View,
    update_table_indices: View,
    index_remappings: View,
    index_remappings_offsets: View,
) -> Result<Tensor> {
    let remapping = Remapping::array(index_remappings, index_remappings_offsets);
    ops::remap_rows(context, &remapping, update_table_indices, update_row_indices)
}

fn remapping<'a>(entries: View<'a>, entry_offsets: View<'a>, hashed: bool) -> Remapping<'a> {
    if hashed { Remapping::hash_map(entries, entry_offsets) } else { Remapping::array(entries, entry_offsets) }
}

#[operator(fbgemm_rs, fake = like(update_row_indices))]
fn tbe_remap_rows(
    context: &Context,
    update_row_indices: View,
    update_table_indices: View,
    entries: View,
    entry_offsets: View,
    hashed: bool,
) -> Result<Tensor> {
    ops::remap_rows(context, &remapping(entries, entry_offsets, hashed), update_table_indices, update_row_indices)
}

/// With a module's features and bounds check.
#[operator(fbgemm_rs, fake = like(indices))]
fn tbe_remap(
    context: &Context,
    indices: View,
    offsets: View,
    entries: View,
    entry_offsets: View,
    hashed: bool,
    #[name("original_rows")] original_rows_per_table: View,
    plan: &str,
) -> Result<Tensor> {
    let plan = plans::inference(context, plan)?;
    let features = plan.shapes().feature_tables();
    let remapping = remapping(entries, entry_offsets, hashed)
        .with_features(&features)
        .with_original_rows(original_rows_per_table)
        .with_bounds_check(plan.bounds_check());
    ops::remap(context, &remapping, &Batch::new(indices, offsets))
}
