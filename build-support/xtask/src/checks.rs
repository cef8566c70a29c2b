//! The checks that are not plain test programs.

use crate::python;
use crate::shell::{self, cargo, command};
use crate::tools::{self, find, skip};
use crate::workspace::{PACK, Package};
use anyhow::{Result, ensure};

const ARM: &str = "aarch64-unknown-linux-gnu";
/// Between them, these crates' tests use all of the vector trait.
const FOR_NEON: [&str; 2] = ["fbgemm-tbe-inference", "fbgemm-tbe-training-backward"];
const BACK_ENDS: [&str; 4] = ["gpu", "cuda", "rocm", "aot"];
/// The features of a pack that is quick to build.
const SAMPLE_PACK: &str = "cuda,rocm,quantize";
const GPU_CRATES: [&str; 5] = ["fbgemm-gpu ", "fbgemm-codegen ", "fbgemm-hip-sys ", "cudarc ", "libloading "];

pub fn lint() -> Result<()> {
    shell::run(&mut cargo(&["fmt", "--all", "--check"]))?;
    format_of_kernels()?;
    clippy()?;
    // The fuzz targets are a workspace of their own, which starts from this one's versions and shares its builds.
    let fuzz = shell::root().join("fuzz");
    let target = shell::root().join("target");
    std::fs::copy(shell::root().join("Cargo.lock"), fuzz.join("Cargo.lock"))?;
    shell::run(cargo(&["fmt", "--check"]).current_dir(&fuzz))?;
    let clippy = ["clippy", "--", "--deny", "warnings"];
    shell::run(cargo(&clippy).current_dir(&fuzz).env("CARGO_TARGET_DIR", target))?;
    shell::xtask_with("interface", ["interface", "--check"])?;
    python::lint()?;
    match find("actionlint", "actionlint") {
        Some(actionlint) => shell::run(&mut command(actionlint, &[])),
        None => skip("actionlint", "actionlint is not installed"),
    }
}

/// With all features but `aot`, whose build script would compile every crate again. The pack is linted with one module.
fn clippy() -> Result<()> {
    const STRICT: [&str; 3] = ["--", "--deny", "warnings"];
    let mut all = cargo(&["clippy", "--workspace", "--exclude", PACK, "--all-targets"]);
    for package in crate::workspace::packages()?.iter().filter(|package| package.name != PACK) {
        let features = package.features.iter().filter(|&feature| feature != "aot");
        all.args(features.map(|feature| format!("--features={}/{feature}", package.name)));
    }
    shell::run(all.args(STRICT))?;
    // With no targets, it needs no compiler.
    let mut pack = cargo(&["clippy", "--package", PACK, "--features", SAMPLE_PACK]);
    shell::run(pack.args(STRICT).env("FBGEMM_RS_AOT_TARGETS", ""))
}

fn format_of_kernels() -> Result<()> {
    let Some(formatter) = find("clang-format", "clang-format") else {
        return skip("clang-format", "clang-format is not installed");
    };
    let files = shell::read(&mut command("git", &["ls-files", "*.cu", "*.cuh", "*.cpp", "build-support/*.h"]))?;
    let status = command(formatter, &["--dry-run", "--Werror"]).args(files.lines()).status()?;
    ensure!(status.success(), "the kernels are not formatted: run `clang-format -i` on the files above");
    Ok(())
}

