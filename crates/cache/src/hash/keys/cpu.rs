//! Distinct rows on the CPU. They come sorted, so a key's tag is its rank.

use super::{Key, KeyList, KeySpace, Keyed, Lookups, Order};
use crate::distinct::Distinct;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_tbe_common::internal::batch::{Checked, HostBatch};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Saved};
use fbgemm_tbe_training::Backward;
use std::sync::Arc;

/// `ids` has those of each table, ascending.
fn keyed(context: &Context, space: &KeySpace, ids: &[Vec<i64>], lookups: Option<Lookups>) -> Result<Keyed> {
    let plan = space.plan.with_rows(ids.iter().map(Vec::len)).bounds_check(BoundsCheck::None).build()?;
    let capacity = plan.rows();
    let mut list = context.zeros(DType::U8, &[KeyList::bytes(capacity)])?;
    let rows = (0..).zip(ids).flat_map(|(table, ids)| ids.iter().map(move |&id| (table, id)));
    let (header, bytes) = list.view_mut().into_bytes()?.split_at_mut(KeyList::bytes(0));
    header[..4].copy_from_slice(&(capacity as u32).to_ne_bytes());
    for ((tag, (table, id)), key) in (0..).zip(rows).zip(bytes.chunks_exact_mut(size_of::<Key>())) {
        key.copy_from_slice(bytemuck::bytes_of(&Key { id, table, tag }));
    }
    Ok(Keyed { list, capacity, plan: Arc::new(plan), lookups })
}

fn keys_of(keyed: &Keyed) -> &[Key] {
    // SAFETY: the callers have checked that the keys are on the CPU, where `keyed` fills the whole tensor.
    unsafe { std::slice::from_raw_parts(keyed.list().keys, keyed.capacity) }
}

pub(super) fn deduplicate(context: &Context, space: &KeySpace, batch: &Batch<'_>, _: Order) -> Result<Keyed> {
    let Distinct { ids, indices, offsets } = Distinct::new(context, &space.plan, batch, space.any_id)?;
    let sizes = batch.batch_sizes().map(<[usize]>::to_vec);
    keyed(context, space, &ids, Some(Lookups { indices, offsets, sizes }))
}

pub(super) fn merge(
    context: &Context,
    space: &KeySpace,
    calls: &[&Keyed],
    batches: &[Backward<'_>],
) -> Result<(Keyed, Saved<'static>, Tensor)> {
    let mut ids = vec![Vec::new(); space.plan.tables().len()];
    for of_table in calls.iter().flat_map(|call| keys_of(call).chunk_by(|a, b| a.table == b.table)) {
        let union = &mut ids[of_table[0].table as usize];
        lists::reserve(union, of_table.len())?;
        union.extend(of_table.iter().map(|key| key.id));
    }
    for union in &mut ids {
        union.sort_unstable();
        union.dedup();
    }
    let merged = keyed(context, space, &ids, None)?;

    let rank_of = |key: &Key| {
        let table = key.table as usize;
        (merged.plan.table_layouts()[table].first_row + ids[table].partition_point(|&id| id < key.id)) as u32
    };
    let mut renumbered = Vec::new();
    for (call, (saved, _)) in calls.iter().zip(batches) {
        let ranks = lists::collect(keys_of(call).iter().map(rank_of))?;
        renumbered.push(saved.renumbered(context, &merged.plan, &ranks)?);
    }
    let batches: Vec<_> = renumbered.iter().zip(batches).map(|(saved, (_, gradient))| (saved, *gradient)).collect();
    let (saved, gradient) = Saved::merge(context, &merged.plan, &batches)?;
    Ok((merged, saved, gradient))
}

/// # Safety
/// As for [`Keyed::indices`].
pub(super) unsafe fn indices(context: &Context, keyed: &Keyed, by_tag: *const i32) -> Result<Tensor> {
    // SAFETY: the caller's promise, and the tags are the numbers below the capacity.
    let by_tag = unsafe { std::slice::from_raw_parts(by_tag, keyed.capacity) };
    let checked = Checked::new(context, &keyed.plan, &keyed.batch(None)?)?;
    let batch = HostBatch::new(context, &checked)?;
    let mut indices = context.zeros(DType::I32, &[checked.lookups])?;
    let all = indices.view_mut().into_slice::<i32>()?;
    batch.stray_lookups().into_iter().for_each(|stray| all[stray].fill(-1));
    let all = Shared(all.as_mut_ptr());
    batch.for_each_span(context, &|span| {
        batch.for_each_row(span, span.lookups.clone(), |position, row| {
            let index = row.map_or(-1, |row| by_tag[span.feature.table.first_row + row]);
            // SAFETY: each lookup is in one span.
            unsafe { all.at(position).write(index) };
        });
        Ok(())
    })?;
    Ok(indices)
}

pub(super) fn save<T>(
    context: &Context,
    keyed: &Keyed,
    weights: Option<View<'_>>,
    look_up: impl FnOnce() -> Result<T>,
) -> Result<(T, Saved<'static>)> {
    let checked = Checked::new(context, &keyed.plan, &keyed.batch(weights)?)?;
    let saved = Saved::from_host_batch(context, &HostBatch::new(context, &checked)?, 1)?;
    Ok((look_up()?, saved))
}

/// # Safety
/// As for [`Keyed::renumber`].
pub(super) unsafe fn renumber(
    context: &Context,
    keyed: &Keyed,
    saved: &Saved<'_>,
    plan: &Plan,
    by_rank: *const i32,
    _refused: *const u32,
) -> Result<Saved<'static>> {
    // SAFETY: the caller's promise.
    saved.renumbered(context, plan, unsafe { std::slice::from_raw_parts(by_rank.cast(), keyed.capacity) })
}
