use crate::trainer::{RATE, Trainer};
use fbgemm_core::{Context, DType, View};
use fbgemm_gpu::Stream;
use fbgemm_tbe_common::{Batch, Plan, Pooling};
use fbgemm_tbe_training_backward::{Algorithm::*, *};
use fbgemm_testkit::tbe::{Case, POOLINGS, Spec, WIDTHS};
use fbgemm_testkit::{Suite, combinations, floats, integers, spread, to_f64};
use std::collections::BTreeMap;

pub const ALGORITHMS: [Algorithm; 8] =
    [Sgd, Adagrad, RowwiseAdagrad, Adam, PartialRowwiseAdam, Lamb, PartialRowwiseLamb, LarsSgd];

pub fn with<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}

/// Settings that are large enough to matter, and that keep a tiny gradient from amplifying rounding errors.
/// `default_eps` tests the usual eps.
pub fn optimizer(algorithm: Algorithm) -> Optimizer {
    with(Optimizer::new(algorithm), |o| {
        o.eps = 0.0625;
        o.weight_decay = 0.25;
        o.eta = 0.5;
        o.beta2 = 0.99;
    })
}

pub fn optimizers_with_options() -> Vec<Optimizer> {
    use WeightDecayMode::{AdagradW, Decoupled, L2};
    let rowwise = |mode| with(optimizer(RowwiseAdagrad), |o| o.weight_decay_mode = mode);
    let counter = |mode, half_life, rate_mode, tail_is_ratio| {
        let counter = with(Counter::default(), |c| {
            c.half_life = half_life;
            c.rate_mode = rate_mode;
            c.tail_is_ratio = tail_is_ratio;
            c.tail_threshold = if tail_is_ratio { 0.4 } else { 0.5 };
            c.adjustment_step = 1;
            c.adjustment_bound = 0.3;
            c.refresh_interval = 2;
        });
        with(rowwise(mode), |o| o.counter = Some(counter))
    };
    let cow_clip = Some(with(CowClip::default(), |c| {
        c.half_life = 3;
        c.coefficient = 0.5;
        c.lower_bound = 0.4;
    }));
    let ensemble = |swap_interval, resets| {
        let ensemble = with(Ensemble::default(), |e| {
            e.average_interval = 2;
            e.swap_interval = swap_interval;
            e.start_step = 2;
            e.resets = resets;
        });
        with(optimizer(RowwiseAdagrad), |o| o.ensemble = Some(ensemble))
    };
    // A row that has missed two steps meets the bound.
    let rmsprop = Some(with(Rmsprop::default(), |r| {
        r.beta = 0.75;
        r.alpha = 1.0;
        r.min_shrinkage = 0.7;
    }));
    vec![
        rowwise(L2),
        with(rowwise(Decoupled), |o| o.max_norm = Some(1.5)),
        with(rowwise(Decoupled), |o| {
            o.global_decay = Some(with(GlobalDecay::default(), |g| {
                g.start_step = 2;
                g.lower_bound = 0.95;
            }))
        }),
        with(optimizer(RowwiseAdagrad), |o| {
            o.moving_average = Some(with(MovingAverage::default(), |m| {
                m.interval = 2;
                m.start_step = 3;
            }))
        }),
        with(optimizer(RowwiseAdagrad), |o| o.max_gradient = Some(0.25)),
        with(optimizer(Adam), |o| o.rowwise_bias_correction = true),
        with(rowwise(L2), |o| o.cow_clip = cow_clip),
        with(rowwise(Decoupled), |o| o.cow_clip = cow_clip),
        counter(L2, 2, RateMode::FavorRare, false),
        counter(Decoupled, -1, RateMode::FavorFrequent, true),
        counter(WeightDecayMode::None, 0, RateMode::CountOnly, false),
        counter(AdagradW, -1, RateMode::Equal, false),
        counter(AdagradW, -2, RateMode::Equal, false),
        with(optimizer(RowwiseRmsprop), |o| o.rmsprop = rmsprop),
        ensemble(3, false),
        with(ensemble(2, true), |o| o.momentum2_dtype = DType::BF16),
        with(ensemble(4, false), |o| o.momentum2_dtype = DType::F16),
    ]
}

