//! Finding and loading hipRTC.

use crate::compiler::Compiler;
use crate::rtc::{Output, Rtc, open_best};
use fbgemm_codegen::{Target, Variant};
use fbgemm_core::Result;
use fbgemm_hip_sys::rtc::{_hiprtcProgram as Program, HipRtc};
use std::ffi::{c_char, c_int, c_uint};
use std::mem::transmute;
use std::path::PathBuf;
use std::sync::Arc;

/// Without contraction every compiler rounds alike, and kernels say `mul_add` where they want it.
const OPTIONS: &[&str] = &["-std=c++17", "-O3", "-ffp-contract=off"];

type Strings = *mut *const c_char;
type Create = unsafe extern "C" fn(*mut *mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_uint;
type Compile<S> = unsafe extern "C" fn(*mut Program, c_int, S) -> c_uint;

struct HipCompiler {
    rtc: Rtc<Program>,
    code: Output<Program>,
}

impl Compiler for HipCompiler {
    fn identity(&self) -> &str {
        &self.rtc.identity
    }

    fn compile(&self, variant: &Variant, target: &Target) -> Result<Vec<u8>> {
        self.rtc.build(variant, target, self.code)
    }
}

/// The system's hipRTC.
pub fn compiler() -> Result<Arc<dyn Compiler>> {
    let advice = "install ROCm 6 or later and set ROCM_PATH if it is not in /opt/rocm";
    Ok(Arc::new(open_best("hipRTC", advice, super::candidates("hiprtc"), load, |_| true)?))
}

fn load(path: PathBuf) -> Result<HipCompiler, libloading::Error> {
    // SAFETY: the library is hipRTC by its name or by the user's word, and is never unloaded. The two casts only
    // add `const` to lists of strings that hipRTC does not write.
    unsafe {
        let library = Box::leak(Box::new(HipRtc::from_library(libloading::Library::new(&path)?)?));
        let mut major = 0;
        let mut minor = 0;
        library.hiprtcVersion(&mut major, &mut minor);
        // That version seldom changes, while the real file's name carries ROCm's release.
        let file = path.canonicalize().unwrap_or(path);
        let file = file.file_name().unwrap_or_default().display();
        let rtc = Rtc {
            identity: format!("hipRTC {major}.{minor} in {file} ({})", OPTIONS.join(" ")),
            options: OPTIONS,
            target_option: "--offload-arch=",
            create: transmute::<Create, crate::rtc::Create<Program>>(library.hiprtcCreateProgram),
            compile: transmute::<Compile<Strings>, Compile<*const *const c_char>>(library.hiprtcCompileProgram),
            log: (library.hiprtcGetProgramLogSize, library.hiprtcGetProgramLog),
            destroy: library.hiprtcDestroyProgram,
        };
        Ok(HipCompiler { rtc, code: (library.hiprtcGetCodeSize, library.hiprtcGetCode) })
    }
}
