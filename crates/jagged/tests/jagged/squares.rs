//! A square matrix for each segment.

use crate::inputs::{Batch, Data, list, read};
use fastrand::Rng;
use fbgemm_core::{Context, DType, ErrorKind};
use fbgemm_jagged::Padding;
use fbgemm_jagged::squares::*;
use fbgemm_testkit::{Suite, assert_close, assert_error, unit};

/// Packed matrices, with two elements before the first and one after the last.
struct Packed {
    offsets: Vec<i64>,
    total: usize,
    /// Each element's place, segment, row and column.
    elements: Vec<[usize; 4]>,
}

impl Packed {
    fn new(rows: &[i64], columns: &[i64]) -> Self {
        let mut offsets = vec![2];
        let mut elements = Vec::new();
        for (segment, (&rows, &columns)) in rows.iter().zip(columns).enumerate() {
            let start = offsets[segment] as usize;
            let (rows, columns) = (rows as usize, columns as usize);
            elements.extend((0..rows * columns).map(|at| [start + at, segment, at / columns, at % columns]));
            offsets.push((start + rows * columns) as i64);
        }
        Self { total: offsets[rows.len()] as usize + 1, offsets, elements }
    }

    fn map(&self, formula: impl Fn([usize; 4]) -> f64) -> Vec<f64> {
        let mut values = vec![0.0; self.total];
        self.elements.iter().for_each(|&element| values[element[0]] = formula(element));
        values
    }
}

fn elementwise(context: &Context, dtype: DType, segments: usize, longest: usize) {
    let rng = &mut Rng::with_seed(longest as u64);
    let sources = Batch::new(rng, segments, longest + 1);
    let sides: Vec<_> = sources.lengths().iter().map(|length| 0.max(length - 1)).collect();
    let packed = Packed::new(&sides, &sides);
    let offsets = list(context, rng, &packed.offsets);
    let x = Data::whole(context, rng, dtype, &[packed.total]);

    let mut expected = vec![-3.0; segments * longest * longest];
    packed.elements.iter().for_each(|&[at, s, i, j]| expected[(s * longest + i) * longest + j] = x.values[at]);
    let padded = to_padded(context, x.view(), &offsets, longest, Padding::Integer(-3)).unwrap();
    assert!(read(context, &padded) == expected, "padding {dtype}");
    let unpadded = from_padded(context, &padded, &offsets, packed.total).unwrap();
    assert!(read(context, &unpadded) == packed.map(|[at, ..]| x.values[at]), "unpadding {dtype}");

    let y = Data::whole(context, rng, dtype, &[longest + 1, longest + 2]);
    let products = read(context, &multiply(context, x.view(), y.view(), &offsets).unwrap());
    assert!(products == packed.map(|[at, _, i, j]| x.values[at] * y.values[i * (longest + 2) + j]), "product {dtype}");

    let a = Data::whole(context, rng, dtype, &[sources.rows]);
    let found = differences(context, a.view(), &list(context, rng, &sources.offsets), &offsets).unwrap();
    let number = |segment: usize, at: usize| a.values[sources.offsets[segment] as usize + at];
    let expected = packed.map(|[_, s, i, j]| number(s, i) - number(s, j + 1));
    assert!(read(context, &found) == expected[..packed.total - 1], "differences {dtype}");
}

fn softmaxes(context: &Context, dtype: DType, segments: usize, longest: usize) {
    let rng = &mut Rng::with_seed(longest as u64);
    let sides = Batch::new(rng, segments, longest).lengths();
    let packed = Packed::new(&sides, &sides);
    let offsets = list(context, rng, &packed.offsets);
    let [x, g] = [6.0, 1.0].map(|scale| Data::real(context, rng, dtype, &[packed.total], scale));
    let tolerance = unit(dtype) / 2.0 + 1e-5;
    for axis in [Axis::Rows, Axis::Columns] {
        let line = |[_, segment, i, j]: [usize; 4]| segment * longest + if axis == Axis::Rows { i } else { j };
        let sums = |term: &dyn Fn(usize) -> f64| {
            let mut sums = vec![0.0; segments * longest];
            packed.elements.iter().for_each(|&element| sums[line(element)] += term(element[0]));
            sums
        };
        let output = softmax(context, x.view(), &offsets, axis).unwrap();
        let y = read(context, &output);
        let totals = sums(&|at| x.values[at].exp());
        let expected = packed.map(|element| x.values[element[0]].exp() / totals[line(element)]);
        assert_close(format_args!("{dtype} {axis:?}"), &y, &expected, tolerance, 3e-8);

        let gradient = read(context, &softmax_backward(context, g.view(), &output, &offsets, axis).unwrap());
        let totals = sums(&|at| y[at] * g.values[at]);
        let expected = packed.map(|element| y[element[0]] * (g.values[element[0]] - totals[line(element)]));
        assert_close(format_args!("gradient of {dtype} {axis:?}"), &gradient, &expected, tolerance, 5e-7);
    }
}

