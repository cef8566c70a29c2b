//! `cargo xtask gpu-bundle`.

use crate::shell::{self, cargo, command, root};
use crate::workspace::TORCH;
use anyhow::Result;
use serde_json::Value;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

/// Builds with cargo, and returns the name and file of each program of this kind.
pub fn build(arguments: &[&str], kind: &str) -> Result<Vec<(String, PathBuf)>> {
    let messages = shell::read(cargo(arguments).arg("--message-format=json-render-diagnostics"))?;
    let program = |line: &str| {
        let message: Value =
            serde_json::from_str(line).ok().filter(|message: &Value| message["target"]["kind"][0] == kind)?;
        Some((message["target"]["name"].as_str()?.to_owned(), message["executable"].as_str()?.into()))
    };
    Ok(messages.lines().filter_map(program).collect())
}

pub fn run() -> Result<()> {
    let folder = root().join("gpu-bundle");
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder)?;
    let tests = build(&["test", "--no-run", "--workspace", "--exclude", TORCH], "test")?;
    let commands = build(&["build", "--release", "--package", "fbgemm-cli"], "bin")?;
    for (prefix, programs) in [("test-", tests), ("", commands)] {
        for (name, file) in programs {
            shell::run(command("strip", &["-o"]).arg(folder.join(format!("{prefix}{name}"))).arg(file))?;
        }
    }
    let script = folder.join("run");
    fs::write(&script, include_str!("../bundle-run.sh"))?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;

    fs::create_dir(folder.join("python"))?;
    for file in [crate::python::wheel(true)?, root().join("pyproject.toml")] {
        fs::copy(&file, folder.join("python").join(file.file_name().unwrap_or_default()))?;
    }
    shell::run(command("cp", &["-r", "tests", "examples", "companion"]).arg(folder.join("python")))?;
    eprintln!("Copy {} to a GPU host, and start its `run` there.", folder.display());
    Ok(())
}
