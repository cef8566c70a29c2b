//! The workspace's crates, and which of them a change can affect.

use crate::shell::{self, cargo};
use anyhow::{Context, Result};
use serde_json::Value;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// The crate whose tests are those of the Python package.
pub const TORCH: &str = "fbgemm-torch";
/// The crate that holds the images of an `aot` build.
pub const PACK: &str = "fbgemm-pack";

pub struct Package {
    pub name: String,
    /// From the workspace's folder.
    pub folder: PathBuf,
    pub is_published: bool,
    pub features: Vec<String>,
    dependencies: Vec<String>,
    test_dependencies: Vec<String>,
}

impl Package {
    /// Whether users may call it. The other crates are programs, or wholly internal.
    #[cfg(feature = "interface")]
    pub fn is_public_library(&self) -> bool {
        let source = std::fs::read_to_string(shell::root().join(&self.folder).join("src/lib.rs"));
        self.folder.starts_with("crates")
            && self.name != TORCH
            && source.is_ok_and(|text| !text.contains("#![doc(hidden)]"))
    }

    /// Whether its library or its build script depends on that crate itself.
    pub fn uses(&self, name: &str) -> bool {
        self.dependencies.iter().any(|own| own == name)
    }
}

pub fn packages() -> Result<Vec<Package>> {
    let metadata: Value =
        serde_json::from_str(&shell::read(&mut cargo(&["metadata", "--no-deps", "--format-version", "1"]))?)?;
    let package = |package: &Value| {
        let manifest =
            Path::new(package["manifest_path"].as_str()?).strip_prefix(metadata["workspace_root"].as_str()?).ok()?;
        let dependencies = |for_tests: bool| {
            let all = package["dependencies"].as_array()?.iter().filter(|d| (d["kind"] == "dev") == for_tests);
            all.map(|dependency| dependency["name"].as_str().map(str::to_owned)).collect::<Option<_>>()
        };
        Some(Package {
            name: package["name"].as_str()?.to_owned(),
            folder: manifest.parent()?.to_owned(),
            is_published: package["publish"].is_null(),
            features: package["features"].as_object()?.keys().cloned().collect(),
            dependencies: dependencies(false)?,
            test_dependencies: dependencies(true)?,
        })
    };
    metadata["packages"]
        .as_array()
        .and_then(|all| all.iter().map(package).collect())
        .context("cannot read cargo's metadata")
}

/// The crates whose code or tests are built from any of these files.
pub fn affected(packages: &[Package], files: &[PathBuf]) -> BTreeSet<String> {
    let mut changed = BTreeSet::new();
    let mut only_tests = BTreeSet::new();
    for file in files {
        let owner = packages.iter().find_map(|package| Some((package, file.strip_prefix(&package.folder).ok()?)));
        let under = |path: &Path, folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
        match owner {
            Some((package, inner)) if under(inner, &["tests", "benches"]) => {
                _ = only_tests.insert(package.name.clone())
            }
            Some((package, _)) if package.name != "xtask" => _ = changed.insert(package.name.clone()),
            None if under(file, &["README.md", "docs/inference.md"]) => {
                only_tests.extend(["fbgemm", TORCH].map(str::to_owned))
            }
            None if under(file, &["interface/command.txt"]) => _ = only_tests.insert("fbgemm-cli".to_owned()),
            None if under(file, &["python", "tests", "pyproject.toml", "interface", "docs"]) => {
                _ = only_tests.insert(TORCH.to_owned())
            }
            None if under(file, &["LICENSE"]) || file.extension().is_some_and(|end| end == "md") => {}
            // The manifest, the lock file, the test runner and CI's scripts concern every crate.
            _ => changed.extend(packages.iter().map(|package| package.name.clone())),
        }
    }
    let uses = |list: &[String], changed: &BTreeSet<String>| list.iter().any(|name| changed.contains(name));
    while let Some(user) = packages.iter().find(|p| !changed.contains(&p.name) && uses(&p.dependencies, &changed)) {
        changed.insert(user.name.clone());
    }
    only_tests
        .extend(packages.iter().filter(|package| uses(&package.test_dependencies, &changed)).map(|p| p.name.clone()));
    &changed | &only_tests
}

#[cfg(test)]
mod tests {
    use super::*;

    fn affected_by(file: &str) -> Vec<String> {
        affected(&packages().unwrap(), &[file.into()]).into_iter().collect()
    }

    #[test]
    fn a_change_reaches_its_users_and_no_further() {
        let step = "fbgemm-tbe-training";
        let update = "fbgemm-tbe-training-backward";
        let users = ["fbgemm", "fbgemm-benches", "fbgemm-cache", "fbgemm-cli", PACK, step, update, TORCH];
        assert_eq!(affected_by("crates/tbe-training-backward/src/lib.rs"), users);
        assert_eq!(affected_by("crates/tbe-training-backward/tests/backward/main.rs"), [update]);
        assert_eq!(affected_by("README.md"), ["fbgemm", TORCH]);
        assert_eq!(affected_by("python/fbgemm_gpu/__init__.py"), [TORCH]);
        assert!(affected_by("third_party/README.md").is_empty());
        assert_eq!(affected_by("Cargo.lock").len(), packages().unwrap().len());
    }

    #[test]
    fn a_change_to_a_test_tool_reaches_the_crates_that_test_with_it() {
        let affected = affected_by("build-support/emulator/src/platform.h");
        let reaches = |name: &str| affected.iter().any(|own| own == name);
        assert!(reaches("fbgemm-tbe-training-forward") && reaches(TORCH) && !reaches("fbgemm-simd"), "{affected:?}");
    }
}
