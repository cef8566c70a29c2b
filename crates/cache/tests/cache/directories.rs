//! The files of a store: what damage to them does, how much is written to them, and how large they get.

use crate::stored::{growing, ids, train, values};
use fastrand::Rng;
use fbgemm_cache::{Expiry, StoredBags, Usage, inspect_store};
use fbgemm_core::{Context, DType, ErrorKind, Result};
use fbgemm_tbe_common::{Batch, Plan};
use fbgemm_tbe_training_backward::Algorithm;
use fbgemm_testkit::{Suite, assert_error};
use redb::{Database, TableDefinition};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// The bytes of a directory's files, by name.
pub type Files = BTreeMap<String, Vec<u8>>;

pub fn read_files(folder: &Path) -> Files {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

/// Makes these all the files of a directory.
pub fn write_files(folder: &Path, files: &Files) {
    fs::read_dir(folder).unwrap().for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
    files.iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
}

/// The rows that exist in the first table, their weights, and the attachment.
pub type Contents = (Vec<(i64, Usage)>, Vec<u8>, Vec<u8>);

pub fn contents(bags: &mut StoredBags) -> Result<Contents> {
    let rows = bags.rows(0)?;
    let weights = bags.read(0, None, &rows.iter().map(|&(id, _)| id).collect::<Vec<_>>())?;
    Ok((rows, weights.view().as_bytes()?.to_vec(), bags.attachment().to_vec()))
}

/// Turns a directory of one table with SGD, whose last checkpoint has these contents, into one of version 1.
pub fn downgrade(folder: &Path, (rows, weights, attachment): &Contents) {
    let description = fs::read_to_string(folder.join("store.json")).unwrap();
    let description = description.replace("\"version\": 2", "\"version\": 1");
    write_files(folder, &Files::from([("store.json".into(), description.into_bytes())]));
    let database = Database::create(folder.join("rows.redb")).unwrap();
    let transaction = database.begin_write().unwrap();
    let mut table = transaction.open_table(TableDefinition::<i64, &[u8]>::new("rows.0")).unwrap();
    for ((id, usage), row) in rows.iter().zip(weights.chunks(weights.len() / rows.len())) {
        table.insert(id, &[&usage.time.to_le_bytes()[..], &usage.count.to_le_bytes(), row].concat()[..]).unwrap();
    }
    let mut state = transaction.open_table(TableDefinition::<&str, &[u8]>::new("state")).unwrap();
    state.insert("store", format!("[9,[{}]]", rows.len()).as_bytes()).unwrap();
    state.insert("progress", &br#"{"step":9,"updates":9}"#[..]).unwrap();
    state.insert("attachment", &attachment[..]).unwrap();
    drop((table, state));
    transaction.commit().unwrap();
}

/// A directory with two checkpoints behind it, which has several segments and runs. Returns what the last holds.
fn trained(folder: &Path) -> Contents {
    let mut bags = growing().open(&Context::cpu(), folder).unwrap();
    for (rows, attachment) in [(1600, b"one"), (200, b"two")] {
        train(&mut bags, &(0..rows).collect::<Vec<_>>()).unwrap();
        bags.checkpoint(attachment).unwrap();
    }
    contents(&mut bags).unwrap()
}

fn refusals() {
    let folder = tempfile::tempdir().unwrap();
    let context = Context::cpu();
    let mut bags = growing().seed(3).open(&context, &folder).unwrap();
    assert_error(growing().open(&context, &folder), ErrorKind::Io, &["has a writer already"]);
    assert_error(inspect_store(&folder), ErrorKind::Io, &["has a writer already"]);
    train(&mut bags, &[1]).unwrap();
    bags.checkpoint(b"one").unwrap();
    let expected = values(&mut bags, &[1, 2]);
    train(&mut bags, &[1, 2]).unwrap();
    drop(bags);
    let mut bags = growing().seed(4).open(&context, &folder).unwrap();
    assert_eq!((values(&mut bags, &[1, 2]), ids(&mut bags), bags.attachment()), (expected, vec![1], &b"one"[..]));
    drop(bags);
    assert_error(growing().optimizer(Algorithm::Adam).open(&context, &folder), ErrorKind::Format, &["other tables"]);

    trained(folder.path());
    let whole = read_files(folder.path());
    let refused = |name: &str, bytes: Option<&[u8]>, message: &str| {
        let mut files = whole.clone();
        files.remove(name);
        files.extend(bytes.map(|bytes| (name.to_owned(), bytes.to_vec())));
        write_files(folder.path(), &files);
        assert_error(inspect_store(&folder), ErrorKind::Format, &[message]);
        assert_error(growing().open(&context, &folder), ErrorKind::Format, &[message]);
        assert!(read_files(folder.path()).keys().eq(files.keys()), "a file was removed along with {name}");
    };
    let text = std::str::from_utf8(&whole["store.json"]).unwrap();
    for (version, message) in [(3, "version 3"), (1, "is damaged")] {
        let changed = text.replace("\"version\": 2", &format!("\"version\": {version}"));
        refused("store.json", Some(changed.as_bytes()), message);
    }
    for (name, bytes) in whole.iter().filter(|(name, _)| *name != "lock") {
        refused(name, None, name);
        for damaged in [&bytes[..bytes.len() / 2], &bytes[1..], &[]] {
            refused(name, Some(damaged), "damaged");
        }
    }

    write_files(folder.path(), &whole);
    fs::write(folder.path().join("store.json"), format!("\u{FEFF}{}", text.replace('\n', "\r\n"))).unwrap();
    fs::write(folder.path().join("my.rows"), "not the store's").unwrap();
    growing().open(&context, &folder).unwrap();
    assert!(folder.path().join("my.rows").exists());
    assert_error(inspect_store(folder.path().join("none")), ErrorKind::Io, &["none"]);
}

/// Whatever bit is flipped, before or after opening, the directory gives its last checkpoint or an error.
fn flipped_bits() {
    let folder = tempfile::tempdir().unwrap();
    let context = Context::cpu();
    let expected = trained(folder.path());
    let whole = read_files(folder.path());
    assert_eq!(whole.len(), 7, "{:?}", whole.keys());
    let mut rng = Rng::with_seed(1);
    for (name, bytes) in whole.iter().filter(|(name, _)| *name != "lock") {
        let is_read_later = name.ends_with(".rows") || name.ends_with(".index");
        let in_use: Vec<_> = (0..bytes.len()).filter(|&at| is_read_later || bytes[at] != 0).collect();
        let mut positions: Vec<_> = (0..24).map(|_| in_use[rng.usize(..in_use.len())]).collect();
        positions.extend(if is_read_later { (0..30).step_by(4) } else { (0..320).step_by(3) });
        let mut refused = 0;
        for at in positions {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1 << rng.u8(..8);
            write_files(folder.path(), &whole);
            let early = rng.bool().then(|| growing().open(&context, &folder)).filter(|_| is_read_later);
            fs::write(folder.path().join(name), damaged).unwrap();
            let found = early.unwrap_or_else(|| growing().open(&context, &folder));
            assert!(found.is_ok() || !is_read_later, "opening has read {name}");
            match found.and_then(|mut bags| contents(&mut bags)) {
                Ok(found) => assert!(found == expected, "byte {at} of {name}"),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Format, "{error}");
                    refused += 1;
                }
            }
            if is_read_later {
                assert_error(inspect_store(&folder), ErrorKind::Format, &[name]);
            }
        }
        assert!(refused > 0, "{name}");
    }
}

