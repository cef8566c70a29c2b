//! The operators of fbgemm-tbe-inference.

mod described;
mod lookup;
mod pruned;
