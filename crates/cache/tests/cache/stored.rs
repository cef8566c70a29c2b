//! Tables in a store.

use fbgemm_cache::{EvictBy, Expiry, StoredBags, StoredBagsBuilder};
use fbgemm_core::internal::random::mix;
use fbgemm_core::{Context, DType, ErrorKind, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Pooling};
use fbgemm_tbe_training_backward::{Algorithm, GlobalDecay, Optimizer, Slot, State, WeightDecayMode};
use fbgemm_tbe_training_backward::{WeightsOptions, backward, decayed_weights, sample_weights_gradient};
use fbgemm_tbe_training_forward::{Options, forward};
use fbgemm_testkit::tbe::{Case, Spec};
use fbgemm_testkit::{Suite, assert_error, floats, to_f64};

/// Trains on whole tables and through a store: one in RAM, and one with room for a few rows that is reopened halfway.
fn equals_whole_tables(context: &Context, spec: Spec, optimizer: Optimizer) {
    for (cache_rows, on_disk) in [(0, true), (1 << 20, true), (0, false)] {
        equals_whole_tables_with_cache(context, spec.clone(), optimizer, cache_rows, on_disk);
    }
}

fn equals_whole_tables_with_cache(
    context: &Context,
    spec: Spec,
    optimizer: Optimizer,
    cache_rows: usize,
    on_disk: bool,
) {
    let mut case = Case::new(Spec { bounds_check: BoundsCheck::Ignore, ..spec });
    let folder = tempfile::tempdir().unwrap();
    let plan = &case.plan.to_builder().build().unwrap();
    let open = || {
        let builder = StoredBags::builder(plan.to_builder().build().unwrap()).optimizer(optimizer).learning_rate(0.1);
        let builder = builder.seed(7).cache_rows(cache_rows);
        match on_disk {
            true => builder.memory(30 * (plan.max_dim() * 4 + 100)).open(context, &folder).unwrap(),
            false => builder.in_memory(context).unwrap(),
        }
    };
    let all = |bags: &mut StoredBags, slot| -> Vec<f64> {
        let rows = |t: usize| bags.read(t, slot, &(0..plan.tables()[t].rows as i64).collect::<Vec<_>>()).unwrap();
        (0..plan.tables().len()).map(rows).flat_map(|rows| to_f64(&Context::cpu(), &rows)).collect()
    };
    let mut bags = open();
    let mut tables = floats(context, plan.table_dtype(), &all(&mut bags, None));
    let slot = |&slot: &Slot| Some((slot, context.zeros(DType::F32, &[optimizer.slot_len(slot, plan)?]).unwrap()));
    let mut slots: Vec<_> = Slot::ALL.iter().filter_map(slot).collect();
    let [rate, mut rounding] = [context.copy(&[0.1f32]), context.copy(&[mix(7, 1) as i64, 0])].map(Result::unwrap);

    for round in 0..4 {
        // Two batches are looked up before either is applied.
        let calls = [0, 1].map(|call| {
            case.draw_batch();
            if (round, call) == (1, 1) {
                case.corrupt(true);
            }
            let inputs = case.inputs(context);
            // Both are read as of the next step, and each update is a step of its own.
            let [next, step] = [0, call].map(|later| context.copy(&[2 * round + 1i64 + later]).unwrap());
            let last = slots.iter().find(|(slot, _)| *slot == Slot::PrevIter);
            let decayed = last.map(|(_, last)| {
                decayed_weights(context, plan, &optimizer, &inputs.batch(), last.view(), rate.view(), next.view())
                    .unwrap()
            });
            let options = decayed.iter().fold(Options::new().with_step(&step), Options::with_read_weights);
            let (expected, saved) = forward(context, plan, &tables, &inputs.batch(), options).unwrap();
            let (found, mut pending) = bags.forward(&inputs.batch()).unwrap();
            assert_eq!(to_f64(context, &found), to_f64(context, &expected), "{:?}", case.spec);
            if inputs.weights.is_some() && decayed.is_none() && round == 0 {
                let options = WeightsOptions::new();
                let expected = sample_weights_gradient(context, plan, &tables, &inputs.batch(), &found, options);
                let found = bags.sample_weights_gradient(&mut pending, &found).unwrap();
                assert_eq!(to_f64(context, &found), to_f64(context, &expected.unwrap()));
            }
            (saved, pending, found)
        });
        for (saved, pending, gradient) in calls {
            let state = State::new(&mut tables, &rate).with_rounding(&mut rounding);
            let state = slots.iter_mut().fold(state, |state, (slot, values)| state.with_slot(*slot, values));
            backward(context, plan, &optimizer, state, &saved, &gradient).unwrap();
            bags.backward(pending, &gradient).unwrap();
        }
        if round == 1 && on_disk {
            assert_eq!(bags.statistics().written > 0, cache_rows == 0);
            bags.checkpoint(&[]).unwrap();
            drop(bags);
            bags = open();
        }
    }
    assert_eq!(all(&mut bags, None), to_f64(context, &tables), "{:?}", case.spec);
    slots.iter().for_each(|(slot, values)| assert_eq!(all(&mut bags, Some(*slot)), to_f64(context, values)));
}

