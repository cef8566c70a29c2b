//! Short lists that operators work out from offsets, lengths and indices, before a primitive moves the values.
//!
//! The two back ends have the same functions, and `cpu.rs` describes them. Offsets come from `offsets_of`, and
//! other values are checked here.

pub(crate) mod cpu;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
