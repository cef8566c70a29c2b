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
        let newest = driver::version()? / 1000;
        let driver = Box::new(driver::Cuda::open(ordinal)?);
        Ok((driver, Box::new(move || compiler(Some(newest))), cache::default_folder()))
    })
}
