//! Segmented copies.

use crate::{list, offsets, operator, read};
use fbgemm_core::DType::{F32, I32, I64};
use fbgemm_core::{Context, ErrorKind};
use fbgemm_segments::{Segments, Selection, Size, Starts};
use fbgemm_testkit::{Suite, assert_error, floats, to_f64};

/// Segments, their usual greatest length, the length of one long one, the bytes of a row, and the source's
/// misalignment.
type Case = (usize, i64, i64, usize, usize);

pub fn add(suite: &mut Suite) {
    let small = [
        (1, 0, 0, 4, 0),
        (9, 3, 5, 0, 0),
        (40, 20, 3000, 8, 0),
        (9000, 0, 70, 4, 0),
        (700, 2, 1, 3, 0),
        (30, 5, 90, 48, 0),
        (30, 5, 90, 48, 2),
        (3, 1, 2, 20000, 0),
    ];
    suite.on_devices("selected_segments_match_reference", move |context| selections_match(context, &small));
    let large = [(600_000, 20, 900_000, 8, 0), (3_000_000, 1, 9, 4, 4), (5000, 100, 10_000, 256, 0)];
    suite.on_hardware("many_selected_segments_match_reference", move |context| selections_match(context, &large));
    suite.on_devices("segments_are_added_to_their_source", adds);
    suite.on_devices("bad_segments_are_named", bad_segments);
    suite.on_devices("random_offsets_stay_in_bounds", random_offsets);
}

fn selections_match(context: &Context, cases: &[Case]) {
    let op = &operator(context);
    let mut random = fastrand::Rng::with_seed(2);
    for (turn, &(count, longest, long, width, skip)) in cases.iter().enumerate() {
        let mut lengths: Vec<_> = (0..count).map(|_| random.i64(0..=longest)).collect();
        let mut picks: Vec<_> = (0..count + 3).map(|_| random.i64(0..count as i64)).collect();
        lengths[count / 2] = long;
        picks[count / 3] = count as i64 / 2;
        let from = offsets(&lengths);
        let types = [[I32, I64], [I64, I32]][turn % 2];
        let rows = from[count] as usize;
        let expected: Vec<_> = picks.iter().flat_map(|&pick| from[pick as usize]..from[pick as usize + 1]).collect();
        let mut bytes = vec![0; skip + rows * width];
        random.fill(&mut bytes);
        let source = context.copy(&bytes).unwrap();
        let values = source.view().narrow(0, skip, rows * width).unwrap().reshape(&[rows, width]).unwrap();

        let chosen = list(op, "picks", types[0], &picks);
        let selection = Selection::new(op, &list(op, "lengths", types[1], &lengths), &chosen, rows).unwrap();
        assert!(read(op, &selection.lengths).into_iter().eq(picks.iter().map(|&pick| lengths[pick as usize])));
        let segments = selection.segments(selection.rows(op, "total", None).unwrap());
        assert!(read(op, &segments.positions(op, types[0]).unwrap()) == expected, "positions of case {turn}");
        let copy = segments.copy(op, "values", values).unwrap();
        assert_eq!(copy.shape(), [expected.len(), width]);
        let due = expected.iter().flat_map(|&row| &bytes[skip + row as usize * width..][..width]);
        assert!(context.to_vec::<u8>(&copy).unwrap().iter().eq(due), "copy of case {turn}");
    }
}

fn adds(context: &Context) {
    let op = &operator(context);
    let to = list(op, "offsets", I32, &[0, 2, 5]);
    let starts = list(op, "starts", I64, &[4, 0, 4]);
    let segments = Segments::open(&to, Size { name: "total", value: 6 }, Starts::At(&starts));
    let gradient = floats(context, F32, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert_eq!(to_f64(context, &segments.add(op, "values", 6, gradient.view()).unwrap()), [3., 4., 5., 0., 7., 2.]);
}

fn bad_segments(context: &Context) {
    let op = &operator(context);
    let values = context.zeros(F32, &[100_000]).unwrap();
    let copy = |offsets: &[i64], value, starts: &[i64]| {
        let offsets = list(op, "offsets", I64, offsets);
        let starts = list(op, "starts", I64, starts);
        Segments::new(&offsets, Size { name: "total", value }, Starts::At(&starts)).copy(op, "values", values.view())
    };
    let element = ErrorKind::OutOfBounds;
    let argument = ErrorKind::InvalidArgument;
    assert_error(copy(&[0, 50_000, 100_000], 2, &[0, 0]), argument, &["`total` must be 100000", "but is 2"]);
    assert_error(copy(&[0, 1, 2], 5000, &[0, 0]), argument, &["`total` must be 2", "but is 5000"]);
    assert_error(copy(&[0], 1, &[]), argument, &["`total` must be 0"]);
    assert_error(copy(&[0, 3, 1, 4], 4, &[0; 3]), element, &["`offsets[2]` must be at least 3, but is 1"]);
    assert_error(copy(&[1, 4], 4, &[0]), element, &["`offsets[0]` must be 0"]);
    assert_error(copy(&[0, 4], 4, &[-1]), element, &["`starts[0]`", "-1"]);
    assert_error(copy(&[0, 4], 4, &[99_999]), argument, &["`values` must be at least 100003 rows"]);
    assert_error(copy(&[0, 4], 4, &[i64::MAX]), argument, &["`values`"]);
    assert_error(copy(&[0, 2, 4], 4, &[0]), argument, &["`starts`", "2 elements"]);
}

fn random_offsets(context: &Context) {
    let op = &operator(context);
    let mut random = fastrand::Rng::with_seed(3);
    let values = context.zeros(I64, &[500, 3]).unwrap();
    for high in [3, 2000, 1 << 62] {
        let mut draw = |name| list(op, name, I64, &(0..3000).map(|_| random.i64(-high / 3..high)).collect::<Vec<_>>());
        let to = draw("to");
        let offsets = draw("from");
        let picks = draw("picks");
        let starts = Starts::Indexed { offsets: &offsets, indices: &picks };
        let error = Segments::new(&to, Size { name: "total", value: 1500 }, starts).copy(op, "values", values.view());
        assert_ne!(error.unwrap_err().kind(), ErrorKind::Device);
    }
}
