//! Serves lookups on several threads, and swaps in a new model whenever its file is replaced.
//!
//! ```sh
//! echo "item 7 8" | cargo run --release -p fbgemm --example serve -- model.safetensors
//! ```
//!
//! A request is a line with a table's name and the ids of one bag. Its answer has the request, the version of the model
//! and the values, separated by tabs. Answers come in the order in which they are ready.

use fbgemm::Context;
use fbgemm::inference::{Batch, EmbeddingBags};
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::time::{Duration, SystemTime};
use std::{io, thread};

const WORKERS: usize = 4;

struct Model {
    version: usize,
    bags: EmbeddingBags,
}

/// A request holds the lock only to clone the `Arc`, and ends on the model that it started with.
type Current = RwLock<Arc<Model>>;

fn answer(model: &Model, request: &str) -> Result<Vec<f32>, Box<dyn Error>> {
    let mut words = request.split_whitespace();
    let table = words.next().ok_or("the request is empty")?;
    let ids = words.map(str::parse).collect::<Result<Vec<i64>, _>>()?;
    let output = model.bags.lookup_table(table, &Batch::new(&ids, &[0, ids.len() as i64]))?;
    Ok(model.bags.context().to_vec(&output)?)
}

fn work(current: &Current) {
    let mut line = String::new();
    while io::stdin().read_line(&mut line).is_ok_and(|len| len > 0) {
        let request = line.trim();
        let model = current.read().unwrap().clone();
        match answer(&model, request) {
            Ok(values) => println!("{request}\t{}\t{values:?}", model.version),
            Err(error) => println!("{request}\t{}\terror: {error}", model.version),
        }
        line.clear();
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|file| file.modified()).ok()
}

/// `load` verifies the file, so one that is damaged or half copied never replaces the model.
fn watch(context: &Context, path: &Path, mut seen: Option<SystemTime>, current: &Current) {
    loop {
        thread::sleep(Duration::from_millis(50));
        let now = modified(path);
        if now == seen {
            continue;
        }
        seen = now;
        let version = current.read().unwrap().version + 1;
        match EmbeddingBags::load(context, path) {
            Ok(bags) => {
                let old = std::mem::replace(&mut *current.write().unwrap(), Arc::new(Model { version, bags }));
                // Freeing takes time, so it comes after the lock is released.
                drop(old);
                eprintln!("serving version {version}");
            }
            Err(error) => eprintln!("keeping version {}: {error}", version - 1),
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: serve MODEL")?);
    // The requests already run in parallel, so each stays on its thread.
    let context = Context::cpu().with_threads(1)?;
    let seen = modified(&path);
    let bags = EmbeddingBags::load(&context, &path).map_err(|error| error.to_string())?;
    eprintln!("serving version 1, with the tables {}", bags.table_names().join(", "));
    let current = Arc::new(RwLock::new(Arc::new(Model { version: 1, bags })));

    let watched = current.clone();
    thread::spawn(move || watch(&context, &path, seen, &watched));
    thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| work(&current));
        }
    });
    Ok(())
}
