//! Padding, its inverse, and arithmetic with padded tensors.

use crate::inputs::{Batch, Data, list, read};
use fastrand::Rng;
use fbgemm_core::{Context, DType, Tensor, View};
use fbgemm_jagged::*;
use fbgemm_testkit::Suite;

/// Nested segments, and the row of the values at each row of the padded form.
struct Nest {
    offsets: Vec<Tensor>,
    rows: usize,
    shape: Vec<usize>,
    sources: Vec<Option<usize>>,
}

impl Nest {
    fn new(context: &Context, rng: &mut Rng, segments: usize, max_lengths: &[usize], width: usize) -> Self {
        let mut offsets = Vec::new();
        let mut rows = segments;
        let mut sources = (0..segments).map(Some).collect::<Vec<_>>();
        for &length in max_lengths {
            let batch = Batch::new(rng, rows, length + 2);
            let rows_of = |segment: Option<usize>| segment.map_or(0..0, |segment| batch.range(segment, length));
            sources = sources.iter().flat_map(|&above| (0..length).map(move |at| rows_of(above).nth(at))).collect();
            offsets.push(list(context, rng, &batch.offsets));
            rows = batch.rows;
        }
        Self { offsets, rows, shape: [&[segments], max_lengths, &[width]].concat(), sources }
    }

    /// `each` of an element of the values, if there is one, and of the index in the padded form.
    fn padded(&self, x: &[f64], each: impl Fn(Option<f64>, usize) -> f64) -> Vec<f64> {
        let width = self.shape[self.shape.len() - 1];
        (0..self.sources.len() * width)
            .map(|at| each(self.sources[at / width].map(|row| x[row * width + at % width]), at))
            .collect()
    }

    /// `each` of an element of the values, and of its index in the padded form if it has one.
    fn jagged(&self, x: &[f64], each: impl Fn(f64, Option<usize>) -> f64) -> Vec<f64> {
        let width = self.shape[self.shape.len() - 1];
        let mut padded_rows = vec![None; self.rows];
        for (position, row) in self.sources.iter().enumerate() {
            row.inspect(|&row| padded_rows[row] = Some(position));
        }
        x.iter()
            .enumerate()
            .map(|(at, &x)| each(x, padded_rows[at / width].map(|row| row * width + at % width)))
            .collect()
    }
}

fn moves(context: &Context, dtype: DType, segments: usize, max_lengths: &[usize], width: usize, arithmetic: bool) {
    let rng = &mut Rng::with_seed(segments as u64);
    let case = format!("{dtype} {segments} {max_lengths:?} {width}");
    let nest = Nest::new(context, rng, segments, max_lengths, width);
    let offsets: Vec<_> = nest.offsets.iter().map(Tensor::view).collect();
    let [x, y, z] =
        [&[nest.rows, width], &nest.shape[..], &nest.shape].map(|shape| Data::whole(context, rng, dtype, shape));
    let same = |what: &str, found: Tensor, shape: View<'_>, expected: Vec<f64>| {
        assert_eq!(found.shape(), shape.shape(), "{what} of {case}");
        assert!(read(context, &found) == expected, "{what} of {case}");
    };

    let padded = to_padded(context, x.view(), &offsets, max_lengths, 77.into()).unwrap();
    same("padding", padded, y.view(), nest.padded(&x.values, |x, _| x.unwrap_or(77.0)));
    let unpadded = from_padded(context, y.view(), &offsets, Some(nest.rows)).unwrap();
    same("unpadding", unpadded, x.view(), nest.jagged(&x.values, |_, at| at.map_or(0.0, |at| y.values[at])));
    if !arithmetic {
        return;
    }
    let sum = add_to_padded(context, x.view(), &offsets, y.view()).unwrap();
    same("dense sum", sum, y.view(), nest.padded(&x.values, |x, at| x.unwrap_or(0.0) + y.values[at]));
    let sum = add_padded(context, x.view(), &offsets, &[y.view()]).unwrap();
    same("sum", sum, x.view(), nest.jagged(&x.values, |x, at| x + at.map_or(0.0, |at| y.values[at])));
    let sum = add_padded(context, x.view(), &offsets, &[y.view(), z.view()]).unwrap();
    same(
        "sum of two",
        sum,
        x.view(),
        nest.jagged(&x.values, |x, at| x + at.map_or(0.0, |at| y.values[at] + z.values[at])),
    );
    let product = multiply_padded(context, x.view(), &offsets, y.view()).unwrap();
    same("product", product, x.view(), nest.jagged(&x.values, |x, at| at.map_or(0.0, |at| x * y.values[at])));
}

