//! The snapshots of the public interface in `interface/`. The tests of the command and of Python compare their own.

mod listing;

use crate::shell::{self, cargo, root};
use crate::workspace::{self, Package};
use crate::{python, tools};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

const SNAPSHOT: &str = "interface/rust.txt";
/// All that add to the interface or its documentation. `aot` would only build every crate once more.
const FEATURES: &str = "experimental,cuda,rocm";

pub fn run(only_check: bool) -> Result<()> {
    if only_check { check() } else { rewrite() }
}

fn rewrite() -> Result<()> {
    fs::write(root().join(SNAPSHOT), rust()?.context("no rustdoc here writes JSON that can be read")?)?;
    let test = ["test", "--package", "fbgemm-cli", "--bins", "interface"];
    shell::run(cargo(&test).env("FBGEMM_RS_REWRITE", "1"))?;
    python::run_script("tests/interface.py")
}

/// Compares the crates with their snapshot. Rustdoc's warnings, such as a broken link, fail this too.
fn check() -> Result<()> {
    let Some(found) = rust()? else { return tools::skip("interface", "no rustdoc here writes JSON that can be read") };
    let kept = fs::read_to_string(root().join(SNAPSHOT))?;
    let old: BTreeSet<_> = kept.lines().collect();
    let new: BTreeSet<_> = found.lines().collect();
    old.difference(&new).for_each(|line| eprintln!("- {line}"));
    new.difference(&old).for_each(|line| eprintln!("+ {line}"));
    ensure!(kept == found, "the crates differ from {SNAPSHOT}. If that is meant, run `cargo xtask interface`");
    Ok(())
}

/// Rustdoc's JSON changes with the compiler. If the usual one's cannot be read, that of `.ci/install` takes its place.
fn rust() -> Result<Option<String>> {
    let mut packages = workspace::packages()?;
    packages.retain(Package::is_public_library);
    packages.sort_by(|a, b| a.name.cmp(&b.name));
    let pinned = Some(tools::folder().join("arm/bin")).filter(|folder| folder.join("rustdoc").exists());
    for toolchain in [None].into_iter().chain(pinned.as_deref().map(Some)) {
        let folder = root().join(if toolchain.is_some() { "target/arm" } else { "target" });
        document(&packages, toolchain, &folder)?;
        match packages.iter().map(|package| describe(package, &folder)).collect::<Result<Vec<_>>>() {
            Ok(parts) => return Ok(Some(parts.join("\n"))),
            Err(error) => eprintln!("{error:#}"),
        }
    }
    Ok(None)
}

fn document(packages: &[Package], toolchain: Option<&Path>, target: &Path) -> Result<()> {
    let mut doc = cargo(&["doc", "--quiet", "--no-deps", "--features", FEATURES, "--target-dir"]);
    doc.arg(target).args(packages.iter().flat_map(|package| ["--package", &package.name]));
    doc.env("RUSTDOC", root().join("build-support/xtask/rustdoc-unstable"));
    if let Some(folder) = toolchain {
        doc.env("RUSTC", folder.join("rustc")).env("FBGEMM_RS_RUSTDOC", folder.join("rustdoc"));
    }
    shell::run(doc.env("RUSTDOCFLAGS", "-Z unstable-options --output-format json --deny warnings"))
}

/// A crate's features and items, a line each.
fn describe(package: &Package, target: &Path) -> Result<String> {
    let name = package.name.replace('-', "_");
    let json = public_api::Builder::from_rustdoc_json(target.join(format!("doc/{name}.json")));
    let api = json.omit_blanket_impls(true).build().with_context(|| format!("cannot read the JSON of {name}"))?;
    let features: Vec<_> = package.features.iter().map(String::as_str).filter(|&feature| feature != "gpu").collect();
    let items = listing::condense(&name, api.items().map(ToString::to_string));
    Ok(format!("# {} [{}]\n{}\n", package.name, features.join(", "), items.join("\n")))
}
