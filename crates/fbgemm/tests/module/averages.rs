//! Optimizers that work on all rows at once, on tables in host memory.

use fastrand::Rng;
use fbgemm::cache::GpuCache;
use fbgemm::tbe::{Algorithm, EmbeddingBags, Ensemble, MovingAverage, Optimizer, Slot};
use fbgemm::{Context, DType, Result};
use fbgemm_testkit::tbe::{Case, Inputs, Spec};
use fbgemm_testkit::{Suite, to_f64};

pub fn add(suite: &mut Suite) {
    suite.on_gpus_sparingly("averages_in_host_memory_equal_those_on_the_device", |context| {
        let mut moving = Optimizer::new(Algorithm::RowwiseAdagrad);
        let mut ensemble = moving;
        moving.moving_average.insert(MovingAverage::default()).interval = 2;
        let settings = ensemble.ensemble.insert(Ensemble::default());
        settings.average_interval = 2;
        settings.swap_interval = 3;
        for (seed, table_dtype) in [DType::F16, DType::U8, DType::F8E4M3].into_iter().enumerate() {
            for (sets, optimizer) in [(seed, moving), ((seed + 1) % 3, ensemble)] {
                let spec = Spec { seed: seed as u64, dims: vec![8, 5, 16], table_dtype, bags: 16, ..Spec::default() };
                compare(context, spec, optimizer, GpuCache::from_sets(sets)).unwrap();
            }
        }
    });
}

/// Batches are prefetched, and forward calls stay open, across the steps at which the rows are averaged.
fn compare(context: &Context, spec: Spec, optimizer: Optimizer, cache: GpuCache) -> Result<()> {
    let mut rng = Rng::with_seed(spec.seed);
    let mut case = Case::new(spec);
    let plan = case.plan.to_builder();
    let builder =
        || plan.clone().build().map(|plan| EmbeddingBags::builder(plan).optimizer(optimizer).init_uniform(-1.0, 1.0));
    let mut modules = [builder()?.build(context)?, builder()?.in_host_memory(cache).build(context)?];
    let mut next: Inputs = case.inputs(context);
    let mut open = Vec::new();
    for round in 0..10 {
        case.draw_batch();
        let inputs = std::mem::replace(&mut next, case.inputs(context));
        modules[1].prefetch(&next.batch())?;
        // A shared borrow leaves the average to the update.
        let is_shared = rng.u8(..4) == 0;
        let [plain, cached] = modules.each_mut().map(|bags| match is_shared {
            true => bags.forward_again(&inputs.batch()),
            false => bags.forward(&inputs.batch()),
        });
        let calls = [plain?, cached?];
        assert_eq!(to_f64(context, &calls[1].0), to_f64(context, &calls[0].0), "round {round} of {:?}", case.spec);
        open.push(calls);
        if round != 3 {
            for (bags, (output, saved)) in modules.iter_mut().zip(open.remove(0)) {
                bags.backward(&saved, &output)?;
            }
        }
    }
    let [plain, cached] = &modules;
    for table in 0..plain.plan().tables().len() {
        assert_eq!(to_f64(context, cached.table(table)?), to_f64(context, plain.table(table)?));
    }
    let average = |bags: &EmbeddingBags| bags.state(Slot::Momentum2).map(|state| to_f64(context, state));
    assert_eq!(average(cached), average(plain));
    Ok(())
}
