//! Eviction from growing tables, and serving tables that follow them.

use fbgemm::cache::{Changes, EvictBy, Expiry, StoredBags, StoredBagsBuilder};
use fbgemm::inference::{self, GrowingBags, RowType, ops};
use fbgemm::tbe::{Algorithm, Batch, Plan};
use fbgemm::{Context, DType, ErrorKind, Result};
use fbgemm_testkit::{Suite, assert_error, floats, to_f64};

const DIM: usize = 4;

/// Two tables, with RAM for only a few of their rows if they have a directory.
fn trainer() -> StoredBagsBuilder {
    let plan = Plan::builder().table(0, DIM).table(0, DIM).build().unwrap();
    StoredBags::builder(plan).growing().optimizer(Algorithm::Sgd).learning_rate(0.25).memory(4000)
}

fn serving_plan() -> inference::Plan {
    inference::Plan::builder().table(1, DIM, RowType::F16).table(1, DIM, RowType::Int8).build().unwrap()
}

fn server() -> GrowingBags {
    GrowingBags::new(serving_plan(), 1 << 20).unwrap()
}

/// One update of these ids of each table.
fn train(context: &Context, bags: &mut StoredBags, ids: [&[i64]; 2]) -> Result<()> {
    let indices = context.copy(&ids.concat())?;
    let offsets = context.copy(&[0, ids[0].len() as i64, indices.view().len() as i64])?;
    let (_, pending) = bags.forward(&Batch::new(&indices, &offsets))?;
    let gradient = floats(context, DType::F32, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    bags.backward(pending, gradient.view().reshape(&[1, 2 * DIM])?)
}

fn ids(bags: &mut StoredBags, table: usize) -> Vec<i64> {
    bags.rows(table).unwrap().iter().map(|&(id, _)| id).collect()
}

/// In RAM, and in a directory.
fn everywhere(context: &Context, builder: impl Fn() -> StoredBagsBuilder, body: impl Fn(&mut StoredBags)) {
    body(&mut builder().memory(1 << 20).in_memory(context).unwrap());
    let folder = tempfile::tempdir().unwrap();
    body(&mut builder().open(context, &folder).unwrap());
}

/// The server has exactly the trainer's rows, quantized.
fn assert_current(server: &mut GrowingBags, bags: &mut StoredBags) {
    let cpu = Context::cpu();
    for (table, dtype) in [DType::F16, DType::F32].into_iter().enumerate() {
        let expected = ids(bags, table);
        let found: Vec<_> = server.rows(table).unwrap().iter().map(|&(id, _)| id).collect();
        assert_eq!(found, expected);
        let values = floats(&cpu, dtype, &to_f64(&cpu, &bags.read(table, None, &expected).unwrap()));
        let values = values.view().reshape(&[expected.len(), DIM]).unwrap();
        let rows = ops::quantize_rows(&cpu, &serving_plan(), table, values).unwrap();
        let served = server.read(&cpu, table, &expected).unwrap();
        assert_eq!(served.view().as_bytes().unwrap(), rows.view().as_bytes().unwrap());
    }
}

fn rows_in(changes: &Changes) -> usize {
    changes.tables.iter().map(|table| table.ids.len() + table.evicted.len()).sum()
}

/// Three servers ask at their own paces, lose chunks and restart, while the trainer trains, evicts and crashes.
fn servers_follow(context: &Context, seed: u64, actions: usize) {
    let cpu = Context::cpu();
    let mut rng = fastrand::Rng::with_seed(seed);
    let folder = tempfile::tempdir().unwrap();
    let open_trainer = || {
        let builder = trainer().max_rows(50).evict_by(EvictBy::Age);
        let mut bags = builder.open(context, folder.path().join("trainer")).unwrap();
        bags.set_max_tracked_changes(90).unwrap();
        bags
    };
    let open_server = || GrowingBags::open(serving_plan(), 4000, folder.path().join("server")).unwrap();
    let mut bags = open_trainer();
    let mut servers = vec![server(), server(), open_server()];
    let [mut full, mut incremental, mut evicted] = [0; 3];
    for _ in 0..actions {
        let mut draw = || (0..rng.usize(..5)).map(|_| rng.i64(-20..20) << 58).collect::<Vec<_>>();
        let drawn = [draw(), draw()];
        match rng.usize(..100) {
            0..25 => train(context, &mut bags, [&drawn[0], &drawn[1]]).unwrap(),
            25..30 => bags.write(1, None, &drawn[0], &vec![rng.f32(); drawn[0].len() * DIM]).unwrap(),
            30..33 => _ = bags.evict(rng.usize(..2), Expiry::new().with_kept_rows(12)).unwrap(),
            33..36 => bags.checkpoint(&[]).unwrap(),
            36 => {
                drop(bags);
                bags = open_trainer();
            }
            37..40 => servers[2].checkpoint().unwrap(),
            40..42 => {
                servers.pop();
                servers.push(open_server());
            }
            _ => {
                let server = &mut servers[[0, 0, 0, 0, 0, 0, 2, 2, 2, 1][rng.usize(..10)]];
                let max_rows = [1, 7, 20, 200][rng.usize(..4)];
                let changes = bags.changes(&server.marks(), max_rows).unwrap_or_else(|error| {
                    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
                    bags.changes(&[], max_rows).unwrap()
                });
                assert!(rows_in(&changes) <= max_rows);
                if rng.usize(..10) == 0 {
                    continue;
                }
                let sent: Changes = serde_json::from_str(&serde_json::to_string(&changes).unwrap()).unwrap();
                server.apply(&cpu, &sent, 0).unwrap();
                if changes.is_last {
                    assert_current(server, &mut bags);
                    full += usize::from(changes.since.is_none());
                    incremental += usize::from(changes.since.is_some());
                    evicted += changes.tables[0].evicted.len();
                }
            }
        }
    }
    assert!(full > 0 && incremental > 3 * full && evicted > 0, "{full} {incremental} {evicted}");
}

fn only_changes_are_sent() {
    let cpu = Context::cpu();
    let mut bags = trainer().memory(1 << 20).in_memory(&cpu).unwrap();
    train(&cpu, &mut bags, [&[1, 2, 3, 4], &[9]]).unwrap();
    let first = bags.changes(&[], 100).unwrap();
    assert!(first.since.is_none() && first.is_last && rows_in(&first) == 5);
    for _ in 0..3 {
        train(&cpu, &mut bags, [&[2, 5], &[]]).unwrap();
    }
    assert_eq!(bags.evict(0, Expiry::new().with_min_count(2.0)).unwrap(), 3);
    train(&cpu, &mut bags, [&[3], &[]]).unwrap();
    let second = bags.changes(&[first.mark], 100).unwrap();
    assert_eq!((&second.tables[0].ids[..], &second.tables[0].evicted[..]), (&[2, 3, 5][..], &[1, 4][..]));
    assert_eq!((rows_in(&second), second.since), (5, Some(first.mark)));
    assert_eq!(bags.changes(&[first.mark], 100).unwrap(), second);
    assert_eq!(rows_in(&bags.changes(&[second.mark], 100).unwrap()), 0);
}

fn nothing_is_skipped() {
    let cpu = Context::cpu();
    let invalid = ErrorKind::InvalidArgument;
    let mut bags = trainer().memory(1 << 20).in_memory(&cpu).unwrap();
    let mut served = server();
    train(&cpu, &mut bags, [&[1, 2, 3], &[9]]).unwrap();
    let first = bags.changes(&[], 2).unwrap();
    let second = bags.changes(&[first.mark], 2).unwrap();
    assert_error(served.apply(&cpu, &second, 0), invalid, &["`changes` does not follow"]);
    served.apply(&cpu, &first, 0).unwrap();

    let spoil = |change: fn(&mut Changes)| {
        let mut spoilt = second.clone();
        change(&mut spoilt);
        spoilt
    };
    assert_error(served.apply(&cpu, &spoil(|own| own.tables[1].rows.truncate(1)), 0), invalid, &["1 rows of 4"]);
    assert_error(served.apply(&cpu, &spoil(|own| own.tables[1].table = 0), 0), invalid, &["table 0 twice"]);
    assert!(served.apply(&cpu, &spoil(|own| own.tables[1].rows[0] = 1e30), 0).is_err());
    assert_eq!((served.marks(), served.row_count(0).unwrap()), (vec![first.mark], 2));
    served.apply(&cpu, &second, 0).unwrap();
    assert_current(&mut served, &mut bags);
    assert_error(served.apply(&cpu, &second, 0), invalid, &["`changes` does not follow"]);

    bags.set_max_tracked_changes(2).unwrap();
    let begun = bags.changes(&[], 1).unwrap();
    train(&cpu, &mut bags, [&[4, 5, 6], &[]]).unwrap();
    assert_error(bags.changes(&[begun.mark], 1), ErrorKind::OutOfMemory, &["`max_tracked_changes`"]);
    assert_eq!(bags.changes(&[second.mark], 1).unwrap().since, None);
    assert_error(bags.changes(&[], 0), invalid, &["`max_rows`"]);
    assert_error(bags.set_max_tracked_changes(0), invalid, &["`max_tracked_changes`"]);
}

fn fixed_tables_are_exported_whole() {
    let cpu = Context::cpu();
    let plan = Plan::builder().table(5, DIM).table(3, DIM).table_dtype(DType::F16).build().unwrap();
    let mut bags = StoredBags::builder(plan).in_memory(&cpu).unwrap();
    train(&cpu, &mut bags, [&[1], &[]]).unwrap();
    let all = bags.changes(&[], 100).unwrap();
    assert_eq!((&all.tables[0].ids[..], &all.tables[1].ids[..]), (&[0, 1, 2, 3, 4][..], &[0, 1, 2][..]));
    bags.evict(0, Expiry::new().with_kept_rows(0)).unwrap();
    let reset = &bags.changes(&[all.mark], 100).unwrap().tables[0];
    let rows: Vec<_> = reset.rows.iter().map(|&value| f64::from(value)).collect();
    assert_eq!((&reset.ids[..], rows), (&[1][..], to_f64(&cpu, &bags.read(0, None, &[1]).unwrap())));
}

fn by_norm_and_score(context: &Context) {
    everywhere(context, trainer, |bags| {
        let all: Vec<i64> = (0..100).collect();
        let values: Vec<_> = all.iter().flat_map(|&id| [0.0, 3.0 * id as f32, 0.0, -4.0 * id as f32]).collect();
        bags.write(0, None, &all, &values).unwrap();
        assert_eq!(bags.evict(0, Expiry::new().with_min_norm(50.0)).unwrap(), 10);
        assert_eq!(bags.evict(0, Expiry::new().with_min_norm(100.0).with_max_age(5)).unwrap(), 0);
        assert_eq!(ids(bags, 0), all[10..]);

        bags.count_updates(false).unwrap();
        train(context, bags, [&[], &all]).unwrap();
        train(context, bags, [&[], &[50]]).unwrap();
        bags.add_scores(1, &[7, 3, 7, 1000, 20, 99], &[1.0, 1.5, 1.0, 9.0, 0.5, -1.0]).unwrap();
        assert_eq!(bags.evict(1, Expiry::new().with_kept_rows(99)).unwrap(), 1);
        assert_eq!(ids(bags, 1), all[..99]);
        assert_eq!(bags.evict(1, Expiry::new().with_kept_rows(4).with_decay(0.5)).unwrap(), 95);
        let counts: Vec<_> = bags.rows(1).unwrap().iter().map(|&(id, usage)| (id, usage.count)).collect();
        assert_eq!(counts, [(3, 0.75), (7, 1.0), (20, 0.25), (50, 0.0)]);

        let invalid = ErrorKind::InvalidArgument;
        assert_error(bags.add_scores(1, &[3, 7], &[1.0, f32::NAN]), invalid, &["`scores`", "NaN"]);
        assert_error(bags.add_scores(1, &[3], &[]), invalid, &["`scores`"]);
        assert_error(bags.evict(0, Expiry::new().with_min_norm(f32::NAN)), invalid, &["norm of NaN"]);
    });
}

fn protected_tables_stay(context: &Context) {
    everywhere(
        context,
        || trainer().max_rows(6).evict_by(EvictBy::Age),
        |bags| {
            bags.protect(0).unwrap();
            train(context, bags, [&[1, 2, 3], &[]]).unwrap();
            (0..10).for_each(|id| train(context, bags, [&[], &[id]]).unwrap());
            assert_eq!([ids(bags, 0), ids(bags, 1)], [[1, 2, 3], [7, 8, 9]]);
            let result = train(context, bags, [&[4, 5, 6, 7], &[]]);
            assert_error(result, ErrorKind::OutOfMemory, &["limit of 6 rows"]);
        },
    );
}

pub fn add(suite: &mut Suite) {
    suite.on_devices_sparingly("growing_tables_keep_their_servers_current", |context| {
        (0..2).for_each(|seed| servers_follow(context, seed, 500));
    });
    suite.once("growing_tables_send_only_their_changes", only_changes_are_sent);
    suite.once("growing_servers_skip_no_chunk", nothing_is_skipped);
    suite.once("growing_servers_get_all_rows_of_fixed_tables", fixed_tables_are_exported_whole);
    suite.on_devices_sparingly("growing_tables_evict_by_norm_and_score", by_norm_and_score);
    suite.on_hardware("growing_tables_that_are_protected_lose_no_row", protected_tables_stay);
}
