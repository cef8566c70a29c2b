//! Where NVIDIA's libraries may be.

use std::path::PathBuf;
use std::process::Command;

/// The paths to try, in order, for files with the folder that pip puts each in: the system's search path, the
/// toolkits, and Python's packages.
pub fn library_paths(files: &[(String, &'static str)]) -> impl Iterator<Item = PathBuf> {
    let on_the_path = files.iter().map(|(file, _)| PathBuf::from(file));
    let toolkits =
        ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let folders = toolkits.chain(["/usr/local/cuda".into()]).flat_map(|root| [root.join("lib64"), root.join("lib")]);
    let in_toolkits = folders.flat_map(move |folder| files.iter().map(move |(file, _)| folder.join(file)));
    let from_pip = std::iter::once_with(python_package_folders)
        .flatten()
        .flat_map(move |site| files.iter().map(move |(file, folder)| site.join(folder).join(file)));
    on_the_path.chain(in_toolkits).chain(from_pip)
}

fn python_package_folders() -> Vec<PathBuf> {
    let script = "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')";
    let output = Command::new("python3").args(["-c", script]).output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&output).lines().map(PathBuf::from).collect()
}
