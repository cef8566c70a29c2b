//! Tables that are larger than the GPU.

mod lxu;
pub mod rows;
pub mod serving;
pub mod stored;

use crate::stack::Operator;

pub static GROUPS: &[&[Operator]] = &[lxu::OPERATORS, rows::OPERATORS, serving::OPERATORS, stored::OPERATORS];
