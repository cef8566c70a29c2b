//! Tables of 8 bits, and optimizer state of BF16.

use crate::trainer::{RATE, Trainer};
use crate::updates::{ALGORITHMS, optimizer, optimizers_with_options, train, with};
use fbgemm_core::{Context, DType, ErrorKind};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Pooling};
use fbgemm_tbe_training_backward::{Algorithm::*, *};
use fbgemm_testkit::tables::{decode_tables, encode_tables};
use fbgemm_testkit::tbe::{BYTES, Case, FLOATS, POOLINGS, Spec, WIDTHS};
use fbgemm_testkit::{Suite, assert_close, assert_error, floats, from_bytes, integers, is_full, rounded, to_f64};
use std::collections::BTreeMap;

/// Makes each momentum slot BF16 that the optimizer has and that has its bit in `slots`.
fn narrowed(mut optimizer: Optimizer, slots: usize) -> Optimizer {
    if slots & 1 != 0 && optimizer.extent(Slot::Momentum1).is_some() {
        optimizer.momentum1_dtype = DType::BF16;
    }
    if slots & 2 != 0 && optimizer.extent(Slot::Momentum2).is_some() {
        optimizer.momentum2_dtype = DType::BF16;
    }
    optimizer
}

pub fn add(suite: &mut Suite) {
    suite.on_devices_sparingly("narrow_rows_and_state_match_reference", |context| {
        let types = [DType::F8E4M3, DType::U8, DType::F32, DType::F16];
        let choices = [ALGORITHMS.len(), WIDTHS.len(), types.len(), 4, FLOATS.len(), POOLINGS.len(), 2, 2, 2];
        for (seed, picks) in fbgemm_codegen::pairwise(&choices).iter().enumerate() {
            let batch = [picks[1], 0, picks[4], picks[5], picks[6], picks[7], seed % 2, seed / 2 % 2];
            let spec = Spec { bags: 6, table_dtype: types[picks[2]], ..Spec::pick(seed, &batch) };
            let optimizer = with(optimizer(ALGORITHMS[picks[0]]), |o| o.stochastic_rounding = picks[8] == 1);
            train(context, spec, narrowed(optimizer, picks[3]), 2);
        }
    });
    suite.on_devices_sparingly("narrow_rows_take_every_option", |context| {
        for (i, optimizer) in optimizers_with_options().into_iter().enumerate() {
            for table_dtype in BYTES {
                let dims = if optimizer.averages() { vec![1, 5, 16, 270] } else { vec![5, 16] };
                let spec = Spec { seed: i as u64, dims, table_dtype, bags: 6, ..Spec::default() };
                train(context, spec, narrowed(optimizer, i % 2), 4);
            }
        }
    });
    // These hold rows in registers, which the general kernel does not.
    suite.on_gpus("narrow_rows_match_reference_in_specialised_kernels", |context| {
        let mut kinds = vec![
            (DType::F8E4M3, vec![128, 128], optimizer(RowwiseAdagrad)),
            (DType::U8, vec![128, 8, 20], narrowed(optimizer(PartialRowwiseAdam), 3)),
        ];
        if is_full() {
            kinds.push((DType::F8E4M3, vec![64, 8, 20, 1024], narrowed(optimizer(Adam), 1)));
            kinds.push((DType::U8, vec![7, 130, 600], optimizer(Lamb)));
            kinds.push((DType::F32, vec![16, 16], narrowed(optimizer(RowwiseAdagrad), 1)));
        }
        for (table_dtype, dims, optimizer) in kinds {
            train(context, Spec { table_dtype, dims, bags: 60, ..Spec::default() }, optimizer, 2);
        }
    });
    suite.on_devices_sparingly("narrow_rows_survive_bad_batches_and_hot_rows", |context| {
        for (table_dtype, pooling) in BYTES.into_iter().zip([Pooling::Mean, Pooling::None]) {
            let bounds_check = BoundsCheck::Ignore;
            let spec = Spec { table_dtype, pooling, bounds_check, dims: vec![64, 64], bags: 300, ..Spec::default() };
            let mut case = Case::new(spec);
            case.corrupt(true);
            Trainer::for_case(context, &case, optimizer(RowwiseAdagrad)).checked_step(&mut case);
        }
    });
    suite.on_devices_sparingly("narrow_rows_give_gradients_of_f32", gradients);
    suite.on_devices_sparingly("narrow_rows_without_a_finite_gradient_stay", skipped_rows);
    suite.on_devices_sparingly("fp8_has_every_code_and_rounds_to_nearest", fp8_codes);
    suite.on_devices_sparingly("small_updates_of_narrow_rows_survive_on_average", small_updates);
    suite.on_devices_sparingly("a_slow_second_moment_of_bf16_decays", slow_moment);
    suite.once("settings_of_other_optimizers_are_refused", || {
        let refused = |optimizer: Optimizer, parts| assert_error(optimizer.check(), ErrorKind::InvalidArgument, parts);
        refused(with(optimizer(Sgd), |o| o.momentum1_dtype = DType::BF16), &["`momentum1_dtype`", "Sgd"]);
        refused(with(optimizer(Adam), |o| o.momentum2_dtype = DType::F16), &["`momentum2_dtype`", "f16"]);
        refused(with(optimizer(Adam), |o| o.ensemble = Some(Ensemble::default())), &["`ensemble`", "Adam"]);
        refused(with(optimizer(Adam), |o| o.rmsprop = Some(Rmsprop::default())), &["`rmsprop`", "Adam"]);
        let never = Some(with(Ensemble::default(), |e| e.swap_interval = 0));
        refused(with(optimizer(RowwiseAdagrad), |o| o.ensemble = never), &["`ensemble.swap_interval`", "0"]);
    });
}

