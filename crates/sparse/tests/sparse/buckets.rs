//! Bucketizing.

use crate::{draw, read, spans, tensor};
use fbgemm_core::DType::{self, Bool, F32, I32, I64};
use fbgemm_core::{Context, Tensor};
use fbgemm_sparse::{Bags, Bucketing, bucket_permutation, bucketize};
use fbgemm_testkit::Suite;

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    buckets: usize,
    batch_sizes: [i64; 3],
    longest: i64,
    /// What is added to the length of the middle bag.
    outlier: i64,
    sizes: [i64; 3],
    blocks_each: i64,
    borders: bool,
    keep: [u8; 3],
}

const PLAIN: Case = Case {
    dtype: I64,
    buckets: 4,
    batch_sizes: [90; 3],
    longest: 12,
    outlier: 0,
    sizes: [10, 0, 300],
    blocks_each: 1,
    borders: false,
    keep: [0; 3],
};

pub fn add(suite: &mut Suite) {
    let small = [
        PLAIN,
        Case { batch_sizes: [0; 3], ..PLAIN },
        Case { dtype: I32, buckets: 1, longest: 0, ..PLAIN },
        Case { dtype: I32, buckets: 3, batch_sizes: [1, 0, 2], longest: 900, blocks_each: 2, keep: [1, 0, 0], ..PLAIN },
        Case { buckets: 300, batch_sizes: [20; 3], sizes: [1, 2, 1 << 60], blocks_each: 4, ..PLAIN },
        Case { buckets: 64, longest: 2, ..PLAIN },
        Case { dtype: I32, buckets: 300, batch_sizes: [100; 3], longest: 3, sizes: [2, 0, 3], ..PLAIN },
        Case { buckets: 100, batch_sizes: [2; 3], outlier: 5000, sizes: [4, 0, 5], ..PLAIN },
        Case { buckets: 11, batch_sizes: [250; 3], outlier: 1, sizes: [40, 0, 70], keep: [0, 0, 1], ..PLAIN },
        Case { buckets: 8, batch_sizes: [300; 3], outlier: 3000, sizes: [50; 3], ..PLAIN },
        Case { buckets: 5, batch_sizes: [9; 3], borders: true, blocks_each: 3, ..PLAIN },
    ];
    suite.on_devices("buckets_match_reference", move |context| small.iter().for_each(|case| matches(context, case)));
    let large = [
        Case { buckets: 8, batch_sizes: [20_000; 3], longest: 20, ..PLAIN },
        Case { buckets: 256, batch_sizes: [5000; 3], outlier: 3_000_000, sizes: [2; 3], ..PLAIN },
        Case { dtype: I32, buckets: 1000, batch_sizes: [3, 90, 1], longest: 9000, ..PLAIN },
    ];
    suite.on_hardware("many_buckets_match_reference", move |context| {
        large.iter().for_each(|case| matches(context, case))
    });
}

impl Case {
    fn borders(&self, feature: usize) -> Vec<i64> {
        (0..=self.buckets as i64).map(|bucket| bucket * bucket / 3 * 20 + feature as i64).collect()
    }

    /// The bucket and the new id.
    fn route(&self, feature: usize, id: i64) -> (usize, i64) {
        let bits = if self.dtype == I32 { u128::from(id as u32) } else { u128::from(id as u64) };
        let buckets = self.buckets as u128;
        let size = self.sizes[feature] as u128;
        let each = self.blocks_each as u128;
        let blocks = buckets * each;
        let borders = self.borders(feature);
        let between = |id: i64, bits: u128| match borders.windows(2).position(|pair| (pair[0]..pair[1]).contains(&id)) {
            Some(bucket) => (bucket as u128, (id - borders[bucket]) as u128),
            None => (bits % buckets, bits / buckets),
        };
        let scaled = bits % blocks * borders[self.buckets] as u128 / blocks;
        let (bucket, new) = match self.borders {
            true if size == 0 => (between(scaled as i64, scaled).0, bits / blocks),
            true => between(id, bits),
            false if bits < size * blocks => (bits / (size * each), bits % (size * each)),
            false => (bits % blocks / each, bits / blocks),
        };
        let new = if self.dtype == I32 { (new as i32).into() } else { new as i64 };
        (bucket as usize, if self.keep[feature] == 1 { id } else { new })
    }
}

