//! `fbgemm doctor`.

use fbgemm::Context;

pub fn report() -> String {
    let cpu = Context::cpu();
    let mut lines = vec![
        ("fbgemm-rs", env!("CARGO_PKG_VERSION").to_owned()),
        ("SIMD level", cpu.simd().to_string()),
        ("threads", cpu.threads().to_string()),
    ];
    #[cfg(feature = "cuda")]
    lines.extend(gpu::cuda());
    #[cfg(not(feature = "cuda"))]
    lines.push(("CUDA", "not in this build: build with `--features cuda`".to_owned()));
    #[cfg(feature = "rocm")]
    lines.extend(gpu::back_end("ROCm", "hipRTC", fbgemm_gpu::hip::devices(), fbgemm_gpu::hip::compiler()));
    #[cfg(not(feature = "rocm"))]
    lines.push(("ROCm", "not in this build: build with `--features rocm`".to_owned()));
    #[cfg(feature = "gpu")]
    lines.extend([("kernel pack", gpu::pack()), ("kernel cache", gpu::cache())]);
    lines.iter().map(|(name, value)| format!("{name:<13} {value}")).collect::<Vec<_>>().join("\n")
}

#[cfg(feature = "gpu")]
mod gpu {
    use fbgemm_gpu::cache;
    use std::collections::BTreeSet;

    /// The compiler is the one that the first GPU would get.
    #[cfg(feature = "cuda")]
    pub fn cuda() -> Vec<(&'static str, String)> {
        let devices = fbgemm_gpu::cuda::devices();
        let first = devices.iter().flatten().next();
        let target = first.map_or(fbgemm_codegen::Target::Cuda(80), |gpu| gpu.target.clone());
        back_end("CUDA", "NVRTC", devices, fbgemm_gpu::cuda::compiler(&target))
    }

    #[cfg(any(feature = "cuda", feature = "rocm"))]
    pub fn back_end(
        name: &'static str,
        compiler_name: &'static str,
        devices: fbgemm::Result<Vec<fbgemm_gpu::driver::Info>>,
        compiler: fbgemm::Result<std::sync::Arc<dyn fbgemm_gpu::compiler::Compiler>>,
    ) -> Vec<(&'static str, String)> {
        let describe = |gpu: &fbgemm_gpu::driver::Info| {
            let gibibytes = gpu.memory as f64 / f64::from(1 << 30);
            let driver = &gpu.driver_version;
            (name, format!("{}: {}, {}, {gibibytes:.0} GiB, driver for {driver}", gpu.device, gpu.name, gpu.target))
        };
        let mut lines = match devices {
            Ok(devices) if devices.is_empty() => vec![(name, "missing: the driver finds no GPU".to_owned())],
            Ok(devices) => devices.iter().map(describe).collect(),
            Err(error) => vec![(name, format!("missing: {error}"))],
        };
        lines.push((
            compiler_name,
            compiler.map_or_else(|error| format!("missing: {error}"), |found| found.identity().to_owned()),
        ));
        lines
    }

    pub fn pack() -> String {
        let images = &fbgemm_codegen::AOT_IMAGES;
        let targets: Vec<_> = images.iter().map(|image| image.target).collect::<BTreeSet<_>>().into_iter().collect();
        match images.len() {
            0 => "none: build with `--features aot` to run without a compiler".to_owned(),
            count => format!("{count} images for {}", targets.join(", ")),
        }
    }

    pub fn cache() -> String {
        let Some(folder) = cache::default_folder() else { return format!("none: set {} to a folder", cache::VARIABLE) };
        format!("{} ({} kernels)", folder.display(), std::fs::read_dir(&folder).map_or(0, Iterator::count))
    }
}
