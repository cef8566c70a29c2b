//! For tests without a GPU: while it is on, torch's CPU tensors count as those of the emulated GPU.

use fbgemm::{Context, Device, Result};
use std::sync::atomic::{AtomicBool, Ordering};

const WARP: u32 = 32;

static IS_ON: AtomicBool = AtomicBool::new(false);

pub fn emulate(on: bool) {
    IS_ON.store(on, Ordering::Relaxed);
}

/// The emulated GPU, while it is on.
pub fn device() -> Option<Device> {
    IS_ON.load(Ordering::Relaxed).then(|| fbgemm_emulator::device(WARP))
}

/// A module's cache stays on the emulated GPU while that is off.
pub fn is_emulated(device: Device) -> bool {
    device == fbgemm_emulator::device(WARP)
}

/// A context that runs each kernel's general variant, since the emulator takes a second to build one.
pub fn open() -> Result<Context> {
    fbgemm_emulator::open(WARP)?.general_context()
}
