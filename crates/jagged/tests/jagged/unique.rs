//! Distinct ids.

use crate::inputs::{Batch, Data, list, read, read_list};
use fastrand::Rng;
use fbgemm_core::{Context, DType};
use fbgemm_jagged::internal::table_bounds;
use fbgemm_jagged::*;
use fbgemm_testkit::Suite;
use std::collections::BTreeSet;

/// Five features in tables of two, none, one and two, with ids of 40 values that are `step` apart.
fn unique(context: &Context, samples: usize, longest: usize, step: i64) {
    let rng = &mut Rng::with_seed(7);
    let tables = [0, 2, 2, 3, 5];
    let bags = Batch::flush(rng, 5 * samples, longest).offsets;
    let ids: Vec<_> = (0..bags[5 * samples]).map(|_| rng.i64(-3..37) * step).collect();
    let of_features =
        |first: i64, end: i64| &ids[bags[first as usize * samples] as usize..bags[end as usize * samples] as usize];

    let mut lengths = Vec::new();
    let mut distinct = Vec::new();
    let mut reverse = Vec::new();
    for table in tables.windows(2) {
        let own = of_features(table[0], table[1]);
        let count = (table[1] - table[0]) as usize * samples;
        let sorted: Vec<_> = own.iter().copied().collect::<BTreeSet<_>>().into_iter().collect();
        reverse.extend(own.iter().map(|id| (distinct.len() + sorted.binary_search(id).unwrap()) as i64));
        lengths.extend((0..count).map(|bag| (bag..sorted.len()).step_by(count).len() as i64));
        distinct.extend(sorted);
    }

    // Ids beyond these sizes must not meet those of other tables.
    let bases = list(context, rng, &[0, 0, 20, 40, 40, 60]);
    let tables = list(context, rng, &tables);
    let offsets = list(context, rng, &bags);
    let indices = if step == 1 { list(context, rng, &ids) } else { context.copy(&ids).unwrap() };
    let found = unique_indices(context, bases.view(), tables.view(), offsets.view(), indices.view()).unwrap();
    assert_eq!(read_list(context, &found.indices), distinct);
    assert_eq!(read_list(context, &found.reverse_indices), reverse);
    assert_eq!(read_list(context, &found.lengths), lengths);
    assert_eq!(Batch { offsets: read_list(context, &found.offsets), rows: 0 }.lengths(), lengths);

    for dtype in [DType::F32, DType::F16, DType::BF16, DType::F64].into_iter().take(if step == 1 { 1 } else { 4 }) {
        let weights = Data::whole(context, rng, dtype, &[ids.len()]);
        let mut sums = vec![[0.0; 2]; distinct.len()];
        for (&position, weight) in reverse.iter().zip(&weights.values) {
            sums[position as usize] = [sums[position as usize][0] + weight, sums[position as usize][1] + 1.0];
        }
        let found = sum_and_count(context, weights.view(), found.reverse_indices.view(), distinct.len());
        assert_eq!(read(context, &found.unwrap()), sums.as_flattened());
    }

    if samples > 0 {
        let sizes: Vec<_> =
            (0..5).map(|at| of_features(at, at + 1).iter().map(|id| id + 1).fold(0, i64::max)).collect();
        let (sums, numbers) = table_bounds(context, offsets.view(), indices.view(), samples).unwrap();
        assert_eq!(Batch { offsets: read_list(context, &sums), rows: 0 }.lengths(), sizes);
        assert_eq!(read_list(context, &numbers), [0, 1, 2, 3, 4, 5]);
    }
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("distinct_ids_match_reference", |context| {
        for (samples, longest, step) in [(4, 9, 1), (1, 6, 1 << 26), (2, 0, 1), (0, 0, 1)] {
            unique(context, samples, longest, step);
        }
    });
    suite.on_hardware("distinct_ids_match_reference_on_large_inputs", |context| unique(context, 3000, 9, 1 << 55));
}
