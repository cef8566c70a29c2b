//! The lists of variants that tests compile.

use crate::{Family, Kernel};
use std::collections::HashSet;

impl Family {
    /// Every combination of the constants' listed values.
    pub fn all_variants(&'static self) -> Vec<Kernel> {
        let mut combinations = vec![Vec::new()];
        for constant in self.constants {
            let extend = |start: &Vec<u32>| constant.values.iter().map(|&v| [start, &[v][..]].concat()).collect::<Vec<_>>();
            combinations = combinations.iter().flat_map(extend).collect();
        }
        combinations.iter().map(|values| self.with(values)).collect()
    }

    /// A short list in which each pair of values of two constants meets at least once. Chosen greedily.
    pub fn pairwise_variants(&'static self) -> Vec<Kernel> {
        let all = self.all_variants();
        let mut unmet: HashSet<_> = all.iter().flat_map(pairs).collect();
        let mut chosen = Vec::new();
        while let Some(best) = all.iter().max_by_key(|kernel| pairs(kernel).filter(|p| unmet.contains(p)).count()) {
            chosen.push(*best);
            pairs(best).for_each(|pair| _ = unmet.remove(&pair));
            if unmet.is_empty() {
                break;
            }
        }
        chosen
    }
}

/// A constant is also paired with itself, so that a family with one constant is covered.
pub(crate) fn pairs(kernel: &Kernel) -> impl Iterator<Item = [(&'static str, u32); 2]> {
    kernel.constants().enumerate().flat_map(|(i, a)| kernel.constants().skip(i).map(move |b| [a, b]))
}