pub fn train(context: &Context, spec: Spec, optimizer: Optimizer, steps: usize) {
    let mut case = Case::new(spec);
    let mut trainer = Trainer::for_case(context, &case, optimizer);
    for _ in 0..steps {
        trainer.checked_step(&mut case);
        case.draw_batch();
    }
}

pub fn add(suite: &mut Suite) {
    for algorithm in ALGORITHMS {
        suite.on_devices(&format!("{algorithm:?}_matches_reference"), move |context| {
            // Widths and types choose the kernel. The other options only change the sources, and rotate.
            let offset = algorithm as usize;
            let all = fbgemm_testkit::is_full();
            let kernels =
                fbgemm_codegen::every_combination(&[WIDTHS.len(), if all { 3 } else { 1 }, if all { 3 } else { 1 }]);
            for (i, picks) in kernels.into_iter().enumerate() {
                let n = picks[0] + offset;
                let seed = i + offset * 100;
                let picks = [
                    picks[0],
                    (picks[1] + n) % 3,
                    (picks[2] + n / 3) % 3,
                    (i + offset / 2) % 3,
                    seed % 2,
                    seed / 2 % 2,
                    i % 2,
                    n % 2,
                ];
                train(
                    context,
                    Spec { bags: 12, ..Spec::pick(seed, &picks) },
                    with(optimizer(algorithm), |o| o.stochastic_rounding = i % 2 == 0),
                    2,
                );
            }
        });
    }
    suite.on_devices("every_kind_of_batch_matches_reference", |context| {
        for (seed, picks) in combinations(&Spec::CHOICES).iter().enumerate() {
            train(context, Spec { bags: 12, ..Spec::pick(seed, picks) }, optimizer(RowwiseAdagrad), 1);
        }
    });
    suite.on_devices("optimizer_options_match_reference", |context| {
        for (i, optimizer) in optimizers_with_options().into_iter().enumerate() {
            let dtype = if optimizer.max_gradient.is_some() || optimizer.moving_average.is_some() {
                DType::F16
            } else {
                DType::F32
            };
            let spec = Spec {
                seed: i as u64,
                dims: vec![5, 12, 16],
                weighted: i % 2 == 0,
                table_dtype: dtype,
                output_dtype: dtype,
                ..Spec::default()
            };
            train(context, spec, optimizer, 5);
        }
    });
    // The hottest row of these spans dozens of tiles.
    suite.on_devices("hot_rows_are_summed_across_tiles", |context| {
        for dims in [vec![4, 16], vec![3, 130]] {
            train(
                context,
                Spec { dims, bags: 700, pooling: Pooling::Mean, ..Spec::default() },
                optimizer(RowwiseAdagrad),
                1,
            );
        }
    });
    suite.on_hardware("large_batches_match_reference", |context| {
        // With the second seed, one F32 sum of the hottest row's gradients is off by more than is allowed.
        for seed in [0, 6] {
            let spec = Spec { seed, dims: vec![8, 4, 16], bags: 90_000, ..Spec::default() };
            train(context, spec, optimizer(RowwiseAdagrad), 1);
        }
    });
    suite.on_gpus("gradients_beyond_the_cache_match_reference", |context| {
        let bags = if Stream::run(context, |stream| Ok(stream.info().num_sms)).unwrap() > 1 { 80_000 } else { 600 };
        train(context, Spec { dims: vec![128, 128], bags, ..Spec::default() }, optimizer(RowwiseAdagrad), 1);
    });
    suite.on_devices("every_width_is_updated", |context| {
        train(
            context,
            Spec { dims: (1..=20).chain([127, 129, 257, 513, 4100]).collect(), bags: 4, ..Spec::default() },
            optimizer(Adam),
            1,
        );
    });
    suite.on_devices("empty_batches_change_nothing", |context| {
        for pooling in POOLINGS {
            train(context, Spec { pooling, bags: 0, dims: vec![8, 8], ..Spec::default() }, optimizer(Adam), 1);
        }
    });
    suite.on_devices("rows_of_any_count_get_each_gradient_once", rows_of_any_count);
    suite.on_devices("the_default_eps_matches_reference", default_eps);
    suite.on_devices("gradients_may_be_strided_or_misaligned", strided_gradients);
    suite.on_devices("accumulated_batches_make_one_update", accumulated_batches);
    suite.on_devices("tables_pass_32_bits", huge_tables);
}

