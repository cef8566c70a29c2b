//! Gathering and scattering.

use crate::draw;
use DType::{BF16, F16, F32, I32, I64};
use fbgemm_core::{Context, DType, ErrorKind, View};
use fbgemm_genai_moe::{ScatterAdd, Tokens, gather};
use fbgemm_genai_quantize::dequantize;
use fbgemm_testkit::{assert_close, assert_error, integers, to_f64, unit};

fn check(context: &Context, dtype: DType, [rows, count, width]: [usize; 3]) {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let picks: Vec<_> = (0..count).map(|_| random.i64(0..rows as i64)).collect();
    let indices = integers(context, if count % 2 == 0 { I32 } else { I64 }, &picks);
    // Sums of small integers are exact in any order.
    for (any_order, valid) in [(false, count), (true, count), (false, count / 2), (true, count / 3)] {
        let (mut target, mut sums) = draw(context, dtype, &[rows, width], any_order);
        let (source, terms) = draw(context, dtype, &[count, width], any_order);
        let gathered: Vec<_> = picks.iter().flat_map(|&row| &sums[row as usize * width..][..width]).copied().collect();
        assert_eq!(to_f64(context, &gather(context, &target, &indices).unwrap()), gathered);
        (0..valid * width).for_each(|at| sums[picks[at / width] as usize * width + at % width] += terms[at]);
        let limit = integers(context, I32, &[valid as i64]);
        let mut again = context.copy(&target).unwrap();
        let sum = ScatterAdd::new(&source, &indices).any_order(any_order);
        let sum = if valid < count { sum.valid_count(&limit) } else { sum };
        [&mut target, &mut again].into_iter().for_each(|target| sum.run(context, target).unwrap());
        assert_close(format!("{dtype} {rows} {count} {width}"), &to_f64(context, &target), &sums, unit(dtype), 1e-4);
        assert_eq!(to_f64(context, &target), to_f64(context, &again));
    }
}

pub fn gather_and_scatter(context: &Context) {
    let shapes = [[5, 9, 7], [3, 70, 264], [1, 4, 1], [4, 0, 8], [0, 0, 8], [4, 3, 0], [90, 1100, 11]];
    shapes
        .into_iter()
        .zip([BF16, F16, F32].into_iter().cycle())
        .for_each(|(shape, dtype)| check(context, dtype, shape));
}

pub fn large_gather_and_scatter(context: &Context) {
    let shapes =
        [[100, 129, 2568], [2000, 3001, 8], [700, 1500, 264], [50, 300, 1001], [60, 200, 1544], [900, 1100, 260]];
    shapes
        .into_iter()
        .zip([BF16, F16, F32].into_iter().cycle())
        .for_each(|(shape, dtype)| check(context, dtype, shape));
}

pub fn padded_scatter(context: &Context) {
    let (mut target, mut sums) = draw(context, BF16, &[4, 8], true);
    let (source, terms) = draw(context, BF16, &[3, 8, 8], true);
    let picks = [3, 0, 1, 1, 2, 3, 99, 99];
    let ranks = [0, 0, 0, 2, 2, 2];
    (0..6 * 8).for_each(|at| sums[picks[at / 8] as usize * 8 + at % 8] += terms[ranks[at / 8] * 64 + at]);
    let indices = integers(context, I32, &picks);
    let mut run = |counts: &[i64]| {
        ScatterAdd::padded(&source, &indices, &integers(context, I32, counts)).run(context, &mut target)
    };
    run(&[1, 2, 0, 0, 0, 3]).unwrap();
    assert_error(run(&[1, 2]), ErrorKind::InvalidArgument, &["`token_counts`", "3 ranks"]);
    assert_error(run(&[0, -1, 0]), ErrorKind::OutOfBounds, &["`token_counts[1]`", "-1"]);
    assert_eq!(to_f64(context, &target), sums);
}

pub fn bad_indices(context: &Context) {
    for (count, width, any_order, bad) in [(3, 256, false, 4), (1030, 8, false, -1), (1030, 8, true, 1 << 40)] {
        let (mut target, before) = draw(context, F32, &[4, width], true);
        let source = context.zeros(F32, &[count, width]).unwrap();
        let indices = integers(context, I64, &(0..count).map(|at| if at == 2 { bad } else { 1 }).collect::<Vec<_>>());
        let parts = ["`indices[2]`", "below 4", &bad.to_string()];
        assert_error(gather(context, &target, &indices), ErrorKind::OutOfBounds, &parts);
        assert_error(
            ScatterAdd::new(&source, &indices).any_order(any_order).run(context, &mut target),
            ErrorKind::OutOfBounds,
            &parts,
        );
        assert_eq!(to_f64(context, &target), before);
        let short = source.view().narrow(0, 0, 2).unwrap();
        assert_error(
            ScatterAdd::new(short, &indices).run(context, &mut target),
            ErrorKind::InvalidArgument,
            &["scatter_add", "`source`"],
        );
    }
}

pub fn tokens(context: &Context) {
    for (dtype, width) in [(BF16, 2056), (F16, 13), (F32, 64)] {
        let (both, values) = draw(context, dtype, &[5, 2 * width], false);
        let (scores, weights) = draw(context, BF16, &[3, 5], false);
        let [left, right]: [View<'_>; 2] = [0, width].map(|start| both.view().narrow(1, start, width).unwrap());
        let picks = [[4, 0, 4, 2, 9], [1, 0, 2, 2, 0]];
        let [tokens, experts] = picks.map(|list| integers(context, I32, &list));
        let valid = integers(context, I64, &[4]);
        let gated = |row: usize, column: usize| {
            let value = values[2 * row * width + column];
            value / (1.0 + (-value).exp()) * values[(2 * row + 1) * width + column]
        };
        let scaled = |row: usize, column: usize| {
            values[2 * picks[0][row] as usize * width + column] * weights[(picks[1][row] * 5 + picks[0][row]) as usize]
        };
        let gathered = Tokens::gathered(left, &tokens, &experts, scores.view().transpose().unwrap());
        assert_error(gathered.run(context), ErrorKind::OutOfBounds, &["`token_indices[4]`", "9"]);
        for (rows, formula) in
            [(Tokens::gated(left, right), &gated as &dyn Fn(usize, usize) -> f64), (gathered, &scaled)]
        {
            let due: Vec<_> =
                (0..5 * width).map(|at| if at < 4 * width { formula(at / width, at % width) } else { 0.0 }).collect();
            let rows = rows.valid_count(&valid);
            assert_close("rows", &to_f64(context, &rows.run(context).unwrap()), &due, unit(dtype).max(2e-6), 1e-7);
            let quantized = rows.quantize(context, None).unwrap();
            let back =
                dequantize(context, &quantized.codes, quantized.scales.as_ref().unwrap(), [1, width], F32).unwrap();
            assert_close("codes", &to_f64(context, &back), &due, 1.0 / 16.0, 16.0 / 448.0 / 1024.0);
        }
    }
}
