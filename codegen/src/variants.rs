//! The lists of variants that tests go through.

use crate::{Kernel, Template};
use std::collections::HashSet;

impl Template {
    /// The variants that `combine` ([`pairwise`] or [`every_combination`]) makes of the constants' listed values.
    pub fn variants(&'static self, combine: fn(&[usize]) -> Vec<Vec<usize>>) -> Vec<Kernel> {
        let counts: Vec<_> = self.constants.iter().map(|constant| constant.values.len()).collect();
        let values = |picks: &[usize]| self.constants.iter().zip(picks).map(|(c, &i)| c.values[i]).collect::<Vec<_>>();
        combine(&counts).iter().map(|picks| self.with(&values(picks))).collect()
    }
}

/// Every way to pick one choice of each option, where option `i` has `counts[i]` choices.
pub fn every_combination(counts: &[usize]) -> Vec<Vec<usize>> {
    counts.iter().fold(vec![Vec::new()], |starts, &count| {
        starts.iter().flat_map(|start| (0..count).map(move |pick| [&start[..], &[pick]].concat())).collect()
    })
}

/// A short list of combinations in which any two choices of two options meet at least once. Chosen greedily.
pub fn pairwise(counts: &[usize]) -> Vec<Vec<usize>> {
    let all = every_combination(counts);
    let mut unmet: HashSet<_> = all.iter().flat_map(|picks| pairs(picks)).collect();
    let mut chosen = Vec::new();
    while let Some(best) = all.iter().max_by_key(|picks| pairs(picks).filter(|pair| unmet.contains(pair)).count()) {
        pairs(best).for_each(|pair| _ = unmet.remove(&pair));
        chosen.push(best.clone());
        if unmet.is_empty() {
            break;
        }
    }
    chosen
}

/// An option is also paired with itself, so that a single option is covered.
fn pairs(picks: &[usize]) -> impl Iterator<Item = [usize; 4]> {
    (0..picks.len()).flat_map(move |i| (i..picks.len()).map(move |j| [i, picks[i], j, picks[j]]))
}
