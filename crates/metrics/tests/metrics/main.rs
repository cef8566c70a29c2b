//! Tests of the metrics against plain loops.

use fbgemm_core::DType::{BF16, F16, F32, I32, I64};
use fbgemm_core::{Context, ErrorKind, View};
use fbgemm_metrics::{Bins, Calibration, auc, calibrate};
use fbgemm_testkit::{Suite, assert_close, assert_error, floats, integers, rounded, to_f64, unit};

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles("metrics");
    suite.on_devices("areas_match_reference", |context| areas(context, &[(1, 0), (0, 4), (3, 1), (2, 70), (2, 4500)]));
    suite.on_hardware("areas_match_reference_on_large_inputs", |context| areas(context, &[(2, 600_000)]));
    suite.on_devices("calibration_matches_reference", calibration);
    suite.on_devices("bad_input_is_named", bad_input);
    suite.run()
}

fn areas(context: &Context, shapes: &[(usize, usize)]) {
    let mut random = fastrand::Rng::with_seed(1);
    for (&(tasks, samples), (index, dtype)) in
        shapes.iter().flat_map(|shape| [(shape, (I32, F16)), (shape, (I64, F32))])
    {
        let mut order = vec![];
        let mut labels = vec![];
        let mut weights = vec![];
        let mut expected = vec![];
        for task in 0..tasks {
            let mut own: Vec<_> = (0..samples).collect();
            random.shuffle(&mut own);
            // The second task has soft labels.
            labels.extend(
                (0..samples).map(|_| if task == 1 { random.u8(0..5) as f64 / 4.0 } else { random.u8(0..2).into() }),
            );
            weights.extend((0..samples).map(|_| rounded(dtype, random.f64())));
            let points: Vec<_> = own
                .iter()
                .scan((0.0, 0.0), |point, sample| {
                    let label = labels[task * samples + sample];
                    let weight = weights[task * samples + sample];
                    *point = (point.0 + weight * (1.0 - label), point.1 + weight * label);
                    Some(*point)
                })
                .collect();
            let area: f64 = points.windows(2).map(|pair| (pair[1].0 - pair[0].0) * (pair[1].1 + pair[0].1) / 2.0).sum();
            let whole = points.last().map_or(0.0, |point| point.0 * point.1);
            expected.push(if whole == 0.0 { 0.5 } else { area / whole });
            order.extend(own.iter().map(|&sample| sample as i64));
        }
        let lists =
            [integers(context, index, &order), floats(context, BF16, &labels), floats(context, dtype, &weights)];
        let [order, labels, weights] = lists.each_ref().map(|list| list.view().reshape(&[tasks, samples]).unwrap());
        let found = auc(context, order, labels, weights).unwrap();
        assert_close(format!("{tasks} x {samples}"), &to_f64(context, &found), &expected, unit(F32), 0.0);
    }
}

fn calibration(context: &Context) {
    let mut random = fastrand::Rng::with_seed(2);
    let borders = [0.1, 0.25, 0.3, 0.9];
    let examples: Vec<f64> = (0..20).map(|_| random.u8(0..40).into()).collect();
    let positives: Vec<f64> = examples.iter().map(|count| count * random.f64()).collect();
    let lengths: Vec<i64> = (0..600).map(|_| random.i64(0..3)).collect();
    let values: Vec<i64> = (0..lengths.iter().sum()).map(|_| random.i64(-2..5)).collect();
    let tables = [&borders[..], &examples, &positives].map(|list| context.copy(list).unwrap());
    let feature_values = integers(context, I64, &values);
    let feature_lengths = integers(context, I32, &lengths);
    for (dtype, even, by_feature) in [(F32, true, false), (F16, true, true), (BF16, false, true), (F32, false, false)] {
        let mut logits: Vec<_> = (0..600).map(|_| rounded(dtype, random.f64() * 12.0 - 6.0)).collect();
        logits[..4].copy_from_slice(&[f64::INFINITY, f64::NEG_INFINITY, 1024.0, -1024.0]);
        let bins = if even { Bins::Even { count: 5, span: 0.8 } } else { Bins::Borders(tables[0].view()) };
        let mut how = Calibration::new(bins, &tables[1], &tables[2]).with_positive_weight(0.4).with_trust(10.0, 0.75);
        if by_feature {
            how = how.with_feature(3, &feature_values, &feature_lengths);
        }
        let found = calibrate(context, &floats(context, dtype, &logits), &how).unwrap();
        let mut next = 0;
        let mut bins = vec![];
        let mut predictions = vec![];
        for (logit, &length) in logits.iter().zip(&lengths) {
            let plain = 1.0 / (1.0 + (-logit).exp() / 0.4);
            let mut bin = (0..4).filter(|&i| plain > if even { 0.16 * (i + 1) as f64 } else { borders[i] }).count();
            if by_feature && length > 0 && (0..3).contains(&values[next]) {
                bin += 5 * (values[next] as usize + 1);
            }
            next += length as usize;
            bins.push(bin as i64);
            predictions.push(if examples[bin] > 10.0 {
                0.75 * positives[bin] / examples[bin] + 0.25 * plain
            } else {
                plain
            });
        }
        assert_eq!(context.to_vec::<i64>(&found.bins).unwrap(), bins);
        assert_close(dtype, &to_f64(context, &found.predictions), &predictions, unit(dtype), 1e-30);
    }
}

fn bad_input(context: &Context) {
    let list = |values: &[i64]| integers(context, I64, values);
    let ones = |len| floats(context, F32, &vec![1.0; len]);
    let three = ones(3);
    let invalid = ErrorKind::InvalidArgument;
    let parts = ["batch_auc", "`indices[1]`", "but is 3"];
    assert_error(auc(context, &list(&[0, 3, 1]), &three, &three), ErrorKind::OutOfBounds, &parts);
    assert_error(auc(context, &list(&[0, 1]), &three, &three), invalid, &["`labels`", "[2]", "[3]"]);

    let even = |count, span| Calibration::new(Bins::Even { count, span }, &three, &three);
    let fails = |how: Calibration<'_>, kind, part| assert_error(calibrate(context, &three, &how), kind, &[part]);
    fails(even(0, 1.0), invalid, "`num_bins` must be at least 1");
    fails(even(3, 0.0), invalid, "upper_bound");
    fails(even(4, 1.0), invalid, "`bin_num_examples` must be at least 4 long, but is 3");
    fails(even(3, 1.0).with_positive_weight(-1.0), invalid, "`positive_weight`");
    fails(Calibration::new(Bins::Borders(View::from(&three)), &three, &three), invalid, "at least 4 long");
    let values = list(&[0, 1]);
    let short = list(&[1, 1]);
    let long = list(&[1, 1, 1]);
    let negative = list(&[1, -1, 1]);
    fails(even(1, 1.0).with_feature(3, &values, &long), invalid, "at least 4 long");
    fails(even(1, 1.0).with_feature(2, &values, &short), invalid, "`segment_lengths` must be 3 elements long");
    fails(even(1, 1.0).with_feature(2, &values, &long), invalid, "the sum of `segment_lengths` must be at most 2");
    fails(even(1, 1.0).with_feature(2, &values, &negative), ErrorKind::OutOfBounds, "`segment_lengths[1]`");
}
