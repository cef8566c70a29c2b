//! Gathering rows, and adding them up by index.

use crate::{list, operator};
use fbgemm_core::DType::{self, BF16, F16, F32, F64, I32, I64};
use fbgemm_core::{Context, ErrorKind, Tensor};
use fbgemm_segments::{gather, scatter_add};
use fbgemm_testkit::{Suite, assert_close, assert_error, floats, to_f64, unit};

/// The type, the rows and width of the table, and the number of indices.
type Case = (DType, usize, usize, usize);

pub fn add(suite: &mut Suite) {
    let small = [
        (F32, 0, 4, 0),
        (F32, 5, 0, 9),
        (F16, 7, 4, 0),
        (F32, 9, 1, 700),
        (F16, 600, 3, 300),
        (BF16, 4, 72, 400),
        (F64, 3, 5, 300),
    ];
    suite.on_devices("rows_match_reference", move |context| rows_match(context, &small));
    let large = [(F32, 30_000, 64, 50_000), (F16, 1_000_000, 1, 2_000_000)];
    suite.on_hardware("many_rows_match_reference", move |context| rows_match(context, &large));
    suite.on_devices("bad_indices_are_named", |context| {
        let op = &operator(context);
        for (index, width) in [(-1, 2), (3, 0), (1 << 40, 2)] {
            let values = context.zeros(F32, &[3, width]).unwrap();
            let indices = list(op, "indices", I64, &[0, 1, index]);
            let parts = ["`indices[2]`", "below 3", &index.to_string()];
            assert_error(gather(op, "values", values.view(), &indices), ErrorKind::OutOfBounds, &parts);
            assert_error(scatter_add(op, "values", values.view(), &indices, 3), ErrorKind::OutOfBounds, &parts);
        }
    });
}

fn tensor(context: &Context, dtype: DType, values: &[f64]) -> Tensor {
    if dtype == F64 { context.copy(values).unwrap() } else { floats(context, dtype, values) }
}

fn rows_match(context: &Context, cases: &[Case]) {
    let op = &operator(context);
    let mut random = fastrand::Rng::with_seed(4);
    for (turn, &(dtype, rows, width, count)) in cases.iter().enumerate() {
        // Half of the indices name one row. Small whole numbers are exact in every type, and so are their sums in f32.
        let ids: Vec<_> = (0..count).map(|_| if random.bool() { 2 } else { random.i64(0..rows as i64) }).collect();
        let mut draw = |rows: usize| (0..rows * width).map(|_| f64::from(random.i8(-9..10))).collect::<Vec<_>>();
        let table = draw(rows);
        let terms = draw(count);
        let indices = list(op, "indices", [I32, I64][turn % 2], &ids);
        let cells = || ids.iter().flat_map(|&row| row as usize * width..(row as usize + 1) * width);

        let values = tensor(context, dtype, &table);
        let gathered = gather(op, "values", values.view().reshape(&[rows, width]).unwrap(), &indices).unwrap();
        assert!(to_f64(context, &gathered).into_iter().eq(cells().map(|cell| table[cell])), "case {turn}");

        let mut expected = vec![0.0; rows * width];
        let values = tensor(context, dtype, &terms);
        cells().zip(&terms).for_each(|(cell, term)| expected[cell] += term);
        let sums = scatter_add(op, "values", values.view().reshape(&[count, width]).unwrap(), &indices, rows).unwrap();
        assert_close(turn, &to_f64(context, &sums), &expected, unit(dtype) / 2.0, 0.0);
    }
}
