//! The operators of fbgemm-jagged.

mod padding;
mod products;
mod select;
mod with_offsets;
