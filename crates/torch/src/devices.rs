//! torch's devices, which may be of any kind, as a schema's `Device`.

use crate::arguments::Argument;
use crate::borrows::Borrows;
use crate::schema::Type;
use crate::shim::{self, fetch, torch};
use crate::slots::FromSlot;
use crate::tensor::TorchTensor;
use fbgemm::{DType, Error, ErrorKind, Result};
use std::fmt;
use std::sync::OnceLock;

#[derive(Clone, Copy, PartialEq)]
pub struct TorchDevice {
    pub kind: i32,
    /// Negative for the current one.
    pub index: i32,
}

impl TorchDevice {
    pub fn cpu() -> Self {
        Self { kind: torch().cpu_type, index: -1 }
    }

    /// torch's current GPU, if it has any.
    pub fn current_gpu() -> Result<Option<Self>> {
        // Without a driver, asking torch would print an exception.
        static HAS_GPU: OnceLock<bool> = OnceLock::new();
        if !HAS_GPU.get_or_init(|| torch().gpu.is_some() && driver_has_gpu()) {
            return Ok(None);
        }
        Self { kind: torch().gpu_type, index: -1 }.resolved("device").map(Some)
    }

    pub fn is_gpu(self) -> bool {
        self.kind == torch().gpu_type
    }

    /// The GPU's number, or 0 for another device.
    pub fn ordinal(self) -> u32 {
        self.index.max(0) as u32
    }

    /// The device as a tensor on it has it. Making that tensor also starts torch's runtime for the device.
    pub fn resolved(self, name: &str) -> Result<Self> {
        if self.kind == torch().cpu_type {
            return Ok(Self::cpu());
        }
        let missing = |_| Error::bad_argument(name, format_args!("`{name}` is {self}, which torch cannot use here"));
        TorchTensor::empty(self, shim::code(DType::U8)?, &[0]).map_err(missing)?.torch_device(name)
    }
}

fn driver_has_gpu() -> bool {
    let devices: Result<Vec<fbgemm_gpu::driver::Info>> = match shim::gpu(0) {
        #[cfg(feature = "cuda")]
        fbgemm::Device::Cuda(_) => fbgemm_gpu::cuda::devices(),
        #[cfg(feature = "rocm")]
        fbgemm::Device::Rocm(_) => fbgemm_gpu::hip::devices(),
        _ => Ok(Vec::new()),
    };
    devices.is_ok_and(|devices| !devices.is_empty())
}

/// For operators that have no tensor to name their GPU.
pub fn require_gpu() -> Result<TorchDevice> {
    TorchDevice::current_gpu()?
        .ok_or_else(|| Error::new(ErrorKind::Unavailable, "this needs a GPU, and torch has none"))
}

impl fmt::Display for TorchDevice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            kind if kind == torch().cpu_type => write!(formatter, "cpu"),
            _ if self.is_gpu() && self.index < 0 => write!(formatter, "cuda"),
            _ if self.is_gpu() => write!(formatter, "cuda:{}", self.index),
            kind => write!(formatter, "a device of type {kind}"),
        }
    }
}

impl TorchTensor {
    pub fn torch_device(&self, name: &str) -> Result<TorchDevice> {
        if !self.is_defined()? {
            return Err(Error::invalid(name, "a tensor", "None"));
        }
        // SAFETY: the handle is live and defined.
        unsafe {
            let kind = fetch!(aoti_torch_get_device_type(self.0))?;
            let index = fetch!(aoti_torch_get_device_index(self.0))?;
            Ok(TorchDevice { kind, index })
        }
    }
}

impl FromSlot for TorchDevice {
    const TYPE: Type = Type::Named("Device");

    unsafe fn take(slot: u64) -> Result<Self> {
        Ok(Self { kind: (slot >> 32) as i32, index: slot as i32 })
    }
}

impl Argument<'_> for TorchDevice {
    type Slot = Self;

    fn lend(slot: &Self, _: &Borrows, _: &'static str) -> Result<Self> {
        Ok(*slot)
    }
}