fn gradients(context: &Context) {
    for table_dtype in BYTES {
        let mut case = Case::new(Spec { table_dtype, dims: vec![37; 3], weighted: true, ..Spec::default() });
        let mut trainer = Trainer::for_case(context, &case, optimizer(Sgd));
        let inputs = case.inputs(context);
        let (output, saved) = trainer.forward(&case.plan, &inputs.batch()).unwrap();
        let gradient = case.random(output.view().len(), DType::F32);
        let on_device = floats(context, DType::F32, &gradient);
        let on_device = on_device.view().reshape(output.shape()).unwrap();

        let options = WeightsOptions::new();
        let found = sample_weights_gradient(context, &case.plan, &trainer.tables, &inputs.batch(), on_device, options);
        assert_close("weights", &to_f64(context, &found.unwrap()), &case.weight_gradients(&gradient), 1e-5, 2e-5);

        let mut sums = BTreeMap::new();
        case.add_row_gradients(&gradient, &mut sums);
        let mut dense = vec![0.0; case.tables.len()];
        for (&(_, start), sum) in &sums {
            dense[start..][..sum.len()].copy_from_slice(sum);
        }
        let found = dense_gradient(context, &case.plan, &saved, on_device).unwrap();
        assert_close("dense", &to_f64(context, &found), &dense, 1e-5, 2e-5);
        let found = sparse_gradient(context, &case.plan, &saved, on_device, None).unwrap().values;
        assert_close("sparse", &to_f64(context, &found), &sums.into_values().flatten().collect::<Vec<_>>(), 1e-5, 2e-5);
    }
}

/// Looks each row of an unpooled table up once, and updates it. Returns the output.
fn step_on_all_rows(trainer: &mut Trainer<'_>, plan: &Plan, gradient: &[f64]) -> Vec<f64> {
    let context = trainer.context;
    let indices = integers(context, DType::I64, &Vec::from_iter(0..plan.rows() as i64));
    let offsets = integers(context, DType::I64, &[0, plan.rows() as i64]);
    let (output, saved) = trainer.forward(plan, &Batch::new(&indices, &offsets)).unwrap();
    let gradient = floats(context, DType::F32, gradient);
    trainer.backward(plan, &saved, gradient.view().reshape(output.shape()).unwrap()).unwrap();
    to_f64(context, &output)
}

fn unpooled(dtype: DType, rows: usize, dim: usize) -> Plan {
    Plan::builder().table(rows, dim).table_dtype(dtype).pooling(Pooling::None).build().unwrap()
}

fn skipped_rows(context: &Context) {
    for dtype in BYTES {
        let plan = unpooled(dtype, 3, 2);
        let tables = encode_tables(context, &plan, &[0.3, 0.7, -0.3, 0.9, 0.1, 0.2]);
        let mut trainer = Trainer::new(context, &plan, narrowed(optimizer(Adam), 3), tables);
        let before = trainer.values();
        step_on_all_rows(&mut trainer, &plan, &[1.0, 1.0, 1.0, f64::NAN, 1.0, 1.0]);
        let after = trainer.values();
        assert_eq!(after.tables[2..4], before.tables[2..4]);
        assert_eq!(
            after.slots[0].iter().map(|&moment| moment != 0.0).collect::<Vec<_>>(),
            [true, true, false, false, true, true]
        );
        assert!(after.tables[4] < before.tables[4]);
    }
}

