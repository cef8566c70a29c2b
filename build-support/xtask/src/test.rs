//! `cargo xtask test`.

use crate::changes::Changes;
use crate::shell::{self, cargo, command, timed};
use crate::workspace::{self, PACK, Package, TORCH};
use crate::{checks, python};
use anyhow::{Result, ensure};
use std::process::Command;

#[derive(clap::Args)]
pub struct Options {
    /// Test only the crates that the changes since this revision can affect
    #[arg(long, value_name = "REV")]
    changed: Option<String>,
    /// Run the feature, NEON and ahead-of-time builds only if the changes since this revision call for them
    #[arg(long, value_name = "REV", conflicts_with_all = ["full", "package"])]
    slow_checks_since: Option<String>,
    /// Test only this crate, with all its features, NEON and ahead-of-time builds. May be repeated
    #[arg(long, short, value_name = "CRATE")]
    package: Vec<String>,
    /// Take every kernel variant instead of enough for each pair of options, and test on the newest torch too
    #[arg(long)]
    full: bool,
    /// Print the chosen crates as a JSON list, and test nothing
    #[arg(long)]
    list: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let chosen = choose(options)?;
    let names: Vec<_> = chosen.iter().map(|package| package.name.as_str()).collect();
    if options.list {
        println!("{}", serde_json::to_string(&names)?);
        return Ok(());
    }
    eprintln!(
        "Testing {}",
        if names.is_empty() { "nothing: no crate is affected".to_owned() } else { names.join(", ") }
    );

    // The builds that a run of many crates only samples.
    let thorough = options.full || !options.package.is_empty();
    // The pack has no tests, and a thorough run tests the torch crate as a wheel.
    let built: Vec<_> = names.iter().copied().filter(|&name| name != PACK && !(thorough && name == TORCH)).collect();
    if !built.is_empty() {
        build(&built)?;
    }
    if built.iter().any(|&name| name != TORCH) {
        timed("the Rust tests", &|| rust(&built, options.full))?;
    }
    if options.full && built.iter().any(|&name| name != TORCH) {
        timed("the kernels under NVRTC 12", &|| older_compilers(&built))?;
    }
    let changes = Changes::since(options.slow_checks_since.as_deref())?;
    let edited: Vec<_> = chosen.iter().filter(|package| changes.need_features(package)).collect();
    timed("the feature checks", &|| checks::features(&edited, thorough))?;
    if changes.need_neon() {
        timed("the NEON tests", &|| checks::neon(&chosen, thorough))?;
    }
    if changes.need_aot() && names.contains(&PACK) {
        timed("the ahead-of-time build", &|| checks::ahead_of_time(thorough))?;
    }
    if names.contains(&TORCH) {
        // The example of serving runs these. With the crates of the build above, only its own program is compiled.
        let with_programs = [&built[..], &["fbgemm", "fbgemm-cli"]].concat();
        let programs = ["build", "--bin", "fbgemm", "--example", "serve"];
        timed("the example's build", &|| shell::run(&mut cargo_for(&with_programs, &programs)))?;
        timed("the Python tests", &|| python::test(thorough, options.full))?;
    }
    Ok(())
}

/// Does what a run of all crates starts with. Downloads and the build wait for different things, so they overlap.
pub fn prepare() -> Result<()> {
    let packages = workspace::packages()?;
    let names: Vec<_> = packages.iter().map(|package| package.name.as_str()).filter(|&name| name != PACK).collect();
    std::thread::scope(|scope| {
        let environment = scope.spawn(|| timed("the Python environment", &|| python::TestTools::install().map(drop)));
        build(&names)?;
        environment.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn build(names: &[&str]) -> Result<()> {
    let library = names.contains(&TORCH).then_some("--lib");
    timed("the build", &|| shell::run(cargo_for(names, &["build", "--tests"]).args(library)))
}

fn choose(options: &Options) -> Result<Vec<Package>> {
    let mut packages = workspace::packages()?;
    for name in &options.package {
        ensure!(packages.iter().any(|package| package.name == *name), "the workspace has no crate named {name}");
    }
    if let Some(files) = Changes::since(options.changed.as_deref())?.files() {
        let affected = workspace::affected(&packages, files);
        packages.retain(|package| affected.contains(&package.name));
    }
    packages.retain(|package| options.package.is_empty() || options.package.contains(&package.name));
    Ok(packages)
}

/// The same crates and features for every command, so that cargo builds each crate once.
fn cargo_for(names: &[&str], arguments: &[&str]) -> Command {
    let mut cargo = cargo(arguments);
    cargo.args(names.iter().flat_map(|name| ["--package", name]));
    cargo.args(names.contains(&TORCH).then_some("--features=fbgemm-torch/emulator"));
    cargo
}

fn rust(names: &[&str], full: bool) -> Result<()> {
    let run =
        |arguments: &[&str]| shell::run(cargo_for(names, arguments).envs(full.then_some(("FBGEMM_RS_FULL", "1"))));
    if !shell::works(&mut command("cargo", &["nextest", "--version"])) {
        return run(&["test", "--no-fail-fast"]);
    }
    run(&["nextest", "run", "--no-fail-fast", "--no-tests=warn"])?;
    // nextest does not run documentation tests, and cargo refuses to for programs alone.
    if names.iter().any(|name| !["fbgemm-cli", "xtask", TORCH].contains(name)) {
        run(&["test", "--doc"])
    } else {
        Ok(())
    }
}

/// Compiles the kernels with the oldest NVRTC 12, and with the first that knows Blackwell, for the cards that each knows.
fn older_compilers(names: &[&str]) -> Result<()> {
    let releases: [(_, &[_]); 2] = [
        ("12.0.140", &["sm_80", "sm_86", "sm_89", "sm_90a"]),
        ("12.8.93", &["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"]),
    ];
    for (release, cards) in releases {
        let library = python::install_nvrtc(release)?;
        for card in cards {
            let mut tests = cargo_for(names, &["test", "--no-fail-fast", "--tests"]);
            tests.arg(format!("{card}::")).env("FBGEMM_RS_COMPILER", &library).env("FBGEMM_RS_REQUIRE", card);
            shell::run(&mut tests)?;
        }
    }
    Ok(())
}
