//! One call of an operator, and the sizes that it is given.

use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, Result, View};
use std::ops::{Deref, Range};
use std::sync::{Mutex, PoisonError};

/// A context, and the name that errors get. It dereferences to the context, and `on_device!` takes it for one.
#[derive(Clone, Copy, Debug)]
pub struct Operator<'a> {
    pub context: &'a Context,
    pub name: &'static str,
}

impl<'a> Operator<'a> {
    /// Runs an operator's body, and puts its name on any error, also on those that its kernels report later.
    #[inline]
    pub fn run<T>(context: &'a Context, name: &'static str, body: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        validate::operator(name, || body(&Self { context, name }))
    }

    /// As `parallel_ranges`, for tasks that can fail. The error is that of the first range with one.
    pub fn try_ranges(
        &self,
        len: usize,
        grain: usize,
        task: &(dyn Fn(Range<usize>) -> Result<()> + Sync),
    ) -> Result<()> {
        let first = Mutex::new(None::<(usize, Error)>);
        self.parallel_ranges(len, grain, &|range| {
            let start = range.start;
            let Err(error) = task(range) else { return };
            let mut first = first.lock().unwrap_or_else(PoisonError::into_inner);
            if first.as_ref().is_none_or(|(earliest, _)| start < *earliest) {
                *first = Some((start, error));
            }
        });
        first.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), |(_, error)| Err(error))
    }
}

impl Deref for Operator<'_> {
    type Target = Context;

    fn deref(&self) -> &Context {
        self.context
    }
}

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
