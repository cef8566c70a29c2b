//! Tests of the owning module and its checkpoints.

mod averages;
mod bad_steps;
mod checkpoints;
mod damage;
mod growing;
mod names;
mod releases;
mod sequences;
mod serving;
mod streams;

use fbgemm::cache::StoredBags;
use fbgemm::tbe::{Algorithm, EmbeddingBags, Plan};
use fbgemm::{Context, DType, ErrorKind};
use fbgemm_testkit::tbe::{BYTES, Case, Spec};
use fbgemm_testkit::{Suite, assert_close, assert_error, floats, to_f64};

fn main() {
    let mut suite = Suite::from_arguments();
    suite.on_devices("first_values_depend_only_on_the_seed", |context| {
        let table = |context: &Context, seed| {
            let bags = EmbeddingBags::builder(Plan::builder().table(3, 5).table(900, 7).build().unwrap())
                .init_uniform(-0.5, 0.5)
                .seed(seed);
            to_f64(context, bags.build(context).unwrap().table(1).unwrap())
        };
        let values = table(context, 1);
        assert!(values == table(&Context::cpu(), 1) && values != table(context, 2));
        assert!(values.iter().all(|value| value.abs() <= 0.5));
        let moment = |power| values.iter().map(|value| value.powi(power)).sum::<f64>() / values.len() as f64;
        assert_close("moments", &[moment(1), moment(2)], &[0.0, 1.0 / 12.0], 0.0, 0.015);
    });
    suite.on_devices_sparingly("stored_tables_of_bytes_start_as_whole_ones", |context| {
        for table_dtype in BYTES {
            let case = Case::new(Spec { dims: vec![3, 140, 16], table_dtype, bags: 4, ..Spec::default() });
            let plan = || case.plan.to_builder().build().unwrap();
            let whole = EmbeddingBags::builder(plan()).init_uniform(-1.0, 2.0).build(context).unwrap();
            let mut stored = StoredBags::builder(plan()).init_uniform(-1.0, 2.0).in_memory(context).unwrap();
            let inputs = case.inputs(context);
            let expected = to_f64(context, &whole.lookup(&inputs.batch()).unwrap());
            assert_eq!(to_f64(context, &stored.lookup(&inputs.batch()).unwrap()), expected);
            let rows = stored.read(1, None, &[0, 1, 2]).unwrap();
            assert_eq!(to_f64(&Context::cpu(), &rows), to_f64(context, whole.table(1).unwrap()));
        }
    });
    suite.on_devices("two_forward_calls_can_precede_their_backward_calls", two_forward_calls);
    suite.once("bad_settings_are_named", || {
        let builder = || EmbeddingBags::builder(Plan::builder().table(3, 5).build().unwrap());
        let context = Context::cpu();
        let invalid = ErrorKind::InvalidArgument;
        assert_error(builder().learning_rate(f32::NAN).build(&context), invalid, &["`learning_rate`", "NaN"]);
        assert_error(builder().init_uniform(1.0, -1.0).build(&context), invalid, &["`init_uniform`", "-1"]);
        assert_error(builder().build(&context).unwrap().table(1), invalid, &["`table`", "is 1"]);
        let huge = EmbeddingBags::builder(Plan::builder().table(1 << 45, 128).build().unwrap());
        assert_error(huge.build(&context), ErrorKind::OutOfMemory, &["cannot allocate"]);
    });
    suite.on_gpus("tables_in_host_memory_train_alike", in_host_memory);
    averages::add(&mut suite);
    bad_steps::add(&mut suite);
    sequences::add(&mut suite);
    checkpoints::add(&mut suite);
    damage::add(&mut suite);
    names::add(&mut suite);
    streams::add(&mut suite);
    growing::add(&mut suite);
    releases::add(&mut suite);
    serving::add(&mut suite);
    suite.run()
}

fn two_forward_calls(context: &Context) {
    let mut case = Case::new(Spec { weighted: true, ..Spec::default() });
    let builder =
        EmbeddingBags::builder(case.plan.to_builder().build().unwrap()).optimizer(Algorithm::Sgd).learning_rate(0.5);
    let mut bags = builder.build(context).unwrap();
    for t in 0..2 {
        context
            .copy_into(
                &floats(context, DType::F32, &case.tables[case.plan.element_range(t).unwrap()]),
                bags.table_mut(t).unwrap(),
            )
            .unwrap();
    }
    let mut calls = Vec::new();
    let mut sums = Default::default();
    for _ in 0..2 {
        case.draw_batch();
        let inputs = case.inputs(context);
        let (output, saved) = bags.forward(&inputs.batch()).unwrap();
        assert_close("output", &to_f64(context, &output), &case.output(), 1e-5, 1e-5);
        assert_eq!(to_f64(context, &bags.lookup(&inputs.batch()).unwrap()), to_f64(context, &output));
        let of_weights = bags.sample_weights_gradient(&inputs.batch(), &output).unwrap();
        assert_close("weights", &to_f64(context, &of_weights), &case.weight_gradients(&case.output()), 1e-4, 1e-4);
        case.add_row_gradients(&case.output(), &mut sums);
        calls.push((saved, output));
    }
    calls.iter().for_each(|(saved, output)| bags.backward(saved, output).unwrap());
    for ((_, element), sum) in sums {
        sum.iter().enumerate().for_each(|(c, gradient)| case.tables[element + c] -= 0.5 * gradient);
    }
    let tables: Vec<_> = (0..2).flat_map(|t| to_f64(context, bags.table(t).unwrap())).collect();
    assert_close("tables", &tables, &case.tables, 1e-4, 1e-4);
}

fn in_host_memory(context: &Context) {
    let mut case = Case::new(Spec { weighted: true, ..Spec::default() });
    let builder = || EmbeddingBags::builder(case.plan.to_builder().build().unwrap()).learning_rate(0.5);
    let cache = fbgemm::cache::GpuCache::from_sets(1);
    let folder = tempfile::tempdir().unwrap();
    let mut modules = [builder(), builder().in_host_memory(cache)].map(|builder| builder.build(context).unwrap());
    for round in 0..4 {
        case.draw_batch();
        let inputs = case.inputs(context);
        let [plain, cached] = modules.each_mut().map(|bags| {
            bags.prefetch(&inputs.batch()).unwrap();
            let (output, saved) = bags.forward(&inputs.batch()).unwrap();
            let of_weights = bags.sample_weights_gradient(&inputs.batch(), &output).unwrap();
            bags.backward(&saved, &output).unwrap();
            [to_f64(context, &output), to_f64(context, &of_weights)]
        });
        assert_eq!(cached, plain);
        if round == 1 {
            let seen = modules[1].cache_statistics().unwrap();
            assert!(seen.hits > 0 && seen.misses > seen.uncached && seen.uncached > 0, "{seen:?}");
            modules[1].save(folder.path().join("saved")).unwrap();
            modules[1] = EmbeddingBags::load_into_host_memory(context, folder.path().join("saved"), cache).unwrap().0;
        }
    }
    assert_eq!(to_f64(context, modules[1].table(0).unwrap()), to_f64(context, modules[0].table(0).unwrap()));
}
