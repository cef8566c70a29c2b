//! Tasks take ranges of bags.

use super::Batch;
use crate::numbers::{Number, instance};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Result, Tensor, View};
use fbgemm_segments::{Operator, check};
use std::ops::Range;

/// Calls `each` with every bag's index in a task's result, the positions of its checked indices, and its table's
/// first row.
fn each_bag(op: &Operator<'_>, batch: &Batch<'_>, each: impl Fn(usize, Range<usize>, usize) + Sync) -> Result<()> {
    let tables = batch.table_offsets.host()?;
    let offsets = batch.offsets.host()?;
    let indices = batch.indices.host()?;
    op.try_ranges(offsets.len() - 1, 2048, &|bags| {
        let mut table = bags.start / batch.samples;
        let mut sample = bags.start % batch.samples;
        for bag in bags {
            let first = tables.get(table) as usize;
            let positions = offsets.get(bag) as usize..offsets.get(bag + 1) as usize;
            let rows = tables.get(table + 1) as usize - first;
            positions.clone().try_for_each(|at| check::index("indices", at, indices.get(at), rows).map(drop))?;
            each(sample * batch.tables + table, positions, first);
            sample += 1;
            if sample == batch.samples {
                table += 1;
                sample = 0;
            }
        }
        Ok(())
    })
}

pub(super) fn pool(op: &Operator<'_>, batch: &Batch<'_>, weights: View<'_>, sums: &Tensor) -> Result<()> {
    instance!(pool_as, weights.dtype())(op, batch, weights, sums)
}

fn pool_as<T: Number>(op: &Operator<'_>, batch: &Batch<'_>, weights: View<'_>, sums: &Tensor) -> Result<()> {
    let tasks = sums.shape()[0];
    let indices = batch.indices.host()?;
    let to = Shared(sums.data::<T>());
    let weights = weights.as_slice::<T>()?;
    each_bag(op, batch, |output, positions, first| {
        for task in 0..tasks {
            let table = &weights[task * batch.rows + first..];
            let sum = positions.clone().fold(T::Sum::default(), |sum, at| sum + table[indices.get(at) as usize].term());
            // SAFETY: each task has a sum for each bag, and each bag comes once.
            unsafe { to.at(task * batch.samples * batch.tables + output).write(T::rounded(sum)) };
        }
    })
}

pub(super) fn locate(op: &Operator<'_>, batch: &Batch<'_>, bags: &Tensor, rows: &Tensor) -> Result<()> {
    let indices = batch.indices.host()?;
    let bags = Shared(bags.data::<i64>());
    let rows = Shared(rows.data::<i64>());
    let used = batch.offsets.host()?.get(batch.offsets.len() - 1) as usize;
    // SAFETY: the list is as long as the indices.
    (used..indices.len()).for_each(|at| unsafe { rows.at(at).write(batch.rows as i64) });
    each_bag(op, batch, |output, positions, first| {
        for at in positions {
            // SAFETY: both lists are as long as the indices, and bags do not overlap.
            unsafe {
                bags.at(at).write(output as i64);
                rows.at(at).write(first as i64 + indices.get(at));
            }
        }
    })
}
