//! The hash map of a pruned table, in FBGEMM's layout. `remap.cu` has the GPU's search.

use super::Map;
use fbgemm_core::internal::random::murmur_finish;
use fbgemm_core::{Context, DType, Device, Error, Result, View, ViewMut};
use fbgemm_segments::{HostInts, Ints, Operator, check};
use fbgemm_tbe_common::internal::batch::{Checked, HostBatch};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan};
use std::ops::Range;

const NAME: &str = "hash_map_insert";

/// The finalizer of MurmurHash3 for indices of 64 or of 32 bits.
fn hash(index: i64, wide: bool) -> u64 {
    if wide {
        return murmur_finish(index as u64);
    }
    let mut mixed = index as u32;
    mixed = (mixed ^ mixed >> 16).wrapping_mul(0x85EB_CA6B);
    mixed = (mixed ^ mixed >> 13).wrapping_mul(0xC2B2_AE35);
    (mixed ^ mixed >> 16).into()
}

/// The slot that has `index`, or else the empty one where it belongs, if there is one.
fn probe(entries: HostInts<'_>, slots: &Range<usize>, index: i64, wide: bool) -> Option<usize> {
    let first = slots.start + (hash(index, wide) % slots.len() as u64) as usize;
    (first..slots.end).chain(slots.start..first).find(|slot| [index, -1].contains(&entries.get(2 * slot)))
}

/// The slot that has `index`. It may have been put in as either type, and `wide` says which to try first.
pub(super) fn find(entries: HostInts<'_>, slots: &Range<usize>, index: i64, wide: bool) -> Option<usize> {
    [wide, !wide]
        .into_iter()
        .find_map(|wide| probe(entries, slots, index, wide).filter(|slot| entries.get(2 * slot) == index))
}

/// Records in the hash maps of [`Remapping::hash_map`](crate::Remapping::hash_map) that each index of the batch, which
/// has a feature per table, is now the row at its position in `rows`. Rows of -1, tables without slots and the indices
/// after the closing offset are left out.
///
/// An empty map is all -1. A slot is `[index, row]`, and collisions go to the next slot, so keep a map about half
/// empty. This runs on the CPU: copy the result to where it is used.
///
/// # Errors
/// If a map is full, or a value is negative or too large for the entries' type. Nothing changes then.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_inference::{Batch, Remapping, hash_map_insert, remap};
///
/// let context = Context::cpu();
/// let mut entries = context.copy(View::from(&[-1; 8]).reshape(&[4, 2])?)?;
/// hash_map_insert(&context, &mut entries, &[0, 4], &Batch::new(&[700, 9], &[0, 2]), &[0, 1])?;
/// let rows = remap(&context, &Remapping::hash_map(&entries, &[0, 4]), &Batch::new(&[9, 8, 700], &[0, 3]))?;
/// assert_eq!(context.to_vec::<i32>(&rows)?, [1, -1, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "pruned_hashmap_insert")]
pub fn hash_map_insert<'a, 'b, 'c>(
    context: &Context,
    entries: impl Into<ViewMut<'a>>,
    offsets: impl Into<View<'b>>,
    batch: &Batch<'_>,
    rows: impl Into<View<'c>>,
) -> Result<()> {
    let entries = entries.into();
    let offsets = offsets.into();
    let rows = rows.into();
    Operator::run(context, NAME, |op| {
        if op.device() != Device::Cpu {
            return Err(Error::invalid("hash_table", "on the cpu to be filled", format_args!("on {}", op.device())));
        }
        let map = Map::new(op, true, entries.view(), offsets)?;
        let filled = filled(op, &map, batch, &Ints::vector(op, "dense_indices", rows)?)?;
        if entries.view().dtype() == DType::I64 {
            entries.into_slice()?.copy_from_slice(&filled);
        } else {
            entries.into_slice()?.iter_mut().zip(filled).for_each(|(entry, value)| *entry = value as i32);
        }
        Ok(())
    })
}

fn filled(op: &Operator<'_>, map: &Map<'_>, batch: &Batch<'_>, rows: &Ints<'_>) -> Result<Vec<i64>> {
    let plan = map.plan(None, Plan::builder().bounds_check(BoundsCheck::Fatal).allow_padding())?;
    let checked = Checked::new(op, &plan, batch)?;
    let batch = HostBatch::new(op, &checked)?;
    batch.bounds_errors.finish(NAME, BoundsCheck::Fatal, None)?;
    rows.require_len(checked.lookups)?;
    check::offsets(op, &map.offsets, map.count)?;

    let offsets = map.offsets.host()?;
    let rows = rows.host()?;
    let mut entries = map.entries.to_vec(op)?;
    let largest = if map.entries.dtype() == DType::I64 { i64::MAX as usize } else { i32::MAX as usize };
    let wide = checked.indices.view().dtype() == DType::I64;
    for table in 0..map.tables() {
        let slots = offsets.get(table) as usize..offsets.get(table + 1) as usize;
        let [first, end] = [table, table + 1].map(|table| batch.offsets().get(table * checked.batch_size) as usize);
        for at in (first..end).filter(|&at| !slots.is_empty() && rows.get(at) != -1) {
            let index = check::within("indices", at, batch.indices.get(at), 0, largest)? as i64;
            let row = check::within("dense_indices", at, rows.get(at), 0, largest)? as i64;
            let known = HostInts::I64(&entries);
            let Some(slot) = find(known, &slots, index, wide).or_else(|| probe(known, &slots, index, wide)) else {
                let sentence = format_args!("`hash_table` is full at {} slots for table {table}", slots.len());
                return Err(Error::bad_argument("hash_table", sentence));
            };
            entries[2 * slot..][..2].copy_from_slice(&[index, row]);
        }
    }
    Ok(entries)
}
