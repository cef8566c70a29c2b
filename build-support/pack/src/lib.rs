//! The build script of a module under the `aot` feature. Internal to the fbgemm-rs crates.
//!
//! It reads the module's `src/kernels.rs`, has CMake compile the catalog's variants as one target, and embeds the
//! images in the crate, where the kernel loader looks first.
//!
//! In the build script this crate stands in for `fbgemm_codegen`. Its `source!` drops the includes, which name
//! statics of crates that a build script does not have; the compilers find those files by their folders instead.
#![doc(hidden)]

pub use anyhow::Result;
pub use fbgemm_codegen::{
    AT_RUN_TIME, Catalog, Constant, FLOAT_TYPES, Kernel, OFF_AND_ON, Packed, Source, Template, pack,
};

use anyhow::{Context, anyhow};
use fbgemm_codegen::Target;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// The variable that lists the architectures, with commas between.
const TARGETS: &str = "FBGEMM_RS_AOT_TARGETS";

/// The whole of a module's `build.rs` under `aot`.
#[macro_export]
macro_rules! build_script {
    () => {
        extern crate fbgemm_pack as fbgemm_codegen;

        #[allow(dead_code)]
        mod kernels {
            include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels.rs"));
        }

        fn main() -> $crate::Result<()> {
            $crate::build(&kernels::CATALOG)
        }
    };
}

#[macro_export]
macro_rules! source {
    ($folder:literal, $name:literal, $includes:tt) => {
        $crate::Source { name: $name, text: "", includes: &[] }
    };
}

pub fn build(catalog: &Catalog) -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let own = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("src");
    println!("cargo::rerun-if-changed=src\ncargo::rerun-if-env-changed={TARGETS}\ncargo::rustc-cfg=fbgemm_pack");
    println!("cargo::metadata=kernels={}", own.display());

    let mut sources = Vec::new();
    let inherited = env::vars().filter(|(name, _)| name.starts_with("DEP_FBGEMM_") && name.ends_with("_KERNELS"));
    for folder in inherited.map(|(_, folder)| PathBuf::from(folder)).chain([own]) {
        find_sources(&folder, &mut sources)?;
    }
    let mut folders: Vec<_> = sources.iter().filter_map(|source| source.parent()).collect();
    folders.sort();
    folders.dedup();

    let mut module = format!("set(MODULE {})\n", catalog.module);
    folders.iter().try_for_each(|folder| writeln!(module, "list(APPEND INCLUDES {folder:?})"))?;
    sources.iter().try_for_each(|source| writeln!(module, "list(APPEND SOURCES {source:?})"))?;
    let mut pack = String::new();
    for target in targets()? {
        for kernel in catalog.ahead_of_time(&target) {
            let name = kernel.family.source.name;
            let source = sources.iter().rfind(|source| source.ends_with(name)).with_context(|| format!("no {name}"))?;
            let defines: String = kernel.constants().map(|(name, value)| format!(" -D{name}={value}u")).collect();
            writeln!(module, "add_kernel({kernel} {target} {source:?}{defines})")?;
            let image = out.join("build").join(format!("{kernel}.{target}"));
            let fields = format!("kernel: \"{kernel}\", target: \"{target}\", image: include_bytes!({image:?})");
            writeln!(pack, "fbgemm_codegen::Packed {{ {fields} }},")?;
        }
    }
    if !pack.is_empty() {
        fs::write(out.join("module.cmake"), module)?;
        let mut project = cmake::Config::new(concat!(env!("CARGO_MANIFEST_DIR"), "/cmake"));
        project.define("MODULE_FILE", out.join("module.cmake")).build_target(catalog.module).build();
    }
    Ok(fs::write(out.join("pack.rs"), format!("&[\n{pack}]\n"))?)
}

/// The chosen architectures, or else the usual ones, of the back ends that are enabled. Only the runtime's crate
/// has those features whichever crate asked for them, so it tells the modules.
fn targets() -> Result<Vec<Target>> {
    let of_runtime = env::var("DEP_FBGEMM_GPU_TARGETS").ok();
    let names =
        of_runtime.clone().or(env::var(TARGETS).ok()).unwrap_or_else(|| "sm_80,sm_90a,gfx90a,gfx942".to_owned());
    let parsed = names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::parse);
    let mut targets = parsed.collect::<Result<Vec<Target>, _>>().map_err(|error| anyhow!("{TARGETS}: {error}"))?;
    let feature =
        |target: &Target| if matches!(target, Target::Cuda(_)) { "CARGO_FEATURE_CUDA" } else { "CARGO_FEATURE_ROCM" };
    targets.retain(|target| of_runtime.is_some() || env::var_os(feature(target)).is_some());
    println!("cargo::metadata=targets={}", targets.iter().map(Target::to_string).collect::<Vec<_>>().join(","));
    Ok(targets)
}

fn find_sources(folder: &Path, found: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            find_sources(&path, found)?;
        } else if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
            found.push(path);
        }
    }
    Ok(())
}
