//! The hash table in front of a store: whatever its size, it changes no result.

use fastrand::Rng;
use fbgemm_cache::{EvictBy, Expiry, Pending, StoredBags, StoredBagsBuilder};
use fbgemm_core::internal::backend::{Allocation, Allocator};
use fbgemm_core::{Context, DType, Device, Error, ErrorKind, Result, Tensor};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Pooling};
use fbgemm_tbe_training_backward::{Algorithm, Optimizer, Slot, State, backward};
use fbgemm_tbe_training_forward::{Options, forward};
use fbgemm_testkit::{Suite, assert_error, floats, is_full, to_f64};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Growing tables give the bits of whole ones whose rows are their ids in order. Features share tables.
fn equals_whole_tables(context: &Context, ids_per_table: usize, bags: usize, cache_rows: usize) -> Result<()> {
    const DIMS: [usize; 3] = [8, 4, 8];
    const FEATURES: [usize; 4] = [2, 0, 1, 0];
    let mut rng = Rng::with_seed(1);
    let mut ids: BTreeSet<_> = [i64::MIN, -1, 0, i64::MAX].into();
    // Scattered ids fill the bins of their ranking evenly, and a cluster does not.
    ids.extend((4..ids_per_table).map(|id| if id % 3 == 0 { id as i64 } else { rng.i64(..) }));
    let ids = Vec::from_iter(ids);
    let plan = |rows| DIMS.iter().fold(Plan::builder().features(FEATURES), |plan, &dim| plan.table(rows, dim)).build();
    let whole = plan(ids.len())?;
    let optimizer = Optimizer::new(Algorithm::RowwiseAdagrad);
    let builder = StoredBags::builder(plan(0)?).growing().optimizer(optimizer).learning_rate(0.5);
    let mut grown = builder.cache_rows(cache_rows).in_memory(context)?;
    let all = |grown: &mut StoredBags, slot| -> Vec<f64> {
        (0..DIMS.len()).flat_map(|table| to_f64(&Context::cpu(), &grown.read(table, slot, &ids).unwrap())).collect()
    };
    let mut tables = floats(context, DType::F32, &all(&mut grown, None));
    let mut squares = context.zeros(DType::F32, &[whole.rows()])?;
    let rate = context.copy(&[0.5f32])?;

    for _ in 0..4 {
        let offsets = context.copy(&(0..=FEATURES.len() * bags).map(|bag| 3 * bag as i64).collect::<Vec<_>>())?;
        // A few hot rows have lookups in many of the update's tiles.
        let row = |_| if rng.bool() { rng.usize(..ids.len()) } else { rng.usize(..3) * (ids.len() / 3) };
        let rows: Vec<_> = (0..3 * FEATURES.len() * bags).map(row).collect();
        let as_rows = context.copy(&rows.iter().map(|&row| row as i64).collect::<Vec<_>>())?;
        let as_ids = context.copy(&rows.iter().map(|&row| ids[row]).collect::<Vec<_>>())?;
        let (expected, saved) = forward(context, &whole, &tables, &Batch::new(&as_rows, &offsets), Options::new())?;
        let (found, pending) = grown.forward(&Batch::new(&as_ids, &offsets))?;
        assert!(to_f64(context, &found) == to_f64(context, &expected), "{cache_rows} rows");
        let state = State::new(&mut tables, &rate).with_slot(Slot::Momentum1, &mut squares);
        backward(context, &whole, &optimizer, state, &saved, &found)?;
        grown.backward(pending, &found)?;
    }
    assert!(all(&mut grown, None) == to_f64(context, &tables), "{cache_rows} rows");
    assert!(all(&mut grown, Some(Slot::Momentum1)) == to_f64(context, &squares), "{cache_rows} rows");
    Ok(())
}

/// Two tables that start as zeros, and of which a gradient of -1 adds one to a row for each of its lookups.
fn counting() -> StoredBagsBuilder {
    let plan = Plan::builder().table(0, 4).table(0, 12).build().unwrap();
    StoredBags::builder(plan).growing().learning_rate(1.0).init_uniform(0.0, 0.0)
}

/// The ids of one bag in each table.
type Ids = [Vec<i64>; 2];