/// Each crate builds alone under each of its features, and without a GPU feature it has no GPU crate in its tree.
/// Unless `thorough`, only the facade's modules are tried one by one, and the back ends are left to clippy and the tests.
pub fn features(packages: &[&Package], thorough: bool) -> Result<()> {
    // The pack's features are checked through the facade, which chooses them.
    let has_back_ends = |package: &&&Package| package.features.contains(&"cuda".into()) && package.name != PACK;
    for package in packages.iter().filter(has_back_ends) {
        let alone = |action: &str, feature: &str| {
            cargo(&[action, "--package", &package.name, "--no-default-features", "--features", feature])
        };
        let wanted = |&feature: &&str| feature != "default" && (thorough || !BACK_ENDS.contains(&feature));
        for feature in package.features.iter().map(String::as_str).chain([""]).filter(wanted) {
            shell::run(alone("check", feature).arg("--quiet").env("FBGEMM_RS_AOT_TARGETS", ""))?;
        }
        // The runtime is a GPU crate itself, and the torch crate loads torch as that does drivers.
        if !["fbgemm-gpu", crate::workspace::TORCH].contains(&package.name.as_str()) {
            let feature = if package.features.iter().any(|feature| feature == "cpu-only") { "cpu-only" } else { "" };
            let tree = shell::read(alone("tree", feature).args(["--edges", "normal,build", "--prefix", "none"]))?;
            let found = tree.lines().find(|line| GPU_CRATES.iter().any(|name| line.starts_with(name)));
            ensure!(found.is_none(), "{} depends on {} without a GPU feature", package.name, found.unwrap_or_default());
        }
    }
    Ok(())
}

/// Runs the NEON tests under qemu-user. On an Arm host the ordinary tests have run them.
pub fn neon(packages: &[Package], thorough: bool) -> Result<()> {
    let wanted = |package: &&Package| package.uses("fbgemm-simd") && (thorough || FOR_NEON.contains(&&*package.name));
    let packages: Vec<_> = packages.iter().filter(wanted).flat_map(|package| ["--package", &package.name]).collect();
    if packages.is_empty() || cfg!(target_arch = "aarch64") {
        return Ok(());
    }
    let has_target = |rustc: &std::path::PathBuf| {
        let folder = shell::read(&mut command(rustc, &["--print", "target-libdir", "--target", ARM]));
        folder.is_ok_and(|folder| std::path::Path::new(folder.trim()).is_dir())
    };
    let needed =
        (find("arm", "rustc").filter(has_target), find("arm", "aarch64-linux-gnu-gcc"), find("arm", "qemu-aarch64"));
    let (Some(rustc), Some(linker), Some(qemu)) = needed else {
        return skip("neon", &format!("it needs Rust's {ARM} target, aarch64-linux-gnu-gcc and qemu-aarch64"));
    };
    let mut test = cargo(&["test", "--tests", "--target", ARM, "--target-dir", "target/arm"]);
    test.args(packages).args(["--", "cpu-neon::"]).env("RUSTC", rustc).env("FBGEMM_RS_REQUIRE", "cpu-neon");
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", linker)
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", qemu);
    shell::run(test.env("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu").env_remove("FBGEMM_RS_FULL"))
}

/// Builds the `aot` images for one architecture of each vendor whose compiler is here. Unless `thorough`, only those
/// of the runtime and of one module are built, and no program is linked with them.
pub fn ahead_of_time(thorough: bool) -> Result<()> {
    if find("cmake", "cmake").is_none() {
        return skip("aot-cuda", "cmake is not installed").and_then(|()| skip("aot-rocm", "cmake is not installed"));
    }
    let hip_compiler =
        find("rocm", "amdclang++").or(Some(tools::folder().join("clang/bin/clang")).filter(|clang| clang.exists()));
    let mut targets = Vec::new();
    for (name, compiler, program, target) in
        [("aot-rocm", hip_compiler, "HIP's clang", "gfx942"), ("aot-cuda", find("cuda", "nvcc"), "nvcc", "sm_90a")]
    {
        match compiler {
            Some(_) => targets.push(target),
            None => skip(name, &format!("{program} is not installed"))?,
        }
    }
    if targets.is_empty() {
        return Ok(());
    }
    if !thorough {
        let mut check = cargo(&["check", "--package", PACK, "--features", SAMPLE_PACK]);
        return shell::run(check.env("FBGEMM_RS_AOT_TARGETS", targets.join(",")));
    }
    let mut doctor = cargo(&["run", "--package", "fbgemm-cli", "--features", "aot,rocm", "--", "doctor"]);
    let report = shell::read(doctor.env("FBGEMM_RS_AOT_TARGETS", targets.join(",")))?;
    ensure!(
        report.contains(&format!("images for {}", targets.join(", "))),
        "the images are not in the program:\n{report}"
    );
    Ok(())
}
