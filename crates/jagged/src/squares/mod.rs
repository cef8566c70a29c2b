//! A square matrix for each segment, such as attention's scores, without padding.
//!
//! The squares lie back to back in one vector, each row by row, and their offsets count its elements.
//!
//! ```text
//! segments of 2, 0 and 1 rows      values   a b c d e      offsets  0 4 4 5
//! ```
//!
//! Beside the rules for [offsets](crate#offsets), each square's length must be a square number. Elements outside all
//! squares are ignored, and are zero in a result.
//!
//! | Need | Call |
//! |---|---|
//! | make squares of jagged rows or numbers | [`scores`], [`differences`] |
//! | change them | [`softmax()`], [`multiply`] |
//! | multiply jagged rows by them | [`product`], [`transposed_product`] |
//! | pad, and undo that | [`to_padded`], [`from_padded`] |

mod elementwise;
mod gemm;
mod layout;
mod softmax;

pub use elementwise::{differences, from_padded, multiply, to_padded};
pub use gemm::{Shapes, product, scores, transposed_product};
pub use softmax::{Axis, softmax, softmax_backward};
