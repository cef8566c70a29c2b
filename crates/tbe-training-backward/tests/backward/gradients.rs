use fbgemm_core::{Context, DType, Tensor};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Saved};
use fbgemm_tbe_training_backward::{WeightsOptions, dense_gradient, sample_weights_gradient, sparse_gradient};
use fbgemm_tbe_training_forward::{Options, forward};
use fbgemm_testkit::tbe::{Case, FLOATS, Spec};
use fbgemm_testkit::{Suite, assert_close, combinations, floats, to_f64, unit};
use std::collections::BTreeMap;

fn gradient(context: &Context, case: &mut Case) -> (Vec<f64>, Tensor) {
    let shape = case.output_shape();
    let dtype = case.spec.output_dtype;
    let values = case.random(shape.iter().product(), dtype);
    let tensor = context.copy(floats(context, dtype, &values).view().reshape(&shape).unwrap()).unwrap();
    (values, tensor)
}

/// What was saved, a gradient for it, and the sums of the touched rows.
fn prepare(context: &Context, case: &mut Case) -> (Saved<'static>, Tensor, BTreeMap<(usize, usize), Vec<f64>>) {
    let tables = floats(context, case.spec.table_dtype, &case.tables);
    let (_, saved) = forward(context, &case.plan, &tables, &case.inputs(context).batch(), Options::new()).unwrap();
    let (values, tensor) = gradient(context, case);
    let mut sums = BTreeMap::new();
    case.add_row_gradients(&values, &mut sums);
    (saved, tensor, sums)
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("sample_weight_gradients_match_reference", |context| {
        for (seed, picks) in combinations(&Spec::CHOICES).iter().enumerate() {
            let mut case = Case::new(Spec { bounds_check: BoundsCheck::Ignore, bags: 12, ..Spec::pick(seed, picks) });
            if seed % 3 == 0 && case.indices.len() > 8 && case.offsets.len() > 8 {
                case.corrupt(true);
            }
            let tables = floats(context, case.spec.table_dtype, &case.tables);
            let (values, tensor) = gradient(context, &mut case);
            let limit = (seed % 4 == 0).then_some(0.5);
            let options = WeightsOptions::new().with_max_gradient(limit);
            let found =
                sample_weights_gradient(context, &case.plan, &tables, &case.inputs(context).batch(), &tensor, options)
                    .unwrap();
            let clipped: Vec<_> =
                values.iter().map(|value| if limit.is_some() { value.clamp(-0.5, 0.5) } else { *value }).collect();
            assert_close(
                format_args!("{:?}", case.spec),
                &to_f64(context, &found),
                &case.weight_gradients(&clipped),
                1e-5,
                5e-5,
            );
        }
    });
    suite.on_devices("unwanted_features_get_no_weight_gradient", |context| {
        let mut case = Case::new(Spec::default());
        let tables = floats(context, DType::F32, &case.tables);
        let (values, tensor) = gradient(context, &mut case);
        let wanted = context.copy(&[1i32, 0, 1]).unwrap();
        let inputs = case.inputs(context);
        let mut expected = case.weight_gradients(&values);
        let found = sample_weights_gradient(
            context,
            &case.plan,
            &tables,
            &inputs.batch(),
            &tensor,
            WeightsOptions::new().with_features(&wanted),
        );
        expected[case.offsets[case.sizes[0]] as usize..case.offsets[2 * case.sizes[0]] as usize].fill(0.0);
        assert_close("gradient", &to_f64(context, &found.unwrap()), &expected, 1e-5, 1e-5);
    });
    suite.on_devices("clipping_matches_reference", |context| {
        // With one lookup per row, the rows' gradients are the clipped gradient itself.
        let plan = Plan::builder().table(1, 7).build().unwrap();
        let values = [-3.0, -0.5, 0.25, 0.75, f64::INFINITY, f64::NAN, -1e4];
        let indices = context.copy(&[0i32]).unwrap();
        let offsets = context.copy(&[0i32, 1]).unwrap();
        let table = floats(context, DType::F32, &[0.0; 7]);
        let batch = Batch::new(&indices, &offsets);
        let (_, saved) = forward(context, &plan, &table, &batch, Options::new()).unwrap();
        for dtype in FLOATS {
            let gradient = floats(context, dtype, &values);
            let clipped = sparse_gradient(context, &plan, &saved, gradient.view().reshape(&[1, 7]).unwrap(), Some(0.5))
                .unwrap()
                .values;
            assert_eq!(
                format!("{:?}", to_f64(context, &clipped)),
                format!("{:?}", values.map(|value| value.clamp(-0.5, 0.5)))
            );
        }
    });
    suite.on_devices("dense_gradients_match_reference", |context| {
        for (table_dtype, dims) in [(DType::F32, vec![8, 132]), (DType::F16, vec![3, 10])] {
            let mut case = Case::new(Spec { table_dtype, dims, weighted: true, ..Spec::default() });
            let (saved, tensor, sums) = prepare(context, &mut case);
            let mut expected = vec![0.0; case.tables.len()];
            sums.iter().for_each(|(&(_, element), sum)| expected[element..][..sum.len()].copy_from_slice(sum));
            let found = dense_gradient(context, &case.plan, &saved, &tensor).unwrap();
            assert_close("gradient", &to_f64(context, &found), &expected, unit(table_dtype), 2e-5);
        }
    });
    suite.on_devices("sparse_gradients_match_reference", |context| {
        for (table_dtype, bags) in [(DType::F32, 200), (DType::BF16, 10), (DType::F32, 0)] {
            let mut case = Case::new(Spec { table_dtype, bags, dims: vec![6; 3], ..Spec::default() });
            let (saved, tensor, sums) = prepare(context, &mut case);
            let fbgemm_tbe_training_backward::SparseGradient { rows, values, .. } =
                sparse_gradient(context, &case.plan, &saved, &tensor, None).unwrap();
            assert_eq!(to_f64(context, &rows), sums.keys().map(|&(key, _)| key as f64).collect::<Vec<_>>());
            assert_eq!(values.shape(), [sums.len(), 6]);
            assert_close(
                "values",
                &to_f64(context, &values),
                &sums.into_values().flatten().collect::<Vec<_>>(),
                unit(table_dtype) + 1e-5,
                1e-4,
            );
        }
    });
}