fn inputs(context: &Context, ids: &Ids) -> Result<[Tensor; 2]> {
    let offsets = [0, ids[0].len(), ids[0].len() + ids[1].len()].map(|offset| offset as i64);
    Ok([context.copy(&ids.concat())?, context.copy(&offsets)?])
}

/// The first column of each table's bag.
fn sums(context: &Context, output: &Tensor) -> [f64; 2] {
    let output = to_f64(context, output);
    [output[0], output[4]]
}

fn gradient(context: &Context) -> Result<Tensor> {
    context.copy(fbgemm_core::View::from(&[-1.0f32; 16]).reshape(&[1, 16])?)
}

fn train(context: &Context, bags: &mut StoredBags, ids: &Ids) -> Result<()> {
    let [indices, offsets] = inputs(context, ids)?;
    let (_, pending) = bags.forward(&Batch::new(&indices, &offsets))?;
    bags.backward(pending, &gradient(context)?)
}

/// The value, the time and the count of each row, by table and id.
type Rows = BTreeMap<(usize, i64), (f32, u64, f32)>;

fn contents(bags: &mut StoredBags) -> Result<Rows> {
    let mut rows = Rows::new();
    for table in 0..2 {
        let count = bags.row_count(table)?;
        let listed = bags.rows(table)?;
        assert_eq!(count, listed.len() as u64);
        for (id, usage) in listed {
            let value = bags.read(table, None, &[id])?.view().as_slice::<f32>()?[3];
            rows.insert((table, id), (value, usage.time, usage.count));
        }
    }
    Ok(rows)
}

#[derive(Default)]
struct Model {
    rows: Rows,
    sightings: BTreeMap<(usize, i64), u32>,
    time: u64,
}

impl Model {
    fn sums(&self, ids: &Ids) -> [f64; 2] {
        [0, 1].map(|table| {
            ids[table].iter().filter_map(|&id| self.rows.get(&(table, id))).map(|row| f64::from(row.0)).sum()
        })
    }

    fn update<'a>(&mut self, batches: impl Iterator<Item = &'a Ids>, admit_after: u32) {
        self.time += 1;
        let mut lookups = BTreeMap::<_, f32>::new();
        for (table, ids) in batches.flat_map(|ids| ids.iter().enumerate()) {
            ids.iter().for_each(|&id| *lookups.entry((table, id)).or_default() += 1.0);
        }
        for (key, lookups) in lookups {
            let sightings = self.sightings.entry(key).or_default();
            if !self.rows.contains_key(&key) && *sightings + 1 < admit_after {
                *sightings += 1;
                continue;
            }
            let row = self.rows.entry(key).or_default();
            *row = (row.0 + lookups, self.time, row.2 + 1.0);
        }
    }
}

/// Random calls, against a map of the rows that should exist.
fn follows_the_model(context: &Context, seed: u64, cache_rows: usize, admit_after: u32) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let folder = tempfile::tempdir().unwrap();
    let builder = counting().cache_rows(cache_rows).admit_after(admit_after).admission_memory(1 << 18);
    let mut bags = if seed.is_multiple_of(2) {
        builder.in_memory(context)?
    } else {
        builder.memory(4000).open(context, &folder)?
    };
    let mut model = Model::default();
    let mut open = Vec::<(Ids, Pending)>::new();
    let gradient = gradient(context)?;
    for number in 0..70 {
        let what = format!("move {number} with seed {seed}, {cache_rows} rows and {admit_after} sightings");
        let ids: Ids = [0, 1].map(|_| (0..rng.usize(..14)).map(|_| rng.i64(-20..20) << 58).collect());
        let [indices, offsets] = inputs(context, &ids)?;
        let batch = Batch::new(&indices, &offsets);
        let table = rng.usize(..2);
        match rng.u8(..20) {
            0 => assert_eq!(contents(&mut bags)?, model.rows, "{what}"),
            1 => {
                let dim = bags.plan().tables()[table].dim;
                bags.write(table, None, &ids[0], &vec![7.0f32; ids[0].len() * dim])?;
                for id in BTreeSet::from_iter(&ids[0]) {
                    let row = model.rows.entry((table, *id)).or_default();
                    *row = (7.0, model.time, row.2 + 1.0);
                }
            }
            2 => {
                bags.evict(table, Expiry::new().with_max_age(3))?;
                model.rows.retain(|&(own, _), row| own != table || model.time - row.1 <= 3);
            }
            3 => {
                bags.add_scores(table, &ids[0], &vec![0.5; ids[0].len()])?;
                for &id in &ids[0] {
                    model.rows.entry((table, id)).and_modify(|row| row.2 += 0.5);
                }
            }
            4 | 5 => bags.prefetch(&batch)?,
            6 => assert_eq!(sums(context, &bags.lookup(&batch)?), model.sums(&ids), "{what}"),
            7..13 => {
                let (output, pending) = bags.forward(&batch)?;
                assert_eq!(sums(context, &output), model.sums(&ids), "{what}");
                open.push((ids, pending));
            }
            _ if open.is_empty() => {
                let count = model.rows.keys().filter(|key| key.0 == table).count();
                assert_eq!(bags.row_count(table)?, count as u64, "{what}");
            }
            13 => assert!(bags.backward_accumulated(&[(&open[0].1, offsets.view())]).is_err(), "{what}"),
            action => {
                rng.shuffle(&mut open);
                let calls = open.split_off(if action == 14 { 0 } else { open.len() - 1 });
                bags.backward_accumulated(&calls.iter().map(|call| (&call.1, gradient.view())).collect::<Vec<_>>())?;
                model.update(calls.iter().map(|call| &call.0), admit_after);
            }
        }
    }
    assert_eq!(contents(&mut bags)?, model.rows, "seed {seed} with {cache_rows} rows");
    Ok(())
}