/// A process that was killed has not closed its database, whose header still points to two commits.
fn no_return_to_an_older_checkpoint() {
    let [live, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let mut bags = growing().open(&Context::cpu(), &live).unwrap();
    for attachment in [b"one", b"two"] {
        bags.checkpoint(attachment).unwrap();
    }
    let whole = read_files(live.path());
    let flags = (0..8).map(|bit| (9, 1 << bit));
    let commits = (64..320).step_by(16).map(|at| (at, 1));
    let attachment = whole["rows.redb"].windows(3).rposition(|bytes| bytes == b"two").unwrap();
    for (at, bit) in flags.chain(commits).chain([(attachment, 1)]) {
        let mut files = whole.clone();
        files.get_mut("rows.redb").unwrap()[at] ^= bit;
        write_files(folder.path(), &files);
        match growing().open(&Context::cpu(), &folder) {
            Ok(bags) => assert_eq!(bags.attachment(), b"two", "bit {bit} of byte {at}"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Format, "{error}"),
        }
    }
}

fn migration() {
    let folder = tempfile::tempdir().unwrap();
    let context = Context::cpu();
    let expected = trained(folder.path());
    downgrade(folder.path(), &expected);
    let old = read_files(folder.path());
    for version in [1, 2] {
        let before = read_files(folder.path());
        let report = inspect_store(&folder).unwrap();
        let table = report.tables[0];
        assert_eq!((report.version, report.step, report.attachment_bytes), (version, 9, 3));
        assert_eq!((report.dtype, report.algorithm), (DType::F32, Algorithm::Sgd));
        assert_eq!((table.rows, table.dim, table.row_count), (None, 4, 1600));
        assert_eq!(report.bytes, before.values().map(Vec::len).sum::<usize>() as u64);
        assert!(read_files(folder.path()) == before);
        assert!(contents(&mut growing().open(&context, &folder).unwrap()).unwrap() == expected);
    }

    // A directory that is refused stays as it is.
    let mut damaged = old.clone();
    let rows = damaged.get_mut("rows.redb").unwrap();
    let at = rows.windows(16).position(|row| row == &expected.1[..16]).unwrap();
    rows[at] ^= 1;
    for (files, algorithm, message) in [(&old, Algorithm::Adam, "other tables"), (&damaged, Algorithm::Sgd, "damaged")]
    {
        write_files(folder.path(), files);
        assert_error(growing().optimizer(algorithm).open(&context, &folder), ErrorKind::Format, &[message]);
        fs::remove_file(folder.path().join("lock")).unwrap();
        assert!(read_files(folder.path()) == *files);
    }
    assert_error(inspect_store(&folder), ErrorKind::Format, &["damaged"]);

    // So a directory of version 1 looks if its first process died early.
    fs::rename(folder.path().join("rows.redb"), folder.path().join("rows.redb.new")).unwrap();
    assert_eq!(inspect_store(&folder).unwrap().tables[0].row_count, 0);
    assert!(ids(&mut growing().open(&context, &folder).unwrap()).is_empty());
}

/// Random writes, evictions, checkpoints and crashes, on tables of several widths, against maps.
fn follows_a_model() {
    const DIMS: [usize; 3] = [1, 40, 1100];
    let folder = tempfile::tempdir().unwrap();
    let context = Context::cpu().with_threads(3).unwrap();
    let open = || {
        let plan = DIMS.iter().fold(Plan::builder(), |plan, &dim| plan.table(0, dim)).build().unwrap();
        StoredBags::builder(plan).growing().init_uniform(0.0, 0.0).memory(60_000).open(&context, &folder).unwrap()
    };
    let mut rng = Rng::with_seed(2);
    let spread = |n: i64| n.wrapping_mul(0x1E37_79B9_7F4A_7C15);
    let pools: [Vec<i64>; 3] = [
        (-12_000..12_000).collect(),
        (0..900).map(spread).collect(),
        (0..40).map(spread).chain([i64::MIN, i64::MAX]).collect(),
    ];
    let mut bags = open();
    // The step that has last written each row, which is also its time and all its values.
    let mut model: [BTreeMap<i64, u64>; 3] = Default::default();
    let mut saved = model.clone();
    for step in 1..=400 {
        let table = rng.usize(..3);
        let pool = &pools[table];
        let chosen: Vec<_> = (0..rng.usize(..pool.len() / 8)).map(|_| pool[rng.usize(..pool.len())]).collect();
        bags.set_time(step);
        match rng.u8(..40) {
            0 => {
                drop(bags);
                model = saved.clone();
                let counts: Vec<_> = inspect_store(&folder).unwrap().tables.iter().map(|t| t.row_count).collect();
                assert_eq!(counts, model.each_ref().map(|rows| rows.len() as u64));
                bags = open();
            }
            1..4 => {
                bags.checkpoint(b"").unwrap();
                saved = model.clone();
            }
            4 => {
                let age = rng.u64(..150);
                bags.evict(table, Expiry::new().with_max_age(age).with_decay(0.5)).unwrap();
                model[table].retain(|_, time| step - *time <= age);
            }
            5..12 => {
                let expected = chosen.iter().map(|id| model[table].get(id).map_or(0.0, |&step| step as f32));
                let expected: Vec<_> = expected.flat_map(|value| vec![value; DIMS[table]]).collect();
                assert!(bags.read(table, None, &chosen).unwrap().view().as_slice::<f32>().unwrap() == expected);
            }
            _ => {
                bags.write(table, None, &chosen, &vec![step as f32; chosen.len() * DIMS[table]]).unwrap();
                model[table].extend(chosen.iter().map(|&id| (id, step)));
            }
        }
    }
    for (table, rows) in model.into_iter().enumerate() {
        assert!(bags.rows(table).unwrap().into_iter().map(|(id, usage)| (id, usage.time)).eq(rows));
    }
}

fn hot_rows_stay_in_ram() {
    let folder = tempfile::tempdir().unwrap();
    let mut bags = growing().memory(10_000).open(&Context::cpu(), &folder).unwrap();
    train(&mut bags, &(0..1000).collect::<Vec<_>>()).unwrap();
    let before = bags.statistics().misses;
    for cold in 1..500i64 {
        bags.lookup(&Batch::new(&[0, cold], &[0i64, 2])).unwrap();
    }
    assert_eq!(bags.statistics().misses - before, 500);
}

/// What this thread has given the system to write.
fn written() -> Option<usize> {
    let counters = fs::read_to_string("/proc/thread-self/io").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("wchar: "))?.parse().ok()
}

