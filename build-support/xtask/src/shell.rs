//! Running other programs.

use anyhow::{Context, Result, ensure};
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

/// The workspace's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("xtask lies two folders below the workspace")
}

/// A command that starts in the workspace's folder.
pub fn command(program: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).current_dir(root()).envs(crate::tools::variables());
    // `cargo run` describes xtask in these, and build scripts that watch them would run again.
    let inherited = std::env::vars_os().map(|(name, _)| name);
    for name in
        inherited.filter(|name| ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|p| name.to_string_lossy().starts_with(p)))
    {
        command.env_remove(name);
    }
    command
}

pub fn cargo(arguments: &[&str]) -> Command {
    command("cargo", arguments)
}

fn show(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

pub fn run(command: &mut Command) -> Result<()> {
    eprintln!("$ {}", show(command));
    let status = command.status().with_context(|| format!("cannot start `{}`", show(command)))?;
    ensure!(status.success(), "`{}` failed", show(command));
    Ok(())
}

/// Runs a command of this program that needs one of its features.
pub fn xtask_with(feature: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    run(cargo(&["run", "--quiet", "--package", "xtask", "--features", feature, "--"]).args(arguments))
}

/// Runs a command and returns what it printed.
pub fn read(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot start `{}`", show(command)))?;
    ensure!(output.status.success(), "`{}` failed", show(command));
    Ok(String::from_utf8(output.stdout)?)
}

/// Whether a command starts and succeeds.
pub fn works(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

/// Runs a step, and says how long it took.
pub fn timed(name: &str, step: &dyn Fn() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    step().inspect(|()| eprintln!("Finished {name} in {:.0} s", start.elapsed().as_secs_f64()))
}
