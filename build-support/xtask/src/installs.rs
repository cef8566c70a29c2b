//! `cargo xtask install-test`: installs the project outside the checkout, in the ways that a user would, and runs it.

use crate::changes::Changes;
use crate::shell::{self, command, root};
use crate::{python, workspace};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Each is the file of that name in `outside/`, with its one dependency and the features that it asks for.
const PROJECTS: [(&str, &str, &str); 3] =
    [("jagged", "fbgemm-jagged", ""), ("cpu-only", "fbgemm", "\"cpu-only\""), ("genai", "fbgemm", "\"genai\"")];

#[derive(clap::Args)]
pub struct Options {
    /// Also install from a git URL with cargo and pip, and from a wheel with pip and uv, and upgrade TorchRec
    #[arg(long)]
    full: bool,
    /// Install only this wheel, with pip and uv
    #[arg(long, value_name = "FILE", conflicts_with_all = ["full", "changed"])]
    wheel: Option<PathBuf>,
    /// Do nothing unless a manifest or build script has changed since this revision
    #[arg(long, value_name = "REV")]
    changed: Option<String>,
}

/// A temporary folder that knows nothing of the checkout. All builds in it share one target folder.
struct Outside(tempfile::TempDir);

pub fn run(options: &Options) -> Result<()> {
    if !Changes::since(options.changed.as_deref())?.need_installs() {
        eprintln!("Installing nothing: the packaging has not changed");
        return Ok(());
    }
    let outside = Outside(tempfile::tempdir()?);
    outside.commit_the_checkout()?;
    if let Some(wheel) = &options.wheel {
        return outside.install_the_wheel(&wheel.canonicalize().with_context(|| wheel.display().to_string())?);
    }
    outside.unpack_the_crates()?;
    shell::timed("cargo install from the packages", &|| outside.install_the_packaged_command())?;
    shell::timed("the outside projects", &|| PROJECTS.iter().try_for_each(|project| outside.run_project(*project)))?;
    shell::timed("pip install from the sdist", &|| outside.install_the_sdist(options.full))?;
    if options.full {
        let url = format!("file://{}", outside.path("repository").display());
        shell::timed("cargo install from git", &|| outside.cargo_install("", &["--git", &url, "fbgemm-cli"]))?;
        let sources = [format!("git+{url}"), format!("git+{url}#subdirectory=companion")];
        shell::timed("pip install from git", &|| {
            shell::run(outside.installation("pip")?.args(&sources).arg("--upgrade"))
        })?;
        outside.install_the_wheel(&outside.build_with_maturin("build")?)?;
    }
    Ok(())
}

impl Outside {
    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// A command that starts in that subfolder. Whatever it compiles is not optimised, to save time.
    fn command(&self, folder: &str, program: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
        let mut command = command(program, arguments);
        command
            .current_dir(self.path(folder))
            .env("CARGO_TARGET_DIR", self.path("target"))
            .env("CARGO_INCREMENTAL", "0");
        command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
        command.env("MATURIN_PEP517_ARGS", "--profile dev").env_remove("PYTHONPATH");
        command
    }

    /// Makes a repository of the files as they are now, committed or not, and clones it.
    fn commit_the_checkout(&self) -> Result<()> {
        shell::run(&mut self.command("", "git", &["init", "--quiet", "repository"]))?;
        let mut ignored = command("git", &["rev-parse", "--path-format=absolute", "--git-path", "info/exclude"]);
        if let Ok(list) = fs::read(String::from_utf8(ignored.output()?.stdout)?.trim()) {
            fs::create_dir_all(self.path("repository/.git/info"))?;
            fs::write(self.path("repository/.git/info/exclude"), list)?;
        }
        let author = ["-c", "user.name=xtask", "-c", "user.email=xtask@localhost", "-c", "commit.gpgSign=false"];
        for action in [&["add", "--all"][..], &["commit", "--quiet", "--no-verify", "--message", "Snapshot"]] {
            shell::run(self.command("repository", "git", &author).arg("--work-tree").arg(root()).args(action))?;
        }
        shell::run(&mut self.command("", "git", &["clone", "--quiet", "repository", "clone"]))
    }

    /// Packages the published crates, and unpacks them in `crates/`, where they stand in for those of the registry.
    fn unpack_the_crates(&self) -> Result<()> {
        let published: Vec<_> = workspace::packages()?.into_iter().filter(|package| package.is_published).collect();
        let mut package = self.command("clone", "cargo", &["package", "--quiet", "--no-verify", "--exclude-lockfile"]);
        shell::run(package.args(published.iter().flat_map(|package| ["--package", &package.name])))?;
        let mut patches = "[patch.crates-io]\n".to_owned();
        for name in published.iter().map(|package| &package.name) {
            let folder = self.path("crates").join(name);
            let archive = format!("target/package/{name}-{}.crate", env!("CARGO_PKG_VERSION"));
            fs::create_dir_all(&folder)?;
            shell::read(self.command("", "tar", &["--strip-components=1", "-xf", &archive, "-C"]).arg(&folder))?;
            for file in ["LICENSE", "README.md"] {
                let is_right = fs::read(folder.join(file)).ok() == Some(fs::read(root().join(file))?);
                ensure!(is_right, "the package of {name} lacks the project's {file}");
            }
            patches += &format!("{name} = {{ path = {folder:?} }}\n");
        }
        fs::create_dir(self.path("crates/.cargo"))?;
        Ok(fs::write(self.path("crates/.cargo/config.toml"), patches)?)
    }

