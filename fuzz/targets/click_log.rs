//! Reads a click log as `fbgemm train` does, with and without options, and as `fbgemm score` does.
#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../crates/cli/src/clicks/mod.rs"]
mod clicks;

use clap::Parser;
use std::sync::LazyLock;

#[derive(Parser)]
struct Options {
    file: String,
    #[command(flatten)]
    columns: clicks::Columns,
}

static OPTIONS: LazyLock<[Options; 2]> = LazyLock::new(|| {
    ["train FILE", "train FILE --label rating --positive-from 3 --features user,tags"]
        .map(|line| Options::parse_from(line.split(' ')))
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = fbgemm_fuzz::file_of(bytes);
    for log in OPTIONS.iter().filter_map(|options| clicks::read(file.path(), &options.columns).ok()) {
        for feature in &log.features {
            // A saved model numbers the categories again from its vocabulary.
            let count = clicks::categories(&feature.vocabulary()).count();
            assert_eq!(count, feature.category_count());
            assert!((0..log.labels.len()).flat_map(|row| feature.bag(row)).all(|&id| (id as usize) < count));
        }
    }
    if let Ok(rows) = clicks::Rows::open(file.path(), Some("user"), 1) {
        let column = rows.column("user").unwrap();
        _ = rows.for_each(true, |row| {
            std::hint::black_box(row.cell(column).to_vec());
            Ok(())
        });
    }
});
