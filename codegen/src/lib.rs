//! Turns the Rust declaration of a GPU kernel into its source, constants and cache key. Internal to the fbgemm-rs crates.
//!
//! Kernels are real `.cu` files. [`derive(Kernel)`](derive@Kernel) declares a file's entries, block sizes and constants,
//! [`derive(DeviceType)`](derive@DeviceType) its structs and enums, and [`header!`] the files that it includes. Each
//! registers itself at link time, so no list of kernels is kept by hand.
#![doc(hidden)]

extern crate self as fbgemm_codegen;

mod combinations;
mod declarations;
mod source;
mod target;
mod template;
mod types;
mod variant;

pub use combinations::{every_combination, pairwise};
pub use declarations::Declarations;
pub use fbgemm_codegen_derive::{DeviceType, Kernel};
pub use linkme;
pub use source::{HEADERS, Header, SourceFile};
pub use target::Target;
pub use template::{KernelTemplate, TEMPLATES, TemplateConstant, templates};
pub use types::{AT_RUN_TIME, ConstantType, Declared, DeviceType, FLOATS, HasGeneralValue, Literal};
pub use variant::{AOT_IMAGES, AotImage, Entry, Variant};

#[cfg(test)]
mod tests;
