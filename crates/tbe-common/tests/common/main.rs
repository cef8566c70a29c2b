//! Tests of plans and of the in-place bounds check.

mod workload;

use fbgemm_core::{Context, DType, ErrorKind};
use fbgemm_tbe_common::{BoundsCheck, Plan, Pooling, bounds_check_indices};
use fbgemm_testkit::tbe::{Case, INDICES, Spec};
use fbgemm_testkit::{Suite, assert_error, combinations, integers, to_f64};

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles("tbe-common");
    suite.once("bad_plans_name_the_argument", bad_plans);
    suite.on_devices("bounds_check_repairs_in_place", repairs_in_place);
    workload::add(&mut suite);
    suite.run()
}

fn bad_plans() {
    let one = || Plan::builder().table(4, 8);
    for (builder, parts) in [
        (Plan::builder(), &["tbe_plan", "`tables`"][..]),
        (one().table(4, 0), &["`tables[1].dim`", "is 0"]),
        (one().table(usize::MAX, 2), &["`tables[1].rows`"]),
        (one().table(4, 4).pooling(Pooling::None), &["`tables[1].dim`", "one embedding dim", "is 4"]),
        (one().features([0, 1]), &["`features[1]`", "is 1"]),
        (one().features([]), &["`features`"]),
        (one().table_dtype(DType::I32), &["`table_dtype`", "is i32"]),
        (one().output_dtype(DType::F64), &["`output_dtype`", "is f64"]),
    ] {
        assert_error(builder.build(), ErrorKind::InvalidArgument, parts);
    }
}

fn repairs_in_place(context: &Context) {
    let modes = [BoundsCheck::Fatal, BoundsCheck::Warning, BoundsCheck::Ignore, BoundsCheck::None];
    for (seed, picks) in combinations(&[4, 3, 2, 2, 2]).into_iter().enumerate() {
        let mode = modes[picks[0]];
        let damage = picks[1];
        let index_dtypes = [INDICES[picks[3]], INDICES[picks[4]]];
        let mut case =
            Case::new(Spec { seed: seed as u64, variable: picks[2] == 1, index_dtypes, bags: 150, ..Spec::default() });
        if damage > 0 {
            case.corrupt(damage == 2);
        }
        let rows: Vec<_> = case.features.iter().map(|&t| case.plan.tables()[t].rows as i64).collect();
        let mut inputs = case.inputs(context);
        let rows = integers(context, DType::I64, &rows);
        let mut warning = integers(context, DType::I64, &[77]);
        let indices = inputs.indices.view_mut();
        let offsets = inputs.offsets.view_mut();
        let sizes = case.spec.variable.then_some(&case.sizes[..]);
        let result =
            bounds_check_indices(context, rows.view(), indices, offsets, sizes, mode, Some(warning.view_mut()));

        let (mut indices, mut offsets, count) = case.repaired();
        if mode == BoundsCheck::Fatal && damage > 0 {
            assert_error(result, ErrorKind::OutOfBounds, &["bounds_check_indices", "must be"]);
        } else {
            result.unwrap();
        }
        if matches!(mode, BoundsCheck::Fatal | BoundsCheck::None) {
            indices = case.indices;
            offsets = case.offsets;
        }
        let as_floats = |list: Vec<i64>| list.into_iter().map(|value| value as f64).collect::<Vec<_>>();
        assert_eq!(to_f64(context, &inputs.indices), as_floats(indices), "{picks:?}");
        assert_eq!(to_f64(context, &inputs.offsets), as_floats(offsets), "{picks:?}");
        assert_eq!(
            to_f64(context, &warning),
            [if mode == BoundsCheck::Warning { count as f64 } else { 77.0 }],
            "{picks:?}"
        );
    }
}
