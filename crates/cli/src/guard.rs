//! Keeps a command from writing over a file that it reads.

use anyhow::{Result, ensure};
use clap::{ArgMatches, Command};
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// The ids of the arguments that name a checkpoint to write.
const CHECKPOINTS: [&str; 2] = ["save", "output"];
/// Those of the other paths that are written. Any path that is in neither list counts as an input.
const OTHER_OUTPUTS: [&str; 2] = ["plot", "ssd_prefix"];

/// A file that the command reads.
struct Input {
    /// What a message calls it.
    name: String,
    metadata: Metadata,
}

static INPUTS: OnceLock<Vec<Input>> = OnceLock::new();

fn metadata_of(stream: impl AsFd) -> std::io::Result<Metadata> {
    File::from(stream.as_fd().try_clone_to_owned()?).metadata()
}

impl Input {
    /// Whoever reads a missing one reports that.
    fn find(path: &Path) -> Option<Self> {
        if path == "-" {
            return Some(Self { name: "standard input".to_owned(), metadata: metadata_of(std::io::stdin()).ok()? });
        }
        Some(Self { name: path.display().to_string(), metadata: path.metadata().ok()? })
    }

    /// Files are compared by their inodes, so no link or spelling matters. A terminal may well be both.
    fn is(&self, output: &Metadata) -> bool {
        output.is_file() && (self.metadata.dev(), self.metadata.ino()) == (output.dev(), output.ino())
    }
}

fn inputs() -> impl Iterator<Item = &'static Input> {
    INPUTS.get().into_iter().flatten()
}

/// Notes the inputs of a command line, and refuses it if one is also an output or standard output.
pub fn check_arguments(command: &Command, matches: &ArgMatches) -> Result<()> {
    if let Some((name, matches)) = matches.subcommand()
        && let Some(command) = command.find_subcommand(name)
    {
        return check_arguments(command, matches);
    }
    let mut found = Vec::new();
    let mut outputs = Vec::new();
    for argument in command.get_arguments() {
        let id = argument.get_id().as_str();
        for path in matches.try_get_many::<PathBuf>(id).ok().flatten().into_iter().flatten() {
            if CHECKPOINTS.contains(&id) || OTHER_OUTPUTS.contains(&id) {
                let flag = argument.get_long().map_or_else(|| "the output".to_owned(), |long| format!("--{long}"));
                outputs.push((flag, path, CHECKPOINTS.contains(&id)));
            } else {
                found.extend(Input::find(path));
            }
        }
    }
    INPUTS.get_or_init(|| found);

    for (flag, path, is_checkpoint) in outputs {
        check_output(&flag, path)?;
        if is_checkpoint && inputs().any(|input| input.metadata.file_type().is_fifo()) {
            ensure!(
                !holds_other_data(path),
                "{flag} {} is no checkpoint, and may be where the piped input comes from: name another file",
                path.display()
            );
        }
    }
    if let Ok(output) = metadata_of(std::io::stdout()) {
        for input in inputs() {
            ensure!(!input.is(&output), "standard output is the input, {}: redirect it to another file", input.name);
        }
    }
    Ok(())
}

/// Refuses a path that leads to an input.
pub fn check_output(flag: &str, path: &Path) -> Result<()> {
    if let Ok(output) = path.metadata() {
        for input in inputs() {
            ensure!(!input.is(&output), "{flag} {} is the input, {}: name another file", path.display(), input.name);
        }
    }
    Ok(())
}

/// Whether there is a file that neither is empty nor starts as safetensors do: with a small length, and then JSON.
fn holds_other_data(path: &Path) -> bool {
    if !path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0) {
        return false;
    }
    let mut start = [0; 9];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut start));
    read.is_err() || !matches!(start, [.., 0, 0, 0, 0, b'{'])
}
