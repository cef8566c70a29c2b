//! Stochastic rounding, and results that never vary.

use crate::reference::Values;
use crate::trainer::{RATE, Trainer};
use crate::updates::optimizer;
use fbgemm_core::{Context, DType, Device};
use fbgemm_tbe_common::{Batch, Plan};
use fbgemm_tbe_training_backward::Algorithm;
use fbgemm_testkit::tbe::{Case, Spec};
use fbgemm_testkit::{Suite, floats, integers, to_f64, unit};

const ROWS: usize = 64;
const DIM: usize = 128;

/// The table after each of two SGD steps that each add `change` to elements that all start as `start`.
fn nudge(context: &Context, dtype: DType, start: f64, change: f64, stochastic: bool) -> [Vec<f64>; 2] {
    let plan = Plan::builder().table(ROWS, DIM).table_dtype(dtype).build().unwrap();
    let mut trainer =
        Trainer::new(context, &plan, optimizer(Algorithm::Sgd), floats(context, dtype, &[start; ROWS * DIM]));
    trainer.optimizer.stochastic_rounding = stochastic;
    let indices = integers(context, DType::I64, &Vec::from_iter(0..ROWS as i64));
    let offsets = integers(context, DType::I64, &[0, ROWS as i64]);
    let gradient = floats(context, DType::F32, &[-change / RATE; DIM]);
    [(); 2].map(|()| {
        let (_, saved) = trainer.forward(&plan, &Batch::new(&indices, &offsets)).unwrap();
        trainer.backward(&plan, &saved, gradient.view().reshape(&[1, DIM]).unwrap()).unwrap();
        to_f64(context, &trainer.tables)
    })
}

fn run(context: &Context, bags: usize) -> Values {
    let mut case =
        Case::new(Spec { table_dtype: DType::F16, weighted: true, dims: vec![24, 9, 16], bags, ..Spec::default() });
    let mut trainer = Trainer::for_case(context, &case, optimizer(Algorithm::RowwiseAdagrad));
    for _ in 0..2 {
        let (output, saved) = trainer.forward(&case.plan, &case.inputs(context).batch()).unwrap();
        trainer.backward(&case.plan, &saved, output.view()).unwrap();
        case.draw_batch();
    }
    trainer.values()
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("small_updates_survive_on_average", |context| {
        // The last start is a subnormal F16.
        for (dtype, start, step) in [
            (DType::F16, 1.5, unit(DType::F16)),
            (DType::BF16, -1.5, unit(DType::BF16)),
            (DType::F16, 2f64.powi(-20), 2f64.powi(-24)),
        ] {
            let [once, twice] = nudge(context, dtype, start, step / 4.0, true);
            let share = |table: &[f64], steps: f64| {
                table.iter().filter(|&&value| value == start + steps * step).count() as f64 / table.len() as f64
            };
            assert_eq!(share(&once, 0.0) + share(&once, 1.0), 1.0, "{dtype} moved to other values than its neighbours");
            // Four standard deviations. The second holds only if the two steps' noise is independent.
            assert!((share(&once, 1.0) - 0.25).abs() < 0.02, "{dtype}: {} rounded up", share(&once, 1.0));
            assert!((share(&twice, 2.0) - 0.0625).abs() < 0.011, "{dtype}: {} rounded up twice", share(&twice, 2.0));
            assert!(once[..DIM] != once[DIM..2 * DIM], "two rows have the same noise");
            assert!(
                once == nudge(&Context::cpu(), dtype, start, step / 4.0, true)[0],
                "the noise differs from the CPU's"
            );
            assert_eq!(share(&nudge(context, dtype, start, step / 4.0, false)[1], 0.0), 1.0);
        }
    });
    suite.on_devices("rounding_keeps_exact_and_special_values", |context| {
        for dtype in [DType::F16, DType::BF16] {
            for value in [0.0, -0.75, 49152.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN] {
                let [_, table] = nudge(context, dtype, value, 0.0, true);
                assert!(
                    table.iter().all(|&kept| kept == value || (kept.is_nan() && value.is_nan())),
                    "{dtype} changed {value}"
                );
            }
        }
    });
    suite.on_hardware("results_do_not_vary", |context| {
        let first = run(context, 30_000);
        for threads in [1, 2, 7] {
            let again = if context.device() == Device::Cpu {
                context.clone().with_threads(threads).unwrap()
            } else {
                context.clone()
            };
            assert!(run(&again, 30_000) == first, "a run with {threads} threads differs");
        }
    });
    suite.once("general_kernels_and_wide_warps_give_the_same_bits", || {
        let [narrow, wide] = [32, 64].map(|warp| fbgemm_emulator::open(warp).unwrap());
        let specialised = run(&narrow.context().unwrap(), 100);
        assert!(
            run(&narrow.general_context().unwrap(), 100) == specialised
                && run(&wide.context().unwrap(), 100) == specialised
        );
    });
}
