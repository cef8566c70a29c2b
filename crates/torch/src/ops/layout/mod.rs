//! The operators of fbgemm-layout. Those that move tensors between devices are put together in Python.

mod combine;
mod permute;
mod regroup;

use super::jagged::sizes;
use crate::call::Call;
use crate::stack::Operator;
use crate::tensor::TorchTensor;
use fbgemm::{Error, Result};

pub static GROUPS: &[&[Operator]] = &[combine::OPERATORS, permute::OPERATORS, regroup::OPERATORS];

/// A call on the device of the first of these tensors.
fn call_on_first(name: &str, tensors: &[TorchTensor]) -> Result<Call> {
    Call::on(name, tensors.first().ok_or_else(|| Error::invalid(name, "at least one tensor", "empty"))?)
}
