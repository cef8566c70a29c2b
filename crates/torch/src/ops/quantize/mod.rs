//! The operators of fbgemm-quantize.

use crate::stack::Operator;

pub static GROUPS: &[&[Operator]] = &[];
