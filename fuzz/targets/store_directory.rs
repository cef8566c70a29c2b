//! Damages a store's directory as the input says. It must then be refused, or have exactly its last checkpoint.
//!
//! The first byte chooses the version of the format. Each eight after it are one change to a file.
#![no_main]

use fbgemm::cache::{StoredBags, StoredBagsBuilder, inspect_store};
use fbgemm::tbe::Plan;
use fbgemm::{Context, Result};
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

const ROWS: i64 = 1500;
const DIM: usize = 16;
const SECTOR: usize = 512;

/// A file that has been deleted has no bytes.
type Files = Vec<(OsString, Option<Vec<u8>>)>;
/// The ids, and the bytes of their rows.
type Contents = (Vec<i64>, Vec<u8>);

fn builder() -> StoredBagsBuilder {
    StoredBags::builder(Plan::builder().table(0, DIM).build().unwrap()).growing().memory(1 << 16)
}

fn files_of(directory: &Path) -> Files {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    let mut files: Files = entries.map(|entry| (entry.file_name(), Some(fs::read(entry.path()).unwrap()))).collect();
    files.sort();
    files
}

fn contents(directory: &Path) -> Result<Contents> {
    let mut bags = builder().open(&Context::cpu(), directory)?;
    let ids: Vec<_> = bags.rows(0)?.into_iter().map(|(id, _)| id).collect();
    let rows = bags.read(0, None, &ids)?.view().as_bytes()?.to_vec();
    Ok((ids, rows))
}

/// Several segments and runs, after two checkpoints.
static CURRENT: LazyLock<(Files, Contents)> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    let mut bags = builder().open(&Context::cpu(), &directory).unwrap();
    for stride in [1, 3] {
        let ids: Vec<_> = (0..ROWS).step_by(stride).collect();
        let values: Vec<_> = (0..ids.len() * DIM).map(|at| (at * stride) as f32).collect();
        bags.write(0, None, &ids, &values).unwrap();
        bags.checkpoint(b"").unwrap();
    }
    drop(bags);
    (files_of(directory.path()), contents(directory.path()).unwrap())
});

static VERSION_1: LazyLock<Files> = LazyLock::new(|| {
    files_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/fbgemm/tests/releases/0.1.0/growing"))
});

fn damage(files: &mut Files, &[file, kind, value, _, a, b, c, d]: &[u8; 8]) {
    let count = files.len();
    let (_, slot) = &mut files[usize::from(file) % count];
    let Some(bytes) = slot.as_mut().filter(|bytes| !bytes.is_empty()) else { return };
    let len = bytes.len();
    let at = u32::from_le_bytes([a, b, c, d]) as usize % len;
    let sector = at / SECTOR * SECTOR..len.min((at / SECTOR + 1) * SECTOR);
    match kind % 16 {
        0 => *slot = None,
        1 => bytes.truncate(at),
        2 => bytes.resize(len + at, value),
        3 => bytes[sector].fill(value),
        4 => bytes.copy_within(sector.clone(), (usize::from(value) * SECTOR).min(len - sector.len())),
        _ => bytes[at] ^= value,
    }
}

libfuzzer_sys::fuzz_target!(
    // The store turns its database's panics into errors, and the fuzzer's hook would abort first.
    init: std::panic::set_hook(Box::new(|panic| eprintln!("{panic}"))),
    |input: &[u8]| {
        let Some((&version, changes)) = input.split_first() else { return };
        let is_current = version % 4 != 0;
        let mut files = if is_current { CURRENT.0.clone() } else { VERSION_1.clone() };
        changes.as_chunks().0.iter().take(4).for_each(|change| damage(&mut files, change));
        let directory = tempfile::tempdir().unwrap();
        for (name, bytes) in &files {
            bytes.iter().for_each(|bytes| fs::write(directory.path().join(name), bytes).unwrap());
        }

        let is_verified = inspect_store(&directory).is_ok();
        if is_current {
            match contents(directory.path()) {
                Ok(found) => assert!(found == CURRENT.1),
                Err(error) => assert!(!is_verified, "{error}"),
            }
        }
    }
);