pub fn growing() -> StoredBagsBuilder {
    StoredBags::builder(Plan::builder().table(0, 4).build().unwrap()).growing().learning_rate(1.0)
}

/// Takes one from every element of these rows.
pub fn train(bags: &mut StoredBags, ids: &[i64]) -> Result<()> {
    let (_, pending) = bags.forward(&Batch::new(ids, &[0, ids.len() as i64]))?;
    bags.backward(pending, View::from(&[1.0f32; 4]).reshape(&[1, 4])?)
}

pub fn ids(bags: &mut StoredBags) -> Vec<i64> {
    bags.rows(0).unwrap().into_iter().map(|(id, _)| id).collect()
}

pub fn values(bags: &mut StoredBags, ids: &[i64]) -> Vec<f64> {
    let rows: Tensor = bags.read(0, None, ids).unwrap();
    to_f64(&Context::cpu(), &rows)
}

/// Runs a test on tables in memory, and on tables in a folder with room for five rows in RAM.
fn everywhere(builder: impl Fn() -> StoredBagsBuilder, test: impl Fn(&mut StoredBags)) {
    test(&mut builder().in_memory(&Context::cpu()).unwrap());
    let folder = tempfile::tempdir().unwrap();
    test(&mut builder().memory(550).open(&Context::cpu(), folder.path()).unwrap());
}

/// Rows cost their own bytes, and what narrow ones give up wide ones can use.
fn mixed_widths() {
    let builder = || {
        let plan = Plan::builder().table(0, 4).table(0, 1024).build().unwrap();
        StoredBags::builder(plan).growing().memory(1 << 20)
    };
    let fill = |bags: &mut StoredBags, table: usize, ids: std::ops::Range<i64>| {
        let dim = bags.plan().tables()[table].dim;
        let values: Vec<_> = ids.clone().flat_map(|id| vec![id as f32; dim]).collect();
        bags.set_time(ids.start as u64);
        bags.write(table, None, &ids.collect::<Vec<_>>(), &values)
    };
    let mut bags = builder().in_memory(&Context::cpu()).unwrap();
    train_first(&mut bags, &(0..10_000).collect::<Vec<_>>()).unwrap();
    assert_eq!((bags.max_rows(&[1, 0]), bags.max_rows(&[0, 1])), ((1 << 20) / 92, (1 << 20) / 4172));
    fill(&mut bags, 1, 0..30).unwrap();
    assert_error(fill(&mut bags, 1, 30..31), ErrorKind::OutOfMemory, &["limit"]);
    train_first(&mut bags, &[-1]).unwrap();

    let mut bags = builder().evict_by(EvictBy::Age).in_memory(&Context::cpu()).unwrap();
    for (table, written, least) in [(0, 0..11_000, 11_000), (1, 20_000..20_240, 240), (0, 30_000..41_000, 11_000)] {
        fill(&mut bags, table, written.clone()).unwrap();
        let kept: Vec<_> = bags.rows(table).unwrap().into_iter().map(|(id, _)| id).collect();
        assert!(kept.iter().filter(|id| written.contains(id)).count() >= least * 7 / 8);
        let rows = bags.read(table, None, &kept).unwrap();
        let rows = rows.view().as_slice::<f32>().unwrap().chunks(bags.plan().tables()[table].dim);
        assert!(rows.zip(kept).all(|(row, id)| row.iter().all(|&value| value == id as f32)));
    }
}

/// Trains these rows of the first of two tables.
fn train_first(bags: &mut StoredBags, ids: &[i64]) -> Result<()> {
    let (output, pending) = bags.forward(&Batch::new(ids, &[0, ids.len() as i64, ids.len() as i64]))?;
    bags.backward(pending, &output)
}

