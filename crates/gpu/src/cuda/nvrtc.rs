//! Finding and loading NVRTC.
//!
//! This does not go through cudarc, whose loader takes the first library on the system's path: that misses the one
//! that pip installs, and can pick one that is newer than the driver.

use crate::compiler::Compiler;
use crate::rtc::{Rtc, open_first};
use fbgemm_core::Result;
use libloading::Library;
use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Without contraction every compiler rounds alike, and kernels say `mul_add` where they want it.
const OPTIONS: &[&str] = &["--std=c++17", "--fmad=false"];

/// The major versions that work, with the folder that pip puts each in.
const VERSIONS: [(i32, &str); 2] = [(13, "nvidia/cu13/lib"), (12, "nvidia/cuda_nvrtc/lib")];

/// The newest NVRTC whose output the driver, if there is one, can load.
pub fn compiler() -> Result<Arc<dyn Compiler>> {
    let newest = super::driver::version().ok().map(|version| version / 1000);
    let versions = VERSIONS.into_iter().filter(|(major, _)| newest.is_none_or(|newest| *major <= newest));
    let files: Vec<_> = versions.map(|(major, folder)| (format!("libnvrtc.so.{major}"), folder)).collect();
    let package = if newest == Some(12) { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
    let advice = format!("run `pip install {package}`, install the CUDA toolkit");
    Ok(Arc::new(open_first("NVRTC", &advice, crate::library_paths(&files), load)?))
}

fn load(path: PathBuf) -> Result<Rtc<c_void>, libloading::Error> {
    // SAFETY: the library is NVRTC by its name or by the user's word, each symbol gets its documented type, and the
    // libraries are never unloaded.
    unsafe {
        let library = Library::new(&path)?;
        let mut major = 0;
        let mut minor = 0;
        library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(&mut major, &mut minor);
        // NVRTC opens its builtins by name alone, which outside the system's path works only if they are loaded.
        let builtins = path.parent().unwrap_or(Path::new("")).join(format!("libnvrtc-builtins.so.{major}.{minor}"));
        std::mem::forget(Library::new(&builtins));
        let rtc = Rtc {
            identity: format!("NVRTC {major}.{minor} ({})", OPTIONS.join(" ")),
            options: OPTIONS,
            target_option: "--gpu-architecture=",
            create: *library.get("nvrtcCreateProgram")?,
            compile: *library.get("nvrtcCompileProgram")?,
            log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
            image: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
            destroy: *library.get("nvrtcDestroyProgram")?,
        };
        std::mem::forget(library);
        Ok(rtc)
    }
}