/// The counts lie around the lengths at which sums are cut. Whole numbers make every sum exact.
fn rows_of_any_count(context: &Context) {
    let counts = [1025, 1, 1024, 0, 1023, 2049, 1025, 3, 4097, 2048, 8193, 2, 1025];
    let plan = Plan::builder().table(counts.len(), 1).pooling(Pooling::None).build().unwrap();
    let mut rows = Vec::new();
    let mut gradient = Vec::new();
    let mut expected = vec![0.0; counts.len()];
    for (row, &count) in counts.iter().enumerate() {
        for _ in 0..count {
            let value = (1 + rows.len() % 7) as f64;
            rows.push(row as i64);
            gradient.push(value);
            expected[row] += value;
        }
    }
    let indices = integers(context, DType::I64, &rows);
    let offsets = integers(context, DType::I64, &[0, rows.len() as i64]);
    let mut trainer = Trainer::new(context, &plan, optimizer(Sgd), context.zeros(DType::F32, &[counts.len()]).unwrap());
    let (output, saved) = trainer.forward(&plan, &Batch::new(&indices, &offsets)).unwrap();
    let gradient = floats(context, DType::F32, &gradient);
    let found = dense_gradient(context, &plan, &saved, gradient.view().reshape(output.shape()).unwrap()).unwrap();
    assert_eq!(to_f64(context, &found), expected);
}

/// Gradients far above 1e-8, about as large, and zero. They have one sign, so that no sum cancels, which a small eps
/// would amplify without bound.
fn default_eps(context: &Context) {
    for algorithm in [Adagrad, RowwiseAdagrad, Adam, PartialRowwiseAdam, Lamb, PartialRowwiseLamb] {
        for scale in [1.0, 2f64.powi(-28), 0.0] {
            let mut case = Case::new(Spec { dims: vec![8, 16], bags: 12, ..Spec::default() });
            let optimizer = with(optimizer(algorithm), |o| o.eps = Optimizer::default().eps);
            let mut trainer = Trainer::for_case(context, &case, optimizer);
            for _ in 0..2 {
                let (output, saved) = trainer.forward(&case.plan, &case.inputs(context).batch()).unwrap();
                let before = trainer.values();
                let noise = case.random(output.view().len(), DType::BF16);
                let gradient: Vec<_> = noise.iter().map(|value| value.abs() * scale).collect();
                let on_device = floats(context, DType::F32, &gradient);
                trainer.backward(&case.plan, &saved, on_device.view().reshape(output.shape()).unwrap()).unwrap();
                let mut sums = BTreeMap::new();
                case.add_row_gradients(&gradient, &mut sums);
                trainer.assert_update(&case, before, &sums);
            }
        }
    }
}

