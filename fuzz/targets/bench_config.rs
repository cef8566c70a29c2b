//! Reads the file of `fbgemm bench --tbe-config`, and draws from the traffic that it describes.
#![no_main]

#[allow(dead_code)]
#[path = "../../crates/cli/src/bench"]
mod bench {
    pub mod config;
    pub mod flags;
    pub mod spec;
}
#[allow(dead_code, unexpected_cfgs)]
#[path = "../../crates/cli/src/device.rs"]
mod device;

use bench::{config::Config, flags::Tables, spec::Spec};
use clap::Parser;
use fbgemm::tbe::Pooling;
use std::cell::RefCell;

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    tables: Tables,
}

thread_local!(static FLAGS: RefCell<Tables> = Options::parse_from(["bench"]).tables.into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = fbgemm_fuzz::file_of(bytes);
    let mut random = fastrand::Rng::with_seed(0);
    let config = FLAGS.with_borrow_mut(|flags| {
        flags.tbe_config = Some(file.path().into());
        Config::new(flags)
    });
    let Ok(spec) = config.and_then(|config| Spec::new(&config, Pooling::Sum, &mut random)) else { return };
    for (source, &table) in spec.sources.iter().zip(&spec.features).take(4) {
        source.lengths.draw(&mut random);
        assert!(source.popularity.draw(&mut random) < spec.tables[table].0);
    }
});
