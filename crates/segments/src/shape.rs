//! Tensors as rows along their first axis.

use crate::Operator;
use fbgemm_core::internal::validate;
use fbgemm_core::{Error, Result, View};

/// The rows of a result, and the argument that gave their number. Whatever fills the rows checks it against the data.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub name: &'static str,
    pub value: usize,
}

/// The extent of the first axis of an input on the operator's device, and the elements in each row.
pub fn rows_of(op: &Operator<'_>, name: &str, view: &View<'_>) -> Result<(usize, usize)> {
    validate::device(name, view, op)?;
    let (&rows, rest) =
        view.shape().split_first().ok_or_else(|| Error::invalid(name, "at least one-dimensional", "a scalar"))?;
    Ok((rows, rest.iter().product()))
}

/// `shape` with another extent on its first axis.
pub fn with_rows(shape: &[usize], rows: usize) -> Vec<usize> {
    std::iter::once(rows).chain(shape.iter().skip(1).copied()).collect()
}
