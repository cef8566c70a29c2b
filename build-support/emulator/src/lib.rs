//! Runs GPU kernels on the host, behind the real launch interface. A test tool: never a device for users, and never
//! a source of timings.
//!
//! The `.cu` sources are built as C++ against `platform.h`, which runs a block's threads as fibers. These mistakes
//! become errors or wrong results:
//!
//! - an access outside a buffer (guard pages and canaries) or outside a shared array;
//! - a wide access at a misaligned address;
//! - a read of memory that nothing wrote, since buffers and shared memory start as NaN bits;
//! - a missing barrier, since each warp runs as far ahead as it can, in alternating order;
//! - a barrier or shuffle that not all of its threads reach.
//!
//! Blocks run one after another and streams are all one, so races between those show only on a real GPU.

mod compiler;
mod driver;
mod memory;

use fbgemm_core::{Device, Result};
use fbgemm_gpu::Runtime;
use std::path::PathBuf;
use std::sync::Arc;

/// The name of the emulated GPU whose warps have 32 or 64 lanes. No real machine has its ordinal, so emulated memory
/// is refused by every real device.
pub fn device(warp: u32) -> Device {
    Device::Cuda(1000 + warp)
}

/// That GPU.
pub fn open(warp: u32) -> Result<&'static Runtime> {
    open_as(device(warp), warp, false)
}

/// One of several emulated GPUs whose kernels run at the same time, if each has its own thread of the host. A stray
/// access in one of those may end the process instead of giving an error.
pub fn open_among_several(ordinal: u32, warp: u32) -> Result<&'static Runtime> {
    open_as(Device::Cuda(1000 * warp + ordinal), warp, true)
}

fn open_as(device: Device, warp: u32, together: bool) -> Result<&'static Runtime> {
    Runtime::open(device, || {
        let compiler = Box::new(|| Ok(Arc::new(compiler::HostCompiler::new()?) as _));
        Ok((Box::new(driver::Emulator::new(device, warp, together)), compiler, cache_folder()))
    })
}

/// Where tests keep their compiled kernels. Entries are named by their contents, so it outlasts `cargo clean`.
pub fn cache_folder() -> Option<PathBuf> {
    let home = || Some(std::env::home_dir()?.join(".cache/fbgemm-rs-tools"));
    Some(std::env::var_os("FBGEMM_RS_TOOLS").map(PathBuf::from).or_else(home)?.join("kernels"))
}
