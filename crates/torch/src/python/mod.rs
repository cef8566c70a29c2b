//! What the Python package calls besides the operators.

pub mod cache;
pub mod collectives;
pub mod memory;
pub mod stored;
pub mod training;
