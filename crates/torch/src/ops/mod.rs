//! The operators. Those in the namespace `fbgemm` have FBGEMM's schemas; `fbgemm_rs` is private to our modules.

mod bounds_check;
mod tbe_training;

use crate::stack::Operator;
use fbgemm::{Error, Result};

pub fn all() -> impl Iterator<Item = &'static Operator> {
    [bounds_check::OPERATORS, tbe_training::OPERATORS].into_iter().flatten()
}

fn size(name: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| Error::invalid(name, "zero or more", value))
}
