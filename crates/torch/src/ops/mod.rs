//! The operators. Those in the namespace `fbgemm` have FBGEMM's schemas; `fbgemm_rs` is private to our modules.
//!
//! Each is one function under [`fbgemm_torch_macros::operator`], which also registers it.

mod attention;
mod bounds_check;
pub mod cache;
pub mod checkpoints;
mod gated_norm;
mod gates;
pub mod genai;
mod halves;
mod jagged;
mod layout;
mod memory;
mod metrics;
mod out;
mod pruning;
mod quantize;
mod sparse;
mod tbe_inference;
pub mod tbe_training;
mod workload;
mod zch;

use crate::stack::{OPERATORS, Operator};
use fbgemm::{Context, DType, Error, Result, View};
use fbgemm_core::internal::validate;

pub fn all() -> impl Iterator<Item = &'static Operator> {
    OPERATORS.iter()
}

/// The elements of a tensor of `i32` or `i64`. On a GPU this waits.
fn read_integers(context: &Context, name: &str, list: View<'_>) -> Result<Vec<i64>> {
    validate::dtype(name, &list, validate::INDICES)?;
    match list.dtype() {
        DType::I64 => context.to_vec(list),
        _ => Ok(context.to_vec::<i32>(list)?.into_iter().map(i64::from).collect()),
    }
}

/// Checks the length of a list argument.
fn check_len(name: &str, len: usize, expected: usize) -> Result<()> {
    if len != expected {
        return Err(Error::invalid(name, format_args!("{expected} long"), format_args!("{len} long")));
    }
    Ok(())
}
