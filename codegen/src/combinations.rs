//! The combinations of options that tests go through.

use std::collections::HashSet;

/// Every way to pick one choice of each option, where option `i` has `counts[i]` choices.
pub fn every_combination(counts: &[usize]) -> Vec<Vec<usize>> {
    counts.iter().fold(vec![Vec::new()], |starts, &count| {
        starts.iter().flat_map(|start| (0..count).map(move |choice| [&start[..], &[choice]].concat())).collect()
    })
}

/// A short list of combinations in which any two choices of two options meet at least once. Chosen greedily.
pub fn pairwise(counts: &[usize]) -> Vec<Vec<usize>> {
    let all = every_combination(counts);
    let mut unmet: HashSet<_> = all.iter().flat_map(|choices| pairs(choices)).collect();
    let mut chosen = Vec::new();
    while let Some(best) = all.iter().max_by_key(|choices| pairs(choices).filter(|pair| unmet.contains(pair)).count()) {
        pairs(best).for_each(|pair| _ = unmet.remove(&pair));
        chosen.push(best.clone());
        if unmet.is_empty() {
            break;
        }
    }
    chosen
}

/// An option is also paired with itself, so that a single option is covered.
fn pairs(choices: &[usize]) -> impl Iterator<Item = [usize; 4]> {
    (0..choices.len()).flat_map(move |i| (i..choices.len()).map(move |j| [i, choices[i], j, choices[j]]))
}
