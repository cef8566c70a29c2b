//! Reads a click log of text as `fbgemm train` does, with and without options, and as `fbgemm score` does.
#![no_main]

#[allow(dead_code)]
#[path = "../../crates/cli/src/clicks"]
mod clicks {
    pub mod cells;
    pub mod columns;
    mod layout;
    mod lines;
    pub mod rows;
    pub mod text;
}
#[allow(dead_code)]
#[path = "../../crates/cli/src/encoding.rs"]
mod encoding;

use clap::Parser;
use clicks::rows::{Key, Positions, Purpose};
use clicks::{cells, text};
use encoding::Vocabulary;
use std::collections::BTreeSet;
use std::io::Cursor;
use std::sync::LazyLock;

#[derive(Parser)]
struct Options {
    file: String,
    #[command(flatten)]
    columns: clicks::columns::Columns,
}

static OPTIONS: LazyLock<[Options; 3]> = LazyLock::new(|| {
    [
        "train FILE",
        "train FILE --label rating --positive-from 3 --features user,tags",
        "train FILE --label 3 --positive-from 3 --features 1,2",
    ]
    .map(|line| Options::parse_from(line.split(' ')))
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let open = |key| text::open(Cursor::new(bytes.to_vec()), key);
    for Options { columns, .. } in OPTIONS.iter() {
        let Ok(log) = open(columns.key()).and_then(|rows| columns.log(rows)) else { continue };
        let mut categories = BTreeSet::<Box<[u8]>>::new();
        _ = log.for_each(|_, row| {
            categories.extend(cells::categories(row.cell(0)).map(|category| cells::canonical(category).into()));
            Ok(())
        });
        // A saved model numbers the categories again from its vocabulary.
        let saved = Vocabulary::from_bytes(&Vocabulary::new(categories.iter().cloned()).to_bytes()).unwrap();
        let mut rows = Vec::new();
        categories.iter().for_each(|category| _ = saved.encode(category, &mut rows));
        assert!(rows.into_iter().eq(0..categories.len() as u32));
    }
    let features = ["user".to_owned()];
    let positions = Key::Positions(Positions { count: 4, label: 3 });
    for key in [Key::Features(&features), positions, Key::AnyLabel { by_position: false }] {
        let Ok(rows) = open(key) else { continue };
        _ = rows.for_each(&[0], Purpose::Scoring, |row| {
            std::hint::black_box((cells::number(row.cell(0), false), row.place()));
            Ok(())
        });
    }
});
