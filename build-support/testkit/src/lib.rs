//! The harness that runs one test body on every device, and what those bodies share.
//!
//! A test is named `DEVICE::NAME`. One whose device or compiler is missing is reported as ignored, unless
//! `FBGEMM_RS_REQUIRE` lists that name (such as `cuda` or `gfx942`), in which case it runs and fails.

mod suite;
#[cfg(feature = "tbe")]
pub mod tables;
#[cfg(feature = "tbe")]
pub mod tbe;
mod tensors;

pub use suite::{Suite, targets};
pub use tensors::{assert_close, assert_error, floats, from_bytes, integers, rounded, spread, to_f64, unit};

/// Whether `cargo xtask test --full` asked for every combination of options.
pub fn is_full() -> bool {
    std::env::var_os("FBGEMM_RS_FULL").is_some_and(|value| !value.is_empty())
}

/// Combinations of options with these numbers of choices: all of them, or enough for every pair to meet.
pub fn combinations(counts: &[usize]) -> Vec<Vec<usize>> {
    if is_full() { fbgemm_codegen::every_combination(counts) } else { fbgemm_codegen::pairwise(counts) }
}