fn matches(context: &Context, case: &Case) {
    let mut random = fastrand::Rng::with_seed(6);
    let features: Vec<_> = (0..3).flat_map(|feature| vec![feature; case.batch_sizes[feature] as usize]).collect();
    let mut lengths = draw(&mut random, features.len(), 0..case.longest + 1);
    if let Some(middle) = lengths.get_mut(features.len() / 2) {
        *middle += case.outlier;
    }
    // Ids that are all inside their blocks take a faster route.
    let lowest = if case.outlier > 0 { 0 } else { -20 };
    let ids = draw(&mut random, lengths.iter().sum::<i64>() as usize, lowest..400);
    // For each id: its bucket, its place, its bag, its position there, and what it becomes.
    let mut dealt = Vec::new();
    for (bag, span) in spans(&lengths).into_iter().enumerate() {
        dealt.extend(span.enumerate().map(|(position, at)| {
            let (bucket, new) = case.route(features[bag], ids[at]);
            [bucket as i64, at as i64, bag as i64, position as i64, new]
        }));
    }
    let mapping: Vec<_> = dealt.iter().map(|id| id[0]).collect();
    dealt.sort();
    let mut new_lengths = vec![0; case.buckets * lengths.len()];
    let mut permutation = vec![0; ids.len()];
    for (place, &[bucket, at, bag, ..]) in dealt.iter().enumerate() {
        new_lengths[bucket as usize * lengths.len() + bag as usize] += 1;
        permutation[at as usize] = place as i64;
    }

    let list = |values: &[i64]| tensor(context, I64, values);
    let given =
        [tensor(context, if case.dtype == I32 { I64 } else { I32 }, &lengths), tensor(context, case.dtype, &ids)];
    let weights = tensor(context, F32, &(0..ids.len() as i64).collect::<Vec<_>>());
    let sizes = list(&case.sizes);
    let blocks = list(&[case.blocks_each * case.buckets as i64; 3]);
    let batch_sizes = list(&case.batch_sizes);
    let keep = context.copy(&case.keep).unwrap();
    let borders = [0, 1, 2].map(|at| case.borders(at));
    let borders = borders.each_ref().map(Into::into);
    let mut how = Bucketing::in_blocks(case.buckets, &sizes);
    how.blocks = (case.blocks_each > 1).then(|| blocks.view());
    how.batch_sizes = (case.batch_sizes[0] != case.batch_sizes[1]).then(|| batch_sizes.view());
    how.borders = case.borders.then_some(&borders[..]);
    how.keep_ids_of = Some(keep.view().reinterpret(Bool).unwrap());
    (how.positions, how.permutation, how.mapping) = (true, true, true);
    let split = bucketize(context, Bags::new(&given[0], &given[1]).with_weights(weights.view()), &how).unwrap();

    let same =
        |what: &str, found: &Tensor, expected: &[i64]| assert!(read(context, found) == expected, "{what} of {case:?}");
    let column = |column: usize| dealt.iter().map(|id| id[column]).collect::<Vec<_>>();
    let found_mapping = split.mapping.unwrap();
    same("lengths", &split.bags.lengths, &new_lengths);
    same("ids", &split.bags.values, &column(4));
    same("weights", &split.bags.weights.unwrap(), &column(1));
    same("positions", &split.positions.unwrap(), &column(3));
    same("permutation", &split.permutation.unwrap(), &permutation);
    same("mapping", &found_mapping, &mapping);
    same(
        "second permutation",
        &bucket_permutation(context, &given[0], &split.bags.lengths, &found_mapping).unwrap(),
        &permutation,
    );
}
