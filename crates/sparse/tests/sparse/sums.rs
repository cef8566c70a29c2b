//! Prefix sums, sums of segments, and ranges.

use crate::{draw, offsets, read, spans, tensor};
use fbgemm_core::Context;
use fbgemm_core::DType::{self, BF16, F16, F32, F64, I32, I64};
use fbgemm_sparse::{complete_cumsum, exclusive_cumsum, inclusive_cumsum, lengths_range, offsets_range, segment_sum};
use fbgemm_testkit::Suite;

/// The type, the segments, their usual greatest length, the length of one long one, and the scale.
type Case = (DType, usize, i64, i64, usize);

pub fn add(suite: &mut Suite) {
    suite.on_devices("prefix_sums_match_reference", running_sums);
    let small = [
        (F32, 1, 0, 0, 1),
        (F32, 600, 3, 700, 1),
        (I32, 90, 20, 5, 3),
        (F64, 30, 400, 9000, 1),
        (I64, 3, 9000, 0, 1),
        (F16, 70, 40, 0, 1),
        (BF16, 9, 9, 1, 2),
        (F32, 5, 9, 9, 0),
    ];
    suite.on_devices("segment_sums_match_reference", move |context| segment_sums(context, &small));
    let large = [(F32, 300_000, 20, 1_000_000, 1), (I32, 100, 20_000, 0, 2)];
    suite.on_hardware("many_segment_sums_match_reference", move |context| segment_sums(context, &large));
    suite.on_devices("ranges_match_reference", |context| {
        for (dtype, count) in [(I32, 0), (I32, 900), (I64, 900)] {
            let lengths = draw(&mut fastrand::Rng::with_seed(1), count, 0..40);
            let expected: Vec<_> = lengths.iter().flat_map(|&length| 0..length).collect();
            let starts = tensor(context, dtype, &offsets(&lengths)[..count]);
            assert_eq!(read(context, &offsets_range(context, &starts, expected.len()).unwrap()), expected);
            assert_eq!(
                read(context, &lengths_range(context, &tensor(context, dtype, &lengths), None).unwrap()),
                expected
            );
        }
    });
}

fn running_sums(context: &Context) {
    for (dtype, rows, len) in [
        (I32, 2, 9),
        (I32, 1, 53),
        (I64, 1, 21),
        (I32, 1, 0),
        (F32, 2, 2100),
        (F64, 3, 0),
        (F64, 1, 50),
        (F16, 2, 30),
        (BF16, 0, 4),
    ] {
        let values = draw(&mut fastrand::Rng::with_seed(2), rows * len, -4..5);
        let list = tensor(context, dtype, &values);
        let all = offsets(&values);
        let matrix = list.view().reshape(&[rows, len]).unwrap();
        let complete = complete_cumsum(context, matrix).unwrap();
        assert_eq!((complete.dtype(), complete.shape()), (dtype, &[rows, len + 1][..]));
        assert!(
            read(context, &complete).into_iter().eq((0..rows).flat_map(|row| offsets(&values[row * len..][..len])))
        );
        assert_eq!(read(context, &exclusive_cumsum(context, matrix).unwrap()), all[..rows * len]);
        assert_eq!(read(context, &inclusive_cumsum(context, matrix).unwrap()), all[1..]);
    }
}

fn segment_sums(context: &Context, cases: &[Case]) {
    let mut random = fastrand::Rng::with_seed(3);
    for &(dtype, count, longest, long, scale) in cases {
        let mut lengths = draw(&mut random, count + 1, 0..longest + 1);
        lengths[count / 2 + 1] = long;
        let values = draw(&mut random, lengths.iter().sum::<i64>() as usize * scale + 1, -4..5);
        // The first segment is left out, so that the offsets start above zero.
        let sum = |span: &std::ops::Range<usize>| values[span.start * scale..span.end * scale].iter().sum::<i64>();
        let list = tensor(context, dtype, &values);
        let bounds = tensor(context, I32, &offsets(&lengths)[1..]);
        let sums = segment_sum(context, &list, &bounds, scale).unwrap();
        assert!(read(context, &sums).into_iter().eq(spans(&lengths)[1..].iter().map(sum)), "{dtype}, {count} segments");
    }
}
