//! The GPU side of fbgemm-rs: the CUDA and HIP runtimes, the kernel compiler and its cache, the prelude that
//! kernels are written against, and device-wide primitives. Internal to the fbgemm-rs crates.
//!
//! Nothing is linked at build time. Drivers and compilers are loaded when a device is first opened.
#![doc(hidden)]

pub mod cache;
pub mod compiler;
mod constants;
mod copy;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
pub mod driver;
mod events;
mod faults;
#[cfg(feature = "rocm")]
pub mod hip;
pub mod hopper;
mod host;
mod libraries;
mod loader;
mod prelude;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod rtc;
mod scratch;
mod sharing;
mod sort;
mod stream;

pub use constants::Constants;
pub use device::Runtime;
pub use events::Event;
pub use faults::{Describe, FaultSink};
pub use host::Pinned;
pub use libraries::library_paths;
pub use scratch::Scratch;
pub use sharing::SharedMemory;
pub use sort::{Pairs, Sort};
pub use stream::{Stream, grid_stride_blocks};

use fbgemm_core::internal::lock;
