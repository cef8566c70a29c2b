use fbgemm_core::{Context, DType, Tensor, View};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Pooling, Rows};
use fbgemm_tbe_training_forward::{Options, lookup};
use fbgemm_testkit::tbe::{Case, POOLINGS, Spec};
use fbgemm_testkit::{Suite, combinations, floats, integers, spread, to_f64};

#[track_caller]
pub fn assert_output(context: &Context, case: &Case, output: &Tensor) {
    assert_eq!((output.shape(), output.dtype()), (&case.output_shape()[..], case.spec.output_dtype));
    case.assert_output(&to_f64(context, output));
}

fn check(context: &Context, case: &Case) {
    let tables = floats(context, case.spec.table_dtype, &case.tables);
    assert_output(
        context,
        case,
        &lookup(context, &case.plan, &tables, &case.inputs(context).batch(), Options::new()).unwrap(),
    );
}

fn weighted_halves() -> Spec {
    Spec { table_dtype: DType::F16, weighted: true, bags: 6, ..Spec::default() }
}

/// A case in which every third bag is 41 times as long.
fn with_long_bags(spec: Spec) -> Case {
    let mut case = Case::new(spec);
    let mut indices = Vec::new();
    let mut offsets = vec![0];
    for (bag, bounds) in case.offsets.windows(2).enumerate() {
        let own = &case.indices[bounds[0] as usize..bounds[1] as usize];
        indices.extend(own.repeat(if bag % 3 == 0 { 41 } else { 1 }));
        offsets.push(indices.len() as i64);
    }
    case.weights = Some(case.random(indices.len(), DType::F32));
    Case { indices, offsets, ..case }
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("lookup_matches_reference", |context| {
        for (seed, picks) in combinations(&Spec::CHOICES).iter().enumerate() {
            check(context, &Case::new(Spec::pick(seed, picks)));
        }
    });
    suite.on_devices("lookup_splits_long_bags", |context| {
        for (seed, pooling, variable) in [(1, Pooling::Sum, false), (2, Pooling::Mean, true)] {
            let dims = vec![3, 24, 100, 264];
            check(context, &with_long_bags(Spec { seed, pooling, variable, dims, ..weighted_halves() }));
        }
    });
    // Tiers lay tables out differently, and that decides how wide a load can be.
    suite.on_devices("bits_do_not_depend_on_where_a_table_starts", |context| {
        let case = with_long_bags(Spec { dims: vec![3, 24, 272], ..weighted_halves() });
        let outputs = [0, 1].map(|more_rows| {
            let rows = case.plan.tables().iter().zip([more_rows, 0, 0]).map(|(table, more)| table.rows + more);
            let plan = case.plan.with_rows(rows).build().unwrap();
            let (first, others) = case.tables.split_at(case.plan.element_range(1).unwrap().start);
            let tables = floats(context, DType::F16, &[first, &vec![0.0; 3 * more_rows], others].concat());
            to_f64(context, &lookup(context, &plan, &tables, &case.inputs(context).batch(), Options::new()).unwrap())
        });
        assert_eq!(outputs[0], outputs[1]);
    });
    // On a GPU these take a variant of their own, which must not rely on the bags being as even as they look.
    suite.on_devices("lookup_handles_bags_of_one_length", |context| {
        let mut case = Case::new(Spec { dims: vec![8], bounds_check: BoundsCheck::Ignore, ..Spec::default() });
        case.sizes = vec![2001; 2];
        case.indices = (0..4002 * 16).map(|_| case.rng.i64(-1..40)).collect();
        case.offsets = (0..=4002).map(|bag| 16 * bag).collect();
        check(context, &case);
        case.offsets[1990..2010].fill(16 * 2000);
        check(context, &case);
        case.corrupt(true);
        check(context, &case);
    });
    // A GPU searches the segments in several rounds, and a block of narrow rows takes several runs.
    suite.on_devices("lookup_handles_many_features_and_empty_bags", |context| {
        check(context, &Case::new(Spec { dims: vec![4; 70], bags: 3, variable: true, ..Spec::default() }));
        let mut case = Case::new(Spec { dims: vec![4, 4], bags: 3000, ..Spec::default() });
        case.indices.truncate(3);
        case.offsets.iter_mut().for_each(|offset| *offset = 3.min(*offset));
        check(context, &case);
    });
    // Enough bags for a group of lanes to take several, and for the CPU to cut a feature into spans.
    suite.on_devices("lookup_handles_many_bags", |context| {
        for (seed, variable) in [(1, false), (2, true)] {
            check(
                context,
                &Case::new(Spec {
                    seed,
                    variable,
                    bags: 2500,
                    dims: vec![8, 4, 20],
                    pooling: Pooling::Mean,
                    ..Spec::default()
                }),
            );
        }
    });
    suite.on_real_gpus("lookup_fills_the_gpu", |context| {
        check(context, &Case::new(Spec { bags: 40_000, dims: vec![128, 64, 128], weighted: true, ..Spec::default() }));
    });
    suite.on_devices("lookup_handles_every_width", |context| {
        let dims = (1..=40).chain([127, 129, 255, 257, 4100]).collect();
        check(context, &Case::new(Spec { dims, bags: 4, table_dtype: DType::F16, ..Spec::default() }));
    });
    suite.on_devices("lookup_of_nothing_is_well_shaped", |context| {
        for (pooling, bags) in POOLINGS.into_iter().flat_map(|pooling| [(pooling, 0), (pooling, 5)]) {
            let mut case = Case::new(Spec { pooling, bags, dims: vec![5, 5], ..Spec::default() });
            case.indices.clear();
            case.offsets.fill(0);
            check(context, &case);
        }
    });
    suite.on_devices("lookup_follows_strides_and_misalignment", |context| {
        let case = Case::new(Spec { weighted: true, dims: vec![8, 128], ..Spec::default() });
        let twice = |list: &[i64]| {
            integers(context, DType::I64, &list.iter().flat_map(|&value| [-7, value]).collect::<Vec<_>>())
        };
        let weights: Vec<_> = case.weights.iter().flatten().flat_map(|&weight| [weight, 9.0, 9.0]).collect();
        let indices = twice(&case.indices);
        let offsets = twice(&case.offsets);
        let weights = floats(context, DType::F32, &weights);
        let batch = Batch::new(spread(&indices, 1, 2), spread(&offsets, 1, 2)).with_weights(spread(&weights, 0, 3));
        let tables = floats(context, DType::F32, &[&[9.0], &case.tables[..]].concat());
        assert_output(
            context,
            &case,
            &lookup(context, &case.plan, spread(&tables, 1, 1), &batch, Options::new()).unwrap(),
        );
    });
    suite.on_devices("lookup_reaches_rows_by_address", |context| {
        for pooling in [Pooling::Sum, Pooling::None] {
            let case = Case::new(Spec { pooling, dims: vec![12, 12], ..Spec::default() });
            // A copy of each lookup's row, in reverse order.
            let count = case.indices.len();
            let mut copies = vec![f64::NAN; 12 * case.indices.len()];
            for used in case.uses() {
                copies[12 * (count - 1 - used.position)..][..12].copy_from_slice(&case.tables[used.element..][..12]);
            }
            let copies = floats(context, DType::F32, &copies);
            let addresses: Vec<_> =
                (0..count).rev().map(|slot| (copies.data::<u8>().expose_provenance() + 48 * slot) as i64).collect();
            let addresses = integers(context, DType::I64, &addresses);
            // SAFETY: each address is that of a copy of the lookup's row.
            let rows = unsafe { Rows::addressed(addresses.view(), false) };
            assert_output(
                context,
                &case,
                &lookup(context, &case.plan, rows, &case.inputs(context).batch(), Options::new()).unwrap(),
            );
        }
    });
    suite.on_devices("outputs_round_to_nearest_even_and_keep_special_values", |context| {
        let values = [
            1.0 + 2f32.powi(-11),
            1.0 + 3.0 * 2f32.powi(-11),
            1.0 + 2f32.powi(-8),
            1.0 + 3.0 * 2f32.powi(-8),
            7e4,
            1e-7,
            f32::INFINITY,
            f32::NAN,
            -3.3,
        ];
        let table = context.copy(&values).unwrap();
        let indices = context.copy(&[0i64]).unwrap();
        let offsets = context.copy(&[0i64, 1]).unwrap();
        for dtype in [DType::F16, DType::BF16] {
            let plan = Plan::builder().table(1, values.len()).output_dtype(dtype).build().unwrap();
            let output =
                lookup(context, &plan, View::from(&table), &Batch::new(&indices, &offsets), Options::new()).unwrap();
            let expected = values.map(|value| fbgemm_testkit::rounded(dtype, value.into()));
            assert_eq!(format!("{:?}", to_f64(context, &output)), format!("{expected:?}"));
        }
    });
}
