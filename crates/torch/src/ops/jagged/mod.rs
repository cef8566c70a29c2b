//! The operators of fbgemm-jagged.

use crate::stack::Operator;

pub static GROUPS: &[&[Operator]] = &[];
