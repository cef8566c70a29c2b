//! One query over each sequence.

use crate::case::{Case, assert_matches};
use fbgemm_core::{Context, DType};
use fbgemm_hstu::Pool;
use fbgemm_testkit::{Suite, integers};

pub fn add(suite: &mut Suite) {
    suite.on_devices_sparingly("pooling_matches_reference", |context| {
        let case = |dtype, dim| {
            let plain = Case::new(dtype, dim, &[0, 1, 150, 0, 33]);
            Case { softmax: true, scale: 1.0, right: None, queries: Some(vec![1; 5]), ..plain }
        };
        check(context, &case(DType::F32, 128), true);
        check(context, &Case { value_dim: 256, gap: 8, ..case(DType::BF16, 24) }, false);
        check(context, &Case { gap: 1, ..case(DType::F16, 13) }, true);
        // A GPU cuts these into pieces.
        check(context, &Case { keys: vec![510, 1100, 0, 512, 513], ..case(DType::F16, 13) }, true);
    });
}

fn check(context: &Context, case: &Case, tied: bool) {
    let mut inputs = case.inputs();
    // Two tokens that no sequence uses, at each end.
    inputs.key_offsets.iter_mut().for_each(|offset| *offset += 2);
    for (rows, dim) in [(&mut inputs.keys, case.dim), (&mut inputs.values, case.value_dim)] {
        let unused = vec![f64::NAN; 2 * case.heads * dim];
        *rows = [&unused[..], rows, &unused].concat();
    }
    if tied {
        inputs.values = inputs.keys.clone();
    }
    let mut expected = case.expected(&inputs);
    let queries = case.spaced(context, &inputs.queries, case.dim);
    let keys = case.spaced(context, &inputs.keys, case.dim);
    let values = case.spaced(context, &inputs.values, case.value_dim);
    let output_gradient = case.spaced(context, &inputs.output_gradient, case.value_dim);
    let offsets = integers(context, DType::I32, &inputs.key_offsets);
    let pool = Pool::new(queries.view(), keys.view(), &offsets).alpha(case.alpha());
    let pool = if tied { pool } else { pool.values(values.view()) };

    let pooled = pool.run(context).unwrap();
    assert_matches(context, case, "output", pooled.output.view(), &expected.output);
    let gradients = pool.backward(context, &pooled, output_gradient.view()).unwrap();
    assert_matches(context, case, "dq", gradients.queries.view(), &expected.queries);
    assert_eq!(gradients.values.is_none(), tied);
    match &gradients.values {
        Some(found) => assert_matches(context, case, "dv", found.view(), &expected.values),
        None => expected.keys.iter_mut().zip(&expected.values).for_each(|(key, value)| key.add(*value, 1.0)),
    }
    assert_matches(context, case, "dk", gradients.keys.view(), &expected.keys);
}
