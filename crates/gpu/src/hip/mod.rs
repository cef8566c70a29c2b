//! AMD GPUs, for ROCm 6 and 7. This back end has been compiled against HIP's headers but not run on AMD hardware.

mod driver;
mod hiprtc;

pub use driver::devices;
pub use hiprtc::compiler;

use crate::{Runtime, cache};
use fbgemm_core::{Device, Result};
use std::path::PathBuf;

/// Opens a GPU.
pub fn open(ordinal: u32) -> Result<&'static Runtime> {
    Runtime::open(Device::Rocm(ordinal), || {
        Ok((Box::new(driver::Rocm::open(ordinal)?), Box::new(compiler), cache::default_folder()))
    })
}

/// Where a ROCm library may be: on the system's path, or under `ROCM_PATH` or `/opt/rocm`.
fn candidates(library: &str) -> impl Iterator<Item = PathBuf> {
    let roots = std::env::var_os("ROCM_PATH").map(PathBuf::from).into_iter().chain(["/opt/rocm".into()]);
    let folders = std::iter::once(PathBuf::new()).chain(roots.map(|root| root.join("lib")));
    folders.flat_map(move |folder| [7, 6].map(|major| folder.join(format!("lib{library}.so.{major}"))))
}
