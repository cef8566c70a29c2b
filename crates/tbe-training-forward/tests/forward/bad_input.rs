use crate::results::assert_output;
use fbgemm_core::{Context, DType, Device, ErrorKind};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan};
use fbgemm_tbe_training_forward::{Options, lookup};
use fbgemm_testkit::tbe::{Case, INDICES, POOLINGS, Spec};
use fbgemm_testkit::{Suite, assert_error, combinations, floats, integers, to_f64};

pub fn add(suite: &mut Suite) {
    suite.on_devices("bad_values_are_read_as_repaired", repaired_values);
    suite.on_devices("faults_name_the_value", |context| {
        let plan = Plan::builder().table(6, 1).table(0, 1).bounds_check(BoundsCheck::Fatal).build().unwrap();
        let tables = floats(context, DType::F32, &[1.0; 6]);
        let run = |indices: &[i64], offsets: &[i64]| {
            let indices = integers(context, DType::I64, indices);
            let offsets = integers(context, DType::I32, offsets);
            lookup(context, &plan, &tables, &Batch::new(&indices, &offsets), Options::new())
        };
        let fault = |indices, offsets, parts| assert_error(run(indices, offsets), ErrorKind::OutOfBounds, parts);
        fault(&[1, 6], &[0, 2, 2], &["tbe_forward", "`indices[1]`", "6 rows of feature 0", "is 6"]);
        fault(&[1, 0], &[0, 1, 2], &["`indices[1]`", "0 rows of feature 1", "is 0"]);
        fault(&[1, 2], &[0, 2, 3], &["`offsets[2]` must be 2", "is 3"]);
        fault(&[1, 2], &[0], &["`offsets[0]` must be 2", "is 0"]);
        assert_eq!(to_f64(context, &run(&[1, -1], &[0, 1, 2]).unwrap()), [1.0, 0.0]);
    });
    suite.on_gpus("faults_wait_for_a_later_call", |strict| {
        let context = &strict.clone().with_strict(false);
        let mut case = Case::new(Spec::default());
        let tables = floats(context, DType::F32, &case.tables);
        let good = case.inputs(context);
        case.corrupt(false);
        let run = |inputs: &fbgemm_testkit::tbe::Inputs| {
            lookup(context, &case.plan, &tables, &inputs.batch(), Options::new())
        };
        let bad = case.inputs(context);
        assert_output(context, &case, &run(&bad).unwrap());
        assert_error(run(&good), ErrorKind::OutOfBounds, &["tbe_forward"]);
        run(&good).and_then(|_| context.check()).unwrap();
        assert_error(run(&bad).and_then(|_| context.check()), ErrorKind::OutOfBounds, &["tbe_forward"]);
    });
    suite.on_devices("bad_arguments_are_named", bad_arguments);
}

fn repaired_values(context: &Context) {
    let modes = [BoundsCheck::Fatal, BoundsCheck::Warning, BoundsCheck::Ignore, BoundsCheck::None];
    for (seed, picks) in combinations(&[4, 3, 2, 2, 2, 2]).into_iter().enumerate() {
        let bounds_check = modes[picks[0]];
        let pooling = POOLINGS[picks[1]];
        let index_dtypes = [INDICES[picks[3]], INDICES[picks[4]]];
        let seed = seed as u64;
        let dims = vec![6, 6];
        let variable = picks[2] == 1;
        let mut case =
            Case::new(Spec { seed, bounds_check, pooling, index_dtypes, variable, dims, bags: 150, ..Spec::default() });
        case.corrupt(picks[5] == 1);
        let tables = floats(context, DType::F32, &case.tables);
        let inputs = case.inputs(context);
        let before = [to_f64(context, &inputs.indices), to_f64(context, &inputs.offsets)];
        let mut warning = integers(context, DType::I64, &[77]);
        let result = lookup(context, &case.plan, &tables, &inputs.batch(), Options::new().with_warning(&mut warning));
        match bounds_check {
            BoundsCheck::Fatal => assert_error(result, ErrorKind::OutOfBounds, &["tbe_forward"]),
            _ => assert_output(context, &case, &result.unwrap()),
        }
        let count = if bounds_check == BoundsCheck::Warning { case.repaired().2 } else { 77 };
        assert_eq!(to_f64(context, &warning), [count as f64], "{:?}", case.spec);
        assert_eq!([to_f64(context, &inputs.indices), to_f64(context, &inputs.offsets)], before, "inputs were written");
    }
}

fn bad_arguments(context: &Context) {
    let plan = Plan::builder().table(3, 2).features([0, 0]).build().unwrap();
    let zeros = |dtype, shape: &[usize]| context.zeros(dtype, shape).unwrap();
    let tables = zeros(DType::F32, &[6]);
    let indices = zeros(DType::I64, &[4]);
    let offsets = zeros(DType::I64, &[3]);
    let float = zeros(DType::F32, &[3]);
    let square = zeros(DType::I64, &[2, 2]);
    let even = zeros(DType::I64, &[4]);
    let none = zeros(DType::I64, &[0]);
    let good = Batch::new(&indices, &offsets);
    let refused = |tables, batch: Batch<'_>, parts: &[&str]| {
        assert_error(
            lookup(context, &plan, tables, &batch, Options::new()),
            ErrorKind::InvalidArgument,
            &[parts, &["tbe_forward"]].concat(),
        );
    };
    refused(&float, good, &["`weights`", "6 elements", "[3]"]);
    refused(&indices, good, &["`weights`", "f32", "is i64"]);
    refused(&tables, Batch::new(&float, &offsets), &["`indices`", "i32 or i64", "is f32"]);
    refused(&tables, Batch::new(&square, &offsets), &["`indices`", "one-dimensional", "[2, 2]"]);
    refused(&tables, Batch::new(&indices, &float), &["`offsets`", "is f32"]);
    refused(&tables, Batch::new(&indices, &even), &["`offsets`", "2 features", "is 4 long"]);
    refused(&tables, Batch::new(&indices, &none), &["`offsets`", "is 0 long"]);
    refused(&tables, good.with_weights(&float), &["`per_sample_weights`", "4 elements", "[3]"]);
    refused(&tables, good.with_batch_sizes(&[1, 1, 0]), &["`batch_sizes`", "3 sizes"]);
    refused(&tables, good.with_batch_sizes(&[usize::MAX, 3]), &["`offsets`", "sum of the batch sizes"]);
    if context.device() != Device::Cpu {
        refused(&tables, Batch::new(&[0i64; 4], &offsets), &["`indices`", "is on cpu"]);
    }
}
