//! Choosing segments and rows, and the positions of rows.

use crate::inputs::{Batch, Data, list, read, read_list};
use fastrand::Rng;
use fbgemm_core::{Context, DType, Tensor};
use fbgemm_jagged::internal::select_by_ends;
use fbgemm_jagged::*;
use fbgemm_testkit::Suite;

const WIDTH: usize = 3;

struct Source<'a> {
    context: &'a Context,
    batch: Batch,
    x: Data,
    lengths: Tensor,
}

impl<'a> Source<'a> {
    fn new(context: &'a Context, rng: &mut Rng, segments: usize) -> Self {
        let batch = Batch::flush(rng, segments, 7);
        let x = Data::whole(context, rng, DType::F32, &[batch.rows, WIDTH]);
        let lengths = list(context, rng, &batch.lengths());
        Self { context, batch, x, lengths }
    }

    fn whole_segments(&self, chosen: impl Iterator<Item = i64>) -> Vec<Vec<usize>> {
        chosen.map(|segment| self.batch.range(segment as usize, usize::MAX).collect()).collect()
    }

    /// The result must have these rows in each segment.
    fn expect(&self, found: &Selected, rows: &[Vec<usize>]) {
        let values = rows.iter().flatten().flat_map(|row| &self.x.values[row * WIDTH..][..WIDTH]);
        assert_eq!(read(self.context, &found.values), values.copied().collect::<Vec<_>>());
        assert_eq!(
            read_list(self.context, &found.lengths),
            rows.iter().map(|own| own.len() as i64).collect::<Vec<_>>()
        );
        assert_eq!(found.lengths.dtype(), self.lengths.dtype());
    }

    /// With the result for its own gradient, each row must come back as often as it was chosen.
    fn expect_gradient(&self, found: &Tensor, rows: &[Vec<usize>]) {
        let mut expected = vec![0.0; self.x.values.len()];
        for at in rows.iter().flatten().flat_map(|row| row * WIDTH..(row + 1) * WIDTH) {
            expected[at] += self.x.values[at];
        }
        assert_eq!(read(self.context, found), expected);
    }
}

fn segments(context: &Context, keys: usize, samples: usize, count: usize) {
    let rng = &mut Rng::with_seed(count as u64);
    let it = Source::new(context, rng, keys * samples);
    let chosen: Vec<_> = (0..count).map(|_| rng.i64(0..samples as i64)).collect();
    let x = it.x.view();
    let lengths = it.lengths.view();
    let indices = list(context, rng, &chosen);
    let total = it.batch.rows;

    let rows = it.whole_segments(chosen.iter().copied());
    let found = select(context, x, lengths, indices.view(), None).unwrap();
    it.expect(&found, &rows);
    let gradient = select_backward(context, found.values.view(), lengths, indices.view(), total).unwrap();
    it.expect_gradient(&gradient, &rows);

    let new_ends: Vec<_> = (1..=count).map(|end| rows[..end].concat().len() as i64).collect();
    let ends = list(context, rng, &it.batch.offsets[1..]);
    let new_ends = list(context, rng, &new_ends);
    let values = select_by_ends(context, x, indices.view(), ends.view(), new_ends.view(), None).unwrap();
    assert_eq!(read(context, &values), read(context, &found.values));

    let rows = it.whole_segments((0..keys * count).map(|at| (at / count * samples) as i64 + chosen[at % count]));
    let offsets = list(context, rng, &it.batch.offsets);
    let selection = KeyedSelection::new(lengths, offsets.view(), indices.view(), samples);
    let found = select_keyed(context, x, Some(x), &selection, Some(rows.concat().len())).unwrap();
    it.expect(&found, &rows);
    assert_eq!(read(context, found.weights.as_ref().unwrap()), read(context, &found.values));
    let gradient = select_keyed_backward(context, found.values.view(), &selection, total).unwrap();
    it.expect_gradient(&gradient, &rows);
}

fn parts(context: &Context, count: usize) {
    let rng = &mut Rng::with_seed(5);
    let it = Source::new(context, rng, count);
    let x = it.x.view();
    let lengths = it.lengths.view();
    let all = it.whole_segments(0..count as i64);

    let skips: Vec<_> = all.iter().map(|own| rng.i64(0..=own.len() as i64)).collect();
    let start = list(context, rng, &skips);
    let none = vec![0; count];
    for (start, skips) in [(Some(start.view()), &skips), (None, &none)] {
        let rows: Vec<Vec<_>> = all
            .iter()
            .zip(skips)
            .map(|(own, &skip)| own.iter().copied().skip(skip as usize).take(3).collect())
            .collect();
        let found = slice(context, x, lengths, start, 3).unwrap();
        it.expect(&found, &rows);
        it.expect_gradient(
            &slice_backward(context, found.values.view(), lengths, start, 3, it.batch.rows).unwrap(),
            &rows,
        );
    }

    let mask: Vec<_> = (0..it.batch.rows).map(|_| rng.u8(..3)).collect();
    let rows: Vec<Vec<_>> = all.iter().map(|own| own.iter().copied().filter(|&row| mask[row] != 0).collect()).collect();
    it.expect(&select_masked(context, x, lengths, context.copy(&mask).unwrap().view()).unwrap(), &rows);

    let expected_positions: Vec<_> = all.iter().flat_map(|own| 0..own.len() as i64).collect();
    assert_eq!(read_list(context, &positions(context, lengths).unwrap()), expected_positions);
    let runs =
        all.iter().zip(&skips).map(|(own, &targets)| [vec![1.0; own.len()], vec![0.0; targets as usize]].concat());
    let expected: Vec<_> = runs.flatten().chain([0.0; 2]).collect();
    assert_eq!(read(context, &source_mask(context, lengths, start.view(), expected.len()).unwrap()), expected);
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("chosen_segments_match_reference", |context| {
        for (keys, samples, count) in [(3, 5, 8), (1, 6, 4), (2, 3, 0), (1, 0, 0)] {
            segments(context, keys, samples, count);
        }
    });
    suite.on_devices("parts_of_segments_match_reference", |context| {
        [0, 20].into_iter().for_each(|count| parts(context, count))
    });
    suite.on_hardware("choices_match_reference_on_large_inputs", |context| {
        segments(context, 40, 700, 900);
        parts(context, 40_000);
    });
}