pub fn add(suite: &mut Suite) {
    suite.once("a_narrow_row_costs_only_its_own_bytes", mixed_widths);
    suite.on_devices("stored_tables_equal_whole_ones", |context| {
        let spec = Spec { dims: vec![8, 16, 8], bags: 8, table_dtype: DType::F16, ..Spec::default() };
        equals_whole_tables(context, spec, Optimizer::new(Algorithm::RowwiseAdagrad));
    });
    suite.on_hardware("every_kind_of_stored_table_equals_whole_ones", |context| {
        let mut decaying = Optimizer::new(Algorithm::RowwiseAdagrad);
        (decaying.weight_decay, decaying.weight_decay_mode) = (0.1, WeightDecayMode::Decoupled);
        decaying.global_decay = Some(GlobalDecay::default());
        let spec = Spec { dims: vec![7, 130, 33], weighted: true, ..Spec::default() };
        equals_whole_tables(
            context,
            Spec { variable: true, table_dtype: DType::BF16, ..spec.clone() },
            Algorithm::Adam.into(),
        );
        equals_whole_tables(context, Spec { pooling: Pooling::Mean, ..spec.clone() }, decaying);
        equals_whole_tables(
            context,
            Spec { pooling: Pooling::None, dims: vec![12; 3], ..spec },
            Algorithm::PartialRowwiseLamb.into(),
        );
    });

    suite.once("any_id_is_a_row_that_starts_from_the_seed", || {
        let odd = [i64::MIN, -1, 0, 1 << 40, i64::MAX];
        let first = |seed| values(&mut growing().seed(seed).in_memory(&Context::cpu()).unwrap(), &odd);
        let mut distinct = [first(0), first(1)].concat();
        distinct.sort_by(f64::total_cmp);
        distinct.dedup();
        assert!(distinct.len() == 40 && distinct.iter().all(|value| value.abs() <= 0.01));
        everywhere(growing, |bags| {
            bags.lookup(&Batch::new(&[5i64], &[0i64, 1])).unwrap();
            train(bags, &odd).unwrap();
            assert_eq!(ids(bags), odd);
            assert_eq!(
                values(bags, &odd),
                first(0).iter().map(|&value| f64::from(value as f32 - 1.0)).collect::<Vec<_>>()
            );
        });
    });
    suite.once("the_limit_evicts_the_oldest_or_the_rarest", || {
        for (by, gone) in [(EvictBy::Age, 0), (EvictBy::Count, 1)] {
            everywhere(
                || growing().max_rows(8).evict_by(by),
                |bags| {
                    let first = values(bags, &[gone]);
                    [0, 0, 1, 2, 3, 4, 5, 6, 7, 8].iter().for_each(|&id| train(bags, &[id]).unwrap());
                    assert_eq!(ids(bags), (0..9).filter(|&id| id != gone).collect::<Vec<_>>());
                    assert_eq!(values(bags, &[gone]), first);
                    train(bags, &(100..130).collect::<Vec<_>>()).unwrap();
                    assert_eq!((ids(bags).len(), bags.row_count(0).unwrap(), bags.statistics().evicted), (8, 8, 31));
                },
            );
        }
        let mut bags = growing().memory(100_000).evict_by(EvictBy::Age).in_memory(&Context::cpu()).unwrap();
        (0..100).for_each(|step| train(&mut bags, &(step * 100..step * 100 + 100).collect::<Vec<_>>()).unwrap());
        let kept = ids(&mut bags);
        assert!((900..100_000 / 16).contains(&kept.len()) && kept[0] >= 8800, "{} from {}", kept.len(), kept[0]);
    });
    suite.once("without_eviction_the_limit_is_an_error_that_changes_nothing", || {
        everywhere(
            || growing().max_rows(2),
            |bags| {
                train(bags, &[1]).unwrap();
                let before = values(bags, &[1]);
                assert_error(train(bags, &[1, 2, 3]), ErrorKind::OutOfMemory, &["limit of 2 rows"]);
                assert_eq!((values(bags, &[1]), ids(bags)), (before, vec![1]));
            },
        );
    });
    suite.once("rows_expire_by_age_and_by_decayed_count", || {
        everywhere(growing, |bags| {
            for (time, rows) in [(10, &[1, 2, 3, 4, 5, 6, 7][..]), (20, &[2, 3]), (30, &[3, 8])] {
                bags.set_time(time);
                train(bags, rows).unwrap();
            }
            assert_eq!((bags.evict(0, Expiry::new().with_max_age(10)).unwrap(), ids(bags)), (5, vec![2, 3, 8]));
            assert_eq!(bags.evict(0, Expiry::new().with_max_age(5).with_min_count(1.5)).unwrap(), 0);
            let halving = Expiry::new().with_decay(0.5).with_min_count(0.75);
            assert_eq!((bags.evict(0, halving).unwrap(), ids(bags)), (1, vec![2, 3]));
            assert_eq!((bags.evict(0, halving).unwrap(), ids(bags)), (1, vec![3]));
        });
    });
    suite.once("bad_input_to_a_store_is_named", || {
        let plan = || Plan::builder().table(5, 4).bounds_check(BoundsCheck::Fatal).build().unwrap();
        let context = Context::cpu();
        let invalid = ErrorKind::InvalidArgument;
        let [mut bags, mut other] = [(); 2].map(|()| StoredBags::builder(plan()).in_memory(&context).unwrap());
        assert_error(train(&mut bags, &[1, 5]), ErrorKind::OutOfBounds, &["`indices[1]`", "is 5"]);
        assert_error(bags.read(0, None, &[-1]), ErrorKind::OutOfBounds, &["`ids[0]`"]);
        assert_error(bags.read(1, None, &[0]), invalid, &["`table`"]);
        assert_error(bags.write(0, None, &[0], &[0.0f32; 3]), invalid, &["`values`"]);
        assert_error(bags.checkpoint(&[]), invalid, &["only in memory"]);
        let (output, pending) = other.forward(&Batch::new(&[1i64], &[0i64, 1])).unwrap();
        assert_error(bags.backward(pending, &output), invalid, &["`pending`"]);
        assert_error(StoredBags::builder(plan()).memory(9).in_memory(&context), invalid, &["`memory`", "9 bytes"]);
    });
}
