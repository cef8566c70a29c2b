//! The operators of fbgemm-metrics.

use crate::stack::Operator;

pub static GROUPS: &[&[Operator]] = &[];
