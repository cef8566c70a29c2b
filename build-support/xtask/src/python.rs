//! The Python package's environments, lints and tests.

use crate::shell::{self, command, root};
use crate::tools;
use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};

const OLDEST_TORCH: &str = "torch==2.11.0";
/// All but the first two are for TorchRec.
const TEST_TOOLS: [&str; 8] =
    ["pytest", "pytest-xdist", "numpy", "tensordict", "torchmetrics==1.0.3", "tqdm", "pyre-extensions", "iopath"];
/// It is installed without its requirements, of which one is FBGEMM.
const TORCHREC: &str = "torchrec==1.6.1";
const DEVELOPMENT_TOOLS: [&str; 3] = ["maturin>=1.17,<2", "ruff==0.17.8", "mypy==2.5.0"];
/// What the tests compare with. It goes in a folder of its own, since it has our import name.
const PEER: &str = "fbgemm-gpu-cpu==1.6.0";
/// The release whose interface we have. Its files are only read, since it needs a later torch.
const NAMES: &str = "fbgemm-gpu-cpu==1.9.0";
/// For the loaders of `tbe.bench`, whose users bring them.
const OPTIONAL_PACKAGES: [&str; 2] = ["click", "pyyaml"];
/// For an example. It has a folder too, since torchmetrics would import it in every test of TorchRec.
const TRANSFORMERS: &str = "transformers==5.27.1";
/// The last release that calls FBGEMM, and the newest, which calls MSLK. Only a full run needs them.
const TORCHAO: [(&str, &str); 2] =
    [("FBGEMM_RS_OLD_TORCHAO", "torchao==0.15.0"), ("FBGEMM_RS_TORCHAO", "torchao==0.18.0")];

/// The Python of an environment with these packages, which is made if it is missing.
fn environment(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let folder = tools::folder().join(name);
    let python = folder.join("bin/python");
    let record = folder.join("packages.txt");
    if !fs::read_to_string(&record).is_ok_and(|installed| installed == packages.join("\n")) {
        shell::run(command("python3", &["-m", "venv"]).arg(&folder))?;
        shell::run(command(&python, &["-m", "pip", "install", "--quiet", "--no-compile"]).args(packages))?;
        fs::write(record, packages.join("\n"))?;
    }
    Ok(python)
}

pub fn main_environment() -> Result<PathBuf> {
    environment("python", &[&[OLDEST_TORCH][..], &TEST_TOOLS, &OPTIONAL_PACKAGES, &DEVELOPMENT_TOOLS].concat())
}

fn install_into(python: &Path, folder: &Path, package: impl AsRef<std::ffi::OsStr>) -> Result<()> {
    shell::run(
        command(python, &["-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target"])
            .arg(folder)
            .arg(package),
    )
}

/// The folder of a release, which is installed if it lacks this module.
fn install_apart(python: &Path, release: &str, module: &str) -> Result<PathBuf> {
    let folder = tools::folder().join(release.replace("==", "-"));
    if !folder.join(module).is_dir() {
        install_into(python, &folder, release)?;
    }
    Ok(folder)
}

/// The library of a release of NVRTC 12, which is installed if it is missing.
pub fn install_nvrtc(release: &str) -> Result<PathBuf> {
    let folder = tools::folder().join(format!("nvrtc-{release}"));
    let library = folder.join("nvidia/cuda_nvrtc/lib/libnvrtc.so.12");
    if !library.is_file() {
        install_into(&main_environment()?, &folder, format!("nvidia-cuda-nvrtc-cu12=={release}"))?;
    }
    Ok(library)
}

pub fn lint() -> Result<()> {
    let python = main_environment()?;
    [&["ruff", "check"][..], &["ruff", "format", "--check"], &["mypy"]]
        .iter()
        .try_for_each(|tool| shell::run(command(&python, &["-m"]).args(*tool)))
}

/// Builds the wheel for tests, which has the emulator, and returns its file.
pub fn wheel(release: bool) -> Result<PathBuf> {
    let python = main_environment()?;
    let folder = root().join("target/wheel");
    _ = fs::remove_dir_all(&folder);
    let profile = if release { "release" } else { "dev" };
    let build = ["build", "--features", "emulator", "--profile", profile, "--out"];
    shell::run(command(python.with_file_name("maturin"), &build).arg(&folder))?;
    Ok(fs::read_dir(folder)?.next().context("maturin made no wheel")??.path())
}

