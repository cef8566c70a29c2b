//! Has CMake compile the general and the common variants of each chosen module's kernels.

use anyhow::{Result, anyhow};
use fbgemm_codegen::{Target, Variant};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

// Linking a crate registers its kernels.
#[cfg(feature = "cache")]
use fbgemm_cache as _;
#[cfg(feature = "genai-attention")]
use fbgemm_genai_attention as _;
#[cfg(feature = "genai-comm")]
use fbgemm_genai_comm as _;
#[cfg(feature = "genai-moe")]
use fbgemm_genai_moe as _;
#[cfg(feature = "genai-quantize")]
use fbgemm_genai_quantize as _;
use fbgemm_gpu as _;
#[cfg(feature = "hstu")]
use fbgemm_hstu as _;
#[cfg(feature = "jagged")]
use fbgemm_jagged as _;
#[cfg(feature = "layout")]
use fbgemm_layout as _;
#[cfg(feature = "metrics")]
use fbgemm_metrics as _;
#[cfg(feature = "pruning")]
use fbgemm_pruning as _;
#[cfg(feature = "quantize")]
use fbgemm_quantize as _;
#[cfg(feature = "sparse")]
use fbgemm_sparse as _;
#[cfg(feature = "tbe-inference")]
use fbgemm_tbe_inference as _;
#[cfg(feature = "tbe-training")]
use fbgemm_tbe_training as _;

/// The variable that lists the architectures, with commas between.
const TARGETS: &str = "FBGEMM_RS_AOT_TARGETS";

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=cmake\ncargo::rerun-if-env-changed={TARGETS}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut kernel_list = String::new();
    let mut registrations = String::new();
    for target in targets()? {
        for variant in fbgemm_codegen::templates().into_iter().flat_map(|template| template.ahead_of_time(&target)) {
            let source = out.join(format!("{variant}.cu"));
            write_if_changed(&source, &variant.source())?;
            let image = out.join("build").join(format!("{variant}.{target}"));
            writeln!(kernel_list, "add_kernel({source:?} {target} {image:?})")?;
            registrations += &registration(variant, &target, &image);
        }
    }
    if !kernel_list.is_empty() {
        let list_file = out.join("kernels.cmake");
        write_if_changed(&list_file, &kernel_list)?;
        cmake::Config::new("cmake").define("KERNEL_LIST", list_file).build_target("kernels").build();
    }
    Ok(fs::write(out.join("images.rs"), registrations)?)
}

/// The chosen architectures, or else the usual ones, of the back ends that are enabled.
fn targets() -> Result<Vec<Target>> {
    let names = env::var(TARGETS).unwrap_or_else(|_| "sm_80,sm_90a,gfx90a,gfx942".to_owned());
    let parsed = names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::parse);
    let mut targets = parsed.collect::<Result<Vec<Target>, _>>().map_err(|error| anyhow!("{TARGETS}: {error}"))?;
    if let Some(ptx) = targets.iter().find(|target| matches!(target, Target::Ptx(_))) {
        return Err(anyhow!("{TARGETS} must name cards, such as sm_80, but has {ptx}"));
    }
    targets.retain(|target| match target {
        Target::Cuda(_) => cfg!(feature = "cuda"),
        _ => cfg!(feature = "rocm"),
    });
    Ok(targets)
}

/// CMake compiles a file again whenever it is written.
fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    Ok(fs::write(path, text)?)
}

fn registration(variant: Variant, target: &Target, image: &Path) -> String {
    format!(
        r#"const _: () = {{
    #[fbgemm_codegen::linkme::distributed_slice(fbgemm_codegen::AOT_IMAGES)]
    #[linkme(crate = fbgemm_codegen::linkme)]
    static IMAGE: fbgemm_codegen::AotImage =
        fbgemm_codegen::AotImage {{ variant: "{variant}", target: "{target}", image: include_bytes!({image:?}) }};
}};
"#
    )
}
