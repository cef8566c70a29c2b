//! The operators of fbgemm-tbe-inference.

mod lookup;
mod pruned;

use crate::stack::Operator;

pub static GROUPS: &[&[Operator]] = &[lookup::OPERATORS, pruned::OPERATORS];