fn products(context: &Context, dtype: DType, segments: usize, longest: usize, width: usize) {
    let rng = &mut Rng::with_seed(width as u64);
    let limit = longest - longest / 16;
    let [rows, columns] = [(); 2].map(|()| Batch::new(rng, segments, longest));
    let packed = Packed::new(&rows.lengths(), &columns.lengths());
    let lists = [&packed.offsets, &rows.offsets, &columns.offsets].map(|offsets| list(context, rng, offsets));
    let shapes = Shapes::new(&lists[0], &lists[1], &lists[2]).with_max_length(limit);
    let [x, y] = [&rows, &columns].map(|batch| Data::real(context, rng, dtype, &[batch.rows, width], 1.0));
    let p = Data::real(context, rng, dtype, &[packed.total], 1.0);

    let [mut of_p, mut of_x, mut of_y] = [&p, &x, &y].map(|data| vec![0.0; data.values.len()]);
    for &[at, segment, i, j] in packed.elements.iter().filter(|element| element[2].max(element[3]) < limit) {
        for d in 0..width {
            let in_x = (rows.offsets[segment] as usize + i) * width + d;
            let in_y = (columns.offsets[segment] as usize + j) * width + d;
            of_p[at] += x.values[in_x] * y.values[in_y];
            of_x[in_x] += p.values[at] * y.values[in_y];
            of_y[in_y] += p.values[at] * x.values[in_x];
        }
    }
    let results = [
        ("scores", scores(context, x.view(), y.view(), shapes, Some(packed.total)), of_p),
        ("product", product(context, p.view(), y.view(), shapes, rows.rows), of_x),
        ("transposed product", transposed_product(context, p.view(), x.view(), shapes, columns.rows), of_y),
    ];
    // Each term is at most one, and is added with the rounding of an `f32`.
    let absolute = longest.max(width) as f64 * 4.0 * unit(DType::F32);
    for (name, found, expected) in results {
        let case = format_args!("{name} {dtype} {segments} {longest} {width}");
        assert_close(case, &read(context, &found.unwrap()), &expected, unit(dtype) / 2.0, absolute);
    }
}

fn bad_offsets(context: &Context) {
    let ones = |shape: &[usize]| Data::of(context, DType::F32, shape, vec![1.0; shape.iter().product()]);
    let [x, y] = [ones(&[13]), ones(&[3, 3])];
    let [uneven, large, rows] = [[0, 1, 6], [0, 4, 13], [0, 1, 3]].map(|offsets| context.copy(&offsets).unwrap());
    let refused = |result, message: &str| assert_error(result, ErrorKind::OutOfBounds, &[message]);
    let not_square = "[2]` must be 5, but is 6";
    refused(softmax(context, x.view(), &uneven, Axis::Rows), not_square);
    refused(multiply(context, x.view(), y.view(), &uneven), not_square);
    refused(to_padded(context, x.view(), &uneven, 3, Padding::ZERO), not_square);
    refused(scores(context, y.view(), y.view(), Shapes::new(&uneven, &rows, &rows), None), not_square);
    refused(product(context, x.view(), y.view(), Shapes::new(&uneven, &rows, &rows), 3), not_square);
    refused(to_padded(context, x.view(), &large, 2, Padding::ZERO), "`offsets[2]` must be at most 8, but is 13");
    let sources = context.copy(&[0, 3, 6]).unwrap();
    refused(differences(context, x.view(), &sources, &large), "`offsets_b[2]` must be 8, but is 13");
}

pub fn add(suite: &mut Suite) {
    suite.on_devices_sparingly("squares_match_reference", |context| {
        for (dtype, segments, longest) in [(DType::BF16, 3, 50), (DType::I64, 20, 5), (DType::F32, 0, 3)] {
            elementwise(context, dtype, segments, longest);
        }
        softmaxes(context, DType::BF16, 3, 50);
        softmaxes(context, DType::F32, 20, 5);
        products(context, DType::BF16, 2, 70, 24);
        products(context, DType::F32, 6, 9, 67);
        products(context, DType::F32, 3, 4, 0);
    });
    suite.on_hardware("squares_match_reference_on_large_inputs", |context| {
        elementwise(context, DType::F16, 3, 200);
        softmaxes(context, DType::F16, 3, 200);
        products(context, DType::F16, 2, 300, 8);
    });
    suite.on_devices_sparingly("squares_refuse_bad_offsets", bad_offsets);
}
