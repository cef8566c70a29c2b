//! Lookups per second and hit rate of a table in a folder: `cargo bench -p fbgemm-benches --bench stored`.
//!
//! The folder is among the temporary files. `TMPDIR` chooses its disk.

use fastrand::Rng;
use fbgemm::cache::StoredBags;
use fbgemm::tbe::{Algorithm, Batch, Plan};
use fbgemm::{Context, DType};
use fbgemm_tbe_common::internal::workload::{Traffic, draw};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

const ROWS: usize = 2_000_000;
const DIM: usize = 64;
/// An eighth of the table.
const MEMORY: usize = ROWS * DIM * 4 / 8;
const CHUNK: usize = 100_000;
const WARM_UP: usize = 40;
const BATCHES: usize = 5;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Takes the store's file out of the system's page cache.
fn forget(folder: &Path) -> Result<()> {
    let mut dd = Command::new("dd");
    let status = dd.current_dir(folder).args(["if=rows.redb", "iflag=nocache", "count=0", "status=none"]).status()?;
    status.success().then_some(()).ok_or_else(|| "dd failed".into())
}

fn main() -> Result<()> {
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
