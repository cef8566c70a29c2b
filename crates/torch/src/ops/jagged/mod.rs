//! The operators of fbgemm-jagged. Those that hand their offsets back are put together in Python, from private ones.

mod padding;
mod products;
mod select;

use super::size;
use crate::stack::Operator;
use fbgemm::Result;

pub static GROUPS: &[&[Operator]] = &[padding::OPERATORS, select::OPERATORS];

fn hint(name: &str, value: Option<i64>) -> Result<Option<usize>> {
    value.map(|value| size(name, value)).transpose()
}

pub(super) fn sizes(name: &str, values: &[i64]) -> Result<Vec<usize>> {
    values.iter().map(|&value| size(name, value)).collect()
}
