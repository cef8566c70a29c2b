//! The operators of fbgemm-tbe-inference.

use crate::stack::Operator;

pub static GROUPS: &[&[Operator]] = &[];
