//! The combinations of options that tests go through.

/// Every way to pick one choice of each option, where option `i` has `counts[i]` choices.
pub fn every_combination(counts: &[usize]) -> Vec<Vec<usize>> {
    counts.iter().fold(vec![Vec::new()], |starts, &count| {
        starts.iter().flat_map(|start| (0..count).map(move |choice| [&start[..], &[choice]].concat())).collect()
    })
}

/// A short list of combinations in which any two choices of two options meet at least once. Chosen greedily.
pub fn pairwise(counts: &[usize]) -> Vec<Vec<usize>> {
    let all = every_combination(counts);
    let pairs: Vec<_> = all.iter().map(|choices| numbered_pairs(counts, choices)).collect();
    let mut is_met = vec![false; counts.iter().sum::<usize>().pow(2)];
    let mut chosen = Vec::new();
    loop {
        let gains = pairs.iter().map(|own| own.iter().filter(|&&pair| !is_met[pair]).count());
        let Some((best, gain)) = gains.enumerate().max_by_key(|&(_, gain)| gain) else { return chosen };
        if gain == 0 && !chosen.is_empty() {
            return chosen;
        }
        for &pair in &pairs[best] {
            is_met[pair] = true;
        }
        chosen.push(all[best].clone());
    }
}

/// A number for each pair of these choices. An option is also paired with itself, so that a single option is covered.
fn numbered_pairs(counts: &[usize], choices: &[usize]) -> Vec<usize> {
    let total: usize = counts.iter().sum();
    let number = |option: usize| counts[..option].iter().sum::<usize>() + choices[option];
    let numbers: Vec<_> = (0..choices.len()).map(number).collect();
    let with_later = |(at, first): (usize, &usize)| {
        let start = first * total;
        numbers[at..].iter().map(move |second| start + second)
    };
    numbers.iter().enumerate().flat_map(with_later).collect()
}
