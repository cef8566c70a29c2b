//! NVIDIA GPUs.

mod driver;
mod nvrtc;

pub use driver::devices;
pub use nvrtc::compiler;

use crate::{Runtime, cache};
use fbgemm_core::{Device, Result};

/// Opens a GPU in its primary context, which is the one that PyTorch and other runtime-API programs use.
pub fn open(ordinal: u32) -> Result<&'static Runtime> {
    Runtime::open(Device::Cuda(ordinal), || {
        Ok((Box::new(driver::Cuda::open(ordinal)?), Box::new(compiler), cache::default_folder()))
    })
}
