//! Tables that are larger than the GPU.

mod changes;
mod lookup;
mod lxu;
mod populate;
mod rows;
pub mod serving;
mod stored;
