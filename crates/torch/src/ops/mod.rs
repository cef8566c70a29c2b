//! The operators. Those in the namespace `fbgemm` have FBGEMM's schemas; `fbgemm_rs` is private to our modules.

mod bounds_check;
mod jagged;
mod layout;
mod metrics;
mod quantize;
mod sparse;
mod tbe_inference;
mod tbe_training;

use crate::stack::Operator;
use fbgemm::{Error, Result};

pub fn all() -> impl Iterator<Item = &'static Operator> {
    static TRAINING: &[&[Operator]] = &[bounds_check::OPERATORS, tbe_training::OPERATORS];
    let modules = [
        TRAINING,
        jagged::GROUPS,
        layout::GROUPS,
        metrics::GROUPS,
        quantize::GROUPS,
        sparse::GROUPS,
        tbe_inference::GROUPS,
    ];
    modules.into_iter().flatten().copied().flatten()
}

fn size(name: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| Error::invalid(name, "zero or more", value))
}