/// The sketch is so small that it forgets counts along the way.
fn resuming_admits_the_same_ids(context: &Context) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let builder = || counting().admit_after(3).admission_memory(1 << 12).cache_rows(400);
    let mut rng = Rng::with_seed(1);
    let mut unbroken = builder().in_memory(context)?;
    for _ in 0..6 {
        let mut resumed = builder().open(context, &folder)?;
        resumed.checkpoint(b"")?;
        for _ in 0..2 {
            let ids: Ids = [0, 1].map(|_| (0..20).map(|_| rng.i64(0..60)).collect());
            train(context, &mut unbroken, &ids)?;
            train(context, &mut resumed, &ids)?;
        }
        resumed.checkpoint(b"")?;
        assert_eq!(contents(&mut resumed)?, contents(&mut unbroken)?);
    }
    assert!(unbroken.row_count(0)? > 10);
    Ok(())
}

fn the_limit_holds(context: &Context) -> Result<()> {
    let batch = |step: i64| [vec![0, step, step + 100, step / 3], vec![step % 5, -step]];
    let at_limit = |context: &Context, cache_rows| {
        let mut bags = counting().max_rows(24).evict_by(EvictBy::Count).cache_rows(cache_rows).in_memory(context)?;
        (0..16).try_for_each(|step| train(context, &mut bags, &batch(step)))?;
        assert!(bags.statistics().evicted > 0);
        contents(&mut bags)
    };
    let expected = at_limit(&Context::cpu(), 0)?;
    assert_eq!([at_limit(context, 12)?, at_limit(context, 500)?], [expected.clone(), expected]);

    let mut bags = counting().max_rows(5).cache_rows(100).in_memory(context)?;
    train(context, &mut bags, &[vec![1, 2], vec![1]])?;
    assert_error(train(context, &mut bags, &[vec![1, 3, 4], vec![2]]), ErrorKind::OutOfMemory, &["limit of 5 rows"]);
    train(context, &mut bags, &[vec![1, 3, 3, 3], vec![2]])?;
    let values: Vec<_> = contents(&mut bags)?.into_values().map(|row| row.0).collect();
    assert_eq!(values, [2.0, 1.0, 3.0, 1.0, 1.0]);
    Ok(())
}

/// Rows that come back now and then stay in the cache, although far more that never do pass through between their
/// turns.
fn rows_in_use_outlast_newer_ones(context: &Context) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let plan = Plan::builder().table(0, 4).table(0, 4).build()?;
    // RAM keeps next to nothing, so a hit is one in the cache.
    let mut bags = StoredBags::builder(plan).growing().cache_rows(64).memory(400).open(context, &folder)?;
    let mut step = |ids: std::ops::Range<i64>| {
        let [indices, offsets] = inputs(context, &[ids.collect(), vec![]])?;
        let before = bags.statistics().hits;
        let (output, pending) = bags.forward(&Batch::new(&indices, &offsets))?;
        bags.backward(pending, &output).map(|()| bags.statistics().hits - before)
    };
    (0..4).try_for_each(|_| step(0..16).map(drop))?;
    for turn in 1..4 {
        (0..5).map(|number| 1000 * turn + 16 * number).try_for_each(|first| step(first..first + 16).map(drop))?;
        assert_eq!(step(0..16)?, 16);
    }
    Ok(())
}

