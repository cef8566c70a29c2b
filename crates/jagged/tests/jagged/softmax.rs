//! Softmax and its gradient.

use crate::inputs::{Batch, Data, list, read};
use fastrand::Rng;
use fbgemm_core::{Context, DType};
use fbgemm_jagged::{softmax, softmax_backward};
use fbgemm_testkit::{Suite, assert_close, unit};

/// Calls `each` with the indices of every column of every segment.
fn columns(batch: &Batch, width: usize, limit: usize, mut each: impl FnMut(&[usize])) {
    for (segment, column) in (0..batch.segments() * width).map(|at| (at / width, at % width)) {
        each(&batch.range(segment, limit).map(|row| row * width + column).collect::<Vec<_>>());
    }
}

fn compare(context: &Context, dtype: DType, segments: usize, longest: usize, width: usize) {
    let rng = &mut Rng::with_seed(width as u64);
    let limit = longest - longest / 8;
    let batch = Batch::new(rng, segments, longest);
    let offsets = list(context, rng, &batch.offsets);
    let shape = [batch.rows, width];
    let case = format!("{dtype} {segments} {longest} {width}");
    let [x, g] = [6.0, 1.0].map(|scale| Data::real(context, rng, dtype, &shape, scale));

    let mut expected = vec![0.0; x.values.len()];
    columns(&batch, width, limit, |indices| {
        let sum: f64 = indices.iter().map(|&at| x.values[at].exp()).sum();
        indices.iter().for_each(|&at| expected[at] = x.values[at].exp() / sum);
    });
    let output = softmax(context, x.view(), offsets.view(), limit).unwrap();
    let y = read(context, &output);
    let tolerance = unit(dtype) / 2.0 + 1e-5;
    assert_close(&case, &y, &expected, tolerance, 3e-8);

    columns(&batch, width, limit, |indices| {
        let sum: f64 = indices.iter().map(|&at| y[at] * g.values[at]).sum();
        indices.iter().for_each(|&at| expected[at] = y[at] * (g.values[at] - sum));
    });
    let gradient = softmax_backward(context, g.view(), output.view(), offsets.view(), limit).unwrap();
    assert_close(format_args!("gradient of {case}"), &read(context, &gradient), &expected, tolerance, 2e-7);
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("softmax_matches_reference", |context| {
        for (segments, longest, width) in [(3, 150, 136), (9, 5, 8), (0, 4, 8), (3, 0, 8)] {
            compare(context, DType::BF16, segments, longest, width);
        }
        for (segments, longest, width) in [(40, 9, 1), (2, 1500, 1), (3, 30, 35), (3, 4, 0)] {
            compare(context, DType::F32, segments, longest, width);
        }
    });
    suite.on_hardware("softmax_matches_reference_on_large_inputs", |context| {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            for (segments, longest, width) in [(30, 100, 128), (2, 2000, 24), (5, 20, 1100), (900, 9, 3)] {
                compare(context, dtype, segments, longest, width);
            }
        }
    });
    suite.on_devices("softmax_takes_extreme_values", |context| {
        let low = f64::from(f32::MIN);
        let high = f64::from(f32::MAX);
        let infinity = f64::INFINITY;
        let values = vec![-infinity, 3.0, low, low, high, low, 1e9, 1e9, -infinity, -infinity, f64::NAN, 1.0];
        let x = Data::of(context, DType::F32, &[12], values);
        let offsets = context.copy(&[0, 2, 4, 6, 8, 10, 12]).unwrap();
        let found = read(context, &softmax(context, x.view(), offsets.view(), usize::MAX).unwrap());
        assert_close("weights", &found[..8], &[0.0, 1.0, 0.5, 0.5, 1.0, 0.0, 0.5, 0.5], 1e-6, 0.0);
        assert!(found[8..].iter().all(|weight| weight.is_nan()), "{found:?}");
    });
}
