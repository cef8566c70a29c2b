//! The operators. Those in the namespace `fbgemm` have FBGEMM's schemas; `fbgemm_rs` is private to our modules.

mod bounds_check;
pub mod cache;
pub mod genai;
mod jagged;
mod layout;
mod metrics;
mod pruning;
mod quantize;
mod sparse;
mod tbe_inference;
pub mod tbe_training;
mod workload;

use crate::arguments::size;
use crate::stack::Operator;
use fbgemm::{Error, Result};

pub fn all() -> impl Iterator<Item = &'static Operator> {
    static TRAINING: &[&[Operator]] = &[bounds_check::OPERATORS, tbe_training::OPERATORS, workload::OPERATORS];
    let modules = [
        TRAINING,
        cache::GROUPS,
        genai::GROUPS,
        jagged::GROUPS,
        layout::GROUPS,
        metrics::GROUPS,
        pruning::GROUPS,
        quantize::GROUPS,
        sparse::GROUPS,
        tbe_inference::GROUPS,
    ];
    modules.into_iter().flatten().copied().flatten().chain(crate::stack::OPERATORS)
}

/// An `int` as the narrower type that a function takes.
fn number<T: TryFrom<i64>>(name: &str, value: i64) -> Result<T> {
    T::try_from(value).map_err(|_| Error::invalid(name, format_args!("a {}", std::any::type_name::<T>()), value))
}

/// The floating-point type with this number in Python's `SparseType`.
fn sparse_type(name: &str, number: i64) -> Result<fbgemm::DType> {
    match number {
        0 => Ok(fbgemm::DType::F32),
        1 => Ok(fbgemm::DType::F16),
        5 => Ok(fbgemm::DType::BF16),
        _ => Err(Error::invalid(name, "0, 1 or 5, for FP32, FP16 or BF16", number)),
    }
}
