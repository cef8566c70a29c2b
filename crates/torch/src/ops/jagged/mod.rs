//! The operators of fbgemm-jagged.

mod concat;
mod forward;
mod padding;
mod products;
pub mod select;
mod sll;
mod with_offsets;