/// An update takes over its lookup's slots only if no call in between has given them to other rows.
fn an_update_finds_its_rows_after_any_call(context: &Context) -> Result<()> {
    let [indices, offsets] = inputs(context, &[vec![1, 2], vec![3]])?;
    let [other_indices, other_offsets] = inputs(context, &[vec![7, 8], vec![9]])?;
    let other = Batch::new(&other_indices, &other_offsets);
    for call in 0..5 {
        let mut bags = counting().init_uniform(4.0, 4.0).cache_rows(100).in_memory(context)?;
        train(context, &mut bags, &[vec![1], vec![]])?;
        let (_, pending) = bags.forward(&Batch::new(&indices, &offsets))?;
        let mut expected = [6.0, 5.0, 5.0];
        match call {
            0 => {}
            1 => drop(bags.lookup(&other)?),
            2 => {
                bags.write(0, None, &[2], &[0.0f32; 4])?;
                expected[1] = 1.0;
            }
            3 => {
                bags.evict(0, Expiry::new().with_min_count(9.0))?;
                expected[0] = 5.0;
            }
            _ => {
                bags.backward_accumulated(&[(&pending, gradient(context)?.view())])?;
                expected = [7.0, 6.0, 6.0];
            }
        }
        bags.backward(pending, &gradient(context)?)?;
        let found = contents(&mut bags)?.into_iter().map(|(key, row)| (key, row.0));
        assert_eq!(Vec::from_iter(found), Vec::from_iter([(0, 1), (0, 2), (1, 3)].into_iter().zip(expected)), "{call}");
    }
    Ok(())
}

/// A device's memory, until that is marked as full.
struct Exhaustible {
    device: Context,
    is_full: AtomicBool,
}

// SAFETY: the memory is that of a new tensor on the device, which the allocation owns.
unsafe impl Allocator for Exhaustible {
    fn allocate(&self, _: Device, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        if self.is_full.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::OutOfMemory, "the device is full"));
        }
        let tensor = self.device.zeros(dtype, shape)?;
        // SAFETY: as above.
        Ok(unsafe { Allocation::new(tensor.data(), tensor) })
    }
}

fn a_full_device_can_still_save(context: &Context) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let memory = Arc::new(Exhaustible { device: context.clone(), is_full: AtomicBool::new(false) });
    let limited = context.clone().with_allocator(memory.clone());
    let mut bags = counting().cache_rows(100).open(&limited, &folder)?;
    let ids = [vec![1, 2, 2], vec![7]];
    train(context, &mut bags, &ids)?;
    memory.is_full.store(true, Ordering::Relaxed);
    assert_error(train(context, &mut bags, &ids), ErrorKind::OutOfMemory, &["the device is full"]);
    bags.checkpoint(b"")?;
    drop(bags);
    let saved = contents(&mut counting().open(context, &folder)?)?;
    assert_eq!(saved.into_values().map(|row| row.0).collect::<Vec<_>>(), [1.0, 2.0, 1.0]);
    Ok(())
}

/// A child lacks the pages that a GPU reaches, until the tables have left that GPU.
#[cfg(target_os = "linux")]
fn a_forked_process_is_refused_pinned_rows(context: &Context) -> Result<()> {
    let mut bags = counting().in_memory(context)?;
    let child_can_read = |bags: &mut StoredBags| {
        let expected = contents(bags).unwrap();
        let mut status = 0;
        // SAFETY: the child takes no lock but the allocator's, and never returns.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit(match contents(bags) {
                    Ok(found) if found == expected => 0,
                    Err(error) if error.to_string().contains("a forked process cannot use") => 1,
                    _ => 2,
                });
            }
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
        }
        assert!(libc::WIFEXITED(status) && libc::WEXITSTATUS(status) < 2, "{status}");
        libc::WEXITSTATUS(status) == 0
    };
    train(context, &mut bags, &[vec![1, 2], vec![3]])?;
    let mut probe = vec![0u8; 1 << 20];
    // SAFETY: the pin is dropped at once.
    let can_pin = unsafe { fbgemm_gpu::Stream::open(context)?.pin(probe.as_mut_ptr(), probe.len()) }.is_some();
    assert_eq!(child_can_read(&mut bags), !can_pin);
    bags.set_context(&Context::cpu());
    train(&Context::cpu(), &mut bags, &[vec![1, 4], vec![]])?;
    assert!(child_can_read(&mut bags));
    Ok(())
}

