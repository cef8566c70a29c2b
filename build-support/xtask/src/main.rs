//! `cargo xtask`: the development commands.
mod bindings;
mod shell;
use clap::Parser;
#[derive(Parser)]
enum Task { Bindings(bindings::Options) }
fn main() -> anyhow::Result<()> { match Task::parse() { Task::Bindings(o) => bindings::run(o) } }