    /// Gives a project the versions of other people's crates that ours are tested with.
    fn lock(&self, folder: &str) -> Result<()> {
        fs::copy(root().join("Cargo.lock"), self.path(folder).join("Cargo.lock"))?;
        shell::run(&mut self.command(folder, "cargo", &["update", "--quiet", "--workspace"]))
    }

    fn install_the_packaged_command(&self) -> Result<()> {
        self.lock("crates/fbgemm-cli")?;
        self.cargo_install("crates/fbgemm-cli", &["--locked", "--path", "."])
    }

    /// Installs the command, and has it train on a file, quantize the model and score the file.
    fn cargo_install(&self, folder: &str, source: &[&str]) -> Result<()> {
        let mut install = self.command(folder, "cargo", &["install", "--quiet", "--debug", "--force", "--root"]);
        shell::run(install.arg(self.0.path()).args(source))?;
        let fbgemm = |line: &str| {
            shell::read(&mut self.command("", self.path("bin/fbgemm"), &line.split(' ').collect::<Vec<_>>()))
        };
        // Even users click, whatever the item.
        let rows: String = (0..2000).map(|row| format!("{},u{},i{}\n", 1 - row % 2, row % 20, row % 7)).collect();
        fs::write(self.path("clicks.csv"), format!("label,user,item\n{rows}"))?;
        let report: Value = serde_json::from_str(&fbgemm("train clicks.csv --device cpu --save model --json")?)?;
        ensure!(report["auc"].as_f64() > Some(0.99), "the installed command has not learnt: {report}");
        fbgemm("quantize model small-model")?;
        let scores = fbgemm("score small-model clicks.csv")?;
        let clicks: Vec<_> = scores.lines().map(|line| line.parse().ok().map(|score: f64| score > 0.5)).collect();
        ensure!(clicks == [Some(true), Some(false)].repeat(1000), "the installed command scores wrongly");
        Ok(())
    }

    fn run_project(&self, (name, dependency, features): (&str, &str, &str)) -> Result<()> {
        let folder = format!("crates/outside-{name}");
        let version = env!("CARGO_PKG_VERSION");
        fs::create_dir_all(self.path(&folder).join("src"))?;
        fs::write(self.path(&folder).join("src/main.rs"), fs::read(outside_file(&format!("{name}.rs")))?)?;
        let manifest = format!(
            "[package]\nname = \"outside-{name}\"\nedition = \"2021\"\n[dependencies]\n\
             {dependency} = {{ version = \"{version}\", default-features = false, features = [{features}] }}\n"
        );
        fs::write(self.path(&folder).join("Cargo.toml"), manifest)?;
        self.lock(&folder)?;
        shell::run(&mut self.command(&folder, "cargo", &["run", "--quiet"]))
    }

    /// The file that `maturin build` or `maturin sdist` makes of the clone.
    fn build_with_maturin(&self, action: &str) -> Result<PathBuf> {
        let maturin = python::main_environment()?.with_file_name("maturin");
        let folder = self.path(action);
        shell::run(self.command("clone", maturin, &[action, "--out"]).arg(&folder))?;
        Ok(fs::read_dir(folder)?.next().context("maturin has made nothing")??.path())
    }

    /// A command that installs the package and its companions with TorchRec, once it is told where the package and the
    /// folder `companion` are.
    fn installation(&self, installer: &str) -> Result<Command> {
        let mut script = self.command("", python::main_environment()?, &[]);
        script.arg(outside_file("install.py")).arg(installer);
        Ok(script)
    }

    /// The companions come out of the sdist too.
    fn install_the_sdist(&self, upgrade: bool) -> Result<()> {
        let sdist = self.build_with_maturin("sdist")?;
        let unpack = ["--strip-components=1", "--wildcards", "*/companion/*", "-xf"];
        shell::run(self.command("", "tar", &unpack).arg(&sdist))?;
        shell::run(
            self.installation("pip")?.arg(sdist).arg(self.path("companion")).args(upgrade.then_some("--upgrade")),
        )
    }

    fn install_the_wheel(&self, wheel: &Path) -> Result<()> {
        let sources = [wheel, &self.path("clone/companion")];
        ["pip", "uv"].into_iter().try_for_each(|installer| {
            let install = || shell::run(self.installation(installer)?.args(sources).args(["--upgrade", "--conflicts"]));
            shell::timed(&format!("{installer} install from the wheel"), &install)
        })
    }
}

fn outside_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("outside").join(name)
}
