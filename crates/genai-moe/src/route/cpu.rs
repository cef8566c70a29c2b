//! Threads pick for ranges of tokens, and one counting sort orders the picks.

use super::{Routes, Work};
use fbgemm_core::Result;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists::filled;
use fbgemm_core::internal::validate::Dense;
use fbgemm_genai_quantize::internal::widen;
use fbgemm_segments::Operator;
use std::cmp::Reverse;

/// A number that orders as the scores do, with NaN first. `route.cu` has the same.
fn rank(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if score.is_nan() { 0 } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) }
}

pub(super) fn run(op: &Operator<'_>, work: &Work<'_>, routes: &Routes) -> Result<()> {
    let tokens = work.scores.shape()[0];
    let experts = work.scores.shape()[1];
    let top = work.top;
    let dense = Dense::new(op, work.scores)?;
    let valid = work.valid.count(tokens)?;
    let scores = dense.view();
    let mut picks = filled(0usize, valid * top)?;
    let shared = Shared(picks.as_mut_ptr());
    op.parallel_ranges(valid, (1usize << 14).div_ceil(experts), &|range| {
        let mut row = vec![0.0; experts];
        let mut order = (0..experts).collect::<Vec<_>>();
        for token in range {
            // SAFETY: the scores have this row, and its picks are this task's.
            unsafe {
                widen(op, scores.dtype(), scores.as_ptr().add(token * experts * scores.dtype().size()), &mut row);
                order.select_nth_unstable_by_key(top - 1, |&expert| (Reverse(rank(row[expert])), expert));
                shared.at(token * top).copy_from_nonoverlapping(order.as_ptr(), top);
            }
        }
    });
    let kept = || picks.iter().enumerate().filter(|(_, expert)| work.kept.contains(expert));
    let mut counts = filled(0i32, experts + 2)?;
    kept().for_each(|(_, &expert)| counts[expert] += 1);
    let mut total = 0;
    let mut next = filled(0, experts)?;
    next.iter_mut().zip(&counts).for_each(|(next, count)| (*next, total) = (total as usize, total + count));
    let mut of_expert = filled(0i32, tokens * top)?;
    let mut of_token = filled(0i32, tokens * top)?;
    for (at, &expert) in kept() {
        (of_expert[next[expert]], of_token[next[expert]]) = ((expert - work.kept.start) as i32, (at / top) as i32);
        next[expert] += 1;
    }
    counts[experts..].copy_from_slice(&[tokens as i32, total]);
    for (from, to) in [(counts, &routes.counts), (of_expert, &routes.experts), (of_token, &routes.tokens)] {
        // SAFETY: the tensor is new, and as long as the list.
        unsafe { to.data::<i32>().copy_from_nonoverlapping(from.as_ptr(), from.len()) };
    }
    Ok(())
}