/// A graph's kernels get no help from the host.
fn replays_refuse_what_they_cannot_serve(context: &Context) -> Result<()> {
    let first = [vec![1, 2, 3], vec![]];
    let replay = |bags: &mut StoredBags, ids: Vec<i64>| {
        bags.pretend_capture(true);
        let result = train(context, bags, &[ids, vec![]]);
        bags.pretend_capture(false);
        result
    };
    let values = |bags: &mut StoredBags| Ok(contents(bags)?.into_values().map(|row| row.0).collect::<Vec<_>>());
    let mut bags = counting().cache_rows(16).max_rows(100).in_memory(context)?;
    assert_error(replay(&mut bags, vec![1]), ErrorKind::InvalidArgument, &["cannot be captured", "before a step"]);
    train(context, &mut bags, &first)?;
    bags.attach(b"three rows")?;
    replay(&mut bags, vec![3, 4])?;
    assert_error(replay(&mut bags, (0..40).collect()), ErrorKind::OutOfMemory, &["no rows for 36 ids", "has room for"]);
    assert_eq!((values(&mut bags)?, bags.current_attachment()?, bags.step()?), (vec![1.0, 1.0, 2.0, 1.0], &[][..], 2));

    bags.evict(0, Expiry::new().with_min_count(2.0))?;
    bags.prepare_replays()?;
    replay(&mut bags, vec![3, 4])?;
    assert_eq!(values(&mut bags)?, [3.0, 1.0]);
    bags.write(0, None, &(100..140).collect::<Vec<_>>(), &[0.0f32; 160])?;
    assert_error(replay(&mut bags, vec![3]), ErrorKind::InvalidArgument, &["cannot be captured", "not in the cache"]);

    let mut bags = counting().cache_rows(100).max_rows(4).in_memory(context)?;
    train(context, &mut bags, &first)?;
    assert_error(replay(&mut bags, vec![1, 4, 5]), ErrorKind::OutOfMemory, &["limit allows 1 more"]);
    assert_eq!((values(&mut bags)?, bags.step()?), (vec![1.0; 3], 1));
    Result::Ok(())
}

/// A GPU reports a bad index after the calls have returned, and they must have changed nothing.
fn a_fatal_batch_makes_no_row(context: &Context) -> Result<()> {
    let context = &context.clone().with_strict(false);
    let plan = Plan::builder().table(9, 4).table(9, 12).bounds_check(BoundsCheck::Fatal).build()?;
    let mut bags = StoredBags::builder(plan).cache_rows(100).in_memory(context)?;
    let result = train(context, &mut bags, &[vec![1, 9], vec![2]]).and_then(|()| context.check());
    assert_error(result, ErrorKind::OutOfBounds, &["`indices[1]`", "is 9"]);
    assert_eq!((contents(&mut bags)?.len(), bags.step()?), (0, 0));
    Ok(())
}

fn admission_has_bounded_memory() -> Result<()> {
    let context = &Context::cpu();
    let mut bags = counting().admit_after(3).admission_memory(1 << 14).cache_rows(1000).in_memory(context)?;
    // The counts have room for 256 sightings at a time, and these are 50,000. Id -1 comes in every other batch.
    for step in 0..500 {
        let returning = if step % 2 == 0 { vec![-1] } else { vec![] };
        train(context, &mut bags, &[(100 * step..100 * step + 100).collect(), returning])?;
    }
    // At most 0.4 of the cells have a count, and a chance admission needs all four of an id's to have two.
    assert!(bags.row_count(0)? < (50_000.0 * 0.4f64.powi(4)) as u64, "{}", bags.row_count(0)?);
    assert_eq!(bags.read(1, None, &[-1])?.view().as_slice::<f32>()?[0], 248.0);
    for (builder, name) in
        [(counting().admit_after(0), "`admit_after`"), (counting().admission_memory(9), "`admission_memory`")]
    {
        assert_error(builder.in_memory(context), ErrorKind::InvalidArgument, &[name]);
    }
    Ok(())
}

