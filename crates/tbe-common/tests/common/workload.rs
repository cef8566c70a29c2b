//! The generator's distributions, against their formulas.

use fastrand::Rng;
use fbgemm_core::{Context, ErrorKind};
use fbgemm_tbe_common::internal::workload::{Lengths, Popularity, Source, draw_from, fit};
use fbgemm_testkit::{Suite, assert_close, assert_error};

pub fn add(suite: &mut Suite) {
    suite.once("ranks_pass_a_chi_squared_test", ranks);
    suite.once("lengths_have_their_moments", lengths);
    suite.once("batches_do_not_depend_on_threads", batches);
    suite.once("a_fit_finds_the_parameters", fits);
    suite.once("bad_distributions_are_errors", errors);
}

fn ranks() {
    const DRAWS: usize = 400_000;
    let laws: [(usize, &[f64], f64, f64); 8] = [
        (335, &[0.0032, 0.0023, 0.0022], 2.75, 0.89),
        (1000, &[], 0.1, 0.1),
        (200, &[], 0.1, 1.0),
        (30, &[0.5], 0.0, 2.5),
        (50, &[0.2, 0.1], 0.0, 0.0),
        (2, &[0.3, 0.1, 0.1], 1.0, 1.0),
        (3, &[0.3, 0.1], 1.0, 1.0),
        (5, &[], 1e6, 3.0),
    ];
    for (rows, hitters, q, s) in laws {
        let popularity = Popularity::new(rows, hitters, q, s).unwrap();
        let mut rng = Rng::with_seed(1);
        let mut counts = vec![0.0; rows];
        (0..DRAWS).for_each(|_| counts[popularity.draw(&mut rng)] += 1.0);
        let tail: Vec<_> = (hitters.len()..rows).map(|rank| (rank as f64 + q).powf(-s)).collect();
        let scale = (1.0 - hitters.iter().sum::<f64>()) / tail.iter().sum::<f64>();
        let shares: Vec<_> =
            hitters.iter().copied().take(rows).chain(tail.iter().map(|weight| weight * scale)).collect();
        let expected = shares.iter().map(|share| share * DRAWS as f64 / shares.iter().sum::<f64>());
        let statistic: f64 = expected.zip(counts).map(|(expected, found)| (found - expected).powi(2) / expected).sum();
        // Its mean is the degrees of freedom, and its variance twice that.
        let freedom = (rows - 1) as f64;
        assert!(statistic < freedom + 4.0 * (2.0 * freedom).sqrt() + 4.0, "{statistic} for {popularity:?}");
    }
}

fn lengths() {
    for (lengths, mean, deviation) in [
        (Lengths::Fixed(3.0), 3.0, 0.0),
        (Lengths::Fixed(4.2), 4.2, 0.4),
        (Lengths::Exponential(20.0), 20.0, 20.0),
        (Lengths::Normal { mean: 50.0, deviation: 8.0 }, 49.5, 8.0),
        (Lengths::Uniform { mean: 50.0, deviation: 8.0 }, 50.0, 8.0),
    ] {
        let mut rng = Rng::with_seed(2);
        let drawn: Vec<_> = (0..200_000).map(|_| lengths.draw(&mut rng) as f64).collect();
        let moment = |power| drawn.iter().map(|length| (length - mean).powi(power)).sum::<f64>() / drawn.len() as f64;
        assert_close(format!("{lengths:?}"), &[moment(1), moment(2).sqrt()], &[0.0, deviation], 0.0, 0.015 * deviation);
    }
}

fn batches() {
    let source = |rows| Source {
        bags: 5000,
        lengths: Lengths::Fixed(30.0),
        popularity: Popularity::new(rows, &[], 1.0, 0.5).unwrap(),
    };
    let [one, three] = [1, 3].map(|threads| {
        draw_from(&Context::cpu().with_threads(threads).unwrap(), &mut Rng::with_seed(3), &[0, 100].map(source))
    });
    assert_eq!((&one, one.1[5000], one.1[10_000]), (&three, 0, 150_000));
    assert_eq!(one.0.into_iter().collect::<std::collections::BTreeSet<_>>(), (0..100).collect());
}

fn fits() {
    for (rows, q, s) in [(5000, 2.75, 0.89), (1_000_000, 30.0, 1.2), (300_000, 5.0, 0.7)] {
        let hitters = [0.1, 0.05];
        let popularity = Popularity::new(rows, &hitters, q, s).unwrap();
        let mut rng = Rng::with_seed(4);
        let found = fit((0..500_000).map(|_| popularity.draw(&mut rng) as i64).collect()).unwrap();
        assert_close("hitters", &found.hitters[..2], &hitters, 0.03, 0.0);
        assert_close("s", &[found.s], &[s], 0.04, 0.0);
        // Only the ranks from 20 on tell anything about it.
        assert_close("20 + q", &[20.0 + found.q], &[20.0 + q], 0.3, 0.0);
    }
    let few = fit(vec![5, 1, 1, 2]).unwrap();
    assert_eq!((few.rows, &few.hitters[..]), (6, &[0.5, 0.25, 0.25][..]));
}

fn errors() {
    let invalid = ErrorKind::InvalidArgument;
    assert_error(Popularity::new(9, &[0.7, 0.7], 1.0, 1.0), invalid, &["`heavy_hitters`", "1.4"]);
    assert_error(Popularity::new(9, &[-0.1], 1.0, 1.0), invalid, &["`heavy_hitters`", "-0.1"]);
    assert_error(Popularity::new(9, &[], 0.0, 1.0), invalid, &["`zipf_q`"]);
    assert_error(Popularity::new(9, &[], 1.0, f64::NAN), invalid, &["`zipf_s`", "NaN"]);
    assert_error(fit(vec![]), invalid, &["empty"]);
    assert_error(fit(vec![3, -2]), invalid, &["-2"]);
}
