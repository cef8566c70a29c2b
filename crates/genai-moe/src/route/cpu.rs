//! Threads find the top k for ranges of tokens, and one counting sort orders those choices by expert.

use super::{CheckedRouter, Routes};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists::filled;
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::{Result, Tensor};
use fbgemm_segments::Operator;
use fbgemm_simd::widen;
use std::cmp::Reverse;

const SCORES_PER_TASK: usize = 1 << 14;

/// A number that orders as the scores do, with NaN lowest. `route.cu` has the same.
fn sort_key(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if score.is_nan() { 0 } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) }
}

/// The experts of each valid token.
fn select_top_k(op: &Operator<'_>, router: &CheckedRouter<'_>) -> Result<Vec<usize>> {
    let CheckedRouter { experts, top_k, .. } = *router;
    let dense = Dense::new(op, router.scores)?;
    let valid_tokens = router.valid.among(router.tokens)?;
    let scores = dense.view();
    let mut choices = filled(0usize, valid_tokens * top_k)?;
    let shared = Shared(choices.as_mut_ptr());
    op.parallel_ranges(valid_tokens, SCORES_PER_TASK.div_ceil(experts), &|range| {
        let mut row = vec![0.0; experts];
        let mut order = (0..experts).collect::<Vec<_>>();
        for token in range {
            // SAFETY: the scores have this row, and its choices are this task's.
            unsafe {
                widen(op, scores.dtype(), scores.as_ptr().add(token * experts * scores.dtype().size()), &mut row);
                order.select_nth_unstable_by_key(top_k - 1, |&expert| (Reverse(sort_key(row[expert])), expert));
                shared.at(token * top_k).copy_from_nonoverlapping(order.as_ptr(), top_k);
            }
        }
    });
    Ok(choices)
}

pub(super) fn run(op: &Operator<'_>, router: &CheckedRouter<'_>, routes: &Routes) -> Result<()> {
    let CheckedRouter { tokens, experts, top_k, ref kept, .. } = *router;
    let choices = select_top_k(op, router)?;
    let kept_choices = || choices.iter().enumerate().filter(|(_, expert)| kept.contains(expert));
    let mut counts = filled(0i32, experts + 2)?;
    kept_choices().for_each(|(_, &expert)| counts[expert] += 1);
    let mut total = 0;
    let mut next_slots = filled(0, experts)?;
    for (next_slot, count) in next_slots.iter_mut().zip(&counts) {
        *next_slot = total as usize;
        total += count;
    }
    counts[experts] = tokens as i32;
    counts[experts + 1] = total;
    let mut expert_indices = filled(0i32, tokens * top_k)?;
    let mut token_indices = filled(0i32, tokens * top_k)?;
    for (position, &expert) in kept_choices() {
        let slot = next_slots[expert];
        expert_indices[slot] = (expert - kept.start) as i32;
        token_indices[slot] = (position / top_k) as i32;
        next_slots[expert] += 1;
    }
    // SAFETY: each tensor is new, and as long as its list.
    let write =
        |to: &Tensor, from: &[i32]| unsafe { to.data::<i32>().copy_from_nonoverlapping(from.as_ptr(), from.len()) };
    write(&routes.counts, &counts);
    write(&routes.experts, &expert_indices);
    write(&routes.tokens, &token_indices);
    Ok(())
}