fn packs(context: &Context) {
    let rng = &mut Rng::with_seed(3);
    let batch = Batch::flush(rng, 9, 6);
    let x = Data::whole(context, rng, DType::F32, &[batch.rows]);
    let lengths = list(context, rng, &batch.lengths());
    let sources: Vec<_> = (0..9 * 4).map(|at| batch.range(at / 4, 4).nth(at % 4)).collect();

    let packed = pack_segments(context, x.view(), lengths.view(), 4, f64::NEG_INFINITY.into()).unwrap();
    let expected: Vec<_> = sources.iter().map(|row| row.map_or(f64::NEG_INFINITY, |row| x.values[row])).collect();
    assert_eq!(read(context, &packed), expected);
    let mask = presence_mask(context, lengths.view(), 4).unwrap();
    assert_eq!(read(context, &mask), sources.iter().map(|row| f64::from(row.is_some())).collect::<Vec<_>>());
    let kept = (0..batch.rows).map(|row| if sources.contains(&Some(row)) { x.values[row] } else { 0.0 });
    let unpacked = unpack_segments(context, packed.view(), lengths.view(), batch.rows).unwrap();
    assert_eq!(read(context, &unpacked), kept.collect::<Vec<_>>());

    let starts = [0, 3, 6, 9].map(|segment| batch.offsets[segment] as usize);
    let keyed = lengths.view().reshape(&[3, 3]).unwrap();
    let keys = pack_keyed_segments(context, x.view(), keyed, &starts, &[4; 3], f64::NEG_INFINITY.into()).unwrap();
    assert_eq!(keys.iter().flat_map(|key| read(context, key)).collect::<Vec<_>>(), expected);
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("padding_matches_reference", |context| {
        moves(context, DType::F16, 13, &[9], 40, true);
        moves(context, DType::I64, 300, &[3], 1, true);
        moves(context, DType::U8, 7, &[5], 3, false);
        for dtype in [DType::F32, DType::BF16, DType::F64, DType::I32] {
            moves(context, dtype, 4, &[3, 2], 3, true);
        }
        moves(context, DType::F32, 3, &[2, 3, 2], 4, true);
    });
    suite.on_devices("padding_takes_empty_shapes", |context| {
        for (segments, max_lengths, width) in
            [(0, &[3][..], 1), (3, &[0], 1), (3, &[2], 0), (3, &[0, 2], 1), (0, &[2, 2], 1)]
        {
            moves(context, DType::F16, segments, max_lengths, width, true);
        }
    });
    suite.on_hardware("padding_matches_reference_on_large_inputs", |context| {
        moves(context, DType::BF16, 100, &[70], 72, true);
        moves(context, DType::F32, 2, &[9000], 12, true);
        moves(context, DType::I32, 40_000, &[4], 1, true);
    });
    suite.on_devices("packing_matches_reference", packs);
    suite.on_devices("padding_is_exact", |context| {
        let values = context.copy(&[5i64]).unwrap();
        let offsets = context.copy(&[0, 1]).unwrap();
        for padding in [i64::MAX, i64::MIN, (1 << 53) + 1] {
            let padded = to_padded(context, values.view(), &[offsets.view()], &[2], padding.into());
            assert_eq!(context.to_vec::<i64>(&padded.unwrap()).unwrap(), [5, padding]);
        }
    });
}
