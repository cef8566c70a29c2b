pub mod backend;
pub mod random;
pub mod validate;

pub use crate::__on_device as on_device;
