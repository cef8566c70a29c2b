//! The operators of fbgemm-tbe-inference.

mod lookup;
mod pruned;