/// The device draws a new row as the host does, and rounds it as it would under any other slot.
fn new_rows_start_alike(context: &Context) -> Result<()> {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let trained = |growing: bool, cache_rows| {
            let plan = Plan::builder().table(50, 7).table(50, 7).table_dtype(dtype).pooling(Pooling::None).build()?;
            let builder = StoredBags::builder(plan).seed(5).init_uniform(-0.3, 0.9).cache_rows(cache_rows);
            let mut bags = if growing { builder.growing() } else { builder }.in_memory(context)?;
            let read = |bags: &mut StoredBags| -> Vec<f64> {
                [0, 1].iter().flat_map(|&t| to_f64(&Context::cpu(), &bags.read(t, None, &[49, 3]).unwrap())).collect()
            };
            for _ in 0..2 {
                let [indices, offsets] = inputs(context, &[vec![49, 3], vec![49, 3]])?;
                let (output, pending) = bags.forward(&Batch::new(&indices, &offsets))?;
                assert_eq!(to_f64(context, &output), read(&mut bags));
                bags.backward(pending, &output)?;
            }
            Result::<_>::Ok(read(&mut bags))
        };
        // A number of rows that follows from a virtual size allocates nothing like it.
        assert_eq!(trained(true, 0)?, trained(true, usize::MAX)?);
        assert_eq!(trained(false, 0)?, trained(false, usize::MAX)?);
    }
    Ok(())
}

pub fn add(suite: &mut Suite) {
    suite.on_devices_sparingly("growing_tables_equal_whole_ones", |context| {
        [0, 300, 2000].into_iter().try_for_each(|rows| equals_whole_tables(context, 150, 40, rows)).unwrap();
    });
    let large = |context: &Context| {
        [100_000, 1 << 20].into_iter().try_for_each(|rows| equals_whole_tables(context, 50_000, 22_000, rows)).unwrap();
    };
    // Here the side stream has fewer blocks than the kernels of the ranking would take.
    suite.on_real_gpus("millions_of_ids_are_ranked", |context| {
        equals_whole_tables(context, 200_000, 250_000, 1 << 20).unwrap()
    });
    let name = "large_growing_tables_equal_whole_ones";
    if is_full() {
        suite.on_devices(name, large)
    } else {
        suite.on_real_gpus(name, large)
    }
    suite.on_devices_sparingly("the_cache_follows_a_model_of_its_rows", |context| {
        for seed in 0..if is_full() { 60 } else { 6 } {
            let admit_after = if seed % 6 >= 4 { 3 } else { 1 };
            follows_the_model(context, seed, [40, 1000, 0, 24, 1000, 40][seed as usize % 6], admit_after).unwrap();
        }
    });
    suite.on_devices_sparingly("the_limit_holds_above_the_cache", |context| the_limit_holds(context).unwrap());
    suite.on_devices_sparingly("new_rows_start_alike_everywhere", |context| new_rows_start_alike(context).unwrap());
    suite.on_devices_sparingly("a_fatal_batch_makes_no_row", |context| a_fatal_batch_makes_no_row(context).unwrap());
    suite.on_devices_sparingly("rows_in_use_outlast_newer_ones", |context| {
        rows_in_use_outlast_newer_ones(context).unwrap()
    });
    suite.on_devices_sparingly("an_update_finds_its_rows_after_any_call", |context| {
        an_update_finds_its_rows_after_any_call(context).unwrap()
    });
    #[cfg(target_os = "linux")]
    suite.on_gpus_sparingly("a_forked_process_is_refused_pinned_rows", |context| {
        a_forked_process_is_refused_pinned_rows(context).unwrap()
    });
    suite.on_gpus("a_full_device_can_still_save", |context| a_full_device_can_still_save(context).unwrap());
    suite.on_gpus("replays_refuse_what_they_cannot_serve", |context| {
        replays_refuse_what_they_cannot_serve(context).unwrap()
    });
    suite
        .on_devices_sparingly("resuming_admits_the_same_ids", |context| resuming_admits_the_same_ids(context).unwrap());
    suite.once("admission_has_bounded_memory", || admission_has_bounded_memory().unwrap());
}
