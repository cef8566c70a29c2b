//! Prefix sums, and the checks of whole lists.

use crate::{list, offsets, operator, read};
use fbgemm_core::DType::{I32, I64};
use fbgemm_core::{Context, ErrorKind};
use fbgemm_segments::{ScanKind, Selection, check, cumsum, offsets_of};
use fbgemm_testkit::{Suite, assert_error};

pub fn add(suite: &mut Suite) {
    let small = [(1, 0), (0, 5), (3, 0), (1, 1), (5, 7), (1, 2048), (1, 2049), (2, 8193)];
    suite.on_devices("prefix_sums_match_reference", move |context| sums_match(context, &small));
    let large = [(1, 1 << 20), (1, 5_000_001), (2, 300_000), (700, 9000)];
    suite.on_hardware("long_prefix_sums_match_reference", move |context| sums_match(context, &large));
    suite.on_gpus("chunks_of_several_tiles_match_reference", |context| {
        let op = &operator(context);
        let values = vec![1; 257 * 2049];
        let sums = cumsum(op, &list(op, "t", I32, &values), 257, ScanKind::Inclusive, &[257, 2049]).unwrap();
        assert!(read(op, &sums).chunks(2049).all(|row| row.iter().copied().eq(1..=2049)));
    });
    suite.on_devices("bad_lengths_and_indices_are_named", bad_lengths);
    suite.on_devices("bad_lists_are_named", bad_lists);
}

fn sums_match(context: &Context, shapes: &[(usize, usize)]) {
    let op = &operator(context);
    let mut random = fastrand::Rng::with_seed(1);
    for (turn, &(rows, len)) in shapes.iter().enumerate() {
        for (kind, skip, extra) in
            [(ScanKind::Exclusive, 0, 0), (ScanKind::Inclusive, 1, 0), (ScanKind::Complete, 0, 1)]
        {
            let (dtype, high) = [(I32, 1 << 30), (I64, 1 << 40)][(turn + skip) % 2];
            let values: Vec<_> = (0..rows * len).map(|_| random.i64(-high..high)).collect();
            let of_row = |row: usize| offsets(&values[row * len..][..len]).into_iter().skip(skip).take(len + extra);
            let wrap = |sum: i64| if dtype == I32 { (sum as i32).into() } else { sum };
            let sums = cumsum(op, &list(op, "t", dtype, &values), rows, kind, &[rows, len + extra]).unwrap();
            assert!(read(op, &sums).into_iter().eq((0..rows).flat_map(of_row).map(wrap)), "{rows} x {len}, {kind:?}");
        }
    }
}

fn bad_lengths(context: &Context) {
    let op = &operator(context);
    let lengths = |values: &[i64]| list(op, "lengths", I64, values);
    assert_error(offsets_of(op, &lengths(&[3, -1]), 9), ErrorKind::OutOfBounds, &["`lengths[1]`", "at least 0", "-1"]);
    assert_error(offsets_of(op, &lengths(&[i64::MAX; 2]), 9), ErrorKind::OutOfBounds, &["at most 9"]);
    assert_error(
        offsets_of(op, &lengths(&[2, 4]), 4),
        ErrorKind::InvalidArgument,
        &["`lengths`", "at most 4, but is 6"],
    );
    assert_error(offsets_of(op, &lengths(&[i64::MAX; 2]), usize::MAX), ErrorKind::InvalidArgument, &["`lengths`"]);
    for index in [-1, 2, 1 << 28] {
        let indices = list(op, "indices", I32, &[1, index]);
        let found = index.to_string();
        assert_error(
            Selection::new(op, &lengths(&[1, 1]), &indices, 2),
            ErrorKind::OutOfBounds,
            &["`indices[1]`", &found],
        );
    }
}

fn bad_lists(context: &Context) {
    let op = &operator(context);
    let kind = ErrorKind::OutOfBounds;
    let of = |values: &[i64]| list(op, "list", I64, values);
    check::partition(op, &of(&[0, 0, 3, 4]), 4).unwrap();
    check::offsets(op, &of(&[1, 3]), 4).unwrap();
    check::indices(op, &of(&[]), 0).unwrap();
    assert_error(check::offsets(op, &of(&[0, 3, 1, 4]), 4), kind, &["`list[2]` must be at least 3, but is 1"]);
    assert_error(check::offsets(op, &of(&[0, 2, 6]), 4), kind, &["`list[2]` must be at most 4, but is 6"]);
    assert_error(check::offsets(op, &of(&[i64::MIN, 2]), 4), kind, &["`list[0]` must be at least 0"]);
    assert_error(check::partition(op, &of(&[1, 4]), 4), kind, &["`list[0]` must be 0, but is 1"]);
    assert_error(check::partition(op, &of(&[0, 3]), 4), kind, &["`list[1]` must be 4, but is 3"]);
    assert_error(check::indices(op, &of(&[0, 3]), 3), kind, &["`list[1]`", "below 3"]);
    assert_error(check::indices(op, &of(&[0]), 0), kind, &["`list[0]`", "below 0"]);
    assert_error(check::lengths(op, &of(&[4, 0, 5]), 4), kind, &["`list[2]`", "at most 4"]);
}
