//! A task takes some whole lists.

use super::{IDS, LENGTHS, OFFSETS, Part, WEIGHTS, describe};
use fbgemm_core::Result;
use fbgemm_segments::{Int, Operator};
use std::mem::MaybeUninit;

/// The words that a task should write.
const SHARE: usize = 1 << 16;

pub(super) fn run(op: &Operator<'_>, parts: &[Part], words: usize) -> Result<()> {
    op.try_ranges(parts.len(), parts.len().div_ceil(words / SHARE + 1), &|share| {
        share.into_iter().try_for_each(|i| {
            let part = &parts[i];
            let end = parts.get(i + 1).map_or(words, |next| next.first);
            // SAFETY: parts have disjoint words of the results, and describe lists of that type.
            unsafe {
                let to =
                    std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(part.to), end - part.first);
                if part.wide == 1 { copy::<i64>(part, to) } else { copy::<i32>(part, to) }
            }
        })
    })
}

/// # Safety
/// The part's list must have elements of the size of `T`.
unsafe fn copy<T: Int>(part: &Part, to: &mut [MaybeUninit<u32>]) -> Result<()> {
    let from = std::ptr::with_exposed_provenance::<T>(part.from);
    // SAFETY: every `at` below is less than the list's count.
    let element = |at: usize| unsafe { from.add(at * part.stride).read().to_i64() };
    let fault = |rule: i64, at: usize, found: i64, bound: i64| {
        Err(describe([(i64::from(part.list) << 8) | (i64::from(part.kind) << 4) | rule, at as i64, found, bound]))
    };
    let (copied, padding) = to.split_at_mut(part.bags);
    padding.fill(MaybeUninit::new(part.filler));
    let mut lost = 0;
    for (at, word) in copied.iter_mut().enumerate() {
        word.write((element(at) as u32).wrapping_add(part.shift));
        lost |= element(at) ^ i64::from(element(at) as i32);
    }
    if matches!(part.kind, IDS | WEIGHTS) && lost == 0 {
        return Ok(());
    }

    let limit = part.limit as i64;
    let mut sum = 0i64;
    for at in 0..part.count {
        let (low, high) = match part.kind {
            OFFSETS if at == 0 => (0, 0),
            OFFSETS => (if at == part.bags { limit } else { element(at - 1) }, limit),
            LENGTHS => (0, limit),
            _ => (i32::MIN.into(), i32::MAX.into()),
        };
        match element(at) {
            found if found < low => return fault(0, at, found, low),
            found if found > high => return fault(1, at, found, high),
            found => sum = sum.saturating_add(found),
        }
    }
    if part.kind == LENGTHS && sum != limit { fault(2, 0, sum, limit) } else { Ok(()) }
}
