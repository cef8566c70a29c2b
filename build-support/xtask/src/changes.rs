//! Which of the slow checks a change calls for.

use crate::shell::{self, command};
use crate::workspace::Package;
use anyhow::Result;
use std::path::{Path, PathBuf};

/// The files that have changed, if the run was given a revision to compare with. Without one, every check runs.
pub struct Changes(Option<Vec<PathBuf>>);

impl Changes {
    /// The files that differ between `revision` and the working tree, new ones included.
    pub fn since(revision: Option<&str>) -> Result<Self> {
        let Some(revision) = revision else { return Ok(Self(None)) };
        let diff = ["diff", "--name-only", "--no-renames", "-z", "--end-of-options", revision, "--"];
        let changed = shell::read(&mut command("git", &diff))?;
        let new = shell::read(&mut command("git", &["ls-files", "--others", "--exclude-standard", "-z"]))?;
        Ok(Self(Some([changed, new].concat().split_terminator('\0').map(PathBuf::from).collect())))
    }

    pub fn files(&self) -> Option<&[PathBuf]> {
        self.0.as_deref()
    }

    fn any(&self, matches: impl Fn(&Path) -> bool) -> bool {
        self.files().is_none_or(|files| files.iter().any(|file| matches(file)))
    }

    /// A change to the checks themselves, or to their tools, calls for all of them.
    fn touch(&self, paths: &[&str]) -> bool {
        self.any(|file| paths.iter().chain(&["build-support/xtask", ".ci"]).any(|path| file.starts_with(path)))
    }

    fn touch_manifests(&self) -> bool {
        self.any(|file| ["Cargo.toml", "Cargo.lock", "build.rs"].iter().any(|name| file.ends_with(name)))
    }

    /// Whether the crate's own `cfg`s or features may have changed.
    pub fn need_features(&self, package: &Package) -> bool {
        let sources = package.folder.join("src");
        self.touch(&[]) || self.touch_manifests() || self.any(|file| file.starts_with(&sources))
    }

    /// All other crates reach NEON through the vector trait alone.
    pub fn need_neon(&self) -> bool {
        self.touch(&["crates/simd"])
    }

    /// A change to one kernel is left to the run-time compilers, which get the same source.
    pub fn need_aot(&self) -> bool {
        self.touch(&["build-support/pack", "codegen", "crates/fbgemm/Cargo.toml", "crates/gpu/src/prelude"])
    }

    pub fn need_installs(&self) -> bool {
        let guard = ["python/fbgemm_rs.pth", "python/_fbgemm_rs_guard.py"];
        self.touch_manifests()
            || self.touch(&["pyproject.toml", "LICENSE", ".gitignore", "companion"])
            || self.touch(&guard)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checks_for(file: &str) -> Vec<&'static str> {
        let changes = Changes(Some(vec![file.into()]));
        let jagged = crate::workspace::packages().unwrap().into_iter().find(|p| p.name == "fbgemm-jagged").unwrap();
        let checks = [
            ("features", changes.need_features(&jagged)),
            ("neon", changes.need_neon()),
            ("aot", changes.need_aot()),
            ("installs", changes.need_installs()),
        ];
        checks.into_iter().filter_map(|(name, needed)| needed.then_some(name)).collect()
    }

    #[test]
    fn a_change_calls_for_the_checks_that_it_can_fail() {
        assert!(checks_for("python/fbgemm_gpu/__init__.py").is_empty());
        assert_eq!(checks_for("crates/jagged/src/lib.rs"), ["features"]);
        assert_eq!(checks_for("crates/simd/src/lib.rs"), ["neon"]);
        assert_eq!(checks_for("codegen/src/variant.rs"), ["aot"]);
        assert_eq!(checks_for("crates/cache/Cargo.toml"), ["features", "installs"]);
        assert_eq!(checks_for(".ci/install"), ["features", "neon", "aot", "installs"]);
    }
}
