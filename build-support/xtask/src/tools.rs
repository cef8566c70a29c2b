//! The optional tools that some checks need. `.ci/install` puts them all in one folder.

use anyhow::{Result, bail};
use std::env;
use std::path::PathBuf;

/// `FBGEMM_RS_TOOLS`, or `~/.cache/fbgemm-rs-tools`.
pub fn folder() -> PathBuf {
    let home = || env::home_dir().unwrap_or_default().join(".cache/fbgemm-rs-tools");
    env::var_os("FBGEMM_RS_TOOLS").map_or_else(home, PathBuf::from)
}

/// A program in that subfolder of the tools, or else on `PATH`.
pub fn find(subfolder: &str, program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = [folder().join(subfolder).join("bin")].into_iter().chain(env::split_paths(&path));
    folders.map(|folder| folder.join(program)).find(|file| file.is_file())
}

/// Tells the library and its build scripts where the installed compilers are, unless the user has.
pub fn variables() -> Vec<(&'static str, PathBuf)> {
    let paths = [
        ("CUDA_HOME", "cuda"),
        ("CUDACXX", "cuda/bin/nvcc"),
        ("ROCM_PATH", "rocm"),
        ("HIPCXX", "clang/bin/clang"),
        ("CMAKE", "cmake/bin/cmake"),
    ];
    let found = paths.map(|(name, path)| (name, folder().join(path)));
    found.into_iter().filter(|(name, path)| env::var_os(name).is_none() && path.exists()).collect()
}

/// Reports a check as skipped, unless `FBGEMM_RS_REQUIRE` names it.
pub fn skip(name: &str, why: &str) -> Result<()> {
    if env::var("FBGEMM_RS_REQUIRE").is_ok_and(|names| names.split(',').any(|required| required == name)) {
        bail!("the check `{name}` is required, but {why}");
    }
    eprintln!("SKIPPED {name}: {why}");
    Ok(())
}
