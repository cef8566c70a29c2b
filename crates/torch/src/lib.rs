//! The shared library of the wheel. Loading it defines and implements `torch.ops.fbgemm`, through PyTorch's stable C shim.
//!
//! It needs nothing of torch at build time, so one wheel serves every torch from 2.11, and nothing of Python at any
//! time, so C++ servers can load it. This crate only translates arguments. The Python package adds fake kernels and
//! gradients.

mod arguments;
mod aten;
mod blobs;
mod borrows;
mod contexts;
mod devices;
#[cfg(feature = "emulator")]
mod emulation;
mod gates;
mod handles;
mod host_memory;
mod ops;
mod out_of_memory;
mod plans;
mod python;
mod registration;
mod schema;
mod shim;
mod slots;
mod stack;
mod tensor;

use fbgemm::Result;
use std::sync::OnceLock;

/// The dynamic loader calls this.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

/// How loading went. The loader has no way to fail, so Python asks afterwards, and C++ programs get a printed error.
static LOADED: OnceLock<Result<()>> = OnceLock::new();

extern "C" fn on_load() {
    if log::set_logger(&StandardError).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    gates::reset_after_fork();
    if let Err(error) = LOADED.get_or_init(|| shim::load().and_then(|()| registration::register_all())) {
        log::error!("the operators are not registered: {error}");
    }
}

/// Writes warnings to standard error, since there may be no Python to take them.
struct StandardError;

impl log::Log for StandardError {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        use std::io::Write;
        let level = if record.level() == log::Level::Error { "error" } else { "warning" };
        _ = writeln!(std::io::stderr(), "fbgemm_gpu: {level}: {}", record.args());
    }

    fn flush(&self) {}
}