/// Rows with random ids are updated at random, ten times on average, with RAM for few of them.
fn writes_and_space() {
    const DIM: usize = 32;
    const BATCH: usize = 500;
    for rows in [2_000, 20_000] {
        let folder = tempfile::tempdir().unwrap();
        let size = || fs::read_dir(&folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len() as usize).sum();
        let builder = StoredBags::builder(Plan::builder().table(0, DIM).build().unwrap()).growing().memory(100_000);
        let mut bags = builder.open(&Context::cpu(), &folder).unwrap();
        let mut rng = Rng::with_seed(3);
        let mut pool: Vec<_> = (0..rows).map(|_| rng.i64(..)).collect();
        let empty: usize = size();
        let before = written().unwrap();
        let steps = 10 * rows / BATCH;
        for step in 1..=steps {
            rng.shuffle(&mut pool);
            bags.write(0, None, &pool[..BATCH], &vec![step as f32; BATCH * DIM]).unwrap();
            if step % 20 == 0 {
                bags.checkpoint(b"").unwrap();
                let bound = empty + 3 * rows * DIM * 4 + (1 << 16);
                assert!(size() <= bound, "{rows} rows take {} bytes", size());
            }
        }
        let ratio = (written().unwrap() - before) as f64 / (steps * BATCH * DIM * 4) as f64;
        assert!((0.5..=4.0).contains(&ratio), "{rows} rows have cost {ratio} times their bytes");

        bags.set_time(1);
        bags.evict(0, Expiry::new().with_max_age(0)).unwrap();
        bags.checkpoint(b"").unwrap();
        assert!(size() <= empty + (1 << 17), "no rows take {} bytes", size());
    }
}

pub fn add(suite: &mut Suite) {
    suite.once("a_folder_keeps_its_checkpoint_and_refuses_what_it_must", refusals);
    suite.once("a_flipped_bit_is_found", flipped_bits);
    suite.once("a_flipped_bit_brings_back_no_older_checkpoint", no_return_to_an_older_checkpoint);
    suite.once("a_folder_of_version_1_is_inspected_and_migrated", migration);
    suite.once("a_folder_follows_a_model", follows_a_model);
    suite.once("a_folder_keeps_hot_rows_in_ram", hot_rows_stay_in_ram);
    suite.given("host", || written().is_some(), "a_folder_bounds_its_writes_and_its_size", writes_and_space);
}
