//! Finding and loading NVRTC.
//!
//! This does not go through cudarc, whose loader takes the first library on the system's path: that misses the one
//! that pip installs, and can pick one that is newer than the driver.

use crate::compiler::Compiler;
use crate::rtc::{Output, Rtc, open_best};
use fbgemm_codegen::{Target, Variant};
use fbgemm_core::Result;
use libloading::Library;
use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Without contraction every compiler rounds alike, and kernels say `mul_add` where they want it.
const OPTIONS: &[&str] = &["--std=c++17", "--fmad=false"];

/// The major versions that work, with the folder that pip puts each in.
const VERSIONS: [(i32, &str); 2] = [(13, "nvidia/cu13/lib"), (12, "nvidia/cuda_nvrtc/lib")];

struct Nvrtc {
    rtc: Rtc<c_void>,
    cubin: Output<c_void>,
    ptx: Output<c_void>,
    /// The compute capabilities that it knows.
    known: Vec<u32>,
}

impl Compiler for Nvrtc {
    fn identity(&self) -> &str {
        &self.rtc.identity
    }

    fn compile(&self, variant: &Variant, target: &Target) -> Result<Vec<u8>> {
        let nearest = nearest_target(target, &self.known);
        let image = if matches!(nearest, Target::Ptx(_)) { self.ptx } else { self.cubin };
        self.rtc.build(variant, &nearest, image)
    }
}

/// What a compiler that knows these capabilities builds for `target`. Machine code runs on the later cards of its
/// major version, and PTX on all later ones.
fn nearest_target(target: &Target, known: &[u32]) -> Target {
    let (&Target::Cuda(wanted) | &Target::Ptx(wanted)) = target else { return target.clone() };
    // A card has the code of 10.1 only if it is that very one, which later compilers call 11.0.
    let usable = known.iter().copied().filter(|&capability| capability == wanted || capability != 101);
    match usable.filter(|&capability| capability <= wanted).max() {
        None => target.clone(),
        Some(nearest) if matches!(target, Target::Cuda(_)) && nearest / 10 == wanted / 10 => Target::Cuda(nearest),
        Some(nearest) => Target::Ptx(nearest),
    }
}

/// An NVRTC whose output the driver, if there is one, can load. One that has machine code for `target` comes first.
pub fn compiler(target: &Target) -> Result<Arc<dyn Compiler>> {
    let newest = super::driver::version().ok().map(|version| version / 1000);
    let versions = VERSIONS.into_iter().filter(|(major, _)| newest.is_none_or(|newest| *major <= newest));
    let files: Vec<_> = versions.map(|(major, folder)| (format!("libnvrtc.so.{major}"), folder)).collect();
    let package = if newest == Some(12) { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
    let advice = format!("run `pip install {package}`, install the CUDA toolkit");
    let is_ptx = |target: &Target| matches!(target, Target::Ptx(_));
    let suits = |nvrtc: &Nvrtc| is_ptx(target) || !is_ptx(&nearest_target(target, &nvrtc.known));
    Ok(Arc::new(open_best("NVRTC", &advice, crate::library_paths(&files), load, suits)?))
}

fn load(path: PathBuf) -> Result<Nvrtc, libloading::Error> {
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
            destroy: *library.get("nvrtcDestroyProgram")?,
        };
        let cubin = (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?);
        let ptx = (*library.get("nvrtcGetPTXSize")?, *library.get("nvrtcGetPTX")?);
        let mut count = 0;
        library.get::<unsafe extern "C" fn(*mut u32) -> c_int>("nvrtcGetNumSupportedArchs")?(&mut count);
        let mut known = vec![0; count as usize];
        library.get::<unsafe extern "C" fn(*mut u32) -> c_int>("nvrtcGetSupportedArchs")?(known.as_mut_ptr());
        std::mem::forget(library);
        Ok(Nvrtc { rtc, cubin, ptx, known })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_card_gets_the_nearest_code_that_runs_on_it() {
        let of_12_0 = [75, 80, 86, 87, 89, 90];
        let of_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120];
        let nearest = |name: &str, known: &[u32]| nearest_target(&name.parse().unwrap(), known).to_string();
        assert_eq!(nearest("sm_90a", &of_12_8), "sm_90a");
        assert_eq!(nearest("sm_101", &of_12_8), "sm_101");
        assert_eq!(nearest("sm_103", &of_12_8), "sm_100");
        assert_eq!(nearest("sm_121", &of_12_8), "sm_120");
        assert_eq!(nearest("sm_110", &of_12_8), "compute_100");
        assert_eq!(nearest("sm_120", &of_12_0), "compute_90");
        assert_eq!(nearest("compute_80", &of_12_0), "compute_80");
    }
}
