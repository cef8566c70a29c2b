//! Values and gradients. On Hopper, tests named `portable_` take the portable kernel, as does the device `cuda-general`.

use crate::case::{Case, Scales};
use fbgemm_core::{Context, DType, Device};
use fbgemm_testkit::{Suite, floats, is_full, to_f64};

const SHORT: &[usize] = &[0, 1, 133, 0, 18];
/// Several tiles of every kernel.
const LONG: &[usize] = &[129, 0, 420, 1, 256, 63];

pub fn add(suite: &mut Suite) {
    for (score, softmax) in [("silu", false), ("softmax", true)] {
        let small = move || Case { softmax, ..Case::new(DType::F16, 8, SHORT) };
        suite.on_devices_sparingly(&format!("masks_with_{score}"), move |context| check_half(context, masks(small())));
        suite
            .on_devices_sparingly(&format!("extras_with_{score}"), move |context| check_half(context, extras(small())));
    }
    let shapes = [(DType::F32, 50, 19), (DType::BF16, 33, 256), (DType::F16, 200, 168), (DType::F32, 256, 256)];
    for (dtype, dim, value_dim) in shapes {
        suite.on_devices_sparingly(&format!("dims_{dim}_{value_dim}_in_{dtype}"), move |context| {
            let softmax = dtype == DType::F32;
            Case { value_dim, softmax, heads: 1, gap: dim % 4, ..Case::new(dtype, dim, &[35, 3]) }.check(context);
        });
    }
    add_long(suite, "long", false);
    add_long(suite, "portable", true);
    // The portable kernel gives a warp twice the rows where the sequences are long.
    for (dim, softmax) in [(64, false), (128, true)] {
        suite.on_real_gpus(&format!("portable_wide_tiles_{dim}"), move |context| {
            let plain = Case { softmax, portable: true, heads: 1, ..Case::new(DType::BF16, dim, &[905, 643]) };
            check_all(context, vec![with_every_rule(&plain), plain]);
        });
    }
    suite.on_devices_sparingly("empty_batches", |context| {
        for keys in [&[][..], &[0, 0]] {
            check_all(context, [0, 3].map(|margin| Case { margin, ..Case::new(DType::F16, 8, keys) }).into());
        }
    });
    suite.on_devices_sparingly("many_sequences", |context| {
        let keys: Vec<_> = (0..1100).map(|at| if at % 40 == 0 { at % 23 } else { 0 }).collect();
        Case { heads: 1, ..Case::new(DType::F16, 8, &keys) }.check(context);
    });
    suite.on_devices_sparingly("gradients_fill_columns_of_one_matrix", gradients_fill_columns_of_one_matrix);
    suite.on_hardware("every_run_gives_the_same_bits", every_run_gives_the_same_bits);
}

fn add_long(suite: &mut Suite, prefix: &str, portable: bool) {
    for (score, softmax) in [("silu", false), ("softmax", true)] {
        let case = move || Case { softmax, portable, ..Case::new(DType::BF16, 64, LONG) };
        suite.on_real_gpus(&format!("{prefix}_masks_with_{score}"), move |context| check_all(context, masks(case())));
        suite.on_real_gpus(&format!("{prefix}_extras_with_{score}"), move |context| check_all(context, extras(case())));
    }
    let shapes = [(DType::F16, 32, 32), (DType::BF16, 128, 128), (DType::F16, 96, 64), (DType::BF16, 256, 256)];
    for (dtype, dim, value_dim) in shapes {
        suite.on_real_gpus(&format!("{prefix}_dims_{dim}_{value_dim}_in_{dtype}"), move |context| {
            let plain = Case { value_dim, portable, gap: 8, ..Case::new(dtype, dim, LONG) };
            check_all(context, vec![with_every_rule(&plain), plain]);
        });
    }
}

fn check_all(context: &Context, cases: Vec<Case>) {
    cases.iter().for_each(|case| case.check(context));
}

/// The emulator is slow, so off the CPU the two scores share the cases, unless the run is a full one.
fn check_half(context: &Context, cases: Vec<Case>) {
    let is_shared = context.device() != Device::Cpu && !is_full();
    for (at, case) in cases.iter().enumerate() {
        if !is_shared || case.query_scales.is_some() || (at % 2 == 1) == case.softmax {
            case.check(context);
        }
    }
}

fn share_of_each(case: &Case, divisor: usize) -> Option<Vec<i64>> {
    Some(case.keys.iter().map(|length| length.div_ceil(divisor).min(length / 2) as i64).collect())
}

