use crate::trainer::Trainer;
use crate::updates::optimizer;
use fbgemm_core::{Context, DType, Device, ErrorKind, View};
use fbgemm_tbe_common::{BoundsCheck, Saved};
use fbgemm_tbe_training_backward::{
    Algorithm, Optimizer, Slot, State, WeightDecayMode, backward, backward_accumulated, sparse_gradient,
};
use fbgemm_testkit::tbe::{Case, INDICES, POOLINGS, Spec};
use fbgemm_testkit::{Suite, assert_error, combinations};

pub fn add(suite: &mut Suite) {
    suite.on_devices("both_passes_repair_alike", |context| {
        let modes = [BoundsCheck::Warning, BoundsCheck::Ignore, BoundsCheck::None];
        for (seed, picks) in combinations(&[3, 3, 2, 2, 2, 2]).into_iter().enumerate() {
            let bounds_check = modes[picks[0]];
            let pooling = POOLINGS[picks[1]];
            let index_dtypes = [INDICES[picks[2]]; 2];
            let spec = Spec {
                bounds_check,
                pooling,
                index_dtypes,
                weighted: picks[3] == 1,
                variable: picks[4] == 1,
                ..Spec::default()
            };
            let mut case = Case::new(Spec { seed: seed as u64, dims: vec![6, 6], bags: 100, ..spec });
            case.corrupt(picks[5] == 1);
            Trainer::for_case(context, &case, optimizer(Algorithm::RowwiseAdagrad)).checked_step(&mut case);
        }
    });
    suite.on_devices("a_fatal_batch_updates_nothing", fatal_batches);
    suite.on_devices("bad_arguments_are_named_and_change_nothing", bad_arguments);
    suite.on_devices("forged_lookups_stay_inside_the_tensors", |context| {
        let mut case = Case::new(Spec { dims: vec![8, 16], ..Spec::default() });
        let mut trainer = Trainer::for_case(context, &case, optimizer(Algorithm::Adam));
        let (output, saved) = trainer.forward(&case.plan, &case.inputs(context).batch()).unwrap();
        let saved = saved.into_tensor(context).unwrap();
        let before = trainer.values();
        // One forgery can spoil every lookup, so that nothing is updated.
        for _ in 0..8 {
            let mut words = context.to_vec::<i32>(&saved).unwrap();
            for word in words.iter_mut().skip(4) {
                *word = [*word, *word, case.rng.i32(..), case.rng.i32(0..60)][case.rng.usize(..4)];
            }
            let lookups = case.indices.len();
            if context.device() == Device::Cpu {
                let unsorted = Saved::from_view(context, &case.plan, View::from(&words), lookups, output.shape());
                assert_error(unsorted, ErrorKind::InvalidArgument, &["`saved`", "not sorted"]);
                let keys = words.len() - 2 * lookups;
                words[keys..][..lookups].sort_by_key(|&key| key as u32);
            }
            let forged = context.copy(&words).unwrap();
            let forged = Saved::from_view(context, &case.plan, forged.view(), lookups, output.shape()).unwrap();
            trainer.backward(&case.plan, &forged, output.view()).unwrap();
            let twice = [(&forged, output.view()); 2];
            backward_accumulated(context, &case.plan, &optimizer(Algorithm::Adam), trainer.state(), &twice).unwrap();
        }
        assert!(trainer.values().slots != before.slots, "the kernels did not run");
        let short = Saved::from_view(context, &case.plan, saved.view(), case.indices.len() + 1, output.shape());
        assert_error(short, ErrorKind::InvalidArgument, &["`saved`"]);
    });
}

/// Whichever call reports the fault, the update is tried until it goes through.
fn fatal_batches(strict: &Context) {
    let context = &strict.clone().with_strict(false);
    for damage in 0..3 {
        let mut case = Case::new(Spec::default());
        let mut trainer = Trainer::for_case(context, &case, optimizer(Algorithm::RowwiseAdagrad));
        match damage {
            0 => case.indices[3] = 40,
            1 => case.offsets[5] = -1,
            _ => *case.offsets.last_mut().unwrap() += 1,
        }
        let before = trainer.values();
        let reported = trainer.forward(&case.plan, &case.inputs(context).batch()).and_then(|(output, saved)| {
            let reported = context.check();
            trainer.backward(&case.plan, &saved, output.view()).unwrap();
            reported
        });
        assert_error(reported, ErrorKind::OutOfBounds, &["tbe_forward"]);
        let after = trainer.values();
        assert!((after.tables, after.slots) == (before.tables, before.slots), "damage {damage} led to an update");
        case.draw_batch();
        trainer.checked_step(&mut case);
    }
}

fn bad_arguments(context: &Context) {
    let case = Case::new(Spec { table_dtype: DType::F16, ..Spec::default() });
    let other = Case::new(Spec::default());
    let adam = optimizer(Algorithm::Adam);
    let mut trainer = Trainer::for_case(context, &case, adam);
    let (output, saved) = trainer.forward(&case.plan, &case.inputs(context).batch()).unwrap();
    let before = trainer.values();
    let invalid = ErrorKind::InvalidArgument;
    let zeros = |dtype, shape: &[usize]| context.zeros(dtype, shape).unwrap();

    assert_error(
        trainer.backward(&case.plan, &saved, zeros(DType::F32, &[2, 2]).view()),
        invalid,
        &["tbe_backward", "`grad_output`", "[2, 2]"],
    );
    assert_error(
        trainer.backward(&case.plan, &saved, zeros(DType::I32, output.shape()).view()),
        invalid,
        &["`grad_output`", "is i32"],
    );
    assert_error(trainer.backward(&other.plan, &saved, output.view()), invalid, &["`saved`"]);
    let mut short = zeros(DType::F32, &[3]);
    let state = trainer.state().with_slot(Slot::Momentum2, &mut short);
    assert_error(backward(context, &case.plan, &adam, state, &saved, &output), invalid, &["`momentum2`", "[3]"]);
    let rate = zeros(DType::F32, &[1]);
    for (optimizer, missing) in [(adam, "`momentum1`"), (Optimizer::default(), "`rounding`")] {
        let state = State::new(&mut trainer.tables, &rate);
        assert_error(backward(context, &case.plan, &optimizer, state, &saved, &output), invalid, &[missing, "missing"]);
    }
    type Change = fn(&mut Optimizer);
    let changes: [(Change, &str); 4] = [
        (|o| o.eps = f32::NAN, "`eps` must be finite and not negative, but is NaN"),
        (|o| o.beta2 = 1.0, "`beta2`"),
        (|o| o.max_norm = Some(1.0), "`max_norm`"),
        (|o| o.weight_decay_mode = WeightDecayMode::L2, "`weight_decay_mode`"),
    ];
    for (change, message) in changes {
        trainer.optimizer = adam;
        change(&mut trainer.optimizer);
        assert_error(trainer.backward(&case.plan, &saved, output.view()), invalid, &[message]);
    }
    assert_error(
        sparse_gradient(context, &case.plan, &saved, &output, None),
        invalid,
        &["`tables[1].dim`", "one embedding dim"],
    );
    assert!(trainer.values() == before);
}
