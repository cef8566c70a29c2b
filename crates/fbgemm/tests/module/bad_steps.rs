//! Gradients that are not finite, and batches with faults.

use fbgemm::tbe::{Algorithm, Batch, BoundsCheck, EmbeddingBags, Plan, Slot};
use fbgemm::{Context, DType, ErrorKind, Result};
use fbgemm_testkit::{Suite, assert_error, floats, to_f64};

/// The shapes and the optimizer of `sequences`, whose kernels the emulator has built.
fn adam(context: &Context, bounds_check: BoundsCheck) -> EmbeddingBags {
    let plan = Plan::builder().table(6, 8).table(2, 16).table(2, 8).table_dtype(DType::F16).bounds_check(bounds_check);
    let builder = EmbeddingBags::builder(plan.build().unwrap()).optimizer(Algorithm::Adam);
    builder.init_uniform(-1.0, 1.0).build(context).unwrap()
}

/// Each bag has a row of the first table, and a gradient whose fourth column is the given value.
fn train(bags: &mut EmbeddingBags, lookups: &[(i64, f64)]) -> Result<()> {
    let context = bags.context().clone();
    let count = lookups.len() as i64;
    let indices = context.copy(&lookups.iter().map(|&(row, _)| row).collect::<Vec<_>>())?;
    let offsets = context.copy(&(0..=3 * count).map(|bag| bag.min(count)).collect::<Vec<_>>())?;
    let row = |&(_, value): &(i64, f64)| (0..32).map(move |column| if column == 3 { value } else { 0.5 });
    let gradient = floats(&context, DType::F32, &lookups.iter().flat_map(row).collect::<Vec<_>>());
    let (_, saved) = bags.forward(&Batch::new(&indices, &offsets))?;
    bags.backward(&saved, gradient.view().reshape(&[lookups.len(), 32])?)
}

fn contents(bags: &EmbeddingBags) -> [Vec<f64>; 3] {
    let [first, second] = [Slot::Momentum1, Slot::Momentum2].map(|slot| bags.state(slot).unwrap());
    [bags.table(0).unwrap(), first, second].map(|view| to_f64(bags.context(), view))
}

pub fn add(suite: &mut Suite) {
    suite.on_devices_sparingly("rows_with_gradients_that_are_not_finite_are_skipped_and_counted", |context| {
        let [mut spoilt, mut clean] = [(); 2].map(|()| adam(context, BoundsCheck::Ignore));
        // Row 3 has so many lookups that several blocks sum them, and the sum of row 4 overflows.
        let mut lookups = vec![(0, 1.0), (1, f64::NAN), (2, 2.0), (3, f64::INFINITY), (4, 3e38), (4, 3e38)];
        lookups.extend([(3, 1.0); 700]);
        train(&mut spoilt, &lookups).unwrap();
        train(&mut clean, &[(0, 1.0), (2, 2.0)]).unwrap();
        assert_eq!((spoilt.skipped_rows().unwrap(), contents(&spoilt)), (3, contents(&clean)));

        // An update that changes no row is no step, for Adam's correction and for the rounding noise.
        train(&mut spoilt, &[(0, f64::NEG_INFINITY), (5, f64::NAN)]).unwrap();
        for bags in [&mut spoilt, &mut clean] {
            train(bags, &[(0, 0.25), (1, 1.0)]).unwrap();
        }
        assert_eq!((spoilt.skipped_rows().unwrap(), contents(&spoilt)), (5, contents(&clean)));
    });
    suite.on_devices_sparingly("a_refused_batch_is_no_step_and_a_warning_does_not_hide_it", |context| {
        let context = &context.clone().with_strict(false);
        let [mut refusing, mut clean, mut warning] =
            [BoundsCheck::Fatal, BoundsCheck::Fatal, BoundsCheck::Warning].map(|mode| adam(context, mode));
        train(&mut warning, &[(77, 1.0)]).unwrap();
        let refused = train(&mut refusing, &[(0, 1.0), (99, 1.0)]).and_then(|()| context.check());
        assert_error(refused, ErrorKind::OutOfBounds, &["99"]);
        for bags in [&mut refusing, &mut clean] {
            train(bags, &[(0, 0.25)]).unwrap();
        }
        assert_eq!(contents(&refusing), contents(&clean));
    });
}