fn fp8_codes(context: &Context) {
    let same = |a: &[f64], b: &[f64]| a.iter().zip(b).all(|(a, b)| a == b || (a.is_nan() && b.is_nan()));
    let codes = Vec::from_iter(0..=255);
    let plan = unpooled(DType::F8E4M3, 4, 64);
    let mut trainer = Trainer::new(context, &plan, optimizer(Sgd), from_bytes(context, DType::F8E4M3, &codes));
    let values = trainer.values().tables;
    assert_eq!([values[1], values[126], values[0x80 + 0x38]], [2f64.powi(-9), 448.0, -1.0]);
    assert!(same(&step_on_all_rows(&mut trainer, &plan, &[0.0; 256]), &values), "a code is read wrongly");
    assert!(same(&trainer.values().tables, &values), "rounding has changed an exact value");

    // Each tie, its two sides, and what is too large.
    let mut targets = vec![449.0, -464.0, 1e4, -1e30];
    for pair in values[..127].windows(2) {
        let tie = pair[0].midpoint(pair[1]);
        targets.extend([tie, -tie, tie * (1.0 + 2f64.powi(-16)), tie * (1.0 - 2f64.powi(-16))]);
    }
    let plan = unpooled(DType::F8E4M3, 1, targets.len());
    let gradient: Vec<_> = targets.iter().map(|target| -target / RATE).collect();
    for stochastic in [false, true] {
        let sgd = with(optimizer(Sgd), |o| o.stochastic_rounding = stochastic);
        let mut trainer = Trainer::new(context, &plan, sgd, context.zeros(DType::F8E4M3, &[targets.len()]).unwrap());
        step_on_all_rows(&mut trainer, &plan, &gradient);
        let expected: Vec<_> = targets.iter().map(|&target| rounded(DType::F8E4M3, target)).collect();
        let known = if stochastic { 4 } else { targets.len() };
        assert_eq!(trainer.values().tables[..known], expected[..known]);
    }
}

fn small_updates(context: &Context) {
    const ROWS: usize = 64;
    const DIM: usize = 130;
    // The second start is subnormal. The first two columns stay, and fix the range of a row of U8.
    let starts =
        [(DType::F8E4M3, -1.5, 0.125), (DType::F8E4M3, 2f64.powi(-8), 2f64.powi(-9)), (DType::U8, 1.0, 1.0 / 64.0)];
    for (dtype, start, step) in starts {
        let plan = unpooled(dtype, ROWS, DIM);
        let rows = |ends: [f64; 2], others: f64| [&ends[..], &[others; DIM - 2]].concat().repeat(ROWS);
        let nudge = |context: &Context, stochastic| {
            let tables = encode_tables(context, &plan, &rows([0.0, 255.0 / 64.0], start));
            let mut trainer =
                Trainer::new(context, &plan, with(optimizer(Sgd), |o| o.stochastic_rounding = stochastic), tables);
            [(); 2].map(|()| {
                step_on_all_rows(&mut trainer, &plan, &rows([0.0; 2], -step / 4.0 / RATE));
                let values = decode_tables(context, &plan, &trainer.tables);
                let moved = values.chunks(DIM).flat_map(|row| &row[2..]);
                // A scale may be off in its last bits.
                moved.map(|value| ((value - start) / step * 1024.0).round() / 1024.0).collect::<Vec<_>>()
            })
        };
        let share =
            |moves: &[f64], steps| moves.iter().filter(|&&own| own == steps).count() as f64 / moves.len() as f64;
        let [once, twice] = nudge(context, true);
        assert_eq!(share(&once, 0.0) + share(&once, 1.0), 1.0, "{dtype} moved to other values than its neighbours");
        // Four standard deviations. The second holds only if the two steps' noise is independent.
        assert!((share(&once, 1.0) - 0.25).abs() < 0.02, "{dtype}: {} rounded up", share(&once, 1.0));
        assert!((share(&twice, 2.0) - 0.0625).abs() < 0.011, "{dtype}: {} rounded up twice", share(&twice, 2.0));
        assert!(once[..DIM - 2] != once[DIM - 2..][..DIM - 2], "two rows have the same noise");
        assert!(dtype == DType::U8 || once == nudge(&Context::cpu(), true)[0], "the noise differs from the CPU's");
        assert_eq!(share(&nudge(context, false)[1], 0.0), 1.0);
    }
}

/// A step of a thousandth is less than half of BF16's, so rounding to nearest would undo each.
fn slow_moment(context: &Context) {
    const ROWS: usize = 256;
    for algorithm in [Adam, PartialRowwiseAdam] {
        let plan = unpooled(DType::F32, ROWS, 4);
        let optimizer = narrowed(Optimizer::new(algorithm), 2);
        let mut trainer = Trainer::new(context, &plan, optimizer, context.zeros(DType::F32, &[4 * ROWS]).unwrap());
        let mut mean_after = |gradient: f64| {
            step_on_all_rows(&mut trainer, &plan, &[gradient; 4 * ROWS]);
            let moments = &trainer.values().slots[1];
            moments.iter().sum::<f64>() / moments.len() as f64
        };
        let first = mean_after(32.0);
        let last = [(); 8].map(|()| mean_after(0.0))[7];
        // Four standard deviations of the mean, where each step adds at most half of 2^-7 to an element's.
        let allowed = 4.0 * 2f64.powi(-8) * (8.0 / ROWS as f64).sqrt();
        assert_close(format_args!("{algorithm:?}"), &[last], &[first * 0.999f64.powi(8)], allowed, 0.0);
    }
}