fn strided_gradients(context: &Context) {
    let mut case = Case::new(Spec { dims: vec![8, 16], ..Spec::default() });
    let [rows, width] = case.output_shape()[..] else { unreachable!() };
    let backing = floats(context, DType::F32, &case.random(2 * rows * (width + 8), DType::F32));
    for (start, strides) in
        [(1, [width, 1]), (4, [width + 8, 1]), (0, [width + 1, 1]), (0, [1, rows]), (0, [0, 1]), (3, [0, 0])]
    {
        // SAFETY: each of these layouts stays inside the backing tensor.
        let gradient = unsafe {
            View::from_raw_parts(
                spread(&backing, start, 1).as_ptr(),
                DType::F32,
                context.device(),
                &[rows, width],
                &strides,
            )
        };
        let gradient = gradient.unwrap();
        let mut trainer = Trainer::for_case(context, &case, optimizer(RowwiseAdagrad));
        let (_, saved) = trainer.forward(&case.plan, &case.inputs(context).batch()).unwrap();
        let before = trainer.values();
        let mut sums = BTreeMap::new();
        trainer.backward(&case.plan, &saved, gradient).unwrap();
        case.add_row_gradients(&to_f64(context, gradient), &mut sums);
        trainer.assert_update(&case, before, &sums);
    }
}

fn accumulated_batches(context: &Context) {
    let mut case = Case::new(Spec { pooling: Pooling::Mean, ..Spec::default() });
    let mut trainer = Trainer::for_case(context, &case, optimizer(Adam));
    let mut kept = Vec::new();
    let mut sums = BTreeMap::new();
    for (weighted, variable, bags) in [(false, false, 20), (true, false, 9), (false, false, 0), (false, true, 20)] {
        case.spec = Spec { weighted, variable, bags, ..case.spec };
        case.draw_batch();
        let (output, saved) = trainer.forward(&case.plan, &case.inputs(context).batch()).unwrap();
        let gradient = case.random(output.view().len(), DType::F32);
        case.add_row_gradients(&gradient, &mut sums);
        kept.push((
            saved,
            context.copy(floats(context, DType::F32, &gradient).view().reshape(output.shape()).unwrap()).unwrap(),
        ));
    }
    let before = trainer.values();
    let batches: Vec<_> = kept.iter().map(|(saved, gradient)| (saved, gradient.view())).collect();
    backward_accumulated(context, &case.plan, &optimizer(Adam), trainer.state(), &batches).unwrap();
    trainer.assert_update(&case, before, &sums);
}

/// More than 2^32 elements in one table, and more than 2^32 rows. Only the pages that are touched take host memory.
fn huge_tables(context: &Context) {
    for (rows, dim, pooling) in
        [((1 << 25) + 9, 128, Pooling::Sum), ((1 << 32) + 9, 1, Pooling::Sum), ((1 << 30) + 9, 4, Pooling::None)]
    {
        let plan =
            Plan::builder().table(rows, dim).table(2, dim).table_dtype(DType::F16).pooling(pooling).build().unwrap();
        let mut trainer =
            Trainer::new(context, &plan, optimizer(Sgd), context.zeros(DType::F16, &[plan.elements()]).unwrap());
        // The last row, the row that a 32-bit position would confuse it with, and a row of the table after them.
        let indices = integers(context, DType::I64, &[rows as i64 - 1, 8, 1, 1]);
        let offsets = integers(context, DType::I64, &[0, 1, 2, 3, 4]);
        let batch = Batch::new(&indices, &offsets);
        let (output, saved) = trainer.forward(&plan, &batch).unwrap();
        let order = if pooling == Pooling::None { [0, 1, 2, 3] } else { [0, 2, 1, 3] };
        let in_order = |values: [f64; 4]| order.iter().flat_map(|&bag| vec![values[bag]; dim]).collect::<Vec<_>>();
        let gradient = floats(context, DType::F32, &in_order([1.0, 2.0, 3.0, 5.0]));
        trainer.backward(&plan, &saved, gradient.view().reshape(output.shape()).unwrap()).unwrap();

        let (output, _) = trainer.forward(&plan, &batch).unwrap();
        assert_eq!(to_f64(context, &output), in_order([1.0, 2.0, 8.0, 8.0].map(|sum| -RATE * sum)));
        let end = trainer.tables.view().narrow(0, (rows - 1) * dim, 3 * dim).unwrap();
        assert_eq!(
            to_f64(context, end),
            [-RATE, 0.0, -RATE * 8.0].iter().flat_map(|&value| vec![value; dim]).collect::<Vec<_>>()
        );
    }
}
