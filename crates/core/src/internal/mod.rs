pub mod backend;
pub mod lists;
pub mod random;
pub mod validate;

pub use crate::__on_device as on_device;
