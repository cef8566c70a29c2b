//! Lookups per second, hit rate and bytes written of a table in a folder: `cargo bench -p fbgemm-benches --bench stored`.
//!
//! The folder is among the temporary files. `TMPDIR` chooses its disk. An argument, `lookups` or `writes`, runs one part.

use fastrand::Rng;
use fbgemm::cache::StoredBags;
use fbgemm::tbe::{Algorithm, Batch, Plan};
use fbgemm::{Context, DType};
use fbgemm_tbe_common::internal::workload::{Traffic, draw};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Instant;

const ROWS: usize = 2_000_000;
const DIM: usize = 64;
/// An eighth of the table.
const MEMORY: usize = ROWS * DIM * 4 / 8;
const CHUNK: usize = 100_000;
const WARM_UP: usize = 40;
const BATCHES: usize = 5;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Takes the store's files out of the system's page cache.
fn forget(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let file = File::open(entry?.path())?;
        // SAFETY: the call takes no memory.
        if unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) } != 0 {
            return Err("posix_fadvise has failed".into());
        }
    }
    Ok(())
}

/// The bytes that this process has given the system to write.
fn written() -> Result<u64> {
    let counters = fs::read_to_string("/proc/self/io")?;
    Ok(counters.lines().find_map(|line| line.strip_prefix("wchar: ")).ok_or("no count of writes")?.parse()?)
}

fn size(folder: &Path) -> Result<u64> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.metadata()?.len())).sum()
}

fn main() -> Result<()> {
    let part = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    if part.as_ref().is_none_or(|part| part == "lookups") {
        lookups()?;
    }
    if part.as_ref().is_none_or(|part| part == "writes") {
        for (rows, dim, passes) in [(500_000, 64, 1), (500_000, 64, 6), (500_000, 16, 6), (5_000_000, 64, 1)] {
            writes(rows, dim, passes)?;
        }
    }
    Ok(())
}

/// Trains a growing table of random ids with SGD, in 10 MiB. The first pass makes the rows, and each later one updates as
/// many at random. Each ends with a checkpoint.
fn writes(rows: usize, dim: usize, passes: usize) -> Result<()> {
    const BATCH: usize = 5000;
    let folder = tempfile::tempdir()?;
    let builder = StoredBags::builder(Plan::builder().table(0, dim).build()?).growing().memory(10 << 20);
    let mut bags = builder.open(&Context::cpu(), &folder)?;
    let mut rng = Rng::with_seed(0);
    let ids: Vec<_> = (0..rows).map(|_| rng.i64(..)).collect();
    let before = written()?;
    for pass in 0..passes {
        for new in ids.chunks(BATCH) {
            let indices: Vec<_> = new.iter().map(|&id| if pass == 0 { id } else { ids[rng.usize(..rows)] }).collect();
            let (output, pending) = bags.forward(&Batch::new(&indices, &[0, indices.len() as i64]))?;
            bags.backward(pending, &output)?;
        }
        bags.checkpoint(b"")?;
    }
    let row_bytes = (dim * 4) as f64;
    println!(
        "{rows} rows of dim {dim}, {passes} passes: wrote {:.2} times the changed rows, into {:.2} times the table",
        (written()? - before) as f64 / (bags.statistics().written as f64 * row_bytes),
        size(folder.path())? as f64 / (rows as f64 * row_bytes),
    );
    Ok(())
}

fn lookups() -> Result<()> {
    let context = Context::cpu();
    let folder = tempfile::tempdir()?;
    let mut rng = Rng::with_seed(0);
    let plan = || Plan::builder().table(ROWS, DIM).build();
    let builder = StoredBags::builder(plan()?).optimizer(Algorithm::RowwiseAdagrad).memory(MEMORY);
    let mut bags = builder.open(&context, &folder)?;
    let plan = plan()?;
    let values = context.zeros(DType::F32, &[CHUNK, DIM])?;
    for ids in (0..ROWS as i64).collect::<Vec<_>>().chunks(CHUNK) {
        bags.write(0, None, ids, &values)?;
    }
    bags.checkpoint(b"")?;

    for (train, cold) in [(false, false), (true, false), (false, true)] {
        // Pages that have not reached the disk cannot leave the page cache.
        bags.checkpoint(b"")?;
        for skew in [1.05, 1.2] {
            let mut seconds = 0.0;
            let mut lookups = 0;
            let mut before = bags.statistics();
            for round in 0..WARM_UP + BATCHES {
                let (indices, offsets) =
                    draw(&mut rng, &plan, &[Traffic { bags: 4096, pooling: 20.0, ragged: false, skew }]);
                if round == WARM_UP {
                    (seconds, lookups, before) = (0.0, 0, bags.statistics());
                }
                if cold && round >= WARM_UP {
                    forget(folder.path())?;
                }
                let batch = Batch::new(&indices, &offsets);
                let start = Instant::now();
                if train {
                    let (output, pending) = bags.forward(&batch)?;
                    bags.backward(pending, &output)?;
                } else {
                    bags.lookup(&batch)?;
                }
                (seconds, lookups) = (seconds + start.elapsed().as_secs_f64(), lookups + indices.len());
            }
            let after = bags.statistics();
            let hits = (after.hits - before.hits) as f64;
            let misses = (after.misses - before.misses) as f64;
            println!(
                "skew {skew}, {}, {} file: {:.2} M lookups/s, {:.0}% of distinct rows in RAM, {:.1} reads per 100 lookups",
                if train { "training" } else { "lookup" },
                if cold { "cold" } else { "cached" },
                lookups as f64 / seconds / 1e6,
                100.0 * hits / (hits + misses),
                100.0 * misses / lookups as f64,
            );
        }
    }
    Ok(())
}
