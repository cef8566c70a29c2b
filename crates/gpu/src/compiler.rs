//! Run-time compilers.

use fbgemm_codegen::{Target, Variant};
use fbgemm_core::{Error, ErrorKind, Result};
use std::sync::Arc;

/// The variable that holds the path of the NVRTC or hipRTC library to use, or `none` to use no compiler.
pub const VARIABLE: &str = "FBGEMM_RS_COMPILER";

/// Turns kernel source into a loadable image.
pub trait Compiler: Send + Sync {
    /// The name, version and options: all that can change the image, apart from the source and the target.
    fn identity(&self) -> &str;

    fn compile(&self, variant: &Variant, target: &Target) -> Result<Vec<u8>>;
}

/// Finds a compiler when one is first needed, so that a host with every image compiled ahead of time loads none.
pub type CompilerSource = Box<dyn Fn() -> Result<Arc<dyn Compiler>> + Send + Sync>;

/// The compiler for `target`. It needs no GPU.
pub fn find(target: &Target) -> Result<Arc<dyn Compiler>> {
    match target {
        #[cfg(feature = "cuda")]
        Target::Cuda(_) | Target::Ptx(_) => crate::cuda::compiler(target),
        #[cfg(feature = "rocm")]
        Target::Hip(_) => crate::hip::compiler(),
        _ => {
            let feature = if matches!(target, Target::Hip(_)) { "rocm" } else { "cuda" };
            let message = format_args!("compiling for {target} needs a build with the `{feature}` feature");
            Err(Error::new(ErrorKind::Unavailable, message))
        }
    }
}
