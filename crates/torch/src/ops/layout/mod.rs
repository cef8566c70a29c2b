//! The operators of fbgemm-layout.

use crate::stack::Operator;

pub static GROUPS: &[&[Operator]] = &[];
