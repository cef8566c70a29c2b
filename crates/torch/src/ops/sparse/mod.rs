//! The operators of fbgemm-sparse.

use crate::stack::Operator;

pub static GROUPS: &[&[Operator]] = &[];
