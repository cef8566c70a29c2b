//! Tests of hashing and pruning against plain loops, and against the rules that they promise.

mod hashing;

use fastrand::Rng;
use fbgemm_core::{Context, DType, ErrorKind};
use fbgemm_pruning::{Feature, Keep, count_uses, init_addresses, prune_rows, reassign_rows, remap_indices};
use fbgemm_testkit::{Suite, assert_error, floats, integers, to_f64};

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles("pruning");
    hashing::add(&mut suite);
    suite.on_devices("rows_follow_the_most_used_ids", in_training);
    suite.on_devices("rows_above_the_threshold_are_kept", |context| {
        let indicators = floats(context, DType::F32, &[0.5, -2.0, 1.0, 3.0, f64::NAN, 0.1]);
        let table = floats(context, DType::F16, &(0..12).map(f64::from).collect::<Vec<_>>());
        for (keep, dtype, rows) in [
            (Keep::above(1.0), DType::I32, &[3][..]),
            (Keep::magnitude_above(0.7), DType::I64, &[1, 2, 3]),
            (Keep::magnitude_above(1.0).with_min_rows(3), DType::I32, &[1, 3, 5]),
            (Keep::above(0.0).with_min_rows(9), DType::I32, &[0, 1, 2, 3, 4, 5]),
            (Keep::above(9.0), DType::I64, &[]),
        ] {
            let fbgemm_pruning::Pruned { rows: kept, places, .. } =
                prune_rows(context, table.view().reshape(&[6, 2]).unwrap(), &indicators, keep, dtype).unwrap();
            let expected: Vec<_> = rows.iter().flat_map(|row| [2 * row, 2 * row + 1]).map(f64::from).collect();
            let place = |row| rows.iter().position(|&own| own == row).map_or(-1.0, |place| place as f64);
            assert_eq!((to_f64(context, &kept), to_f64(context, &places)), (expected, (0..6).map(place).collect()));
        }
    });
    suite.run()
}

fn in_training(context: &Context) {
    let borders = [0, 700, 700, 712];
    let sizes = [100, 0, 4];
    let mut rng = Rng::with_seed(0);
    let [offsets, rows] = [&borders[..], &sizes].map(|list| integers(context, DType::I64, list));
    let mut addresses = integers(context, DType::I64, &[7; 712]);
    let mut utilities = context.zeros(DType::F32, &[712]).unwrap();
    init_addresses(context, &mut addresses, &offsets, &rows).unwrap();
    let first_rows = |t: usize| (0..borders[t + 1] - borders[t]).map(move |id| if id < sizes[t] { id } else { 0 });
    let mut own = (0..3).flat_map(first_rows).collect::<Vec<_>>();
    let mut uses = vec![0f32; 712];
    let mut moves = 0;
    let features = [Feature::new(0, 0..600), Feature::new(2, 610..640), Feature::new(0, 640..900)];
    for step in 0..4 {
        let mut indices = vec![99_999; 900];
        for feature in &features {
            let ids = borders[feature.table + 1] - borders[feature.table];
            feature.indices.clone().for_each(|at| indices[at] = ids - 1 - (rng.f64().powi(3) * ids as f64) as i64);
        }
        let given = integers(context, [DType::I32, DType::I64][step % 2], &indices);
        let mut expected = indices.clone();
        for (table, at) in features.iter().flat_map(|feature| feature.indices.clone().map(|at| (feature.table, at))) {
            let id = (borders[table] + indices[at]) as usize;
            (expected[at], uses[id]) = (own[id], uses[id] + 1.0);
        }
        let found = remap_indices(context, &given, &features, &addresses, &offsets).unwrap();
        assert_eq!(to_f64(context, &found), expected.iter().map(|&row| row as f64).collect::<Vec<_>>());
        count_uses(context, &given, &features, &mut utilities, &offsets).unwrap();

        let found =
            reassign_rows(context, addresses.view_mut(), utilities.view_mut(), &offsets, &rows, 22 * step as u64, 0.5)
                .unwrap();
        uses.iter_mut().for_each(|uses| *uses *= 0.5);
        let mut moved = Vec::new();
        let mut ends = vec![0];
        for (ids, stride, rank) in [(0..700, 23, 25), (700..700, 1, 0), (700..712, 1, 7)] {
            let mut sample: Vec<_> =
                (0..ids.len() / stride).map(|i| uses[ids.start + 22 * step % stride + i * stride]).collect();
            sample.sort_by(f32::total_cmp);
            let winners: Vec<_> = ids.clone().filter(|&id| own[id] == 0 && uses[id] > sample[rank]).collect();
            let losers: Vec<_> = ids.filter(|&id| own[id] != 0 && uses[id] <= sample[rank]).collect();
            for (winner, loser) in winners.into_iter().zip(losers) {
                moved.push(own[loser]);
                own.swap(winner, loser);
            }
            ends.push(moved.len() as i64);
        }
        moves += moved.len();
        let read = |tensor| context.to_vec::<i64>(tensor).unwrap();
        assert_eq!([&found.rows, &found.offsets, &addresses].map(read), [moved, ends, own.clone()]);
        assert_eq!(context.to_vec::<f32>(&utilities).unwrap(), uses);
    }
    assert!(moves > 50 && own[699] != 0 && own[711] != 0);
    let beyond = integers(context, DType::I64, &[3, 12]);
    let feature = [Feature::new(2, 0..2)];
    let parts = &["`values[1]`", "below 12"];
    assert_error(remap_indices(context, &beyond, &feature, &addresses, &offsets), ErrorKind::OutOfBounds, parts);
    assert_error(count_uses(context, &beyond, &feature, &mut utilities, &offsets), ErrorKind::OutOfBounds, parts);
}
