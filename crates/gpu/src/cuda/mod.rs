//! NVIDIA GPUs.

mod driver;
mod nvrtc;

pub use driver::devices;
pub use nvrtc::compiler;

use crate::driver::Driver;
use crate::{Runtime, cache};
use fbgemm_core::{Device, Result};

/// Opens a GPU in its primary context, which is the one that PyTorch and other runtime-API programs use.
pub fn open(ordinal: u32) -> Result<&'static Runtime> {
    Runtime::open(Device::Cuda(ordinal), || {
        let driver = driver::Cuda::open(ordinal)?;
        let target = driver.info().target.clone();
        Ok((Box::new(driver), Box::new(move || compiler(&target)), cache::default_folder()))
    })
}
