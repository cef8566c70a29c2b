//! The operators of fbgemm-jagged.

mod forward;
mod padding;
mod products;
pub mod select;
mod with_offsets;
