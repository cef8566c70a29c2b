//! A task takes some whole lists.

use super::parts::{ListFault, ListKind, Part};
use fbgemm_core::Result;
use fbgemm_segments::{Int, Operator};
use std::mem::MaybeUninit;

/// The words that a task should write.
const TASK_WORDS: usize = 1 << 16;

pub(super) fn run(op: &Operator<'_>, parts: &[Part], words: usize) -> Result<()> {
    op.try_ranges(parts.len(), parts.len().div_ceil(words / TASK_WORDS + 1), &|task_parts| {
        for i in task_parts {
            let part = &parts[i];
            let end = parts.get(i + 1).map_or(words, |next| next.first);
            // SAFETY: parts have disjoint words of the results, and describe lists of that type.
            unsafe {
                let to =
                    std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(part.to), end - part.first);
                if part.wide == 1 { copy::<i64>(part, to)? } else { copy::<i32>(part, to)? }
            }
        }
        Ok(())
    })
}

/// # Safety
/// The part's list must have elements of the size of `T`.
unsafe fn copy<T: Int>(part: &Part, to: &mut [MaybeUninit<u32>]) -> Result<()> {
    let kind = part.kind();
    let from = std::ptr::with_exposed_provenance::<T>(part.from);
    // SAFETY: every `at` below is less than the list's count.
    let element = |at: usize| unsafe { from.add(at * part.stride).read().to_i64() };

    let (copied, padding) = to.split_at_mut(part.copied);
    padding.fill(MaybeUninit::new(part.filler));
    let mut truncated_bits = 0;
    for (at, word) in copied.iter_mut().enumerate() {
        word.write((element(at) as u32).wrapping_add(part.shift));
        truncated_bits |= element(at) ^ i64::from(element(at) as i32);
    }
    if matches!(kind, ListKind::Indices | ListKind::Weights) && truncated_bits == 0 {
        return Ok(());
    }

    let limit = part.batch_indices as i64;
    let mut sum = 0i64;
    for at in 0..part.count {
        let (low, high) = match kind {
            ListKind::Offsets if at == 0 => (0, 0),
            ListKind::Offsets => (if at == part.copied { limit } else { element(at - 1) }, limit),
            ListKind::Lengths => (0, limit),
            _ => (i32::MIN.into(), i32::MAX.into()),
        };
        match element(at) {
            found if found < low => return Err(part.error(ListFault::TooLow, at, found, low)),
            found if found > high => return Err(part.error(ListFault::TooHigh, at, found, high)),
            found => sum = sum.saturating_add(found),
        }
    }
    if kind == ListKind::Lengths && sum != limit { Err(part.error(ListFault::WrongSum, 0, sum, limit)) } else { Ok(()) }
}