/// Builds the wheel, and returns the folder that it is unpacked in.
fn install(python: &Path, release: bool) -> Result<PathBuf> {
    let folder = root().join("target/site");
    _ = fs::remove_dir_all(&folder);
    install_into(python, &folder, wheel(release)?).map(|()| folder)
}

/// The folder that cargo puts unoptimised programs and libraries in.
fn dev_build() -> PathBuf {
    let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    root().join(target).join("debug")
}

/// Puts the package together from the library that the Rust tests were built with, and returns its folder. A wheel
/// would build every crate again.
fn assemble() -> Result<PathBuf> {
    let folder = root().join("target/site");
    _ = fs::remove_dir_all(&folder);
    shell::run(command("cp", &["-r", "python"]).arg(&folder))?;
    fs::copy(dev_build().join("libfbgemm_rs.so"), folder.join("fbgemm_gpu/libfbgemm_rs.abi3.so"))?;
    Ok(folder)
}

/// Runs a script with a fresh build of the package.
#[cfg(feature = "interface")]
pub fn run_script(script: &str) -> Result<()> {
    let python = main_environment()?;
    shell::run(command(&python, &[script]).env("PYTHONPATH", install(&python, false)?))
}

/// The main environment's Python, and the folders of what the tests keep apart from it.
pub struct TestTools {
    python: PathBuf,
    peer: PathBuf,
    names: PathBuf,
    transformers: PathBuf,
}

impl TestTools {
    /// What is there already is kept.
    pub fn install() -> Result<Self> {
        let python = main_environment()?;
        install_torchrec(&python, TORCHREC)?;
        let peer = install_apart(&python, PEER, "fbgemm_gpu")?;
        let names = install_apart(&python, NAMES, "fbgemm_gpu")?;
        let transformers = tools::folder().join(TRANSFORMERS.replace("==", "-"));
        if !transformers.join("transformers").is_dir() {
            let install = ["-m", "pip", "install", "--quiet", "--no-compile", TRANSFORMERS, "--target"];
            shell::run(command(&python, &install).arg(&transformers))?;
        }
        Ok(Self { python, peer, names, transformers })
    }
}

fn install_torchrec(python: &Path, torchrec: &str) -> Result<()> {
    shell::run(&mut command(python, &["-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", torchrec]))
}

/// Tests the package on the oldest torch that it supports. A `full` run tests it on the newest too.
pub fn test(as_wheel: bool, full: bool) -> Result<()> {
    let TestTools { python, peer, names, transformers } = TestTools::install()?;
    let ours = if as_wheel { install(&python, true)? } else { assemble()? };

    // FBGEMM runs only on its own torch, whichever one ours is tested on.
    let pytest = |on: &Path| {
        let mut pytest = command(on, &["-m", "pytest", "-ra", "--numprocesses=auto", "--maxprocesses=4"]);
        // Many tests start a Python of their own, which would otherwise compile all of torch again.
        pytest.env_remove("PYTHONDONTWRITEBYTECODE").env("FBGEMM_RS_TRANSFORMERS", &transformers);
        pytest.env("FBGEMM_RS_PEER_NAMES", &names);
        for (variable, release) in TORCHAO.into_iter().filter(|_| full) {
            pytest.env(variable, install_apart(&python, release, "torchao")?);
        }
        pytest.env("FBGEMM_RS_BUILD", dev_build());
        shell::run(pytest.env("PYTHONPATH", &ours).env("FBGEMM_RS_PEER", &peer).env("FBGEMM_RS_PEER_PYTHON", &python))
    };
    pytest(&python)?;
    if full {
        let python = environment("python-newest", &[&TEST_TOOLS[..], &OPTIONAL_PACKAGES].concat())?;
        shell::run(&mut command(&python, &["-m", "pip", "install", "--quiet", "--no-compile", "--upgrade", "torch"]))?;
        install_torchrec(&python, "torchrec")?;
        pytest(&python)?;
    }
    Ok(())
}
