//! The passes over lengths and permutations. The values move in `fbgemm_segments`.

use super::Groups;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Result, Tensor};
use fbgemm_segments::check::{self, Violation};
use fbgemm_segments::{Int, Ints, Lookup, Operator, each_int, gather_all};

pub(super) fn sum_groups(op: &Operator<'_>, groups: &Groups<'_>) -> Result<()> {
    let &Groups { lengths, order, count, group_len, rows, .. } = groups;
    check::lengths(op, lengths, rows)?;
    let list = lengths.host()?;
    let totals = Shared(groups.totals.data::<i64>());
    op.try_ranges(count, (1usize << 18).div_ceil(group_len + 1), &|range| {
        for at in range {
            let total = each_int!(list, |list| total_of(&list[at * group_len..][..group_len], rows));
            if total > rows as i64 {
                return Err(Violation::SumAtMost.error(lengths.name(), 0, total, rows as i64));
            }
            // SAFETY: there is a total for each group, and the ranges are disjoint.
            unsafe { totals.at(at).write(total) };
        }
        Ok(())
    })?;
    let whole = Lookup::whole(order, lengths.view(), groups.gathered.view());
    // SAFETY: the lengths are `count` groups, and the new tensor has one for each index.
    unsafe { gather_all(op, &[Lookup { rows: count, width: group_len, stride: group_len, ..whole }]) }
}

/// The sum of lengths from 0 to `longest`, or the largest number if it is more.
fn total_of<T: Int>(lengths: &[T], longest: usize) -> i64 {
    let terms = lengths.iter().map(|length| length.to_i64());
    if (longest as i64).checked_mul(lengths.len() as i64).is_some() {
        terms.sum()
    } else {
        terms.fold(0, i64::saturating_add)
    }
}

pub(super) fn invert(_: &Operator<'_>, order: &Ints<'_>, inverse: &Tensor) -> Result<()> {
    each_int!(order.host()?, |list| invert_as(order.name(), list, inverse))
}

fn invert_as<T: Int>(name: &str, order: &[T], inverse: &Tensor) -> Result<()> {
    // SAFETY: the new tensor has the type and length of `order`, and is filled with -1 before it is borrowed.
    let inverse = unsafe {
        inverse.data::<T>().write_bytes(0xFF, order.len());
        std::slice::from_raw_parts_mut(inverse.data::<T>(), order.len())
    };
    // Without a repeat, every element is overwritten. Looking for one afterwards keeps loads out of this loop.
    for (at, target) in order.iter().enumerate() {
        inverse[check::index(name, at, target.to_i64(), order.len())?] = T::wrapped(at as i64);
    }
    if inverse.iter().fold(0, |signs, at| signs | at.to_i64()) >= 0 {
        return Ok(());
    }
    let repeat = (0..order.len()).find(|&at| inverse[order[at].to_i64() as usize].to_i64() != at as i64).unwrap_or(0);
    Err(Violation::Distinct.error(name, repeat, order[repeat].to_i64(), 0))
}