fn fewer_queries(case: &Case) -> Option<Vec<usize>> {
    Some(case.keys.iter().map(|length| (length * 3).div_ceil(5)).collect())
}

fn with_every_rule(case: &Case) -> Case {
    let (contexts, targets) = (share_of_each(case, 9), share_of_each(case, 4));
    Case { contexts, targets, group: 3, left: Some(case.longest() / 5), full: 7, ..case.clone() }
}

fn masks(causal: Case) -> Vec<Case> {
    let base = || causal.clone();
    let wide = causal.longest() / 2;
    let more_queries = Some(causal.keys.iter().rev().copied().collect());
    vec![
        base(),
        Case { right: None, ..base() },
        Case { left: Some(wide), right: Some(5), ..base() },
        Case { left: Some(0), right: None, margin: 3, ..base() },
        Case { contexts: share_of_each(&causal, 2), ..base() },
        Case { targets: share_of_each(&causal, 2), gap: 8, ..base() },
        Case { targets: Some(causal.keys.iter().map(|&length| length as i64).collect()), group: wide, ..base() },
        Case { context_count: 3, targets: share_of_each(&causal, 9), left: Some(11), ..base() },
        Case { left: Some(4), full: wide, ..base() },
        with_every_rule(&causal),
        Case { queries: fewer_queries(&causal), margin: 2, slack: 5, ..with_every_rule(&causal) },
        Case { queries: fewer_queries(&causal), left: Some(20), right: Some(wide), ..base() },
        Case { queries: more_queries.clone(), right: None, ..base() },
        Case { queries: more_queries, ..base() },
    ]
}

fn extras(causal: Case) -> Vec<Case> {
    let base = || causal.clone();
    let delta = || Case { queries: fewer_queries(&causal), ..with_every_rule(&causal) };
    let mut cases = vec![
        Case { interval_heads: 1, right: None, ..base() },
        Case { interval_heads: 2, slack: 1, ..delta() },
        Case { bias_heads: 2, right: None, ..base() },
        Case { bias_heads: 1, ..delta() },
        Case { page_size: 32, targets: share_of_each(&causal, 4), queries: fewer_queries(&causal), ..base() },
        Case { page_size: 64, margin: 1, slack: 2, ..delta() },
        Case { page_size: 5, ..base() },
    ];
    if !causal.softmax {
        cases.extend([Scales::One, Scales::Each].map(|scales| Case { query_scales: Some(scales), ..delta() }));
    }
    cases
}

fn gradients_fill_columns_of_one_matrix(context: &Context) {
    let case = Case { margin: 1, ..Case::new(DType::F16, 8, &[20, 3]) };
    let inputs = case.inputs();
    case.with_attention(context, &inputs, |attention, output_gradient| {
        let attended = attention.run(context).unwrap();
        let apart = attention.backward(context, &attended, output_gradient).unwrap();
        let shape = [inputs.query_tokens, 56];
        let mut matrix = floats(context, case.dtype, &vec![7.0; shape[0] * shape[1]]);
        let mut fill = |columns| {
            let matrix = matrix.view_mut().reshape(&shape).unwrap();
            attention.backward_into(context, &attended, output_gradient, matrix, columns)
        };
        assert!(fill([24, 40, 0]).unwrap().is_none());
        assert!(fill([24, 39, 0]).unwrap_err().to_string().contains("`dq` overlaps `dk`"));
        assert!(fill([24, 41, 0]).is_err());
        let columns =
            |first, count| to_f64(context, matrix.view().reshape(&shape).unwrap().narrow(1, first, count).unwrap());
        assert_eq!(columns(24, 16), to_f64(context, &apart.queries));
        assert_eq!(columns(40, 16), to_f64(context, &apart.keys));
        assert_eq!(columns(0, 16), to_f64(context, &apart.values));
        assert_eq!(columns(16, 8), vec![7.0; 8 * shape[0]]);
    });
}

fn every_run_gives_the_same_bits(context: &Context) {
    let case = Case::new(DType::BF16, 64, &[300, 131, 300, 290]);
    let inputs = case.inputs();
    let run = |threads| {
        let context = &context.clone().with_threads(threads).unwrap();
        case.with_attention(context, &inputs, |attention, output_gradient| {
            let attended = attention.run(context).unwrap();
            let gradients = attention.backward(context, &attended, output_gradient).unwrap();
            [attended.output, gradients.queries, gradients.keys, gradients.values]
                .map(|result| to_f64(context, &result))
        })
    };
    assert!(run(1) == run(3));
}
