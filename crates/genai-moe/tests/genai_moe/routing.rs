//! Routing and regrouping.

use crate::draw;
use fbgemm_core::{Context, DType, ErrorKind, View};
use fbgemm_genai_moe::{Regrouping, Router};
use fbgemm_testkit::{assert_error, integers, to_f64};

pub fn routes(context: &Context) {
    for (tokens, experts, top, kept, valid) in
        [(9, 16, 1, 0..16, 9), (300, 7, 3, 2..5, 290), (20, 40, 8, 0..0, 99), (0, 3, 3, 0..3, 0)]
    {
        let (scores, values) = draw(context, DType::BF16, &[tokens, experts], true);
        let mut picks = Vec::new();
        for token in 0..tokens.min(valid) {
            let mut order: Vec<_> = (0..experts).collect();
            order.sort_by_key(|expert| -values[token * experts + expert] as i64);
            picks.extend(order[..top].iter().filter(|expert| kept.contains(*expert)).map(|&expert| (expert, token)));
        }
        picks.sort();
        let limit = integers(context, DType::I32, &[valid as i64]);
        let routes = Router::new(&scores).top(top).experts(kept.clone()).valid_count(&limit).run(context).unwrap();
        let counts = (0..experts)
            .map(|expert| picks.iter().filter(|pick| pick.0 == expert).count())
            .chain([tokens, picks.len()]);
        assert_eq!(to_f64(context, &routes.counts), counts.map(|count| count as f64).collect::<Vec<_>>());
        picks.resize(tokens * top, (kept.start, 0));
        let due: (Vec<_>, Vec<_>) =
            picks.iter().map(|(expert, token)| ((expert - kept.start) as f64, *token as f64)).unzip();
        assert_eq!((to_f64(context, &routes.experts), to_f64(context, &routes.tokens)), due);
    }
    let odd = context
        .copy(View::from(&[f32::NAN, f32::NEG_INFINITY, f32::NAN, -0.0, 0.0, -1.0]).reshape(&[2, 3]).unwrap())
        .unwrap();
    assert_eq!(to_f64(context, &Router::new(&odd).run(context).unwrap().counts), [1.0, 1.0, 0.0, 2.0, 2.0]);
    assert_error(Router::new(&odd).top(4).run(context), ErrorKind::InvalidArgument, &["route", "`top_k`", "4"]);
    assert_error(Router::new(&odd).experts(1..4).run(context), ErrorKind::InvalidArgument, &["1..4"]);
}

pub fn regrouping(context: &Context) {
    for (ranks, experts, kept, padded, width) in
        [(3, 4, 0..4, false, 3), (3, 4, 1..3, false, 8), (3, 4, 1..3, true, 1100), (2, 150, 9..149, true, 1)]
    {
        let mut random = fastrand::Rng::with_seed(width as u64);
        let share = 2 * experts;
        let numbers: Vec<_> = (0..ranks * experts).map(|_| random.i64(0..3)).collect();
        let counts = integers(context, if padded { DType::I32 } else { DType::I64 }, &numbers);
        let (tokens, values) = draw(context, DType::F16, &[ranks * share, width], false);
        // The expert of each row that moves.
        let mut moved = Vec::new();
        let mut row = 0;
        for (at, &count) in numbers.iter().enumerate() {
            row = if padded && at % experts == 0 { at / experts * share } else { row };
            moved.extend(
                (row..row + count as usize).map(|row| (at % experts, row)).filter(|(expert, _)| kept.contains(expert)),
            );
            row += count as usize;
        }
        moved.sort();
        let [mut by_expert, mut by_rank] = [(); 2].map(|()| vec![0.0; values.len()]);
        for (to, (_, from)) in moved.iter().enumerate() {
            by_expert[to * width..][..width].copy_from_slice(&values[from * width..][..width]);
            by_rank[from * width..][..width].copy_from_slice(&values[from * width..][..width]);
        }
        let regrouping =
            Regrouping::new(counts.view().reshape(&[ranks, experts]).unwrap()).experts(kept.clone()).padded(padded);
        let fbgemm_genai_moe::ByExpert { tokens: found, counts: totals, .. } =
            regrouping.by_expert(context, &tokens).unwrap();
        assert_eq!(to_f64(context, &found), by_expert);
        let due = kept.map(|expert| moved.iter().filter(|row| row.0 == expert).count()).chain([moved.len()]);
        assert_eq!(to_f64(context, &totals), due.map(|count| count as f64).collect::<Vec<_>>());
        assert_eq!(to_f64(context, &regrouping.by_rank(context, &found).unwrap()), by_rank);
    }
    let tokens = context.zeros(DType::F32, &[4, 2]).unwrap();
    for (numbers, padded, part) in [
        ([3, 0, 2, 0], false, "[2]` must be at most 1"),
        ([1, 2, 0, 0], true, "[1]` must be at most 1"),
        ([0, -5, 0, 0], false, "-5"),
    ] {
        let counts = integers(context, DType::I32, &numbers);
        let regrouping = Regrouping::new(counts.view().reshape(&[2, 2]).unwrap()).padded(padded);
        assert_error(regrouping.by_expert(context, &tokens), ErrorKind::OutOfBounds, &["`token_counts", part]);
        assert_error(regrouping.by_rank(context, &tokens), ErrorKind::OutOfBounds, &["`token_counts", part]);
    }
}
