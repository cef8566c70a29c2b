//! The frame of every operator: its context, and the name that its errors carry.

use super::{lock, validate};
use crate::{Context, Error, Result};
use std::ops::{Deref, Range};
use std::sync::Mutex;

/// One call of an operator. It dereferences to the context, and `on_device!` accepts it in place of one.
#[derive(Clone, Copy, Debug)]
pub struct Operator<'a> {
    pub context: &'a Context,
    pub name: &'static str,
}

impl<'a> Operator<'a> {
    /// Runs an operator's body, and puts its name on any error.
    #[inline]
    pub fn run<T>(context: &'a Context, name: &'static str, body: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        validate::named(name, || body(&Self { context, name }))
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
            let mut first = lock(&first);
            if first.as_ref().is_none_or(|(earliest, _)| start < *earliest) {
                *first = Some((start, error));
            }
        });
        lock(&first).take().map_or(Ok(()), |(_, error)| Err(error))
    }
}

impl Deref for Operator<'_> {
    type Target = Context;

    fn deref(&self) -> &Context {
        self.context
    }
}
